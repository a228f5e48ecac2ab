// Causal attention over packed rows, with an online softmax.
//
// A tile holds up to 64 queries of one row: its tokens times the heads that share a KV head. Scores are kept as
// (keys, queries), so vectors run along the queries and the softmax never reduces within a vector.
#include "matmul.h"

enum { QUERIES = 64, KEYS = 48 };

typedef struct {
    int32_t row_start;  // where the row's tokens begin in `indices`
    int32_t first, count;  // its queries; query i is position i / group of the row, and head i % group
} Tile;

typedef struct {
    Matrix q, k, v, out;  // (tokens, heads · dim)
    float *lse;  // (heads, tokens)
    const Tile *tiles;
    const int32_t *indices;  // row after row, the packed token at each position, shared ones too
    float *scratch;  // planes of (tokens, padded_dim): one head's K and V, then each thread's dK and dV
    int tile_count, tokens, kv_heads, group, dim, padded_dim, window, threads;
    int dots_bfloat16;  // whether the matmuls round their operands to bfloat16, as FlashAttention does
    float scale, cap;
} Attention;

typedef struct {
    int count, width, first_key, end_key;
    int token[QUERIES], head[QUERIES], position[QUERIES];
    const int32_t *indices;
} Queries;

#define MATMUL(a, ...) ((a)->dots_bfloat16 ? matmul_bfloat16(__VA_ARGS__) : matmul(__VA_ARGS__))

static float *plane(const Attention *a, int64_t number) { return a->scratch + number * a->tokens * a->padded_dim; }

static void gather_keys_and_values(const Attention *a, int kv_head) {
#pragma omp for
    for (int64_t token = 0; token < a->tokens; token++) {
        copy_row(a->k, token, kv_head * a->dim, a->dim, plane(a, 0) + token * a->padded_dim);
        copy_row(a->v, token, kv_head * a->dim, a->dim, plane(a, 1) + token * a->padded_dim);
    }
}

static Queries queries_of(const Attention *a, Tile tile, int kv_head) {
    Queries q = {tile.count, in_strips(tile.count), .indices = a->indices + tile.row_start};
    for (int i = 0; i < q.width; i++) {
        int query = tile.first + MIN(i, tile.count - 1);  // the padding repeats the last one
        q.position[i] = query / a->group;
        q.token[i] = q.indices[q.position[i]];
        q.head[i] = kv_head * a->group + query % a->group;
    }
    q.first_key = MAX(0, q.position[0] - a->window + 1);
    q.end_key = q.position[q.count - 1] + 1;
    return q;
}

// The queries' rows of `source`, as (dim, QUERIES) and if wanted as (QUERIES, padded_dim).
static void gather_queries(const Attention *a, const Queries *q, Matrix source, float *columns, float *rows) {
    float buffer[a->dim];
    for (int i = 0; i < q->width; i++) {
        const float *row = read_row(source, q->token[i], q->head[i] * a->dim, a->dim, buffer);
        for (int d = 0; d < a->dim; d++) columns[d * QUERIES + i] = row[d];
        if (rows)
            for (int d = 0; d < a->padded_dim; d++) rows[i * a->padded_dim + d] = d < a->dim ? row[d] : 0;
    }
}

static void scatter_query(const Attention *a, const Queries *q, int i, const float *columns, float scale,
                          Matrix target) {
    float row[a->dim];
    for (int d = 0; d < a->dim; d++) row[d] = columns[d * QUERIES + i] * scale;
    write_row(target, q->token[i], q->head[i] * a->dim, a->dim, row);
}

// Score the next keys that lie side by side, from position `first` on, and return how many those are.
static int score(const Attention *a, const Queries *q, int first, const float *q_columns, float scores[][QUERIES]) {
    int keys = 1;
    while (keys < MIN(KEYS, q->end_key - first) && q->indices[first + keys] == q->indices[first] + keys) keys++;
    Strided k = {plane(a, 0) + (int64_t)q->indices[first] * a->padded_dim, a->padded_dim, 1};
    MATMUL(a, keys, q->width, a->dim, k, q_columns, QUERIES, (Target){scores[0], QUERIES, a->scale, 0});
    float cap = a->cap;
    for (int j = 0, key = first, window = a->window; j < keys; j++, key++) {
        if (cap)
            for (int i = 0; i < q->width; i++) scores[j][i] = soft_cap(scores[j][i], cap);
        if (key > q->position[0] || q->end_key - key > window)
            for (int i = 0; i < q->width; i++)
                scores[j][i] = (key > q->position[i]) | (q->position[i] - key >= window) ? -INFINITY : scores[j][i];
    }
    return keys;
}

static void forward_tile(const Attention *a, Queries q) {
    ALIGNED float q_columns[a->dim * QUERIES], out[a->dim * QUERIES], scores[KEYS][QUERIES];
    ALIGNED float max[QUERIES], new_max[QUERIES], sum[QUERIES], rescale[QUERIES];
    gather_queries(a, &q, a->q, q_columns, NULL);
    memset(out, 0, sizeof out);
    for (int i = 0; i < QUERIES; i++) max[i] = new_max[i] = -3e38f, sum[i] = 0;

    for (int first = q.first_key, keys; first < q.end_key; first += keys) {
        keys = score(a, &q, first, q_columns, scores);
        for (int j = 0; j < keys; j++)
            for (int i = 0; i < q.width; i++) new_max[i] = MAX(new_max[i], scores[j][i]);
        for (int i = 0; i < q.width; i++) {
            rescale[i] = exponential(max[i] - new_max[i]);
            max[i] = new_max[i], sum[i] *= rescale[i];
        }
        for (int j = 0; j < keys; j++)
            for (int i = 0; i < q.width; i++) sum[i] += scores[j][i] = exponential(scores[j][i] - max[i]);
        for (int d = 0; d < a->dim; d++)
            for (int i = 0; i < q.width; i++) out[d * QUERIES + i] *= rescale[i];
        Strided v = {plane(a, 1) + (int64_t)q.indices[first] * a->padded_dim, 1, a->padded_dim};
        MATMUL(a, a->dim, q.width, keys, v, scores[0], QUERIES, (Target){out, QUERIES, 1, 1});
    }
    for (int i = 0; i < q.count; i++) {
        scatter_query(a, &q, i, out, 1 / sum[i], a->out);
        a->lse[(int64_t)q.head[i] * a->tokens + q.token[i]] = max[i] + logf(sum[i]);
    }
}

void attention_forward(const Attention *a) {
#pragma omp parallel num_threads(a->threads)
    for (int kv_head = 0; kv_head < a->kv_heads; kv_head++) {
        gather_keys_and_values(a, kv_head);
#pragma omp for schedule(dynamic)
        for (int tile = a->tile_count - 1; tile >= 0; tile--) forward_tile(a, queries_of(a, a->tiles[tile], kv_head));
    }
}

static void backward_tile(const Attention *a, Queries q, Matrix dout, Matrix dq, float *dk, float *dv) {
    int dim = a->dim, padded = a->padded_dim;
    ALIGNED float q_columns[dim * QUERIES], dout_columns[dim * QUERIES], dq_columns[dim * QUERIES], buffer[dim];
    ALIGNED float q_rows[QUERIES * padded], dout_rows[QUERIES * padded], p[KEYS][QUERIES], ds[KEYS][QUERIES];
    ALIGNED float lse[QUERIES], delta[QUERIES], inverse_cap = a->cap ? 1 / a->cap : 0;
    gather_queries(a, &q, a->q, q_columns, q_rows);
    gather_queries(a, &q, dout, dout_columns, dout_rows);
    memset(dq_columns, 0, sizeof dq_columns);
    for (int i = 0; i < q.width; i++) {
        const float *out = read_row(a->out, q.token[i], q.head[i] * dim, dim, buffer);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int d = 0; d < dim; d++) sum += out[d] * dout_rows[i * padded + d];
        delta[i] = sum, lse[i] = a->lse[(int64_t)q.head[i] * a->tokens + q.token[i]];
    }

    for (int first = q.first_key, keys; first < q.end_key; first += keys) {
        int64_t at = (int64_t)q.indices[first] * padded;
        Strided k_columns = {plane(a, 0) + at, 1, padded}, v = {plane(a, 1) + at, padded, 1};
        keys = score(a, &q, first, q_columns, p);
        MATMUL(a, keys, q.width, dim, v, dout_columns, QUERIES, (Target){ds[0], QUERIES, 1, 0});
        for (int j = 0; j < keys; j++)
            for (int i = 0; i < q.width; i++) {
                float tanh = p[j][i] == -INFINITY ? 0 : p[j][i] * inverse_cap;
                p[j][i] = exponential(p[j][i] - lse[i]);
                ds[j][i] = p[j][i] * (ds[j][i] - delta[i]) * (1 - tanh * tanh);
            }
        Strided p_rows = {p[0], QUERIES, 1}, ds_rows = {ds[0], QUERIES, 1};
        MATMUL(a, keys, padded, q.count, p_rows, dout_rows, padded, (Target){dv + at, padded, 1, 1});
        MATMUL(a, keys, padded, q.count, ds_rows, q_rows, padded, (Target){dk + at, padded, a->scale, 1});
        MATMUL(a, dim, q.width, keys, k_columns, ds[0], QUERIES, (Target){dq_columns, QUERIES, 1, 1});
    }
    for (int i = 0; i < q.count; i++) scatter_query(a, &q, i, dq_columns, a->scale, dq);
}

// Each thread always takes the same tiles and sums into planes of its own, so every run gives the same bits.
void attention_backward(const Attention *a, Matrix dout, Matrix dq, Matrix dk, Matrix dv) {
#pragma omp parallel num_threads(a->threads)
    for (int kv_head = 0, own = 2 + 2 * omp_get_thread_num(); kv_head < a->kv_heads; kv_head++) {
        memset(plane(a, own), 0, 2 * sizeof(float) * a->tokens * a->padded_dim);
        gather_keys_and_values(a, kv_head);
#pragma omp for schedule(static, 1)
        for (int tile = 0; tile < a->tile_count; tile++)
            backward_tile(a, queries_of(a, a->tiles[tile], kv_head), dout, dq, plane(a, own), plane(a, own + 1));
#pragma omp for
        for (int64_t token = 0; token < a->tokens; token++)
            for (int is_v = 0; is_v < 2; is_v++) {
                float *sum = plane(a, 2 + is_v) + token * a->padded_dim;
                for (int thread = 1; thread < omp_get_num_threads(); thread++) {
                    const float *other = plane(a, 2 + 2 * thread + is_v) + token * a->padded_dim;
                    for (int d = 0; d < a->dim; d++) sum[d] += other[d];
                }
                write_row(is_v ? dv : dk, token, kv_head * a->dim, a->dim, sum);
            }
    }
}
