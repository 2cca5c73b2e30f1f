// Exact int8 attention, on the tensor cores of any GPU since Ampere. attention_tiles.cuh has the tiling.
//
// The weights depend on a row's largest score, so one sweep finds that, and a second scores the keys again:
//
//     sums that start at 2^24 - largest      as bits, these are the floats 2^24 - gap
//     one fma                                LEVEL_ROUNDER - level / 256
//     ex2 and a rounding                     a weight of 16 bits
//     high bytes · v, low bytes · v          two sums, each within i32 for 65,536 keys
//
// With KEEPS_SCORES a short row is scored only once, and stays in registers.
#include "attention_i8.cuh"

constexpr bool WHOLE_STEPS = Keys::is_multiple(32) && !KEY_MASK && !PACKED_KEYS;

// Row `lane` of a step then holds that lane's operands.
DEVICE void transpose_values(u8 (*rows)[V_PITCH]) {
    rearrange_values(rows, [&](int lane, int unit, Words<16> operands) { *(Words<16>*)&rows[lane][16 * unit] = operands; });
}

// Unsigned weights by signed values, over 32 keys or over 16.
DEVICE void mma_weights(int* d, const u32 (&a)[4], const u32* b) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma_weights(int* d, const u32 (&a)[2], const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

template <int TILES> DEVICE void add_values(const Walk& walk, int row, const Weights<TILES>& weights, Sums& sums) {
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
        const Words<16> v = *(const Words<16>*)&walk.shared.v[row + walk.lane][16 * unit];
        UNROLL for (int odd = 0; odd < 2; odd++) {
            mma_weights(sums.high + 8 * unit + 4 * odd, weights.high, v.words + 2 * odd);
            mma_weights(sums.low + 8 * unit + 4 * odd, weights.low, v.words + 2 * odd);
        }
    }
}

template <int TILES>
DEVICE void score_from(const Walk& walk, int row, const int (&starts)[2], int (&scores)[TILES][4]) {
    UNROLL for (int n = 0; n < 4 * TILES; n++) scores[n / 4][n % 4] = starts[n % 4 / 2];
    walk.score(row, scores, [](auto& d, auto& a, auto& b) { mma(i8{}, d, a, b); });
}

// Calls `use(step, scores)` for each step. Each of the lane's two queries has a number at which its scores start.
template <bool WITH_V, class Use> DEVICE void sweep_scores(const Walk& walk, const int (&starts)[2], Use use) {
    walk.sweep<WITH_V>([](auto rows) { transpose_values(rows); }, [&](auto step) {
        int scores[step.TILES][4];
        score_from(walk, step.row, starts, scores);
        use(step, scores);
    });
}

DEVICE void in_two_sweeps(const Walk& walk, float rate, Sums& sums) {
    constexpr int NO_SCORE = -(1 << 30);
    int top[2] = {NO_SCORE, NO_SCORE};
    sweep_scores<false>(walk, {0, 0}, [&](auto step, auto& scores) {
        UNROLL for (int n = 0; n < 4 * step.TILES; n++)
            top[n % 4 / 2] = max(top[n % 4 / 2], step.sees(n / 4, n % 4) ? scores[n / 4][n % 4] : NO_SCORE);
    });
    UNROLL for (int half = 0; half < 2; half++) top[half] = BITS_OF_2_24 - largest_of_query(top[half]);
    const float origin = LEVEL_ROUNDER - 16777216.f * rate;  // exact, as the rate is a multiple of 2^-32
    sweep_scores<true>(walk, top, [&](auto step, auto& scores) {
        Weights<step.TILES> weights;
        weights.find(sums.totals, [&](int tile, int i) {
            return step.sees(tile, i) ? fmaf(__int_as_float(scores[tile][i]), rate, origin) : 0.f;
        });
        add_values(walk, step.row, weights, sums);
    });
}

// The same, for scores that become floats as a mask is added to them.
DEVICE void with_added_mask(const Walk& walk, float scale, Sums& sums, float (&largest)[2]) {
    const auto biased = [&](auto& step, auto& scores, int tile, int i) {
        const float sum = (float)scores[tile][i] * scale + walk.mask_of(step.first_key, tile, i);
        return step.sees(tile, i) ? sum : minus_infinity();
    };
    sweep_scores<false>(walk, {0, 0}, [&](auto step, auto& scores) {
        UNROLL for (int n = 0; n < 4 * step.TILES; n++)
            largest[n % 4 / 2] = max_or_nan(largest[n % 4 / 2], biased(step, scores, n / 4, n % 4));
    });
    UNROLL for (int half = 0; half < 2; half++)
        largest[half] = over_query(largest[half], [](float a, float b) { return max_or_nan(a, b); });
    sweep_scores<true>(walk, {0, 0}, [&](auto step, auto& scores) {
        Weights<step.TILES> weights;
        weights.find(sums.totals, [&](int tile, int i) {
            return fmaf(biased(step, scores, tile, i) - shift_of(largest[i / 2]), LOG2_E, LEVEL_ROUNDER);
        });
        add_values(walk, step.row, weights, sums);
    });
}

// For rows so short that their scores stay in registers, as the bits of 1.5 * 2^23 + score. The rate must not be 0.
// Of the USED steps only the last may hide keys. With no branch, one step's arithmetic overlaps another's `mma`.
template <int USED> DEVICE void in_one_sweep(const Walk& walk, float rate, Sums& sums) {
    constexpr int CENTRE = 0x4b400000, HIDDEN = 0xff800000;
    int scores[USED][4][4], top[2] = {HIDDEN, HIDDEN};
    const u32 seen = walk.visible_in(0, USED - 1) >> 2 * walk.t;
    UNROLL for (int step = 0; step < USED; step++) {
        score_from(walk, 32 * step, {CENTRE, CENTRE}, scores[step]);
        UNROLL for (int n = 0; n < 16; n++) {
            int& score = scores[step][n / 4][n % 4];
            if (step == USED - 1 && !WHOLE_STEPS && !(seen >> (n / 4 * 8 + n % 2) & 1)) score = HIDDEN;
            top[n % 4 / 2] = max(top[n % 4 / 2], score);
        }
    }
    UNROLL for (int half = 0; half < 2; half++) top[half] = largest_of_query(top[half]);
    Weights<4> weights[USED];
    UNROLL for (int step = 0; step < USED; step++) {
        weights[step].find(sums.totals, [&](int tile, int i) {
            return fmaf(__int_as_float(scores[step][tile][i]) - __int_as_float(top[i / 2]), rate, LEVEL_ROUNDER);
        });
    }
    UNROLL for (int step = 0; step < USED; step++) add_values(walk, 32 * step, weights[step], sums);
    sums.fold();
}

template <int MOST> DEVICE void in_one_sweep_of(int used, const Walk& walk, float rate, Sums& sums) {
    if (used == MOST) in_one_sweep<MOST>(walk, rate, sums);
    else if constexpr (MOST > 1) in_one_sweep_of<MOST - 1>(used, walk, rate, sums);
}

// A mask with holes, or with padding on the left, takes two sweeps.
DEVICE void keeping_scores(const Walk& walk, float rate, Sums& sums) {
    int used = (walk.keys + 31) / 32;
    if constexpr (KEY_MASK) {
        const u32 visible = walk.lane < STEPS ? walk.shared.visible[walk.lane] : 0;
        used = 32 - __clz(__ballot_sync(~0u, visible));
        if (__any_sync(~0u, walk.lane < used - 1 && ~visible)) return in_two_sweeps(walk, rate, sums), sums.fold();
    }
    in_one_sweep_of<STEPS>(used, walk, rate, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_i8(const __grid_constant__ Args args) {
    await_inputs();
    Walk walk(args, place_of_block(args));
    const auto scales = scales_of(args, walk.head);
    walk.run([](auto rows) { transpose_values(rows); }, [&](auto next) {
        Sums sums = {};
        float largest[2] = {minus_infinity(), minus_infinity()};
        if constexpr (ADDITIVE) with_added_mask(walk, scales.get<float>(0), sums, largest);
        else if constexpr (KEEPS_SCORES) keeping_scores(walk, scales.get<float>(1), sums);
        else in_two_sweeps(walk, scales.get<float>(1), sums);
        const Index first = next();
        sums.invert_totals(largest);
        sums.finish(walk, first);
    });
}
