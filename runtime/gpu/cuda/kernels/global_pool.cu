// A mean or maximum over whole images. Where those are too few to fill the GPU, a first launch cuts each into
// chunks and stores their totals (IS_PARTIAL), and a second one pools those.
#include "image_totals.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) global_pool(const __grid_constant__ Args args) {
    __shared__ ImageTotals totals;
    Index block[3];
    Blocks::split(args, (Index)block_index(args), block);
    const Index image = block[0] * IMAGES, first = block[1] * Chunk::of(args), channel = block[2] * LANES * RUN;
    await_inputs();
    totals.gather(args, image, channel, first, minimum<Index>(first + Chunk::of(args), Pixels::product(args)));
    __syncthreads();
    for (u32 i = threadIdx.x; i < IMAGES * LANES * RUN; i += THREADS) {
        const int which = i / (LANES * RUN), column = i % (LANES * RUN);
        const Index at[3] = {image + which, block[1], channel + column};
        if (at[0] >= Images::of(args) || at[2] >= Channels::of(args)) continue;
        if constexpr (IS_PARTIAL) {
            *(ImageTotals::Value*)Formula::Y::address(args, at) = totals.total(which, column);
        } else {
            const decltype(totals.pooled(args, 0, 0)) value[1] = {totals.pooled(args, which, column)};
            finish<Formula>(args, at, value, 1);
        }
    }
}
