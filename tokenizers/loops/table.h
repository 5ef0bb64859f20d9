// A hash table from text to numbers. compiled.py owns its memory, and mirrors its layout.
//
//   a slot:    some of the hash of key i | i + 1 (slot_bits), or 0 if it is free
//   prefixes:  one bit, chosen by its hash, for each start of each key
#pragma once

#include <algorithm>

#include "texts.h"

constexpr int32_t NONE = -1;

// The high bits of a hash are the well mixed ones.
inline uint64_t extend(uint64_t hash, char32_t code) {
    return (hash + code + 1) * 0x9E3779B97F4A7C15;
}

inline uint64_t hash_of(Text text) {
    uint64_t hash = 0;
    for (char32_t code : text) hash = extend(hash, code);
    return hash;
}

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
    __builtin_prefetch(address);
#endif
}

struct Table {
    Texts keys;
    const int32_t* values;  // A key whose value is NONE is as good as absent.
    uint32_t* slots;        // There are 2^slot_bits, which is more than there are keys.
    uint8_t* prefixes;      // There are 2^prefix_bits bits, or this is null.
    int32_t slot_bits, prefix_bits;
    int64_t longest;  // The length of the longest key.

    // Of equal keys, the last counts. A key's slot is fetched while the next few are hashed.
    void fill() {
        constexpr int64_t LAG = 16;
        uint64_t hashes[LAG] = {};
        for (int64_t i = 0; i < keys.count + LAG; i++) {
            uint64_t& hash = hashes[i % LAG];
            if (i >= LAG) slot(keys[i - LAG], hash) = tag(hash) | uint32_t(i - LAG + 1);
            if (i < keys.count) prefetch(slots + home(hash = add_prefixes(keys[i])));
        }
    }

    int32_t find(Text key) const { return find(key, hash_of(key)); }

    int32_t find(Text key, uint64_t hash) const {
        uint32_t found = slot(key, hash);
        return found ? values[(found & mask()) - 1] : NONE;
    }

    // Hashes the text's first 1, 2, 3... characters while a key may start so. Returns how many.
    size_t walk(Text text, uint64_t* hashes) const {
        size_t length = 0, most = std::min(text.size(), size_t(longest));
        for (uint64_t hash = 0; length < most; hashes[length++] = hash) {
            hash = extend(hash, text[length]);
            if (!(prefixes[bit(hash) / 8] >> bit(hash) % 8 & 1)) break;
            prefetch(slots + home(hash));
        }
        return length;
    }

private:
    // Returns the key's hash.
    uint64_t add_prefixes(Text key) {
        longest = std::max(longest, int64_t(key.size()));
        if (!prefixes) return hash_of(key);
        uint8_t* bits = prefixes;  // Or each store would make the compiler read both again.
        uint64_t hash = 0, shift = uint64_t(64 - prefix_bits);
        for (char32_t code : key) {
            hash = extend(hash, code);
            bits[(hash >> shift) / 8] |= uint8_t(1 << (hash >> shift) % 8);
        }
        return hash;
    }

    uint64_t home(uint64_t hash) const { return hash >> (64 - slot_bits); }
    uint64_t bit(uint64_t hash) const { return hash >> (64 - prefix_bits); }
    uint32_t mask() const { return (uint32_t(1) << slot_bits) - 1; }
    uint32_t tag(uint64_t hash) const { return uint32_t(hash >> 32) << slot_bits; }

    // The key's slot, or the free one where it belongs.
    uint32_t& slot(Text key, uint64_t hash) const {
        for (uint64_t at = home(hash);; at = (at + 1) & mask()) {
            uint32_t i = (slots[at] ^ tag(hash)) - 1;
            if (!slots[at] || (i < mask() && keys[i] == key)) return slots[at];
        }
    }
};
