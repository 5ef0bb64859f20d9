// Many strings of code points, as in packing.py: string i is codes[edges[i]] up to
// codes[edges[i + 1]].
#pragma once

#include <cstdint>
#include <string_view>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

using Text = std::u32string_view;

struct Texts {
    const char32_t* codes;
    const int64_t* edges;
    int64_t count;

    Text operator[](int64_t i) const { return {codes + edges[i], size_t(edges[i + 1] - edges[i])}; }
};
