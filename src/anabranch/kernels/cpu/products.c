// Matrix products, y = x W'. Decoding packs its weights once, and training packs them as it goes.
//
// Sums are always in fp32. A product `in_bf16` rounds both factors to bf16 while it packs them, so it needs no copy of
// either. Weights that are only stored in bf16 or int8 give exactly the result that they would give in fp32.
// A row's result never depends on the other rows, nor on the number of threads.
//
// Shapes: M rows, K inputs, N outputs.

#include "packing.h"

// A strip of up to TALLEST rows times a panel of outputs fills the registers. A slab of strips, DEPTH inputs deep,
// stays in the second-level cache while the panels pass.
enum { TALLEST = 3 * LANES / 4, STRIPS = 12, STRIPS_TO_WIDEN = 3 };

i64 multiplies_bf16(void) { return HAS_BF16; }

#if HAS_BF16
INLINE vec add_pair_products(vec sum, vec a, vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
INLINE vec add_pair_products(vec sum, vec a, vec b) { __builtin_unreachable(); }
#endif

// Each word of weights holds one or more parts, and each part meets one word of the inputs.
INLINE int parts_of(const int paired, const Kind kind) { return (1 << kind) >> paired; }

INLINE vec part_of(const int paired, const Kind kind, vec word, const int part) {
    if (parts_of(paired, kind) == 1) return word;
    if (kind == BF16) return (vec)(part ? (uvec)word & 0xffff0000 : (uvec)word << 16);
#define BYTE(i) __builtin_convertvector((ivec)((uvec)word << (24 - 8 * (i))) >> 24, vec)
    // So small an integer is exact in bf16, which leaves its lower half empty.
    return paired ? (vec)((uvec)BYTE(2 * part) >> 16 | (uvec)BYTE(2 * part + 1)) : BYTE(part);
}

// One strip times one panel. Meanwhile it fetches the weights at `ahead`, `pace` bytes for each word, so that memory
// and arithmetic overlap.
typedef struct {
    const vec *strip, *panel;
    const char *ahead;
    const float *scales, *bias;
    float *y;
    i64 words, pace, y_row, columns, add;
} Tile;

INLINE void multiply_tile(const int paired, const Kind kind, const int rows, const Tile *tile) {
    vec left[TALLEST] = {0}, right[TALLEST] = {0};
    const vec *x = tile->strip;
    const char *ahead = tile->ahead;
    const i64 pace = tile->pace;
    EACH(r, rows) EACH(i, 3) __builtin_prefetch(tile->y + r * tile->y_row + i * (PANEL - 1) / 2, 1, 2);
    for (const vec *w = tile->panel, *end = w + 2 * tile->words; w < end; w += 2, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (pace > LINE) __builtin_prefetch(ahead + LINE, 0, 2);
        EACH(part, parts_of(paired, kind)) {
            // With 16 registers there is none to keep a word in, so make the compiler read it again for each part.
            if (LANES < 16 && kind != FP32) __asm__ volatile("" : "+r"(w));
            const vec a = part_of(paired, kind, w[0], part), b = part_of(paired, kind, w[1], part);
            EACH(r, rows) {
                const vec input = splat(((const float *)x)[r]);
                if (!paired) left[r] += input * a, right[r] += input * b;
                else left[r] = add_pair_products(left[r], input, a), right[r] = add_pair_products(right[r], input, b);
            }
            x++;
        }
    }
    vec sums[TALLEST][2];
    EACH(r, rows) sums[r][0] = left[r], sums[r][1] = right[r];
    for (int r = 0; r < rows; r++) EACH(side, 2) {
        float *y = tile->y + r * tile->y_row + side * LANES;
        const i64 count = tile->columns - side * LANES;
        vec scale = splat(1), start = splat(0);
        if (tile->scales) scale = load(tile->scales + side * LANES, count);
        if (tile->add) start = load(y, count);
        if (tile->bias) start += load(tile->bias + side * LANES, count);
        store(y, multiply_add(sums[r][side], scale, start), count);
    }
}

// Each height is compiled apart, so that its sums stay in registers.
INLINE void multiply_by_height(const int paired, const Kind kind, i64 rows, const Tile *tile) {
#define HEIGHT(n) case n: if (n <= TALLEST) multiply_tile(paired, kind, MIN(n, TALLEST), tile); break;
    switch (rows) {
        HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
        HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
    }
}

static void multiply(Form form, Kind kind, i64 rows, const Tile *tile) {
    if (HAS_BF16 && form == PAIRED && kind == BF16) multiply_by_height(1, BF16, rows, tile);
    else if (HAS_BF16 && form == PAIRED) multiply_by_height(1, INT8, rows, tile);
    else if (kind == FP32) multiply_by_height(0, FP32, rows, tile);
    else if (kind == BF16) multiply_by_height(0, BF16, rows, tile);
    else multiply_by_height(0, INT8, rows, tile);
}

// Write a panel of int8 in bf16 pairs or in fp32, so that the strips of a tall slab need not each convert it.
INLINE void widen_as(const int paired, const vec *panel, i64 words, vec *wide) {
    for (const vec *w = panel; w < panel + 2 * words; w += 2)
        EACH(part, parts_of(paired, INT8)) EACH(side, 2) *wide++ = part_of(paired, INT8, w[side], part);
}

static const vec *widen(Form form, const vec *panel, i64 words, vec *wide) {
    if (HAS_BF16 && form == PAIRED) widen_as(1, panel, words, wide);
    else widen_as(0, panel, words, wide);
    return wide;
}

// One slab of rows times the panels from `first` up to `end`.
static void multiply_slab(Lines x, Form form, i64 rows, const Weights *weights, i64 first, i64 end, float *y, i64 y_row,
                          i64 add) {
    vec slab[STRIPS * DEPTH] ALIGNED, wide[2 * DEPTH] ALIGNED;
    const i64 strips = ceil_div(rows, TALLEST), height = ceil_div(rows, strips);
    const int widens = weights->kind == INT8 && strips >= STRIPS_TO_WIDEN;
    const Kind kind = !widens ? weights->kind : form == PAIRED ? BF16 : FP32;
    const i64 growth = widens ? parts_of(form == PAIRED, INT8) : 1;
    Tile tile = {.pace = ceil_div(2 * sizeof(vec), strips * growth), .y_row = y_row};
    for (i64 k = 0; k < weights->K; k += DEPTH) {
        const i64 depth = MIN(DEPTH, weights->K - k), words = words_in(depth, form_of(weights));
        pack(form, from_entry(x, 0, k), rows, depth, height, 1, slab);
        tile.words = words * growth, tile.add = add || k;
        for (i64 p = first; p < end; p++) {
            const int goes_deeper = p + 1 == end && k + DEPTH < weights->K;
            const vec *next = goes_deeper ? panel_at(weights, k + DEPTH, first) : panel_at(weights, k, p + 1);
            tile.panel = panel_at(weights, k, p), tile.columns = weights->N - p * PANEL;
            if (widens) tile.panel = widen(form, tile.panel, words, wide);
            tile.scales = weights->scales ? weights->scales + p * PANEL : NULL;
            tile.bias = weights->bias && !k ? weights->bias + p * PANEL : NULL;
            for (i64 s = 0; s * height < rows; s++) {
                tile.strip = slab + s * padded(words_in(depth, form)), tile.y = y + s * height * y_row + p * PANEL;
                // The strips together fetch the next panel. A single strip outruns memory, so it fetches its own.
                tile.ahead = strips == 1 ? (char *)tile.panel + 4096 : (char *)next + s * tile.words * tile.pace;
                multiply(form, kind, MIN(height, rows - s * height), &tile);
            }
        }
    }
}

// y = x W' scales + bias + adapter(x), which is written or added. Threads divide the rows, and also the outputs if the
// rows are few. With `in_bf16`, the weights must not be in fp32.
void linear(const Lines *x, const Weights *weights, float *y, i64 y_row, i64 M, i64 add, i64 in_bf16, i64 threads) {
    if (weights->K * weights->N * (M + 8) < 1 << 19) threads = 1;
    const Form form = !in_bf16 ? EXACT : HAS_BF16 ? PAIRED : ROUNDED;
    const i64 panels = ceil_div(weights->N, PANEL), strips = ceil_div(M, TALLEST), fewest = ceil_div(strips, STRIPS);
    const i64 shares = MAX(1, threads / MAX(1, fewest));
    const i64 slabs = shares > 1 ? fewest : ceil_div(fewest, threads) * threads;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 slab = 0; slab < slabs; slab++)
        for (i64 share = 0; share < shares; share++) {
            const i64 top = strips * slab / slabs * TALLEST, bottom = MIN(M, strips * (slab + 1) / slabs * TALLEST);
            const i64 first = panels * share / shares, end = panels * (share + 1) / shares;
            const Lines inputs = from_entry(*x, top, 0);
            if (top < bottom)
                multiply_slab(inputs, form, bottom - top, weights, first, end, y + top * y_row, y_row, add);
        }
    if (!weights->down) return;
    const i64 rank = weights->down->N;
    float *inner = malloc(M * rank * sizeof(float));
    linear(x, weights->down, inner, rank, M, 0, in_bf16, threads);
    linear(&(Lines){{inner, FP32}, rank, 1}, weights->up, y, y_row, M, 1, in_bf16, threads);
    free(inner);
}

// The same for weights that are not packed. It packs as many at a time as fit `scratch`, which holds `room` floats.
void product(const Lines *x, const Lines *w, float *y, vec *scratch, i64 room, i64 M, i64 K, i64 N, i64 add,
             i64 in_bf16, i64 threads) {
    const i64 depth = MIN(ceil_div(K, DEPTH), 3) * DEPTH, breadth = room / depth / PANEL * PANEL;
    for (i64 n = 0; n < N; n += breadth)
        for (i64 k = 0; k < K; k += depth) {
            const Weights block = {scratch, MIN(breadth, N - n), MIN(depth, K - k), in_bf16 ? BF16 : FP32};
            const Lines inputs = from_entry(*x, 0, k), weights = from_entry(*w, n, k);
            pack_weights(&weights, &block, threads);
            linear(&inputs, &block, y + n, N, M, add || k, in_bf16, threads);
        }
}
