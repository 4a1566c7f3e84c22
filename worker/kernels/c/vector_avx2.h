#pragma once
#include <immintrin.h>

#define EIGHT(x) {x, x, x, x, x, x, x, x}

// A tile leaves no register for a constant, so assembly reads these from memory.
static const vu ONES = EIGHT(0x10001), HIGH_HALVES = EIGHT(0xffff0000);

INLINE vu high_halves(vu x) {
    __asm__("vpand %1, %0, %0" : "+x"(x) : "m"(HIGH_HALVES));
    return x;
}
INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf swap_lanes(vf x, int bit) {
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ bit));
}
INLINE float sum_of_lanes(vf x) {
    UNROLLED (int bit = 1; bit < LANES; bit *= 2) x += swap_lanes(x, bit);
    return x[0];
}
INLINE float largest_lane(vf x) {
    UNROLLED (int bit = 1; bit < LANES; bit *= 2) x = maximum(x, swap_lanes(x, bit));
    return x[0];
}
INLINE int any_above(vf x, float limit) { return _mm256_movemask_ps((vf)(x > limit)); }
INLINE vf load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vi nearest(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vf fraction(vf x) { return x - _mm256_floor_ps(x); }
INLINE vf scale_by_floor(vf p, vf x, float least) {
    return (vf)(((vu)p + ((vu)nearest(_mm256_floor_ps(x)) << 23)) & ~(vu)(x < least));
}

INLINE void store_bytes(uint8_t *to, vi x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    __m128i words = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)to, _mm_packus_epi16(words, words));
}

// As assembly, because GCC takes all products first and spills the sums.
enum { PAIRS_SATURATE = 1, WIDE_DOTS = 0 };
INLINE vi dot_integers(vi sum, vi a, vi weights) {
    vi product;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(a), "x"(weights), "m"(ONES));
    return sum;
}
INLINE vi dot_pairs(vi sum, vi a, vi b) {
    vi product;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(a), "x"(b));
    return sum;
}
INLINE vi add_halves(vi x) {
    __asm__("vpmaddwd %1, %0, %0" : "+x"(x) : "m"(ONES));
    return x;
}
