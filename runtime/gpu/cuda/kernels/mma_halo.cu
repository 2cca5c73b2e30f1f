// An int8 conv of narrow groups or few channels, on mma.sync. Memory bounds it, so it reads the image just once.
//
// A block keeps SLAB_BANDS bands of filters, and walks over tiles of the result. A tile's patch of the image, with
// its halo, comes by cp.async while the tile before it is computed. A warp keeps the weights of WIDTH filters in
// registers, and takes every DOWN-th 16 pixels. Each tap is the same ldmatrix, further on in the patch.
//
//      patch ┌───────────────┐            A warp has too few of a pixel's channels to fill a sector of memory,
//            │ ┌───────────┐ │            so results meet in shared memory, and leave 16 bytes a thread.
//            │ │ 16 pixels ··· ─► warps
//            │ │···        │ │            With a stride, a row of the patch holds the pixels of each phase together.
//            │ └───────────┘ │            `Pitches` put any eight pixels in turn on different banks, where they can.
//            └───────────────┘
#include "mma.cuh"

using Part = Columns<WIDTH>;
using Y = Formula::Y;
constexpr int ACROSS = SLAB_BANDS * Part::PARTS, DOWN = THREADS / 32 / ACROSS, SLICES = (SUMMED_UNITS + 1) / 2;
constexpr int SLABS = (BANDS + SLAB_BANDS - 1) / SLAB_BANDS, SLAB_WIDTH = SLAB_BANDS * BAND, RUNS = WIDTH / (4 * RUN);
constexpr int LAST_STRIDE = Strides::at(AXES - 1), PHASE = (Patch::Codes::at(AXES - 1) + LAST_STRIDE - 1) / LAST_STRIDE;

struct Shared {
    alignas(128) u8 patches[2][PATCH_BYTES];
    alignas(16) u8 results[(PIXELS + 15) / 16 * 16][RESULT_PITCH];
};
static_assert(sizeof(Shared) <= SHARED);

// Where a pixel of the patch lies.
DEVICE int place_of(const int* at) {
    const u32 last = at[AXES - 1];
    int place = (last % LAST_STRIDE * PHASE + last / LAST_STRIDE) * (int)Pitches::at(AXES - 1);
    UNROLL for (int axis = 0; axis < AXES - 1; axis++) place += at[axis] * (int)Pitches::at(axis);
    return place;
}

// Where a unit of the sum lies, from a window's corner. An odd count is made even with zero weights.
DEVICE int place_of_unit(int unit) {
    unit = minimum(unit, SUMMED_UNITS - 1);
    int at[AXES], tap = unit / SPAN;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--)
        at[axis] = tap % (int)Taps::at(axis) * (int)Dilations::at(axis), tap /= (int)Taps::at(axis);
    return place_of(at) + unit % SPAN * 16;
}

// A tile's first pixel.
struct Corner {
    Index at[AXES];

    DEVICE Corner(const Args& args, Index tile) {
        Tiles::split(args, args.backward ? (Index)Tiles::product(args) - 1 - tile : tile, at);
        UNROLL for (int axis = 0; axis < AXES; axis++) at[axis] *= (int)Tile::Codes::at(axis);
    }

    DEVICE Row row(const Args& args, int pixel) const {
        int within[AXES];
        Tile::split(args, pixel, within);
        Row row;
        row.inside = pixel < PIXELS;
        UNROLL for (int axis = 0; axis < AXES; axis++) {
            row.at[axis] = at[axis] + within[axis];
            if (Rows::Codes::at(axis) >= VARYING || Rows::Codes::at(axis) % Tile::Codes::at(axis))
                row.inside &= row.at[axis] < (Index)Rows::at(args, axis);
        }
        return row;
    }
};

DEVICE void copy_patch(const Args& args, u8* patch, const Corner& corner, int first_unit) {
#pragma unroll 2
    for (u32 i = threadIdx.x; i < PATCH_PIXELS * SLAB_SPAN; i += THREADS) {
        int within[AXES];
        Patch::split(args, int(i / SLAB_SPAN), within);
        Index at[AXES + 1];
        bool inside = true;
        UNROLL for (int axis = 0; axis < AXES; axis++) {
            at[axis] = corner.at[axis] * (int)Strides::at(axis) - (Index)Pads::at(args, axis) + within[axis];
            if (Leaves::at(axis)) inside &= Either<sizeof(Index) == 4, u32, u64>(at[axis]) < (Index)Image::at(args, axis);
        }
        at[AXES] = 16 * (first_unit + i % SLAB_SPAN);
        copy_unit_if(true, patch + place_of(within) + i % SLAB_SPAN * 16, X::address(args, at), inside);
    }
    cp_async_commit();
}

DEVICE void store_results(const Args& args, const Shared& shared, const Corner& corner, int first_channel) {
    constexpr int MOVES = (SLAB_WIDTH + MOVED - 1) / MOVED, BYTES = MOVED * sizeof(Y::Element);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < PIXELS * MOVES; i += THREADS) {
        Row row = corner.row(args, i / MOVES);
        const int channel = row.at[AXES] = first_channel + i % MOVES * MOVED;
        const auto moved = *(const Words<BYTES>*)&shared.results[i / MOVES][i % MOVES * BYTES];
        if (row.inside && (SLABS * MOVES * MOVED == STORED_CHANNELS || channel < STORED_CHANNELS))
            Y::store(args, row.at, (const Results<Formula, MOVED>&)moved,
                     run_length<MOVED, Size<STORED_CHANNELS>>(args, channel));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) mma_halo(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    const int lane = threadIdx.x % 32, t = lane % 4, down = warp_index() / ACROSS, slab = blockIdx.x % SLABS;
    const int number = slab * ACROSS + warp_index() % ACROSS, first_channel = slab * SLAB_WIDTH;
    const int first_unit = minimum(first_unit_of(slab * SLAB_BANDS), IMAGE_UNITS - SLAB_SPAN);
    const bool has_filters = BANDS % SLAB_BANDS == 0 || number < Part::COUNT;
    const Part part(has_filters ? number : 0);
    const Index tiles = Tiles::product(args), stride = gridDim.x / SLABS;
    Index tile = blockIdx.x / SLABS;

    // As [32 bytes of the sum, 8 filters, lane].
    const Words<8>* packed = (const Words<8>*)args.pointers[0] + (has_filters ? number : 0) * WIDTH * 4 + lane;
    Words<8> weights[SLICES][WIDTH / 8];
    UNROLL for (int i = 0; i < SLICES * (WIDTH / 8); i++)
        weights[i / (WIDTH / 8)][i % (WIDTH / 8)] =
            packed[i / (WIDTH / 8) * Part::COUNT * WIDTH * 4 + i % (WIDTH / 8) * 32];
    await_inputs();
    copy_patch(args, shared.patches[0], Corner(args, tile), first_unit);
    Formula::Fixed<RUN> fixed[RUNS];
    const int channel = part.first + t * RUN;
    UNROLL for (int i = 0; i < RUNS; i++) {
        Index at[AXES + 1] = {};
        at[AXES] = channel + i * 4 * RUN;
        fixed[i].load(args, at, part.count<RUN, CHANNELS>(args, at[AXES]));
    }

    for (int buffer = 0; tile < tiles; tile += stride, buffer ^= 1) {
        const Corner corner(args, tile);
        cp_async_wait<0>();
        __syncthreads();
        if (tile + stride < tiles) copy_patch(args, shared.patches[buffer ^ 1], Corner(args, tile + stride), first_unit);
        const u8* patch = shared.patches[buffer] + 16 * (part.first_unit - first_unit);
#pragma unroll UNROLLED
        for (int top = 16 * down; top < PIXELS && has_filters; top += 16 * DOWN) {
            Formula::Varying<RUN> varying[2][RUNS];
            UNROLL for (int i = 0; i < 2 * RUNS; i++) {
                Row row = corner.row(args, top + lane / 4 + i / RUNS * 8);
                const int count = part.seek<RUN, CHANNELS>(args, row, channel + i % RUNS * 4 * RUN);
                varying[i / RUNS][i % RUNS].load(args, row.at, count);
            }
            int at[AXES];
            Tile::split(args, minimum(top + lane % 16, PIXELS - 1), at);
            UNROLL for (int axis = 0; axis < AXES; axis++) at[axis] *= (int)Strides::at(axis);
            const u8* window = patch + place_of(at);
            Sum sums[WIDTH / 2] = {};
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                const int first = place_of_unit(2 * slice), gap = place_of_unit(2 * slice + 1) - first;
                u32 a[4];
                ldmatrix<false>(a, window + lane / 16 * gap + first);
                UNROLL for (int j = 0; j < WIDTH / 8; j++) mma_at<Operand>(sums, j, a, weights[slice][j].words);
            }
            UNROLL for (int n = 0; n < 2 * RUNS; n++) {
                constexpr int SIZE = sizeof(Y::Element), BYTES = RUN * SIZE;
                const int half = n / RUNS, i = n % RUNS, column = channel + i * 4 * RUN;
                const auto results = evaluate<Formula>(args, run_of<RUN>(sums, i, half).sums, fixed[i], varying[half][i]);
                u8* to = &shared.results[top + lane / 4 + 8 * half][(column - first_channel) * SIZE];
                if (BAND % WIDTH && column >= part.end) continue;
                if constexpr (BYTES == 2) *(u16*)to = results.words[0];
                else *(Words<maximum(BYTES, 4)>*)to = (const Words<maximum(BYTES, 4)>&)results;
            }
        }
        __syncthreads();
        store_results(args, shared, corner, first_channel);
    }
}
