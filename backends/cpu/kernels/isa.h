// The thin layer under the kernels: all that differs from one instruction set to the next.
//
// A vector has LANES lanes of 32 bits. Everything that is not here is written with the vector
// extensions of GCC and Clang. `dot` adds, to each lane of a Sum, the four products of that lane's
// weight bytes (unsigned) and activation bytes (signed).
// `dot_pairs` adds the two products of a lane's signed 16-bit halves to a PairSum.
//
//   NARROW_SUMS   a lane of a Sum is two 16-bit halves, which wrap around:
//                 | bytes 0 and 1 of every word | bytes 2 and 3 of every word |
//                 Otherwise it is one 32-bit integer.
//   BYTE_OFFSET   what must be added to a weight that uses all eight bits
//   PANEL         how many rows of weights share each load of an activation
//   TILE          how many tokens' sums for a panel the registers hold
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(LOOM_EMULATED)
// The tests bring the intrinsics.
#elif defined(LOOM_NEON)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#if defined(LOOM_AMX)
#define LOOM_AVX512VNNI
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // For lambdas.
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace loom {

#if defined(LOOM_AVX2)
constexpr int LANES = 8, PANEL = 16, TILE = 4, BYTE_OFFSET = 0;
#elif defined(LOOM_AVX512)
constexpr int LANES = 16, PANEL = 32, TILE = 6, BYTE_OFFSET = 0;
#elif defined(LOOM_AVXVNNI)
constexpr int LANES = 8, PANEL = 16, TILE = 6, BYTE_OFFSET = 128;
#elif defined(LOOM_AVX512VNNI)
constexpr int LANES = 16, PANEL = 32, TILE = 6, BYTE_OFFSET = 128;
#elif defined(LOOM_NEON)
constexpr int LANES = 4, PANEL = 16, TILE = 4, BYTE_OFFSET = 0;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
using Sum = Words;
using Half = uint16_t;

template <class T>
INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// Keeps a sum in a register here. Without it, GCC reorders the additions and spills the products.
template <class Vector>
INLINE void pin([[maybe_unused]] Vector& value) {
#if defined(LOOM_EMULATED)
#elif defined(LOOM_NEON)
    asm volatile("" : "+w"(value));
#else
    asm volatile("" : "+v"(value));
#endif
}

#if defined(LOOM_AVX2) || defined(LOOM_AVXVNNI)

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return as<Floats>(_mm256_fmadd_ps(as<__m256>(a), as<__m256>(b), as<__m256>(c)));
}
INLINE Floats load_halves(const void* p) { return as<Floats>(_mm256_cvtph_ps(load<__m128i>(p))); }
INLINE void store_halves(void* p, Floats v) { store(p, _mm256_cvtps_ph(as<__m256>(v), 0)); }
INLINE Words load_shorts(const void* p) {
    return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(p)));
}
INLINE Ints load_bytes(const void* p) {
    return as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p))));
}
INLINE void store_low_bytes(void* p, Words v) {
    Words low = as<Words>(_mm256_shuffle_epi8(as<__m256i>(v), _mm256_set1_epi32(0x0c080400)));
    store(p, low[0] | uint64_t(low[4]) << 32);
}
INLINE Words look_up(const void* table, Words nibbles) {
    __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return as<Words>(_mm256_shuffle_epi8(both, as<__m256i>(nibbles)));
}

#elif defined(LOOM_AVX512) || defined(LOOM_AVX512VNNI)

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return as<Floats>(_mm512_fmadd_ps(as<__m512>(a), as<__m512>(b), as<__m512>(c)));
}
INLINE Floats load_halves(const void* p) { return as<Floats>(_mm512_cvtph_ps(load<__m256i>(p))); }
INLINE void store_halves(void* p, Floats v) { store(p, _mm512_cvtps_ph(as<__m512>(v), 0)); }
INLINE Words load_shorts(const void* p) {
    return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(p)));
}
INLINE Ints load_bytes(const void* p) { return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
INLINE void store_low_bytes(void* p, Words v) { store(p, _mm512_cvtepi32_epi8(as<__m512i>(v))); }
INLINE Words look_up(const void* table, Words nibbles) {
    __m512i all = _mm512_broadcast_i32x4(load<__m128i>(table));
    return as<Words>(_mm512_shuffle_epi8(all, as<__m512i>(nibbles)));
}

#elif defined(LOOM_NEON)

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return as<Floats>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}
INLINE Floats load_halves(const void* p) { return as<Floats>(vcvt_f32_f16(load<float16x4_t>(p))); }
INLINE void store_halves(void* p, Floats v) { store(p, vcvt_f16_f32(as<float32x4_t>(v))); }
INLINE Words load_shorts(const void* p) { return as<Words>(vmovl_u16(load<uint16x4_t>(p))); }
INLINE Ints load_bytes(const void* p) {
    int8x8_t bytes = as<int8x8_t>(vdup_n_u32(load<uint32_t>(p)));
    return as<Ints>(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
INLINE void store_low_bytes(void* p, Words v) {
    store(p, as<Words>(vqtbl1q_u8(as<uint8x16_t>(v), as<uint8x16_t>(Words{0x0c080400})))[0]);
}
INLINE Words look_up(const void* table, Words nibbles) {
    return as<Words>(vqtbl1q_u8(load<uint8x16_t>(table), as<uint8x16_t>(nibbles)));
}

#endif

#if defined(LOOM_AVX2) || defined(LOOM_AVX512)
#define LOOM_NARROW

constexpr bool NARROW_SUMS = true;

#if defined(LOOM_AVX2)
#define NATIVE(name) _mm256_##name
typedef __m256i Native;
#else
#define NATIVE(name) _mm512_##name
typedef __m512i Native;
#endif

INLINE Sum dot(Sum sum, Words weights, Words activations) {
    Native pairs = NATIVE(maddubs_epi16)(as<Native>(weights), as<Native>(activations));
    return as<Sum>(NATIVE(add_epi16)(as<Native>(sum), pairs));
}
// A small integer for each lane, in the form in which `widen` multiplies by it.
INLINE Ints as_factor(Ints v) {
    Words low_halves;
    for (int lane = 0; lane < LANES; lane++) low_halves[lane] = 0x01000100 + lane % 4 * 0x04040404;
    return as<Ints>(NATIVE(shuffle_epi8)(as<Native>(v), as<Native>(low_halves)));
}
INLINE Ints widen(Sum sum, Ints factor) {
    return as<Ints>(NATIVE(madd_epi16)(as<Native>(sum), as<Native>(factor)));
}

// For wide.h.
struct Split {
    Shorts even, odd;
};
INLINE Split split_bytes(Words bytes) {
    return {as<Shorts>(bytes << 8) >> 8, as<Shorts>(bytes) >> 8};
}
INLINE Words multiply_pairs(Shorts a, Shorts b) {
    return as<Words>(widen(as<Sum>(a), as<Ints>(b)));
}
INLINE Sum dot_signed(Words weights, Words activations) {
    Native w = as<Native>(weights), a = as<Native>(activations);
#if defined(LOOM_AVX2)
    Native signs_moved = _mm256_sign_epi8(a, w);
#else
    Native signs_moved = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), Native{}, a);
#endif
    return as<Sum>(NATIVE(maddubs_epi16)(NATIVE(abs_epi8)(w), signs_moved));
}

#else

constexpr bool NARROW_SUMS = false;

INLINE Sum dot(Sum sum, Words w, Words a) {
#if defined(LOOM_AVXVNNI)
    return as<Sum>(_mm256_dpbusd_avx_epi32(as<__m256i>(sum), as<__m256i>(w), as<__m256i>(a)));
#elif defined(LOOM_AVX512VNNI)
    return as<Sum>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(w), as<__m512i>(a)));
#else  // Signed weights here, which is the same below 128, and why BYTE_OFFSET is 0.
    return as<Sum>(vdotq_s32(as<int32x4_t>(sum), as<int8x16_t>(w), as<int8x16_t>(a)));
#endif
}
INLINE Ints as_factor(Ints v) { return v; }
INLINE Ints widen(Sum sum, Ints factor) { return as<Ints>(sum) * factor; }

#endif

#ifdef LOOM_NEON
// NEON has no product that adds neighbours, so they stay apart until the end.
struct PairSum {
    int32x4_t low, high;
};
INLINE PairSum dot_pairs(PairSum sum, Shorts a, Shorts b) {
    int16x8_t x = as<int16x8_t>(a), y = as<int16x8_t>(b);
    return {vmlal_s16(sum.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(sum.high, x, y)};
}
INLINE Ints total_of(PairSum sum) { return as<Ints>(vpaddq_s32(sum.low, sum.high)); }
#else
using PairSum = Words;
INLINE PairSum dot_pairs(PairSum sum, Shorts a, Shorts b) {
#if defined(LOOM_AVXVNNI)
    sum = as<Words>(_mm256_dpwssd_avx_epi32(as<__m256i>(sum), as<__m256i>(a), as<__m256i>(b)));
#elif defined(LOOM_AVX512VNNI)
    sum = as<Words>(_mm512_dpwssd_epi32(as<__m512i>(sum), as<__m512i>(a), as<__m512i>(b)));
#else
    sum += multiply_pairs(a, b);
#endif
    pin(sum);
    return sum;
}
INLINE Ints total_of(PairSum sum) { return as<Ints>(sum); }
#endif

constexpr int32_t UNIT_FACTOR = NARROW_SUMS ? 0x10001 : 1;

// For a sum that fits in 16 bits, and a factor that is not negative. SHORT_SUMS says that this is
// quicker than `widen`.
#ifdef LOOM_AVX512VNNI
constexpr bool SHORT_SUMS = true;
INLINE Ints add_short(Ints total, Sum sum, Ints factor) {
    return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(total), as<__m512i>(sum), as<__m512i>(factor)));
}
#else
constexpr bool SHORT_SUMS = false;
INLINE Ints add_short(Ints total, Sum sum, Ints factor) { return total + widen(sum, factor); }
#endif

}  // namespace loom
