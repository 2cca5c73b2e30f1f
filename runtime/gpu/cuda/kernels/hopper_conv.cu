// A conv of i8, f16 or bf16 with constant weights, on wgmma. Rows are output pixels, and columns are filters.
//
// A block stays on its multiprocessor with one tile of WIDTH columns, and walks down the rows. It has TEAMS,
// which work on different tiles and are not in step, so that one's epilogue overlaps another's products.
// A team is one warp that feeds a ring of stages through TMA, and GROUPS warpgroups:
//
//                       WIDTH                   A stage is DEPTH bytes of each row of the tile. Weights are
//                   ┌───────────┐               RESIDENT in shared memory, or come with each stage, or where
//       warpgroup 0 │ SLABS × 64│ rows          a stage serves many taps have a ring of WEIGHT_STAGES.
//                   ├───────────┤
//       warpgroup 1 │ SLABS × 64│               MATRIX  the rows are a plain matrix
//                   └───────────┘               IM2COL  TMA gathers one tap of the window a stage
//                                               HALO    the padded image, flat, comes once with the rows below;
//                  ACROSS × 8                           each tap is then the same stage, some rows further on
//              ┌─────────────────┐              BOX     as HALO, for a rectangle of one plane of the image. A slab
//              │ ┌──────┬──────┐ │                      is 8 × 8 pixels. With a stride, each phase of the columns
//        BOX_H │ │slab 0│slab 1│ │                      is a box of its own, so that a slab's pixels are adjacent.
//              │ ├──────┼──────┤ │
//              │ │slab 2│slab 3│ │              A tile stores SPAN filters, and reads only the channels of their
//              │ └──────┴──────┘ │              groups. With `Phases`, the filters are several sets of PHASE_PITCH,
//              └────── BOX_W ────┘              and each set goes to other pixels, as in a transposed conv.
#include "tiles.cuh"

enum { MATRIX, IM2COL, HALO, BOX };
constexpr int CONSUMERS = TEAMS * GROUPS, HEIGHT = GROUPS * SLABS * 64;
constexpr int TAPS = TAPS_D * TAPS_H * TAPS_W, TAPS_A_STAGE = MODE >= HALO ? TAPS_H * TAPS_W : 1;
constexpr int BLOCK_BYTES = WIDTH * DEPTH, BLOCKS = SLICES * TAPS;  // weights for one tap and one slice of channels
constexpr int COLUMN_TILES = (FILTERS + SPAN - 1) / SPAN;
constexpr bool STAGE_HAS_WEIGHTS = !RESIDENT && !WEIGHT_STAGES;
constexpr int PROLOGUE_RUN = 8;
// Unrolled, a large window would take minutes to assemble, above all where each tap waits for its weights.
constexpr bool IS_LONG = WEIGHT_STAGES ? TAPS_A_STAGE > 25 : TAPS_A_STAGE * SLABS * DEPTH / 32 > 512;
constexpr int UNROLLED_TAPS = !IS_LONG ? TAPS_A_STAGE : WEIGHT_STAGES ? 1 : 8;

struct Shared {
    struct alignas(1024) Stage {
        u8 rows[BOXES * BOX_ROWS * DEPTH + (STAGE_HAS_WEIGHTS ? BLOCK_BYTES : 0)];
    } stages[TEAMS][STAGES];
    alignas(1024) u8 weights[STAGE_HAS_WEIGHTS ? 16 : (RESIDENT ? BLOCKS : WEIGHT_STAGES) * BLOCK_BYTES];
    FixedTable<Formula, RUN, WIDTH, FILTERS> fixed;
    FixedTable<Prologue, PROLOGUE_RUN, HAS_PROLOGUE ? SLICES * DEPTH : PROLOGUE_RUN, CHANNELS> prologue_fixed;
    Barrier full[TEAMS][STAGES], empty[TEAMS][STAGES];
    Barrier weights_full[maximum(WEIGHT_STAGES, 1)], weights_empty[maximum(WEIGHT_STAGES, 1)];
};
static_assert(sizeof(Shared) <= SHARED);

// Calls `body` with the index of each of a team's tiles.
template <class Body> DEVICE void for_tiles(const Args& args, int team, Body body) {
    const int blocks = gridDim.x / COLUMN_TILES, tiles = RowTiles::of(args);
    for (int tile = blockIdx.x / COLUMN_TILES + team * blocks; tile < tiles; tile += TEAMS * blocks)
        body(args.backward ? tiles - 1 - tile : tile);
}

// A tile's first output, as (n, z, y, x).
DEVICE void corner_of(const Args& args, int tile, int (&at)[4]) {
    Positions::split(args, MODE == BOX ? tile : tile * HEIGHT, at);
    if (MODE == BOX) at[2] *= GROUPS * SLABS / ACROSS * 8, at[3] *= ACROSS * 8;
}

DEVICE void produce(const Args& args, Shared& shared, int team, const u8* weights, int first_filter) {
    const int first_channel = GROUP_FILTERS < FILTERS ? first_filter / GROUP_FILTERS * GROUP_CHANNELS / 16 * 16 : 0;
    Ring<STAGES> ring;
    for_tiles(args, team, [&](int tile) {
        int at[4];
        corner_of(args, tile, at);
        const int n = at[0], z = at[1] * STRIDE_D - PadD::of(args);
        const int y = at[2] * STRIDE_H - PadH::of(args), x = at[3] * STRIDE_W - PadW::of(args);
        for (int block = 0; block < BLOCKS; block += TAPS_A_STAGE, ring.advance()) {
            u8* stage = shared.stages[team][ring.stage].rows;
            Barrier& full = shared.full[team][ring.stage];
            shared.empty[team][ring.stage].wait(ring.parity ^ 1);
            full.arrive_expecting(MODE == BOX ? BOXES * BOX_H * BOX_W * DEPTH : sizeof(Shared::Stage::rows));
            const int c = first_channel + block / TAPS * DEPTH, dz = block / (TAPS_H * TAPS_W) % TAPS_D * DILATION_D;
            if constexpr (MODE == IM2COL) {
                const int dy = block / TAPS_W % TAPS_H * DILATION_H, dx = block % TAPS_W * DILATION_W;
                if constexpr (AXES == 1) tma_load_im2col(stage, args.maps, c, x, n, dx, full);
                if constexpr (AXES == 2) tma_load_im2col(stage, args.maps, c, x, y, n, dx, dy, full);
                if constexpr (AXES == 3) tma_load_im2col(stage, args.maps, c, x, y, z, n, dx, dy, dz, full);
            } else {
                UNROLL for (int box = 0; box < BOXES; box++) {
                    u8* to = stage + box * BOX_ROWS * DEPTH;
                    if constexpr (MODE == BOX) tma_load_5d(to, args.maps, c, x + box, y, z + dz, n, full);
                    else tma_load_2d(to, args.maps, c, tile * HEIGHT + box * BOX_ROWS, full);
                }
            }
            if (STAGE_HAS_WEIGHTS)
                tma_load_bulk(stage + HEIGHT * DEPTH, weights + block * BLOCK_BYTES, BLOCK_BYTES, full);
        }
    });
}

DEVICE void produce_weights(const Args& args, Shared& shared, const u8* weights) {
    Ring<WEIGHT_STAGES> ring;
    for_tiles(args, 0, [&](int) {
        for (int block = 0; block < BLOCKS; block++, ring.advance()) {
            Barrier& full = shared.weights_full[ring.stage];
            shared.weights_empty[ring.stage].wait(ring.parity ^ 1);
            full.arrive_expecting(BLOCK_BYTES);
            tma_load_bulk(shared.weights + ring.stage * BLOCK_BYTES, weights + block * BLOCK_BYTES, BLOCK_BYTES, full);
        }
    });
}

// Puts the `Prologue` of each element in its place, for a warpgroup's rows of a stage. A thread keeps to one run
// of channels, as the swizzle repeats every 1024 bytes. If the rows have ALIKE operands, those are worked on once.
template <bool ALIKE> DEVICE void apply_prologue(const Args& args, const Shared& shared, u8* rows, int top, int slice) {
    constexpr int N = PROLOGUE_RUN, PASSES = SLABS * DEPTH / 16, AT_ONCE = minimum(PASSES, 4);
    const int offset = threadIdx.x % 128 * N, channel = slice * DEPTH + (offset ^ (offset >> 3 & DEPTH - 16)) % DEPTH;
    const auto fixed = shared.prologue_fixed.entries[channel / N];
    Words<N>* mine = (Words<N>*)(rows + offset);
    Prologue::Varying<N> varying[AT_ONCE];
    UNROLL for (int first = 0; first < PASSES; first += AT_ONCE) {
        Words<N> loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            Row row;
            row.locate(args, top + ((first + i) * 1024 + offset) / DEPTH);
            if (!ALIKE || first + i == 0) row.prefetch<N, DEPTH, CHANNELS>(args, channel, varying[i]);
            loaded[i] = mine[(first + i) * 128];
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const Pack<Source, N> x = {{loaded[i].words[0], loaded[i].words[1]}};
            float values[N];
            UNROLL for (int j = 0; j < N; j++) values[j] = IS_BIASED ? x.biased(j) : x.get<float>(j);
            const auto made = evaluate<Prologue>(args, values, fixed.run, varying[ALIKE ? 0 : i]);
            mine[(first + i) * 128] = {{made.words[0], made.words[1]}};
        }
    }
}

// The upper or lower of this thread's rows in one of a tile's slabs.
DEVICE Row row_of(const Args& args, int tile, int slab, int half) {
    Row row = {};
    if constexpr (MODE == BOX) {
        int at[4];
        corner_of(args, tile, at);
        at[2] += slab / ACROSS * 8 + first_row() / 8 + half, at[3] += slab % ACROSS * 8 + first_row() % 8;
        UNROLL for (int i = 0; i < 4; i++) row.at[i] = at[i];
        row.inside = at[2] < Rows::at(args, 2) && at[3] < Rows::at(args, 3);
    } else {
        row.locate(args, tile * HEIGHT + slab * 64 + first_row() + half * 8);
    }
    return row;
}

// Moves a row to the run at a column of the tile, and gives how much of the run exists among the result's LIMIT.
template <int LIMIT> DEVICE int seek(const Args& args, Row& row, int first_filter, int column) {
    const int filter = first_filter + column;
    if constexpr (Phases::COUNT) {
        Phases::split(args, Index(filter / PHASE_PITCH), row.at + Rows::COUNT - Phases::COUNT);
        const int count = row.seek<RUN, 16, LIMIT>(args, filter % PHASE_PITCH);
        bool exists = FILTERS % WIDTH == 0 || filter < FILTERS;
        UNROLL for (int i = 0; i < Phases::COUNT; i++) {
            const u32 place = row.at[1 + i] * Phases::at(args, i) + row.at[4 + i] - Shifts::at(args, i);
            exists &= !Clips::at(i) || place < Ends::at(args, i);
        }
        return exists ? count : 0;
    } else {
        const int count = row.seek<RUN, SPAN, LIMIT>(args, filter);
        return SPAN == WIDTH || column < SPAN ? count : 0;
    }
}

// A 16-bit maximum has the right high byte whatever the low ones hold.
template <class T> DEVICE u32 larger_bytes(u32 a, u32 b) {
    const auto larger = [](u32 a, u32 b) { return SAME<T, i8> ? __vmaxs2(a, b) : __vmaxu2(a, b); };
    return __byte_perm(larger(a << 8, b << 8), larger(a, b), 0x7351);
}

// A max pool of 2 × 2. In a box a thread's two rows lie one above the other, and the next quad's beside them.
template <class Runs> DEVICE void pool(const Args& args, Row row, int first_filter, int column, const Runs& runs) {
    if constexpr (POOLS) {
        auto pooled = runs[0];
        UNROLL for (int i = 0; i < RUN / 4; i++) {
            const u32 word = larger_bytes<Formula::Y::Element>(runs[0].words[i], runs[1].words[i]);
            pooled.words[i] = larger_bytes<Formula::Y::Element>(word, __shfl_xor_sync(~0u, word, 4));
        }
        row.inside &= threadIdx.x % 8 >= 4;  // the window's last pixel, which exists only if all four do
        row.at[2] /= 2, row.at[3] /= 2;
        const int count = seek<POOLED_CHANNELS>(args, row, first_filter, column);
        Pooled::store(args, row.at, pooled, count);
    }
}

// How many rows into a stage a slab starts, and how many further on a tap does.
DEVICE int slab_start(int slab) {
    return MODE == BOX ? slab / ACROSS * 8 * STRIDE_H * BOX_W + slab % ACROSS * 8 : slab * 64;
}

DEVICE int tap_shift(int tap) {
    const int dy = tap / TAPS_W * DILATION_H, dx = tap % TAPS_W * DILATION_W;
    return dy * BOX_W + dx / STRIDE_W + dx % STRIDE_W * BOX_ROWS;
}

DEVICE void consume(const Args& args, Shared& shared, int team, int group, int first_filter) {
    constexpr int RUNS = WIDTH / (4 * RUN), EIGHT_ROWS = (MODE == BOX ? STRIDE_H * BOX_W : 8) * DEPTH;
    const int t = threadIdx.x % 4;
    const bool is_leader = threadIdx.x % 32 == 0;
    Ring<STAGES> ring;
    Ring<WEIGHT_STAGES> weight_ring;
    for_tiles(args, team, [&](int tile) {
        // The residual sets out first, and arrives during the products.
        Row rows[2 * SLABS];
        Formula::Varying<RUN> varying[2 * SLABS][RUNS];
        UNROLL for (int r = 0; r < 2 * SLABS; r++) {
            rows[r] = row_of(args, tile, group * SLABS + r / 2, r % 2);
            UNROLL for (int i = 0; i < RUNS; i++) {
                const int count = seek<RESULT_CHANNELS>(args, rows[r], first_filter, (4 * i + t) * RUN);
                varying[r][i].load(args, rows[r].at, count);
            }
        }

        Sum sums[SLABS][WIDTH / 2];
        int last = 0, last_weights = 0;
        const auto multiply = [&](int block, auto depth) {
            u8* stage = shared.stages[team][ring.stage].rows;
            u8* own = stage + slab_start(group * SLABS) * DEPTH;
            const u64 a = swizzled<DEPTH, EIGHT_ROWS>(shared_address(own));
            const u8* apart = shared.weights + (RESIDENT ? block * BLOCK_BYTES : 0);
            const u64 b = swizzled<DEPTH>(shared_address(STAGE_HAS_WEIGHTS ? stage + HEIGHT * DEPTH : apart));
            shared.full[team][ring.stage].wait(ring.parity);
            if constexpr (HAS_PROLOGUE) {
                const int top = tile * HEIGHT + group * SLABS * 64;
                Row upper, lower;
                upper.locate(args, top), lower.locate(args, top + SLABS * 64 - 1);
                const bool is_one_image = PROLOGUE_BY_IMAGE && upper.at[0] == lower.at[0];
                if (is_one_image) apply_prologue<true>(args, shared, own, top, block);
                else apply_prologue<false>(args, shared, own, top, block);
                fence_proxy_async();
                sync_warpgroups(2 + team * GROUPS + group, 1);
            }
#pragma unroll UNROLLED_TAPS
            for (int tap = 0; tap < TAPS_A_STAGE; tap++) {
                if (WEIGHT_STAGES) shared.weights_full[weight_ring.stage].wait(weight_ring.parity);
                if (WEIGHT_STAGES || tap == 0) wgmma_fence();
                const int slot = WEIGHT_STAGES ? weight_ring.stage : tap;
                UNROLL for (int k = 0; k < depth.FIXED; k += 32) {
                    UNROLL for (int slab = 0; slab < SLABS; slab++)
                        wgmma(sums[slab], advanced(a, (slab_start(slab) + tap_shift(tap)) * DEPTH + k),
                              advanced(b, slot * BLOCK_BYTES + k), block || tap || k);
                }
                if (!WEIGHT_STAGES && tap < TAPS_A_STAGE - 1) continue;
                wgmma_commit();
                if (WEIGHT_STAGES || BLOCKS > TAPS_A_STAGE) wgmma_wait<1>();
                if (block && (!WEIGHT_STAGES || tap == 0) && is_leader) shared.empty[team][last].arrive();
                if constexpr (WEIGHT_STAGES) {
                    if ((block || tap) && is_leader) shared.weights_empty[last_weights].arrive();
                    last_weights = weight_ring.stage;
                    weight_ring.advance();
                }
            }
            last = ring.stage;
            ring.advance();
        };
        // The last slice may end early.
        constexpr int WHOLE = LAST_DEPTH == DEPTH ? BLOCKS : BLOCKS - TAPS;
#pragma unroll 1
        for (int block = 0; block < WHOLE; block += TAPS_A_STAGE) multiply(block, Size<DEPTH>());
#pragma unroll 1
        for (int block = WHOLE; block < BLOCKS; block += TAPS_A_STAGE) multiply(block, Size<LAST_DEPTH>());
        wgmma_wait<0>();
        UNROLL for (int slab = 0; slab < SLABS; slab++) pin(sums[slab]);
        if (is_leader) shared.empty[team][last].arrive();
        if (WEIGHT_STAGES && is_leader) shared.weights_empty[last_weights].arrive();

        UNROLL for (int i = 0; i < RUNS; i++) {
            const auto fixed = shared.fixed.entries[4 * i + t];
            Results<Formula, RUN> runs[2];
            UNROLL for (int r = 0; r < 2 * SLABS; r++) {
                const int count = seek<STORED_CHANNELS>(args, rows[r], first_filter, (4 * i + t) * RUN);
                const auto run = run_of<RUN>(sums[r / 2], i, r % 2);
                runs[r % 2] = evaluate<Formula>(args, run.sums, fixed.run, varying[r][i]);
                if constexpr (STORES_RESULT) Formula::Y::store(args, rows[r].at, runs[r % 2], count);
                if (POOLS && r % 2) pool(args, rows[r], first_filter, (4 * i + t) * RUN, runs);
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_conv(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index(), column_tile = blockIdx.x % COLUMN_TILES;
    const u8* weights = (const u8*)args.pointers[0] + (i64)column_tile * BLOCKS * BLOCK_BYTES;
    if (threadIdx.x == 128 * CONSUMERS) {
        prefetch_tensor_map(args.maps);
        for (int i = 0; i < TEAMS * STAGES; i++) shared.full[i / STAGES][i % STAGES].init(1);
        for (int i = 0; i < TEAMS * STAGES; i++) shared.empty[i / STAGES][i % STAGES].init(4 * GROUPS);
        for (int i = 0; i < maximum(WEIGHT_STAGES, 1); i++) shared.weights_full[i].init(1);
        for (int i = 0; i < WEIGHT_STAGES; i++) shared.weights_empty[i].init(4 * GROUPS);
        fence_proxy_async();
        if (RESIDENT) {
            shared.weights_full[0].arrive_expecting(sizeof(shared.weights));
            tma_load_bulk(shared.weights, weights, sizeof(shared.weights), shared.weights_full[0]);
        }
    }
    __syncthreads();
    if (warp >= 4 * CONSUMERS) {
        if constexpr (CONSUMERS > 1) setmaxnreg_dec<CONSUMERS == 2 ? 40 : 32>();
        const int team = warp - 4 * CONSUMERS;
        if constexpr (WEIGHT_STAGES) {
            if (team == TEAMS && threadIdx.x % 32 == 0) produce_weights(args, shared, weights);
        }
        await_inputs();
        if (team < TEAMS && threadIdx.x % 32 == 0) produce(args, shared, team, weights, column_tile * SPAN);
    } else {
        if constexpr (CONSUMERS > 1) setmaxnreg_inc<REGISTERS>();
        if (!CONSTANT_OPERANDS) await_inputs();
        shared.fixed.load(args, column_tile * SPAN, threadIdx.x, 128 * CONSUMERS);
        if (HAS_PROLOGUE) shared.prologue_fixed.load(args, 0, threadIdx.x, 128 * CONSUMERS);
        sync_warpgroups(1, CONSUMERS);
        if (RESIDENT) shared.weights_full[0].wait(0);
        if (CONSTANT_OPERANDS) await_inputs();
        consume(args, shared, warp / 4 / GROUPS, warp / 4 % GROUPS, column_tile * SPAN);
    }
}
