// The inner loops of a product with weights that are quantized in groups.
//
// A weight is `(code - middle code) * scale + middle`. Each span of 16 or 32 activations is rounded
// to signed bytes, so its product with the codes is an exact integer. The spans are then scaled and
// added in the order of the inputs, and a row's result does not depend on the rows beside it.
//
// Such a matrix lies in strips of two vectors of outputs. A tile's sums are there twice, as
// integers and as floats, and the codes are unpacked in the registers that remain.
#pragma once
#include "abi.h"
#include "vector.h"

enum {
    UNIT = 32,  // inputs whose codes are packed together; also the longest span
    SHORT_SPAN = 16,
    STRIP = 2 * LANES,
    CODE_DISTANCE = 2048,  // bytes by which prefetching runs ahead
    FACTOR_DISTANCE = 1024,
};

// A row of rounded activations is its bytes, and then one of these for each span.
struct span {
    float scale, sum;
    int32_t start;  // less the product of its bytes with the middle code
};

// Only the widths with short spans can have groups of 16: see `_packable` in packer.py.
INLINE int span_of(int bits) { return bits < 4 || bits == 6 ? SHORT_SPAN : UNIT; }

// The height of the next tile. There are few heights, since each takes long to compile.
INLINE int strip_rows(int bits, int rows) {
    if (rows >= TILE_ROWS && bits >= 4 && LANES > 4) return TILE_ROWS;
    return rows == 4 ? 2 : MIN(rows, 3);
}

INLINE size_t code_bytes(int bits, int inputs) { return (size_t)inputs * STRIP * bits / 8; }
INLINE int group_factors(const struct matrix *matrix) { return (2 - matrix->symmetric) * STRIP; }

INLINE const char *codes_of(const struct matrix *matrix, int strip) {
    return matrix->data + strip * code_bytes(matrix->bits, matrix->inputs);
}

INLINE const uint16_t *factors_of(const struct matrix *matrix, int strip) {
    size_t groups = CEIL_DIV(matrix->inputs, matrix->group);
    return matrix->factors + strip * groups * group_factors(matrix);
}

// Codes of fewer than 8 bits are cut into planes of 4, 2 and 1 bits, from the lowest bit up. Each
// byte of a plane holds that part of several steps' codes. A step is four inputs, and four
// steps are half a unit.
INLINE vu load_codes(int bits, const char *unit, int half, int step, int v) {
    vu codes = {0};
    UNROLLED (int width = 8; width; width /= 2) {
        if (!(bits & width)) continue;
        int below = bits & -(2 * width), each = 8 / width;
        vu plane = (vu)load(unit + ((below + half * (width / 2) + step / each) * 2 + v) * VECTOR);
        if (width == 1) plane >>= 4 * half;
        int move = step % each * width - below;
        plane = move < 0 ? plane << -move : plane >> move;
        codes |= plane & (0x01010101u * ((1 << width) - 1) << below);
    }
    return codes;
}

// Adds the span that begins with that half of a unit. Without VNNI it is faster to keep its sums
// in 16 bits, which `round_spans` in quanta.h leaves room for.
INLINE void multiply_span(int bits, int rows, const char *unit, int half, const uint16_t *factors,
                          int symmetric, const char *a, const char *spans, size_t stride,
                          vf sums[][2]) {
    const int narrow = !WIDE_DOTS && bits < 8;
    vi whole[TILE_ROWS][2];
    UNROLLED (int r = 0; r < rows; r++) {
        const struct span *span = (const struct span *)(spans + r * stride);
        whole[r][0] = whole[r][1] = narrow ? (vi){0} : (vi)broadcast(&span->start);
    }
    ROLLED (int end = half + span_of(bits) / SHORT_SPAN; half < end; half++) {
        UNROLLED (int step = 0; step < 4; step++) {
            vi b[2];
            UNROLLED (int v = 0; v < 2; v++) b[v] = (vi)load_codes(bits, unit, half, step, v);
            UNROLLED (int r = 0; r < rows; r++) {
                vi x = (vi)broadcast(a + r * stride + half * SHORT_SPAN + 4 * step);
                UNROLLED (int v = 0; v < 2; v++)
                    whole[r][v] = narrow ? dot_pairs(whole[r][v], b[v], x)
                                         : dot_integers(whole[r][v], b[v], x);
            }
        }
    }
    vf scales[2] = {load_halves(factors), load_halves(factors + LANES)};
    UNROLLED (int r = 0; r < rows; r++) {
        const struct span *span = (const struct span *)(spans + r * stride);
        UNROLLED (int v = 0; v < 2; v++) {
            vi x = narrow ? add_halves(whole[r][v]) + span->start : whole[r][v];
            sums[r][v] = fused(__builtin_convertvector(x, vf), scales[v] * span->scale, sums[r][v]);
        }
    }
    if (symmetric) return;
    vf middles[2] = {load_halves(factors + STRIP), load_halves(factors + STRIP + LANES)};
    UNROLLED (int r = 0; r < rows; r++) {
        const struct span *span = (const struct span *)(spans + r * stride);
        UNROLLED (int v = 0; v < 2; v++)
            sums[r][v] = fused(middles[v], splat(span->sum), sums[r][v]);
    }
}

INLINE void multiply_units(int bits, int rows, const struct matrix *matrix, int strip,
                           const char *a, size_t stride, vf out[][TILE_VECTORS]) {
    vf sums[TILE_ROWS][2] = {0};
    const char *unit = codes_of(matrix, strip), *end = a + matrix->inputs, *spans = end;
    const uint16_t *factors = factors_of(matrix, strip);
    int symmetric = matrix->symmetric, group = matrix->group, each = group_factors(matrix);
    for (int left = group; a < end; a += UNIT, unit += code_bytes(bits, UNIT)) {
        int lines = rows < 3 && STREAMS_AHEAD ? 1 : CEIL_DIV(code_bytes(bits, UNIT), LINE);
        prefetch_lines(unit + CODE_DISTANCE, lines);
        prefetch_lines((const char *)factors + FACTOR_DISTANCE, rows < 3 || LANES < 16 ? 1 : 2);
        ROLLED (int half = 0; half < 2; half += span_of(bits) / SHORT_SPAN) {
            multiply_span(bits, rows, unit, half, factors, symmetric, a, spans, stride, sums);
            spans += sizeof(struct span);
            if (!(left -= span_of(bits))) left = group, factors += each;
        }
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < 2; v++) out[r][strip % (PANEL / STRIP) * 2 + v] = sums[r][v];
}

INLINE void multiply_width(int bits, const struct matrix *matrix, int strip, const char *a,
                           size_t stride, int rows, vf out[][TILE_VECTORS]) {
    if (rows == 1)
        multiply_units(bits, 1, matrix, strip, a, stride, out);
    else if (rows == 2)
        multiply_units(bits, 2, matrix, strip, a, stride, out);
    else if (rows == 3 || strip_rows(bits, TILE_ROWS) == 3)
        multiply_units(bits, 3, matrix, strip, a, stride, out);
    else
        multiply_units(bits, TILE_ROWS, matrix, strip, a, stride, out);
}

#define WITH_CONSTANT_BITS(bits, CALL) \
    switch (bits) {                    \
        case 2: CALL(2); break;        \
        case 3: CALL(3); break;        \
        case 4: CALL(4); break;        \
        case 5: CALL(5); break;        \
        case 6: CALL(6); break;        \
        default: CALL(8);              \
    }

// A tile of rounded activations, whose first row is at `a`, times one strip.
__attribute__((noinline)) static void multiply_strip(const struct matrix *matrix, int strip,
                                                     const char *a, size_t stride, int rows,
                                                     vf out[][TILE_VECTORS]) {
#define TILE(bits) multiply_width(bits, matrix, strip, a, stride, rows, out)
    WITH_CONSTANT_BITS(matrix->bits, TILE)
}

INLINE void multiply_lone_units(int bits, const struct matrix *matrix, int first, const char *a,
                                vf out[][TILE_VECTORS]) {
    vf sums[LONE_PANELS][2] = {0};
    const char *unit = codes_of(matrix, first), *end = a + matrix->inputs, *spans = end;
    const uint16_t *factors = factors_of(matrix, first);
    size_t to_codes = codes_of(matrix, first + 1) - unit;
    size_t to_factors = factors_of(matrix, first + 1) - factors;
    int symmetric = matrix->symmetric, group = matrix->group, each = group_factors(matrix);
    for (int left = group; a < end; a += UNIT, unit += code_bytes(bits, UNIT))
        ROLLED (int half = 0; half < 2; half += span_of(bits) / SHORT_SPAN) {
            ROLLED (int s = 0; s < LONE_PANELS; s++)
                multiply_span(bits, 1, unit + s * to_codes, half, factors + s * to_factors,
                              symmetric, a, spans, 0, sums + s);
            spans += sizeof(struct span);
            if (!(left -= span_of(bits))) left = group, factors += each;
        }
    UNROLLED (int s = 0; s < LONE_PANELS; s++) out[s][0] = sums[s][0], out[s][1] = sums[s][1];
}

// A lone row times LONE_PANELS strips, at the levels where a strip is a whole panel.
static void multiply_strips(const struct matrix *matrix, int first, const char *a,
                            vf out[][TILE_VECTORS]) {
#define LONE(bits) multiply_lone_units(bits, matrix, first, a, out)
    WITH_CONSTANT_BITS(matrix->bits, LONE)
}

// One output's weights as floats.
static void unpack_grouped_row(const struct matrix *matrix, int output, float *to) {
    int bits = matrix->bits, v = output % STRIP / LANES, lane = output % LANES;
    const char *codes = codes_of(matrix, output / STRIP);
    const uint16_t *factors = factors_of(matrix, output / STRIP) + v * LANES;
    for (int i = 0; i < matrix->inputs; i += 4) {
        const uint16_t *own = factors + i / matrix->group * group_factors(matrix);
        float scale = load_halves(own)[lane];
        float middle = matrix->symmetric ? 0 : load_halves(own + STRIP)[lane];
        const char *unit = codes + code_bytes(bits, i / UNIT * UNIT);
        uint32_t four = load_codes(bits, unit, i / SHORT_SPAN % 2, i / 4 % 4, v)[lane];
        for (int k = 0; k < 4; k++, four >>= 8) {
            int code = (int)(four & 0xff) - (1 << (bits - 1));
            to[i + k] = (code * scale + middle) * matrix->scale[output];
        }
    }
}
