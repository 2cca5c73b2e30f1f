// A residual that comes into shared memory during a tile's products, and so takes no registers.
//
// Each thread copies its own runs, of 16 bytes, so it needs no barrier. The other operands that vary by row
// must be one value for a row, and wait in registers.
#pragma once
#include "tiles.cuh"

template <int RUNS, int THREADS> struct Stash {
    Words<16> slots[RUNS][THREADS];

    // Starts to load a run's operands: the residual into its slot, and with `row_values` the others into `runs`.
    template <int N, class First, class... Rest> DEVICE void start(
        const Args& args, const Index* at, bool exists, int slot, bool row_values, Runs<N, First, Rest...>& runs) {
        if constexpr (First::STEP) cp_async_or_zero<true>(&slots[slot][threadIdx.x], First::address(args, at), exists);
        else if (row_values) runs.first = First::template load<N>(args, at, exists);
        if constexpr (sizeof...(Rest)) start(args, at, exists, slot, row_values, runs.rest);
    }

    // After `cp_async_wait_all`. `row` is the run that got the row's values.
    template <int N, class First, class... Rest>
    DEVICE void take(int slot, const Runs<N, First, Rest...>& row, Runs<N, First, Rest...>& runs) const {
        if constexpr (First::STEP) {
            static_assert(First::template MOVE<N> == 16 && sizeof(runs.first) == 16);
            const Words<16> run = slots[slot][threadIdx.x];
            UNROLL for (int i = 0; i < 4; i++) runs.first.words[i] = run.words[i];
        } else {
            runs.first = row.first;
        }
        if constexpr (sizeof...(Rest)) take(slot, row.rest, runs.rest);
    }
};
