// The matrix unit for a CPU that has none, as isa_amx.h calls it. It aborts where the CPU faults.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#undef _mm512_mask_shuffle_epi8
#define _mm512_mask_shuffle_epi8(rest, mask, bytes, order) \
    simde_mm512_mask_mov_epi8(rest, mask, simde_mm512_shuffle_epi8(bytes, order))

struct MatrixUnit {
    uint8_t shapes[64];
    int8_t registers[8][16][64];
    int bytes(int r) const { return shapes[16 + 2 * r]; }
    int rows(int r) const {
        if (shapes[0] != 1) abort();
        return shapes[48 + r];
    }
};
static thread_local MatrixUnit unit;

static inline bool amx_is_allowed() { return true; }
static inline void amx_get_shapes(void* to) { memcpy(to, unit.shapes, 64); }
static inline void amx_set_shapes(const void* from) { memcpy(unit.shapes, from, 64); }

template <int R>
static void amx_zero() {
    memset(unit.registers[R], 0, sizeof unit.registers[R]);
}

template <int R>
static void amx_load(const void* from, size_t stride) {
    for (int row = 0; row < unit.rows(R); row++) {
        memcpy(unit.registers[R][row], (const char*)from + row * stride, unit.bytes(R));
    }
}

template <int R>
static void amx_store(void* to, size_t stride) {
    for (int row = 0; row < unit.rows(R); row++) {
        memcpy((char*)to + row * stride, unit.registers[R][row], unit.bytes(R));
    }
}

template <int SUM, int X, int W, class Weight>
static void amx_dot() {
    if (unit.bytes(X) != 4 * unit.rows(W) || unit.rows(X) != unit.rows(SUM)) abort();
    for (int t = 0; t < unit.rows(SUM); t++) {
        int32_t sums[16];
        memcpy(sums, unit.registers[SUM][t], sizeof sums);
        for (int lane = 0; lane < unit.bytes(SUM) / 4; lane++) {
            for (int c = 0; c < unit.bytes(X); c++) {
                Weight weight = unit.registers[W][c / 4][4 * lane + c % 4];
                sums[lane] += unit.registers[X][t][c] * weight;
            }
        }
        memcpy(unit.registers[SUM][t], sums, sizeof sums);
    }
}
