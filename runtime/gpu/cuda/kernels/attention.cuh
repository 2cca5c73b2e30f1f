// What all attention kernels share: the mask, and the weights of opgraph/steps/attention.py.
//
// Q, K, V and the result are [N, T, heads, channels], and Mask is [N, heads, Tq, Tk]. Scales has a pair for each
// head: its scale, and for integers its rate over 256, which counts halvings. Packed tokens lie as one long
// sample, and Spans says where each real one is.
#pragma once
#include "problem.cuh"

using T = Q::Element;
constexpr float LOG2_E = 1.44269504f;
// Adding this rounds to a multiple of 1/256.
constexpr float LEVEL_ROUNDER = 49152.f;

// An index into Q, K, V or the result.
struct At {
    Index index[4];
    DEVICE operator const Index*() const { return index; }
};

// One head of one sample. It must be made after `await_inputs`.
struct Sequence {
    Index sample, head, first_row = 0, queries, keys;

    DEVICE Sequence(const Args& args, Index sample, Index head)
        : sample(sample), head(head), queries(Queries::of(args)), keys(Keys::of(args)) {
        if constexpr (PACKED_KEYS) {
            const Index at[2] = {sample, 0};
            const auto span = Spans::load<4>(args, at);
            first_row = (int)span.words[0], keys = (int)span.words[1];
            if constexpr (PACKED_QUERIES) queries = (int)span.words[2];
        }
    }

    DEVICE At at_key(Index key, Index channel) const { return at<PACKED_KEYS>(key, channel); }
    DEVICE At at_query(Index query, Index channel) const { return at<PACKED_QUERIES>(query, channel); }

    template <bool PACKED> DEVICE At at(Index token, Index channel) const {
        return {{PACKED ? 0 : sample, PACKED ? first_row + token : token, head, channel}};
    }
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float mask_at(const Args& args, Index sample, Index head, Index query, Index key) {
    const Index at[4] = {sample, head, query, key};
    return Mask::load<1>(args, at).get<float>(0);
}

DEVICE Pack<f32, 2> scales_of(const Args& args, Index head) {
    const Index at[2] = {head, 0};
    return Scales::load<2>(args, at);
}

DEVICE float exp2_approx(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}

// An integer weight, in the low 16 bits, from `LEVEL_ROUNDER - level / 256`. TOP_WEIGHT keeps every level so far
// from a tie that the error of `ex2` cannot show.
DEVICE u32 weight_bits(float rounded) {
    return __float_as_uint(fmaf(exp2_approx(rounded - LEVEL_ROUNDER), 65349.1171875f, 8388608.f));
}

// What is taken off a row's scores. With no key they all stay -inf.
DEVICE float shift_of(float largest) { return largest == minus_infinity() ? 0.f : largest; }

// What multiplies a row's sums. They are 0 if it has no key, and any other has a total from 1 to 2^32.
DEVICE float inverse_of(float total, float largest) {
    return largest < -minus_infinity() ? op_reciprocal(max_or_nan(total, 1.f)) : __uint_as_float(0x7fc00000);
}
