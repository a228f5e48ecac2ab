// Computes projections with their adapters for the few rows of a decoding step, reading 16-bit weights in place.
//
// With few rows, a matmul takes as long as reading its weight, so widening a copy of the weight first would triple that
// time. Every output is instead a dot product of a row of x with a row of W, which is widened as it is loaded. The
// adapter's term, u·Bᵀ with u = x·Aᵀ, goes into the same sums. All sums are in float32.
//
// If x and W are both bfloat16, some processors multiply them without widening, a pair of columns to each lane.
#include "weights.h"

// A tile has TILE_OUTPUTS rows of W and up to TILE_ROWS rows of x, so that its sums fill most of the registers.
#define TILE_OUTPUTS 4
#define TILE_ROWS (LANES == 16 ? 6 : 3)
// The rows of x are taken in blocks of about this size, which stay in the second-level cache.
#define X_BLOCK_BYTES (384 * 1024)

// One of the projections of an input. `b` is float32, (outputs, rank), and `rank` is a whole number of vectors.
typedef struct {
    const char *weight;
    int64_t weight_stride;
    const float *b;
    int outputs, rank, type;
} Projection;

// Consecutive rows of x that have one adapter, or none. `a` is float32, and holds each projection's A in turn.
// All spans have the same weights in their `projections`, and differ only in B and its rank.
typedef struct {
    int row, end;
    const float *a;
    const Projection *projections;
} Span;

// The rows of x in float32, each padded with zeros to whole vectors, and followed by its row of u. If the weights are
// BFLOAT16_PAIRS, the row of x follows once more, in bfloat16, from `pairs_column` on.
typedef struct {
    float *data;
    int64_t stride;
    int inputs, pairs_column;
} Staged;

// Walks through the next tile's weights, `step` bytes for each vector of this tile's that is used. Reading them from
// memory then overlaps with all of this tile's arithmetic.
typedef struct {
    const char *address;
    int64_t step;
} Prefetcher;

INLINE void prefetch_next(Prefetcher *ahead) {
    __builtin_prefetch(ahead->address, 0, 2);
    ahead->address += ahead->step;
}

// Add the products of `rows` rows of x with the tile's weights to `sums`, over `width` columns in whole vectors.
INLINE void add_products(int rows, int width, const float *x, int64_t x_stride, const char *const weights[TILE_OUTPUTS],
                         int type, Prefetcher *ahead, Vector sums[TILE_ROWS][TILE_OUTPUTS]) {
    for (int k = 0; k < width; k += LANES) {
        Vector xs[TILE_ROWS];
        for (int i = 0; i < rows; i++) xs[i] = *(const Vector *)(x + i * x_stride + k);
        for (int j = 0; j < TILE_OUTPUTS; j++) {
            if (ahead) prefetch_next(ahead);
            Vector w = load_weights(weights[j] + k * element_size(type), type);
            for (int i = 0; i < rows; i++) sums[i][j] += xs[i] * w;
        }
    }
}

#if LANES == 16
// Do the work of `add_products` with the bfloat16 dot product instruction. `x` points to bfloat16 values here.
INLINE void add_products_in_pairs(int rows, int width, const float *x, int64_t x_stride,
                                  const char *const weights[TILE_OUTPUTS], Prefetcher *ahead,
                                  Vector sums[TILE_ROWS][TILE_OUTPUTS]) {
    for (int pair = 0; pair < width / 2; pair += LANES) {
        Vector xs[TILE_ROWS];
        for (int i = 0; i < rows; i++) xs[i] = *(const Vector *)(x + i * x_stride + pair);
        for (int j = 0; j < TILE_OUTPUTS; j++) {
            prefetch_next(ahead);
            Vector w = ((const Vector *)weights[j])[pair / LANES];
            for (int i = 0; i < rows; i++) sums[i][j] = add_pair_products(sums[i][j], xs[i], w);
        }
    }
}
#endif

// The rows of W and of B for one tile. Past the projection's last output, its last row is repeated.
typedef struct {
    const char *weights[TILE_OUTPUTS], *b[TILE_OUTPUTS];
    Vector last_weights[TILE_OUTPUTS];
    int whole_inputs, has_last, rank, u_column, pairs_column;
} Tile;

// Compute `rows` rows of a tile into `y`.
INLINE void multiply_tile(int rows, const Tile *tile, int type, Prefetcher *ahead, const float *x, int64_t x_stride,
                          float y[TILE_ROWS][TILE_OUTPUTS]) {
    Vector sums[TILE_ROWS][TILE_OUTPUTS] = {0};
    if (type != BFLOAT16_PAIRS) add_products(rows, tile->whole_inputs, x, x_stride, tile->weights, type, ahead, sums);
#if LANES == 16
    else add_products_in_pairs(rows, tile->whole_inputs, x + tile->pairs_column, x_stride, tile->weights, ahead, sums);
#endif
    if (tile->has_last)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < TILE_OUTPUTS; j++)
                sums[i][j] += *(const Vector *)(x + i * x_stride + tile->whole_inputs) * tile->last_weights[j];
    add_products(rows, tile->rank, x + tile->u_column, x_stride, tile->b, FLOAT32, NULL, sums);
    for (int i = 0; i < rows; i++) sum_four_vectors(sums[i], y[i]);
}

// Call `multiply_tile` with a constant number of rows, which lets the compiler keep the sums in registers.
INLINE void multiply_any_rows(int rows, const Tile *tile, int type, Prefetcher *ahead, const float *x, int64_t x_stride,
                              float y[TILE_ROWS][TILE_OUTPUTS]) {
    if (rows == 1) multiply_tile(1, tile, type, ahead, x, x_stride, y);
    else if (rows == 2) multiply_tile(2, tile, type, ahead, x, x_stride, y);
    else if (rows == 3) multiply_tile(3, tile, type, ahead, x, x_stride, y);
#if LANES == 16
    else if (rows == 4) multiply_tile(4, tile, type, ahead, x, x_stride, y);
    else if (rows == 5) multiply_tile(5, tile, type, ahead, x, x_stride, y);
    else multiply_tile(6, tile, type, ahead, x, x_stride, y);
#endif
}

// Compute the tile that begins at output `first`, for the rows from `row` to `end`, into y from column `y_column` on.
INLINE void project_tile(const Projection *p, int type, int first, Staged x, int u_column, int row, int end, Matrix y,
                         int y_column) {
    int64_t row_bytes = p->weight_stride * element_size(type);
    Tile tile = {.whole_inputs = x.inputs / LANES * LANES, .rank = p->rank, .u_column = u_column};
    tile.pairs_column = x.pairs_column;
    tile.has_last = tile.whole_inputs < x.inputs;
    for (int j = 0; j < TILE_OUTPUTS; j++) {
        int64_t output = MIN(first + j, p->outputs - 1);
        tile.weights[j] = p->weight + output * row_bytes;
        tile.b[j] = (const char *)(p->b + output * p->rank);
        const char *last = tile.weights[j] + tile.whole_inputs * element_size(type);
        if (tile.has_last) tile.last_weights[j] = load_last_weights(last, x.inputs - tile.whole_inputs, type);
    }
    int outputs = MIN(TILE_OUTPUTS, p->outputs - first);
    // The groups of rows are made equally large, since a small last group would waste the registers.
    int group_count = (end - row + TILE_ROWS - 1) / TILE_ROWS;
    int vector_bytes = type == BFLOAT16_PAIRS ? sizeof(Vector) : LANES * element_size(type);
    Prefetcher ahead = {tile.weights[0] + TILE_OUTPUTS * row_bytes, (vector_bytes + group_count - 1) / group_count};
    for (int groups = group_count; groups > 0; groups--) {
        int rows = (end - row + groups - 1) / groups;
        float results[TILE_ROWS][TILE_OUTPUTS];
        multiply_any_rows(rows, &tile, type, &ahead, x.data + row * x.stride, x.stride, results);
        for (int i = 0; i < rows; i++, row++) {
            if (outputs == TILE_OUTPUTS) write_row(y, row, y_column + first, TILE_OUTPUTS, results[i]);
            else write_row(y, row, y_column + first, outputs, results[i]);
        }
    }
}

// Return the sum of the ranks of a span's first `count` projections.
INLINE int rank_sum(const Span *span, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += span->projections[i].rank;
    return sum;
}

// Call `project_tile` with a constant type of weight.
static void project_any_tile(const Projection *p, int first, Staged x, int u_column, int row, int end, Matrix y,
                             int y_column) {
    if (p->type == FLOAT32) project_tile(p, FLOAT32, first, x, u_column, row, end, y, y_column);
    else if (p->type == FLOAT16) project_tile(p, FLOAT16, first, x, u_column, row, end, y, y_column);
    else if (p->type == BFLOAT16_PAIRS && LANES == 16)  // The other builds widen such weights like any.
        project_tile(p, BFLOAT16_PAIRS, first, x, u_column, row, end, y, y_column);
    else project_tile(p, BFLOAT16, first, x, u_column, row, end, y, y_column);
}

// Compute the projection with this index for the spans, which follow each other. A tile's weights are read from memory
// once for all of them. The threads of the enclosing parallel region split the outputs, and do not wait at the end.
static void project_one(const Span *spans, int span_count, int index, Staged x, int u_start, Matrix y, int y_column) {
    int rows = spans[span_count - 1].end - spans->row;
    int block_rows = MAX(2 * TILE_ROWS, X_BLOCK_BYTES / (int)(sizeof(float) * x.stride));
    int blocks = (rows + block_rows - 1) / block_rows;
    for (int block = 0; block < blocks; block++) {
        int block_start = spans->row + rows * block / blocks;
        int block_end = spans->row + rows * (block + 1) / blocks;
#pragma omp for schedule(static) nowait
        for (int first = 0; first < spans->projections[index].outputs; first += TILE_OUTPUTS) {
            for (const Span *span = spans; span < spans + span_count; span++) {
                int row = MAX(span->row, block_start);
                int end = MIN(span->end, block_end);
                int u_column = u_start + rank_sum(span, index);
                if (row < end) project_any_tile(&span->projections[index], first, x, u_column, row, end, y, y_column);
            }
        }
    }
}

// Return whether this build can read float16 weights.
int reads_float16(void) { return LANES > 4; }

// Write x·Wᵀ + (x·Aᵀ)·Bᵀ for each of `count` projections of x (rows, inputs), side by side, into y.
// The spans cover the rows in order. `workspace` has room for the staged rows of x and the widest span's u.
void project(int threads, int rows, int inputs, Matrix x, int span_count, const Span *spans, int count, Matrix y,
             float *workspace, int64_t workspace_stride) {
    const Projection *projections = spans->projections;
    int total_rank = 0;
    for (int i = 0; i < span_count; i++) total_rank = MAX(total_rank, rank_sum(&spans[i], count));
    int pairs = projections[0].type == BFLOAT16_PAIRS ? inputs / 2 : 0;
    int padded_inputs = workspace_stride - total_rank - pairs;
    Staged staged = {workspace, workspace_stride, inputs, padded_inputs + total_rank};
    for (int row = 0; row < rows; row++) {
        float *target = workspace + row * workspace_stride;
        copy_row(x, row, 0, inputs, target);
        memset(target + inputs, 0, sizeof(float) * (padded_inputs - inputs));
        if (pairs) memcpy(target + staged.pairs_column, (uint16_t *)x.data + row * x.stride, sizeof(float) * pairs);
    }
#pragma omp parallel num_threads(threads)
    {
        if (total_rank) {
            for (const Span *span = spans; span < spans + span_count; span++) {
                Projection to_u = {(const char *)span->a, inputs, span->a, rank_sum(span, count), 0, FLOAT32};
                Span own_rows = {span->row, span->end, NULL, &to_u};
                project_one(&own_rows, 1, 0, staged, 0, (Matrix){workspace, workspace_stride, 0}, padded_inputs);
            }
#pragma omp barrier
        }
        int y_column = 0;
        for (int i = 0; i < count; i++) {
            project_one(spans, span_count, i, staged, padded_inputs, y, y_column);
            y_column += projections[i].outputs;
        }
    }
}
