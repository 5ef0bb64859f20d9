// Encodes a batch of words. Each algorithm gives the tokens of `_encode_word` in its Python module.
//
// A code point from U+DC80 to U+DCFF stands for a byte that is not UTF-8.

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <string>
#include <vector>

#include "table.h"

// compiled.py mirrors these two.
enum class Algorithm : int32_t { BYTE_PAIRS, GEMMA4, SENTENCEPIECE, UNIGRAM, WORDPIECE, RWKV };

struct Rules {
    const Table *ids, *ranks;
    const float* scores;
    double unknown_score;
    Algorithm algorithm;
    int32_t unknown;
    int32_t takes_whole;  // Whether a word that is a token skips merging. In Gemma 4, line breaks.
    int32_t longest_word;
    int32_t bytes[256];  // Each byte's token or NONE. In byte-level BPE, its character.
};

namespace {

template <class Use>
void each_byte(Text text, Use use) {
    for (char32_t code : text) {
        if (code < 0x80 || (code >= 0xDC80 && code <= 0xDCFF)) {
            use(uint8_t(code));
            continue;
        }
        int more = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
        use(uint8_t(0xFF80 >> more | code >> 6 * more));
        while (more--) use(uint8_t(0x80 | (code >> 6 * more & 0x3F)));
    }
}

class Encoder {
public:
    explicit Encoder(const Rules& given)
        : rules(given), ids(*given.ids), hashes(size_t(ids.longest)) {}

    // The result lasts until the next call.
    const std::vector<int32_t>& encode(Text word) {
        tokens.clear();
        switch (rules.algorithm) {
            case Algorithm::BYTE_PAIRS:
                byte_pairs(word);
                break;
            case Algorithm::GEMMA4:
                gemma4(word);
                break;
            case Algorithm::SENTENCEPIECE:
                sentencepiece(word);
                break;
            case Algorithm::UNIGRAM:
                unigram(word);
                break;
            case Algorithm::WORDPIECE:
                wordpiece(word);
                break;
            case Algorithm::RWKV:
                rwkv(word);
                break;
        }
        return tokens;
    }

private:
    // A symbol is stored at its first character. `rank` is that of joining the symbol after it.
    struct Symbol {
        size_t before, end;
        int32_t rank;
    };
    // The best sum of scores for a start of the word, and where its last token starts.
    struct Path {
        double sum;
        size_t start;
    };
    using Pair = std::pair<int32_t, size_t>;

    const Rules& rules;
    const Table& ids;
    std::vector<uint64_t> hashes;
    std::vector<int32_t> tokens;
    std::u32string spelling, key;
    std::vector<Symbol> symbols;
    std::vector<Path> paths;
    std::vector<Text> pieces;
    std::priority_queue<Pair, std::vector<Pair>, std::greater<>> queue;

    bool add_token(Text text) {
        int32_t token = ids.find(text);
        if (token != NONE) tokens.push_back(token);
        return token != NONE;
    }

    bool add_bytes(Text text) {
        bool complete = true;
        each_byte(text, [&](uint8_t byte) { complete &= rules.bytes[byte] != NONE; });
        if (complete) each_byte(text, [&](uint8_t byte) { tokens.push_back(rules.bytes[byte]); });
        return complete;
    }

    void add_or_unknown(Text text) {
        if (!add_token(text) && !add_bytes(text)) tokens.push_back(rules.unknown);
    }

    // Returns the length of the longest token that the text starts with, if that is over `least`.
    size_t add_longest(Text text, size_t least) {
        for (size_t length = ids.walk(text, hashes.data()); length > least; length--) {
            int32_t token = ids.find(text.substr(0, length), hashes[length - 1]);
            if (token == NONE) continue;
            tokens.push_back(token);
            return length;
        }
        return 0;
    }

    const std::vector<Text>& merge(Text word, Text joint) {
        size_t size = word.size();
        auto symbol = [&](size_t start) { return word.substr(start, symbols[start].end - start); };
        auto offer = [&](size_t left) {
            size_t right = symbols[left].end;
            symbols[left].rank = NONE;
            if (right == size) return;
            key.assign(symbol(left)).append(joint).append(symbol(right));
            symbols[left].rank = rules.ranks->find(key);
            if (symbols[left].rank != NONE) queue.push({symbols[left].rank, left});
        };
        symbols.resize(size);
        for (size_t i = 0; i < size; i++) symbols[i] = {i - 1, i + 1, NONE};
        for (size_t i = 0; i < size; i++) offer(i);
        while (!queue.empty()) {
            auto [rank, left] = queue.top();
            queue.pop();
            if (symbols[left].rank != rank) continue;  // One of the two has grown since.
            Symbol& right = symbols[symbols[left].end];
            symbols[left].end = right.end;
            right.rank = NONE;
            if (right.end < size) symbols[right.end].before = left;
            if (left) offer(symbols[left].before);
            offer(left);
        }
        pieces.clear();
        for (size_t i = 0; i < size; i = symbols[i].end) pieces.push_back(symbol(i));
        return pieces;
    }

    void byte_pairs(Text word) {
        spelling.clear();
        each_byte(word, [&](uint8_t byte) { spelling += char32_t(rules.bytes[byte]); });
        if (rules.takes_whole && add_token(spelling)) return;
        for (Text piece : merge(spelling, U" ")) {
            if (add_token(piece)) continue;
            for (size_t i = 0; i < piece.size(); i++) add_token(piece.substr(i, 1));
        }
    }

    void gemma4(Text word) {
        if (rules.takes_whole && word[0] == U'\n' && add_token(word)) return;
        for (Text piece : merge(word, U" ")) {
            if (!add_token(piece)) add_bytes(piece);
        }
    }

    void sentencepiece(Text word) {
        for (Text piece : merge(word, U"")) add_or_unknown(piece);
    }

    void unigram(Text word) {
        paths.assign(1, {0, 0});
        for (size_t i = 0; i < word.size(); i++) paths.push_back({-HUGE_VAL, i});
        for (size_t start = 0; start < word.size(); start++) {
            auto offer = [&](size_t length, double score) {
                double sum = paths[start].sum + score;
                if (sum > paths[start + length].sum) paths[start + length] = {sum, start};
            };
            bool known = false;
            size_t most = ids.walk(word.substr(start), hashes.data());
            for (size_t length = 1; length <= most; length++) {
                int32_t token = ids.find(word.substr(start, length), hashes[length - 1]);
                if (token == NONE) continue;
                known |= length == 1;
                offer(length, rules.scores[token]);
            }
            if (!known) offer(1, rules.unknown_score);
        }
        pieces.clear();
        for (size_t end = word.size(); end; end = paths[end].start) {
            pieces.push_back(word.substr(paths[end].start, end - paths[end].start));
        }
        for (size_t i = pieces.size(); i--;) add_or_unknown(pieces[i]);
    }

    void wordpiece(Text word) {
        if (word.size() > size_t(rules.longest_word)) return tokens.assign(1, rules.unknown);
        Text rest = spelling.assign(U"\u2581").append(word);
        for (size_t least = 1; !rest.empty(); least = 0) {
            size_t length = add_longest(rest, least);
            if (!length) return tokens.assign(1, rules.unknown);
            rest.remove_prefix(length);
        }
    }

    // With no unknown token, a byte that has no token gives ~byte.
    void rwkv(Text word) {
        while (!word.empty()) {
            size_t length = add_longest(word, 0);
            int32_t unknown = rules.unknown != NONE ? rules.unknown : ~int32_t(word[0]);
            if (!length) tokens.push_back(unknown);
            word.remove_prefix(std::max<size_t>(length, 1));
        }
    }
};

}  // namespace

EXPORT void loom_fill(Table* table) noexcept { table->fill(); }

// Word i gets tokens[edges[i]] up to tokens[edges[i + 1]]. False means that memory ran out.
EXPORT bool loom_encode(
    const Rules* rules, const Texts* batch, int32_t* tokens, int64_t room, int64_t* edges
) noexcept try {
    const Texts& words = *batch;
    Encoder encoder(*rules);
    // By hash, the last word that was encoded. A word that comes again copies its tokens.
    int bits = 1;
    while (bits < 16 && words.count >> bits) bits++;
    std::vector<int64_t> seen(size_t(1) << bits, NONE);
    edges[0] = 0;
    for (int64_t i = 0; i < words.count; i++) {
        int64_t& last = seen[hash_of(words[i].substr(0, 64)) >> (64 - bits)];
        const int32_t* found = tokens;
        int64_t count = 0;
        if (last != NONE && words[last] == words[i]) {
            found = tokens + edges[last], count = edges[last + 1] - edges[last];
        } else if (!words[i].empty()) {
            const std::vector<int32_t>& encoded = encoder.encode(words[i]);
            found = encoded.data(), count = int64_t(encoded.size());
        }
        if (count > room - edges[i]) return false;
        std::copy_n(found, count, tokens + edges[i]);
        edges[i + 1] = edges[i] + count;
        last = i;
    }
    return true;
} catch (...) {
    return false;
}
