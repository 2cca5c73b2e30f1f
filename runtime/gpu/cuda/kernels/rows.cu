// Several steps that work row by row on one shape: pointwise steps, norms, and scales found at run time.
//
// LANES threads hold a row in registers, as CHUNKS runs each. With 4 lanes:
//
//     columns   0-7    8-15   16-23  24-31 | 32-39  40-47  48-55  56-63 | …
//     lane      0      1      2      3     | 0      1      2      3     |
//     chunk     0                          | 1                          |
//
// The launcher writes `steps`, which calls the methods of a Row. Each result is rounded to its dtype as if it
// were stored. All stores come last, so a result may overwrite an input.
#include "problem.cuh"
#include "row_sums.cuh"
#include "scales.cuh"

template <class T> struct Held { Pack<T, RUN> runs[CHUNKS]; };
struct Values {
    float runs[CHUNKS][RUN];
    Pack<f32, 4> statistics;  // if a norm made them
};
struct Scales { float of_run[CHUNKS]; };
// A constant row of f32, as [CHUNKS, 2, LANES, RUN / 2], so that each of a warp's loads is of adjacent bytes.
template <class X> struct Interleaved {};

struct Row {
    const Args& args;
    Index at[Rows::COUNT + 1];
    int lane;
    bool is_spare;

    // Awaits the inputs, and says whether the block has a row that matters.
    DEVICE bool start() const { return await_inputs(), Live::has(args, (Index)block_index(args) * (THREADS / LANES)); }

    template <class X> DEVICE auto load(X x) {
        Held<decltype(element_of(x))> held;
        UNROLL for (int c = 0; c < CHUNKS; c++) held.runs[c] = run(x, c);
        return held;
    }

    template <class X> DEVICE Interleaved<X> interleaved(X) { return {}; }

    template <class Y, class T> DEVICE void store(Y, const Held<T>& held) {
        UNROLL for (int c = 0; c < CHUNKS; c++)
            if (!is_spare) Y::store(args, place(column(c)), held.runs[c], count(c));
    }

    template <int BLOCK, class Y> DEVICE void store_scales(Y, const Scales& scales) {
        UNROLL for (int c = 0; c < (BLOCK ? CHUNKS : 1); c++) {
            const Pack<f32, 1> scale = {{__float_as_uint(scales.of_run[c])}};
            if (!is_spare && count(c) > 0 && lane % (BLOCK ? BLOCK / RUN : LANES) == 0)
                Y::store(args, place(column(c) / maximum(BLOCK, 1)), scale);
        }
    }

    template <class Y> DEVICE void store_statistics(Y, const Values& normalized) {
        if (!is_spare && lane == 0) Y::store(args, place(0), normalized.statistics);
    }

    // The formula takes every operand as a run of f32.
    template <class F, class... Operands> DEVICE auto finish(F, const Values& s, const Operands&... operands) {
        Held<typename F::Y::Element> held;
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            typename F::template Varying<RUN> runs;
            fill(runs, c, operands...);
            held.runs[c] = evaluate<F>(args, s.runs[c], {}, runs);
        }
        return held;
    }

    DEVICE Values no_head() { return {}; }

    template <bool CENTRED, class X> DEVICE Values normalized(const X& source, u32 eps_bits) {
        Held<f32> x;  // converted once
        UNROLL for (int c = 0; c < CHUNKS; c++) x.runs[c] = floats(source, c);
        Normalizer<CENTRED> normalizer;
        normalizer.template measure<LANES, CHUNKS>(Columns::of(args), __uint_as_float(eps_bits), [&](auto add) {
            UNROLL for (int c = 0; c < CHUNKS; c++) add(c, run(x, c), count(c));
        });
        Values values = mapped(x, [&](float value, int) { return normalizer(value); });
        values.statistics = normalizer.statistics();
        return values;
    }

    template <int BLOCK, class X> DEVICE Scales scales(const X& x) {
        float peaks[CHUNKS];
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            float sizes[RUN];
            UNROLL for (int i = 0; i < RUN; i++) sizes[i] = i < count(c) ? fabsf(run(x, c).template get<float>(i)) : 0.f;
            peaks[c] = folded(sizes, Max());
        }
        float peak[1];
        if constexpr (BLOCK) across_lanes<BLOCK / RUN>(peaks, Max());
        else peak[0] = folded(peaks, Max()), across_lanes<LANES>(peak, Max());
        Scales scales;
        UNROLL for (int c = 0; c < CHUNKS; c++) scales.of_run[c] = scale_of_peak(BLOCK ? peaks[c] : peak[0]);
        return scales;
    }

    template <bool DIVIDES, class X> DEVICE Values rescaled(const X& x, Scales scales) {
        if constexpr (DIVIDES) UNROLL for (int c = 0; c < CHUNKS; c++) scales.of_run[c] = inverse_of_scale(scales.of_run[c]);
        return mapped(x, [&](float value, int c) { return value * scales.of_run[c]; });
    }

    DEVICE int column(int c) const { return (c * LANES + lane) * RUN; }

    // How many elements of a run lie in the row. It may be negative.
    DEVICE int count(int c) const {
        if ((c + 1) * LANES * RUN <= Columns::FIXED) return RUN;
        const int left = Columns::of(args) - column(c);
        return Columns::is_multiple(RUN) ? (left > 0 ? RUN : 0) : minimum(left, RUN);
    }

    DEVICE const Index* place(int column) { return at[Rows::COUNT] = column, at; }

    template <class X> static DEVICE typename X::Element element_of(X);
    template <class X> static DEVICE f32 element_of(Interleaved<X>);

    // A run of an operand, which is in memory or is held.
    template <class X> DEVICE auto run(X, int c) { return X::template load<RUN>(args, place(column(c)), count(c)); }
    template <class T> DEVICE auto run(const Held<T>& held, int c) { return held.runs[c]; }

    template <class X> DEVICE auto run(Interleaved<X>, int c) {
        Pack<f32, RUN> run;
        UNROLL for (int half = 0; half < 2; half++) {
            const Index index[] = {c, half, lane, 0};
            const auto part = X::template load<RUN / 2>(args, index);
            UNROLL for (int i = 0; i < RUN / 2; i++) run.words[half * RUN / 2 + i] = part.words[i];
        }
        return run;
    }

    DEVICE auto run(const Scales& scales, int c) {
        Pack<f32, RUN> run;
        UNROLL for (int i = 0; i < RUN; i++) run.words[i] = __float_as_uint(scales.of_run[c]);
        return run;
    }

    template <class X, class F> DEVICE Values mapped(const X& x, F function) {
        Values values;
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            const auto elements = run(x, c);
            UNROLL for (int i = 0; i < RUN; i++) values.runs[c][i] = function(elements.template get<float>(i), c);
        }
        return values;
    }

    template <class X> DEVICE Pack<f32, RUN> floats(const X& x, int c) {
        const auto elements = run(x, c);
        Pack<f32, RUN> wide;
        UNROLL for (int i = 0; i < RUN; i++) wide.words[i] = __float_as_uint(elements.template get<float>(i));
        return wide;
    }

    template <class R> DEVICE void fill(R&, int) {}

    template <class R, class X, class... Rest> DEVICE void fill(R& runs, int c, const X& x, const Rest&... rest) {
        runs.first = floats(x, c);
        fill(runs.rest, c, rest...);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) rows(const __grid_constant__ Args args) {
    const Index index = (Index)block_index(args) * (THREADS / LANES) + threadIdx.x / LANES;
    Row row = {args, {}, (int)(threadIdx.x % LANES), index >= Rows::product(args)};
    Rows::split(args, minimum<Index>(index, Rows::product(args) - 1), row.at);
    steps(row);
}
