#pragma once
#include <immintrin.h>

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf swap_lanes(vf x, int bit) {
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ bit));
}
INLINE float sum_of_lanes(vf x) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) x += swap_lanes(x, bit);
    return x[0];
}
INLINE float largest_lane(vf x) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) x = maximum(x, swap_lanes(x, bit));
    return x[0];
}
INLINE int any_above(vf x, float limit) { return _mm256_movemask_ps((vf)(x > limit)); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vi nearest(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vf fraction(vf x) { return x - _mm256_floor_ps(x); }
INLINE vf scale_by_floor(vf p, vf x, float least) {
    return (vf)(((vu)p + ((vu)nearest(_mm256_floor_ps(x)) << 23)) & (vu)(x >= least));
}

// Without VNNI, 16-bit activations multiply as fast as 8-bit ones would, and cannot saturate.
typedef int16_t quantum;
enum { WEIGHT_OFFSET = 0 };
INLINE vf load_integers(const void *from) {
    return (vf)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}
INLINE void store_quanta(quantum *to, vi x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128((void *)to, _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}
// As assembly, because GCC takes all products first and spills the sums.
INLINE vi dot_integers(vi sum, vi a, vi weights) {
    vi product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(weights), "x"(a));
    return sum;
}
