#pragma once
#include <immintrin.h>

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE float sum_of_lanes(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float largest_lane(vf x) { return _mm512_reduce_max_ps(x); }
INLINE int any_above(vf x, float limit) { return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ); }
INLINE vf swap_lanes(vf x, int bit) {
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ bit), x);
}
INLINE vf load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vi nearest(vf x) { return (vi)_mm512_cvtps_epi32(x); }
INLINE vf fraction(vf x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE vf scale_by_floor(vf p, vf x, float least) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(least), _CMP_NLT_UQ), p, x);
}

#if defined(__AVX512VNNI__)
typedef int8_t quantum;
enum { WEIGHT_OFFSET = 128 };  // the instruction wants one side unsigned
INLINE vf load_integers(const void *from) { return load(from); }
INLINE void store_quanta(quantum *to, vi x) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
}
// As assembly, because GCC 12 copies every sum to another register and back around the intrinsic.
INLINE vi dot_integers(vi sum, vi a, vi weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(a));
    return sum;
}
#else
typedef int16_t quantum;
enum { WEIGHT_OFFSET = 0 };
INLINE vf load_integers(const void *from) {
    return (vf)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}
INLINE void store_quanta(quantum *to, vi x) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)x));
}
// As assembly, because GCC takes all products first and spills the sums.
INLINE vi dot_integers(vi sum, vi a, vi weights) {
    vi product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(product)
            : "v"(weights), "v"(a));
    return sum;
}
#endif
