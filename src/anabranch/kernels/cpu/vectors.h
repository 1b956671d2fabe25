// Vectors of eight floats. They are the compiler's own, so no processor needs intrinsics.

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 8, LINE = 16 };  // Floats in a vector, and in a cache line.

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

INLINE void transpose(vec v[LANES]) {
    vec a[LANES], b[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        a[i] = SHUFFLE(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        a[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        const int from = i / 2 * 4 + i % 2;
        b[2 * i] = SHUFFLE(a[from], a[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        b[2 * i + 1] = SHUFFLE(a[from], a[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        v[i] = SHUFFLE(b[i], b[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = SHUFFLE(b[i], b[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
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
