// A matmul of i8, f8, f16 or bf16 with constant weights, on wgmma. It may have block scales, and may make them.
//
// A block keeps one tile of WIDTH columns, and walks down the rows. One warp feeds a ring of stages through TMA.
// TEAMS of GROUPS warpgroups take the tiles, and the tensor cores, in turns:
//
//                   WIDTH
//               ┌───────────┐                  time ─►
//   warpgroup 0 │ SLABS × 64│ rows     team 0  │ products │ epilogue │ products │ epilogue │
//               ├───────────┤          team 1             │ products │ epilogue │ products │
//   warpgroup 1 │ SLABS × 64│
//               └───────────┘
//
// A stage is DEPTH bytes of each row of a tile. Weights are RESIDENT in shared memory, or else come with
// each stage. Blocks may form a cluster: ABREAST of them share their rows, or STACKED ones their weights.
// Each then loads a part of what they share, and multicasts it. The weights lie as [slice, column, DEPTH].
// Blocks that are abreast may also SHARE_PEAKS, where a block of the result's scales is as wide as all of them.
// A residual may be STASHED in shared memory.
#include "cluster_peaks.cuh"
#include "stash.cuh"
#include "tile_scales.cuh"

constexpr int CONSUMERS = TEAMS * GROUPS, HEIGHT = GROUPS * SLABS * 64, RUNS = WIDTH / (4 * RUN);
constexpr int SLICES = STEPS * SPAN;  // the stages of a tile. A step is SPAN of them: one block, if there are blocks
constexpr int CLUSTER = ABREAST * STACKED;
static_assert(ABREAST == 1 || STACKED == 1);
constexpr int COLUMN_TILES = (CHANNELS + WIDTH - 1) / WIDTH, SLICE_BYTES = WIDTH * DEPTH;  // of weights
constexpr i64 WEIGHT_PITCH = (CHANNELS + 4 * RUN - 1) / (4 * RUN) * (4 * RUN) * (i64)DEPTH;  // from a slice to the next

struct Shared {
    alignas(1024) u8 rows[STAGES][HEIGHT * DEPTH];
    alignas(1024) u8 weights[RESIDENT ? SLICES : STAGES][SLICE_BYTES];
    Either<STASHED, Stash<2 * SLABS * RUNS, 128 * CONSUMERS>, u8> stash;
    FixedTable<Formula, RUN, WIDTH, CHANNELS> fixed;
    Either<SHARE_PEAKS, Mailbox<ABREAST>[4 * CONSUMERS][2], u8> mail;
    Barrier full[STAGES], empty[STAGES], turn[CONSUMERS], weights_full;
};
static_assert(sizeof(Shared) <= SHARED);

// Calls `body` with the number and the first row of every `stride`-th of this block's tiles.
//
// Rows of blocks seldom fill the GPU. The multiprocessors that are left may then run one more row, RELAY blocks
// each, one after another. Those take so few tiles that all end together. A block's start is worth RESTART tiles.
template <class Body> DEVICE void for_tiles(const Args& args, int tiles, int first, int stride, Body body) {
    int down = gridDim.x / (STACKED * COLUMN_TILES), start = blockIdx.x / (STACKED * COLUMN_TILES), end = tiles;
    if (RELAY && down > 1) {
        down--;
        const int few = maximum(tiles - RESTART * (RELAY - 1) * down, 0) / (RELAY * down + 1);
        if (start < down) end -= few;
        else start = tiles - few, down = 1;
    }
    for (int n = first, tile = start + n * down; tile < end; n += stride, tile += stride * down)
        body(n, ((args.backward ? tiles - 1 - tile : tile) * STACKED + blockIdx.x % STACKED) * HEIGHT);
}

DEVICE void produce(const Args& args, Shared& shared, int tiles, const u8* weights) {
    const int rank = blockIdx.x % CLUSTER;
    Ring<STAGES> ring;
    for_tiles(args, tiles, 0, 1, [&](int, int top) {
#pragma unroll 1
        for (int slice = 0; slice < SLICES; slice++, ring.advance()) {
            Barrier& full = shared.full[ring.stage];
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            full.arrive_expecting(sizeof(shared.rows[0]) + (RESIDENT ? 0 : SLICE_BYTES));
            u8* rows = shared.rows[ring.stage];
            const int column = slice * DEPTH, skipped = rank * (HEIGHT / ABREAST);
            if constexpr (ABREAST == 1) tma_load_2d(rows, args.maps, column, top, full);
            else tma_multicast_2d<CLUSTER>(rows + skipped * DEPTH, args.maps, column, top + skipped, full);
            if constexpr (!RESIDENT) {
                const int part = rank % STACKED * (SLICE_BYTES / STACKED);
                const u8* from = weights + slice * WEIGHT_PITCH + part;
                u8* to = shared.weights[ring.stage] + part;
                if constexpr (STACKED == 1) tma_load_bulk(to, from, SLICE_BYTES, full);
                else tma_multicast_bulk<CLUSTER>(to, from, SLICE_BYTES / STACKED, full);
            }
        }
    });
    // The other blocks arrive at this one's barriers, which must outlive that.
    for (int i = 0; CLUSTER > 1 && i < STAGES; i++, ring.advance()) shared.empty[ring.stage].wait(ring.parity ^ 1);
}

DEVICE void release(Shared& shared, int stage) {
    const int lane = threadIdx.x % 32;
    if (CLUSTER == 1 && lane == 0) shared.empty[stage].arrive();
    if (CLUSTER > 1 && lane < CLUSTER) shared.empty[stage].arrive_in_block(lane);
}

DEVICE void pass_turn(Shared& shared, int team) {
    if (TEAMS > 1 && threadIdx.x % 32 == 0) shared.turn[(team + 1) % TEAMS].arrive();
}

// The descriptor of the matrix that starts at a row of `buffer`. All but one addition stays outside the loops.
DEVICE u64 matrix_at(const void* buffer, int row) {
    // Above 18 bits, an address holds the block's rank in its cluster.
    const u64 first = swizzled<DEPTH>(shared_address(buffer) & 0x3ffff);
    return first >> 32 << 32 | ((u32)first + row * (DEPTH / 16));
}

// Starts the products of one of a stage's CUTS, for COUNT slabs from `slab` on.
template <int COUNT> DEVICE void multiply(
    Shared& shared, int stage, int slice, int cut, int slab, Sum (*sums)[WIDTH / 2], bool accumulate) {
    constexpr int BYTES = DEPTH / CUTS;
    const u64 a = matrix_at(shared.rows, stage * HEIGHT + slab * 64);
    const u64 b = matrix_at(shared.weights, (RESIDENT ? slice : stage) * WIDTH);
    wgmma_fence();
    UNROLL for (int k = cut * BYTES; k < (cut + 1) * BYTES; k += 32) {
        UNROLL for (int i = 0; i < COUNT; i++)
            wgmma(sums[i], advanced(a, i * 64 * DEPTH + k), advanced(b, k), accumulate || k % BYTES);
    }
    wgmma_commit();
}

DEVICE void sum_whole(Shared& shared, Ring<STAGES> ring, int team, int group, Sum (&sums)[SLABS][WIDTH / 2]) {
    const auto start = [&](int slice, bool accumulate) {
        shared.full[ring.stage].wait(ring.parity);
        multiply<SLABS>(shared, ring.stage, slice, 0, group * SLABS, sums, accumulate);
        if (slice == SLICES - 1) pass_turn(shared, team);
    };
    // The first stands apart, so that the assembler sees that the last tile's sums are dead in its epilogue.
    start(0, false);
    int last = ring.stage;
#pragma unroll 1
    for (int slice = 1; slice < SLICES; slice++) {
        ring.advance();
        start(slice, true);
        wgmma_wait<1>();
        release(shared, last);
        last = ring.stage;
    }
    wgmma_wait<0>();
    UNROLL for (int slab = 0; slab < SLABS; slab++) pin(sums[slab]);
    release(shared, last);
}

// The block scales of this thread's rows, for UNROLLED steps. Each is loaded a turn of the loop before its use.
struct BlockScales {
    int row;
    float scales[UNROLLED][2 * SLABS];

    DEVICE const float* address(const Args& args, int r, int step) const {
        const Index at[2] = {
            minimum<Index>(row + r / 2 * 64 + r % 2 * 8, Rows::product(args) - 1), minimum(step, STEPS - 1)};
        return (const float*)Scales::address(args, at);
    }

    // `slot` is `step % UNROLLED`, known at compile time.
    DEVICE void load(const Args& args, int slot, int slab, int step) {
        UNROLL for (int r = 2 * slab; r < 2 * slab + 2; r++)
            if (BLOCK_SCALES) scales[slot][r] = *address(args, r, step);
    }

    // The four lanes of a row also fetch a sector each into L2.
    DEVICE void start(const Args& args) {
        UNROLL for (int i = 0; i < UNROLLED * SLABS; i++) load(args, i / SLABS, i % SLABS, i / SLABS);
        UNROLL for (int r = 0; r < 2 * SLABS * BLOCK_SCALES; r++)
            prefetch_global(address(args, r, threadIdx.x % 4 * 8 + 8));
    }
};

// For block scales, where a step is one block, and for f8, where it is CUTS short sums. Each slab's sum goes to one
// of PARTS sets of accumulators, and is added to its total while the tensor cores fill the other sets, or serve the
// other warpgroups. None is in flight where the loop turns, or the assembler would make every wgmma wait.
// STAGGERED groups start their sums in turns. `first` counts the sums of this block's earlier tiles.
// The next team may start once this one has begun LEAD steps, and so fill the gaps between its sums.
DEVICE void sum_in_parts(
    const Args& args, Shared& shared, Ring<STAGES> ring, u32 first, int team, int group, BlockScales& blocks,
    float (&totals)[SLABS][WIDTH / 2]) {
    constexpr int A_STEP = CUTS * SLABS, UNITS = UNROLLED * A_STEP, SETS = maximum(PARTS, 1);
    constexpr bool IN_ORDER = A_STEP * SETS == 1;  // so a stage is done with once the next is under way
    Sum parts[SETS][WIDTH / 2];
    // Where the ring holds whole turns, it wraps only between them, so a turn's addresses differ by constants.
    constexpr bool WHOLE_TURNS = !BLOCK_SCALES && STAGES % (UNROLLED * SPAN) == 0;
    const auto advance = [](Ring<STAGES>& at) { WHOLE_TURNS ? (void)at.stage++ : at.advance(); };
    Ring<STAGES> oldest = ring;
    const auto release_oldest = [&] { release(shared, oldest.stage), advance(oldest); };
    // The first `direct` sums go straight to the totals.
    const auto turn = [&](int step, int direct) {
        // In a loop of turns, the compiler would keep each constant descriptor in registers, and spill.
        if (WHOLE_TURNS && STAGES == SLICES && UNROLLED == STEPS) ring.stage = oldest.stage = 0;
        UNROLL for (int unit = 0; unit < UNITS + SETS - 1; unit++) {
            if (unit < UNITS) {
                Ring<STAGES> next = ring;
                auto* sums = unit < direct ? (Sum(*)[WIDTH / 2])&totals[unit % SLABS] : &parts[unit % SETS];
                if (STAGGERED) shared.turn[group].wait((first + step * A_STEP + unit) % 2 ^ (group == 0));
                UNROLL for (int i = 0; i < SPAN; i++, advance(next)) {
                    if (unit % A_STEP == 0) shared.full[next.stage].wait(next.parity);
                    multiply<1>(shared, next.stage, (step + unit / A_STEP) * SPAN + i, unit / SLABS % CUTS,
                                group * SLABS + unit % SLABS, sums, i);
                    if (IN_ORDER && i) wgmma_wait<1>(), release_oldest();
                }
                if (STAGGERED && threadIdx.x % 32 == 0) shared.turn[(group + 1) % GROUPS].arrive();
                if (unit % A_STEP == A_STEP - 1) ring = next;
                const int begun = (LEAD - 1) % UNROLLED + 1;
                if (unit == begun * A_STEP - 1 && step + begun == LEAD) pass_turn(shared, team);
            }
            const int done = unit - (SETS - 1), slot = done / A_STEP, slab = done % SLABS;
            if (done < 0) continue;
            wgmma_wait_for_all_but<8>(minimum(minimum(SETS - 1, UNITS - 1 - done) * SPAN, 7));
            if (done >= direct) pin(parts[done % SETS]);
            UNROLL for (int i = 0; i < (IN_ORDER ? 1 : SPAN) && done % A_STEP == A_STEP - 1; i++) release_oldest();
            UNROLL for (int i = 0; i < WIDTH / 2 && done >= direct; i++) {
                float &total = totals[slab][i], part = parts[done % SETS][i];
                total = BLOCK_SCALES ? fmaf(part, blocks.scales[slot][2 * slab + i / 2 % 2], total) : part + total;
            }
            pin(totals[slab]);
            if (UNROLLED < STEPS) blocks.load(args, slot, slab, step + UNROLLED + slot);
        }
        if (WHOLE_TURNS) ring.stage--, ring.advance(), oldest = ring;
    };
    if constexpr (!BLOCK_SCALES) turn(0, SLABS);
    UNROLL for (int i = 0; i < SLABS * WIDTH / 2 * BLOCK_SCALES; i++) totals[i / (WIDTH / 2)][i % (WIDTH / 2)] = 0;
#pragma unroll 1
    for (int step = BLOCK_SCALES ? 0 : UNROLLED; step < STEPS; step += UNROLLED) turn(step, 0);
}

template <class Mail> DEVICE auto peak_exchange(Mail& mail, int warp, u32 number) {
    if constexpr (SHARE_PEAKS) return ClusterPeaks<ABREAST>{mail[warp], number};
    else return OwnPeaks();
}

template <class Mail> DEVICE void open_mailboxes(Mail& mail) {
    if constexpr (SHARE_PEAKS) {
        if (threadIdx.x < 8 * CONSUMERS) mail[threadIdx.x / 2][threadIdx.x % 2].full.init(1);
    }
}

template <class Total, class AnyStash>
DEVICE void consume(const Args& args, Shared& shared, AnyStash& stash, int tiles, int warp, int first_channel) {
    const int team = warp / 4 / GROUPS, group = warp / 4 % GROUPS;
    const int t = threadIdx.x % 4, channel = first_channel + t * RUN;
    for_tiles(args, tiles, team, TEAMS, [&](int n, int top) {
        const int row = top + group * SLABS * 64 + first_row();
        Row rows[2 * SLABS];
        Formula::Varying<RUN> varying[2 * SLABS][RUNS];
        const auto locate = [&] {
            UNROLL for (int r = 0; r < 2 * SLABS; r++) rows[r].locate(args, row + r / 2 * 64 + r % 2 * 8);
        };
        const auto for_runs = [&](int first, int end, auto visit) {
            UNROLL for (int r = 0; r < 2 * SLABS; r++) {
                UNROLL for (int i = first; i < minimum(end, RUNS); i++)
                    visit(rows[r], channel + i * 4 * RUN, varying[r][i]);
            }
        };
        const auto load = [&](Row& at, int column, auto& run) { at.prefetch<RUN, WIDTH, CHANNELS>(args, column, run); };
        const auto warm = [&](Row& at, int column, auto& run) {
            if (at.seek<RUN, WIDTH, CHANNELS>(args, column)) run.prefetch_to_l2(args, at.at);
        };
        // The residual arrives during the products: in the stash, or in registers as far as there is room, or in L2.
        locate();
        if constexpr (STASHED) {
            UNROLL for (int slot = 0; slot < 2 * SLABS * RUNS; slot++) {
                Row& at = rows[slot / RUNS];
                const bool exists = at.seek<RUN, WIDTH, CHANNELS>(args, channel + slot % RUNS * 4 * RUN);
                stash.start(args, at.at, exists, slot, slot % RUNS == 0, varying[slot / RUNS][0]);
            }
        } else {
            for_runs(0, EARLY_RUNS, load);
            for_runs(EARLY_RUNS, RUNS, warm);
        }

        const auto ring = Ring<STAGES>::after((u32)n * SLICES);
        const auto await_turn = [&] {
            if (TEAMS > 1) shared.turn[team].wait(n / TEAMS % 2 ^ (team == 0));
        };
        Total sums[SLABS][WIDTH / 2];
        if constexpr (PARTS > 0) {
            BlockScales scales = {row};
            scales.start(args);
            await_turn();
            sum_in_parts(args, shared, ring, (u32)n * STEPS * CUTS * SLABS, team, group, scales, sums);
        } else {
            await_turn();
            sum_whole(shared, ring, team, group, sums);
        }
        if constexpr (!EARLY_RUNS) locate();
        if constexpr (STASHED) {
            cp_async_wait_all();
            UNROLL for (int slot = 0; slot < 2 * SLABS * RUNS; slot++)
                stash.take(slot, varying[slot / RUNS][0], varying[slot / RUNS][slot % RUNS]);
        } else if constexpr (!EARLY_RUNS) {
            for_runs(0, RUNS, load);
        }

        if constexpr (QUANTIZED_RUNS) {
            UNROLL for (int r = 0; r < 2 * SLABS; r += 2)
                quantize_rows<Formula, Bytes, Peaks, QUANTIZED_RUNS>(
                    args, rows + r, channel, sums[r / 2], shared.fixed, varying + r,
                    peak_exchange(shared.mail, warp, n / TEAMS * SLABS + r / 2));
        } else {
            UNROLL for (int i = 0; i < RUNS; i++) {
                const auto fixed = shared.fixed.entries[4 * i + t];
                UNROLL for (int r = 0; r < 2 * SLABS; r++)
                    rows[r].store<Formula, WIDTH, STORED_CHANNELS>(
                        args, channel + i * 4 * RUN, run_of<RUN>(sums[r / 2], i, r % 2).sums, fixed.run, varying[r][i]);
                if constexpr (EARLY_RUNS) for_runs(i + EARLY_RUNS, i + EARLY_RUNS + 1, load);
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS hopper_matmul(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index(), column_tile = blockIdx.x / STACKED % COLUMN_TILES;
    const int tiles = Live::tiles(args, RowTiles::of(args), STACKED * HEIGHT);
    const u8* weights = (const u8*)args.pointers[0] + (i64)column_tile * SLICE_BYTES;
    if (threadIdx.x == 128 * CONSUMERS) {
        prefetch_tensor_map(args.maps);
        for (int i = 0; i < STAGES; i++) shared.full[i].init(1), shared.empty[i].init(4 * GROUPS * CLUSTER);
        for (int i = 0; i < CONSUMERS; i++) shared.turn[i].init(STAGGERED ? 4 : 4 * GROUPS);
        shared.weights_full.init(1);
        fence_proxy_async();
        shared.weights_full.arrive_expecting(RESIDENT ? sizeof(shared.weights) : 0);
        // Weights may set out before the kernel ahead has ended: to stay, or else into L2.
        const bool is_topmost = blockIdx.x < STACKED * COLUMN_TILES;
        const int early = RESIDENT ? SLICES : is_topmost ? minimum(SLICES, 32) : 0;
#pragma unroll 1
        for (int i = 0; i < early; i++) {
            const u8* from = weights + i * WEIGHT_PITCH;
            if (RESIDENT) tma_load_bulk(shared.weights[i], from, SLICE_BYTES, shared.weights_full);
            else tma_prefetch_bulk(from, SLICE_BYTES);
        }
    }
    open_mailboxes(shared.mail);
    if constexpr (CLUSTER > 1) sync_cluster();
    else __syncthreads();
    if (warp >= 4 * CONSUMERS) {
        if constexpr (CONSUMERS > 1) setmaxnreg_dec<CONSUMERS == 2 ? 40 : 32>();
        await_inputs();
        if (threadIdx.x == 128 * CONSUMERS) produce(args, shared, tiles, weights);
    } else {
        if constexpr (CONSUMERS > 1) setmaxnreg_inc<REGISTERS>();
        if (!CONSTANT_OPERANDS) await_inputs();
        shared.fixed.load(args, column_tile * WIDTH, threadIdx.x, 128 * CONSUMERS);
        sync_warpgroups(1, CONSUMERS);
        shared.weights_full.wait(0);
        if (CONSTANT_OPERANDS) await_inputs();
        using Total = Either<(PARTS > 0), float, Sum>;
        consume<Total>(args, shared, shared.stash, tiles, warp, column_tile * WIDTH);
    }
}
