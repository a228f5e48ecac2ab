// Defines the vector type of this build, which holds LANES floats, and the sums across a vector's lanes.
#include "common.h"

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES > 4
#include <immintrin.h>
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t VectorBits __attribute__((vector_size(4 * LANES)));

// Write the lanes of two vectors in turns, a[0] b[0] a[1] b[1] and so on, into two others.
INLINE void interleave(Vector a, Vector b, Vector result[2]) {
#if LANES == 16
    const __v16si first_half = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    result[0] = _mm512_permutex2var_ps(a, (__m512i)first_half, b);
    result[1] = _mm512_permutex2var_ps(a, (__m512i)(first_half + LANES / 2), b);
#elif LANES == 8
    __m256 low = _mm256_unpacklo_ps(a, b);
    __m256 high = _mm256_unpackhi_ps(a, b);
    result[0] = _mm256_permute2f128_ps(low, high, 0x20);
    result[1] = _mm256_permute2f128_ps(low, high, 0x31);
#else
    result[0] = (Vector){a[0], b[0], a[1], b[1]};
    result[1] = (Vector){a[2], b[2], a[3], b[3]};
#endif
}

// Transpose a square of vectors in place. Interleaving its two halves log₂(LANES) times does that.
INLINE void transpose(Vector square[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        Vector mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) interleave(square[i], square[i + LANES / 2], &mixed[2 * i]);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

#if LANES == 16
// Add to each lane of `sums` the dot product of the two pairs of bfloat16 values that `a` and `b` hold in that lane.
// The intrinsic would need the whole file to be compiled for processors that have the instruction.
INLINE Vector add_pair_products(Vector sums, Vector a, Vector b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#endif

// Write the sum of the lanes of each of four vectors.
INLINE void sum_four_vectors(const Vector vectors[4], float sums[4]) {
#if LANES == 4
    for (int j = 0; j < 4; j++) sums[j] = (vectors[j][0] + vectors[j][1]) + (vectors[j][2] + vectors[j][3]);
#else
#if LANES == 16
    // Two rounds of interleaving and adding leave one partial sum of each vector in every group of four lanes.
    __m512 first = _mm512_unpacklo_ps(vectors[0], vectors[1]) + _mm512_unpackhi_ps(vectors[0], vectors[1]);
    __m512 second = _mm512_unpacklo_ps(vectors[2], vectors[3]) + _mm512_unpackhi_ps(vectors[2], vectors[3]);
    __m512 groups = _mm512_shuffle_ps(first, second, 0x44) + _mm512_shuffle_ps(first, second, 0xee);
    __m256 upper = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(groups), 1));
    __m256 quads = _mm512_castps512_ps256(groups) + upper;
#else
    __m256 quads = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]), _mm256_hadd_ps(vectors[2], vectors[3]));
#endif
    _mm_storeu_ps(sums, _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1));
#endif
}
