// What becomes of a tile's sums: their scales, an adapter, the bias, and then an ending.
#pragma once
#include "low_rank.h"

struct activations {
    char *data;  // operands, or quanta
    size_t stride;
    float *scales;  // for INT8's quanta, one to a row
};

enum ending { STORE, ADD, SWIGLU, GEGLU_OPERANDS, GELU_OPERANDS, OPERANDS };

struct destination {
    enum ending ending;
    void *data;  // floats for STORE and ADD, else operands in whole panels
    size_t stride;
    const struct adapting *adapting;  // or NULL. Its rows were reduced for this matrix
};

INLINE int is_quantized(const struct matrix *matrix) { return matrix->format >= INT8; }

// Where a row's part of a panel goes. In a gated matrix, vectors of gate and of up take turns.
INLINE int output_bytes(enum ending ending) {
    if (ending == STORE || ending == ADD) return sizeof(float);
    return ending == SWIGLU || ending == GEGLU_OPERANDS ? sizeof(operand) / 2 : sizeof(operand);
}

INLINE vf below_zero(vf x) { return maximum(splat(-6), (vf)((vi)x | INT32_MIN)); }

// The logarithm of the normal distribution's tail is near a polynomial.
INLINE vf log_tail(vf x, int rough) {
    static const float coarse[] = {0.0254853291f, -0.496503967f, 1.1318143f, -1.00275109f};
    static const float fine[] = {3.15676574e-05f, 0.000755214306f, 0.0080319297f, 0.0533309287f,
                                 -0.458837473f,   1.15117713f,     -0.999996086f};
    const float *terms = rough ? coarse : fine;
    vf sum = splat(terms[0]);
    int count = rough ? 4 : 7;
    UNROLLED (int i = 1; i < count; i++) sum = fused(sum, below_zero(x), splat(terms[i]));
    return sum;
}

// max(x, 0) less |x| times that tail. The error is 2e-7, or 7e-5 when `rough`.
INLINE vf gelu(vf x, vf logarithm, int rough) {
    return fused(below_zero(x), power_of_two(logarithm, rough), maximum(splat(0), x));
}

INLINE void end_rows(enum ending ending, vf sums[][TILE_VECTORS], const vf *bias, int height,
                     int width, char *to, size_t stride) {
    const int rough = PAIR == 2, apart = ending == SWIGLU || ending == GEGLU_OPERANDS ? 2 : 1;
    vf tails[TILE_ROWS][TILE_VECTORS];
    // In a loop of its own: the processor overlaps short chains of operations better than long.
    for (int r = 0; (ending == GELU_OPERANDS || ending == GEGLU_OPERANDS) && r < height; r++)
        UNROLLED (int v = 0; v < TILE_VECTORS; v += apart)
            tails[r][v] = log_tail(sums[r][v] + bias[v], rough);
    for (int r = 0; r < height; r++, to += stride)
        UNROLLED (int v = 0; v < TILE_VECTORS; v += apart) {
            vf x = sums[r][v] + bias[v], up = sums[r][v | 1] + bias[v | 1];
            void *own = to + v * LANES * output_bytes(ending);
            switch (ending) {
                case STORE: store_first(own, x, width - v * LANES); break;
                case ADD: store(own, load(own) + x); break;
                case SWIGLU: store_operands(own, times_sigmoid(x * up, x, rough)); break;
                case GEGLU_OPERANDS: store_operands(own, gelu(x, tails[r][v], rough) * up); break;
                case GELU_OPERANDS: store_operands(own, gelu(x, tails[r][v], rough)); break;
                case OPERANDS: store_operands(own, x);
            }
        }
}

INLINE void scale_sums(const struct matrix *matrix, int column, vf sums[][TILE_VECTORS],
                       const struct activations *in, int row, int height) {
    UNROLLED (int v = 0; v < TILE_VECTORS; v++, column += LANES)
        for (int r = 0; r < height; r++) {
            vf x = sums[r][v];
            if (matrix->format == INT8) {
                vu whole = (vu)x - (vu)load(matrix->offset + column);
                x = __builtin_convertvector((vi)whole, vf) * in->scales[row + r];
            }
            sums[r][v] = x * load(matrix->scale + column);
        }
}

// It changes `sums`.
__attribute__((noinline)) static void finish_tile(const struct matrix *matrix, int column,
                                                  vf sums[][TILE_VECTORS],
                                                  const struct activations *in, int row, int height,
                                                  const struct destination *out) {
    if (is_quantized(matrix)) scale_sums(matrix, column, sums, in, row, height);
    if (out->adapting) {
        vf added[TILE_ROWS][TILE_VECTORS];
        raise_tile(out->adapting, matrix, column, row, height, added);
        for (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) sums[r][v] += added[r][v];
    }
    vf bias[TILE_VECTORS];
    UNROLLED (int v = 0; v < TILE_VECTORS; v++)
        bias[v] = matrix->bias ? load(matrix->bias + column + v * LANES) : splat(-0.0f);
    char *to = (char *)out->data + row * out->stride + column * output_bytes(out->ending);
#define END(ending) end_rows(ending, sums, bias, height, matrix->outputs - column, to, out->stride)
    switch (out->ending) {
        case STORE: END(STORE); break;
        case ADD: END(ADD); break;
        case SWIGLU: END(SWIGLU); break;
        case GEGLU_OPERANDS: END(GEGLU_OPERANDS); break;
        case GELU_OPERANDS: END(GELU_OPERANDS); break;
        case OPERANDS: END(OPERANDS);
    }
}

// Another core may have read them last. They arrive while the tile is computed.
INLINE void claim_lines(const struct destination *out, int row, int height, int column) {
    int size = output_bytes(out->ending);
    const char *line = (char *)out->data + row * out->stride + column * size;
    for (int r = 0; r < height; r++, line += out->stride)
        for (int i = 0; i < PANEL * size; i += LINE) __builtin_prefetch(line + i, 1);
}
