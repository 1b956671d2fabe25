// The layout in which `products.c` reads its factors, and which `packing.c` writes.
//
// Shapes: K inputs, N outputs.

#include "kernels.h"

#if defined __AVX512BF16__ && LANES == 16
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

enum { PANEL = 2 * LANES, DEPTH = 576 };

// A packed word is 32 bits: one input as it is or rounded to bf16, two neighbours in bf16, or four in int8.
typedef enum { EXACT, ROUNDED, PAIRED, BYTES } Form;

INLINE Form form_of(const Weights *weights) { return weights->kind == INT8 ? BYTES : weights->kind ? PAIRED : EXACT; }
INLINE i64 per_word(Form form) { return form == BYTES ? 4 : form == PAIRED ? 2 : 1; }
INLINE i64 words_in(i64 inputs, Form form) { return ceil_div(inputs, per_word(form)); }

INLINE Lines from_entry(Lines lines, i64 line, i64 k) {
    return (Lines){offset(lines.numbers, line * lines.across + k * lines.along), lines.across, lines.along};
}

// Packed weights are in blocks of DEPTH inputs, each of which is [N / PANEL, words, 2].
INLINE vec *panel_at(const Weights *weights, i64 k, i64 panel) {
    const i64 earlier_blocks = ceil_div(weights->N, PANEL) * words_in(k, form_of(weights));
    const i64 words = padded(words_in(MIN(DEPTH, weights->K - k), form_of(weights)));
    return weights->panels + 2 * (earlier_blocks + panel * words);
}

// Put each `height` lines in the lanes of a group, and `abreast` groups side by side. The result is
// [groups / abreast, words, abreast], with the words padded to a multiple of LANES.
void pack(Form form, Lines from, i64 lines, i64 depth, i64 height, i64 abreast, vec *to);
void pack_weights(const Lines *from, const Weights *to, i64 threads);
