// Vectors as wide as the processor's: sixteen floats with AVX-512, and eight elsewhere.
//
// They are the compiler's own types. Intrinsics appear only beside a portable version that does the same.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512BW__
#define LANES 16
#define FOR_LANES(f, x) \
    f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
    f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#define FOR_DISTANCES(step) step(1) step(2) step(4) step(8)
#else
#define LANES 8
#define FOR_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#define FOR_DISTANCES(step) step(1) step(2) step(4)
#endif

enum { LINE = 64 };  // Bytes in a cache line.

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t bf16vec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t int8vec __attribute__((vector_size(LANES), aligned(1), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(LINE)))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define AT(pointer) (*(vec *)(pointer))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 padded(i64 count) { return (count + LANES - 1) & -LANES; }

// Lane i of a shuffle is entry `source(i, x)` of the two vectors laid end to end.
#ifdef __clang__
#define SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, FOR_LANES(source, x))
#else
#define SHUFFLE(a, b, source, x) __builtin_shuffle(a, b, (ivec){FOR_LANES(source, x)})
#endif
#define SAME(i, x) (x)
#define PLUS(i, x) (i + x)
#define ALTERNATE(i, first) (2 * i + first)
#define PARTNER(i, distance) (i ^ distance)
#define FIRSTS(i, distance) (i & distance ? LANES + i - distance : i)
#define SECONDS(i, distance) (i & distance ? LANES + i : i + distance)

INLINE vec splat(float x) { return (vec){FOR_LANES(SAME, x)}; }
INLINE ivec lanes_below(i64 count) { return (ivec){FOR_LANES(PLUS, 0)} < (int32_t)count; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }

// Left to itself, a compiler may fuse these in one copy of a loop and not in another, which would round differently.
#if LANES == 16
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined __AVX2__ && defined __FMA__
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
#else
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
#endif

INLINE float sum_of(vec v) {
#define ADD_PARTNER(distance) v += SHUFFLE(v, v, PARTNER, distance);
    FOR_DISTANCES(ADD_PARTNER)
    return v[0];
}

// Every lane of the result holds the largest.
INLINE vec largest_of(vec v) {
#define BEAT_PARTNER(distance) v = larger(v, SHUFFLE(v, v, PARTNER, distance));
    FOR_DISTANCES(BEAT_PARTNER)
    return v;
}

// Lane i of the result is the sum of v[i]. It overwrites `v`.
INLINE vec sums_of(vec v[LANES]) {
#define ADD_PAIRS(distance) EACH(i, LANES) if (i % (2 * distance) == 0) \
    v[i] = SHUFFLE(v[i], v[i + distance], FIRSTS, distance) + SHUFFLE(v[i], v[i + distance], SECONDS, distance);
    FOR_DISTANCES(ADD_PAIRS)
    return v[0];
}

INLINE void transpose(vec v[LANES]) {
#define SWAP_BLOCKS(distance) EACH(i, LANES) if (!(i & distance)) { \
    const vec a = v[i], b = v[i | distance]; \
    v[i] = SHUFFLE(a, b, FIRSTS, distance), v[i | distance] = SHUFFLE(a, b, SECONDS, distance); }
    FOR_DISTANCES(SWAP_BLOCKS)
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

// cap * tanh(x / cap). Near zero, where the quotient would lose digits, five Taylor terms take its place.
INLINE vec capped(vec x, float cap) {
    const vec size = larger(x, -x) / cap, s = size * size, e = exponential(-2 * size);
    const vec series = size * (1 + s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)))));
    return where(size < 0.25f, series, (1 - e) / (1 + e)) * where(x < 0.f, splat(-cap), splat(cap));
}

// Loads and stores touch only the first `count` entries where that is less than a vector. Other lanes load as zero.

#ifdef __AVX512BW__
INLINE vec load_bytes(const void *from, i64 bytes) { return (vec)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from); }
INLINE void store_bytes(void *to, vec v, i64 bytes) { _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, (__m512i)v); }
#else
INLINE vec load_bytes(const void *from, i64 bytes) { vec v = {0}; memcpy(&v, from, bytes); return v; }
INLINE void store_bytes(void *to, vec v, i64 bytes) { memcpy(to, &v, bytes); }
#endif

INLINE vec load(const float *from, i64 count) {
    return count >= LANES ? AT(from) : load_bytes(from, 4 * MAX(count, 0));
}

INLINE void store(float *to, vec v, i64 count) {
    if (count >= LANES) AT(to) = v;
    else store_bytes(to, v, 4 * MAX(count, 0));
}

// A bf16 number is the upper half of an fp32 one. Only weights are in int8, and they are never stored.

typedef enum { FP32, BF16, INT8 } Kind;
typedef struct { void *data; i64 kind; } Numbers;

INLINE i64 bytes_of(Numbers numbers, i64 count) { return count << (INT8 - numbers.kind); }
INLINE void *address(Numbers numbers, i64 index) { return (char *)numbers.data + bytes_of(numbers, index); }
INLINE Numbers offset(Numbers numbers, i64 index) { return (Numbers){address(numbers, index), numbers.kind}; }

// GCC 12 would widen each half of a vector apart, and each byte alone.
#if defined __AVX512BW__
INLINE uvec widen_bf16(bf16vec v) { return (uvec)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE ivec widen_int8(int8vec v) { return (ivec)_mm512_cvtepi8_epi32((__m128i)v); }
#elif defined __AVX2__
INLINE uvec widen_bf16(bf16vec v) { return (uvec)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE ivec widen_int8(int8vec v) { return (ivec)_mm256_cvtepi8_epi32((__m128i){(i64)v}); }
#else
INLINE uvec widen_bf16(bf16vec v) { return __builtin_convertvector(v, uvec); }
INLINE ivec widen_int8(int8vec v) { return __builtin_convertvector(v, ivec); }
#endif

INLINE vec round_to_bf16(vec v) {
    const uvec bits = (uvec)v, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return (vec)((uvec)where(v == v, (vec)nearest_even, splat(NAN)) & 0xffff0000);
}

INLINE vec load_number(Numbers from, i64 index, i64 count) {
    const void *at = address(from, index);
    if (from.kind == FP32) return load(at, count);
    vec part;
    if (count < LANES) part = load_bytes(at, bytes_of(from, MAX(count, 0))), at = &part;
    if (from.kind == BF16) return (vec)(widen_bf16(*(bf16vec *)at) << 16);
    return __builtin_convertvector(widen_int8(*(int8vec *)at), vec);
}

INLINE void store_number(Numbers to, i64 index, vec v, i64 count) {
    if (to.kind == FP32) return store(address(to, index), v, count);
    union { vec whole; bf16vec halves; } written = {0};
    written.halves = __builtin_convertvector((uvec)round_to_bf16(v) >> 16, bf16vec);
    if (count >= LANES) *(bf16vec *)address(to, index) = written.halves;
    else store_bytes(address(to, index), written.whole, 2 * count);
}
