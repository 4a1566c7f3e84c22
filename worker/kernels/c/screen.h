// Makes the screen: a copy of the head in bytes, with a bound on the error of each output.
//
// With x a row and w an output's weights, both rotated, and x' and w' as they are rounded,
//
//     x·w - x'·w' = x·(w - w') + (x - x')·w'
//
// By the Cauchy-Schwarz inequality, that is at most |x| |w - w'| + |x - x'| |w'|, and each value of
// x - x' is at most half a quantum.
#pragma once
#include "quanta.h"

// ALIGN inputs of a vector of outputs, rotated against the way in which `spread` rotates a row.
static void read_rotated(const struct matrix *head, int column, int first, vf w[ALIGN]) {
    size_t bytes = step_bytes(head->format);
    size_t steps_before = ((size_t)(column / PANEL) * head->inputs + first) / PAIR;
    const char *step = head->data + steps_before * bytes;
    for (int i = 0; i < ALIGN; i += PAIR, step += bytes) {
        vu both = (vu)load_weights(head->format, step, column % PANEL / LANES);
        w[i] = (vf)(PAIR == 2 ? both << 16 : both) * (1.0f / ALIGN);
        if (PAIR == 2) w[i + PAIR - 1] = (vf)high_halves(both) * (1.0f / ALIGN);
    }
    for (int bit = 1; bit < ALIGN; bit *= 2)
        for (vf *low = w; low < w + ALIGN; low += 2 * bit)
            for (int i = 0; i < bit; i++) {
                vf sum = low[i] + low[i + bit];
                low[i + bit] = low[i] - low[i + bit];
                low[i] = sum;
            }
}

// For a vector of outputs. Without VNNI, the sum of two neighbours must fit a byte too.
static vf screen_scale(const struct matrix *head, int column) {
    vf w[ALIGN], peak = splat(1e-30f);
    for (int first = 0; first < head->inputs; first += ALIGN) {
        read_rotated(head, column, first, w);
        for (int i = 0; i < ALIGN; i += 2) {
            vf most = maximum(magnitude(w[i]), magnitude(w[i + 1]));
            peak = maximum(peak, PAIRS_SATURATE ? maximum(most, magnitude(w[i] + w[i + 1])) : most);
        }
    }
    return peak / 127;
}

static void write_screen_vector(const struct matrix *head, const struct screen *screen,
                                int column) {
    const struct matrix *matrix = &screen->matrix;
    char *to = (char *)matrix->data + (size_t)(column / PANEL) * PANEL * head->inputs +
               column % PANEL / LANES * VECTOR;
    vf w[ALIGN], scale = screen_scale(head, column), factor = 1 / scale, sizes = {0}, errors = {0};
    vi sum = {0};
    for (int first = 0; first < head->inputs; first += ALIGN) {
        read_rotated(head, column, first, w);
        for (const vf *four = w; four < w + ALIGN; four += 4, to += step_bytes(INT8)) {
            vu bytes = {0};
            UNROLLED (int i = 0; i < 4; i++) {
                vi code = nearest(four[i] * factor);
                vf rounded = __builtin_convertvector(code, vf) * scale, lost = four[i] - rounded;
                sizes = fused(rounded, rounded, sizes);
                errors = fused(lost, lost, errors);
                sum += code;
                bytes |= ((vu)code & 0xff) << 8 * i;
            }
            store(to, (vf)bytes);
        }
    }
    store((float *)matrix->scale + column, scale);
    store((int32_t *)matrix->offset + column, (vf)(sum * ZERO_QUANTUM));
    // Several times what float32 can lose in the exact sum, the rotations and these lengths.
    float slack = (head->inputs + 1024) * 0x1p-22f;
    for (int i = 0; i < LANES; i++) {
        float size = sqrtf(sizes[i]) + 1e-15f, error = sqrtf(errors[i]) + 1e-15f;
        // The rotation makes a row longer.
        screen->by_length[column + i] = (error + slack * (size + error)) * sqrtf(ALIGN);
        screen->by_quantum[column + i] = size * (1 + slack) * sqrtf(head->inputs) / 2;
    }
}
