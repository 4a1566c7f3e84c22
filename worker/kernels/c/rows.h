// Work on one row of activations at a time.
#pragma once
#include <math.h>

#include "quanta.h"

static struct activations take_operands(struct arena *arena, int rows, int width) {
    size_t stride = row_stride(width * sizeof(operand));
    return (struct activations){take(arena, rows, stride), stride, NULL};
}

INLINE operand *operands_of(const struct activations *all, int row) {
    return (operand *)(all->data + row * all->stride);
}

// `size` floats times a factor, as operands, with zeros up to `padded`.
INLINE void convert(operand *to, const float *from, int size, int padded, float factor) {
    int i = 0;
    for (; i + LANES <= size; i += LANES) store_operands(to + i, load(from + i) * factor);
    for (; i < padded; i += LANES) store_operands(to + i, load_first(from + i, size - i) * factor);
}

static float dot_product(const float *a, const float *b, int size) {
    vf sum = {0};
    for (int i = 0; i < size; i += LANES)
        sum = fused(load_first(a + i, size - i), load_first(b + i, size - i), sum);
    return sum_of_lanes(sum);
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// A row as it is after a norm, read a vector at a time. Past its end it is zero.
struct normed {
    const float *x, *weight, *bias;
    float mean, factor;
    int size;
};

// The mean of `x - center`, or of its square. With one sum, each addition would wait for the last.
INLINE float moment(const float *x, int size, float center, int squared) {
    vf sums[4] = {0};
    int i = 0;
    for (; i + 4 * LANES <= size; i += 4 * LANES)
        UNROLLED (int v = 0; v < 4; v++) {
            vf own = load(x + i + v * LANES) - center;
            sums[v] = squared ? fused(own, own, sums[v]) : sums[v] + own;
        }
    vf sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (; i < size; i += LANES) {
        vf own = choose(lane_numbers() < size - i, load_first(x + i, size - i) - center, splat(0));
        sum = squared ? fused(own, own, sum) : sum + own;
    }
    return sum_of_lanes(sum) / size;
}

INLINE struct normed apply_norm(const struct norm *norm, const float *x, int size) {
    struct normed row = {x, norm->weight, norm->bias, .size = size};
    if (!norm->weight) return row;
    if (norm->centered) row.mean = moment(x, size, 0, 0);
    row.factor = 1 / sqrtf(moment(x, size, row.mean, 1) + norm->epsilon);
    return row;
}

INLINE vf read_normed(const struct normed *row, int i) {
    vf x = load_first(row->x + i, row->size - i);
    if (row->weight) x = (x - row->mean) * row->factor * load(row->weight + i);
    return row->bias ? x + load(row->bias + i) : x;
}

static void normalize(operand *to, const float *x, const struct norm *norm, int size) {
    struct normed row = apply_norm(norm, x, size);
    for (int i = 0; i < ROUND_UP(size, ALIGN); i += LANES)
        store_operands(to + i, read_normed(&row, i));
}

// `to` is padded to whole vectors.
static void add_normed(float *to, const float *x, const struct norm *norm, int size, float scale) {
    struct normed row = apply_norm(norm, x, size);
    for (int i = 0; i < size; i += LANES)
        store(to + i, fused(read_normed(&row, i), splat(scale), load(to + i)));
}

INLINE void norm_in_place(float *x, const struct norm *norm, int size) {
    if (!norm->weight) return;
    struct normed row = apply_norm(norm, x, size);
    for (int i = 0; i < size; i += LANES) store_first(x + i, read_normed(&row, i), size - i);
}

INLINE void scale_row(float *x, int size, float factor) {
    for (int i = 0; i < size; i++) x[i] *= factor;
}

INLINE void rotate(float *restrict x, int pairs, const float *restrict cosines,
                   const float *restrict sines) {
    for (int i = 0; i < pairs; i++) {
        float first = x[i], second = x[pairs + i];
        x[i] = first * cosines[i] - second * sines[i];
        x[pairs + i] = second * cosines[i] + first * sines[i];
    }
}

// cap * tanh(x / cap), by tanh(x) = 2 sigmoid(2x) - 1
INLINE vf soft_cap(vf x, float cap) {
    return times_sigmoid(splat(2 * cap), x * (2 / cap), 0) - cap;
}

INLINE vf minimum(vf a, vf b) { return -maximum(-a, -b); }

// The activation of `gate`, times `up`.
INLINE vf activate(const struct activation *activation, vf gate, vf up) {
    vf steepened = gate;
    if (activation->kind == GELU_TANH) {
        steepened = gate * fused(gate * gate, splat(0.0713548163f), splat(1.59576912f));
    } else if (activation->kind == CLAMPED) {
        vf limit = splat(activation->limit);
        gate = minimum(limit, gate);
        up = maximum(-limit, minimum(limit, up)) + 1;
        steepened = gate * activation->slope;
    }
    return times_sigmoid(gate * up, steepened, PAIR == 2);
}
