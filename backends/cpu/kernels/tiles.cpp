// Rounds keys and values to the tiles of pages.h, and converts between those and ggml's rows.
//
// For an F16 cache, a head is rounded to F16 and then to multiples of its scale, which is a power
// of two. That changes only the values that are small beside the others, and leaves them F16. So a
// head goes to ggml's rows and back with no change.
#include "pages.h"

namespace loom {
namespace {

constexpr float LARGEST_HALF = 65504, SMALLEST_HALF = 0x1p-24f;
constexpr Half HALF_NAN = 0x7e00, HALF_EXPONENT = 0x7c00;
constexpr int BLOCK = 32;

// One slot of a tile.
class Head {
public:
    Head(const Attention& a, bool is_key)
        : layout(is_key ? a.key_type : a.value_type, is_key ? a.head_size : a.value_size),
          is_key(is_key),
          by_slot(a.by_slot) {}

    // Overwrites the values.
    void round(float* values) {
        // Leaves room for a scale to round up.
        Floats limit = splat(layout.bits == 16 ? LARGEST_HALF : LARGEST_HALF - 512);
        Ints nans = {};
        for (int d = 0; d < layout.size; d += LANES) {
            Floats v = load<Floats>(values + d);
            nans |= v != v;
            store(values + d, larger(smaller(v, limit), -limit));
        }
        if (layout.bits == 16) round_to_shorts(values);
        for (int b = 0; b < layout.blocks && layout.bits < 16; b++) round_block(values, b);
        spoiled = max_of(-nans);
    }

    void write(uint8_t* tile, int slot) const {
        for (int b = 0; b < layout.blocks; b++) store(tile + scale_at(b, slot), scales[b]);
        each_level(slot, [&](int bits, int d, ptrdiff_t offset, int shift) INLINED {
            int mask = (1 << bits) - 1;
            uint16_t others = load<uint16_t>(tile + offset) & ~(mask << shift);
            store(tile + offset, uint16_t(others | (levels[d] & mask) << shift));
        });
    }

    void read(const uint8_t* tile, int slot) {
        for (int b = 0; b < layout.blocks; b++) scales[b] = load<Half>(tile + scale_at(b, slot));
        each_level(slot, [&](int bits, int d, ptrdiff_t offset, int shift) INLINED {
            int spare = 16 - bits;
            levels[d] = int16_t(load<uint16_t>(tile + offset) << (spare - shift)) >> spare;
        });
    }

    // These two return where the next head is in ggml's row.

    uint8_t* to_row(uint8_t* row) const {
        if (layout.bits == 16) {
            float scale = half_to_float(scales[0]);
            for (int d = 0; d < layout.size; d += LANES) {
                store_halves(row + d * sizeof(Half), to_floats(load<Ints>(levels + d)) * scale);
            }
            return row + layout.size * sizeof(Half);
        }
        for (int b = 0; b < layout.blocks; b++) {
            store(row, scales[b]), row += sizeof(Half);
            const int32_t* own = levels + b * BLOCK;
            for (int i = 0; i < BLOCK * layout.bits / 8; i++) {
                *row++ = uint8_t(layout.bits == 8 ? own[i] : (own[i] + 8) | (own[i + 16] + 8) << 4);
            }
        }
        return row;
    }

    const uint8_t* from_row(const uint8_t* row) {
        if (layout.bits == 16) {
            alignas(LINE) float values[LARGEST_HEAD];
            for (int d = 0; d < layout.size; d += LANES) {
                store(values + d, load_halves(row + d * sizeof(Half)));
            }
            round(values);
            return row + layout.size * sizeof(Half);
        }
        spoiled = false;
        for (int b = 0; b < layout.blocks; b++) {
            scales[b] = load<Half>(row), row += sizeof(Half);
            if ((scales[b] & HALF_EXPONENT) == HALF_EXPONENT) scales[b] = 0, spoiled = true;
            int32_t* own = levels + b * BLOCK;
            for (int i = 0; i < BLOCK * layout.bits / 8; i++, row++) {
                own[i] = layout.bits == 8 ? int8_t(*row) : (*row & 15) - 8;
                if (layout.bits == 4) own[i + 16] = (*row >> 4) - 8;
            }
        }
        return row;
    }

    TileLayout layout;
    Half scales[LARGEST_HEAD / BLOCK];
    bool spoiled = false;  // There was a NaN. The levels and scales are finite all the same.

private:
    int scale_at(int block, int slot) const {
        return layout.scales_at(block) + slot * sizeof(Half);
    }

    // Calls `visit(bits, dimension, offset of its half of a word, shift within that)`.
    template <class Visit>
    INLINE void each_level(int slot, Visit visit) const {
        const int runs = layout.size / PAGE, first_run = layout.run_at(0);
        with_bits(layout.bits, [&](auto bits) INLINED {
            constexpr int FIELDS = 16 / bits;
            auto place = [&](int run, int i, unsigned paired, int lane) INLINED {
                ptrdiff_t step = paired % STEPS, offset = first_run + run * run_bytes(bits);
                offset += step / FIELDS * STEP_BYTES + 4 * lane + 2 * (paired / STEPS);
                visit(bits, run * PAGE + i, offset, step % FIELDS * bits);
            };
            for (int run = 0; run < runs && by_slot; run++) {
                ptrdiff_t start =
                    first_run + slot * layout.slot_bytes() + run * run_bytes(bits) / PAGE;
                UNROLL for (int i = 0; i < PAGE; i++) {
                    ptrdiff_t offset = start + i % STEPS / FIELDS * 4 + 2 * (i / STEPS);
                    visit(bits, run * PAGE + i, offset, i % STEPS % FIELDS * bits);
                }
            }
            if (by_slot) return;
            for (int run = 0; run < runs && is_key; run++) {
                UNROLL for (int i = 0; i < PAGE; i++) place(run, i, i, slot);
            }
            for (int run = 0; run < runs && !is_key; run++) {
                UNROLL for (int i = 0; i < PAGE; i++) place(run, i, slot, i);
            }
        });
    }

    // The finest at which the levels stay within their bounds.
    float scale_for(const float* values) const {
        Floats peaks = {};
        for (int d = 0; d < layout.size; d += LANES) {
            peaks = larger(peaks, magnitude(load<Floats>(values + d)));
        }
        float least = max_of(peaks) / (is_key ? KEY_PEAK : VALUE_PEAK);
        if (is_key) least = larger(least, largest_span_norm(values, layout.size) / KEY_NORM);
        return larger(2 * as<float>(as<uint32_t>(least) & 0x7f800000), SMALLEST_HALF);
    }

    void round_to_shorts(float* values) {
        for (int d = 0; d < layout.size; d += LANES) {
            Half halves[LANES];
            store_halves(halves, load<Floats>(values + d));
            store(values + d, load_halves(halves));
        }
        // Rounding may move the norm across a bound. It goes on until it would change nothing.
        float scale = 0;
        for (float next; (next = scale_for(values)) != scale;) {
            scale = next;
            for (int d = 0; d < layout.size; d += LANES) {
                Floats whole = (load<Floats>(values + d) * (1 / scale) + ROUNDER) - ROUNDER;
                store(levels + d, __builtin_convertvector(whole, Ints));
                store(values + d, whole * scale);
            }
        }
        scales[0] = float_to_half(scale);
    }

    // As ggml does: Q8_0 to -127..127, and Q4_0 so that the largest magnitude is -8.
    void round_block(const float* values, int b) {
        values += b * BLOCK;
        float peak = 0;
        for (int i = 0; i < BLOCK; i++) {
            if (__builtin_fabsf(values[i]) > __builtin_fabsf(peak)) peak = values[i];
        }
        float scale = layout.bits == 8 ? __builtin_fabsf(peak) / 127 : peak / -8;
        float inverse = __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0;
        scales[b] = float_to_half(scale);
        for (int i = 0; i < BLOCK; i++) {
            float level = values[i] * inverse;
            levels[b * BLOCK + i] = layout.bits == 8 ? int((level + ROUNDER) - ROUNDER)
                                                     : std::min(15, int(level + 8.5f)) - 8;
        }
    }

    bool is_key, by_slot;
    alignas(LINE) int32_t levels[LARGEST_HEAD];
};

void write_both(const Attention& a, Head& key, const Head& value, int slot, uint8_t* keys) {
    // In the key's last scale, a NaN reaches exactly the rows that see this token.
    if (key.spoiled || value.spoiled) key.scales[key.layout.blocks - 1] = HALF_NAN;
    key.write(keys, slot);
    if (!a.latent) value.write(keys + key.layout.bytes(), slot);
}

}  // namespace

void write_slot(const Attention& a, float* key, float* value, int slot, uint8_t* keys) {
    Head rounded_key(a, true), rounded_value(a, false);
    rounded_key.round(key);
    if (!a.latent) rounded_value.round(value);
    write_both(a, rounded_key, rounded_value, slot, keys);
}

// In these two the pool's pages are in order, and ggml has a row for each of `tokens`.

EXPORT void loom_to_rows(const Attention& a, uint8_t* pages, uint8_t* keys, uint8_t* values) {
    Pool pool(a, pages, nullptr);
    Head key(a, true), value(a, false);
    for (int token = 0; token < a.tokens; token++) {
        for (int head = 0; head < a.kv_heads; head++) {
            const uint8_t* tile = pool.keys(token / PAGE, head);
            key.read(tile, token % PAGE);
            keys = key.to_row(keys);
            if (a.latent) continue;
            value.read(tile + pool.key_bytes, token % PAGE);
            values = value.to_row(values);
        }
    }
}

EXPORT void loom_from_rows(
    const Attention& a, uint8_t* pages, const uint8_t* keys, const uint8_t* values
) {
    Pool pool(a, pages, nullptr);
    Head key(a, true), value(a, false);
    for (int token = 0; token < a.tokens; token++) {
        for (int head = 0; head < a.kv_heads; head++) {
            keys = key.from_row(keys);
            if (!a.latent) values = value.from_row(values);
            write_both(a, key, value, token % PAGE, pool.keys(token / PAGE, head));
        }
    }
}

}  // namespace loom
