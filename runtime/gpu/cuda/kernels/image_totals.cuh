// A block's sums or maxima over the pixels of [image, pixel…, channel], for IMAGES images and LANES runs of channels.
//
// SPLIT threads share each run, and take every SPLIT-th pixel. They meet in shared memory:
//
//     thread = (part * IMAGES + image) * LANES + lane
#pragma once
#include "problem.cuh"
#include "totals.cuh"

struct ImageTotals {
    using Each = Either<SQUARES, Moments<X::Element, RUN>, Totals<X::Element, RUN, IS_MAX, MOST_STEPS>>;
    using Value = Either<IS_WIDE, i64, Either<IS_INTEGER<X::Element>, int, float>>;
    static constexpr int ITEMS = IMAGES * LANES, AT_ONCE = SQUARES ? 8 : minimum(MOST_STEPS, 8);
    alignas(16) Value parts[SPLIT][ITEMS * RUN];

    // Over the pixels from `first` up to `last`. A barrier must follow.
    DEVICE void gather(const Args& args, Index image, Index channel, Index first, Index last) {
        for (u32 thread = threadIdx.x; thread < ITEMS * SPLIT; thread += THREADS) {
            const int item = thread % ITEMS, part = thread / ITEMS;
            Index at[Pixels::COUNT + 2];
            at[0] = image + item / LANES, at[Pixels::COUNT + 1] = channel + item % LANES * RUN;
            if (at[0] >= Images::of(args) || at[Pixels::COUNT + 1] >= ReadChannels::of(args)) continue;
            const int count = run_length<RUN, ReadChannels>(args, at[Pixels::COUNT + 1]);
            Each totals = Each::none();
            Index terms = 0;
#pragma unroll 1
            for (Index pixel = first + part; pixel < last; pixel += AT_ONCE * SPLIT) {
                Pack<X::Element, RUN> runs[AT_ONCE];
                UNROLL for (int i = 0; i < AT_ONCE; i++) {
                    Pixels::split(args, pixel + i * SPLIT, at + 1);
                    runs[i] = X::load<RUN>(args, at, pixel + i * SPLIT < last ? count : 0);
                }
                UNROLL for (int i = 0; i < AT_ONCE; i += SQUARES ? 4 : 1)
                    if (pixel + i * SPLIT < last) totals.take(runs + i), terms++;
            }
            UNROLL for (int i = 0; i < RUN; i++) parts[part][item * RUN + i] = totals.template get<Value>(i, terms);
        }
    }

    DEVICE Value total(int image, int channel) const {
        Value value = parts[0][image * LANES * RUN + channel];
        UNROLL for (int part = 1; part < SPLIT; part++) {
            const Value other = parts[part][image * LANES * RUN + channel];
            if constexpr (IS_MAX) value = op_max(value, other);
            else value += other;
        }
        return value;
    }

    // The head's value, if the block has seen all of an image. X may hold sums of its pixels, of which there are Count.
    DEVICE auto pooled(const Args& args, int image, int channel) const {
        if constexpr (IS_MAX) return total(image, channel);
        else return (float)(total(image, channel) - (Value)OFFSET * (Value)Count::of(args)) / (float)Count::of(args);
    }
};
