// Work on one row of activations at a time.
#pragma once
#include <math.h>

#include "matmul.h"

static struct activations take_operands(struct arena *arena, int rows, int width) {
    size_t stride = row_stride(width * sizeof(operand));
    return (struct activations){take(arena, rows, stride), stride, NULL};
}

static struct activations take_quanta(struct arena *arena, int rows, int width) {
    size_t stride = row_stride(width);
    char *data = take(arena, rows, stride);
    return (struct activations){data, stride, take(arena, rows, sizeof(float))};
}

INLINE operand *operands_of(const struct activations *all, int row) {
    return (operand *)(all->data + row * all->stride);
}

// `size` floats times a factor, as operands, with zeros up to `padded`.
INLINE void convert(operand *to, const float *from, int size, int padded, float factor) {
    for (int i = 0; i < padded; i += LANES)
        store_operands(to + i, load_first(from + i, size - i) * factor);
}

static float inverse_rms(const float *x, int size, float epsilon) {
    vf squares = {0};
    for (int i = 0; i < size; i += LANES) {
        vf own = load_first(x + i, size - i);
        squares = fused(own, own, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) / size + epsilon);
}

// `x` and `weight` are padded with zeros.
static void normalize(operand *to, const float *x, const float *weight, int size, float epsilon) {
    float factor = inverse_rms(x, size, epsilon);
    for (int i = 0; i < ROUND_UP(size, ALIGN); i += LANES)
        store_operands(to + i, load(x + i) * factor * load(weight + i));
}

// The optional norm of one head, then RoPE. `turn` holds the cosines and then the sines.
INLINE void rotate_head(float *restrict x, int size, const float *restrict norm, float epsilon,
                        const float *restrict turn) {
    if (norm) {
        float factor = inverse_rms(x, size, epsilon);
        for (int i = 0; i < size; i++) x[i] = x[i] * factor * norm[i];
    }
    for (int half = size / 2, i = 0; i < half; i++) {
        float first = x[i], second = x[half + i];
        x[i] = first * turn[i] - second * turn[half + i];
        x[half + i] = second * turn[i] + first * turn[half + i];
    }
}

// The Walsh-Hadamard transform of ALIGN values, not normalized.
INLINE void hadamard(const operand *from, vf x[ALIGN / LANES]) {
    UNROLLED (int v = 0; v < ALIGN / LANES; v++) {
        x[v] = load_operands(from + v * LANES);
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

// A few activations are far larger than the rest, and would leave those no precision. So the row
// is first rotated, as the weights were, which spreads them and leaves the products as they were.
static void quantize(const struct activations *out, int row, const operand *from, int width) {
    vf rotated[width / LANES], peak = {0};
    for (int i = 0; i < width; i += ALIGN) hadamard(from + i, rotated + i / LANES);
    for (int v = 0; v < width / LANES; v++) peak = maximum(peak, (vf)((vi)rotated[v] & INT32_MAX));
    float largest = MAX(largest_lane(peak), 1e-30f), factor = 127 / largest;
    uint8_t *to = (uint8_t *)out->data + row * out->stride;
    for (int v = 0; v < width / LANES; v++)
        store_bytes(to + v * LANES, nearest(rotated[v] * factor) + ZERO_QUANTUM);
    out->scales[row] = largest / 127;
}
