// A 2-D depthwise conv of bytes with any window, from a tile in shared memory. If EXPANDS, the tile is made here by
// the 1×1 conv before it, and never reaches memory. If SUMS, each block also adds up its results by image and channel.
//
// A block takes WIDTH channels of a tile of IMAGES images. A *quad* is four pixels of a row, and shared memory has a
// word for each channel of each quad, which is what dp4a wants:
//
//     wide[image][row][quad][channel]       p0 p1 p2 p3 │ p4 p5 p6 p7
//     taps of column 0                      w0 w1 w2 w3 │ w4  0  0  0
//     taps of column 1                       0 w0 w1 w2 │ w3 w4  0  0
//
// The 1×1 conv has filters for rows and pixels for columns, so that after two products lane 4g + t holds quad t of
// channels 2g and 2g + 1. Then a thread filters RUN channels of ROWS × COLUMNS outputs at a time, walking down.
//
// A block takes TURNS tiles, each below the last. The KEPT rows that two tiles share are moved up, not made again.
#include "problem.cuh"

constexpr int WARPS = THREADS / 32, LANES = WIDTH / RUN;
constexpr int HEIGHT = (ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int KEPT = maximum(HELD_ROWS - BANDS * ROWS * STRIDE_H, 0), ROW_STORES = HELD_QUADS * PITCH / 4;
constexpr int MOST_QUADS = (IMAGES * HELD_ROWS * MADE_QUADS + 3) / 4 * 4;
constexpr u32 FILLED = (FILL & 0xff) * 0x01010101u, ALL_FILL = 0x7654;

// Where a quad comes from and goes to. `selector` keeps the pixels in the image, and takes the fill for others.
struct alignas(2 * sizeof(Index)) Quad {
    Index offset;
    u16 selector, slot;

    DEVICE bool has(int pixel) const { return !(selector >> 4 * pixel & 4); }
};

struct Shared {
    alignas(16) u32 wide[IMAGES * HELD_ROWS * HELD_QUADS * PITCH];
    Quad quads[MOST_QUADS];
    int sums[IMAGES][WIDTH];
};
static_assert(sizeof(Shared) <= SHARED && sizeof(Shared::wide) < 4 << 16 && (TURNS == 1 || IMAGES == 1));

DEVICE const X::Bits* pixel_of(const Args& args, const Quad& quad, int pixel, int channel) {
    return (const X::Bits*)args.pointers[X_SLOT] + (quad.offset + pixel * (Index)X::Strides::at(args, 2) + channel);
}

struct Tile {
    Index image, top, left, place;
    int channel;
    int first_row, last_row, quads;  // the held rows that are new and in the image, and how many quads they have

    DEVICE Tile(const Args& args) {
        Index at[4];
        Tiles::split(args, (Index)block_index(args), at);
        image = at[0] * IMAGES, top = at[1] * TURNS * BANDS * ROWS, left = at[2] * STRIPS * COLUMNS;
        channel = at[3] * WIDTH, place = at[1] * Tiles::at(args, 2) + at[2];
        find_rows(args, 0);
    }

    DEVICE void find_rows(const Args& args, int kept) {
        const Index y = top * STRIDE_H - PAD_H;
        first_row = maximum<Index>(-y, kept), last_row = minimum<Index>(ImageH::of(args) - y, HELD_ROWS);
        quads = maximum(last_row - first_row, 0) * IMAGES * MADE_QUADS;
    }

    DEVICE Tile below(const Args& args) const {
        Tile next = *this;
        next.top += BANDS * ROWS;
        next.find_rows(args, KEPT);
        return next;
    }

    DEVICE void list_quads(const Args& args, Shared& shared) const {
#pragma unroll 1
        for (int i = threadIdx.x; i < MOST_QUADS; i += THREADS) {
            const Quad found = shared.quads[i] = quad(args, i);
            UNROLL for (int p = 0; p < 4 && PREFETCHES; p += READ_CHANNELS <= 32 ? 4 : 1)
                if (found.has(p)) prefetch_global(pixel_of(args, found, p, EXPANDS ? 0 : channel));
        }
    }

    DEVICE Quad quad(const Args& args, u32 index) const {
        const int column = index % MADE_QUADS + FIRST_QUAD, which = index / MADE_QUADS % IMAGES;
        const int row = index / (MADE_QUADS * IMAGES) + first_row;
        const Index at[4] = {image + which, top * STRIDE_H - PAD_H + row, left * STRIDE_W - LEAD + 4 * column, 0};
        u32 selector = 0x3210;
        UNROLL for (int p = 0; p < 4; p++) selector |= (at[2] + p < 0 || at[2] + p >= ImageW::of(args)) << (4 * p + 2);
        if (index >= quads || at[0] >= Out::at(args, 0)) selector = ALL_FILL;
        const int slot = ((which * HELD_ROWS + row) * HELD_QUADS + column) * PITCH;
        return {X::Strides::dot(args, at), (u16)selector, (u16)slot};
    }
};

// Fills the tile from memory. A thread turns 8 channels of a quad, and has AT_ONCE such loads in flight.
struct Loader {
    static constexpr int RUNS = WIDTH / 8;

    DEVICE Loader(const Args&, const Tile&) {}

    DEVICE void fill(const Args& args, Shared& shared, const Tile& tile) const {
        constexpr u32 FLIP = SAME<X::Element, u8> ? 0x80808080 : 0;
#pragma unroll 1
        for (u32 first = threadIdx.x; first < tile.quads * RUNS; first += AT_ONCE * THREADS) {
            u32 words[AT_ONCE][2][4], slots[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const u32 item = minimum<u32>(first + i * THREADS, tile.quads * RUNS - 1);
                const Quad quad = shared.quads[item / RUNS];
                const int channel = tile.channel + item % RUNS * 8;
                const bool exists = READ_CHANNELS % WIDTH == 0 || channel < READ_CHANNELS;
                const int count = run_length<8, Size<READ_CHANNELS>>(args, channel);
                slots[i] = quad.slot + item % RUNS * 8;
                UNROLL for (int p = 0; p < 4; p++) {
                    Pack<X::Element, 8> run = {{FILLED ^ FLIP, FILLED ^ FLIP}};
                    if (exists && quad.has(p)) run = X::load_from<8>(args, pixel_of(args, quad, p, channel), count);
                    words[i][0][p] = run.words[0], words[i][1][p] = run.words[1];
                }
            }
            UNROLL for (int i = 0; i < 2 * AT_ONCE; i++) {
                u32(&w)[4] = words[i / 2][i % 2];
                transpose_bytes(w);
                const Words<16> turned = {w[0] ^ FLIP, w[1] ^ FLIP, w[2] ^ FLIP, w[3] ^ FLIP};
                if (first + i / 2 * THREADS < tile.quads * RUNS)
                    ((Words<16>*)&shared.wide[slots[i / 2]])[i % 2] = turned;
            }
        }
    }
};

// Fills the tile with the 1×1 conv. A warp keeps the filters of 16 × FILTER_TILES channels, and takes four quads at a
// time. Of a pixel's PIECES × 16 bytes, lane t reads the t-th quarter of each 64, then of a last 32 and a last 16.
struct Expander {
    static constexpr int PARTS = WIDTH / (16 * FILTER_TILES), SHARERS = WARPS / PARTS;
    u32 filters[FILTER_TILES][PIECES][2];
    Expand::Fixed<2> fixed[FILTER_TILES];
    const u8* origin;  // of what this lane reads of a quad
    int channel, quarter;
    u32 absent;  // the selector's bit for this lane's first pixel

    static DEVICE constexpr int words_from(int piece) { return PIECES - piece >= 4 ? 4 : PIECES - piece >= 2 ? 2 : 1; }

    DEVICE Expander(const Args& args, const Tile& tile) {
        const int lane = threadIdx.x % 32, first = threadIdx.x / 32 % PARTS * FILTER_TILES * 16;
        channel = pinned(first + lane / 4 * 2), quarter = pinned(lane % 4 * 4), absent = pinned(4 << (lane & 4));
        origin = (const u8*)pinned((u64)pixel_of(args, {}, lane / 4 % 2, quarter * words_from(0)));
        __builtin_assume(__isGlobal(origin));
        UNROLL for (int m = 0; m < FILTER_TILES; m++) {
            const Index at[4] = {0, 0, 0, tile.channel + channel + 16 * m};
            fixed[m].load(args, at, CHANNELS % WIDTH ? minimum<int>(2, CHANNELS - at[3]) : 2);
            UNROLL for (int p = 0; p < PIECES; p++) {
                const Index fragment[4] = {(tile.channel + first) / 16 + m, p, lane, 0};
                const auto pair = Filters::load<2>(args, fragment);
                filters[m][p][0] = pair.words[0], filters[m][p][1] = pair.words[1];
            }
        }
    }

    template <int FIRST = 0> DEVICE void read(u32 (&to)[PIECES], const u8* pixel) const {
        if constexpr (FIRST < PIECES) {
            constexpr int WORDS = words_from(FIRST);
            const auto moved = *(const Words<4 * WORDS>*)(pixel + (WORDS - words_from(0)) * quarter + 16 * FIRST);
            UNROLL for (int i = 0; i < WORDS; i++) to[FIRST + i] = moved.words[i];
            read<FIRST + WORDS>(to, pixel);
        }
    }

    // Column 2t + i of product j is pixel 2j + i of quad t.
    DEVICE void request(const Args& args, u32 (&pixels)[2][PIECES], const Quad quad) const {
        UNROLL for (int j = 0; j < 2; j++)
            if (!(quad.selector & absent << 8 * j))
                read(pixels[j], origin + quad.offset + 2 * j * X::Strides::at(args, 2));
    }

    DEVICE void fill(const Args& args, Shared& shared, const Tile& tile) const {
        static_assert(!EXPANDS || WARPS % PARTS == 0);
        u32 pixels[2][PIECES] = {};
        int first = threadIdx.x / (32 * PARTS) * 4;
        const Quad* reading = shared.quads + pinned(first + threadIdx.x % 32 / 8);
        const Quad* writing = shared.quads + pinned(first + threadIdx.x % 4);
        if (first < tile.quads) request(args, pixels, *reading);
#pragma unroll 1
        for (; first < tile.quads; writing += 4 * SHARERS) {
            int sums[FILTER_TILES][2][4] = {};
            UNROLL for (int p = 0; p < PIECES; p += 2) {
                UNROLL for (int i = 0; i < 2 * FILTER_TILES; i++) {
                    const u32 *a = filters[i / 2][p], *b = pixels[i % 2] + p;
                    if (p + 1 < PIECES) mma(i8(), sums[i / 2][i % 2], {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
                    else mma(i8(), sums[i / 2][i % 2], {a[0], a[1]}, b[0]);
                }
            }
            first += 4 * SHARERS, reading += 4 * SHARERS;
            if (first < tile.quads) request(args, pixels, *reading);
            const Quad quad = *writing;
            UNROLL for (int m = 0; m < FILTER_TILES; m++) {
                Words<8> made;
                UNROLL for (int c = 0; c < 2; c++) {
                    const auto value = [&](int p) {
                        return Expand::apply(args, sums[m][p / 2][2 * c + p % 2], fixed[m], Runs<2>(), c);
                    };
                    const u32 word = looked_up<Expand>(args, pack_bytes<true>(value(0), value(1), value(2), value(3)));
                    made.words[c] = IS_RAGGED ? __byte_perm(word, FILLED, quad.selector) : word;
                }
                if (quad.selector != ALL_FILL) ((Words<8>*)(shared.wide + channel + quad.slot))[8 * m] = made;
            }
        }
    }
};

// Whether any tap of a column lands on a word of its strip.
DEVICE constexpr bool is_used(int word, int column) {
    bool found = false;
    for (int tap = 0; tap < TAPS_W; tap++) found |= (TAPS_SKEW + column * STRIDE_W + tap * DILATION_W) / 4 == word;
    return found;
}

// Sums of a strip's results. Two channels share a register, as the sum of one is less than 2^12 either way.
struct Totals {
    static_assert(ROWS * COLUMNS * 255 < 1 << 12);
    int pairs[2];

    DEVICE void take(u32 bytes, bool counts) {
        const u32 factors = counts ? 1 << 29 | 1 : 0;
        pairs[0] = dot2<SAME<Formula::Y::Element, i8>, false>(factors, bytes, pairs[0]);
        pairs[1] = dot2<SAME<Formula::Y::Element, i8>, true>(factors, bytes, pairs[1]);
    }

    DEVICE int of(int channel) const {
        const int high = (pairs[channel / 2] + (1 << 12)) >> 13;
        return channel % 2 ? high : pairs[channel / 2] - high * (1 << 13);
    }
};

// The depthwise conv. A strip starts SKEW pixels into its first quad. If that differs from strip to strip, the
// pixels are shifted into place, and otherwise the taps already are.
struct Filter {
    static constexpr bool SHIFTS = COLUMNS * STRIDE_W % 4;
    Pack<i32, RUN> taps[TAPS_H][COLUMNS][WORDS];
    Formula::Fixed<RUN> fixed;

    DEVICE void load(const Args& args, const Tile& tile) {
        const int channel = tile.channel + threadIdx.x % LANES * RUN;
        UNROLL for (int i = 0; i < TAPS_H * COLUMNS * WORDS; i++) {
            const Index at[4] = {i / (COLUMNS * WORDS), i / WORDS % COLUMNS, i % WORDS, channel};
            if (is_used(at[2], at[1])) taps[at[0]][at[1]][at[2]] = Taps::load<RUN>(args, at);
        }
        const Index at[4] = {0, 0, 0, channel};
        fixed.load(args, at, count<CHANNELS>(args, channel));
    }

    template <int ALL> static DEVICE int count(const Args& args, int channel) {
        return ALL % WIDTH && channel >= ALL ? 0 : run_length<RUN, Size<ALL>>(args, channel);
    }

    // Whether an output lies in the image, if it is at `place` of the LENGTH that its strip has along AXIS.
    template <int AXIS, int LENGTH> static DEVICE bool exists(const Args& args, const Index* at, int place) {
        return place == 0 || Size<Out::Codes::at(AXIS)>::is_multiple(LENGTH) || at[AXIS] < Out::at(args, AXIS);
    }

    // Adds the stored results to `totals`.
    DEVICE void strip(const Args& args, const u32* from, int skew, const Index (&corner)[4], Totals& totals) const {
        const u32 selector = 0x3210 + 0x1111 * skew;
        int sums[ROWS][COLUMNS][RUN] = {};
        UNROLL for (int y = 0; y < HEIGHT; y++) {
            Words<4 * RUN> words[LOADS];
            UNROLL for (int q = 0; q < LOADS; q++)
                words[q] = *(const Words<4 * RUN>*)(from + (y * HELD_QUADS + q) * PITCH);
            UNROLL for (int i = 0; i < WORDS * RUN && SHIFTS; i++) {
                u32& word = words[i / RUN].words[i % RUN];
                word = __byte_perm(word, words[minimum(i / RUN + 1, LOADS - 1)].words[i % RUN], selector);
            }
            UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) {
                const int row = i / COLUMNS, column = i % COLUMNS, reach = y - row * STRIDE_H, r = reach / DILATION_H;
                if (reach < 0 || reach % DILATION_H || r >= TAPS_H) continue;
                int(&sum)[RUN] = sums[row][column];
                UNROLL for (int j = 0; j < WORDS * RUN; j++) {
                    const int q = j / RUN, c = j % RUN;
                    if (is_used(q, column)) sum[c] = dot4<true>(words[q].words[c], taps[r][column][q].words[c], sum[c]);
                }
                if (r < TAPS_H - 1) continue;
                const Index at[4] = {corner[0], corner[1] + row, corner[2] + column, corner[3]};
                const bool inside = exists<1, ROWS>(args, at, row) && exists<2, COLUMNS>(args, at, column);
                Formula::Varying<RUN> varying;
                varying.load(args, at, inside ? count<CHANNELS>(args, at[3]) : 0);
                const auto results = evaluate<Formula>(args, sum, fixed, varying);
                if (inside) Formula::Y::store(args, at, results, count<STORED_CHANNELS>(args, at[3]));
                if (SUMS) totals.take(results.words[0], inside);
            }
        }
    }

    DEVICE void apply(const Args& args, Shared& shared, const Tile& tile) const {
        const int channel = threadIdx.x % LANES * RUN;
        if (threadIdx.x >= THREADS / LANES * LANES || !count<STORED_CHANNELS>(args, tile.channel + channel)) return;
#pragma unroll 1
        for (u32 item = threadIdx.x / LANES; item < IMAGES * BANDS * STRIPS; item += THREADS / LANES) {
            const int left = item % STRIPS * COLUMNS, top = item / STRIPS % BANDS * ROWS;
            const int which = item / (STRIPS * BANDS);
            const Index corner[4] = {tile.image + which, tile.top + top, tile.left + left, tile.channel + channel};
            if (corner[0] >= Out::at(args, 0) || corner[1] >= Out::at(args, 1) || corner[2] >= Out::at(args, 2))
                continue;
            const u32 x = left * STRIDE_W + SKEW, quad = (which * HELD_ROWS + top * STRIDE_H) * HELD_QUADS + x / 4;
            Totals totals = {};
            strip(args, shared.wide + quad * PITCH + channel, x % 4, corner, totals);
            UNROLL for (int c = 0; c < RUN && SUMS; c++) atomicAdd(&shared.sums[which][channel + c], totals.of(c));
        }
    }
};

// Readies shared memory for the next `tile`, once every warp has filtered the last.
DEVICE void move_down(Shared& shared, const Tile& tile) {
    constexpr int STORES = KEPT * ROW_STORES, EACH = (STORES + THREADS - 1) / THREADS;
    Words<16>*wide = (Words<16>*)shared.wide, kept[maximum(EACH, 1)];
    UNROLL for (int i = 0; i < EACH; i++)
        kept[i] = wide[(HELD_ROWS - KEPT) * ROW_STORES + minimum<int>(i * THREADS + threadIdx.x, STORES - 1)];
    __syncthreads();
    UNROLL for (int i = 0; i < EACH; i++)
        if (i * THREADS + threadIdx.x < STORES) wide[i * THREADS + threadIdx.x] = kept[i];
#pragma unroll 1
    for (int i = maximum(tile.last_row, KEPT) * ROW_STORES + threadIdx.x; i < HELD_ROWS * ROW_STORES; i += THREADS)
        wide[i] = {FILLED, FILLED, FILLED, FILLED};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) depthwise_tiles(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    Shared& shared = *(Shared*)dynamic_shared;
    Tile tile(args);
    Either<EXPANDS, Expander, Loader> source(args, tile);
    Filter filter;
    if (EAGER) filter.load(args, tile);
    constexpr int STORES = sizeof(shared.wide) / 16;
    UNROLL for (int i = 0; i < STORES; i += THREADS)
        if (i + threadIdx.x < STORES) ((Words<16>*)shared.wide)[i + threadIdx.x] = {FILLED, FILLED, FILLED, FILLED};
    tile.list_quads(args, shared);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < IMAGES * WIDTH && SUMS; i += THREADS) shared.sums[i / WIDTH][i % WIDTH] = 0;
    __syncthreads();
    await_inputs();

#pragma unroll 1
    for (int turn = 1;; turn++) {
        source.fill(args, shared, tile);
        if (!EAGER) filter.load(args, tile);
        __syncthreads();
        const Tile next = tile.below(args);
        const bool is_last = turn == TURNS || next.top >= Out::at(args, 1);
        if (!is_last) next.list_quads(args, shared);
        filter.apply(args, shared, tile);
        if (is_last) break;
        tile = tile.below(args);
        tile.channel = pinned(tile.channel);  // so that taps and filters are loaded again, rather than both held
        if (!EAGER) source = {args, tile};
        move_down(shared, tile);
    }
    if constexpr (SUMS) {
        __syncthreads();
#pragma unroll 1
        for (u32 i = threadIdx.x; i < IMAGES * WIDTH; i += THREADS) {
            const Index at[3] = {tile.image + (int)(i / WIDTH), tile.place, tile.channel + (int)(i % WIDTH)};
            if (at[0] < Out::at(args, 0) && at[2] < CHANNELS)
                *Sums::address(args, at) = shared.sums[i / WIDTH][i % WIDTH];
        }
    }
}
