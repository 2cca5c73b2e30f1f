// Sizes and strides as types. Each is a constant, or an argument where a program serves a range of sizes.
//
// A kernel is compiled for one problem. The launcher writes "problem.cuh", which defines `Index` (int unless
// something is too large for it) and `Args`, includes these headers, and then names the kernel's constants, sizes,
// tensors and formulas. A size is given by a code: its value, or VARYING + k for `args.sizes[k]`.
#pragma once

constexpr i64 VARYING = 1ll << 62;

DEVICE i64 size_of(const Args& args, i64 code) { return code < VARYING ? code : (Index)args.sizes[code - VARYING].value; }

// n / size, for n below 2^31 if it has 32 bits. For an argument that is a multiply, an add and a shift.
template <class Unsigned> DEVICE Unsigned quotient(const Args& args, Unsigned n, i64 code) {
    if (code < VARYING || sizeof(Index) > 4 || sizeof(n) > 4) return n / (Unsigned)size_of(args, code);
    const auto& size = args.sizes[code - VARYING];
    return (__umulhi(n, size.multiplier) + (u32)n) >> size.shift;
}

// Constants.
template <i64... VALUES> struct List {
    static constexpr int COUNT = sizeof...(VALUES);

    static DEVICE constexpr i64 at(int index) {
        i64 found = 0;
        int i = 0;
        ((found = i++ == index ? VALUES : found), ...);
        return found;
    }
};

template <i64 CODE> struct Size {
    static constexpr bool IS_FIXED = CODE < VARYING;
    static constexpr i64 FIXED = IS_FIXED ? CODE : 0;
    using Type = Either<IS_FIXED && CODE == (int)CODE, int, Either<IS_FIXED, i64, Index>>;

    static DEVICE Type of(const Args& args) { return size_of(args, CODE); }

    // Whether it is known to be a multiple of n.
    static DEVICE constexpr bool is_multiple(int n) { return n == 1 || (IS_FIXED && CODE % n == 0); }
};

template <i64... CODES> struct Sizes {
    using Codes = List<CODES...>;
    static constexpr int COUNT = sizeof...(CODES);

    static DEVICE i64 at(const Args& args, int axis) { return size_of(args, Codes::at(axis)); }

    static DEVICE i64 product(const Args& args) {
        if constexpr ((true && ... && (CODES < VARYING))) return (1ll * ... * CODES);
        else return ((Index)1 * ... * (Index)size_of(args, CODES));
    }

    // As strides: the offset of an index.
    template <class I> static DEVICE I dot(const Args& args, const I* index) {
        I sum = 0;
        int i = 0;
        ((sum += index[i++] * (I)size_of(args, CODES)), ...);
        return sum;
    }

    // As a shape: the index of the element at `position` in row-major order. The first axis is not wrapped.
    template <class I> static DEVICE void split(const Args& args, I position, I* index) {
        using Unsigned = Either<sizeof(I) == 4, u32, u64>;
        Unsigned left = position;
        UNROLL for (int i = COUNT - 1; i > 0; i--) {
            const Unsigned size = at(args, i), outer = quotient(args, left, Codes::at(i));
            index[i] = Codes::at(i) < VARYING ? left % size : left - outer * size;
            left = outer;
        }
        if constexpr (COUNT > 0) index[0] = left;
    }
};

// How many of a run of N from `start` lie inside an axis of size S. `start` is a multiple of N, and inside.
template <int N, class S, class I> DEVICE int run_length(const Args& args, I start) {
    return S::is_multiple(N) ? N : (int)minimum<I>(N, S::of(args) - start);
}

// Where tokens are packed, `args.pointers[SLOT]` counts the rows that matter. Else SLOT is -1, and all do.
template <int SLOT> struct LiveRows {
    static DEVICE bool has(const Args& args, Index row) {
        if constexpr (SLOT < 0) return true;
        else return row < *(const int*)args.pointers[SLOT];
    }

    // How many of `all` tiles hold one. It reads past L1, so it may come before `await_inputs`.
    static DEVICE int tiles(const Args& args, int all, int height) {
        if constexpr (SLOT < 0) return all;
        else return minimum(all, (*(const volatile int*)args.pointers[SLOT] + height - 1) / height);
    }
};

// Kernels take turns at going backward, so that each starts on what the last one left in L2.
DEVICE u32 block_index(const Args& args) { return args.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

DEVICE Index thread_index(const Args& args) { return (Index)block_index(args) * blockDim.x + threadIdx.x; }
