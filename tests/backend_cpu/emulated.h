// x86 intrinsics for a CPU that has only AVX2: SIMDe's, and by halves those that it lacks.
#define LOOM_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
// Debian 12's SIMDe gives this alias the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))

template <class To, class From, class Half, class Convert>
static inline To by_halves(From from, Convert convert) {
    Half halves[2];
    __builtin_memcpy(halves, &from, sizeof from);
    decltype(convert(halves[0])) converted[] = {convert(halves[0]), convert(halves[1])};
    To to;
    static_assert(sizeof to == sizeof converted && sizeof from == sizeof halves);
    __builtin_memcpy(&to, converted, sizeof to);
    return to;
}

typedef int32_t EightInts __attribute__((vector_size(32)));
typedef int8_t EightBytes __attribute__((vector_size(8)));

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#define BY_HALVES(To, From, Half, v, convert) \
    by_halves<To, From, Half>(v, [](Half h) { return convert; })
#define _mm512_cvtph_ps(v) BY_HALVES(__m512, __m256i, __m128i, v, _mm256_cvtph_ps(h))
#define _mm512_cvtps_ph(v, mode) BY_HALVES(__m256i, __m512, __m256, v, _mm256_cvtps_ph(h, mode))
#define _mm512_cvtepu16_epi32(v) BY_HALVES(__m512i, __m256i, __m128i, v, _mm256_cvtepu16_epi32(h))
#define _mm512_cvtepi8_epi32(v) \
    BY_HALVES(__m512i, __m128i, EightBytes, v, __builtin_convertvector(h, EightInts))
#define _mm512_cvtepi32_epi8(v) \
    BY_HALVES(__m128i, __m512i, EightInts, v, __builtin_convertvector(h, EightBytes))
