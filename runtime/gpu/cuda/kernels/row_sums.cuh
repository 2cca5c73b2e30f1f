// Sums over a row that LANES neighbouring threads share, in the order that `steps.Norm` states.
//
// Thread t has the runs t, t + LANES, t + 2 LANES, … so the upper half of the slots meets the lower half
// first within each thread, then between warps, and last within a warp.
#pragma once
#include "values.cuh"

constexpr int RUN = 8;

struct Add { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return op_max(a, b); } };

// Of `term(0)` to `term(RUN - 1)`, of which the first `count` lie in the row.
template <class F> DEVICE float run_sum(int count, F term) {
    float v[RUN];
    UNROLL for (int i = 0; i < RUN; i++) v[i] = i < count ? term(i) : -0.f;
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

// Joins the upper half of `v` to the lower half, until one is left.
template <int N, class Join> DEVICE float folded(float (&v)[N], Join join) {
    UNROLL for (int half = 16; half; half /= 2)
        UNROLL for (int i = 0; i < half && i + half < N; i++) v[i] = join(v[i], v[i + half]);
    static_assert(N <= 32);
    return v[0];
}

// Joins each of the N values over LANES threads, and gives every one of them the results. All of a block's
// threads must call it.
template <int LANES, int N, class Join> DEVICE void across_lanes(float (&v)[N], Join join) {
    if constexpr (LANES > 32) {
        __shared__ float shared[N][THREADS];
        __syncthreads();
        UNROLL for (int i = 0; i < N; i++) shared[i][threadIdx.x] = v[i];
        __syncthreads();
        UNROLL for (int i = 0; i < N; i++) {
            float warps[LANES / 32];
            UNROLL for (int w = 0; w < LANES / 32; w++) warps[w] = shared[i][(threadIdx.x & ~(LANES - 32)) + 32 * w];
            v[i] = folded(warps, join);
        }
    }
    UNROLL for (int half = minimum(LANES, 32) / 2; half; half /= 2)
        UNROLL for (int i = 0; i < N; i++) v[i] = join(v[i], __shfl_xor_sync(~0u, v[i], half));
}

// What makes `s` of an element of a row.
template <bool CENTRED> struct Normalizer {
    float mean = 0, rest = 0, gain;

    // `each(add)` calls `add(slot, run, count)` for this thread's runs, in order. It has SLOTS slots.
    template <int LANES, int SLOTS, class Each> DEVICE void measure(float length, float eps, Each each) {
        float firsts[SLOTS], squares[SLOTS];
        if constexpr (CENTRED) {
            UNROLL for (int i = 0; i < SLOTS; i++) firsts[i] = -0.f;
            each([&](int slot, const auto& run, int count) {
                firsts[slot] += run_sum(count, [&](int i) { return run.template get<float>(i); });
            });
            float total[1] = {folded(firsts, Add())};
            across_lanes<LANES>(total, Add());
            mean = total[0] / length;
        }
        UNROLL for (int i = 0; i < SLOTS; i++) firsts[i] = squares[i] = -0.f;
        each([&](int slot, const auto& run, int count) {
            const auto d = [&](int i) { return run.template get<float>(i) - mean; };
            firsts[slot] += run_sum(count, d);
            squares[slot] += run_sum(count, [&](int i) { return d(i) * d(i); });
        });
        float totals[1 + CENTRED] = {folded(squares, Add())};
        if constexpr (CENTRED) totals[1] = folded(firsts, Add());
        across_lanes<LANES>(totals, Add());
        float variance = totals[0] / length;
        if constexpr (CENTRED) {
            rest = totals[1] / length;
            variance = op_max(variance - rest * rest, 0.f);
        }
        gain = 1.f / sqrtf(variance + eps);
    }

    // As `problem/residuals.py` reads them.
    DEVICE Pack<f32, 4> statistics() const { return Pack<f32, 4>::of({mean, rest, gain, 0.f}); }

    DEVICE float operator()(float x) const { return (x - mean - rest) * gain; }
};
