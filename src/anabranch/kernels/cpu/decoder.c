// All the layers of a decoder of Llama's, OLMo's or Gemma's form, for one pass of decoding.
//
// Shapes: M rows, W model width, H query heads, G key-value heads, D head width.

#include "kernels.h"

// Any norm may be missing. Those of the queries and keys take each head alone, or else all the heads together.
typedef struct {
    const Weights *query, *key, *value, *output, *gate, *up, *down;
    const float *before_attention, *after_attention, *before_mlp, *after_mlp, *query_norm, *key_norm;
    i64 norms_each_head, rotation;  // The rotation is 0 for none, and else picks the layer's angles, from 1.
    Variant variant;
} Layer;

typedef struct { const Layer *layers; i64 count, W, H, G, D, has_gelu, in_bf16; double epsilon; } Decoder;

typedef struct { const Decoder *decoder; float *x, *narrow; i64 M, threads; } Pass;

static void project(Pass pass, const float *from, const Weights *weights, float *y, i64 y_row, i64 add) {
    const Lines inputs = {{(float *)from, FP32}, weights->K, 1};
    linear(&inputs, weights, y, y_row, pass.M, add, pass.decoder->in_bf16, pass.threads);
}

static const float *normed(Pass pass, const float *from, const float *norm) {
    if (!norm) return from;
    rms_norm(from, norm, pass.narrow, NULL, pass.M, pass.decoder->W, pass.decoder->epsilon, pass.threads);
    return pass.narrow;
}

// x += norm(narrow W'), with `wide` as scratch.
static void add_projected(Pass pass, const Weights *weights, const float *norm, float *wide) {
    project(pass, pass.narrow, weights, norm ? wide : pass.x, weights->N, !norm);
    if (!norm) return;
    const float *restrict change = normed(pass, wide, norm);
#pragma omp simd
    for (i64 i = 0; i < pass.M * weights->N; i++) pass.x[i] += change[i];
}

static void normalise_heads(const Decoder *decoder, const Layer *l, float *heads, i64 count, const float *norm) {
    const i64 size = count * decoder->D, width = l->norms_each_head ? decoder->D : size;
    for (i64 i = 0; norm && i < size; i += width) normalise(heads + i, norm, heads + i, width, decoder->epsilon);
}

static void rotate(float *restrict head, const float *restrict cos, const float *restrict sin, i64 half) {
#pragma omp simd
    for (i64 d = 0; d < half; d++) {
        const float a = head[d], b = head[d + half];
        head[d] = a * cos[d] - b * sin[d], head[d + half] = b * cos[d + half] + a * sin[d + half];
    }
}

// Each layer adds its attention to x, and then its MLP. `angles` is [M, rotations, 2, D], with cosines before sines.
// There is a pool for each layer. `narrow` and `wide` are scratch, with room for M inputs of
// any product, and for M outputs of those that share an input.
void decode(const Decoder *decoder, float *x, const float *angles, i64 rotations, const Pool *pools,
            const Metadata *metadata, float *narrow, float *wide, i64 M, i64 threads) {
    const i64 H = decoder->H, G = decoder->G, D = decoder->D, row = (H + 2 * G) * D;
    const Pass pass = {decoder, x, narrow, M, threads};
    float *queries = wide, *keys = queries + H * D, *values = keys + G * D;
    for (const Layer *l = decoder->layers; l < decoder->layers + decoder->count; l++, pools++) {
        const float *input = normed(pass, x, l->before_attention);
        project(pass, input, l->query, queries, row, 0);
        project(pass, input, l->key, keys, row, 0);
        project(pass, input, l->value, values, row, 0);
#pragma omp parallel for num_threads(threads) if (M > 16)
        for (i64 r = 0; r < M; r++) {
            normalise_heads(decoder, l, queries + r * row, H, l->query_norm);
            normalise_heads(decoder, l, keys + r * row, G, l->key_norm);
            const float *cos = angles + (r * rotations + MAX(l->rotation - 1, 0)) * 2 * D;
            for (i64 h = 0; l->rotation && h < H + G; h++) rotate(wide + r * row + h * D, cos, cos + D, D / 2);
        }
        const Heads query = {queries, row, D}, key = {keys, row, D}, value = {values, row, D};
        attend(&query, &key, &value, pools, metadata, narrow, M, G, H / G, D, &l->variant, threads);
        add_projected(pass, l->output, l->after_attention, wide);

        const i64 inner = l->down->K;
        input = normed(pass, x, l->before_mlp);
        project(pass, input, l->gate, wide, inner, 0);
        project(pass, input, l->up, wide + M * inner, inner, 0);
        gated(wide, wide + M * inner, narrow, M * inner, decoder->has_gelu, threads);
        add_projected(pass, l->down, l->after_mlp, wide);
    }
}
