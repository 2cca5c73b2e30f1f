// What the int8 attention kernels share: the order of v, the weights as operands, and the sums.
#pragma once
#include "attention_tiles.cuh"

constexpr int UNITS = V_BYTES / 16;
constexpr int RUN = UNITS % 4 == 0 ? 16 : UNITS % 2 == 0 ? 8 : 4;
static_assert(!KEEPS_SCORES || MOST_KEYS <= 256);
constexpr u32 BITS_OF_2_23 = 0x4b000000, BITS_OF_2_24 = 0x4b800000;

DEVICE int largest_of_query(int own) { return over_query(own, [](int a, int b) { return max(a, b); }); }

// Tensor cores want four keys of one channel in a register, so a warp rearranges each step of v as it arrives.
// `store(lane, unit, operands)` gets what that lane multiplies by for two tiles of 8 channels, in two words each.
// Channels are dealt so that lane 4g + t ends with the t-th quarter of them.
template <class Store> DEVICE void rearrange_values(u8 (*rows)[V_PITCH], Store store) {
    const int lane = threadIdx.x % 32;
    u32 pairs[UNITS][4];
    UNROLL for (int unit = 0; unit < UNITS; unit++) ldmatrix<true>(pairs[unit], &rows[lane][16 * unit]);
    __syncwarp();
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
        const u32(&p)[4] = pairs[unit];
        const int pair = 8 * unit + lane / 4, quarter = pair / (2 * UNITS), within = pair % (2 * UNITS);
        store(8 * quarter + within % 2 * 4 + lane % 4, within / 2, Words<16>{{
            __byte_perm(p[0], p[1], 0x6420), __byte_perm(p[2], p[3], 0x6420),     // the even channel
            __byte_perm(p[0], p[1], 0x7531), __byte_perm(p[2], p[3], 0x7531)}});  // the odd one
    }
}

// The 16-bit weights of a step, as the operands of `mma`.
template <int TILES> struct Weights {
    u32 high[TILES], low[TILES];

    // `rounded(tile, i)` is what `weight_bits` takes.
    template <class Rounded> DEVICE void find(u32 (&totals)[2], Rounded rounded) {
        UNROLL for (int word = 0; word < TILES; word++) {
            u32 bits[4];
            UNROLL for (int n = 0; n < 4; n++) {
                bits[n] = weight_bits(rounded(word / 2 * 2 + n / 2, word % 2 * 2 + n % 2));
                totals[word % 2] += bits[n] - BITS_OF_2_23;
            }
            const u32 first = __byte_perm(bits[0], bits[1], 0x5140), last = __byte_perm(bits[2], bits[3], 0x5140);
            low[word] = __byte_perm(first, last, 0x5410);
            high[word] = __byte_perm(first, last, 0x7632);
        }
    }
};

// Of v times the weights' high bytes, of v times their low ones, and of the weights.
struct Sums {
    int high[8 * UNITS], low[8 * UNITS];
    u32 totals[2];
    float inverses[2];

    // Leaves the whole sums in `low`, as `finish` expects with KEEPS_SCORES. i32 holds them for up to 256 keys.
    DEVICE void fold() { UNROLL for (int n = 0; n < 8 * UNITS; n++) low[n] += 256 * high[n]; }

    DEVICE void invert_totals(const float (&largest)[2] = {0, 0}) {
        UNROLL for (int half = 0; half < 2; half++)
            inverses[half] = inverse_of(over_query(totals[half], [](u32 a, u32 b) { return a + b; }), largest[half]);
    }

    // After `invert_totals`.
    DEVICE void finish(const Walk& walk, Index first) const {
        if constexpr (KEEPS_SCORES) store(walk, first, [](int, int whole) { return (float)whole; });
        // Up to 512 keys f32 holds both sums, so one fma rounds as the slow conversion does.
        else if (MOST_KEYS <= 512 || walk.keys <= 512) store(walk, first, [](int a, int b) { return fmaf(a, 256.f, b); });
        else store(walk, first, [](int a, int b) { return (float)(256ll * a + b); });
    }

    template <class Joined> DEVICE void store(const Walk& walk, Index first, Joined joined) const {
        UNROLL for (int start = 0; start < 4 * UNITS; start += RUN) {
            float s[2][RUN];
            UNROLL for (int n = 0; n < 2 * RUN; n++) {
                const int half = n / RUN, channel = start + n % RUN;
                const int i = channel / 4 * 8 + channel % 2 * 4 + 2 * half + channel / 2 % 2;
                s[half][n % RUN] = joined(high[i], low[i]) * inverses[half];
            }
            walk.store(first, 4 * UNITS * walk.t + start, s);
        }
    }
};
