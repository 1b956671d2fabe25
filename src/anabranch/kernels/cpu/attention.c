// Graph attention for training in fp32, forward and backward, with no mask and no copy of any key.
//
// Shapes: T rows, G key-value heads, S query heads for each of those, D head width.
// Queries are [T, G * S, D], and keys and values [T, G, D]. The caller adds any sinks to `out` and `lse`.

#include "query_block.h"

// Up to QUERY_BLOCK queries of one slice: its (row, head) pairs from number `first` up to `end`, where pair n is
// in row n / S. Row r sees the first r + `ahead` of the keys that are listed in `slots` and `positions` from
// `start`. The last of those is its own.
typedef struct { i64 first, end, start, ahead; } Tile;

i64 query_block(void) { return QUERY_BLOCK; }

// Where each query is among the [T, G * S] heads, and what it sees. Spare lanes repeat the last.
INLINE i64 locate_queries(Tile tile, const i64 *positions, i64 window, i64 g, i64 G, i64 S, i64 heads[QUERY_BLOCK],
                          Mask *mask) {
    mask->positions = window ? positions + tile.start : NULL;
    for (i64 q = 0; q < QUERY_BLOCK; q++) {
        const i64 pair = MIN(tile.first + q, tile.end - 1), row = pair / S;
        heads[q] = (row * G + g) * S + pair % S, LANE(mask->limits, q) = row + tile.ahead;
        if (window) LANE(mask->floors, q) = mask->positions[row + tile.ahead - 1] - window + 1;
    }
    return (tile.end - 1) / S + tile.ahead;
}

static void read_heads(const float *states, const i64 heads[QUERY_BLOCK], i64 D, float scale, Lanes *lanes) {
    const float *addresses[QUERY_BLOCK];
    for (i64 q = 0; q < QUERY_BLOCK; q++) addresses[q] = states + heads[q] * D;
    to_lanes(addresses, D, scale, lanes);
}

static void write_heads(const Lanes *lanes, const Lanes *scale, const i64 heads[QUERY_BLOCK], i64 count, i64 D,
                        float *states) {
    float *addresses[QUERY_BLOCK];
    for (i64 q = 0; q < QUERY_BLOCK; q++) addresses[q] = states + heads[q] * D;
    from_lanes(lanes, scale, count, D, addresses);
}

// `lse` is [T, G * S], each query's log-sum-exp.
void attend_forward(const float *query, float *key, float *value, float *out, float *lse, const Tile *tiles,
                    const i64 *slots, const i64 *positions, i64 count, i64 G, i64 S, i64 D, const Variant *variant,
                    i64 threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
    for (i64 g = 0; g < G; g++)
        for (i64 t = 0; t < count; t++) {
            Lanes queries[D] ALIGNED, mixed[D] ALIGNED, peak, total;
            Mask mask;
            i64 heads[QUERY_BLOCK];
            const i64 longest = locate_queries(tiles[t], positions, variant->window, g, G, S, heads, &mask);
            const i64 real = tiles[t].end - tiles[t].first;
            read_heads(query, heads, D, variant->scale, queries);
            attend_query_block(queries, &mask, variant->softcap, D, (Numbers){key + g * D}, (Numbers){value + g * D},
                               slots + tiles[t].start, G * D, longest, &peak, &total, mixed);
            for (i64 q = 0; q < real; q++) lse[heads[q]] = LANE(peak, q) + logf(LANE(total, q));
            EACH(w, WIDE) total.part[w] = 1 / total.part[w];
            write_heads(mixed, &total, heads, real, D, out);
        }
}

enum { SPREAD_KEYS = 6, SPREAD_VECTORS = LANES / 4 };

INLINE void spread_part(const int vectors, const i64 width, const Lanes *weights, const float *states, const i64 *heads,
                        i64 real, i64 D, const i64 *at, float *rows) {
    vec sums[SPREAD_KEYS][SPREAD_VECTORS];
    EACH(i, SPREAD_KEYS) EACH(v, vectors) sums[i][v] = splat(0);
    for (i64 q = 0; q < real; q++) EACH(i, SPREAD_KEYS) EACH(v, vectors)
        sums[i][v] += splat(LANE(weights[i], q)) * load(states + heads[q] * D + v * LANES, width);
    EACH(i, SPREAD_KEYS) EACH(v, vectors) {
        float *row = rows + at[i] + v * LANES;
        store(row, load(row, width) + sums[i][v], width);
    }
}

// rows[j] += the sum over the real queries q of weights[j][q] * states[q]. Weights past `count` are zero.
static void spread(const Lanes *weights, const float *states, const i64 *heads, i64 real, i64 D, const i64 *at,
                   i64 count, float *rows) {
    for (i64 j = 0; j < count; j += SPREAD_KEYS) {
        i64 d = 0;
        for (; d + SPREAD_VECTORS * LANES <= D; d += SPREAD_VECTORS * LANES)
            spread_part(SPREAD_VECTORS, LANES, weights + j, states + d, heads, real, D, at + j, rows + d);
        for (; d < D; d += LANES) spread_part(1, D - d, weights + j, states + d, heads, real, D, at + j, rows + d);
    }
}

// The tiles are divided into `splits`, each of which adds to its own zeroed grad_key and grad_value, [splits, T, G, D].
// So no two threads add to one place, and the order of the additions is fixed.
void attend_backward(const float *query, const float *key, const float *value, const float *out, const float *lse,
                     const float *grad_out, float *grad_query, float *grad_key, float *grad_value, i64 T, i64 splits,
                     const Tile *tiles, const i64 *slots, const i64 *positions, i64 count, i64 G, i64 S, i64 D,
                     const Variant *variant, i64 threads) {
    const float scale = variant->scale, softcap = variant->softcap;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 g = 0; g < G; g++)
        for (i64 split = 0; split < splits; split++)
            for (i64 t = split; t < count; t += splits) {
                Lanes queries[D] ALIGNED, grads[D] ALIGNED, mixed[D] ALIGNED, sum, delta = {0}, one;
                Mask mask;
                i64 heads[QUERY_BLOCK], at[SPAN];
                const i64 longest = locate_queries(tiles[t], positions, variant->window, g, G, S, heads, &mask);
                const i64 real = tiles[t].end - tiles[t].first;
                read_heads(query, heads, D, scale, queries);
                read_heads(grad_out, heads, D, 1, grads);
                read_heads(out, heads, D, 1, mixed);
                for (i64 d = 0; d < D; d++) EACH(w, WIDE) delta.part[w] += grads[d].part[w] * mixed[d].part[w];
                for (i64 q = 0; q < QUERY_BLOCK; q++) LANE(sum, q) = lse[heads[q]], LANE(one, q) = 1;
                memset(mixed, 0, sizeof mixed);
                for (i64 done = 0; done < longest; done += SPAN) {
                    if (is_before_every_window(&mask, done, MIN(SPAN, longest - done))) continue;
                    Lanes weights[SPAN] ALIGNED, grad_scores[SPAN] ALIGNED;
                    const float *keys[SPAN], *values[SPAN];
                    const i64 seen = locate(slots + tiles[t].start, G * D, done, longest, at);
                    for (i64 j = 0; j < padded(seen); j++) keys[j] = key + g * D + at[j], values[j] = value + g * D + at[j];
                    dots(queries, D, keys, seen, weights);
                    dots(grads, D, values, seen, grad_scores);
                    finish_scores(weights, done, seen, &mask, softcap);
                    for (i64 j = 0; j < seen; j++) EACH(w, WIDE) {
                        const vec score = weights[j].part[w], weight = exponential(score - sum.part[w]);
                        vec grad = weight * (grad_scores[j].part[w] - delta.part[w]) * scale;
                        if (softcap) grad *= larger(1 - score * score / (softcap * softcap), splat(0));
                        weights[j].part[w] = weight, grad_scores[j].part[w] = grad;
                    }
                    for (i64 j = seen; j % SPREAD_KEYS; j++)
                        weights[j] = grad_scores[j] = (Lanes){0}, at[j] = at[0];
                    add_weighted_rows(grad_scores, D, keys, seen, mixed);
                    spread(grad_scores, query, heads, real, D, at, seen, grad_key + (split * T * G + g) * D);
                    spread(weights, grad_out, heads, real, D, at, seen, grad_value + (split * T * G + g) * D);
                }
                write_heads(mixed, &one, heads, real, D, grad_query);
            }
}
