// Runs the nodes of a kernel library outside ggml, so that it can be emulated or sanitized.
// Each buffer is allocated at its exact size. driver.py speaks the other half of the protocol.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "ggml.h"

static int64_t read_number() {
    int64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

struct Buffer {
    size_t size = read_number();
    void* data = nullptr;
    Buffer() {
        if (size && (posix_memalign(&data, 32, size) || fread(data, 1, size, stdin) != size))
            exit(1);
    }
    ~Buffer() { free(data); }
};

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror());
    static void* team = calloc(*static_cast<int32_t*>(dlsym(library, "loom_team_bytes")), 1);
    for (;;) {
        Buffer name, parameters;
        int threads = read_number(), count = read_number();
        std::vector<Buffer> buffers(count);
        std::vector<ggml_tensor> tensors(count);  // The node, then its sources.
        for (int i = 0; i < count; i++) {
            tensors[i].data = buffers[i].data;
            tensors[i].type = ggml_type(read_number());
            for (int64_t& extent : tensors[i].ne) extent = read_number();
            if (i && buffers[i].size) tensors[0].src[i - 1] = &tensors[i];
        }
        if (parameters.size) memcpy(parameters.data, &team, sizeof team);

        void* function = dlsym(library, static_cast<char*>(name.data));
        if (!strcmp(static_cast<char*>(name.data), "loom_pack")) {
            auto pack = reinterpret_cast<void (*)(int, void*, int, int, void*)>(function);
            pack(
                tensors[1].ne[2], tensors[1].data, tensors[1].ne[1], tensors[1].ne[0],
                tensors[0].data
            );
        } else {
            std::vector<std::thread> running;
            for (int thread = 0; thread < threads; thread++) {
                auto node = reinterpret_cast<ggml_custom_op_t>(function);
                running.emplace_back(node, &tensors[0], thread, threads, parameters.data);
            }
            for (auto& thread : running) thread.join();
        }
        for (Buffer& buffer : buffers) {
            if (buffer.size) fwrite(buffer.data, 1, buffer.size, stdout);
        }
        fflush(stdout);
    }
}
