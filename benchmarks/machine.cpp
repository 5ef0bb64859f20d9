// The machine's limits: GB/s read from memory, and billions of 8-bit multiply-adds a second.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "vector.h"

using namespace loom;

// The shortest of several runs of `work` on all threads at once.
template <class Work>
double seconds(int threads, Work work) {
    double best = 1e9;
    for (int run = 0; run < 7; run++) {
        auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> team;
        for (int thread = 0; thread < threads; thread++) team.emplace_back(work, thread);
        for (auto& member : team) member.join();
        best = std::min(
            best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()
        );
    }
    return best;
}

template <int STREAMS>
double bandwidth(const char* memory, size_t bytes, int threads) {
    size_t length = bytes / threads / STREAMS / 4096 * 4096 - 17 * LINE;
    return threads * STREAMS * length / 1e9 / seconds(threads, [=](int thread) {
               Words sum = {};
               for (size_t offset = 0; offset < length; offset += LINE) {
                   UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                       const char* line = memory + (thread * STREAMS + stream) * length + offset;
                       prefetch(line, 2048, LINE);
                       sum += load<Words>(line);
                       pin(sum);
                   }
               }
               asm volatile("" ::"m"(sum));
           });
}

double integer_peak(int threads) {
    constexpr int ROUNDS = 10'000'000, SUMS = 12;
    return threads * 4.0 * LANES * SUMS * ROUNDS / 1e9 / seconds(threads, [](int thread) {
               Sum sums[SUMS] = {};
               Words operand = splat(uint32_t(thread));
               for (int round = 0; round < ROUNDS; round++) {
                   UNROLL for (int i = 0; i < SUMS; i++) {
                       pin(operand);
                       sums[i] = dot(sums[i], operand, operand);
                       pin(sums[i]);
                   }
               }
               UNROLL for (Sum sum : sums) asm volatile("" ::"m"(sum));
           });
}

int main(int, char** arguments) {
    int threads = atoi(arguments[1]);
    size_t bytes = size_t(1) << 30;
    char* memory = static_cast<char*>(aligned_alloc(2 << 20, bytes));
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    memset(memory, 1, bytes);
    double one = bandwidth<1>(memory, bytes, threads), two = bandwidth<2>(memory, bytes, threads);
    double four = bandwidth<4>(memory, bytes, threads);
    printf("%f %f\n", std::max({one, two, four}), integer_peak(threads));
}
