// What every kernel is to ggml: a custom node, called once on each thread between two barriers.
#pragma once

#include <atomic>

#include "ggml.h"
#include "vector.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define NODE(name) EXPORT void name(ggml_tensor* node, int thread, int threads, void* data)

namespace loom {

// The data of a node's source, or null if it has no such source.
template <class T>
INLINE T* source(const ggml_tensor* node, int index) {
    return node->src[index] ? static_cast<T*>(node->src[index]->data) : nullptr;
}

// Shares out the items of a node. One Team, which starts as zeros, serves all of a model's nodes.
//
// Each thread starts on a run of its own, so that it reads one stream of memory, and then helps
// with the others' runs. No result may depend on who takes which item.
class Team {
public:
    template <class Work>
    INLINE void share(int items, int thread, int threads, Work work) {
        for (int turn = 0; turn < threads; turn++) {
            int owner = (thread + turn) % threads;
            int begin = int(int64_t(items) * owner / threads);
            int length = int(int64_t(items) * (owner + 1) / threads) - begin;
            std::atomic<int>& taken = runs[owner].value;
            // Bites shrink with what is left, so that they are few and the threads end together.
            for (int left; (left = length - taken.load(std::memory_order_relaxed)) > 0;) {
                int bite = 1 + left / 4, first = taken.fetch_add(bite, std::memory_order_relaxed);
                for (int i = first; i < std::min(first + bite, length); i++) work(begin + i);
            }
        }
        // The last to leave tidies up. The barrier that follows orders this before the next node.
        if (finished.value.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
            for (int owner = 0; owner < threads; owner++) runs[owner].clear();
            finished.clear();
        }
    }

private:
    struct Counter {
        std::atomic<int> value;
        char own_lines[2 * LINE - sizeof(value)];
        void clear() { value.store(0, std::memory_order_relaxed); }
    };
    Counter finished, runs[GGML_MAX_N_THREADS];
};

// For even work, which needs no Team: one fixed run for each thread.
template <class Work>
INLINE void split(int64_t items, int thread, int threads, Work work) {
    for (int64_t i = items * thread / threads; i < items * (thread + 1) / threads; i++)
        work(int(i));
}

}  // namespace loom
