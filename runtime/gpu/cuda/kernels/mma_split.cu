// A conv or matmul of few rows, on mma.sync, with its sum split among a block's warps. It is made for latency.
//
// Every warp has the whole tile, and every SPLITS-th step of 64 bytes of the sum. Operands go straight from global
// memory to registers, BATCH steps at once. The order of a sum's terms is free, so lane 4g + t takes unit t of a step,
// and the weights are packed to match. They are the mma's first operand, so that a unit is two fragments as it stands.
//
//      warp 0 ─ steps 0, 4, 8 … ─┐
//      warp 1 ─ steps 1, 5, 9 … ─┼─► [warp, row, filter] in shared memory ─► a thread adds up a run, and ends it
//      …                        ─┘
#include "mma.cuh"

constexpr int SPLITS = THREADS / 32, STEPS = (SUMMED_UNITS + 3) / 4, TURNS = (STEPS + SPLITS - 1) / SPLITS;
constexpr int RUNS = WIDTH / RUN, ROUNDS = (HEIGHT * RUNS + THREADS - 1) / THREADS;
using Tile = Columns<WIDTH>;

struct Shared {
    alignas(16) Sum sums[SPLITS][HEIGHT][WIDTH + 4];
};
static_assert(sizeof(Shared) <= SHARED);

extern "C" __global__ void __launch_bounds__(THREADS, 1) mma_split(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index(), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const u32 part = blockIdx.x % Tile::COUNT;
    const Index top = Index(blockIdx.x / Tile::COUNT) * HEIGHT;
    const Tile tile(part);
    Window windows[HEIGHT / 8];
    UNROLL for (int j = 0; j < HEIGHT / 8; j++) windows[j].locate(args, top + 8 * j + g, tile.first_unit);
    // As [16 filters, step, half, lane].
    const Words<16>* weights = (const Words<16>*)args.pointers[0] + (i64)part * (WIDTH / 16) * STEPS * 64 + lane;

    Row rows[ROUNDS];
    Formula::Fixed<RUN> fixed[ROUNDS];
    Formula::Varying<RUN> varying[ROUNDS];
    const auto channel_of = [&](int round) { return tile.first + (threadIdx.x + round * THREADS) % RUNS * RUN; };
    Sum sums[WIDTH / 16][HEIGHT / 2] = {};
#pragma unroll TURNS <= 2 * BATCH ? 2 : 1
    for (int turn = 0; turn < TURNS; turn += BATCH) {
        Words<16> filters[BATCH][WIDTH / 16][2], pixels[BATCH][HEIGHT / 8];
        const auto step_of = [&](int b) { return (turn + b) * SPLITS + warp; };
        const auto exists = [&](int b) { return STEPS % (SPLITS * BATCH) == 0 || step_of(b) < STEPS; };
        UNROLL for (int b = 0; b < BATCH; b++) {
            UNROLL for (int i = 0; i < WIDTH / 8; i++)
                filters[b][i / 2][i % 2] =
                    exists(b) ? weights[(i / 2 * STEPS + step_of(b)) * 64 + i % 2 * 32] : Words<16>{};
        }
        if (turn == 0) await_inputs();
        UNROLL for (int b = 0; b < BATCH; b++) {
            const Unit<4 * SPLITS * BATCH> unit(args, 4 * step_of(b) + t);
            UNROLL for (int j = 0; j < HEIGHT / 8; j++) {
                UNROLL for (u32& word : pixels[b][j].words) word = FILL * 0x01010101u;
                if (unit.is_inside(windows[j])) pixels[b][j] = *(const Words<16>*)(unit.start + windows[j].corner);
            }
        }
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            if (turn) break;
            const int row = (threadIdx.x + round * THREADS) / RUNS;
            rows[round].locate(args, top + row);
            rows[round].inside &= HEIGHT * RUNS % THREADS == 0 || row < HEIGHT;
            const int count = tile.seek<RUN, CHANNELS>(args, rows[round], channel_of(round));
            fixed[round].load(args, rows[round].at, count);
            varying[round].load(args, rows[round].at, count);
        }
        // Without this fence and this branch, the assembler holds some loads back until others have landed.
        __syncwarp();
        if (step_of(0) >= STEPS) break;
        UNROLL for (int n = 0; n < 2 * BATCH; n++) {
            UNROLL for (int i = 0; i < WIDTH / 16 * (HEIGHT / 8); i++) {
                const int slab = i / (HEIGHT / 8), j = i % (HEIGHT / 8);
                mma_at<Operand>(sums[slab], j, filters[n / 2][slab][n % 2].words, pixels[n / 2][j].words + n % 2 * 2);
            }
        }
    }

    // An mma's rows g and g + 8 are filters 2g and 2g + 1.
    struct alignas(8) Pair { Sum first, second; };
    UNROLL for (int slab = 0; slab < WIDTH / 16; slab++) {
        UNROLL for (int i = 0; i < HEIGHT / 4; i++) {
            const Sum* pair = sums[slab] + i / 2 * 4 + i % 2;
            *(Pair*)&shared.sums[warp][i / 2 * 8 + 2 * t + i % 2][16 * slab + 2 * g] = {pair[0], pair[2]};
        }
    }
    __syncthreads();
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int n = threadIdx.x + round * THREADS;
        const int count = tile.seek<RUN, STORED_CHANNELS>(args, rows[round], channel_of(round));
        if (!count) continue;
        struct alignas(16) Part { Sum sums[RUN]; } total = {};
        UNROLL for (int split = 0; split < SPLITS; split++) {
            const Part each = *(const Part*)&shared.sums[split][n / RUNS][n % RUNS * RUN];
            UNROLL for (int i = 0; i < RUN; i++) total.sums[i] += each.sums[i];
        }
        finish<Formula>(args, rows[round].at, total.sums, count, fixed[round], varying[round]);
    }
}
