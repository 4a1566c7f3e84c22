// Rounds rows of activations to bytes, for products with quantized weights.
#pragma once
#include <math.h>

#include "matmul.h"

static struct activations take_quanta(struct arena *arena, int rows, int width) {
    size_t stride = row_stride(width + width / SHORT_SPAN * sizeof(struct span));
    char *data = take(arena, rows, stride);
    return (struct activations){data, stride, take(arena, rows, sizeof(float))};
}

// The Walsh-Hadamard transform of ALIGN values, not normalized.
INLINE void hadamard(vf x[ALIGN / LANES]) {
    UNROLLED (int v = 0; v < ALIGN / LANES; v++) {
        UNROLLED (int bit = 1; bit < LANES; bit *= 2) {
            vf sign = choose((lane_numbers() & bit) != 0, splat(-1), splat(1));
            x[v] = fused(x[v], sign, swap_lanes(x[v], bit));
        }
    }
    UNROLLED (int bit = 1; bit < ALIGN / LANES; bit *= 2)
        UNROLLED (int v = 0; v < ALIGN / LANES; v++)
            if (v & bit) {
                vf low = x[v ^ bit];
                x[v ^ bit] = low + x[v];
                x[v] = low - x[v];
            }
}

INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }

// A few activations are far larger than the rest, and would leave those no precision. So the row
// is scaled and rotated to spread them. The weights were changed the opposite way: see rounding.py.
static void spread(const struct matrix *matrix, vf *x) {
    for (int v = 0; v < matrix->inputs / LANES; v += ALIGN / LANES) {
        UNROLLED (int i = 0; i < ALIGN / LANES; i++)
            x[v + i] *= load(matrix->balance + (v + i) * LANES);
        hadamard(x + v);
    }
}

// To unsigned bytes with one scale, which it returns.
static float round_row(uint8_t *to, const vf *x, int width) {
    vf peak = {0};
    for (int v = 0; v < width / LANES; v++) peak = maximum(peak, magnitude(x[v]));
    float largest = MAX(largest_lane(peak), 1e-30f), factor = 127 / largest;
    for (int v = 0; v < width / LANES; v++)
        store_bytes(to + v * LANES, nearest(x[v] * factor) + ZERO_QUANTUM);
    return largest / 127;
}

// To signed bytes with a scale for each span. Without VNNI, two neighbours' products are added in
// 16 bits, so their sum must be no larger than a byte either.
static void round_spans(uint8_t *to, const vf *x, const struct matrix *matrix) {
    int width = matrix->inputs, span = span_of(matrix->bits);
    struct span *next = (struct span *)(to + width);
    for (const vf *end = x + width / LANES; x < end; x += span / LANES) {
        vf peak = {0};
        for (int v = 0; v < span / LANES; v++) {
            peak = maximum(peak, magnitude(x[v]));
            if (!WIDE_DOTS) peak = maximum(peak, magnitude(x[v] + swap_lanes(x[v], 1)));
        }
        float largest = MAX(largest_lane(peak), 1e-30f), factor = 127 / largest;
        vi sum = {0};
        for (int v = 0; v < span / LANES; v++, to += LANES) {
            vi bytes = nearest(x[v] * factor);
            store_bytes(to, bytes & 0xff);
            sum += bytes;
        }
        float scale = largest / 127, total = sum_of_lanes(__builtin_convertvector(sum, vf));
        *next++ = (struct span){scale, total * scale, (int)total * -(1 << (matrix->bits - 1))};
    }
}

// Rounds one row of activations as `matrix` needs them.
static void quantize(const struct activations *out, int row, const operand *from,
                     const struct matrix *matrix) {
    int width = matrix->inputs;
    operand ordered[matrix->order ? width : 1];
    if (matrix->order) {
        for (int i = 0; i < width; i++) ordered[i] = from[matrix->order[i]];
        from = ordered;
    }
    vf x[width / LANES];
    for (int v = 0; v < width / LANES; v++) x[v] = load_operands(from + v * LANES);
    if (matrix->balance) spread(matrix, x);
    uint8_t *to = (uint8_t *)out->data + row * out->stride;
    // No byte can be NaN, so a scale has to carry it on to the logits.
    int finite = all_finite((const float *)x, width);
    if (matrix->format == GROUPED) {
        round_spans(to, x, matrix);
        if (!finite) ((struct span *)(to + width))->scale = NAN;
    } else {
        out->scales[row] = finite ? round_row(to, x, width) : NAN;
    }
}

// One output's weights as floats: a token's embedding. Not for INT8, nor with an order.
static void look_up_row(const struct matrix *matrix, int output, float *to) {
    if (matrix->format == GROUPED)
        unpack_grouped_row(matrix, output, to);
    else
        unpack_row(matrix, output, to);
    for (int i = 0; matrix->balance && i < matrix->inputs; i += ALIGN) {
        vf x[ALIGN / LANES];
        memcpy(x, to + i, sizeof x);
        hadamard(x);
        for (int v = 0; v < ALIGN / LANES; v++)
            store(to + i + v * LANES, x[v] * load(matrix->balance + i + v * LANES));
    }
}
