// The last pass of a group norm of bytes, on [image, pixel…, channel]. A thread keeps the statistics and operands of
// RUN channels for STEPS pixels, which lie SPLIT apart so that a warp reads adjacent bytes however few the channels.
#include "problem.cuh"

constexpr int LAST = Pixels::COUNT + 1;

extern "C" __global__ void __launch_bounds__(THREADS) group_norm(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index(args);
    if (thread >= Work::product(args)) return;
    Index work[4], at[LAST + 1];
    Work::split(args, thread, work);
    const Index first = work[1] * (STEPS * SPLIT) + work[2], pixels = Pixels::product(args);
    at[0] = work[0], at[LAST] = work[3] * RUN;
    const int count = run_length<RUN, Channels>(args, at[LAST]);

    Pack<X::Element, RUN> runs[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++) {
        Pixels::split(args, minimum<Index>(first + step * SPLIT, pixels - 1), at + 1);
        runs[step] = X::load<RUN>(args, at, run_length<RUN, ReadChannels>(args, at[LAST]));
    }
    Pack<f32, RUN> statistics[3];
    UNROLL for (int i = 0; i < 3; i++) {
        const Index place[3] = {at[0], i, at[LAST]};
        statistics[i] = Statistics::load<RUN>(args, place);
    }
    Formula::Fixed<RUN> fixed;
    fixed.load(args, at, count);
    const float bias = Pack<X::Element, 1>{}.biased(0);
    UNROLL for (int step = 0; step < STEPS; step++) {
        if (first + step * SPLIT >= pixels) return;
        Pixels::split(args, first + step * SPLIT, at + 1);
        float s[RUN];
        UNROLL for (int i = 0; i < RUN; i++) {
            const float d = runs[step].biased(i) - (statistics[0].get<float>(i) + bias);  // exact: all are integers
            s[i] = (d - statistics[1].get<float>(i)) * statistics[2].get<float>(i);
        }
        Formula::Varying<RUN> varying;
        varying.load(args, at, count);
        finish<Formula>(args, at, s, run_length<RUN, StoredChannels>(args, at[LAST]), fixed, varying);
    }
}
