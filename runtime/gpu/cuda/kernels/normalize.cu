// Any norm. The axes are those of Rows and then those of Elements. LANES threads share a row, and read it three
// times, from cache. Unless WHOLE_RUNS, a run may cross from one axis of Elements into the next.
#include "problem.cuh"
#include "row_sums.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) normalize(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index(args), row = thread / LANES, length = Elements::product(args);
    const Index first = thread % LANES * RUN;
    Index at[Rows::COUNT + Elements::COUNT];
    Rows::split(args, minimum<Index>(row, Rows::product(args) - 1), at);
    const auto go_to = [&](Index element) { Elements::split(args, element, at + Rows::COUNT); };
    const auto load = [&](Index start, int count) {
        if constexpr (WHOLE_RUNS) {
            go_to(start);
            return X::load<RUN>(args, at, count);
        } else {
            Pack<X::Element, RUN> run = {};
            UNROLL for (int i = 0; i < RUN; i++)
                if (i < count) go_to(start + i), run.set_bits(i, X::load<1>(args, at).bits(0));
            return run;
        }
    };

    Normalizer<CENTRED> normalizer;
    normalizer.measure<LANES, SLOTS>(length, __uint_as_float(EPS_BITS), [&](auto add) {
        for (Index lap = first; lap < length; lap += SLOTS * LANES * RUN) {
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                const Index start = lap + slot * LANES * RUN;
                const int count = minimum<Index>(RUN, length - start);
                if (start < length) add(slot, load(start, count), count);
            }
        }
    });
    if (row >= Rows::product(args)) return;
    if constexpr (KEEPS_STATISTICS) {
        go_to(0);
        if (thread % LANES == 0) Statistics::store(args, at, normalizer.statistics());
    }
    constexpr int EACH = WHOLE_RUNS ? RUN : 1;
    for (Index start = thread % LANES * EACH; start < length; start += LANES * EACH) {
        const int count = minimum<Index>(EACH, length - start);
        go_to(start);
        const auto run = X::load<EACH>(args, at, count);
        float s[EACH];
        UNROLL for (int i = 0; i < EACH; i++) s[i] = normalizer(run.get<float>(i));
        finish<Formula>(args, at, s, count);
    }
}
