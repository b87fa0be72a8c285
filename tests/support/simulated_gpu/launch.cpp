// Runs the real kernels on the CPU, one CUDA thread after another.
#include <math.h>
#include <stddef.h>

#include <utility>

#define __device__
#define __global__
struct Index { int x, y, z; };
static thread_local Index blockIdx, blockDim, gridDim, threadIdx;

#include "jpeg.cu"
#include "tiles.cu"

// Each of `arguments` is one machine word, which is cast to the type of the kernel's parameter.
template <typename... Parameters, size_t... Indices>
static void call_kernel(void (*kernel)(Parameters...), const size_t* arguments, std::index_sequence<Indices...>) {
    kernel((Parameters)arguments[Indices]...);
}

template <typename... Parameters>
static void launch(void (*kernel)(Parameters...), const Index* grid, const Index* block, const size_t* arguments) {
    gridDim = *grid, blockDim = *block;
    for (blockIdx.z = 0; blockIdx.z < grid->z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid->y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid->x; blockIdx.x++)
                for (threadIdx.y = 0; threadIdx.y < block->y; threadIdx.y++)
                    for (threadIdx.x = 0; threadIdx.x < block->x; threadIdx.x++)
                        call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>());
}

#define EXPORT(kernel)                                                                  \
    extern "C" void launch_##kernel(Index* grid, Index* block, size_t* arguments) {     \
        launch(kernel, grid, block, arguments);                                         \
    }

EXPORT(cut_tiles)
EXPORT(count_candidates)
EXPORT(copy_candidates)
EXPORT(guess_states)
EXPORT(read_segments)
EXPORT(validate_scans)
EXPORT(verify_frames)
