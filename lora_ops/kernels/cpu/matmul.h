// A matmul for tiles that fit in the cache.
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
#define STRIP (2 * LANES)
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int in_strips(int count) { return (count + STRIP - 1) / STRIP * STRIP; }

// Element (i, k) is at data[i·row_step + k·column_step], so a transposed matrix needs no copy.
typedef struct {
    const float *data;
    int64_t row_step, column_step;
} Strided;

INLINE void matmul_strip(int rows, int depth, Strided a, const float *b, int64_t b_step, float *c, int64_t c_step,
                         int adds) {
    Vector sums[6][2] = {0};  // twelve of the sixteen registers that AVX2 has
    for (int k = 0; k < depth; k++, a.data += a.column_step, b += b_step)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < 2; j++) sums[i][j] += a.data[i * a.row_step] * ((const Vector *)b)[j];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < 2; j++) {
            Vector *target = (Vector *)(c + i * c_step) + j;
            if (adds) sums[i][j] += *target;
            *target = sums[i][j];
        }
}

// C (rows, columns) = A (rows, depth) · B (depth, columns), or with `adds` C += A·B. `columns` is in whole strips.
static void matmul(int rows, int columns, int depth, Strided a, const float *b, int64_t b_step, float *c,
                   int64_t c_step, int adds) {
    for (int i = 0, taken; i < rows; i += taken, a.data += taken * a.row_step, c += taken * c_step) {
        taken = rows - i >= 6 ? 6 : rows - i >= 4 ? 4 : rows - i >= 2 ? 2 : 1;
        for (int j = 0; j < columns; j += STRIP) {  // a constant height lets the compiler keep the sums in registers
            if (taken == 6) matmul_strip(6, depth, a, b + j, b_step, c + j, c_step, adds);
            else if (taken == 4) matmul_strip(4, depth, a, b + j, b_step, c + j, c_step, adds);
            else if (taken == 2) matmul_strip(2, depth, a, b + j, b_step, c + j, c_step, adds);
            else matmul_strip(1, depth, a, b + j, b_step, c + j, c_step, adds);
        }
    }
}
