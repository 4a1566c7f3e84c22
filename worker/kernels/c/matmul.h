// Rows of activations times a packed matrix.
//
// Each output is one sum, taken in the order of the inputs whatever the tile or the thread. So a
// row's result does not depend on the rows beside it.
#pragma once
#include "team.h"

enum {
    TASK_TILES = 4,
    BLOCK_BYTES = 384 << 10,    // of activations, which stay in L2 while the panels go by
    WIDENED_BYTES = 512 << 10,  // the largest panel worth keeping as float32
    WIDENING_TILES = 5,         // fewer tiles than this widen a panel in registers
    STREAM_DISTANCE = 4096,     // how far ahead a single pass over the weights prefetches
};

// What quantizing left to say of a row.
struct row_scale {
    float scale;
    int32_t offset;  // what WEIGHT_OFFSET adds to each of its sums
};

struct activations {
    char *data;  // operands, or quanta
    size_t stride;
    struct row_scale *scales;  // for quanta
};

enum ending { STORE, ADD, SWIGLU };

struct destination {
    enum ending ending;
    void *data;  // operands for SWIGLU, else floats
    size_t stride;
};

// An odd number of cache lines apart, rows do not fight for the same sets.
static size_t row_stride(size_t bytes) { return (CEIL_DIV(bytes, LINE) | 1) * LINE; }

// A step is one lane of each row, times one vector of weights for each of the tile's columns.
INLINE int step_inputs(int format) { return format == INT8 ? 4 / (int)sizeof(quantum) : PAIR; }
INLINE int step_bytes(int format) {
    return PANEL * step_inputs(format) * (format == F32 ? 4 : format == INT8 ? 1 : 2);
}

INLINE vf load_weights(int format, const char *step, int v) {
    const char *own = step + v * step_bytes(format) / TILE_VECTORS;
    if (format == INT8) return load_integers(own);
    if (format == F16) return load_halves(own);
    if (format == F32 || PAIR == 2) return load(own);
    vu both = (vu)load(step + v / 2 * VECTOR);
    return (vf)(v % 2 ? both & 0xffff0000 : both << 16);
}

struct tile {
    const char *a, *weights, *ahead;
    size_t stride;
    int steps, pace;  // each step prefetches `pace` bytes from `ahead`
};

INLINE void multiply_rows(int format, int rows, int prefetches, const struct tile *tile,
                          vf out[][TILE_VECTORS]) {
    vf sums[TILE_ROWS][TILE_VECTORS] = {0};
    const char *a = tile->a, *weights = tile->weights, *ahead = tile->ahead;
    size_t stride = tile->stride, pace = tile->pace, gap = pace / prefetches;
    enum { TOGETHER = TILE_VECTORS == 2 ? 2 : 1 };  // steps; small tiles feel a loop's overhead
    for (const char *end = a + 4 * tile->steps; a < end; ahead += TOGETHER * pace) {
        UNROLL for (int i = 0; i < prefetches; i++) __builtin_prefetch(ahead + i * TOGETHER * gap, 0, 2);
        UNROLL for (int i = 0; i < TOGETHER; i++, a += 4, weights += step_bytes(format)) {
            vf b[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load_weights(format, weights, v);
            accumulate(format == INT8, rows, TILE_VECTORS, sums, a, stride, b);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) out[r][v] = sums[r][v];
}

INLINE void multiply_format(int format, int rows, const struct tile *tile, vf out[][TILE_VECTORS]) {
    const int together = TILE_VECTORS == 2 ? 2 : 1;
    const int lines = CEIL_DIV(together * step_bytes(format), LINE);
#define SPARSE(n) multiply_rows(format, n, 1, tile, out)
#define DENSE(n) multiply_rows(format, n, lines, tile, out)
    if (lines == 1 || together * tile->pace <= LINE) {
        WITH_CONSTANT_ROWS(rows, SPARSE)
    } else {
        WITH_CONSTANT_ROWS(rows, DENSE)
    }
}

__attribute__((noinline)) static void multiply_tile(int format, int rows, const struct tile *tile,
                                                    vf out[][TILE_VECTORS]) {
    if (format == INT8) multiply_format(INT8, rows, tile, out);
    else if (format == BF16 || PAIR == 2) multiply_format(BF16, rows, tile, out);
    else if (format == F16) multiply_format(F16, rows, tile, out);
    else multiply_format(F32, rows, tile, out);
}

static void widen(int format, const char *weights, int steps, vf *out) {
    for (int k = 0; k < steps; k++, weights += step_bytes(BF16))
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            *out++ = format == F16 ? load_weights(F16, weights, v) : load_weights(BF16, weights, v);
}

INLINE void finish_row(const struct matrix *matrix, int column, const vf *sums,
                       const struct activations *in, int row, const struct destination *out) {
    vf x[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        x[v] = sums[v];
        if (matrix->format == INT8) {
            struct row_scale own = in->scales[row];
            x[v] = __builtin_convertvector((vi)((vu)x[v] - (uint32_t)own.offset), vf) * own.scale *
                   load(matrix->scale + column + v * LANES);
        }
        if (matrix->bias) x[v] += load(matrix->bias + column + v * LANES);
    }
    char *line = (char *)out->data + row * out->stride;
    if (out->ending == SWIGLU) {  // vectors of gate and of up take turns
        UNROLL for (int v = 0; v < TILE_VECTORS; v += 2)
            store_operands((operand *)line + (column + v * LANES) / 2,
                           times_sigmoid(x[v] * x[v + 1], x[v], PAIR == 2));
        return;
    }
    float *to = (float *)line + column;
    int width = matrix->outputs - column;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++, to += LANES, width -= LANES) {
        if (out->ending == ADD) store(to, load(to) + x[v]);
        else if (width >= LANES) store(to, x[v]);
        else for (int i = 0; i < width; i++) to[i] = x[v][i];
    }
}

// Scratch memory for each thread's float32 copy of a panel.
static size_t widened_bytes(int inputs) {
    return PAIR == 2 ? 0 : MIN((size_t)inputs * step_bytes(F32), WIDENED_BYTES);
}

// One phase. For ADD, the destination's rows are padded to whole panels.
static void matmul(struct member *me, const struct matrix *matrix, const struct activations *in,
                   int rows, struct destination out, vf *widened) {
    int format = matrix->format, steps = matrix->inputs / step_inputs(format);
    size_t panel_bytes = (size_t)steps * step_bytes(format);
    int panels = CEIL_DIV(matrix->outputs, PANEL), tiles = CEIL_DIV(rows, TILE_ROWS);
    int block_tiles = MAX(BLOCK_BYTES / (4 * steps * TILE_ROWS), 4 * TASK_TILES);
    int blocks = CEIL_DIV(tiles, block_tiles);
    int parts = CEIL_DIV(tiles, blocks * TASK_TILES);
    int widening = PAIR == 1 && (format == BF16 || format == F16) && tiles >= WIDENING_TILES &&
                   (size_t)steps * step_bytes(F32) <= WIDENED_BYTES;
    const char *held = NULL;

    EACH_TASK(me, task, blocks * panels * parts) {
        int block = task / (panels * parts), panel = task / parts % panels, part = task % parts;
        int first = block * tiles / blocks, count = (block + 1) * tiles / blocks - first;
        const char *weights = matrix->data + panel * panel_bytes;
        const char *next = panel + 1 < panels ? weights + panel_bytes : matrix->data;
        if (widening && held != weights) widen(format, held = weights, steps, widened);
        struct tile tile = {
            .weights = widening ? (const char *)widened : weights,
            .stride = in->stride,
            .steps = steps,
            .pace = CEIL_DIV(step_bytes(format), count),
        };
        for (int t = part * count / parts; t < (part + 1) * count / parts; t++) {
            // Tiles of nearly equal height: one of a single row would wait on its own sums.
            int row = (int64_t)(first + t) * rows / tiles;
            int height = (int64_t)(first + t + 1) * rows / tiles - row;
            tile.a = in->data + row * in->stride;
            // Between them, a panel's tiles fetch the next panel from memory.
            tile.ahead = count == 1 ? weights + STREAM_DISTANCE : next + t * panel_bytes / count;
            vf sums[TILE_ROWS][TILE_VECTORS];
            multiply_tile(widening ? F32 : format, height, &tile, sums);
            for (int r = 0; r < height; r++)
                finish_row(matrix, panel * PANEL, sums[r], in, row + r, &out);
        }
    }
}

// One output's weights as floats: a token's embedding. Not for INT8.
static void unpack_row(const struct matrix *matrix, int output, float *to) {
    int format = matrix->format, steps = matrix->inputs / PAIR;
    int v = output % PANEL / LANES, lane = output % LANES;
    const char *step = matrix->data + (size_t)(output / PANEL) * steps * step_bytes(format);
    for (int k = 0; k < steps; k++, step += step_bytes(format)) {
        uint32_t bits = ((vu)load_weights(format, step, v))[lane];
        uint32_t values[2] = {PAIR == 2 ? bits << 16 : bits, bits & 0xffff0000};
        memcpy(to + k * PAIR, values, PAIR * sizeof(float));
    }
}
