// Replaces parts of a text before it is encoded.

#include "texts.h"

// Applies a character map that charsmap.py has unpacked and checked. Returns the size of the
// result, of which only `room` bytes are written, or -1 if a rule runs on beyond `longest` bytes.
// With `squeeze`, a space at the start or after another is left out. `plain` marks the bytes at
// which no rule matches if ASCII follows.
EXPORT int64_t loom_map(
    const uint32_t* bases, const int16_t* labels, const int32_t* values, const bool* plain,
    const char* replacements, int64_t longest, int64_t squeeze, const uint8_t* text, int64_t size,
    char* result, int64_t room
) noexcept {
    int64_t written = 0;
    char last = ' ';
    auto write = [&](char byte) {
        if (written < room) result[written] = byte;
        written += !(squeeze & (byte == ' ') & (last == ' '));
        last = byte;
    };
    for (int64_t start = 0; start < size;) {
        while (start + 1 < size && plain[text[start]] && text[start + 1] < 0x80) {
            write(char(text[start++]));
        }
        int64_t end = start + 1, value = -1;
        for (int64_t at = start, node = 0; at < size; at++) {
            node = bases[node] ^ text[at];
            if (labels[node] != text[at]) break;
            if (at - start == longest) return -1;
            if (values[node] >= 0) end = at + 1, value = values[node];
        }
        if (value < 0) write(char(text[start]));
        while (value >= 0 && replacements[value]) write(replacements[value++]);
        start = end;
    }
    return written;
}

// Replaces each character c with replacements[choices[c]], and splits the result at its spaces.
// The words go to `codes` and `edges`. Text i has those from firsts[i] up to firsts[i + 1].
EXPORT void loom_translate(
    const Texts* texts, const int32_t* choices, const Texts* replacements, char32_t* codes,
    int64_t* edges, int64_t* firsts
) noexcept {
    int64_t size = 0, words = 0;
    auto end_word = [&] {
        if (size > edges[words]) edges[++words] = size;
    };
    edges[0] = firsts[0] = 0;
    for (int64_t i = 0; i < texts->count; i++) {
        for (char32_t given : (*texts)[i]) {
            for (char32_t code : (*replacements)[choices[given]]) {
                if (code == U' ') {
                    end_word();
                } else {
                    codes[size++] = code;
                }
            }
        }
        end_word();
        firsts[i + 1] = words;
    }
}
