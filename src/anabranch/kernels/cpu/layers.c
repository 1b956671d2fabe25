// The small operations between a layer's products, with the backward passes that training needs.
//
// Shapes: M rows of K numbers.

#include "kernels.h"

enum { WORTH_THREADS = 1 << 15 };

// Returns the factor that gave x a mean square of 1.
float normalise(const float *x, const float *weight, float *y, i64 K, float epsilon) {
    vec squares = splat(0);
    for (i64 k = 0; k < K; k += LANES) squares += load(x + k, K - k) * load(x + k, K - k);
    const float scale = 1 / sqrtf(sum_of(squares) / K + epsilon);
    for (i64 k = 0; k < K; k += LANES) store(y + k, load(x + k, K - k) * scale * load(weight + k, K - k), K - k);
    return scale;
}

// `scales` gets each row's factor, and may be missing.
void rms_norm(const float *x, const float *weight, float *y, float *scales, i64 M, i64 K, double epsilon, i64 threads) {
#pragma omp parallel for num_threads(threads) if (M * K > WORTH_THREADS)
    for (i64 r = 0; r < M; r++) {
        const float scale = normalise(x + r * K, weight, y + r * K, K, epsilon);
        if (scales) scales[r] = scale;
    }
}

// It works from y, which the next layer keeps anyway, and so needs 1 / weight. Each of `parts` equal shares of the
// rows adds to its own zeroed row of `grad_weight`, so that the order of the sums is fixed.
void rms_norm_backward(const float *y, const float *scales, const float *weight, const float *inverse_weight,
                       const float *grad_y, float *grad_x, float *grad_weight, i64 parts, i64 M, i64 K, i64 threads) {
#pragma omp parallel for num_threads(threads)
    for (i64 part = 0; part < parts; part++)
        for (i64 r = M * part / parts; r < M * (part + 1) / parts; r++) {
            vec along = splat(0);
            for (i64 k = 0; k < K; k += LANES) {
                const vec both = load(grad_y + r * K + k, K - k) * load(y + r * K + k, K - k);
                float *sums = grad_weight + part * K + k;
                store(sums, load(sums, K - k) + both * load(inverse_weight + k, K - k), K - k);
                along += both;
            }
            // Normalising ignores a change of length, so the gradient loses its component along x.
            const float projection = sum_of(along) / K;
            for (i64 k = 0; k < K; k += LANES) {
                const vec grad = load(grad_y + r * K + k, K - k) * load(weight + k, K - k);
                const vec normal = load(y + r * K + k, K - k) * load(inverse_weight + k, K - k);
                store(grad_x + r * K + k, (grad - normal * projection) * scales[r], K - k);
            }
        }
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-larger(splat(-80), x))); }

// y = silu(gate) * up, or the same with the GELU that is approximated by tanh.
void gated(const float *gate, const float *up, float *y, i64 count, i64 with_gelu, i64 threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (i64 i = 0; i < count; i += LANES) {
        const vec g = load(gate + i, count - i);
        vec open = sigmoid(g);
        if (with_gelu) open = sigmoid(1.59576912f * g * (1 + 0.044715f * g * g));
        store(y + i, g * open * load(up + i, count - i), count - i);
    }
}

// `y` holds the gradient of the result, and is overwritten with the result, which the forward pass need not keep.
void swiglu_backward(const Numbers *gate, const Numbers *up, float *y, float *grad_gate, float *grad_up, i64 count,
                     i64 threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (i64 i = 0; i < count; i += LANES) {
        const i64 left = count - i;
        const vec g = load_number(*gate, i, left), u = load_number(*up, i, left), grad = load(y + i, left);
        const vec open = sigmoid(g), silu = g * open;
        store(y + i, silu * u, left);
        store(grad_up + i, grad * silu, left);
        store(grad_gate + i, grad * u * (open + silu * (1 - open)), left);
    }
}
