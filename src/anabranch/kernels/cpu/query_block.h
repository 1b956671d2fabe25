// Attention for a block of queries that see the same keys, each up to its own limit. Every query has a lane, so
// fp32 keys and values are read in place, and the softmax never adds across a vector.
//
// Shapes: D head width, which is a multiple of 8. Key j is at keys + slots[j] * stride.

#include "kernels.h"

// WIDE vectors of queries times DEEP keys fill the registers.
enum { WIDE = LANES == 16 ? 2 : 3, QUERY_BLOCK = WIDE * LANES, DEEP = LANES / 2, SPAN = 48 };

typedef struct { vec part[WIDE]; } Lanes;
#define LANE(lanes, q) (((float *)&(lanes))[q])

// A query sees the keys before its limit. Under a window the keys have `positions`, which must also reach its floor,
// and no floor is lower than the first. Both are floats, which count exactly up to 2^24.
typedef struct { Lanes limits, floors; const i64 *positions; } Mask;

// The offsets of up to SPAN keys from `done`, with the last one repeated to fill a vector. Returns how many are real.
INLINE i64 locate(const i64 *slots, i64 stride, i64 done, i64 longest, i64 at[SPAN]) {
    const i64 count = MIN(SPAN, longest - done);
    for (i64 j = 0; j < padded(count); j++) at[j] = slots[done + MIN(j, count - 1)] * stride;
    return count;
}

// Slots are scattered, so the processor cannot guess the next ones.
INLINE void prefetch_slots(Numbers states, const i64 *slots, i64 stride, i64 first, i64 end, i64 D) {
    for (i64 j = first; j < end; j++) {
        const char *row = address(states, slots[j] * stride), *row_end = address(states, slots[j] * stride + D);
        for (; row < row_end; row += LINE) __builtin_prefetch(row, 0, 2);
    }
}

// Point to the `count` rows at the offsets `at`, with the last one repeated. Rows in bf16 are widened into `spare`.
INLINE void find_rows(Numbers states, const i64 at[SPAN], i64 count, i64 D, float *spare, const float *rows[SPAN]) {
    for (i64 j = 0; j < padded(count); j++)
        rows[j] = states.kind == BF16 ? spare + MIN(j, count - 1) * D : address(states, at[j]);
    for (i64 j = 0; j < count && states.kind == BF16; j++)
        for (i64 d = 0; d < D; d += LANES) store(spare + j * D + d, load_number(states, at[j] + d, D - d), D - d);
}

// out[j] = the sum over d of rows[j][d] * queries[d].
static void dots(const Lanes *queries, i64 D, const float *const *rows, i64 count, Lanes *out) {
    for (i64 j = 0; j < count; j += DEEP) {
        vec sums[DEEP][WIDE];
        EACH(i, DEEP) EACH(w, WIDE) sums[i][w] = splat(0);
        for (i64 d = 0; d < D; d++)
            EACH(i, DEEP) EACH(w, WIDE) sums[i][w] += splat(rows[j + i][d]) * queries[d].part[w];
        EACH(i, DEEP) EACH(w, WIDE) out[j + i].part[w] = sums[i][w];
    }
}

// out[d] += the sum over j of rows[j][d] * weights[j].
static void add_weighted_rows(const Lanes *weights, i64 D, const float *const *rows, i64 count, Lanes *out) {
    for (i64 d = 0; d < D; d += DEEP) {
        vec sums[DEEP][WIDE];
        EACH(i, DEEP) EACH(w, WIDE) sums[i][w] = out[d + i].part[w];
        for (i64 j = 0; j < count; j++)
            EACH(i, DEEP) EACH(w, WIDE) sums[i][w] += splat(rows[j][d + i]) * weights[j].part[w];
        EACH(i, DEEP) EACH(w, WIDE) out[d + i].part[w] = sums[i][w];
    }
}

INLINE int is_before_every_window(const Mask *mask, i64 done, i64 count) {
    for (i64 j = 0; j < count; j++)
        if (!mask->positions || mask->positions[done + j] >= LANE(mask->floors, 0)) return 0;
    return 1;
}

// Cap the scores, and make those of unseen keys -inf.
INLINE void finish_scores(Lanes *scores, i64 done, i64 count, const Mask *mask, float softcap) {
    EACH(w, WIDE) {
        const vec limits = mask->limits.part[w], unseen = splat(-INFINITY);
        for (i64 j = 0; j < count && softcap; j++) scores[j].part[w] = capped(scores[j].part[w], softcap);
        if (-largest_of(-limits)[0] < done + count)
            for (i64 j = 0; j < count; j++) scores[j].part[w] = where(splat(done + j) < limits, scores[j].part[w], unseen);
        for (i64 j = 0; j < count && mask->positions; j++)
            scores[j].part[w] = where(splat(mask->positions[done + j]) >= mask->floors.part[w], scores[j].part[w], unseen);
    }
}

// `queries` and `out` are [D], and the queries are scaled already. `out` is left to be divided by `total`, the sum of
// the weights under `peak`. Every query sees a key, and no limit passes `longest`.
static void attend_query_block(const Lanes *queries, const Mask *mask, float softcap, i64 D, Numbers keys,
                               Numbers values, const i64 *slots, i64 stride, i64 longest, Lanes *peak, Lanes *total,
                               Lanes *out) {
    memset(out, 0, D * sizeof(Lanes));
    // The peak starts finite, since a window may hide a whole span from some queries.
    EACH(w, WIDE) peak->part[w] = splat(-1e30f), total->part[w] = splat(0);
    prefetch_slots(keys, slots, stride, 0, MIN(SPAN, longest), D);
    for (i64 done = 0; done < longest; done += SPAN) {
        if (is_before_every_window(mask, done, MIN(SPAN, longest - done))) continue;
        Lanes scores[SPAN] ALIGNED;
        float spare[SPAN * D] ALIGNED;
        const float *rows[SPAN];
        i64 at[SPAN];
        const i64 count = locate(slots, stride, done, longest, at);
        find_rows(keys, at, count, D, spare, rows);
        for (i64 j = 0; j < count; j += DEEP) {
            prefetch_slots(values, slots + done, stride, j, MIN(j + DEEP, count), D);
            prefetch_slots(keys, slots + done + SPAN, stride, j, MIN(j + DEEP, longest - done - SPAN), D);
            dots(queries, D, rows + j, DEEP, scores + j);
        }
        finish_scores(scores, done, count, mask, softcap);
        EACH(w, WIDE) {
            vec new_peak = peak->part[w];
            for (i64 j = 0; j < count; j++) new_peak = larger(new_peak, scores[j].part[w]);
            const vec decay = exponential(peak->part[w] - new_peak);
            vec sum = total->part[w] * decay;
            for (i64 j = 0; j < count; j++) sum += scores[j].part[w] = exponential(scores[j].part[w] - new_peak);
            for (i64 d = 0; d < D; d++) out[d].part[w] *= decay;
            peak->part[w] = new_peak, total->part[w] = sum;
        }
        find_rows(values, at, count, D, spare, rows);
        add_weighted_rows(scores, D, rows, count, out);
    }
}

// Give the queries at these addresses a lane each.
INLINE void to_lanes(const float *const heads[QUERY_BLOCK], i64 D, float scale, Lanes *lanes) {
    for (i64 d = 0; d < D; d += LANES) EACH(w, WIDE) {
        vec v[LANES];
        EACH(i, LANES) v[i] = load(heads[w * LANES + i] + d, D - d) * scale;
        transpose(v);
        EACH(i, LANES) if (d + i < D) lanes[d + i].part[w] = v[i];
    }
}

// The reverse, for the first `count` lanes.
INLINE void from_lanes(const Lanes *lanes, const Lanes *scale, i64 count, i64 D, float *const heads[QUERY_BLOCK]) {
    for (i64 d = 0; d < D; d += LANES) EACH(w, WIDE) {
        vec v[LANES];
        EACH(i, LANES) v[i] = lanes[MIN(d + i, D - 1)].part[w] * scale->part[w];
        transpose(v);
        EACH(i, LANES) if (w * LANES + i < count) store(heads[w * LANES + i] + d, v[i], D - d);
    }
}
