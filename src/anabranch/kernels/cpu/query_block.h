// Attention for a block of queries that see the same keys, each up to its own limit. Every query has a lane, so
// keys and values are read in place, and the softmax never adds across a vector.
//
// Shapes: D head width. Key j is at keys + slots[j] * stride.

#include "vectors.h"

enum { WIDE = 3, QUERY_BLOCK = WIDE * LANES, DEEP = 4, SPAN = 12 * DEEP };

typedef struct { vec part[WIDE]; } Lanes;
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#define LANE(lanes, q) (((float *)&(lanes))[q])

// The offsets of up to SPAN keys from `done`, with the last one repeated to fill the rest. Returns how many are real.
INLINE i64 locate(const i64 *slots, i64 stride, i64 done, i64 longest, i64 at[SPAN]) {
    for (i64 j = 0; j < SPAN; j++) at[j] = slots[MIN(done + j, longest - 1)] * stride;
    return MIN(SPAN, longest - done);
}

// out[j] = the sum over d of rows[j][d] * queries[d].
static void dots(const Lanes *queries, i64 D, const float *rows, const i64 *at, i64 count, Lanes *out) {
    for (i64 j = 0; j < count; j += DEEP) {
        vec sums[DEEP][WIDE] = {0};
        const float *row[DEEP] = {rows + at[j], rows + at[j + 1], rows + at[j + 2], rows + at[j + 3]};
        if (j + DEEP < count)
            EACH(i, DEEP) for (i64 d = 0; d < D; d += LINE) __builtin_prefetch(rows + at[j + DEEP + i] + d);
        for (i64 d = 0; d < D; d++) EACH(i, DEEP) EACH(w, WIDE) sums[i][w] += splat(row[i][d]) * queries[d].part[w];
        EACH(i, DEEP) EACH(w, WIDE) out[j + i].part[w] = sums[i][w];
    }
}

// out[d] += the sum over j of rows[j][d] * weights[j].
static void add_weighted_rows(const Lanes *weights, i64 D, const float *rows, const i64 *at, i64 count, Lanes *out) {
    for (i64 d = 0; d < D; d += DEEP) {
        vec sums[DEEP][WIDE];
        EACH(i, DEEP) EACH(w, WIDE) sums[i][w] = out[d + i].part[w];
        for (i64 j = 0; j < count; j++) {
            const float *row = rows + at[j] + d;
            EACH(i, DEEP) EACH(w, WIDE) sums[i][w] += splat(row[i]) * weights[j].part[w];
        }
        EACH(i, DEEP) EACH(w, WIDE) out[d + i].part[w] = sums[i][w];
    }
}

// Scores of keys at or past a lane's limit become -inf. Limits are floats, which count exactly up to 2^24.
INLINE void mask_scores(Lanes *scores, i64 done, i64 count, const Lanes *limits) {
    EACH(w, WIDE) if (-largest_of(-limits->part[w])[0] < done + count)
        for (i64 j = 0; j < count; j++)
            scores[j].part[w] = where(splat(done + j) < limits->part[w], scores[j].part[w], splat(-INFINITY));
}

// `queries` and `out` are [D], and the queries are scaled already. `out` is left to be divided by `total`, the sum of
// the weights under `peak`. Every limit is at least 1, and at most `longest`.
static void attend_query_block(const Lanes *queries, const Lanes *limits, i64 D, const float *keys,
                               const float *values, const i64 *slots, i64 stride, i64 longest, Lanes *peak,
                               Lanes *total, Lanes *out) {
    memset(out, 0, D * sizeof(Lanes));
    EACH(w, WIDE) peak->part[w] = splat(-INFINITY), total->part[w] = splat(0);
    for (i64 done = 0; done < longest; done += SPAN) {
        Lanes scores[SPAN];
        i64 at[SPAN];
        const i64 count = locate(slots, stride, done, longest, at);
        dots(queries, D, keys, at, count, scores);
        mask_scores(scores, done, count, limits);
        EACH(w, WIDE) {
            vec new_peak = peak->part[w];
            for (i64 j = 0; j < count; j++) new_peak = larger(new_peak, scores[j].part[w]);
            const vec decay = exponential(peak->part[w] - new_peak);
            vec sum = total->part[w] * decay;
            for (i64 j = 0; j < count; j++) {
                for (i64 d = w * LINE; d < D; d += WIDE * LINE) __builtin_prefetch(values + at[j] + d);
                sum += scores[j].part[w] = exponential(scores[j].part[w] - new_peak);
            }
            for (i64 d = 0; d < D; d++) out[d].part[w] *= decay;
            peak->part[w] = new_peak, total->part[w] = sum;
        }
        add_weighted_rows(scores, D, values, at, count, out);
    }
}
