// Copies the factors of a product into the layout of `packing.h`, and rounds them to bf16 if that is wanted.

#include "packing.h"

// `pair` makes a word of each lane's two numbers, and `pair_neighbours` of each two numbers in a row of two vectors.
#if HAS_BF16
#define INTERLEAVED(i, _) (i | (i + LANES) << 16)
INLINE vec pair_neighbours(vec low, vec high) { return (vec)_mm512_cvtne2ps_pbh(high, low); }
INLINE vec pair(vec first, vec second) {
    const ivec order = {FOR_LANES(INTERLEAVED, 0)};
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(first, second));
}
#else
INLINE vec pair(vec first, vec second) { return (vec)((uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second)); }
INLINE vec pair_neighbours(vec low, vec high) {
    return pair(SHUFFLE(low, high, ALTERNATE, 0), SHUFFLE(low, high, ALTERNATE, 1));
}
#endif

// A square reads many distant lines in turn, which is more than the processor can follow by itself.
INLINE vec load_ahead(Numbers from, i64 index, i64 count) {
    __builtin_prefetch(address(from, index + 4 * LANES), 0, 3);
    return load_number(from, index, count);
}

// Numbers that are packed as they are stored.
INLINE vec load_words(Numbers from, i64 index, i64 count) {
    const char *at = address(from, index);
    __builtin_prefetch(at + 4 * sizeof(vec), 0, 3);
    return bytes_of(from, count) >= (i64)sizeof(vec) ? AT(at) : load_bytes(at, bytes_of(from, MAX(count, 0)));
}

// The first LANES words of the first LANES lines, with a vector for each word. It is zero past `lines` and `depth`.
INLINE void load_square(const Form form, Lines from, i64 lines, i64 depth, vec square[LANES]) {
    if (form == BYTES || (form == PAIRED && from.numbers.kind == BF16 && from.along == 1)) {
        EACH(i, LANES) square[i] = load_words(from.numbers, i * from.across, i < lines ? depth : 0);
        transpose(square);
    } else if (from.along == 1) {
        EACH(i, LANES) {
            const i64 start = i * from.across, count = i < lines ? depth : 0;
            square[i] = load_ahead(from.numbers, start, count);
            if (form == PAIRED)
                square[i] = pair_neighbours(square[i], load_ahead(from.numbers, start + LANES, count - LANES));
        }
        transpose(square);
    } else {
        EACH(i, LANES) {
            const i64 k = form == PAIRED ? 2 * i : i, start = k * from.along;
            square[i] = load_ahead(from.numbers, start, k < depth ? lines : 0);
            if (form == PAIRED)
                square[i] = pair(square[i], load_ahead(from.numbers, start + from.along, k + 1 < depth ? lines : 0));
        }
    }
    if (form == ROUNDED) EACH(i, LANES) square[i] = round_to_bf16(square[i]);
}

INLINE void pack_as(const Form form, Lines from, i64 lines, i64 depth, i64 height, i64 abreast, vec *to) {
    const i64 words = padded(words_in(depth, form)), squares = words / LANES;
    const i64 inputs = per_word(form) * LANES, groups = ceil_div(lines, height * abreast) * abreast;
    const int by_line = from.along == 1;  // Either way, memory is read in order.
    for (i64 outer = 0; outer < (by_line ? groups : squares); outer++)
        for (i64 inner = 0; inner < (by_line ? squares : groups); inner++) {
            const i64 g = by_line ? outer : inner, s = by_line ? inner : outer, side = g & (abreast - 1);
            const i64 lines_left = lines - g * height, depth_left = depth - s * inputs;
            const Lines corner = from_entry(from, g * height, s * inputs);
            vec square[LANES], *first = to + (g - side) * words + s * LANES * abreast + side;
            if (lines_left >= LANES && depth_left >= inputs) load_square(form, corner, LANES, inputs, square);
            else load_square(form, corner, lines_left, depth_left, square);
            EACH(i, LANES) first[i * abreast] = square[i];
        }
}

void pack(Form form, Lines from, i64 lines, i64 depth, i64 height, i64 abreast, vec *to) {
    if (form == EXACT) pack_as(EXACT, from, lines, depth, height, abreast, to);
    else if (form == PAIRED) pack_as(PAIRED, from, lines, depth, height, abreast, to);
    else if (form == BYTES) pack_as(BYTES, from, lines, depth, height, abreast, to);
    else if (!HAS_BF16) pack_as(ROUNDED, from, lines, depth, height, abreast, to);
}

i64 packed_bytes(const Weights *weights) {
    return ceil_div(weights->N, PANEL) * padded(words_in(weights->K, form_of(weights))) * 2 * sizeof(vec);
}

void pack_weights(const Lines *from, const Weights *to, i64 threads) {
    const i64 share = 6 * PANEL;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads) if (to->K * to->N > 1 << 16)
    for (i64 k = 0; k < to->K; k += DEPTH)
        for (i64 n = 0; n < to->N; n += share) {
            const i64 lines = MIN(share, to->N - n), depth = MIN(DEPTH, to->K - k);
            pack(form_of(to), from_entry(*from, n, k), lines, depth, LANES, 2, panel_at(to, k, n / PANEL));
        }
}

// Write the given lines of the weights, times their scales, as a plain matrix.
void unpack_weights(const Weights *from, const i64 *lines, i64 count, const Numbers *to, i64 threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > PANEL)
    for (i64 first = 0; first < count; first += PANEL)
        for (i64 k = 0; k < from->K; k += DEPTH)
            for (i64 i = first; i < MIN(first + PANEL, count); i++) {
                const i64 line = lines[i], depth = MIN(DEPTH, from->K - k), words = words_in(depth, form_of(from));
                const uint32_t *panel = (const uint32_t *)panel_at(from, k, line / PANEL) + line % PANEL;
                const float scale = from->scales ? from->scales[line] : 1;
                uint32_t gathered[DEPTH];
                for (i64 word = 0; word < words; word++) gathered[word] = panel[word * PANEL];
                for (i64 d = 0; d < depth; d += LANES) {
                    const vec values = load_number((Numbers){gathered, from->kind}, d, depth - d);
                    store_number(*to, i * from->K + k + d, values * scale, depth - d);
                }
            }
}

// Round each of N lines to int8, just as `frozen.py` does.
void quantize(const Numbers *from, i64 N, i64 K, int8_t *values, float *scales, i64 threads) {
#pragma omp parallel for num_threads(threads)
    for (i64 n = 0; n < N; n++) {
        vec peak = splat(0x1p-64f);
        for (i64 k = 0; k < K; k += LANES)
            peak = larger(peak, (vec)((uvec)load_number(*from, n * K + k, K - k) & 0x7fffffff));
        const vec scale = round_to_bf16(largest_of(peak) / 127);
        scales[n] = scale[0];
        for (i64 k = 0; k < K; k += LANES) {
            // Adding this leaves the nearest integer in the lowest bits.
            const ivec rounded = (ivec)(load_number(*from, n * K + k, K - k) / scale + 0x1.8p23f);
            const union { int8vec bytes; vec whole; } narrow = {__builtin_convertvector(rounded, int8vec)};
            if (K - k >= LANES) *(int8vec *)(values + n * K + k) = narrow.bytes;
            else store_bytes(values + n * K + k, narrow.whole, K - k);
        }
    }
}
