// The few operations that differ by instruction set. The kernels are written once over these.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#define ROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define LOG2E 1.44269504f

// A tile of TILE_ROWS by TILE_VECTORS sums, with its operands, fills the registers.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, PANEL = LANES * TILE_VECTORS, VECTOR = LANES * 4, LINE = 64 };
// Where reading is the limit, the prefetchers of CPUs with AVX-512 do best with only a little help.
// Older ones fall behind unless every line is asked for.
enum { STREAMS_AHEAD = LANES == 16 };
// A lone row takes this many narrow panels at once. One has too few sums to hide their latency, and
// memory gives most when it is read at several places, with no prefetch instructions.
enum { LONE_PANELS = 4 };

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));

INLINE vf load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}
INLINE void store(void *to, vf x) { memcpy(to, &x, sizeof x); }
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vi lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)load(numbers);
}

// Of the integer products that these supply, `dot_integers` adds four products of an unsigned and a
// signed byte to each lane, and `dot_pairs` adds two to each half of a lane.
#if defined(__AVX512F__)
#include "vector_avx512.h"
#elif defined(__AVX2__)
#include "vector_avx2.h"
#else
#include "vector_portable.h"
#endif

// An operand is what products are taken of: activations and KV. PAIR of them fill a lane.
#if defined(__AVX512BF16__)
typedef uint16_t operand;
enum { PAIR = 2 };
INLINE vf load_operands(const operand *from) {
    return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}
INLINE void store_operands(operand *to, vf x) {
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(x));
}
// Sets one operand of each lane. Another thread may be setting the other.
INLINE void store_in_lanes(operand *to, int which, vf x) {
    vu wide = (vu)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(x));
    _mm512_mask_storeu_epi16(to, 0x55555555u << which, (__m512i)(wide << 16 | wide));
}
INLINE vf dot(vf sum, vf a, vf b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
typedef float operand;
enum { PAIR = 1 };
INLINE vf load_operands(const operand *from) { return load(from); }
INLINE void store_operands(operand *to, vf x) { store(to, x); }
INLINE void store_in_lanes(operand *to, int which, vf x) { store(to + which, x); }
INLINE vf dot(vf sum, vf a, vf b) { return fused(a, b, sum); }
#endif

// The first `count` floats, then zeros.
INLINE vf load_first(const float *from, int count) {
    if (count >= LANES) return load(from);
    vf x = {0};
    if (count > 0) memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store_first(float *to, vf x, int count) {
    if (count >= LANES)
        store(to, x);
    else if (count > 0)
        memcpy(to, &x, count * sizeof(float));
}

INLINE int all_finite(const float *x, int count) {
    vi flags = {0};  // has its sign set by an exponent of all ones
    for (int i = 0; i < count; i += LANES)
        flags |= (vi)(((vu)load_first(x + i, count - i) & 0x7f800000) + 0x800000);
    return !any_above((vf)((flags < 0) & (vi)splat(1)), 0);
}

INLINE const char *prefetch_lines(const char *ahead, int lines) {
    for (int i = 0; i < lines; i++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
    return ahead;
}

// Four bytes in every lane.
INLINE vf broadcast(const void *from) {
    float x;
    memcpy(&x, from, sizeof x);
    return splat(x);
}

// 2^x for x < 127, exactly 0 far below 1, and NaN for NaN. The error is 1e-7, or 1e-4 when `rough`.
INLINE vf power_of_two(vf x, int rough) {
    vf f = fraction(x), p;
    if (rough) {
        p = fused(fused(splat(0.0770670813f), f, splat(0.227644947f)), f, splat(0.695116797f));
    } else {
        p = fused(fused(splat(0.0018671307f), f, splat(0.00901702896f)), f, splat(0.0557999141f));
        p = fused(fused(p, f, splat(0.24016445f)), f, splat(0.693151312f));
    }
    return scale_by_floor(fused(p, f, splat(1)), x, -100);
}

// x / (1 + e^-gate)
INLINE vf times_sigmoid(vf x, vf gate, int rough) {
    return x / (1 + power_of_two(-maximum(splat(-100), gate * LOG2E), rough));
}

// The heart of every product: each row's next lane of `a`, times the vectors `b`.
INLINE void accumulate(int integer, int rows, int vectors, vf sums[][TILE_VECTORS], const char *a,
                       size_t stride, const vf *b) {
    UNROLLED (int r = 0; r < rows; r++) {
        vf x = broadcast(a + r * stride);
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] = integer ? (vf)dot_integers((vi)sums[r][v], (vi)x, (vi)b[v])
                                 : dot(sums[r][v], x, b[v]);
    }
}

// Expands `CALL(n)` with the number of rows as a constant, so that the sums stay in registers.
#define WITH_CONSTANT_ROWS(rows, CALL) \
    switch (rows) {                    \
        case 1: CALL(1); break;        \
        case 2: CALL(2); break;        \
        case 3: CALL(3); break;        \
        case 4: CALL(4); break;        \
        case 5: CALL(5); break;        \
        default: CALL(6);              \
    }
