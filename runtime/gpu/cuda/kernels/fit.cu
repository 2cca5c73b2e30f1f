// Scales photos of any sizes into one batch, with Pillow's filters. A thread takes one pixel of the batch.
// Everything is an argument, so it is compiled once.
//
//     the frame
//     +-----------------+      The photo lies in a box, which a crop makes larger than the frame.
//     |      grey       |      A pixel weighs the photo's within a filter's reach of its centre: along each
//     +-----------------+      row first, rounded to bytes as between Pillow's passes, and then down.
//     |  the photo's box|
//     +-----------------+
#include "values.cuh"

struct Photo {
    const u8* pixels;  // with the channels last
    i64 row_stride;
    int size[2];  // these three are x, and then y
    float start[2], extent[2];
};

struct Fit {
    const Photo* photos;
    u8* batch;
    int count, width, height, channels;
    int is_nhwc, is_cubic, antialias, grey;
};

// The photo's pixels along one axis that make pixel `at` of the frame.
struct Taps {
    int first, end;
    float centre, step, total = 0;
    bool is_cubic;

    DEVICE Taps(const Fit& fit, const Photo& photo, int axis, int at) : is_cubic(fit.is_cubic) {
        const float scale = photo.size[axis] / photo.extent[axis];
        const float stretch = fit.antialias ? fmaxf(scale, 1) : 1, reach = is_cubic ? 2 * stretch : stretch;
        centre = (at + 0.5f - photo.start[axis]) * scale, step = 1 / stretch;
        first = maximum((int)(centre - reach + 0.5f), 0);
        end = minimum((int)(centre + reach + 0.5f), photo.size[axis]);
        for (int i = first; i < end; i++) total += weight(i);
    }

    DEVICE bool is_inside(int size) const { return centre >= 0 && centre <= size; }

    DEVICE float weight(int i) const {
        const float d = fabsf((i + 0.5f - centre) * step);
        if (!is_cubic) return fmaxf(1 - d, 0);
        return d < 1 ? (1.5f * d - 2.5f) * d * d + 1 : d < 2 ? ((2.5f - 0.5f * d) * d - 4) * d + 2 : 0;
    }

    DEVICE float as_byte(float sum) const { return fminf(fmaxf(floorf(sum / total + 0.5f), 0), 255); }
};

extern "C" __global__ void fit(const __grid_constant__ Fit fit) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, area = (i64)fit.width * fit.height;
    if (thread >= fit.count * area) return;
    const i64 index = thread / area, place = thread % area;
    const Photo photo = fit.photos[index];
    const Taps across(fit, photo, 0, place % fit.width), down(fit, photo, 1, place / fit.width);
    const bool is_inside = across.is_inside(photo.size[0]) && down.is_inside(photo.size[1]);

    float sums[3] = {};
    for (int y = down.first; is_inside && y < down.end; y++) {
        const u8* row = photo.pixels + y * photo.row_stride;
        float row_sums[3] = {};
        for (int x = across.first; x < across.end; x++) {
            const float weight = across.weight(x);
            UNROLL for (int c = 0; c < 3; c++)
                if (c < fit.channels) row_sums[c] += weight * row[x * fit.channels + c];
        }
        UNROLL for (int c = 0; c < 3; c++) sums[c] += down.weight(y) * across.as_byte(row_sums[c]);
    }
    u8* sample = fit.batch + index * area * fit.channels;
    UNROLL for (int c = 0; c < 3; c++) {
        const i64 at = fit.is_nhwc ? place * fit.channels + c : c * area + place;
        if (c < fit.channels) sample[at] = is_inside ? (int)down.as_byte(sums[c]) : fit.grey;
    }
}
