// The tables of `Packing` in problem/packed_heads.py. A warp takes one sample, 32 tokens at a time.
//
// A first launch COUNTS each sample's keys and live tokens. In a second, each warp adds up the counts before its own.
// The launcher writes `kind_of`, and `write_…` for each table, which does nothing for one that is not wanted.
#include "problem.cuh"

DEVICE int sum_of_warp(int value) {
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) value += __shfl_xor_sync(~0u, value, lanes);
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) packing(const __grid_constant__ Args args) {
    await_inputs();
    const int lane = threadIdx.x % 32, tokens = Length::of(args), samples = Samples::of(args);
    const int sample = thread_index(args) / 32;
    if (sample >= samples) return;
    Words<8>* counts = (Words<8>*)args.pointers[0];
    const auto kind_at = [&](int position) {
        const Index at[2] = {sample, position};
        return position < tokens ? kind_of(args, at) : NONE;
    };

    if constexpr (COUNTS) {
        int keys = 0, live = 0;
#pragma unroll 4
        for (int position = lane; position < tokens; position += 32) {
            const Kind kind = kind_at(position);
            keys += kind == KEY, live += kind != DEAD;
        }
        keys = sum_of_warp(keys), live = sum_of_warp(live);
        if (lane == 0) counts[sample] = {{(u32)keys, (u32)live}};
    } else {
        const int keys = counts[sample].words[0], live = counts[sample].words[1];
        int start = 0, total = 0;
#pragma unroll 8
        for (int other = lane; other < samples; other += 32)
            total += counts[other].words[1], start += other < sample ? counts[other].words[1] : 0;
        start = sum_of_warp(start), total = sum_of_warp(total);
        if (lane < 4) write_spans(args, sample, lane, lane == 0 ? start : lane == 1 ? keys : lane == 2 ? live : total);

        int next[3] = {start, start + keys, total + sample * tokens - start};  // the row for each kind
        for (int position = lane; position - lane < tokens; position += 32) {
            const Kind kind = kind_at(position);
            int row = 0;
            UNROLL for (int each = KEY; each <= DEAD; each++) {
                const u32 alike = __ballot_sync(~0u, kind == each);
                if (kind == each) row = next[each] + __popc(alike & ~(~0u << lane));
                next[each] += __popc(alike);
            }
            if (kind == NONE) continue;
            write_rows(args, sample, position, kind == DEAD ? 0 : row);
            write_tokens(args, row / tokens, row % tokens, kind == DEAD ? 0 : sample * tokens + position);
            write_positions(args, row / tokens, row % tokens, kind == DEAD ? 0 : position);
        }
    }
}
