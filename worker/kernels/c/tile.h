// The inner loops of a product: a few rows of activations times one panel of weights.
//
// Each output is one sum, taken in the order of the inputs whatever the tile or the thread. So a
// row's result does not depend on the rows beside it.
#pragma once
#include "abi.h"
#include "vector.h"

enum { TOGETHER = TILE_VECTORS == 2 ? 2 : 1 };  // steps in a turn of the loop: small tiles feel it

// A step is one lane of each row, times one vector of weights for each of the tile's columns.
INLINE int step_inputs(int format) { return format == INT8 ? 4 : PAIR; }
INLINE int step_bytes(int format) {
    return PANEL * step_inputs(format) * (format == F32 ? 4 : format == INT8 ? 1 : 2);
}

INLINE vf load_weights(int format, const char *step, int v) {
    const char *own = step + v * step_bytes(format) / TILE_VECTORS;
    if (format == F16) return load_halves(own);
    if (format != BF16 || PAIR == 2) return load(own);
    vu both = (vu)load(step + v / 2 * VECTOR);
    return (vf)(v % 2 ? high_halves(both) : both << 16);
}

struct tile {
    const char *a, *weights, *ahead;
    size_t stride;
    int steps, pace;  // each step prefetches `pace` bytes from `ahead`
    int resumes;      // whether the sums go on from those of earlier inputs
    vf *widened;      // or NULL. It gets the 16-bit weights as float32, for the tiles that follow
};

INLINE void multiply_rows(int format, int rows, int prefetches, int widens, const struct tile *tile,
                          vf out[][TILE_VECTORS]) {
    vf sums[TILE_ROWS][TILE_VECTORS] = {0}, *widened = tile->widened;
    const char *a = tile->a, *weights = tile->weights, *ahead = tile->ahead;
    size_t stride = tile->stride, pace = tile->pace, gap = pace / prefetches;
    if (tile->resumes)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = out[r][v];
    for (const char *end = a + 4 * tile->steps; a < end; ahead += TOGETHER * pace) {
        UNROLLED (int i = 0; i < prefetches; i++)
            __builtin_prefetch(ahead + i * TOGETHER * gap, 0, 2);
        UNROLLED (int i = 0; i < TOGETHER; i++, a += 4, weights += step_bytes(format)) {
            vf b[TILE_VECTORS];
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) b[v] = load_weights(format, weights, v);
            UNROLLED (int v = 0; widens && v < TILE_VECTORS; v++) *widened++ = b[v];
            accumulate(format == INT8, rows, TILE_VECTORS, sums, a, stride, b);
        }
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < TILE_VECTORS; v++) out[r][v] = sums[r][v];
}

INLINE void multiply_format(int format, int rows, const struct tile *tile, vf out[][TILE_VECTORS]) {
    const int lines = CEIL_DIV(TOGETHER * step_bytes(format), LINE);
    int single_pass = tile->pace == step_bytes(format);
#define WIDENING(n) multiply_rows(format, n, 1, 1, tile, out)
#define SPARSE(n) multiply_rows(format, n, 1, 0, tile, out)
#define DENSE(n) multiply_rows(format, n, lines, 0, tile, out)
    if (PAIR == 1 && (format == BF16 || format == F16) && tile->widened) {
        WITH_CONSTANT_ROWS(rows, WIDENING)
    } else if (lines == 1 || TOGETHER * tile->pace <= LINE || (single_pass && STREAMS_AHEAD)) {
        WITH_CONSTANT_ROWS(rows, SPARSE)
    } else {
        WITH_CONSTANT_ROWS(rows, DENSE)
    }
}

__attribute__((noinline)) static void multiply_tile(int format, int rows, const struct tile *tile,
                                                    vf out[][TILE_VECTORS]) {
    if (format == INT8)
        multiply_format(INT8, rows, tile, out);
    else if (format == BF16 || PAIR == 2)
        multiply_format(BF16, rows, tile, out);
    else if (format == F16)
        multiply_format(F16, rows, tile, out);
    else
        multiply_format(F32, rows, tile, out);
}

// A lone row times LONE_PANELS panels, which lie `distance` bytes apart.
INLINE void multiply_panels(int format, const char *a, const char *weights, size_t distance,
                            int steps, vf out[][TILE_VECTORS]) {
    vf sums[LONE_PANELS][TILE_VECTORS] = {0};
    for (int k = 0; k < steps; k++, a += 4, weights += step_bytes(format))
        UNROLLED (int p = 0; p < LONE_PANELS; p++) {
            vf b[TILE_VECTORS];
            UNROLLED (int v = 0; v < TILE_VECTORS; v++)
                b[v] = load_weights(format, weights + p * distance, v);
            accumulate(format == INT8, 1, TILE_VECTORS, sums + p, a, 0, b);
        }
    UNROLLED (int p = 0; p < LONE_PANELS; p++)
        UNROLLED (int v = 0; v < TILE_VECTORS; v++) out[p][v] = sums[p][v];
}

// One output's weights as floats. Not for INT8 or GROUPED.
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
