// Pads and resizes. Axes are in the order of the result's memory, and a thread takes one run of the last.
// RUN is 1 unless that axis is the same in the source, as the channels of an image are. A linear resize takes
// that run in each of ROWS rows of its first blended axis, and keeps the two source rows that they lie between.
//
// Index o of a `Moved` axis lies at (Slope * o + Start) / Parts in the source:
//
//     pixel             pixel + 1
//       |------- rest ----->o   |        the `Blended` axes weigh both pixels; the others take the first
//       |<------- Parts ------->|
#include "problem.cuh"

constexpr int RANK = Work::COUNT;
enum { CONSTANT, REFLECT, EDGE, WRAP };

DEVICE Index modulo(Index a, Index period) { return (a % period + period) % period; }

// Brings a position inside an axis whose last one is `last`.
DEVICE Index folded(Index place, Index last) {
    if (BEYOND == WRAP) return modulo(place, last + 1);
    if (BEYOND != REFLECT) return maximum<Index>(minimum(place, last), 0);
    place = modulo(place, maximum<Index>(2 * last, 1));
    return place <= last ? place : 2 * last - place;
}

// Where index `at` of an axis lies in the source. Gives whether that is inside it.
DEVICE bool trace(const Args& args, int axis, Index at, Index& from, Index& rest) {
    const Index parts = Parts::at(args, axis), last = ((Index)Shape::at(args, axis) - 1) * parts;
    const Index place = at * (Index)Slope::at(args, axis) + (Index)Start::at(args, axis);
    const Index held = folded(place, last);
    from = held / parts, rest = held % parts;
    return BEYOND != CONSTANT || (place >= 0 && place <= last);
}

// `s` may be `low`.
template <class V> DEVICE void blend(Index parts, Index rest, const V (&low)[RUN], const V (&high)[RUN], V (&s)[RUN]) {
    const float first = rest ? (float)(parts - rest) / (float)parts : 0.5f;
    const float second = rest ? (float)rest / (float)parts : 0.5f;
    UNROLL for (int i = 0; i < RUN; i++) s[i] = parts == 1 ? low[i] : fmaf(high[i], second, low[i] * first);
}

// The head's values, blended over the axes from LEVEL on. `from` is left as it was.
template <int LEVEL, class V>
DEVICE void sample(const Args& args, Index* from, const Index* rests, int count, V (&s)[RUN]) {
    if constexpr (LEVEL >= Blended::COUNT) {
        const auto run = X::load<RUN>(args, from, count);
        UNROLL for (int i = 0; i < RUN; i++) s[i] = run.template get<V>(i);
    } else {
        constexpr int AXIS = Blended::at(LEVEL);
        V next[RUN];
        sample<LEVEL + 1>(args, from, rests, count, s);
        from[AXIS] += rests[AXIS] > 0;
        sample<LEVEL + 1>(args, from, rests, count, next);
        from[AXIS] -= rests[AXIS] > 0;
        blend(Parts::at(args, AXIS), rests[AXIS], s, next, s);
    }
}

template <class F> DEVICE void walk_down(const Args& args, Index* at, Index* from, Index* rests, int count) {
    constexpr int AXIS = Blended::at(0);
    typename F::Value low[RUN], high[RUN] = {}, s[RUN];
    Index low_row = -1, high_row = -1;
    const Index end = minimum<Index>(at[AXIS] + ROWS, Counts::at(args, AXIS));
    const auto fetch = [&](Index wanted, Index& row, auto& values, Index other_row, const auto& others) {
        if (wanted == row) return;
        from[AXIS] = row = wanted;
        if (wanted != other_row) return sample<1>(args, from, rests, count, values);
        UNROLL for (int i = 0; i < RUN; i++) values[i] = others[i];
    };
#pragma unroll 1
    for (; at[AXIS] < end; at[AXIS]++) {
        Index row, rest;
        trace(args, AXIS, at[AXIS], row, rest);
        fetch(row, low_row, low, high_row, high);
        fetch(row + (rest > 0), high_row, high, low_row, low);
        blend(Parts::at(args, AXIS), rest, low, high, s);
        finish<F>(args, at, s, count);
    }
}

// A template, so that it is compiled only where the two tensors have one dtype.
template <class Y>
DEVICE void copy_or_fill(const Args& args, const Index* at, const Index* from, bool inside, int count) {
    Pack<X::Element, RUN> run = {};
    UNROLL for (int i = 0; i < RUN; i++) run.set_bits(i, FILL_BITS);
    if (inside) run = X::load<RUN>(args, from, count);
    Y::store(args, at, run, count);
}

extern "C" __global__ void __launch_bounds__(THREADS) resample(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index(args);
    if (thread >= Work::product(args)) return;
    Index at[RANK], from[RANK], rests[RANK];
    Work::split(args, thread, at);
    const int count = run_length<RUN, Columns>(args, at[RANK - 1] *= RUN);
    if constexpr (ROWS > 1) at[Blended::at(0)] *= ROWS;
    bool inside = true;
    UNROLL for (int i = 0; i < RANK; i++) {
        from[i] = at[i], rests[i] = 0;
        if (Moved::at(i)) inside &= trace(args, i, at[i], from[i], rests[i]);
    }
    if constexpr (COPY) {
        copy_or_fill<Formula::Y>(args, at, from, inside, count);
    } else if constexpr (ROWS > 1) {
        walk_down<Formula>(args, at, from, rests, count);
    } else {
        Formula::Value s[RUN];
        sample<0>(args, from, rests, count, s);
        finish<Formula>(args, at, s, count);
    }
}
