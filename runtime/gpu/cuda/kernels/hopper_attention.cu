// Exact int8 attention on wgmma, for heads whose keys all fit in shared memory. attention_i8.cu has the arithmetic.
//
// The four warps of a warpgroup take 64 queries together, and share each reading of k and v. q and the weights are
// wgmma's first operand, from registers. k and v lie as its 8 × 16-byte core matrices, with no swizzle:
//
//     k    [16-byte unit of a head][key]            so one wgmma scores any number of keys
//     v    [step][16 keys][8 channels]              transposed as it arrives
//
// A wgmma may read past the last key, into scores that are hidden or never used.
// Nothing is in flight where a loop turns. While one warpgroup waits for its products, the others make weights.
#include "attention_i8.cuh"

// As a score, it stays hugely negative when it is moved by up to 2^22 and read as the float 2^24 - gap.
constexpr int HIDDEN = 0xff000000 - BITS_OF_2_24;
static_assert(HIDDEN < -(1 << 23));

DEVICE void transpose_values(u8 (*rows)[V_PITCH]) {
    rearrange_values(rows, [&](int lane, int unit, Words<16> operands) {
        UNROLL for (int i = 0; i < 4; i++)
            ((u32*)rows)[(i % 2 * 2 * UNITS + 2 * unit + i / 2) * 32 + lane] = operands.words[i];
    });
}

// The descriptors of a step's k and v.
struct Operands {
    u64 k, v;

    static DEVICE Operands of(const Shared& shared) {
        return {unswizzled(shared_address(shared.k), K_UNIT_PITCH), unswizzled(shared_address(shared.v), 256 * UNITS)};
    }

    DEVICE Operands after(int steps) const { return {advanced(k, 16 * 32 * steps), advanced(v, 32 * V_PITCH * steps)}; }

    template <int N> DEVICE void start_scores(const Walk& walk, int (&scores)[N]) const {
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            wgmma(scores, walk.q[slice], advanced(k, 2 * slice * K_UNIT_PITCH), slice);
    }
};

template <class... Results> DEVICE void await_products(Results&... results) {
    wgmma_wait<0>();
    (pin(results), ...);
}

template <int N> DEVICE void score(const Walk& walk, Operands at, int (&scores)[N]) {
    wgmma_fence();
    at.start_scores(walk, scores);
    wgmma_commit();
    await_products(scores);
}

// Which steps hold keys: `whole` with none hidden come first, and there is none after `used`.
struct Extent {
    int whole, used;

    DEVICE Extent(const Walk& walk) : whole(walk.keys / 32), used((walk.keys + 31) / 32) {
        if constexpr (KEY_MASK) {
            const u32 visible = walk.lane < STEPS ? walk.shared.visible[walk.lane] : 0;
            whole = __clz(__brev(__ballot_sync(~0u, ~visible))), used = 32 - __clz(__ballot_sync(~0u, visible));
        }
    }
};

// Of a step's 16 scores, from `scores[first]` on. It says whether any key is left.
template <bool PARTIAL, int N> DEVICE bool hide(const Walk& walk, int step, int (&scores)[N], int first) {
    if constexpr (!PARTIAL) return true;
    const u32 visible = step < STEPS ? walk.visible_in(0, step) : 0;
    if (visible && ~visible) {
        UNROLL for (int n = 0; n < 16; n++)
            if (!(visible >> 2 * walk.t >> (n / 4 * 8 + n % 2) & 1)) scores[first + n] = HIDDEN;
    }
    return visible;
}

template <bool PARTIAL, int N> DEVICE void find_largest(const Walk& walk, int step, int (&scores)[N], int (&top)[2]) {
    UNROLL for (int first = 0; first < N; first += 16) {
        if (!hide<PARTIAL>(walk, step + first / 16, scores, first)) continue;
        UNROLL for (int n = 0; n < 16; n++) top[n % 4 / 2] = max(top[n % 4 / 2], scores[first + n]);
    }
}

struct Weigher {
    float rate, origin;
    int shifts[2];

    DEVICE Weigher(float rate, const int (&top)[2]) : rate(rate), origin(LEVEL_ROUNDER - 16777216.f * rate) {
        UNROLL for (int half = 0; half < 2; half++) shifts[half] = BITS_OF_2_24 - largest_of_query(top[half]);
    }

    template <int N> DEVICE void weigh(const int (&scores)[N], int first, Weights<4>& weights, Sums& sums) const {
        weights.find(sums.totals, [&](int tile, int i) {
            return fmaf(__int_as_float(scores[first + 4 * tile + i] + shifts[i / 2]), rate, origin);
        });
    }
};

// It calls `release` once it has no more use for q, so that the next tile's arrives meanwhile.
template <bool PARTIAL, class Release>
DEVICE void in_one_sweep(const Walk& walk, float rate, Sums& sums, Release release) {
    const Operands at = Operands::of(walk.shared);
    int scores[16 * STEPS], top[2] = {HIDDEN, HIDDEN};
    score(walk, at, scores);
    release();
    find_largest<PARTIAL>(walk, 0, scores, top);
    const Weigher weigher(rate, top);
    Weights<4> weights[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++) {
        if (!PARTIAL || walk.visible_in(0, step)) weigher.weigh(scores, 16 * step, weights[step], sums);
        else weights[step] = {};
    }
    // The high bytes' sums, times 256, are where the low ones' start. That takes half the registers.
    UNROLL for (int high = 1; high >= 0; high--) {
        wgmma_fence();
        UNROLL for (int step = 0; step < STEPS; step++)
            wgmma_u8(sums.low, high ? weights[step].high : weights[step].low, at.after(step).v, step || !high);
        wgmma_commit();
        if (high) sums.invert_totals();
        await_products(sums.low);
        UNROLL for (int n = 0; n < 8 * UNITS * high; n++) sums.low[n] *= 256;
    }
}

// Weighs a step, whose products then go with the scores of the next. The FIRST sets the sums.
template <bool PARTIAL, bool FIRST = false>
DEVICE void add_step(const Walk& walk, const Weigher& weigher, int step, Operands& at, int (&scores)[16], Sums& sums) {
    Weights<4> weights = {};
    if (hide<PARTIAL>(walk, step, scores, 0)) weigher.weigh(scores, 0, weights, sums);
    wgmma_fence();
    at.after(1).start_scores(walk, scores);
    wgmma_u8(sums.high, weights.high, at.v, !FIRST);
    wgmma_u8(sums.low, weights.low, at.v, !FIRST);
    wgmma_commit();
    at = at.after(1);
    await_products(scores, sums.high, sums.low);
}

DEVICE void in_two_sweeps(const Walk& walk, Extent extent, float rate, Sums& sums) {
    Operands at = Operands::of(walk.shared);
    int top[2] = {HIDDEN, HIDDEN}, step = 0, many[64], scores[16];
    _Pragma("unroll 1") for (; step + 4 <= extent.whole; step += 4)
        score(walk, at.after(step), many), find_largest<false>(walk, step, many, top);
    _Pragma("unroll 1") for (; step < extent.used; step += 4)
        score(walk, at.after(step), many), find_largest<true>(walk, step, many, top);
    const Weigher weigher(rate, top);
    score(walk, at, scores);
    add_step<true, true>(walk, weigher, 0, at, scores, sums);
    _Pragma("unroll 1") for (step = 1; step < extent.whole; step++) add_step<false>(walk, weigher, step, at, scores, sums);
    _Pragma("unroll 1") for (; step < extent.used; step++) add_step<true>(walk, weigher, step, at, scores, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) hopper_attention(const __grid_constant__ Args args) {
    await_inputs();
    Walk walk(args, place_of_block(args));
    const float rate = scales_of(args, walk.head).get<float>(1);
    walk.run([](auto rows) { transpose_values(rows); }, [&](auto next) {
        Sums sums;
        sums.totals[0] = sums.totals[1] = 0;
        Index first;
        const auto release = [&] { first = next(); };
        const Extent extent(walk);
        if constexpr (!KEEPS_SCORES) in_two_sweeps(walk, extent, rate, sums), release(), sums.invert_totals();
        else if (extent.whole == STEPS) in_one_sweep<false>(walk, rate, sums, release);
        else in_one_sweep<true>(walk, rate, sums, release);
        sums.finish(walk, first);
    });
}
