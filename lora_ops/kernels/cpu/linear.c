// Computes y = x·Wᵀ for the rows of a training batch, with W in any float type and in either orientation.
//
// W is taken a panel at a time. A panel is a few vectors' worth of outputs, and is copied into the cache as (inputs,
// outputs). That copy also widens a 16-bit weight, so no widened copy of the whole matrix is ever made. Tiles of six
// rows of x then pass over the panel, while the next panel is fetched from memory.
//
// With BFLOAT16_PAIRS, x and W stay in bfloat16. Two neighbouring inputs then take the place of one float32, and the
// processor's dot product instruction multiplies them. A *step* is one input, or one such pair.
//
// Each output is summed in float32 in the order of the inputs, so the result does not depend on the number of threads.
#include "weights.h"

enum {
    TILE_ROWS = 6,
    PANEL_VECTORS = LANES == 16 ? 4 : 2,  // The sums of a tile then fill three quarters of the registers.
    PANEL_OUTPUTS = PANEL_VECTORS * LANES,
    PANEL_STEPS = 1024,  // A panel stays in the second-level cache. Longer inputs are taken in several parts.
    BLOCK_ROWS = 86 * TILE_ROWS,  // A panel is copied anew for each block of this many rows.
    STEPS_PER_PREFETCH = 8,
    CACHE_LINE = 64,
};

// The arguments of one matmul. `_ARGUMENTS` in linear.py has the same fields in the same order. Strides count elements.
typedef struct {
    const char *x, *weight;
    char *y;
    int64_t x_stride, weight_output_stride, weight_input_stride, y_row_stride, y_column_stride;
    int rows, outputs, inputs, weight_type, y_is_bfloat16, adds, threads;
    float scale;
} Linear;

// The part of W that one panel holds.
typedef struct {
    int first_output, outputs, first_input, inputs;
} Region;

// Points to each of a tile's rows of x.
typedef struct {
    const char *rows[TILE_ROWS];
} TileRows;

// Walks through the cache lines of a region of W, which lie in `runs` runs of adjacent bytes.
typedef struct {
    const char *run;
    int64_t run_stride;
    int runs, run_bytes, offset, lines_at_once;
} Prefetcher;

INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }

INLINE int inputs_per_step(int type) { return type == BFLOAT16_PAIRS ? 2 : 1; }

// Return the region of W for this panel and this first input. Past the last panel, it has no outputs.
static Region region_of(const Linear *p, int panel, int first_input) {
    int outputs = MAX(0, MIN(PANEL_OUTPUTS, p->outputs - panel * PANEL_OUTPUTS));
    int inputs = MIN(PANEL_STEPS * inputs_per_step(p->weight_type), p->inputs - first_input);
    return (Region){panel * PANEL_OUTPUTS, outputs, first_input, inputs};
}

INLINE const char *weight_at(const Linear *p, int output, int input) {
    int64_t index = output * p->weight_output_stride + input * p->weight_input_stride;
    return p->weight + index * element_size(p->weight_type);
}

// Return a prefetcher that covers a region in the given number of calls of `prefetch_some`.
static Prefetcher prefetcher_for(const Linear *p, Region region, int calls) {
    int size = element_size(p->weight_type);
    Prefetcher ahead = {weight_at(p, region.first_output, region.first_input)};
    int inputs_are_adjacent = p->weight_input_stride == 1;
    ahead.run_stride = size * (inputs_are_adjacent ? p->weight_output_stride : p->weight_input_stride);
    ahead.runs = inputs_are_adjacent ? region.outputs : region.inputs;
    ahead.run_bytes = size * (inputs_are_adjacent ? region.inputs : region.outputs);
    ahead.lines_at_once = divide_up(ahead.runs * divide_up(ahead.run_bytes, CACHE_LINE), calls);
    return ahead;
}

INLINE void prefetch_some(Prefetcher *ahead) {
    for (int line = 0; line < ahead->lines_at_once && ahead->runs > 0; line++) {
        __builtin_prefetch(ahead->run + ahead->offset, 0, 2);
        ahead->offset += CACHE_LINE;
        if (ahead->offset >= ahead->run_bytes) {
            ahead->offset = 0;
            ahead->run += ahead->run_stride;
            ahead->runs--;
        }
    }
}

// Load a vector of weights of which only the first `count` exist, and zeros after them.
INLINE Vector load_some_weights(const char *weights, int count, int type) {
    if (count >= LANES) return load_weights(weights, type);
    return count > 0 ? load_last_weights(weights, count, type) : (Vector){0};
}

// Load a vector of steps from a row of W whose inputs are adjacent, and of which `inputs` are left.
INLINE Vector load_steps(const char *weights, int inputs, int type) {
    if (type != BFLOAT16_PAIRS) return load_some_weights(weights, inputs, type);
    Vector pairs = {0};
    if (inputs >= 2 * LANES) pairs = *(const Vector *)weights;
    else memcpy(&pairs, weights, inputs * element_size(type));
    return pairs;
}

// Fill a panel from a W whose inputs are adjacent, by transposing it in squares.
INLINE void transpose_into_panel(const Linear *p, int type, Region region, Vector panel[][PANEL_VECTORS]) {
    int inputs_per_vector = LANES * inputs_per_step(type);
    for (int vector = 0; vector * LANES < region.outputs; vector++)
        for (int input = 0, step = 0; input < region.inputs; input += inputs_per_vector, step += LANES) {
            Vector square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                int output = MIN(vector * LANES + i, region.outputs - 1);  // The padding repeats the last output.
                const char *weights = weight_at(p, region.first_output + output, region.first_input + input);
                square[i] = load_steps(weights, region.inputs - input, type);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panel[step + i][vector] = square[i];
        }
}

// Fill a panel from a W whose outputs are adjacent.
INLINE void copy_into_panel(const Linear *p, int type, Region region, Vector panel[][PANEL_VECTORS]) {
    for (int input = 0, step = 0; input < region.inputs; input += inputs_per_step(type), step++)
        for (int vector = 0; vector * LANES < region.outputs; vector++) {
            const char *weights = weight_at(p, region.first_output + vector * LANES, region.first_input + input);
            int count = region.outputs - vector * LANES;
            Vector loaded = load_some_weights(weights, count, type);
            if (type == BFLOAT16_PAIRS) {
                // A widened bfloat16 fills the upper half of a lane, so the first of a pair moves to the lower half.
                const char *next_input = weights + p->weight_input_stride * element_size(type);
                Vector second = load_some_weights(next_input, input + 1 < region.inputs ? count : 0, type);
                loaded = (Vector)((VectorBits)loaded >> 16 | (VectorBits)second);
            }
            panel[step][vector] = loaded;
        }
}

// Return `sums` plus the products of one step of a row of x, which are these bits, with a vector of weights.
INLINE Vector add_products(int type, Vector sums, Float x, Vector weights) {
#if LANES == 16
    if (type == BFLOAT16_PAIRS) return add_pair_products(sums, (Vector)_mm512_set1_epi32(x.bits), weights);
#endif
    return sums + x.value * weights;
}

// Multiply a tile's rows of x by a panel. The first region of a panel writes `totals`, and later ones add to them.
INLINE void multiply_tile(int vectors, int type, TileRows x, Region region, Vector panel[][PANEL_VECTORS],
                          Prefetcher *prefetcher, Vector totals[TILE_ROWS][PANEL_VECTORS]) {
    Prefetcher ahead = *prefetcher;
    Vector sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = region.first_input ? totals[i][j] : (Vector){0};

    int steps = region.inputs / inputs_per_step(type);
    for (int64_t step = 0; step < steps; step++) {
        if (step % STEPS_PER_PREFETCH == 0) prefetch_some(&ahead);
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            Float value;
            memcpy(&value, x.rows[i] + step * sizeof value, sizeof value);
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] = add_products(type, sums[i][j], value, panel[step][j]);
        }
    }
    if (steps * inputs_per_step(type) < region.inputs)  // The last input has no other to pair with.
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            Float value = {.bits = ((const uint16_t *)x.rows[i])[region.inputs - 1]};
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[i][j] = add_products(type, sums[i][j], value, panel[steps][j]);
        }

    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int j = 0; j < vectors; j++) totals[i][j] = sums[i][j];
    *prefetcher = ahead;
}

// Call `multiply_tile` with constants, which lets the compiler keep the sums in registers. If this function were
// inlined, GCC would keep some of them on the stack.
__attribute__((noinline)) static void multiply_any_tile(int type, TileRows x, Region region,
                                                        Vector panel[][PANEL_VECTORS], Prefetcher *ahead,
                                                        Vector totals[TILE_ROWS][PANEL_VECTORS]) {
    if (LANES == 16 && type == BFLOAT16_PAIRS) {
        if (region.outputs <= LANES) multiply_tile(1, BFLOAT16_PAIRS, x, region, panel, ahead, totals);
        else if (region.outputs <= 2 * LANES) multiply_tile(2, BFLOAT16_PAIRS, x, region, panel, ahead, totals);
        else multiply_tile(PANEL_VECTORS, BFLOAT16_PAIRS, x, region, panel, ahead, totals);
    } else {
        if (region.outputs <= LANES) multiply_tile(1, FLOAT32, x, region, panel, ahead, totals);
        else if (region.outputs <= 2 * LANES) multiply_tile(2, FLOAT32, x, region, panel, ahead, totals);
        else multiply_tile(PANEL_VECTORS, FLOAT32, x, region, panel, ahead, totals);
    }
}

// Write or add `count` outputs of one row to y.
INLINE void store_row(const Linear *p, int row, int first_output, int count, float *values) {
    Matrix y = {p->y, p->y_row_stride, p->y_is_bfloat16};
    if (p->y_column_stride != 1) {  // Only a float32 y may be transposed.
        float *target = (float *)p->y + row * p->y_row_stride + first_output * p->y_column_stride;
        for (int j = 0; j < count; j++, target += p->y_column_stride)
            *target = p->scale * values[j] + (p->adds ? *target : 0);
        return;
    }
    ALIGNED float buffer[PANEL_OUTPUTS];
    float scale = p->scale;
    if (p->adds) {
        const float *earlier = read_row(y, row, first_output, count, buffer);
        for (int j = 0; j < count; j++) values[j] = scale * values[j] + earlier[j];
    } else {
        for (int j = 0; j < count; j++) values[j] *= scale;
    }
    write_row(y, row, first_output, count, values);
}

// Compute one panel's outputs for at most BLOCK_ROWS rows.
INLINE void multiply_panel(const Linear *p, int type, int panel_number, int first_row, int end_row) {
    ALIGNED Vector panel[PANEL_STEPS][PANEL_VECTORS], block_totals[BLOCK_ROWS][PANEL_VECTORS];
    int x_size = sizeof(Float) / inputs_per_step(type);
    for (int first_input = 0, end_input; first_input < p->inputs; first_input = end_input) {
        Region region = region_of(p, panel_number, first_input);
        end_input = first_input + region.inputs;
        if (p->weight_input_stride == 1) transpose_into_panel(p, type, region, panel);
        else copy_into_panel(p, type, region, panel);

        int is_last = end_input == p->inputs;
        Region next = is_last ? region_of(p, panel_number + 1, 0) : region_of(p, panel_number, end_input);
        int prefetches_per_tile = divide_up(region.inputs, STEPS_PER_PREFETCH * inputs_per_step(type));
        Prefetcher ahead = prefetcher_for(p, next, divide_up(end_row - first_row, TILE_ROWS) * prefetches_per_tile);

        for (int row = first_row; row < end_row; row += TILE_ROWS) {
            TileRows x;  // The padding repeats the last row.
            for (int i = 0; i < TILE_ROWS; i++)
                x.rows[i] = p->x + (MIN(row + i, end_row - 1) * p->x_stride + first_input) * x_size;
            // With only one region, no totals are kept for later, and all tiles use the same few cache lines.
            Vector(*totals)[PANEL_VECTORS] = block_totals + (region.inputs == p->inputs ? 0 : row - first_row);
            multiply_any_tile(type, x, region, panel, &ahead, totals);

            for (int i = 0; is_last && i < MIN(TILE_ROWS, end_row - row); i++) {
                float *values = (float *)totals[i];
                if (region.outputs == PANEL_OUTPUTS) store_row(p, row + i, region.first_output, PANEL_OUTPUTS, values);
                else store_row(p, row + i, region.first_output, region.outputs, values);
            }
        }
    }
}

// Call `multiply_panel` with a constant type, so that its loops hold no test of the type.
static void multiply_any_panel(const Linear *p, int panel, int first_row, int end_row) {
    if (p->weight_type == FLOAT32) multiply_panel(p, FLOAT32, panel, first_row, end_row);
    else if (p->weight_type == FLOAT16) multiply_panel(p, FLOAT16, panel, first_row, end_row);
    else if (p->weight_type == BFLOAT16) multiply_panel(p, BFLOAT16, panel, first_row, end_row);
    else if (LANES == 16) multiply_panel(p, BFLOAT16_PAIRS, panel, first_row, end_row);
}

// Write scale·x·Wᵀ to y, or with `adds` add it. There must be at least one row, one input and one output.
void linear(const Linear *p) {
    int blocks = divide_up(p->rows, BLOCK_ROWS);
    int block_rows = divide_up(divide_up(p->rows, blocks), TILE_ROWS) * TILE_ROWS;
    int panels = divide_up(p->outputs, PANEL_OUTPUTS);
#pragma omp parallel num_threads(p->threads)
    for (int first_row = 0; first_row < p->rows; first_row += block_rows) {
        int end_row = MIN(p->rows, first_row + block_rows);
        // The tiles of all the panels are numbered in a row, and each thread takes an equal run of them.
        int64_t tiles = divide_up(end_row - first_row, TILE_ROWS);
        int64_t first = tiles * panels * omp_get_thread_num() / omp_get_num_threads();
        int64_t end = tiles * panels * (omp_get_thread_num() + 1) / omp_get_num_threads();
        for (int64_t taken; first < end; first += taken) {
            taken = MIN(end - first, tiles - first % tiles);
            int row = first_row + first % tiles * TILE_ROWS;
            multiply_any_panel(p, first / tiles, row, MIN(end_row, row + taken * TILE_ROWS));
        }
    }
}
