// Attention within one text, whose keys are all at hand. A row's softmax takes two passes.
//
// One KV head's keys are laid out as [token / LANES][head size / PAIR][LANES][PAIR] and its values
// as [token / PAIR][head size][PAIR], so both products are the tiles of a matmul.
#pragma once
#include <math.h>

#include "encoder_abi.h"
#include "matmul.h"

// One thread's memory.
struct head_memory {
    uint32_t *keys;
    operand *values, *weights;
    float *scores;
    int stride;  // of a row of scores or weights
};

// The rows of one text.
struct text_rows {
    const char *qkv;
    size_t stride;
    int count;
};

static struct head_memory take_head_memory(struct arena *arena, const struct encoder *model,
                                           int longest) {
    size_t padded = ROUND_UP(longest, LANES);
    struct head_memory own = {.stride = row_stride(padded * sizeof(operand)) / sizeof(operand)};
    own.keys = take(arena, padded * model->head_size, sizeof(operand));
    own.values = take(arena, padded * model->head_size, sizeof(operand));
    own.scores = take(arena, TILE_ROWS * own.stride, sizeof(float));
    own.weights = take(arena, TILE_ROWS * own.stride, sizeof(operand));
    return own;
}

// A block of LANES lanes by LANES tokens is turned in registers, by swapping ever larger parts.
INLINE void transpose(vf x[LANES]) {
    UNROLLED (int bit = 1; bit < LANES; bit *= 2) {
        vi upper = (lane_numbers() & bit) != 0;
        UNROLLED (int i = 0; i < LANES; i++)
            if (!(i & bit)) {
                vf low = x[i], high = x[i + bit];
                x[i] = choose(upper, swap_lanes(high, bit), low);
                x[i + bit] = choose(upper, high, swap_lanes(low, bit));
            }
    }
}

static void gather_keys(const struct text_rows *text, int offset, int steps, uint32_t *to) {
    for (int start = 0; start < text->count; start += LANES, to += steps * LANES) {
        const char *rows[LANES];
        for (int i = 0; i < LANES; i++)  // the last token fills the block, and is never seen there
            rows[i] = text->qkv + MIN(start + i, text->count - 1) * text->stride + offset;
        int k = 0;
        for (; k + LANES <= steps; k += LANES) {
            vf x[LANES];
            UNROLLED (int i = 0; i < LANES; i++) x[i] = load(rows[i] + 4 * k);
            transpose(x);
            UNROLLED (int i = 0; i < LANES; i++) store(to + (k + i) * LANES, x[i]);
        }
        for (; k < steps; k++)
            for (int i = 0; i < LANES; i++) memcpy(to + k * LANES + i, rows[i] + 4 * k, 4);
    }
}

static void gather_values(const struct text_rows *text, int offset, int size, operand *to) {
    for (int t = 0; t < text->count; t += PAIR, to += PAIR * size) {
        const operand *first = (const operand *)(text->qkv + t * text->stride + offset);
        const operand *second =
            (const operand *)((const char *)first + (t + 1 < text->count) * text->stride);
        for (int i = 0; i < size; i += LANES) {
            vu lanes = (vu)load_operands(first + i);
            if (PAIR == 2) lanes = lanes >> 16 | (vu)load_operands(second + i);
            store(to + PAIR * i, (vf)lanes);
        }
    }
}

INLINE void score_keys(int vectors, const char *queries, size_t stride, const uint32_t *keys,
                       int steps, float *out, int out_stride) {
    vf sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int k = 0; k < steps; k++) {
        vf b[TILE_VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) b[v] = load(keys + (v * steps + k) * LANES);
        accumulate(0, TILE_ROWS, vectors, sums, queries + 4 * k, stride, b);
    }
    UNROLLED (int r = 0; r < TILE_ROWS; r++)
        UNROLLED (int v = 0; v < vectors; v++) store(out + r * out_stride + v * LANES, sums[r][v]);
}

// Of a row's scores for the keys `low` to `high`, it sees `begin` to `end`. Returns their largest.
INLINE float mask_scores(float *scores, const float *bias, int low, int high, int begin, int end) {
    for (int i = low; bias && i < high; i += LANES)
        store(scores + i, load(scores + i) + load(bias + i));
    for (int i = low; i < begin; i += LANES)
        store(scores + i, choose(lane_numbers() + i >= begin, load(scores + i), splat(-INFINITY)));
    for (int i = end / LANES * LANES; i < high; i += LANES)
        store(scores + i, choose(lane_numbers() + i < end, load(scores + i), splat(-INFINITY)));
    vf top = load(scores + low);
    for (int i = low + LANES; i < high; i += LANES) top = maximum(top, load(scores + i));
    return largest_lane(top);
}

// From those scores to weights. Returns their sum, lane by lane.
INLINE vf soften(const float *scores, int low, int high, float top, float scale, operand *weights) {
    vf shift = splat(-scale * top), total = {0};
    for (int i = low; i < high; i += LANES) {
        vf weight = power_of_two(fused(load(scores + i), splat(scale), shift), PAIR == 2);
        store_operands(weights + i, weight);
        total += weight;
    }
    return total;
}

INLINE void mix_values(int vectors, const struct head_memory *memory, int size, int column, int low,
                       int end, const float *totals, int rows, char *out, size_t stride) {
    vf sums[TILE_ROWS][TILE_VECTORS] = {0};
    const char *values = (const char *)(memory->values + low * size) + 4 * column;
    for (int key = low; key < end; key += PAIR, values += 4 * size) {
        vf b[TILE_VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) b[v] = load(values + v * VECTOR);
        accumulate(0, TILE_ROWS, vectors, sums, (const char *)(memory->weights + key),
                   memory->stride * sizeof(operand), b);
    }
    UNROLLED (int r = 0; r < TILE_ROWS; r++)
        if (r < rows)
            UNROLLED (int v = 0; v < vectors; v++)
                store_operands((operand *)(out + r * stride) + column + v * LANES,
                               sums[r][v] * totals[r]);
}

// `rows` queries of one head, from `first` on. A whole tile of queries is read all the same.
__attribute__((noinline)) static void attend_queries(const struct encoder *model, int reach,
                                                     const struct head_memory *memory,
                                                     const struct text_rows *text, int head,
                                                     int first, int rows, char *out,
                                                     size_t stride) {
    int size = model->head_size, steps = size / PAIR, count = text->count, width = memory->stride;
    int back = reach ? reach : count, forth = model->causal ? 0 : back;
    int low = MAX(first - back, 0) / LANES * LANES, end = MIN(first + rows + forth, count);
    int high = ROUND_UP(end, LANES), key = low, column = 0;
    const char *queries = text->qkv + first * text->stride + head * size * sizeof(operand);
#define SCORE(n)                                                                                  \
    for (; key + n * LANES <= high; key += n * LANES)                                             \
    score_keys(n, queries, text->stride, memory->keys + key * steps, steps, memory->scores + key, \
               width)
    SCORE(TILE_VECTORS);
    SCORE(2);
    SCORE(1);
    // Three loops, so that the rows of a short text do not wait for each other's long chains.
    float tops[TILE_ROWS], totals[TILE_ROWS] = {0};
    vf lanes[TILE_ROWS];
    for (int r = 0, query = first; r < rows; r++, query++) {
        const float *bias = model->relative;
        if (bias) bias += head * (2 * model->longest - 1) + model->longest - 1 - query;
        tops[r] = mask_scores(memory->scores + r * width, bias, low, high, query - back,
                              MIN(query + forth + 1, count));
    }
    for (int r = 0; r < rows; r++)
        lanes[r] = soften(memory->scores + r * width, low, high, tops[r], model->scale * LOG2E,
                          memory->weights + r * width);
    for (int r = 0; r < rows; r++) totals[r] = 1 / sum_of_lanes(lanes[r]);
#define MIX(n)                                              \
    for (; column + n * LANES <= size; column += n * LANES) \
    mix_values(n, memory, size, column, low, end, totals, rows, out, stride)
    MIX(TILE_VECTORS);
    MIX(2);
    MIX(1);
}

// The heads that share one KV head, for the queries from `first` to `end`. `out` is the first's
// row.
static void attend_text(const struct encoder *model, int reach, const struct head_memory *memory,
                        const struct text_rows *text, int kv_head, int first, int end, char *out,
                        size_t stride) {
    int share = model->heads / model->kv_heads, bytes = model->head_size * sizeof(operand);
    gather_keys(text, (model->heads + kv_head) * bytes, model->head_size / PAIR, memory->keys);
    gather_values(text, (model->heads + model->kv_heads + kv_head) * bytes, model->head_size,
                  memory->values);
    for (int head = kv_head * share; head < (kv_head + 1) * share; head++)
        for (int row = first; row < end; row += TILE_ROWS)
            attend_queries(model, reach, memory, text, head, row, MIN(TILE_ROWS, end - row),
                           out + (row - first) * stride + head * bytes, stride);
}
