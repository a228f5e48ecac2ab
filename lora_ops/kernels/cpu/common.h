// Reads and writes rows of float32 or bfloat16 matrices, and computes the exponential and the functions built on it.
// All arithmetic is in float32.
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")  // An array that only unrolled loops index can live in registers.
#define ALIGNED _Alignas(64)  // A vector that straddles two cache lines costs two loads.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A matrix whose rows are each contiguous, and `stride` elements apart. An omitted argument has a null `data`.
typedef struct {
    void *data;
    int64_t stride, is_bfloat16;
} Matrix;

// Gives access to the bits of a float. A bfloat16 is the upper 16 of them.
typedef union {
    float value;
    uint32_t bits;
} Float;

// Return `count` elements from (row, column) on. float32 is read in place, and bfloat16 is widened into `buffer`.
INLINE const float *read_row(Matrix m, int64_t row, int64_t column, int count, float *buffer) {
    if (!m.is_bfloat16) return (float *)m.data + row * m.stride + column;
    const uint16_t *source = (uint16_t *)m.data + row * m.stride + column;
    for (int i = 0; i < count; i++) buffer[i] = (Float){.bits = (uint32_t)source[i] << 16}.value;
    return buffer;
}

// Copy `count` elements from (row, column) on into `target`, as float32.
INLINE void copy_row(Matrix m, int64_t row, int64_t column, int count, float *target) {
    const float *source = read_row(m, row, column, count, target);
    if (source != target) memcpy(target, source, count * sizeof(float));
}

// Write `count` values from (row, column) on. For bfloat16, they are rounded to the nearest, with ties to even.
INLINE void write_row(Matrix m, int64_t row, int64_t column, int count, const float *values) {
    if (!m.is_bfloat16) {
        memcpy((float *)m.data + row * m.stride + column, values, count * sizeof(float));
        return;
    }
    uint16_t *target = (uint16_t *)m.data + row * m.stride + column;
    for (int i = 0; i < count; i++) {
        uint32_t bits = (Float){values[i]}.bits;
        // A NaN, which is unequal to itself, stays a NaN (0x7fc0). Rounding its bits could turn it into a number.
        target[i] = values[i] != values[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

// Split exp(x), for x ≤ 0, into 2ⁿ·exp(r) with |r| ≤ ln(2)/2. Set `power` to 2ⁿ, and return exp(r) - 1 by its Taylor
// series. libm's expf is not used because the compiler would not vectorize it.
//
// Below exp(-69), about 1e-30, the power is zero. That keeps slow subnormal numbers out of the matmuls.
INLINE float exp_parts(float x, float *power) {
    float bounded = x < -69.f ? -69.f : x;
    // Adding 1.5·2²³ rounds x / ln(2) to the integer n, and leaves n in the lowest bits of the sum.
    Float rounded = {bounded * 1.44269504f + 0x1.8p23f};
    float n = rounded.value - 0x1.8p23f;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) is taken in two parts, for precision.
    *power = x < -69.f ? 0.f : (Float){.bits = (rounded.bits + 127) << 23}.value;
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 +
                        r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
}

// Return exp(x) for x ≤ 0.
INLINE float exponential(float x) {
    float power;
    float rest = exp_parts(x, &power);
    return power + power * rest;
}

INLINE float sigmoid(float x) {
    float e = exponential(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

// Return cap·tanh(x / cap). It is built from exp - 1, so that nothing cancels near zero.
INLINE float soft_cap(float x, float cap) {
    float power;
    float rest = exp_parts(-2 * fabsf(x / cap), &power);
    float expm1 = (power - 1) + power * rest;
    return copysignf(cap * expm1 / (2 + expm1), x);
}
