// Squeeze-and-excite, up to its gate: the mean of each channel, and two int8 products of one row an image.
//
// A block takes up to 8 images, which are the columns of `mma`. The rows are filters, packed as its fragments. If
// there are few images, several blocks each do the mean and the first product, and a part of the second.
// What is constant is loaded while the kernel before this one still runs, as far as registers can hold it.
#include "image_totals.cuh"

constexpr int WARPS = THREADS / 32;

// A formula on TILE channels from `first` on, of CHANNELS in all. A thread takes one channel of every image.
template <class F, int TILE, int CHANNELS, bool STORED> struct Epilogue {
    static constexpr int EACH = (TILE + THREADS - 1) / THREADS, TEAMS = minimum(maximum(THREADS / TILE, 1), IMAGES);
    typename F::template Fixed<1> fixed[EACH];
    int first;

    static DEVICE int column(int i) { return (TEAMS > 1 ? threadIdx.x % TILE : threadIdx.x) + i * THREADS; }
    DEVICE bool has(int i) const { return column(i) < TILE && first + column(i) < CHANNELS; }

    DEVICE Epilogue(const Args& args, int first) : first(first) {
        UNROLL for (int i = 0; i < EACH; i++) {
            const Index at[3] = {0, 0, first + column(i)};
            fixed[i].load(args, at, has(i));
        }
    }

    // `value(image, column)` is the head's. `keep(image, column, bits)` is given each result.
    template <class Value, class Keep> DEVICE void apply(const Args& args, Index image, Value value, Keep keep) const {
        const int team = TEAMS > 1 ? threadIdx.x / TILE : 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            UNROLL for (int which = 0; which < IMAGES; which += TEAMS) {
                const Index at[3] = {image + which + team, 0, first + column(i)};
                if (!has(i) || team >= TEAMS || which + team >= IMAGES || at[0] >= Images::of(args)) continue;
                const decltype(value(0, 0)) s[1] = {value(which + team, column(i))};
                const auto result = evaluate<F>(args, s, fixed[i], typename F::template Varying<1>());
                if constexpr (STORED) F::Y::store(args, at, result, 1);
                keep(which + team, column(i), result.words[0]);
            }
        }
    }
};

// TILES × 16 filters over STEPS × 32 channels. Where the tiles are fewer than the warps, SHARES warps split each sum.
// A warp goes through its fragments in order, and always has the next HELD of them on their way.
template <class W, int TILES, int STEPS, int SHARES, int HELD> struct Product {
    static constexpr int UNITS = TILES * SHARES, TURNS = (UNITS + WARPS - 1) / WARPS;
    static constexpr int EACH = (STEPS + SHARES - 1) / SHARES;
    struct Shared {
        alignas(16) u32 x[IMAGES][STEPS * 8 + 4];
        int sums[SHARES][IMAGES][TILES * 16 + 4];

        DEVICE void set(int image, int channel, u32 bits) { ((u8*)x[image])[channel] = bits; }

        DEVICE int sum(int image, int filter) const {
            int total = 0;
            UNROLL for (int share = 0; share < SHARES; share++) total += sums[share][image][filter];
            return total;
        }
    };
    static constexpr int COUNT = TURNS * EACH, RING = minimum(HELD, COUNT);
    Pack<i32, 4> held[RING];
    int first_tile;

    DEVICE void request(const Args& args, int index) {
        const u32 unit = threadIdx.x / 32 + index / EACH * WARPS;
        const int tile = first_tile + unit / SHARES, step = unit % SHARES * EACH + index % EACH;
        const Index at[4] = {tile, step, (int)threadIdx.x % 32, 0};
        const bool exists = (UNITS % WARPS == 0 || unit < UNITS) && (STEPS % SHARES == 0 || step < STEPS);
        held[index % RING] = W::template load<4>(args, at, exists ? 4 : 0);
    }

    DEVICE void start(const Args& args, int first) {
        first_tile = first;
        UNROLL for (int i = 0; i < RING; i++) request(args, i);
    }

    DEVICE void multiply(const Args& args, Shared& shared) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const u32 unit = threadIdx.x / 32 + turn * WARPS;
            int sums[4] = {};
            UNROLL for (int i = 0; i < EACH; i++) {
                const int index = turn * EACH + i, step = minimum<int>(unit % SHARES * EACH + i, STEPS - 1);
                const u32* b = shared.x[minimum(g, IMAGES - 1)] + 8 * step + t;
                mma(i8(), sums, held[index % RING].words, {b[0], b[4]});
                if (index + RING < COUNT) request(args, index + RING);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                const int image = 2 * t + i % 2, filter = unit / SHARES * 16 + g + i / 2 * 8;
                if (unit < UNITS && image < IMAGES) shared.sums[unit % SHARES][image][filter] = sums[i];
            }
        }
    }
};

using Squeeze = Product<SqueezeFilters, (HIDDEN + 15) / 16, (CHANNELS + 31) / 32, SQUEEZE_SHARES, HELD>;
using Gate = Product<GateFilters, GATE_TILES, (HIDDEN + 31) / 32, GATE_SHARES, HELD>;

struct Shared {
    ImageTotals totals;
    Squeeze::Shared squeeze;
    Gate::Shared gate;
};
static_assert(sizeof(Shared) <= SHARED);

extern "C" __global__ void __launch_bounds__(THREADS, 1) excite(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    Shared& shared = *(Shared*)dynamic_shared;
    const Index image = (Index)(block_index(args) / PARTS) * IMAGES;
    const int first_tile = block_index(args) % PARTS * GATE_TILES;
    constexpr bool HOLDS_BOTH = Squeeze::RING + Gate::RING <= HELD;
    Squeeze squeeze;
    Gate gate;
    squeeze.start(args, 0);
    if (HOLDS_BOTH) gate.start(args, first_tile);
    const Epilogue<Mean, CHANNELS, CHANNELS, STORES_MEAN> means(args, 0);
    const Epilogue<Hidden, HIDDEN, HIDDEN, STORES_HIDDEN> hidden(args, 0);
    const Epilogue<Formula, GATE_TILES * 16, GATES, true> gates(args, first_tile * 16);
    await_inputs();

    shared.totals.gather(args, image, 0, 0, Pixels::product(args));
    __syncthreads();
    means.apply(
        args, image, [&](int i, int c) { return shared.totals.pooled(args, i, c); },
        [&](int i, int c, u32 bits) { shared.squeeze.set(i, c, bits); });
    __syncthreads();
    squeeze.multiply(args, shared.squeeze);
    if (!HOLDS_BOTH) gate.start(args, first_tile);
    __syncthreads();
    hidden.apply(
        args, image, [&](int i, int c) { return shared.squeeze.sum(i, c); },
        [&](int i, int c, u32 bits) { shared.gate.set(i, c, bits); });
    __syncthreads();
    gate.multiply(args, shared.gate);
    __syncthreads();
    gates.apply(args, image, [&](int i, int c) { return shared.gate.sum(i, c); }, [](int, int, u32) {});
}
