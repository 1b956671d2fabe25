// Attention over the KV pool in place. The pool is in fp32 or bf16, and the arithmetic is in fp32.
//
// Shapes: M rows, G key-value heads, S query heads for each of those, D head width.

#include "query_block.h"

enum { TILE = 8 };

// A softmax in progress: the largest score so far, and the sum of the weights under it, spread over lanes.
typedef struct { vec peak, total; } Softmax;

// One head of one row, and how many keys of the present run it sees.
typedef struct { const float *query; i64 length; Softmax *state; float *out; } Query;

// One key-value head's part of a run.
typedef struct { Numbers keys, values; const i64 *slots; i64 stride, longest; } Visible;

INLINE void weigh(const int vectors, i64 d, i64 D, const float *weights, const float *const *values, i64 count,
                  vec decay, float *out) {
    vec even[4], odd[4];  // Two sums do not wait for each other.
    EACH(i, vectors) even[i] = load(out + d + i * LANES, D - d - i * LANES) * decay, odd[i] = splat(0);
    for (i64 j = 0; j < count; j += 2) EACH(i, vectors) {
        even[i] += splat(weights[j]) * load(values[j] + d + i * LANES, D - d - i * LANES);
        odd[i] += splat(weights[j + 1]) * load(values[j + 1] + d + i * LANES, D - d - i * LANES);
    }
    EACH(i, vectors) store(out + d + i * LANES, even[i] + odd[i], D - d - i * LANES);
}

// One query attends to the first `count` of a span of keys and values.
INLINE void attend_span(const i64 D, Query one, const float *const *keys, const float *const *values, i64 count,
                        float scale, float softcap) {
    vec scores[SPAN / LANES], peak = one.state->peak;
    const i64 vectors = ceil_div(count, LANES);
    for (i64 v = 0; v < vectors; v++) {
        vec sums[LANES];
        EACH(j, LANES) sums[j] = splat(0);
        for (i64 d = 0; d < D; d += LANES)
            EACH(j, LANES) sums[j] += load(one.query + d, D - d) * load(keys[v * LANES + j] + d, D - d);
        const vec raw = sums_of(sums) * scale;
        scores[v] = where(lanes_below(count - v * LANES), softcap ? capped(raw, softcap) : raw, splat(-INFINITY));
        peak = larger(peak, scores[v]);
    }
    peak = largest_of(peak);
    const vec decay = exponential(one.state->peak - peak);
    vec total = one.state->total * decay;
    for (i64 v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - peak);
    *one.state = (Softmax){peak, total};
    i64 d = 0;
    for (; d + 4 * LANES <= D; d += 4 * LANES)
        weigh(4, d, d + 4 * LANES, (float *)scores, values, count, decay, one.out);
    for (; d < D; d += LANES) weigh(1, d, D, (float *)scores, values, count, decay, one.out);
}

INLINE void prefetch_run(Visible run, i64 first, i64 end, i64 D) {
    prefetch_slots(run.keys, run.slots, run.stride, first, MIN(end, run.longest), D);
    prefetch_slots(run.values, run.slots, run.stride, first, MIN(end, run.longest), D);
}

// Each query fetches its share of the next span, so that memory and arithmetic overlap.
INLINE void attend_one_by_one(const i64 D, const Query *pending, i64 count, Visible run, float scale, float softcap) {
    const i64 share = ceil_div(SPAN, count);
    prefetch_run(run, 0, SPAN, D);
    for (i64 done = 0; done < run.longest; done += SPAN) {
        float spare[2][SPAN * D] ALIGNED;
        const float *keys[SPAN], *values[SPAN];
        i64 at[SPAN];
        const i64 seen = locate(run.slots, run.stride, done, run.longest, at);
        find_rows(run.keys, at, seen, D, spare[0], keys);
        find_rows(run.values, at, seen, D, spare[1], values);
        for (i64 q = 0; q < count; q++) {
            prefetch_run(run, done + SPAN + q * share, done + SPAN + (q + 1) * share, D);
            if (done < pending[q].length)
                attend_span(D, pending[q], keys, values, MIN(SPAN, pending[q].length - done), scale, softcap);
        }
    }
}

static void attend_together(i64 D, const Query *pending, i64 count, Visible run, float scale, float softcap) {
    Lanes queries[D] ALIGNED, mixed[D] ALIGNED, peak, total, ones;
    Mask mask = {.positions = NULL};
    float results[QUERY_BLOCK][D], *result_of[QUERY_BLOCK];
    const float *query_of[QUERY_BLOCK];
    for (i64 q = 0; q < QUERY_BLOCK; q++) {
        const Query one = pending[MIN(q, count - 1)];
        query_of[q] = one.query, result_of[q] = results[q], LANE(mask.limits, q) = one.length, LANE(ones, q) = 1;
    }
    to_lanes(query_of, D, scale, queries);
    attend_query_block(queries, &mask, softcap, D, run.keys, run.values, run.slots, run.stride, run.longest, &peak,
                       &total, mixed);
    from_lanes(mixed, &ones, count, D, result_of);
    for (i64 q = 0; q < count; q++) {
        Softmax *state = pending[q].state;
        const vec new_peak = larger(state->peak, splat(LANE(peak, q)));
        const vec decay = exponential(state->peak - new_peak), weight = exponential(LANE(peak, q) - new_peak);
        *state = (Softmax){new_peak, state->total * decay + LANE(total, q) * weight / LANES};
        float *out = pending[q].out;
        for (i64 d = 0; d < D; d += LANES)
            store(out + d, load(out + d, D - d) * decay + load(results[q] + d, D - d) * weight, D - d);
    }
}

// What row r's window leaves of its run at some depth.
INLINE Run visible_run(Metadata meta, i64 r, i64 depth, i64 window) {
    if (meta.bounds[r] + depth >= meta.bounds[r + 1]) return (Run){0};
    const Run run = meta.runs[meta.bounds[r] + depth], own = meta.runs[meta.bounds[r + 1] - 1];
    const i64 hidden = window ? MIN(run.length, MAX(0, own.position + own.length - window - run.position)) : 0;
    return (Run){run.start + hidden, run.length - hidden};
}

// Neighbouring rows whose run at some depth starts at the same place, as a prompt does for its samples and their
// paths, read it once: as a query block if they fill enough lanes, and else one by one while each span is cached.
INLINE void attend_tile(const i64 D, Heads query, Visible head, Metadata meta, i64 rows, i64 G, i64 S,
                        const Variant *variant, const float *sinks, float *out) {
    const float scale = variant->scale, softcap = variant->softcap;
    Softmax states[TILE][S];
    i64 deepest = 0;
    for (i64 r = 0; r < rows; r++) {
        for (i64 h = 0; h < S; h++)
            states[r][h] = sinks ? (Softmax){splat(sinks[h]), splat(1.f / LANES)} : (Softmax){splat(-INFINITY), splat(0)};
        memset(out + r * G * S * D, 0, S * D * sizeof(float));
        deepest = MAX(deepest, meta.bounds[r + 1] - meta.bounds[r]);
    }
    for (i64 depth = 0; depth < deepest; depth++) {
        Run runs[TILE];
        for (i64 r = 0; r < rows; r++) runs[r] = visible_run(meta, r, depth, variant->window);
        for (i64 first = 0, last; first < rows; first = last) {
            Query pending[TILE * S];
            Visible run = {head.keys, head.values, meta.slots + runs[first].start, head.stride, 0};
            i64 count = 0, done = 0;
            for (last = first; last < rows && runs[last].start == runs[first].start; last++) {
                run.longest = MAX(run.longest, runs[last].length);
                for (i64 h = 0; h < S && runs[last].length; h++)
                    pending[count++] = (Query){query.data + last * query.row + h * query.head, runs[last].length,
                                              &states[last][h], out + (last * G * S + h) * D};
            }
            for (; count - done >= QUERY_BLOCK / 2 && run.longest >= SPAN / 2; done += QUERY_BLOCK)
                attend_together(D, pending + done, MIN(QUERY_BLOCK, count - done), run, scale, softcap);
            if (done < count) attend_one_by_one(D, pending + done, count - done, run, scale, softcap);
        }
    }
    for (i64 r = 0; r < rows; r++)
        for (i64 h = 0; h < S; h++) {
            const float total = sum_of(states[r][h].total);
            float *head = out + (r * G * S + h) * D;
            for (i64 d = 0; d < D; d += LANES) store(head + d, load(head + d, D - d) / total, D - d);
        }
}

INLINE void keep(Heads states, i64 r, i64 G, i64 D, Numbers slot, i64 head) {
    for (i64 g = 0; g < G; g++)
        for (i64 d = 0; d < D; d += LANES)
            store_number(slot, g * head + d, load(states.data + r * states.row + g * states.head + d, D - d), D - d);
}

// Write each row's key and value to its slot of the pool, [slots, G, D], and then attend: out is [M, G * S, D].
void attend(const Heads *query, const Heads *key, const Heads *value, const Pool *pool, const Metadata *metadata,
            float *out, i64 M, i64 G, i64 S, i64 D, const Variant *variant, i64 threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (i64 r = 0; r < M; r++) {
            keep(*key, r, G, D, offset(pool->keys, metadata->written[r] * pool->slot), pool->head);
            keep(*value, r, G, D, offset(pool->values, metadata->written[r] * pool->slot), pool->head);
        }
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 r = 0; r < M; r += TILE)
            for (i64 g = 0; g < G; g++) {
                const Heads queries = {query->data + r * query->row + g * S * query->head, query->row, query->head};
                const Metadata own = {NULL, metadata->bounds + r, metadata->runs, metadata->slots};
                const float *sinks = variant->sinks ? variant->sinks + g * S : NULL;
                const i64 start = g * pool->head;
                const Visible head = {offset(pool->keys, start), offset(pool->values, start), NULL, pool->slot};
#define ATTEND_TILE(width) \
    attend_tile(width, queries, head, own, MIN(TILE, M - r), G, S, variant, sinks, out + (r * G + g) * S * D)
                if (D == 8) ATTEND_TILE(8);
                else if (D == 64) ATTEND_TILE(64);
                else if (D == 128) ATTEND_TILE(128);
                else ATTEND_TILE(D);
            }
    }
}
