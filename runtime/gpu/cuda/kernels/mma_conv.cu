// A conv or matmul with constant weights, as an implicit GEMM on mma.sync. It may have block scales, and may make them.
//
// A block has one tile, and each of its warps a part of that. All threads fill a ring of STAGES by cp.async, each with
// DEPTH bytes of the sum. Several blocks share a multiprocessor, so one's epilogue overlaps another's products.
//
//                    ACROSS × WIDTH               A stage's rows are swizzled for ldmatrix. Its weights are
//                 ┌────────┬────────┐             packed as the lanes hold them: [32 bytes of the sum,
//      SLABS × 16 │ warp 0 │ warp 1 │             16 columns, lane, 16 bytes]. Filters are in the order of
//                 ├────────┼────────┤ DOWN        tiles.cuh, so that results go from registers to memory.
//      SLABS × 16 │ warp 2 │ warp 3 │
//                 └────────┴────────┘
#include "mma.cuh"
#include "tile_scales.cuh"

constexpr int TILE_HEIGHT = DOWN * SLABS * 16, TILE_WIDTH = ACROSS * WIDTH, RUNS = WIDTH / (4 * RUN);
constexpr int UNITS = DEPTH / 16, SLICES = DEPTH / 32, STEPS = (SUMMED_UNITS + UNITS - 1) / UNITS;
constexpr int ROWS_A_PASS = THREADS / UNITS, PASSES = TILE_HEIGHT / ROWS_A_PASS;
constexpr int COPYING_SLICES = STAGES > 2 ? SLICES - 1 : 1;  // over which a step's copies are spread
static_assert(TILE_HEIGHT % ROWS_A_PASS == 0 && ROWS_A_PASS % 8 == 0 && STAGES <= STEPS && (STAGES > 1 || STEPS == 1));
using Tile = Columns<TILE_WIDTH>;

struct Shared {
    struct alignas(128) Stage {
        Words<16> rows[TILE_HEIGHT][UNITS], weights[SLICES][2 * TILE_WIDTH];
    } stages[STAGES];
    FixedTable<Formula, RUN, TILE_WIDTH, CHANNELS> fixed;
    float peaks[PEAK_SHARERS > 1 ? TILE_HEIGHT : 1][PEAK_SHARERS];
};
static_assert(sizeof(Shared) <= SHARED);

// Where a row keeps a unit, so that any eight rows in turn have it on different banks.
DEVICE int swizzle(int row, int unit) { return unit ^ row / (8 / UNITS) % UNITS; }

// A thread copies the same unit of every ROWS_A_PASS-th row.
struct Copier {
    static constexpr int WEIGHT_UNITS = 2 * TILE_WIDTH;  // in a slice
    static constexpr i64 PITCH = (i64)Tile::COUNT * WEIGHT_UNITS;
    static constexpr bool BY_SLICES = THREADS % WEIGHT_UNITS == 0;  // a pass takes whole slices
    const int row = threadIdx.x / UNITS, column = threadIdx.x % UNITS;
    Window windows[PASSES];
    const Words<16>* weights;

    DEVICE Copier(const Args& args, Index top, int part, int first_unit) {
        UNROLL for (int i = 0; i < PASSES; i++) windows[i].locate(args, top + row + i * ROWS_A_PASS, first_unit);
        weights = (const Words<16>*)args.pointers[0] + part * WEIGHT_UNITS;
        weights += BY_SLICES ? threadIdx.x / WEIGHT_UNITS * PITCH + threadIdx.x % WEIGHT_UNITS : threadIdx.x;
    }

    // The `share`-th of SHARES parts of a step, if it is `wanted`.
    template <int SHARES>
    DEVICE void copy(const Args& args, Shared::Stage& stage, u32 step, int share = 0, bool wanted = true) const {
        constexpr int SLICES_A_PASS = BY_SLICES ? THREADS / WEIGHT_UNITS : 1;
        constexpr int PASSES_A_SLICE = (WEIGHT_UNITS + THREADS - 1) / THREADS;
        constexpr int COPIES = PASSES + (SLICES + SLICES_A_PASS - 1) / SLICES_A_PASS * PASSES_A_SLICE;
        const Unit<UNITS> unit(args, step * UNITS + column);
        UNROLL for (int n = 0; n < COPIES; n++) {
            if (n * SHARES / COPIES != share) continue;
            if (n < PASSES) {
                void* to = &stage.rows[row + n * ROWS_A_PASS][swizzle(row, column)];
                if (unit.CHECKED) copy_unit_if(wanted, to, unit.start + windows[n].corner, unit.is_inside(windows[n]));
                else cp_async_if(wanted, to, unit.start + windows[n].corner);
            } else {
                const int slice = (n - PASSES) / PASSES_A_SLICE * SLICES_A_PASS;
                const int i = (n - PASSES) % PASSES_A_SLICE * THREADS;
                const int room = BY_SLICES ? (SLICES - slice) * WEIGHT_UNITS : WEIGHT_UNITS - i;
                cp_async_if(wanted & (room >= THREADS || threadIdx.x < room), stage.weights[slice] + i + threadIdx.x,
                            weights + step * (SLICES * PITCH) + (slice * PITCH + i));
            }
        }
    }
};

// A warp's operands for 32 bytes of the sum.
struct Fragments {
    u32 a[SLABS][4];
    Words<16> b[WIDTH / 16];

    DEVICE void load(const Shared::Stage& stage, int slice, int down, int across) {
        const int lane = threadIdx.x % 32, unit = swizzle(lane % 16, 2 * slice + lane / 16);
        UNROLL for (int i = 0; i < SLABS; i++)
            ldmatrix<false>(a[i], &stage.rows[(down * SLABS + i) * 16 + lane % 16][unit]);
        UNROLL for (int j = 0; j < WIDTH / 16; j++) b[j] = stage.weights[slice][across * 2 * WIDTH + j * 32 + lane];
    }

    DEVICE void multiply(Sum (&sums)[SLABS][WIDTH / 2]) const {
        UNROLL for (int i = 0; i < SLABS; i++) {
            UNROLL for (int n = 0; n < WIDTH / 8; n++) {
                const int j = i % 2 ? WIDTH / 8 - 1 - n : n;  // to and fro, so that each mma reuses an operand
                mma_at<Operand>(sums[i], j, a[i], b[j / 2].words + j % 2 * 2);
            }
        }
    }
};

template <class S> DEVICE void set_all(S (&sums)[SLABS][WIDTH / 2], S value) {
    UNROLL for (int i = 0; i < SLABS * WIDTH / 2; i++) sums[i / (WIDTH / 2)][i % (WIDTH / 2)] = value;
}

// Adds the sum of each block of BLOCK terms to the totals, on its row's scale.
struct BlockScales {
    static constexpr int BLOCK_SLICES = maximum(BLOCK / 32, 1), SUMMED_SLICES = (SUMMED_UNITS + 1) / 2;
    // A sum of up to 2^22 that starts at 1.5 × 2^23 is a float already. A conversion has an eighth of an add's rate.
    static constexpr int START = BLOCK <= 256 ? 0x4b400000 : 0;
    Index row;
    float scales[2 * SLABS], totals[SLABS][WIDTH / 2];

    static DEVICE bool exists(u32 slice) { return SUMMED_SLICES % SLICES == 0 || slice < SUMMED_SLICES; }

    DEVICE void before(const Args& args, u32 slice, Sum (&sums)[SLABS][WIDTH / 2]) {
        if (slice % BLOCK_SLICES || !exists(slice)) return;
        set_all<Sum>(sums, START);
        UNROLL for (int r = 0; r < 2 * SLABS; r++) {
            const Index at[2] = {minimum<Index>(row + 8 * r, Rows::product(args) - 1), Index(slice / BLOCK_SLICES)};
            scales[r] = *(const float*)Scales::address(args, at);
        }
    }

    DEVICE void after(u32 slice, const Sum (&sums)[SLABS][WIDTH / 2]) {
        const bool is_short = SUMMED_SLICES % BLOCK_SLICES && slice == SUMMED_SLICES - 1;
        if (!is_short && ((slice + 1) % BLOCK_SLICES || !exists(slice))) return;
        UNROLL for (int n = 0; n < SLABS * WIDTH / 2; n++) {
            const int slab = n / (WIDTH / 2), i = n % (WIDTH / 2);
            const float sum = START ? __int_as_float(sums[slab][i]) - __int_as_float(START) : (float)sums[slab][i];
            totals[slab][i] = fmaf(sum, scales[2 * slab + i / 2 % 2], totals[slab][i]);
        }
    }
};

// Joins the peaks of a slab's rows, where a block of scales is as wide as the tile and several warps hold it.
struct JoinedPeaks {
    static constexpr int SHARERS = PEAK_SHARERS;
    Shared& shared;
    int row, across;
    bool has_columns;

    DEVICE void operator()(float (&peaks)[2]) const {
        if constexpr (SHARERS > 1) {
            UNROLL for (int r = 0; r < 2; r++)
                if (threadIdx.x % 4 == r) shared.peaks[row + 8 * r][across] = has_columns ? peaks[r] : 0;
            __syncthreads();
            UNROLL for (int i = 0; i < 2 * SHARERS; i++)
                peaks[i % 2] = op_max(peaks[i % 2], shared.peaks[row + i % 2 * 8][i / 2]);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) mma_conv(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int down = warp_index() / ACROSS, across = warp_index() % ACROSS, t = threadIdx.x % 4;
    const u32 part = block_index(args) % Tile::COUNT;
    const Index top = Index(block_index(args) / Tile::COUNT) * TILE_HEIGHT;
    if (Live::tiles(args, 0x7fffffff, TILE_HEIGHT) <= top / TILE_HEIGHT) return await_inputs();
    const Tile tile(part);
    const Copier copier(args, top, part, tile.first_unit);
    await_inputs();
    UNROLL for (int step = 0; step < STAGES; step++) {
        copier.copy<1>(args, shared.stages[step], step);
        if (step < maximum(STAGES - 1, 1)) cp_async_commit();  // the loop commits the last
    }

    const Index row = top + down * SLABS * 16 + threadIdx.x % 32 / 4;
    const int channel = tile.first + across * WIDTH + t * RUN;
    Row rows[2 * SLABS];
    Formula::Varying<RUN> varying[2 * SLABS][RUNS];
    const auto fetch_operands = [&](bool to_registers) {
        UNROLL for (int r = 0; r < 2 * SLABS; r++) {
            rows[r].locate(args, row + 8 * r);
            UNROLL for (int i = 0; i < RUNS; i++) {
                const int count = tile.seek<RUN, CHANNELS>(args, rows[r], channel + i * 4 * RUN);
                if (to_registers) varying[r][i].load(args, rows[r].at, count);
                else if (count) varying[r][i].prefetch_to_l2(args, rows[r].at);
            }
        }
    };
    // The residual arrives during the products: in registers if there is room, or else in L2.
    fetch_operands(EARLY_OPERANDS);
    shared.fixed.load(args, tile.first, threadIdx.x, THREADS);

    Sum sums[SLABS][WIDTH / 2] = {};
    BlockScales blocks = {row};
    Fragments fragments[2];
    cp_async_wait<maximum(STAGES - 2, 0)>();
    __syncthreads();
    fragments[0].load(shared.stages[0], 0, down, across);
    int stage = 0, emptied = 0;
#pragma unroll STEPS <= 2 ? 2 : 1
    for (u32 step = 0; step < STEPS; step++) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            if constexpr (BLOCK > 0) blocks.before(args, step * SLICES + slice, sums);
            // The stage's last fragments are in registers, so the barrier need not wait for their products.
            if (STEPS > 1 && slice == SLICES - 1) {
                cp_async_commit();
                cp_async_wait<maximum(STAGES - 2, 0)>();
                __syncthreads();
                emptied = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
            }
            fragments[(slice + 1) % 2].load(shared.stages[stage], (slice + 1) % SLICES, down, across);
            if (STEPS > STAGES && slice < COPYING_SLICES) {
                const u32 next = step + STAGES - 1;
                copier.copy<COPYING_SLICES>(args, shared.stages[emptied], next, slice, step > 0 && next < STEPS);
            }
            fragments[slice % 2].multiply(sums);
            if constexpr (BLOCK > 0) blocks.after(step * SLICES + slice, sums);
        }
    }
    if constexpr (!EARLY_OPERANDS) fetch_operands(true);

    const auto store = [&](const auto& totals) {
        if constexpr (QUANTIZED_RUNS) {
            using WarpTable = FixedTable<Formula, RUN, WIDTH, CHANNELS>;
            const auto& table = *(const WarpTable*)(shared.fixed.entries + 4 * RUNS * across);
            const bool has_columns = CHANNELS % TILE_WIDTH == 0 || tile.first + across * WIDTH < CHANNELS;
            UNROLL for (Row& each : rows) each.inside &= has_columns;
            UNROLL for (int r = 0; r < 2 * SLABS; r += 2)
                quantize_rows<Formula, Bytes, Peaks, QUANTIZED_RUNS>(
                    args, rows + r, channel, totals[r / 2], table, varying + r,
                    JoinedPeaks{shared, int(row - top) + 8 * r, across, has_columns});
        } else {
            UNROLL for (int i = 0; i < RUNS; i++) {
                const auto fixed = shared.fixed.entries[(across * RUNS + i) * 4 + t];
                UNROLL for (int r = 0; r < 2 * SLABS; r++) {
                    const int count = tile.seek<RUN, STORED_CHANNELS>(args, rows[r], channel + i * 4 * RUN);
                    const auto run = run_of<RUN>(totals[r / 2], i, r % 2);
                    finish<Formula>(args, rows[r].at, run.sums, count, fixed.run, varying[r][i]);
                }
            }
        }
    };
    if constexpr (BLOCK > 0) store(blocks.totals);
    else store(sums);
}
