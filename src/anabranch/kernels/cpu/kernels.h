// The types and functions that the kernels' files share. Python builds these structs as arrays of 64-bit integers.

#include "vectors.h"

// A matrix whose entry k of line i is at i * across + k * along. One of those two strides is 1.
typedef struct { Numbers numbers; i64 across, along; } Lines;

// N lines of K weights of some Kind, as `pack_weights` lays them out. The factor and the bias of each output may be
// missing, and so may the two matrices of an adapter.
typedef struct Weights {
    vec *panels;
    i64 N, K, kind;
    const float *scales, *bias;
    const struct Weights *down, *up;
} Weights;

// Head h of row r starts at r * row + h * head.
typedef struct { const float *data; i64 row, head; } Heads;

// One layer's part of the KV pool. Head h of slot s starts at s * slot + h * head.
typedef struct { Numbers keys, values; i64 slot, head; } Pool;

// Row r is kept in the slot written[r] of the KV pool. It sees the runs from bounds[r] up to bounds[r + 1], and a run
// is `length` entries of `slots` from `start`, of which the first has `position`. The row itself ends its last run.
typedef struct { i64 start, length, position; } Run;
typedef struct { const i64 *written, *bounds; const Run *runs; const i64 *slots; } Metadata;

// As in `interface.py`. What a layer lacks is zero.
typedef struct { double scale, softcap; i64 window; const float *sinks; } Variant;

void linear(const Lines *x, const Weights *weights, float *y, i64 y_row, i64 M, i64 add, i64 in_bf16, i64 threads);
float normalise(const float *x, const float *weight, float *y, i64 K, float epsilon);
void rms_norm(const float *x, const float *weight, float *y, float *scales, i64 M, i64 K, double epsilon, i64 threads);
void gated(const float *gate, const float *up, float *y, i64 count, i64 with_gelu, i64 threads);
void attend(const Heads *query, const Heads *key, const Heads *value, const Pool *pool, const Metadata *metadata,
            float *out, i64 M, i64 G, i64 S, i64 D, const Variant *variant, i64 threads);
