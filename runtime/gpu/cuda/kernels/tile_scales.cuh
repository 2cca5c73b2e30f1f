// An epilogue that quantizes each block of a row on a scale from its own peak, with the values still in registers.
//
// It stands for three steps: the product's formula F, `BlockScales` into Peaks, and `Rescale` into Bytes. A block
// is GROUP runs in each of the four lanes that share a row, in each of the SHARERS warps that hold a part of it.
#pragma once
#include "scales.cuh"
#include "tiles.cuh"

// Stands for the exchange of peaks where one warp holds the whole block.
struct OwnPeaks {
    static constexpr int SHARERS = 1;
    DEVICE void operator()(float (&)[2]) const {}
};

// For the two rows that a thread has in one slab. `channel` is its first, and `varying` has each row's runs.
// `share` makes this warp's peaks those of the whole block.
template <class F, class Bytes, class Peaks, int GROUP, class S, class Table, class Varying, class Share = OwnPeaks>
DEVICE void quantize_rows(
    const Args& args, Row* rows, int channel, const S (&sums)[WIDTH / 2], const Table& table, const Varying* varying,
    Share share = {}) {
    constexpr int BLOCK = Share::SHARERS * GROUP * 4 * RUN;
    const int t = threadIdx.x % 4;
    UNROLL for (int first = 0; first < WIDTH / (4 * RUN); first += GROUP) {
        float values[2][GROUP][RUN], peaks[2] = {};
        // Column by column, so that few of the table's entries are in registers at once.
        UNROLL for (int n = 0; n < GROUP * RUN; n++) {
            const int i = first + n / RUN, j = n % RUN;
            const bool exists = CHANNELS % WIDTH == 0 || channel + i * 4 * RUN + j < CHANNELS;
            UNROLL for (int r = 0; r < 2; r++) {
                const float s = run_of<RUN>(sums, i, r).sums[j];
                const float value = F::apply(args, s, table.entries[4 * i + t].run, varying[r][i], j);
                values[r][i - first][j] = exists ? op_stored<typename F::Y::Element>(value) : 0;
                peaks[r] = op_max(peaks[r], fabsf(values[r][i - first][j]));
            }
        }
        UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) {
            UNROLL for (int r = 0; r < 2; r++) peaks[r] = op_max(peaks[r], __shfl_xor_sync(~0u, peaks[r], lanes));
        }
        share(peaks);
        const int start = channel + first * 4 * RUN;
        UNROLL for (int r = 0; r < 2; r++) {
            const float scale[1] = {scale_of_peak(peaks[r])}, inverse = inverse_of_scale(scale[0]);
            UNROLL for (int i = 0; i < GROUP; i++) {
                UNROLL for (int j = 0; j < RUN; j++) values[r][i][j] *= inverse;
                const int count = rows[r].seek<RUN, WIDTH, STORED_CHANNELS>(args, start + i * 4 * RUN);
                Bytes::store(args, rows[r].at, Pack<i8, RUN>::of(values[r][i]), count);
            }
            const bool stores = rows[r].seek<RUN, WIDTH, CHANNELS>(args, start) && start % BLOCK == 0;
            rows[r].at[Rows::COUNT] = start / BLOCK;
            Peaks::store(args, rows[r].at, Pack<f32, 1>::of(scale), stores);
        }
    }
}
