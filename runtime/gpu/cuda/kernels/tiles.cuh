// What the Hopper kernels share: operand descriptors, and the way from accumulators to runs of channels.
//
// A warpgroup's product is 64 rows by N columns. Lane 4g + t of warp w holds rows 16w + g and 16w + g + 8, and
// columns 2t and 2t + 1 of every eight. The filters are packed in the order that makes those columns adjacent
// channels, so results go from registers to memory in runs, with no pass through shared memory:
//
//     channel    0 … RUN-1 │ RUN … │ 2 RUN … │ 3 RUN … ║ 4 RUN …
//     t              0     │   1   │    2    │    3    ║   0         one "group" of 4 RUN channels, then the next
#pragma once
#include "hopper.cuh"
#include "problem.cuh"

// Rows of WIDTH bytes, swizzled as TMA writes them. The pattern follows the address, so a matrix
// may start at any row of a buffer that is aligned to 1024 bytes, and at any 32 bytes of that row. Each
// eight rows start EIGHT_ROWS bytes after the eight before.
template <int WIDTH, int EIGHT_ROWS = 8 * WIDTH> DEVICE u64 swizzled(u32 address) {
    constexpr u64 MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    return (MODE << 30 | EIGHT_ROWS / 16) << 32 | (1 << 16 | address >> 4);
}

// A position in a ring of stages.
template <int STAGES> struct Ring {
    int stage = 0, parity = 0;

    static DEVICE Ring after(u32 advances) { return {int(advances % STAGES), int(advances / STAGES % 2)}; }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// The formula's per-channel operands for WIDTH channels from `first` on. The struct's tail keeps the four runs
// that a warp reads at once on different banks.
template <class F, int RUN, int WIDTH, int CHANNELS> struct FixedTable {
    struct alignas(16) Entry { typename F::template Fixed<RUN> run; } entries[WIDTH / RUN];

    DEVICE void load(const Args& args, int first, int thread, int threads) {
        for (int i = thread; i < WIDTH / RUN; i += threads) {
            Index at[Rows::COUNT + 1] = {};
            const int channel = at[Rows::COUNT] = first + i * RUN;
            entries[i].run.load(args, at, minimum(RUN, CHANNELS - channel));
        }
    }
};

// One of a thread's rows of the result. Its runs have RUN channels, and lie in tiles of WIDTH.
struct Row {
    Index at[Rows::COUNT + 1];
    bool inside;

    // `Grid` is `Rows`, or that with padding that is computed and dropped.
    DEVICE void locate(const Args& args, Index row) {
        Grid::split(args, row, at);
        inside = true;
        UNROLL for (int i = 0; i < Rows::COUNT; i++)
            if (i == 0 || Grid::Codes::at(i) != Rows::Codes::at(i)) inside &= at[i] < Rows::at(args, i);
    }

    // Moves to a run, and gives how much of it exists.
    template <int RUN, int WIDTH, int CHANNELS> DEVICE int seek(const Args& args, int channel) {
        at[Rows::COUNT] = channel;
        if (CHANNELS % WIDTH == 0) return inside ? RUN : 0;
        return !inside || channel >= CHANNELS ? 0 : run_length<RUN, Size<CHANNELS>>(args, channel);
    }

    // Starts to load a run's operands that vary by row, such as a residual.
    template <int RUN, int WIDTH, int CHANNELS, class Varying>
    DEVICE void prefetch(const Args& args, int channel, Varying& varying) {
        const int count = seek<RUN, WIDTH, CHANNELS>(args, channel);
        varying.load(args, at, count);
    }

    // The epilogue of a run.
    template <class F, int WIDTH, int CHANNELS, int RUN, class S, class Fixed, class Varying>
    DEVICE auto store(const Args& args, int channel, const S (&sums)[RUN], const Fixed& fixed, const Varying& varying) {
        const int count = seek<RUN, WIDTH, CHANNELS>(args, channel);
        return finish<F>(args, at, sums, count, fixed, varying);
    }
};

// The first of this thread's two rows, within its warpgroup's 64.
DEVICE int first_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

// The same in all lanes, and known to the compiler to be so.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <class S, int RUN> struct Run { S sums[RUN]; };

// One run of the upper or lower row, from a warpgroup's accumulators.
template <int RUN, class S, int N> DEVICE Run<S, RUN> run_of(const S (&sums)[N], int group, int half) {
    Run<S, RUN> run;
    UNROLL for (int i = 0; i < RUN; i++) run.sums[i] = sums[2 * group * RUN + i / 2 * 4 + 2 * half + i % 2];
    return run;
}

// An mma.sync on the `tile`-th eight columns of accumulators, which then lie as a warp's do in a wgmma.
template <class T, class S, int N> DEVICE void mma_at(S (&sums)[N], int tile, const u32 (&a)[4], const u32* b) {
    mma(T(), *(S(*)[4])(sums + 4 * tile), a, {b[0], b[1]});
}
