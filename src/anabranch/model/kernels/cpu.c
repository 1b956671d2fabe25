// Decoding on a CPU in fp32: a matrix product for few rows, attention over the KV pool in place, and a whole layer.
//
// Vectors are the compiler's own, so it needs no intrinsics. A row's result never depends on the other rows.
// Shapes: M rows, K inputs, N outputs, G key-value heads, D head width.

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 8, PANEL = 2 * LANES, TALLEST = 6, SLAB = 16 * TALLEST, TILE = 8, BLOCK = 4 * LANES, LINE = 16 };

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define AT(pointer) (*(vec *)(pointer))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }
INLINE float sum_of(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE vec largest_of(vec v) {
    v = larger(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = larger(v, SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return larger(v, SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
}

INLINE vec pair_sums(vec a, vec b) {
    return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Lane i of the result is the sum of v[i].
INLINE vec sums_of(const vec v[LANES]) {
    vec low = pair_sums(pair_sums(v[0], v[1]), pair_sums(v[2], v[3]));
    vec high = pair_sums(pair_sums(v[4], v[5]), pair_sums(v[6], v[7]));
    return SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven Taylor terms reach fp32's precision. x is at most 80, and under -80
// the result is 0, so that no denormal slows what follows.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return where(x < -80.f, splat(0), series * (vec)((((ivec)shifted & 0x1ff) + 127) << 23));
}

// Up to TALLEST rows times one panel, [K, PANEL], held in registers. Meanwhile it fetches the weights at `ahead`,
// `pace` floats for each input, so that memory and arithmetic overlap.
INLINE void strip(const int rows, const float *x, i64 K, const float *panel, const float *ahead, i64 pace,
                  const float *bias, i64 gated, float *y, i64 width, i64 columns) {
    vec left[TALLEST], right[TALLEST];
    UNROLLED for (int r = 0; r < rows; r++) left[r] = AT(bias), right[r] = AT(bias + LANES);
    for (i64 k = 0; k < K; k++) {
        __builtin_prefetch(ahead + k * pace, 0, 2);
        vec a = AT(panel + k * PANEL), b = AT(panel + k * PANEL + LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            vec input = splat(x[r * K + k]);
            left[r] += input * a, right[r] += input * b;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vec out[2] = {left[r], right[r]};
        if (gated) out[0] = left[r] * right[r] / (1 + exponential(-larger(splat(-80), left[r])));
        if (columns == PANEL) AT(y + r * width) = out[0], AT(y + r * width + LANES) = out[1];
        else if (columns == LANES) AT(y + r * width) = out[0];
        else memcpy(y + r * width, out, columns * sizeof(float));
    }
}

// y = x W' + bias, for weights in panels, [N / PANEL, K, PANEL]. Where `gated`, a panel's left half is a gate and its
// right half what is gated, and y = silu(left) * right.
void linear(const float *x, const float *panels, const float *bias, float *y, i64 M, i64 K, i64 N, i64 gated,
            i64 threads) {
    const i64 step = gated ? LANES : PANEL, count = (N + step - 1) / step;
#pragma omp parallel num_threads(threads) if (K * N * (M + 8) > 1 << 19)
    for (i64 top = 0; top < M; top += SLAB) {
        const i64 height = MIN(SLAB, M - top), strips = (height + TALLEST - 1) / TALLEST;
        const i64 pace = (PANEL + strips - 1) / strips;
#pragma omp for schedule(static) nowait
        for (i64 p = 0; p < count; p++)
            for (i64 s = 0; s < strips; s++) {
                const i64 first = top + height * s / strips, rows = top + height * (s + 1) / strips - first;
                const float *panel = panels + p * K * PANEL;
                const float *ahead = strips == 1 ? panel + 64 * PANEL : panel + K * PANEL + s * K * pace;
#define STRIP(n) case n: strip(n, x + first * K, K, panel, ahead, pace, bias + p * PANEL, gated, \
                               y + first * N + p * step, N, MIN(step, N - p * step)); break;
                switch (rows) { STRIP(1) STRIP(2) STRIP(3) STRIP(4) STRIP(5) STRIP(6) }
            }
    }
}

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

// One query meets the first `count` of a block of keys and values, which lie at the offsets `at`.
INLINE void meet(const i64 D, const float *query, const float *keys, const float *values, const i64 *at, i64 count,
                 float scale, Softmax *state, float *out) {
    vec scores[BLOCK / LANES], peak = state->peak;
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
typedef struct { const i64 *bounds; const Run *runs; const i64 *slots; } Reach;

// Neighbouring rows whose run at some depth starts at the same place, as a prompt does for its samples and their
// paths, take each block of it in turn while that is in the first-level cache.
INLINE void tile(const i64 D, const float *query, i64 row_stride, i64 head_stride, const float *keys,
                 const float *values, Reach reach, i64 rows, i64 G, i64 share, float scale, float *out) {
    Softmax states[TILE][share];
    i64 deepest = 0;
    for (i64 r = 0; r < rows; r++) {
        for (i64 h = 0; h < share; h++) states[r][h] = (Softmax){splat(-INFINITY), splat(0)};
        memset(out + r * G * share * D, 0, share * D * sizeof(float));
        if (reach.bounds[r + 1] - reach.bounds[r] > deepest) deepest = reach.bounds[r + 1] - reach.bounds[r];
    }
    for (i64 depth = 0; depth < deepest; depth++) {
        Run runs[TILE];
        for (i64 r = 0; r < rows; r++)
            runs[r] = reach.bounds[r] + depth < reach.bounds[r + 1] ? reach.runs[reach.bounds[r] + depth] : (Run){0, 0};
        for (i64 first = 0, last; first < rows; first = last) {
            i64 longest = 0;
            for (last = first; last < rows && runs[last].start == runs[first].start; last++)
                if (runs[last].length > longest) longest = runs[last].length;
            const i64 *slots = reach.slots + runs[first].start;
            for (i64 done = 0; done < longest; done += BLOCK) {
                i64 at[BLOCK];
                for (i64 j = 0; j < BLOCK; j++) at[j] = slots[MIN(done + j, longest - 1)] * G * D;
                // Slots are scattered, so the processor cannot guess the next ones.
                for (i64 j = done ? done + BLOCK : 0; j < MIN(done + 2 * BLOCK, longest); j++)
                    for (i64 d = slots[j] * G * D, end = d + D; d < end; d += LINE)
                        __builtin_prefetch(keys + d, 0, 2), __builtin_prefetch(values + d, 0, 2);
                for (i64 r = first; r < last; r++)
                    for (i64 h = 0; h < share && done < runs[r].length; h++)
                        meet(D, query + r * row_stride + h * head_stride, keys, values, at,
                             MIN(BLOCK, runs[r].length - done), scale, &states[r][h], out + (r * G * share + h) * D);
            }
        }
    }
    for (i64 r = 0; r < rows; r++)
        for (i64 h = 0; h < share; h++) {
            const float total = sum_of(states[r][h].total);
            for (i64 d = 0; d < D; d += LANES) AT(out + (r * G * share + h) * D + d) /= total;
        }
}

// Write each row's key and value to its slot of the pool, [slots, G, D], and then attend: out is [M, G * share, D].
void attend(const float *query, i64 query_row, i64 query_head, const float *key, i64 key_row, i64 key_head,
            const float *value, i64 value_row, i64 value_head, float *keys, float *values, const i64 *written,
            const i64 *bounds, const Run *runs, const i64 *slots, float *out, i64 M, i64 G, i64 share, i64 D,
            double scale, i64 threads) {
    for (i64 r = 0; r < M; r++)
        for (i64 g = 0; g < G; g++) {
            memcpy(keys + (written[r] * G + g) * D, key + r * key_row + g * key_head, D * sizeof(float));
            memcpy(values + (written[r] * G + g) * D, value + r * value_row + g * value_head, D * sizeof(float));
        }
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 r = 0; r < M; r += TILE)
        for (i64 g = 0; g < G; g++) {
#define TILE_OF(width) tile(width, query + r * query_row + g * share * query_head, query_row, query_head, \
                            keys + g * D, values + g * D, (Reach){bounds + r, runs, slots}, MIN(TILE, M - r), \
                            G, share, scale, out + (r * G + g) * share * D)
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
    Matrix mixed, output, gated, down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;  // The last two may be missing.
    i64 width, inner, heads, groups, head_width;
} Layer;

// A layer of Llama's form: y = h + mlp(norm(h)), where h = x + attention(norm(x)). `mixed` gives queries, keys and
// values at once. `scratch` holds M * (2 * width + inner + 2 * (heads + groups) * head_width) floats.
void layer(const Layer *l, double epsilon, double scale, const float *x, const float *cos, const float *sin,
           float *keys, float *values, const i64 *written, const i64 *bounds, const Run *runs, const i64 *slots,
           float *scratch, float *y, i64 M, i64 threads) {
    const i64 W = l->width, H = l->heads, G = l->groups, D = l->head_width, row = (H + 2 * G) * D;
    float *normed = scratch, *middle = normed + M * W, *inner = middle + M * W, *mixed = inner + M * l->inner;
    float *attended = mixed + M * row;
    rms_norm(x, l->first_norm, normed, M, W, epsilon);
    linear(normed, l->mixed.panels, l->mixed.bias, mixed, M, W, row, 0, threads);
    for (i64 r = 0; r < M; r++)
        for (i64 h = 0; h < H + G; h++) {
            float *head = mixed + r * row + h * D;
            if (l->query_norm) rms_norm(head, h < H ? l->query_norm : l->key_norm, head, 1, D, epsilon);
            rotate(head, cos + r * D, sin + r * D, D / 2);
        }
    attend(mixed, row, D, mixed + H * D, row, D, mixed + (H + G) * D, row, D, keys, values, written, bounds, runs,
           slots, attended, M, G, H / G, D, scale, threads);
    linear(attended, l->output.panels, l->output.bias, middle, M, H * D, W, 0, threads);
    add(middle, x, M * W);
    rms_norm(middle, l->second_norm, normed, M, W, epsilon);
    linear(normed, l->gated.panels, l->gated.bias, inner, M, W, l->inner, 1, threads);
    linear(inner, l->down.panels, l->down.bias, y, M, l->inner, W, 0, threads);
    add(y, middle, M * W);
}
