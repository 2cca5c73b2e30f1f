// Depthwise 2-D conv of bytes, on [N, H, W, C]. A thread makes 4 channels of ROWS × COLUMNS outputs.
//
// A load gives four channels of one pixel. Four pixels are transposed, so that a register holds four pixels
// of one channel, and one dp4a does a whole row of the window. For 3 × 3 and two columns:
//
//     pixels       p0 p1 p2 p3
//     column 0     w0 w1 w2  0
//     column 1      0 w0 w1 w2
//
// The thread walks down the image, and adds each row that it loads to every output that wants it.
// Along an axis with a dilation and no stride, its outputs lie SPACING apart, and so share their pixels.
#include "problem.cuh"

constexpr int SPAN = (COLUMNS - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1, QUADS = (SPAN + 3) / 4;
constexpr int HEIGHT = (ROWS - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;

// The tap of output `output` that lands on `pixel`, or -1.
DEVICE constexpr int tap_at(int pixel, int output, int stride, int dilation, int taps) {
    const int reach = pixel - output * stride;
    return reach >= 0 && reach % dilation == 0 && reach / dilation < taps ? reach / dilation : -1;
}

DEVICE constexpr int tap_across(int pixel, int column) { return tap_at(pixel, column, STRIDE_W, DILATION_W, TAPS_W); }

DEVICE constexpr bool quad_is_used(int quad, int column) {
    return (tap_across(4 * quad, column) & tap_across(4 * quad + 1, column) & tap_across(4 * quad + 2, column) &
            tap_across(4 * quad + 3, column)) >= 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) depthwise(const __grid_constant__ Args args) {
    const Index thread = thread_index(args);
    if (!CONSTANT_WEIGHTS) await_inputs();
    Index at[4];
    Work::split(args, minimum<Index>(thread, Work::product(args) - 1), at);
    const Index top = at[1] = at[1] / SPACING_H * (ROWS * SPACING_H) + at[1] % SPACING_H;
    const Index left = at[2] = at[2] / SPACING_W * (COLUMNS * SPACING_W) + at[2] % SPACING_W;
    const int count = run_length<4, Channels>(args, at[3] *= 4);

    u32 weights[TAPS_H][COLUMNS][QUADS][4];
    int start[4] = {};  // takes X_OFFSET off every tap
    UNROLL for (int r = 0; r < TAPS_H; r++) {
        UNROLL for (int i = 0; i < COLUMNS * QUADS; i++) {
            u32(&quad)[4] = weights[r][i / QUADS][i % QUADS];
            UNROLL for (int p = 0; p < 4; p++) {
                const Index tap[3] = {r, tap_across(i % QUADS * 4 + p, i / QUADS), at[3]};
                quad[p] = tap[1] < 0 ? 0 : W::load<4>(args, tap, count).words[0];
            }
            transpose_bytes(quad);
            if (X_OFFSET && i < QUADS) {
                UNROLL for (int c = 0; c < 4; c++) start[c] -= X_OFFSET * dot4<true>(0x01010101, quad[c], 0);
            }
        }
    }
    if (CONSTANT_WEIGHTS) await_inputs();
    if (thread >= Work::product(args)) return;
    Formula::Fixed<4> fixed;
    fixed.load(args, at, count);

    // All loads come before any store, which the compiler could not tell apart from them.
    const Index corner[4] = {at[0], top * STRIDE_H - PadH::of(args), left * STRIDE_W - PadW::of(args), at[3]};
    const X::Bits* origin = X::address(args, corner);
    u32 pixels[HEIGHT][QUADS][4];
    UNROLL for (int y = 0; y < HEIGHT; y++) {
        UNROLL for (int x = 0; x < 4 * QUADS; x++) {
            const Index step[4] = {0, y * SPACING_H, x * SPACING_W, 0};
            const bool row_inside = !CHECK_H || (u32)(corner[1] + step[1]) < ImageH::of(args);
            const bool inside = x < SPAN && row_inside && (!CHECK_W || (u32)(corner[2] + step[2]) < ImageW::of(args));
            u32& word = pixels[y][x / 4][x % 4] = (X_FILL & 0xff) * 0x01010101u;
            if (inside) word = X::load_from<4>(args, origin + X::Strides::dot(args, step), count).words[0];
        }
    }
    int sums[ROWS][COLUMNS][4];
    UNROLL for (int y = 0; y < HEIGHT; y++) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) transpose_bytes(pixels[y][quad]);
        UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) {
            const int row = i / COLUMNS, column = i % COLUMNS, r = tap_at(y, row, STRIDE_H, DILATION_H, TAPS_H);
            if (r < 0) continue;
            int(&sum)[4] = sums[row][column];
            UNROLL for (int c = 0; c < 4; c++) {
                if (r == 0) sum[c] = start[c];
                UNROLL for (int quad = 0; quad < QUADS; quad++) {
                    if (!quad_is_used(quad, column)) continue;
                    sum[c] = dot4<SAME<X::Element, i8>>(pixels[y][quad][c], weights[r][column][quad][c], sum[c]);
                }
            }
            at[1] = top + row * SPACING_H, at[2] = left + column * SPACING_W;
            if (r < TAPS_H - 1 || (!OutH::is_multiple(ROWS * SPACING_H) && at[1] >= OutH::of(args))) continue;
            if (!OutW::is_multiple(COLUMNS * SPACING_W) && at[2] >= OutW::of(args)) continue;
            Formula::Varying<4> varying;
            varying.load(args, at, count);
            finish<Formula>(args, at, sum, count, fixed, varying);
        }
    }
}
