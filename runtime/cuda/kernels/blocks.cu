// Space to depth: makes each BLOCK_H × BLOCK_W block of a thin, padded image into one pixel of many channels.
//
//     channel = (row in block * BLOCK_W + column in block) * CHANNELS + c        then zeros, up to the pitch
//
// The image is the result of `Formula`, on [N, H, W, C], and is never stored. A thread makes 16 bytes.
#include "problem.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) blocks(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index<Index>();
    if (thread >= Work::PRODUCT) return;
    constexpr int RUN = 16 / sizeof(Blocks::Element), ROW = BLOCK_W * CHANNELS;
    Index at[4];
    Work::split(thread, at);
    const u32 first = at[3] *= RUN;
    Pack<Blocks::Element, RUN> run = {};
    UNROLL for (int i = 0; i < RUN; i++) {
        const u32 cell = first + i;
        const Index y = at[1] * BLOCK_H + (int)(cell / ROW) - PAD_H, x = at[2] * BLOCK_W + (int)(cell % ROW / CHANNELS) - PAD_W;
        const Index from[4] = {at[0], y, x, (int)(cell % CHANNELS)};
        const int no_head[1] = {};
        if (cell >= BLOCK_H * ROW) continue;
        const bool inside = y >= 0 && y < IMAGE_H && x >= 0 && x < IMAGE_W;
        run.set_bits(i, inside ? evaluate_at<Formula>(args, from, no_head, 1).bits(0) : (u32)FILL);
    }
    Blocks::store(Blocks::address(args, at), run);
}
