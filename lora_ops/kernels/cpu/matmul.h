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

// Where a product goes: C = scale·A·B, or with `adds` C += scale·A·B.
typedef struct {
    float *data;
    int64_t row_step;
    float scale;
    int adds;
} Target;

INLINE void store_strip(Target c, int row, int column, const Vector sums[2]) {
    Vector *target = (Vector *)(c.data + row * c.row_step + column);
    for (int j = 0; j < 2; j++) target[j] = c.adds ? target[j] + c.scale * sums[j] : c.scale * sums[j];
}

INLINE void matmul_strip(int rows, int column, int depth, Strided a, const float *b, int64_t b_step, Target c) {
    Vector sums[6][2] = {0};  // twelve of the sixteen registers that AVX2 has
    for (int k = 0; k < depth; k++, a.data += a.column_step, b += b_step)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < 2; j++) sums[i][j] += a.data[i * a.row_step] * ((const Vector *)(b + column))[j];
    for (int i = 0; i < rows; i++) store_strip(c, i, column, sums[i]);
}

// A is (rows, depth) and B is (depth, columns). `columns` is in whole strips.
static void matmul(int rows, int columns, int depth, Strided a, const float *b, int64_t b_step, Target c) {
    for (int i = 0, taken; i < rows; i += taken, a.data += taken * a.row_step, c.data += taken * c.row_step) {
        taken = rows - i >= 6 ? 6 : rows - i >= 4 ? 4 : rows - i >= 2 ? 2 : 1;
        for (int j = 0; j < columns; j += STRIP) {  // a constant height lets the compiler keep the sums in registers
            if (taken == 6) matmul_strip(6, j, depth, a, b, b_step, c);
            else if (taken == 4) matmul_strip(4, j, depth, a, b, b_step, c);
            else if (taken == 2) matmul_strip(2, j, depth, a, b, b_step, c);
            else matmul_strip(1, j, depth, a, b, b_step, c);
        }
    }
}

#ifdef __AVX512F__
#include "matmul_bfloat16.h"
#else
#define matmul_bfloat16 matmul
#endif
