// The compiler's own vectors, which become NEON, SSE2 or whatever the CPU has.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
INLINE vf fused(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
#else
INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }
#endif
INLINE vu high_halves(vu x) { return x & 0xffff0000; }
INLINE vf maximum(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf swap_lanes(vf x, int bit) { return (vf){x[bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit]}; }
INLINE float sum_of_lanes(vf x) { return (x[0] + x[1]) + (x[2] + x[3]); }
INLINE float largest_lane(vf x) { return MAX(MAX(x[0], x[1]), MAX(x[2], x[3])); }
INLINE int any_above(vf x, float limit) { return largest_lane(x) > limit; }

// A half's bits, shifted into a float's places, lack only the difference of the exponents' biases.
INLINE vf load_halves(const void *from) {
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    vu bits = {h[0], h[1], h[2], h[3]};
    return (vf)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

// Adding 1.5 * 2^23 leaves no bits for a fraction.
INLINE vf rounded(vf x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE vf floored(vf x) { return rounded(x) - choose(rounded(x) > x, splat(1), splat(0)); }
INLINE vi nearest(vf x) { return __builtin_convertvector(rounded(x), vi); }
INLINE vf fraction(vf x) { return x - floored(x); }
INLINE vf scale_by_floor(vf p, vf x, float least) {
    return (vf)(((vu)p + ((vu)nearest(floored(x)) << 23)) & ~(vu)(x < least));
}

INLINE void store_bytes(uint8_t *to, vi x) {
    for (int i = 0; i < LANES; i++) to[i] = x[i];
}

enum { PAIRS_SATURATE = 0, WIDE_DOTS = 0 };
typedef int16_t words __attribute__((vector_size(LANES * 4)));
INLINE words even_products(vi a, vi b) { return ((words)a & 0xff) * ((words)((vu)b << 8) >> 8); }
INLINE words odd_products(vi a, vi b) { return ((words)a >> 8 & 0xff) * ((words)b >> 8); }
INLINE vi add_halves(vi x) { return ((vi)((vu)x << 16) >> 16) + (x >> 16); }
INLINE vi dot_integers(vi sum, vi a, vi weights) {
    return sum + add_halves((vi)even_products(a, weights)) +
           add_halves((vi)odd_products(a, weights));
}
INLINE vi dot_pairs(vi sum, vi a, vi b) {
    return (vi)((words)sum + even_products(a, b) + odd_products(a, b));
}
