// Matrix products, y = x W'. Decoding packs its weights once, and training packs them as it goes.
//
// Sums are always in fp32. A product `in_bf16` rounds both factors to bf16 while it packs them, so it needs no copy of
// either. Weights that are only stored in bf16 give exactly the result that they would give in fp32.
// A row's result never depends on the other rows, nor on the number of threads.
//
// Shapes: M rows, K inputs, N outputs.

#include "kernels.h"

// A strip of up to TALLEST rows times a panel of outputs fills the registers. A slab of strips, DEPTH inputs deep,
// stays in the second-level cache while the panels pass.
enum { TALLEST = 3 * LANES / 4, PANEL = 2 * LANES, STRIPS = 12, DEPTH = 576 };

// A packed word is 32 bits: one input as it is or rounded to bf16, or two neighbouring inputs in bf16.
typedef enum { EXACT, ROUNDED, PAIRED } Form;

#if defined __AVX512BF16__ && LANES == 16
static const Form BF16_INPUTS = PAIRED;
INLINE vec add_pair_products(vec sum, vec a, vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE vec pair_neighbours(vec low, vec high) { return (vec)_mm512_cvtne2ps_pbh(high, low); }
#define INTERLEAVE(i, _) (i << 16 | i) + (LANES << 16)
INLINE vec pair(vec first, vec second) {
    return (vec)_mm512_permutexvar_epi16((__m512i)(ivec){FOR_LANES(INTERLEAVE, 0)}, (__m512i)pair_neighbours(first, second));
}
#else
static const Form BF16_INPUTS = ROUNDED;
INLINE vec add_pair_products(vec sum, vec a, vec b) { __builtin_unreachable(); }
INLINE vec pair(vec first, vec second) { return (vec)((uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second)); }
INLINE vec pair_neighbours(vec low, vec high) {
    return pair(SHUFFLE(low, high, ALTERNATE, 0), SHUFFLE(low, high, ALTERNATE, 1));
}
#endif

i64 multiplies_bf16(void) { return BF16_INPUTS == PAIRED; }

INLINE i64 words_in(i64 inputs, Form form) { return form == PAIRED ? ceil_div(inputs, 2) : inputs; }
INLINE i64 padded_words_in(i64 inputs, Form form) { return padded(words_in(inputs, form)); }

INLINE Lines from_entry(Lines lines, i64 line, i64 k) {
    return (Lines){offset(lines.numbers, line * lines.across + k * lines.along), lines.across, lines.along};
}

// The first LANES words of the first LANES lines, with a vector for each word. It is zero past `lines` and `depth`.
INLINE void load_square(const Form form, Lines from, i64 lines, i64 depth, vec square[LANES]) {
    const Numbers numbers = from.numbers;
    if (from.along == 1) {
        EACH(i, LANES) {
            const i64 start = i * from.across, count = i < lines ? depth : 0;
            square[i] = load_number(numbers, start, count);
            if (form == PAIRED) square[i] = pair_neighbours(square[i], load_number(numbers, start + LANES, count - LANES));
        }
        transpose(square);
    } else {
        EACH(i, LANES) {
            const i64 k = form == PAIRED ? 2 * i : i, start = k * from.along;
            square[i] = load_number(numbers, start, k < depth ? lines : 0);
            if (form == PAIRED) square[i] = pair(square[i], load_number(numbers, start + from.along, k + 1 < depth ? lines : 0));
        }
    }
    if (form == ROUNDED) EACH(i, LANES) square[i] = round_to_bf16(square[i]);
}

// Put each `height` lines in the lanes of a group, and `abreast` groups side by side: [groups / abreast, words, abreast].
INLINE void pack_as(const Form form, Lines from, i64 lines, i64 depth, i64 height, i64 abreast, vec *to) {
    const i64 words = padded_words_in(depth, form), squares = words / LANES, inputs = form == PAIRED ? 2 * LANES : LANES;
    const i64 groups = ceil_div(lines, height * abreast) * abreast, by_line = from.along == 1;
    for (i64 outer = 0; outer < (by_line ? groups : squares); outer++)  // Either way, memory is read in order.
        for (i64 inner = 0; inner < (by_line ? squares : groups); inner++) {
            const i64 g = by_line ? outer : inner, s = by_line ? inner : outer;
            const i64 lines_left = lines - g * height, depth_left = depth - s * inputs;
            const Lines corner = from_entry(from, g * height, s * inputs);
            vec square[LANES], *first = to + (g - g % abreast) * words + s * LANES * abreast + g % abreast;
            if (lines_left >= LANES && depth_left >= inputs) load_square(form, corner, LANES, inputs, square);
            else load_square(form, corner, lines_left, depth_left, square);
            EACH(i, LANES) first[i * abreast] = square[i];
        }
}

static void pack(Form form, Lines from, i64 lines, i64 depth, i64 height, i64 abreast, vec *to) {
    if (form == EXACT) pack_as(EXACT, from, lines, depth, height, abreast, to);
    else if (form == ROUNDED) pack_as(ROUNDED, from, lines, depth, height, abreast, to);
    else pack_as(PAIRED, from, lines, depth, height, abreast, to);
}

// Packed weights are in blocks of DEPTH inputs, each of which is [N / PANEL, words, 2].
INLINE i64 panel_start(const Weights *weights, i64 k, i64 panel) {
    const Form form = weights->is_bf16 ? PAIRED : EXACT;
    const i64 earlier_blocks = ceil_div(weights->N, PANEL) * words_in(k, form);
    return 2 * (earlier_blocks + panel * padded_words_in(MIN(DEPTH, weights->K - k), form));
}

i64 packed_bytes(i64 K, i64 N, i64 is_bf16) {
    return ceil_div(N, PANEL) * padded_words_in(K, is_bf16 ? PAIRED : EXACT) * 2 * sizeof(vec);
}

void pack_weights(const Lines *from, const Weights *to, i64 threads) {
    const i64 share = 6 * PANEL;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads) if (to->K * to->N > 1 << 16)
    for (i64 k = 0; k < to->K; k += DEPTH)
        for (i64 n = 0; n < to->N; n += share)
            pack(to->is_bf16 ? PAIRED : EXACT, from_entry(*from, n, k), MIN(share, to->N - n), MIN(DEPTH, to->K - k),
                 LANES, 2, (vec *)to->panels + panel_start(to, k, n / PANEL));
}

// One strip times one panel. Meanwhile it fetches the weights at `ahead`, `pace` bytes for each word, so that memory
// and arithmetic overlap.
typedef struct {
    const vec *strip, *panel;
    const char *ahead;
    const float *bias;
    float *y;
    i64 words, pace, y_row, columns, add;
} Tile;

typedef enum { FP32_BY_FP32, FP32_BY_BF16, BF16_BY_BF16 } Factors;

INLINE void multiply_tile(const Factors factors, const int rows, const Tile *tile) {
    vec left[TALLEST] = {0}, right[TALLEST] = {0};
    const vec *x = tile->strip;
    const char *ahead = tile->ahead;
    const i64 pace = tile->pace, inputs_per_word = factors == FP32_BY_BF16 ? 2 : 1;
    EACH(r, rows) EACH(i, 3) __builtin_prefetch(tile->y + r * tile->y_row + i * (PANEL - 1) / 2, 1, 2);
    for (const vec *w = tile->panel, *end = w + 2 * tile->words; w < end; w += 2, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (rows < TALLEST && 2 * sizeof(vec) > LINE) __builtin_prefetch(ahead + pace / 2, 0, 2);
        EACH(half, inputs_per_word) {
            vec a = w[0], b = w[1];
            if (factors == FP32_BY_BF16 && half) a = (vec)((uvec)a & 0xffff0000), b = (vec)((uvec)b & 0xffff0000);
            else if (factors == FP32_BY_BF16) a = (vec)((uvec)a << 16), b = (vec)((uvec)b << 16);
            EACH(r, rows) {
                const vec input = splat(((const float *)x)[r]);
                if (factors != BF16_BY_BF16) left[r] += input * a, right[r] += input * b;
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
        if (tile->add) sums[r][side] += load(y, count);
        if (tile->bias) sums[r][side] += load(tile->bias + side * LANES, count);
        store(y, sums[r][side], count);
    }
}

static void multiply_any_tile(Factors factors, i64 rows, const Tile *tile) {
#define WITH_ROWS(count, _) rows == count + 1 && count < TALLEST ? multiply_tile(FACTORS, MIN(count + 1, TALLEST), tile) : (void)0
#define FACTORS FP32_BY_FP32
    if (factors == FACTORS) FOR_LANES(WITH_ROWS, 0);
#undef FACTORS
#define FACTORS FP32_BY_BF16
    if (factors == FACTORS) FOR_LANES(WITH_ROWS, 0);
#undef FACTORS
#define FACTORS BF16_BY_BF16
    if (factors == FACTORS && multiplies_bf16()) FOR_LANES(WITH_ROWS, 0);
}

// One slab of rows times the panels from `first` up to `end`.
static void multiply_slab(Lines x, i64 rows, const Weights *weights, i64 first, i64 end, float *y, i64 y_row, i64 add,
                          Form form) {
    vec slab[STRIPS * DEPTH] ALIGNED;
    const Factors factors = form == PAIRED ? BF16_BY_BF16 : weights->is_bf16 ? FP32_BY_BF16 : FP32_BY_FP32;
    const i64 strips = ceil_div(rows, TALLEST), height = ceil_div(rows, strips), pace = ceil_div(2 * sizeof(vec), strips);
    for (i64 k = 0; k < weights->K; k += DEPTH) {
        const i64 depth = MIN(DEPTH, weights->K - k), words = words_in(depth, weights->is_bf16 ? PAIRED : EXACT);
        pack(form, from_entry(x, 0, k), rows, depth, height, 1, slab);
        for (i64 p = first; p < end; p++) {
            const vec *panel = weights->panels + panel_start(weights, k, p);
            const i64 is_last = p + 1 == end && k + DEPTH < weights->K;
            const vec *next = weights->panels + (is_last ? panel_start(weights, k + DEPTH, first) : panel_start(weights, k, p + 1));
            const float *bias = weights->bias && !k ? weights->bias + p * PANEL : NULL;
            for (i64 s = 0; s * height < rows; s++) {
                // A single strip is quicker than memory, and needs its own panel first.
                const char *ahead = strips == 1 ? (char *)panel + 4096 : (char *)next + s * words * pace;
                const Tile tile = {slab + s * padded_words_in(depth, form), panel, ahead, bias, y + s * height * y_row + p * PANEL,
                                   words, pace, y_row, weights->N - p * PANEL, add || k};
                multiply_any_tile(factors, MIN(height, rows - s * height), &tile);
            }
        }
    }
}

// y = x W' + bias, which is written or added. Threads divide the rows, and also the outputs if the rows are few.
void linear(const Lines *x, const Weights *weights, float *y, i64 y_row, i64 M, i64 add, i64 in_bf16, i64 threads) {
    if (weights->K * weights->N * (M + 8) < 1 << 19) threads = 1;
    const i64 panels = ceil_div(weights->N, PANEL), strips = ceil_div(M, TALLEST), fewest = ceil_div(strips, STRIPS);
    const i64 shares = MAX(1, threads / MAX(1, fewest)), slabs = shares > 1 ? fewest : ceil_div(fewest, threads) * threads;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (i64 slab = 0; slab < slabs; slab++)
        for (i64 share = 0; share < shares; share++) {
            const i64 top = strips * slab / slabs * TALLEST, bottom = MIN(M, strips * (slab + 1) / slabs * TALLEST);
            if (top < bottom)
                multiply_slab(from_entry(*x, top, 0), bottom - top, weights, panels * share / shares,
                              panels * (share + 1) / shares, y + top * y_row, y_row, add, in_bf16 ? BF16_INPUTS : EXACT);
        }
}

// The same for weights that are not packed. It packs as many at a time as fit `scratch`, which holds `room` floats.
void product(const Lines *x, const Lines *w, float *y, vec *scratch, i64 room, i64 M, i64 K, i64 N, i64 add, i64 in_bf16,
             i64 threads) {
    const i64 depth = MIN(ceil_div(K, DEPTH), 3) * DEPTH, breadth = room / depth / PANEL * PANEL;
    for (i64 n = 0; n < N; n += breadth)
        for (i64 k = 0; k < K; k += depth) {
            const Weights block = {scratch, NULL, MIN(depth, K - k), MIN(breadth, N - n), in_bf16};
            const Lines inputs = from_entry(*x, 0, k), weights = from_entry(*w, n, k);
            pack_weights(&weights, &block, threads);
            linear(&inputs, &block, y + n, N, M, add || k, in_bf16, threads);
        }
}
