// What isa.h is to the vectors, for the matrix unit.
#pragma once

#include <type_traits>

#include "isa.h"
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace loom {

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));

struct BytePlanes {
    Words low, high;
};

// Each byte less `offset`, times the factor of its lane, which is -128 to 127.
INLINE BytePlanes multiply_bytes(Words bytes, int offset, Ints factor) {
    Pairs twice = as<Pairs>((as<Words>(factor) & 0xffff) | as<Words>(factor) << 16);
    auto times = [&](Pairs factors) INLINED {
        __m512i products = _mm512_maddubs_epi16(as<__m512i>(bytes), as<__m512i>(factors));
        return as<__m512i>(as<Pairs>(products) - twice * uint16_t(offset));
    };
    __m512i even = times(twice & 255), odd = times(twice << 8);
    __m512i swap = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
    constexpr uint64_t EVEN = 0x5555555555555555;
    return {
        as<Words>(_mm512_mask_shuffle_epi8(even, ~EVEN, odd, swap)),
        as<Words>(_mm512_mask_shuffle_epi8(odd, EVEN, even, swap)),
    };
}

// The size of each register, as the CPU reads it.
struct AmxShapes {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
};

// These are assembly, since GCC's intrinsics take no register from a template, and do not say what
// memory they touch.
#ifndef LOOM_EMULATED

INLINE bool amx_is_allowed() {
#ifdef __linux__
    constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    static const bool allowed = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
    return allowed;
#else
    return false;
#endif
}
INLINE void amx_get_shapes(void* to) { asm volatile("sttilecfg (%0)" ::"r"(to) : "memory"); }
INLINE void amx_set_shapes(const void* from) {
    asm volatile("ldtilecfg (%0)" ::"r"(from) : "memory");
}
template <int R>
INLINE void amx_zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(R));
}
template <int R>
INLINE void amx_load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(R) : "memory");
}
template <int R>
INLINE void amx_store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(R) : "memory");
}
// For each row t of X and each row j of W: dot(row t of SUM, row j of W, word j of that row of X).
template <int SUM, int X, int W, class Weight>
INLINE void amx_dot() {
    if constexpr (std::is_signed_v<Weight>) {
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(X), "i"(W));
    } else {
        asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(X), "i"(W));
    }
}

#endif

}  // namespace loom
