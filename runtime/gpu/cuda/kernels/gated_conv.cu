// An int8 1×1 conv with few filters, and the pointwise step before it, such as a gate's multiply. Nothing is staged:
// pixels go from memory through that step into `mma`, and the filters come through L1, packed as its fragments.
//
// A warp takes 8 × ROWS pixels of one image, so that they share the step's other operands, and all the filters.
// Lane 4g + t holds pixels g, g + 8, …, and the t-th quarter of each part of their channels:
//
//     part     64 bytes │ 64 bytes │ … │ perhaps 32 │ perhaps 16
#include "problem.cuh"

constexpr int WHOLE_PARTS = PIECES / 4, TILES = FILTERS / 8, AXES = Pixels::COUNT + 2;

struct Place {
    Index at[AXES];
    bool inside;
};

// WORDS × 16 channels of a warp's pixels.
template <int WORDS> struct Part {
    static constexpr int LENGTH = 4 * WORDS;
    Pack<X::Element, LENGTH> pixels[ROWS];

    DEVICE void load(const Args& args, const X::Bits* const (&rows)[ROWS], int piece) {
        const int channel = 16 * piece + threadIdx.x % 4 * LENGTH;
        UNROLL for (int row = 0; row < ROWS; row++) pixels[row] = X::load_from<LENGTH>(args, rows[row] + channel);
    }

    DEVICE void multiply(const Args& args, Index image, int piece, int (&sums)[ROWS / 2][TILES][4]) const {
        Index at[AXES] = {image};
        const int channel = at[AXES - 1] = 16 * piece + threadIdx.x % 4 * LENGTH;
        const int count = CHANNELS % 16 ? minimum(LENGTH, CHANNELS - channel) : LENGTH;
        Prologue::Fixed<LENGTH> fixed;
        Prologue::Varying<LENGTH> by_image;
        fixed.load(args, at, count);
        by_image.load(args, at, count);
        Results<Prologue, LENGTH> made[ROWS];
        UNROLL for (int row = 0; row < ROWS; row++) {
            float values[LENGTH];
            UNROLL for (int i = 0; i < LENGTH; i++)
                values[i] = IS_BIASED ? pixels[row].biased(i) : pixels[row].template get<float>(i);
            made[row] = evaluate<Prologue>(args, values, fixed, by_image);
        }
        const auto* filters = (const Words<LENGTH>*)((const u32*)args.pointers[FILTERS_SLOT] + piece * TILES * 32);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const Words<LENGTH> b = filters[32 * tile + threadIdx.x % 32];
            UNROLL for (int i = 0; i < ROWS / 2 * ((WORDS + 1) / 2); i++) {
                const int m = i % (ROWS / 2), k = i / (ROWS / 2) * 2;
                const u32 *upper = made[2 * m].words + k, *lower = made[2 * m + 1].words + k;
                if constexpr (WORDS == 1) mma(i8(), sums[m][tile], {upper[0], lower[0]}, b.words[0]);
                else mma(i8(), sums[m][tile], {upper[0], lower[0], upper[1], lower[1]}, {b.words[k], b.words[k + 1]});
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gated_conv(const __grid_constant__ Args args) {
    Index work[2];
    Work::split(args, thread_index(args) / 32, work);
    const auto place = [&](int row) {
        const Index pixel = (work[1] * ROWS + row) * 8 + threadIdx.x % 32 / 4;
        Place found = {{work[0]}, pixel < Pixels::product(args)};
        Pixels::split(args, minimum<Index>(pixel, Pixels::product(args) - 1), found.at + 1);
        return found;
    };
    const X::Bits* rows[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) rows[row] = X::address(args, place(row).at);
    await_inputs();
    if (work[0] >= Work::at(args, 0)) return;

    Part<4> part;
    Part<2> half;
    Part<1> quarter;
    if (WHOLE_PARTS) part.load(args, rows, 0);
    if (PIECES & 2) half.load(args, rows, 4 * WHOLE_PARTS);
    if (PIECES & 1) quarter.load(args, rows, PIECES - 1);
    UNROLL for (int row = 0; row < ROWS; row++) Formula::Varying<RUN>().prefetch_to_l2(args, place(row).at);
    int sums[ROWS / 2][TILES][4] = {};
#pragma unroll 1
    for (int piece = 0; piece < 4 * WHOLE_PARTS; piece += 4) {
        const Part<4> loaded = part;
        if (piece + 4 < 4 * WHOLE_PARTS) part.load(args, rows, piece + 4);
        loaded.multiply(args, work[0], piece, sums);
    }
    if (PIECES & 2) half.multiply(args, work[0], 4 * WHOLE_PARTS, sums);
    if (PIECES & 1) quarter.multiply(args, work[0], PIECES - 1, sums);

    // The filters are in the order that gives each lane runs of adjacent channels. All loads come before any store.
    constexpr int GROUPS = FILTERS / (4 * RUN);
    const auto channel = [](int group) { return (4 * group + threadIdx.x % 4) * RUN; };
    const auto count = [&](int group, int all) {
        return (group + 1) * 4 * RUN <= all ? RUN : minimum<int>(RUN, all - channel(group));
    };
    Formula::Varying<RUN> varying[GROUPS][ROWS];
    UNROLL for (int i = 0; i < GROUPS * ROWS; i++) {
        Place pixel = place(i % ROWS);
        pixel.at[AXES - 1] = channel(i / ROWS);
        varying[i / ROWS][i % ROWS].load(args, pixel.at, count(i / ROWS, RESULTS));
    }
    UNROLL for (int group = 0; group < GROUPS; group++) {
        Formula::Fixed<RUN> fixed;
        UNROLL for (int row = 0; row < ROWS; row++) {
            Place pixel = place(row);
            pixel.at[AXES - 1] = channel(group);
            if (row == 0) fixed.load(args, pixel.at, count(group, RESULTS));
            int run[RUN];
            UNROLL for (int i = 0; i < RUN; i++) run[i] = sums[row / 2][group * RUN / 2 + i / 2][row % 2 * 2 + i % 2];
            const int stored = pixel.inside ? count(group, STORED_RESULTS) : 0;
            finish<Formula>(args, pixel.at, run, stored, fixed, varying[group][row]);
        }
    }
}
