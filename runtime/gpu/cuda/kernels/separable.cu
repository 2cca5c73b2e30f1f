// A 1×1 conv that widens (if EXPANDS), a 3×3 depthwise conv, and a 1×1 conv. Neither wide tensor reaches memory.
//
// A block walks down four strips of OUT columns, ROWS rows at a time, with a warp for each 16 wide channels.
// The first product has filters for rows and pixels for columns, so that lane 4g + t ends up with one row of
// strip t in channels 2g and 2g + 1. Rounded, those are already the words that dp4a wants:
//
//     word j        p[2j]  p[2j+1]  p[2j+2]  p[2j+3]
//     column 2j      w0      w1       w2       0           at stride 2, column j
//     column 2j+1    0       w0       w1       w2
//
// The depthwise results are transposed through shared memory into rows of channels, for the last product.
// Shared memory holds both tensors as matrices: 16 channels of a pair of pixels from each of the four strips.
#include "tiles.cuh"

constexpr int WARPS = THREADS / 32, SLICES = (WARPS + 1) / 2, RUN = WIDTH / 4;
constexpr int WORDS = OUT * STRIDE / 2, PAIRS = WORDS + 1, HELD_PAIRS = (PAIRS + 3) / 4 * 4;
constexpr int KEPT = 3 - STRIDE, NEW_ROWS = ROWS * STRIDE, TILES = ROWS * OUT / 4;
constexpr int COLUMN_TILES = (CHANNELS + WIDTH - 1) / WIDTH;
constexpr u32 FILLED = (FILL & 0xff) * 0x01010101u;

using Piece = Words<16>;

struct Shared {
    Piece x[2][NEW_ROWS][HELD_PAIRS * PIECES * 8];
    Piece middle[2][2 * SLICES][TILES * 16];
    Piece weights[COLUMN_TILES * SLICES * WIDTH / 16 * 32];
    FixedTable<Formula, RUN, COLUMN_TILES * WIDTH, CHANNELS> fixed;
};
static_assert(sizeof(Shared) <= SHARED);

// Whether padding can reach a word that an output needs.
DEVICE constexpr bool may_pad(int word) {
    if (!ImageW::IS_FIXED) return true;
    const int edge = ImageW::FIXED - ((Strips::Codes::at(1) - 1) * OUT * STRIDE - PAD_W + 2 * word);
    return 2 * word < PAD_W || (PADS_RIGHT && 0 <= edge && edge < 4);
}

struct Strip {
    Index image;
    int left;

    DEVICE Strip(const Args& args, int which) {
        int block[2], strip[2];
        Bands::split(args, (int)block_index(args), block);
        Strips::split(args, block[0] * 4 + which, strip);
        image = strip[0], left = strip[1] * OUT;
    }
};

// Pixels outside the image are read from its edge, and replaced later.
DEVICE void request(const Args& args, Piece (&to)[NEW_ROWS][HELD_PAIRS * PIECES * 8], int first_row) {
    const Strip strip(args, threadIdx.x / 2 % 4);
    UNROLL for (int first = 0; first < PAIRS * PIECES * 8; first += THREADS) {
        const u32 slot = first + threadIdx.x;
        if (slot >= PAIRS * PIECES * 8) break;
        const int x = strip.left * STRIDE - PAD_W + slot / (8 * PIECES) * 2 + slot % 2;
        Index at[4] = {minimum<Index>(strip.image, Rows::at(args, 0) - 1)};
        at[2] = maximum(0, minimum<int>(x, ImageW::of(args) - 1));
        at[3] = slot / 8 % PIECES * 16;
        UNROLL for (int row = 0; row < NEW_ROWS; row++) {
            at[1] = maximum(0, minimum<int>(first_row + row, ImageH::of(args) - 1));
            cp_async_16(&to[row][slot], X::address(args, at));
        }
    }
}

// A thread's two wide channels: their weights and formulas.
struct Channels {
    u32 filters[2 * PIECES], taps[2][3], offset;
    u32 padding[WORDS];  // for each byte, a selector that keeps it or takes the fill
    Expand::Fixed<2> expand;
    Depthwise::Fixed<2> depthwise;

    DEVICE Channels(const Args& args) {
        const Index at[4] = {0, 0, 0, (int)threadIdx.x / 4 * 2};
        const int count = minimum<int>(2, WIDE_CHANNELS - at[3]), t = threadIdx.x % 4;
        expand.load(args, at, count);
        depthwise.load(args, at, count);
        UNROLL for (int i = 0; i < 2 * PIECES && EXPANDS; i++)
            filters[i] = ((const u32*)args.pointers[2])[((at[3] + i % 2) * PIECES + i / 2) * 4 + t];
        UNROLL for (int i = 0; i < 6; i++) taps[i / 3][i % 3] = ((const u32*)args.pointers[1])[at[3] * 3 + i];
        const int left = Strip(args, t).left * STRIDE - PAD_W;
        UNROLL for (int j = 0; j < WORDS; j++) {
            u32 selector = 0x3210;
            UNROLL for (int p = 0; p < 4; p++)
                selector |= ((u32)(left + 2 * j + p) >= ImageW::of(args)) << (4 * p + 2);
            if (may_pad(j)) padding[j] = pinned(selector);
        }
        const int lane = threadIdx.x % 32;
        offset = pinned<u32>(EXPANDS ? lane : (lane / 8 * PIECES + threadIdx.x / 32) * 8 + lane % 8);
    }

    // Row `y` of the wide image, from that row of x.
    DEVICE void widen(const Args& args, u32 (&words)[2][WORDS], const Piece* x, int y) const {
        x += offset;
        if constexpr (EXPANDS) {
            u32 pixels[HELD_PAIRS * PIECES], word[2] = {};
            UNROLL for (int m = (PAIRS * PIECES - 1) / 4 * 4; m >= 0; m -= 4)
                ldmatrix<false>(pixels + m, x + 8 * m);
            UNROLL for (int j = PAIRS - 1; j >= 0; j--) {
                int sums[4] = {};
                UNROLL for (int p = 0; p < PIECES; p += 2) {
                    const u32 *a = filters + 2 * p, *b = pixels + j * PIECES + p;
                    if (p + 1 < PIECES) mma(i8(), sums, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
                    else mma(i8(), sums, {a[0], a[1]}, b[0]);
                }
                UNROLL for (int c = 0; c < 2; c++) {
                    const auto value = [&](int sum) { return Expand::apply(args, sum, expand, Runs<2>(), c); };
                    const bool is_spare = STRIDE == 2 && j == WORDS;
                    word[c] = push_bytes<true>(value(sums[2 * c]), is_spare ? 0 : value(sums[2 * c + 1]), word[c]);
                    word[c] = looked_up<Expand>(args, word[c], is_spare ? 1 : 2);
                    if (j < WORDS) words[c][j] = word[c];
                }
            }
        } else {
            u32 pairs[HELD_PAIRS];
            UNROLL for (int j = 0; j < PAIRS; j += 4) ldmatrix<true>(pairs + j, x + j * PIECES * 8);
            UNROLL for (int j = 0; j < WORDS; j++) {
                words[0][j] = __byte_perm(pairs[j], pairs[j + 1], 0x6420);
                words[1][j] = __byte_perm(pairs[j], pairs[j + 1], 0x7531);
            }
        }
        UNROLL for (int i = 0; i < 2 * WORDS; i++) {
            u32& word = words[i / WORDS][i % WORDS];
            if (may_pad(i % WORDS)) word = __byte_perm(word, FILLED, padding[i % WORDS]);
        }
        if ((u32)y >= ImageH::of(args)) {
            UNROLL for (int i = 0; i < 2 * WORDS; i++) words[i / WORDS][i % WORDS] = FILLED;
            __syncwarp();  // makes this a branch, rather than a select for every word of every row
        }
    }

    // Both channels of a pair of outputs, given the three rows under them.
    DEVICE u32 filter(const Args& args, const u32 (*rows)[2][WORDS], int pair) const {
        float values[2][2];
        UNROLL for (int i = 0; i < 4; i++) {
            const int column = i / 2, c = i % 2, j = STRIDE == 1 ? pair : 2 * pair + column;
            int sum = 0;
            UNROLL for (int r = 0; r < 3; r++)
                sum = dot4<true>(rows[r][c][j], taps[c][r] << (STRIDE == 1 ? 8 * column : 0), sum);
            values[column][c] = Depthwise::apply(args, sum, depthwise, Runs<2>(), c);
        }
        return looked_up<Depthwise>(args, pack_bytes<true>(values[0][0], values[0][1], values[1][0], values[1][1]));
    }
};

// The last conv, for the rows from `top` on. A warp takes 16 pixels by WIDTH filters at a time.
DEVICE void project(const Args& args, const Shared& shared, int buffer, int top) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    const Strip strip(args, lane / 8);
#pragma unroll 1
    for (u32 item = WARPS - 1 - warp_index(); item < TILES * COLUMN_TILES; item += WARPS) {
        const int tile = item % TILES, column_tile = item / TILES, channel = column_tile * WIDTH + t * RUN;
        Row rows[2];
        Formula::Varying<RUN> varying[2];
        UNROLL for (int r = 0; r < 2; r++) {
            const u32 output = 4 * tile + 2 * r;
            Index* at = rows[r].at;
            at[0] = strip.image, at[1] = top + output / OUT, at[2] = strip.left + output % OUT + lane / 4 % 2;
            rows[r].inside = at[0] < Rows::at(args, 0) && at[1] < Rows::at(args, 1) && at[2] < Rows::at(args, 2);
            rows[r].prefetch<RUN, WIDTH, CHANNELS>(args, channel, varying[r]);
        }
        int sums[WIDTH / 8][4] = {};
        UNROLL for (int k = 0; k < SLICES; k++) {
            u32 a[4];
            ldmatrix<false>(a, &shared.middle[buffer][2 * k + lane / 16][16 * tile + lane % 16]);
            UNROLL for (int i = 0; i < WIDTH / 16; i++) {
                const Piece b = shared.weights[((column_tile * SLICES + k) * (WIDTH / 16) + i) * 32 + lane];
                mma(i8(), sums[2 * i], a, {b.words[0], b.words[1]});
                mma(i8(), sums[2 * i + 1], a, {b.words[2], b.words[3]});
            }
        }
        const auto fixed = shared.fixed.entries[4 * column_tile + t];
        UNROLL for (int r = 0; r < 2; r++) {
            int run[RUN];
            UNROLL for (int i = 0; i < RUN; i++) run[i] = sums[i / 2][2 * r + i % 2];
            rows[r].store<Formula, WIDTH, STORED_CHANNELS>(args, channel, run, fixed.run, varying[r]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) separable(const __grid_constant__ Args args) {
    Shared& shared = shared_memory<Shared>();
    for (int i = threadIdx.x; i < sizeof(shared.weights) / 16; i += THREADS)
        cp_async_16(shared.weights + i, (const Piece*)args.pointers[0] + i);
    shared.fixed.load(args, 0, threadIdx.x, THREADS);
    const Channels channels(args);
    await_inputs();

    int block[2];
    Bands::split(args, (int)block_index(args), block);
    int top = block[1] * BAND, y = top * STRIDE - PAD_H + KEPT;  // y: the first new row
    const int bottom = minimum<int>(top + BAND, Rows::at(args, 1));
    request(args, shared.x[1], y - NEW_ROWS);
    request(args, shared.x[0], y);
    cp_async_wait_all();
    __syncthreads();
    u32 rows[KEPT + NEW_ROWS][2][WORDS];
    UNROLL for (int r = 0; r < KEPT; r++) channels.widen(args, rows[r], shared.x[1][NEW_ROWS - KEPT + r], y - KEPT + r);

    const u32 place = pinned(threadIdx.x / 32 * TILES * 16 + threadIdx.x % 16);

    // One barrier a turn: each turn projects what the last one filtered.
#pragma unroll 1
    for (int turn = 0;; turn++, top += ROWS, y += NEW_ROWS) {
        const int buffer = turn % 2;
        cp_async_wait_all();
        __syncthreads();
        if (top + ROWS < bottom) request(args, shared.x[buffer ^ 1], y + NEW_ROWS);
        if (turn) project(args, shared, buffer ^ 1, top - ROWS);
        if (top >= bottom) return;
        Piece* middle = shared.middle[buffer][0] + place;
        u32 pairs[2 * TILES];
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (int i = 0; i < STRIDE; i++) {
                const int r = row * STRIDE + i;
                channels.widen(args, rows[KEPT + r], shared.x[buffer][r], y + r);
            }
            UNROLL for (int pair = 0; pair < OUT / 2; pair++) {
                const int i = row * OUT / 2 + pair;
                pairs[i] = channels.filter(args, rows + row * STRIDE, pair);
                if (i % 2) stmatrix_trans(middle + i / 2 * 16, pairs[i - 1], pairs[i]);
            }
        }
        UNROLL for (int i = 0; i < KEPT * 2 * WORDS; i++) {
            const int r = i / (2 * WORDS), c = i / WORDS % 2, j = i % WORDS;
            rows[r][c][j] = rows[NEW_ROWS + r][c][j];
        }
    }
}
