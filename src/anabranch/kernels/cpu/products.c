// Matrix products in fp32: `linear` for decoding, on weights that were packed once, and `product` for training.
//
// A row's result never depends on the other rows, nor on the number of threads. Shapes: M rows, K inputs, N outputs.

#include "vectors.h"

enum { PANEL = 2 * LANES, TALLEST = 6, SLAB = 16 * TALLEST, DEPTH = 288, BREADTH = 96 * PANEL, SHARE = 6 * PANEL };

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

// Copy `count` lines of `depth` entries to [count / width, depth, width], with zeros after the last line. Entry k of
// line i is at i * across + k * along, and one of those two strides is 1.
INLINE void pack(const int width, const float *from, i64 across, i64 along, i64 count, i64 depth, float *to) {
    const i64 whole = count / width * width;
    i64 done = 0;
    if (across == 1)
        for (; done < depth; done++) {
            for (i64 i = 0; i < whole; i += LINE) __builtin_prefetch(from + (done + 8) * along + i);
            for (i64 i = 0; i < whole; i += width)
                memcpy(to + i * depth + done * width, from + done * along + i, width * sizeof(float));
        }
    else
        for (i64 i = 0; i < whole; i += width)
            for (done = 0; done + LANES < depth; done += LANES)
                // Where a vector overhangs a row of `to`, the next one writes over that.
                UNROLLED for (int first = 0; first < width; first += LANES) {
                    vec v[LANES];
                    UNROLLED for (int j = 0; j < LANES; j++) {
                        const float *line = from + (i + MIN(first + j, width - 1)) * across + done;
                        __builtin_prefetch(line + width * across, 0, 2);
                        v[j] = AT(line);
                    }
                    transpose(v);
                    UNROLLED for (int k = 0; k < LANES; k++) AT(to + i * depth + (done + k) * width + first) = v[k];
                }
    for (i64 i = 0; i < count; i += width)
        for (i64 k = i < whole ? done : 0; k < depth; k++)
            for (i64 j = 0; j < width; j++)
                to[i * depth + k * width + j] = i + j < count ? from[(i + j) * across + k * along] : 0;
}

static void block(const float *a, const float *b, i64 depth, float *c, i64 N, i64 rows, i64 columns, int add) {
    vec left[TALLEST] = {0}, right[TALLEST] = {0};
    for (i64 r = 0; r < rows; r++) __builtin_prefetch(c + r * N, 1), __builtin_prefetch(c + r * N + PANEL - 1, 1);
    for (const float *end = b + depth * PANEL; b < end; a += TALLEST, b += PANEL) {
        vec one = AT(b), other = AT(b + LANES);
        UNROLLED for (int r = 0; r < TALLEST; r++) left[r] += splat(a[r]) * one, right[r] += splat(a[r]) * other;
    }
    UNROLLED for (int r = 0; r < TALLEST; r++) {
        if (r < rows && columns == PANEL) {
            if (add) left[r] += AT(c + r * N), right[r] += AT(c + r * N + LANES);
            AT(c + r * N) = left[r], AT(c + r * N + LANES) = right[r];
        } else if (r < rows) {
            vec sums[2] = {left[r], right[r]};
            for (i64 j = 0; j < columns; j++) c[r * N + j] = (add ? c[r * N + j] : 0) + ((float *)sums)[j];
        }
    }
}

// c = a b, or c += a b, where c is contiguous and the others may be transposed. A panel of b stays in the first-level
// cache while a slab of a passes from the second. `scratch` holds DEPTH * BREADTH floats.
void product(const float *a, i64 a_row, i64 a_column, const float *b, i64 b_row, i64 b_column, float *c,
             float *scratch, i64 M, i64 K, i64 N, i64 add, i64 threads) {
    const i64 strips = (M + TALLEST - 1) / TALLEST;
    const i64 slabs = (M + SLAB * threads - 1) / (SLAB * threads) * threads;
#pragma omp parallel num_threads(threads)
    for (i64 left = 0; left < N; left += BREADTH)
        for (i64 k = 0; k < K; k += DEPTH) {
            const i64 breadth = MIN(BREADTH, N - left), depth = MIN(DEPTH, K - k);
#pragma omp for schedule(static)
            for (i64 j = 0; j < breadth; j += SHARE)
                pack(PANEL, b + k * b_row + (left + j) * b_column, b_column, b_row, MIN(SHARE, breadth - j), depth,
                     scratch + j * depth);
#pragma omp for schedule(dynamic)
            for (i64 s = 0; s < slabs; s++) {
                const i64 top = strips * s / slabs * TALLEST, end = MIN(M, strips * (s + 1) / slabs * TALLEST);
                if (top >= end) continue;
                float slab[SLAB * DEPTH] __attribute__((aligned(64)));
                pack(TALLEST, a + top * a_row + k * a_column, a_row, a_column, end - top, depth, slab);
                for (i64 j = 0; j < breadth; j += PANEL)
                    for (i64 i = top; i < end; i += TALLEST) {
                        const float *ahead = scratch + (j + PANEL) * depth + (i - top) / TALLEST * 20 * LINE;
                        for (int line = 0; line < 20; line++) __builtin_prefetch(ahead + line * LINE, 0, 2);
                        block(slab + (i - top) * depth, scratch + j * depth, depth, c + i * N + left + j, N,
                              MIN(TALLEST, end - i), MIN(PANEL, breadth - j), add || k);
                    }
            }
        }
}
