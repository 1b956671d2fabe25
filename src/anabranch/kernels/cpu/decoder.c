// All the layers of a decoder of Llama's form, for one pass of decoding.
//
// Shapes: M rows, W model width, H query heads, G key-value heads, D head width.

#include "kernels.h"

typedef struct {
    const Weights *qkv, *output, *gate_up, *down;
    const float *first_norm, *second_norm, *query_norm, *key_norm;  // The last two may be missing.
    i64 rotates;
    Variant variant;
} Layer;

typedef struct { const Layer *layers; i64 count, W, H, G, D, in_bf16; } Decoder;

static void rotate(float *restrict head, const float *restrict cos, const float *restrict sin, i64 half) {
#pragma omp simd
    for (i64 d = 0; d < half; d++) {
        const float a = head[d], b = head[d + half];
        head[d] = a * cos[d] - b * sin[d], head[d + half] = b * cos[d + half] + a * sin[d + half];
    }
}

// Each layer adds attention(norm(x)) to x, and then mlp(norm(x)). `pools` holds the keys and then the values of each
// layer. `narrow` and `wide` are scratch, with room for M inputs of any product, and for M outputs.
void decode(const Decoder *decoder, double epsilon, float *x, const float *cos, const float *sin,
            const Numbers *pools, const Metadata *metadata, float *narrow, float *wide, i64 M, i64 threads) {
    const i64 W = decoder->W, H = decoder->H, G = decoder->G, D = decoder->D, row = (H + 2 * G) * D;
#define LINEAR(weights, y, add) \
    linear(&(Lines){{narrow, 0}, weights->K, 1}, weights, y, weights->N, M, add, decoder->in_bf16, threads)
    for (const Layer *l = decoder->layers; l < decoder->layers + decoder->count; l++, pools += 2) {
        rms_norm(x, l->first_norm, narrow, NULL, M, W, epsilon, threads);
        LINEAR(l->qkv, wide, 0);
#pragma omp parallel for num_threads(threads) if (M > 16)
        for (i64 r = 0; r < M; r++)
            for (i64 h = 0; h < H + G; h++) {
                float *head = wide + r * row + h * D;
                if (l->query_norm) normalise(head, h < H ? l->query_norm : l->key_norm, head, D, epsilon);
                if (l->rotates) rotate(head, cos + r * D, sin + r * D, D / 2);
            }
        const Heads query = {wide, row, D}, key = {wide + H * D, row, D}, value = {wide + (H + G) * D, row, D};
        attend(&query, &key, &value, pools, metadata, narrow, M, G, H / G, D, &l->variant, threads);
        LINEAR(l->output, x, 1);
        rms_norm(x, l->second_norm, narrow, NULL, M, W, epsilon, threads);
        LINEAR(l->gate_up, wide, 0);
        swiglu(wide, wide + l->down->K, l->gate_up->N, narrow, M, l->down->K, threads);
        LINEAR(l->down, x, 1);
    }
}
