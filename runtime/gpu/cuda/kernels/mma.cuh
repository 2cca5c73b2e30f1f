// What the mma.sync kernels share: how a conv's windows lie in its image, and how its groups lie in columns.
//
// X is the image, in bytes, with AXES axes before its channels. The first is the batch, whose window is one tap.
// A matmul has only that one. The sum runs over "units" of 16 bytes: SPAN of them for each tap in turn.
//
// Filters come in bands of BAND: one or more whole groups, or all the filters if there are no groups. A band reads
// the SPAN units that hold its groups' channels, and has zero weights for the rest of what is in them:
//
//                  unit 0      unit 1      unit 2
//     channels │ 0 …     15 │ 16 …    31 │ 32 …    47 │     two groups of 24
//     band 0   │████████████│██████      │
//     band 1                │      ██████│████████████│
#pragma once
#include "tiles.cuh"

constexpr int AXES = Taps::COUNT, SUMMED_UNITS = TAPS * SPAN;

// A unit of the image, or one of its padding.
DEVICE void copy_unit_if(bool wanted, void* to, const void* from, bool inside) {
    if constexpr (FILL == 0) return cp_async_if(wanted, to, from, inside ? 16 : 0);
    cp_async_if(wanted & inside, to, from);
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %2, %2, %2}; }"
                 ::"r"(int(wanted & !inside)), "r"(shared_address(to)), "r"(FILL * 0x01010101u) : "memory");
}

DEVICE int first_unit_of(int band) { return minimum(band * BAND_INPUTS / 16, IMAGE_UNITS - SPAN); }

// The `part`-th tile of TILE columns. No tile has filters of two bands.
template <int TILE> struct Columns {
    static constexpr int PARTS = (BAND + TILE - 1) / TILE, COUNT = BANDS * PARTS;
    int first, end, first_unit;

    DEVICE Columns(u32 part) {
        const int band = BANDS == 1 ? 0 : part / PARTS;
        first = band * BAND + (part - band * PARTS) * TILE, end = (band + 1) * BAND, first_unit = first_unit_of(band);
    }

    // How much of a run of N lies in the band, and among the first LIMIT channels.
    template <int N, int LIMIT> DEVICE int count(const Args& args, int channel) const {
        if (BAND % TILE == 0 && LIMIT == BANDS * BAND) return N;
        return channel < minimum(end, LIMIT) ? run_length<N, Size<LIMIT>>(args, channel) : 0;
    }

    // Moves a row to a run, and gives how much of it exists.
    template <int N, int LIMIT> DEVICE int seek(const Args& args, Row& row, int channel) const {
        row.at[Rows::COUNT] = channel;
        return row.inside ? count<N, LIMIT>(args, channel) : 0;
    }
};

// Padding is found by masks, with a bit for each tap of each `Padded` axis. The bit above them is in no window.
DEVICE constexpr int first_bit_of(int axis) {
    int bit = 0;
    for (int i = 0; i < axis; i++) bit += Padded::at(i) * Taps::at(i);
    return bit;
}

// One row's window. Rows past the last have the last's.
struct Window {
    Index corner;
    u32 outside = 1u << first_bit_of(AXES);

    DEVICE void locate(const Args& args, Index row, int first_unit) {
        Index at[AXES + 1];
        Positions::split(args, minimum<Index>(row, Positions::product(args) - 1), at);
        UNROLL for (int axis = 0; axis < AXES; axis++) {
            at[axis] = at[axis] * (Index)Strides::at(axis) - (Index)Pads::at(args, axis);
            UNROLL for (int tap = 0; tap < Padded::at(axis) * Taps::at(axis); tap++) {
                const Index place = at[axis] + tap * (Index)Dilations::at(axis);
                outside |= u32(place < 0 || place >= (Index)Image::at(args, axis)) << first_bit_of(axis) + tap;
            }
        }
        at[AXES] = 16 * first_unit;
        corner = X::Strides::dot(args, at);
    }
};

// One unit of the sum, which may be padded to a multiple of MULTIPLE units.
template <int MULTIPLE> struct Unit {
    static constexpr bool CHECKED = first_bit_of(AXES) > 0 || SUMMED_UNITS % MULTIPLE;
    const u8* start;  // in a window whose corner is the image's
    u32 bits = 0;

    DEVICE Unit(const Args& args, u32 unit) {
        if (SUMMED_UNITS % MULTIPLE && unit >= SUMMED_UNITS) unit = 0, bits = 1u << first_bit_of(AXES);
        Index at[AXES + 1];
        u32 tap = TAPS == 1 ? 0 : unit / SPAN;
        at[AXES] = 16 * (unit - tap * SPAN);
        UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
            const u32 taps = Taps::at(axis), along = tap % taps;
            at[axis] = along * (Index)Dilations::at(axis), tap /= taps;
            if (Padded::at(axis)) bits |= 1u << first_bit_of(axis) + along;
        }
        start = X::address(args, at);
    }

    DEVICE bool is_inside(const Window& window) const { return !CHECKED || !(window.outside & bits); }
};
