// Loads frozen weights as vectors of float32, from whichever type they are stored in.
#include "vector.h"

// These are the types of a weight. BFLOAT16_PAIRS is bfloat16 too, kept as it is for the dot product instruction.
enum { FLOAT32, BFLOAT16, FLOAT16, BFLOAT16_PAIRS };

INLINE int element_size(int type) { return type == FLOAT32 ? 4 : 2; }

// Load one vector of weights as float32.
INLINE Vector load_weights(const char *weights, int type) {
    if (type == FLOAT32) return *(const Vector *)weights;
#if LANES == 16
    __m256i stored = _mm256_loadu_si256((const __m256i *)weights);
    if (type == FLOAT16) return _mm512_cvtph_ps(stored);
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(stored), 16);
#elif LANES == 8
    __m128i stored = _mm_loadu_si128((const __m128i *)weights);
    if (type == FLOAT16) return _mm256_cvtph_ps(stored);
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(stored), 16);
#else
    Vector widened;  // This build is given no float16.
    for (int i = 0; i < LANES; i++) widened[i] = (Float){.bits = (uint32_t)((const uint16_t *)weights)[i] << 16}.value;
    return widened;
#endif
}

// Load the last `count` weights of a row, which do not fill a vector, and zeros after them.
static Vector load_last_weights(const char *weights, int count, int type) {
    char padded[sizeof(Vector)] = {0};
    memcpy(padded, weights, count * element_size(type));
    return load_weights(padded, type);
}
