// Up to three 1×1 convs in one pass over the pixels, on mma.sync: a residual block's end, and the next one's start.
//
//     side ──► Side ──┐ (residual, never stored)
//                     ▼
//        x ─────────► Formula ──┬──► stored
//                               └──► Next ──► stored          (reads registers, not memory)
//
// A warp keeps SLABS × 16 pixels in registers, and goes through the middle conv's filters 64 at a time, while the
// weights of all three pass through a ring of STAGES. Lane 4g + t holds bytes 16t to 16t + 15 of every 64 of a pixel,
// whether they were loaded or are results. The weights are packed to match, so either is a first operand as it stands.
#include "tiles.cuh"

constexpr int RUN = 16, CHUNKS = CHANNELS / 64, ROWS = 2 * SLABS;
constexpr int X_STEPS = (X_CHANNELS + 63) / 64, SIDE_STEPS = (SIDE_CHANNELS + 63) / 64;
constexpr int STAGE_UNITS = (X_STEPS + SIDE_STEPS) * 256 + NEXT_WIDTH * 4;
using Pixels = Pack<i8, RUN>[ROWS];

struct Shared {
    Words<16> stages[STAGES][STAGE_UNITS];  // Side's weights, the middle's and Next's
    FixedTable<Formula, RUN, CHANNELS, CHANNELS> fixed;
    FixedTable<Side, RUN, SIDE_STEPS ? CHANNELS : RUN, CHANNELS> side_fixed;
    FixedTable<Next, NEXT_RUN, NEXT_WIDTH ? NEXT_WIDTH : NEXT_RUN, NEXT_CHANNELS> next_fixed;
};
static_assert(sizeof(Shared) <= SHARED);

DEVICE void request(const Args& args, Shared& shared, int chunk) {
    const Words<16>* from = (const Words<16>*)args.pointers[0] + chunk * STAGE_UNITS + threadIdx.x;
    UNROLL for (int i = 0; i < STAGE_UNITS; i += THREADS) {
        const bool exists = i + THREADS <= STAGE_UNITS || i + threadIdx.x < STAGE_UNITS;
        cp_async_if(exists & chunk < CHUNKS, shared.stages[(u32)chunk % STAGES] + i + threadIdx.x, from + i);
    }
    cp_async_commit();
}

// Adds 64 terms to the sums of N / 4 tiles of 8 filters, and moves past their weights.
template <int N> DEVICE void multiply(int (&sums)[SLABS][N], const Pixels& pixels, const Words<16>*& weights) {
    UNROLL for (int k = 0; k < 4; k += 2) {
        UNROLL for (int j = 0; j < N / 4; j += 2, weights += 32) {
            const Words<16> b = *weights;
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                const u32 *upper = pixels[2 * slab].words + k, *lower = pixels[2 * slab + 1].words + k;
                const u32 a[4] = {upper[0], lower[0], upper[1], lower[1]};
                mma_at<i8>(sums[slab], j, a, b.words), mma_at<i8>(sums[slab], j + 1, a, b.words + 2);
            }
        }
    }
}

template <class Image, int COUNT, int STEPS>
DEVICE void load(const Args& args, Row (&rows)[ROWS], Pixels (&pixels)[STEPS]) {
    UNROLL for (int i = 0; i < (COUNT ? STEPS * ROWS : 0); i++) {
        const int count = rows[i % ROWS].seek<RUN, 64, COUNT>(args, i / ROWS * 64 + threadIdx.x % 4 * RUN);
        pixels[i / ROWS][i % ROWS] = Image::template load<RUN>(args, rows[i % ROWS].at, count);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) mma_chain(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int lane = threadIdx.x % 32, t = lane % 4;
    const Index top = ((Index)block_index(args) * (THREADS / 32) + threadIdx.x / 32) * SLABS * 16 + lane / 4;
    UNROLL for (int chunk = 0; chunk < STAGES - 1; chunk++) request(args, shared, chunk);
    Row rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r].locate(args, top + 8 * r);
    await_inputs();
    Pixels x[X_STEPS], side[maximum(SIDE_STEPS, 1)];
    load<X, X_CHANNELS>(args, rows, x);
    load<SideX, SIDE_CHANNELS>(args, rows, side);
    // A stored residual is loaded AHEAD chunks early.
    Formula::Varying<RUN> varying[AHEAD][ROWS];
    const auto load_residual = [&](int slot, int chunk) {
        UNROLL for (int r = 0; r < ROWS && !SIDE_STEPS; r++) {
            const int count = rows[r].seek<RUN, 64, CHANNELS>(args, chunk * 64 + t * RUN);
            varying[slot][r].load(args, rows[r].at, chunk < CHUNKS ? count : 0);
        }
    };
    UNROLL for (int chunk = 0; chunk < AHEAD; chunk++) load_residual(chunk, chunk);
    shared.fixed.load(args, 0, threadIdx.x, THREADS);
    if (SIDE_STEPS) shared.side_fixed.load(args, 0, threadIdx.x, THREADS);
    if (NEXT_WIDTH) shared.next_fixed.load(args, 0, threadIdx.x, THREADS);

    int next_sums[SLABS][NEXT_WIDTH ? NEXT_WIDTH / 2 : 8] = {};
#pragma unroll 1
    for (int first = 0; first < CHUNKS; first += AHEAD) {
        UNROLL for (int slot = 0; slot < AHEAD; slot++) {
            const int chunk = first + slot;
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            request(args, shared, chunk + STAGES - 1);
            const Words<16>* weights = shared.stages[(u32)chunk % STAGES] + lane;
            if constexpr (SIDE_STEPS) {
                int sums[SLABS][32] = {};
                UNROLL for (int step = 0; step < SIDE_STEPS; step++) multiply(sums, side[step], weights);
                const auto fixed = shared.side_fixed.entries[4 * chunk + t];
                UNROLL for (int r = 0; r < ROWS; r++)
                    varying[slot][r].set_first(
                        evaluate<Side>(args, run_of<RUN>(sums[r / 2], 0, r % 2).sums, fixed.run, Side::Varying<RUN>{}));
            }
            int sums[SLABS][32] = {};
            UNROLL for (int step = 0; step < X_STEPS; step++) multiply(sums, x[step], weights);
            const auto fixed = shared.fixed.entries[4 * chunk + t];
            Results<Formula, RUN> runs[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) {
                runs[r] = evaluate<Formula>(args, run_of<RUN>(sums[r / 2], 0, r % 2).sums, fixed.run, varying[slot][r]);
                const int count = rows[r].seek<RUN, 64, CHANNELS>(args, chunk * 64 + t * RUN);
                if (STORES_MIDDLE) Formula::Y::store(args, rows[r].at, runs[r], count);
            }
            if (AHEAD < CHUNKS) load_residual(slot, chunk + AHEAD);
            if constexpr (NEXT_WIDTH) multiply(next_sums, (const Pixels&)runs, weights);
        }
    }
    UNROLL for (int i = 0; i < NEXT_WIDTH / (4 * NEXT_RUN); i++) {
        const auto fixed = shared.next_fixed.entries[4 * i + t];
        UNROLL for (int r = 0; r < ROWS; r++)
            rows[r].store<Next, maximum(NEXT_WIDTH, 1), NEXT_CHANNELS>(
                args, (4 * i + t) * NEXT_RUN, run_of<NEXT_RUN>(next_sums[r / 2], i, r % 2).sums, fixed.run,
                Next::Varying<NEXT_RUN>{});
    }
}
