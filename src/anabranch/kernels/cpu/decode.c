// Decoding in fp32: attention over the KV pool in place, and a whole layer around it.
//
// Shapes: M rows, G key-value heads, S query heads for each of those, D head width.

#include "query_block.h"

enum { TILE = 8, KEY_BLOCK = 4 * LANES };

void linear(const float *x, const float *panels, const float *bias, float *y, i64 M, i64 K, i64 N, i64 gated,
            i64 threads);

// A softmax in progress: the largest score so far, and the sum of the weights under it, spread over lanes.
typedef struct { vec peak, total; } Softmax;

INLINE void weigh(const int width, const float *weights, const float *values, const i64 *at, i64 count, vec decay,
                  float *out) {
    vec sums[LANES];
    UNROLLED for (int i = 0; i < width; i++) sums[i] = AT(out + i * LANES) * decay;
    for (i64 j = 0; j < count; j++) {
        const float *value = values + at[j];
        UNROLLED for (int i = 0; i < width; i++) sums[i] += splat(weights[j]) * AT(value + i * LANES);
    }
    UNROLLED for (int i = 0; i < width; i++) AT(out + i * LANES) = sums[i];
}

// One query attends to the first `count` of a block of keys and values, which lie at the offsets `at`.
INLINE void attend_key_block(const i64 D, const float *query, const float *keys, const float *values, const i64 *at,
                             i64 count, float scale, Softmax *state, float *out) {
    vec scores[KEY_BLOCK / LANES], peak = state->peak;
    const i64 vectors = (count + LANES - 1) / LANES;
    for (i64 v = 0; v < vectors; v++) {
        vec dots[LANES] = {0};
        UNROLLED for (int j = 0; j < LANES; j++) {
            const float *key = keys + at[v * LANES + j];
            UNROLLED for (i64 d = 0; d < D; d += LANES) dots[j] += AT(query + d) * AT(key + d);
        }
        const ivec seen = (ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(count - v * LANES);
        scores[v] = where(seen, sums_of(dots) * scale, splat(-INFINITY));
        peak = larger(peak, scores[v]);
    }
    peak = largest_of(peak);
    const vec decay = exponential(state->peak - peak);
    vec total = state->total * decay;
    for (i64 v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - peak);
    *state = (Softmax){peak, total};
    i64 d = 0;
    for (; d + 8 * LANES <= D; d += 8 * LANES) weigh(8, (float *)scores, values + d, at, count, decay, out + d);
    for (; d + 3 * LANES <= D; d += 3 * LANES) weigh(3, (float *)scores, values + d, at, count, decay, out + d);
    for (; d < D; d += LANES) weigh(1, (float *)scores, values + d, at, count, decay, out + d);
}

// Row r sees the runs from bounds[r] up to bounds[r + 1]; a run is `length` entries of `slots` from `start`.
typedef struct { i64 start, length; } Run;
typedef struct { const i64 *bounds; const Run *runs; const i64 *slots; } Metadata;

// One head of one row, and how many keys of the present run it sees.
typedef struct { const float *query; i64 length; Softmax *state; float *out; } Query;

static void attend_together(const Query *pending, i64 count, i64 D, const float *keys, const float *values,
                            const i64 *slots, i64 stride, i64 longest, float scale) {
    Lanes queries[D], mixed[D], limits, peak, total;
    for (i64 q = 0; q < QUERY_BLOCK; q++) {
        const Query one = pending[MIN(q, count - 1)];
        LANE(limits, q) = one.length;
        for (i64 d = 0; d < D; d++) LANE(queries[d], q) = one.query[d] * scale;
    }
    attend_query_block(queries, &limits, D, keys, values, slots, stride, longest, &peak, &total, mixed);
    for (i64 q = 0; q < count; q++) {
        Softmax *state = pending[q].state;
        const vec new_peak = larger(state->peak, splat(LANE(peak, q))), decay = exponential(state->peak - new_peak);
        const float weight = exponential(LANE(peak, q) - new_peak)[0];
        *state = (Softmax){new_peak, state->total * decay + LANE(total, q) * weight / LANES};
        for (i64 d = 0; d < D; d++) pending[q].out[d] = pending[q].out[d] * decay[0] + LANE(mixed[d], q) * weight;
    }
}

INLINE void attend_one_by_one(const i64 D, const Query *pending, i64 count, const float *keys, const float *values,
                              const i64 *slots, i64 stride, i64 longest, float scale) {
    for (i64 done = 0; done < longest; done += KEY_BLOCK) {
        i64 at[KEY_BLOCK];
        for (i64 j = 0; j < KEY_BLOCK; j++) at[j] = slots[MIN(done + j, longest - 1)] * stride;
        // Slots are scattered, so the processor cannot guess the next ones.
        for (i64 j = done ? done + KEY_BLOCK : 0; j < MIN(done + 2 * KEY_BLOCK, longest); j++)
            for (i64 d = slots[j] * stride, end = d + D; d < end; d += LINE)
                __builtin_prefetch(keys + d, 0, 2), __builtin_prefetch(values + d, 0, 2);
        for (const Query *each = pending; each < pending + count; each++)
            if (done < each->length)
                attend_key_block(D, each->query, keys, values, at, MIN(KEY_BLOCK, each->length - done), scale,
                                 each->state, each->out);
    }
}

// Neighbouring rows whose run at some depth starts at the same place, as a prompt does for its samples and their
// paths, read it once: as a query block if they fill enough lanes, and else one by one while each block is cached.
INLINE void tile(const i64 D, const float *query, i64 row_stride, i64 head_stride, const float *keys,
                 const float *values, Metadata meta, i64 rows, i64 G, i64 S, float scale, float *out) {
    Softmax states[TILE][S];
    i64 deepest = 0;
    for (i64 r = 0; r < rows; r++) {
        for (i64 h = 0; h < S; h++) states[r][h] = (Softmax){splat(-INFINITY), splat(0)};
        memset(out + r * G * S * D, 0, S * D * sizeof(float));
        if (meta.bounds[r + 1] - meta.bounds[r] > deepest) deepest = meta.bounds[r + 1] - meta.bounds[r];
    }
    for (i64 depth = 0; depth < deepest; depth++) {
        Run runs[TILE];
        for (i64 r = 0; r < rows; r++)
            runs[r] = meta.bounds[r] + depth < meta.bounds[r + 1] ? meta.runs[meta.bounds[r] + depth] : (Run){0, 0};
        for (i64 first = 0, last; first < rows; first = last) {
            Query pending[TILE * S];
            i64 longest = 0, count = 0, done = 0;
            for (last = first; last < rows && runs[last].start == runs[first].start; last++) {
                if (runs[last].length > longest) longest = runs[last].length;
                for (i64 h = 0; h < S && runs[last].length; h++)
                    pending[count++] = (Query){query + last * row_stride + h * head_stride, runs[last].length,
                                              &states[last][h], out + (last * G * S + h) * D};
            }
            const i64 *slots = meta.slots + runs[first].start;
            for (; count - done >= QUERY_BLOCK / 2 && longest >= KEY_BLOCK; done += QUERY_BLOCK)
                attend_together(pending + done, MIN(QUERY_BLOCK, count - done), D, keys, values, slots, G * D,
                                longest, scale);
            if (done < count)
                attend_one_by_one(D, pending + done, count - done, keys, values, slots, G * D, longest, scale);
        }
    }
    for (i64 r = 0; r < rows; r++)
        for (i64 h = 0; h < S; h++) {
            const float total = sum_of(states[r][h].total);
            for (i64 d = 0; d < D; d += LANES) AT(out + (r * G * S + h) * D + d) /= total;
        }
}

// Write each row's key and value to its slot of the pool, [slots, G, D], and then attend: out is [M, G * S, D].
void attend(const float *query, i64 query_row, i64 query_head, const float *key, i64 key_row, i64 key_head,
            const float *value, i64 value_row, i64 value_head, float *keys, float *values, const i64 *written,
            const i64 *bounds, const Run *runs, const i64 *slots, float *out, i64 M, i64 G, i64 S, i64 D, double scale,
            i64 threads) {
    for (i64 r = 0; r < M; r++)
        for (i64 g = 0; g < G; g++) {
            memcpy(keys + (written[r] * G + g) * D, key + r * key_row + g * key_head, D * sizeof(float));
            memcpy(values + (written[r] * G + g) * D, value + r * value_row + g * value_head, D * sizeof(float));
        }
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 r = 0; r < M; r += TILE)
        for (i64 g = 0; g < G; g++) {
#define TILE_OF(width) tile(width, query + r * query_row + g * S * query_head, query_row, query_head, \
                            keys + g * D, values + g * D, (Metadata){bounds + r, runs, slots}, MIN(TILE, M - r), \
                            G, S, scale, out + (r * G + g) * S * D)
            if (D == 64) TILE_OF(64);
            else if (D == 128) TILE_OF(128);
            else TILE_OF(D);
        }
}

static void rms_norm(const float *x, const float *weight, float *y, i64 M, i64 K, float epsilon) {
    for (i64 r = 0; r < M; r++, x += K, y += K) {
        vec squares = splat(0);
        for (i64 k = 0; k < K; k += LANES) squares += AT(x + k) * AT(x + k);
        const float scale = 1 / sqrtf(sum_of(squares) / K + epsilon);
        for (i64 k = 0; k < K; k += LANES) AT(y + k) = AT(x + k) * scale * AT(weight + k);
    }
}

static void rotate(float *restrict head, const float *restrict cos, const float *restrict sin, i64 half) {
#pragma omp simd
    for (i64 d = 0; d < half; d++) {
        const float a = head[d], b = head[d + half];
        head[d] = a * cos[d] - b * sin[d], head[d + half] = b * cos[d + half] + a * sin[d + half];
    }
}

static void add(float *y, const float *x, i64 count) {
    for (i64 i = 0; i < count; i += LANES) AT(y + i) += AT(x + i);
}

typedef struct { const float *panels, *bias; } Matrix;
typedef struct {
    Matrix qkv, output, gated, down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;  // The last two may be missing.
    i64 width, inner, heads, groups, head_width;
} Layer;

// A layer of Llama's form: y = h + mlp(norm(h)), where h = x + attention(norm(x)). `qkv` gives queries, keys and
// values at once. `scratch` holds M * (2 * width + inner + 2 * (heads + groups) * head_width) floats.
void layer(const Layer *l, double epsilon, double scale, const float *x, const float *cos, const float *sin,
           float *keys, float *values, const i64 *written, const i64 *bounds, const Run *runs, const i64 *slots,
           float *scratch, float *y, i64 M, i64 threads) {
    const i64 W = l->width, H = l->heads, G = l->groups, D = l->head_width, row = (H + 2 * G) * D;
    float *normed = scratch, *middle = normed + M * W, *inner = middle + M * W, *qkv = inner + M * l->inner;
    float *attended = qkv + M * row;
    rms_norm(x, l->first_norm, normed, M, W, epsilon);
    linear(normed, l->qkv.panels, l->qkv.bias, qkv, M, W, row, 0, threads);
    for (i64 r = 0; r < M; r++)
        for (i64 h = 0; h < H + G; h++) {
            float *head = qkv + r * row + h * D;
            if (l->query_norm) rms_norm(head, h < H ? l->query_norm : l->key_norm, head, 1, D, epsilon);
            rotate(head, cos + r * D, sin + r * D, D / 2);
        }
    attend(qkv, row, D, qkv + H * D, row, D, qkv + (H + G) * D, row, D, keys, values, written, bounds, runs,
           slots, attended, M, G, H / G, D, scale, threads);
    linear(attended, l->output.panels, l->output.bias, middle, M, H * D, W, 0, threads);
    add(middle, x, M * W);
    rms_norm(middle, l->second_norm, normed, M, W, epsilon);
    linear(normed, l->gated.panels, l->gated.bias, inner, M, W, l->inner, 1, threads);
    linear(inner, l->down.panels, l->down.bias, y, M, l->inner, W, 0, threads);
    add(y, middle, M * W);
}
