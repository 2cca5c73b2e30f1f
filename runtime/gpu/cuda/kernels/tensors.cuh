// Tensors as types. Threads work on short runs along a tensor's last axis.
#pragma once
#include "sizes.cuh"

template <int BYTES> struct alignas(BYTES) Words { u32 words[BYTES / 4]; };

// What is read ONCE is the first to leave L2.
template <bool ONCE, int BYTES> DEVICE Words<BYTES> load_words(const Words<BYTES>* from) {
    if constexpr (ONCE && BYTES == 16) {
        Words<16> r;
        asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r.words[0]), "=r"(r.words[1]), "=r"(r.words[2]), "=r"(r.words[3]) : "l"(from));
        return r;
    } else {
        return *from;
    }
}

// The tensor at `args.pointers[SLOT]`. Runs can be moved ALIGN bytes at a time, and never end inside a move.
template <class T, int SLOT, int ALIGN, i64... STRIDES> struct Tensor {
    using Element = T;
    using Strides = Sizes<STRIDES...>;
    using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, Either<sizeof(T) == 4, u32, u64>>>;
    static constexpr i64 STEP = Strides::Codes::at(Strides::COUNT - 1);
    template <int N> static constexpr int MOVE = STEP == 1 ? minimum<int>(ALIGN, N * sizeof(T)) : 0;

    static DEVICE Bits* address(const Args& args, const Index* index) {
        return (Bits*)args.pointers[SLOT] + Strides::dot(args, index);
    }

    // The first `count` elements of a run of N. The rest are zero.
    template <int N> static DEVICE Pack<T, N> load(const Args& args, const Index* index, int count = N) {
        return load_from<N>(args, address(args, index), count);
    }

    template <int N, bool ONCE = false>
    static DEVICE Pack<T, N> load_from(const Args& args, const Bits* from, int count = N) {
        Pack<T, N> pack = {};
        if constexpr (MOVE<N> >= 4) {
            constexpr int WORDS = MOVE<N> / 4, EACH = MOVE<N> / sizeof(T);
            UNROLL for (int i = 0; i < N / EACH; i++) {
                if (i * EACH >= count) continue;
                const auto moved = load_words<ONCE>((const Words<MOVE<N>>*)from + i);
                UNROLL for (int j = 0; j < WORDS; j++) pack.words[i * WORDS + j] = moved.words[j];
            }
        } else {
            UNROLL for (int i = 0; i < N; i++)
                if ((STEP ? i : 0) < count) pack.set_bits(i, from[i * size_of(args, STEP)]);
        }
        return pack;
    }

    template <int N>
    static DEVICE void store(const Args& args, const Index* index, const Pack<T, N>& pack, int count = N) {
        Bits* to = address(args, index);
        if constexpr (MOVE<N> >= 4) {
            constexpr int WORDS = MOVE<N> / 4, EACH = MOVE<N> / sizeof(T);
            UNROLL for (int i = 0; i < N / EACH; i++) {
                Words<MOVE<N>> moved;
                UNROLL for (int j = 0; j < WORDS; j++) moved.words[j] = pack.words[i * WORDS + j];
                if (i * EACH < count) ((Words<MOVE<N>>*)to)[i] = moved;
            }
        } else if constexpr (MOVE<N> == 2 && sizeof(T) == 1) {
            UNROLL for (int i = 0; i < N; i += 2)
                if (i < count) *(u16*)(to + i) = pack.words[i / 4] >> i % 4 * 8;
        } else {
            UNROLL for (int i = 0; i < N; i++)
                if (i < count) to[i * size_of(args, STEP)] = pack.bits(i);
        }
    }
};

// A tensor that is not read again soon, so that L2 keeps the kernel's result in its place.
template <class X> struct ReadOnce : X {
    template <int N> static DEVICE auto load(const Args& args, const Index* index, int count = N) {
        return X::template load_from<N, true>(args, X::address(args, index), count);
    }
};

// A result that is stored in other tensors too.
template <class Y, class... Copies> struct Repeated : Y {
    template <int N>
    static DEVICE void store(const Args& args, const Index* index, const Pack<typename Y::Element, N>& pack, int count) {
        Y::store(args, index, pack, count);
        (Copies::store(args, index, pack, count), ...);
    }
};

// A gather's result, which is never stored. X and Indices both have its axes, and X lacks the one that is indexed,
// whose size and stride are given as codes. An index outside that axis is held to its nearer end.
template <class X, class Indices, i64 SIZE, i64 STRIDE> struct Gathered {
    using Element = typename X::Element;

    template <int N> static DEVICE Pack<Element, N> load(const Args& args, const Index* index, int count) {
        const i64 size = size_of(args, SIZE), given = Indices::template load<1>(args, index).template get<i64>(0);
        const Index place = minimum(maximum(given < 0 ? given + size : given, 0ll), size - 1);
        return X::template load_from<N>(args, X::address(args, index) + place * (Index)size_of(args, STRIDE), count);
    }
};

// A run from each of several tensors.
template <int N, class... Tensors> struct Runs {
    DEVICE void load(const Args&, const Index*, int) {}
    DEVICE void prefetch_to_l2(const Args&, const Index*) {}
    template <class P> DEVICE void set_first(const P&) {}
};

template <int N, class First, class... Rest> struct Runs<N, First, Rest...> {
    Pack<typename First::Element, N> first;
    Runs<N, Rest...> rest;

    DEVICE void load(const Args& args, const Index* index, int count) {
        first = First::template load<N>(args, index, count);
        rest.load(args, index, count);
    }

    DEVICE void prefetch_to_l2(const Args& args, const Index* index) {
        if (First::STEP == 1) prefetch_global(First::address(args, index));
        rest.prefetch_to_l2(args, index);
    }

    template <class P> DEVICE void set_first(const P& run) {
        if constexpr (SAME<P, decltype(first)>) first = run;
    }

    template <int WHICH, class V> DEVICE V get(int i) const {
        if constexpr (WHICH == 0) return first.template get<V>(i);
        else return rest.template get<WHICH - 1, V>(i);
    }

    template <int WHICH> DEVICE float biased(int i) const {
        if constexpr (WHICH == 0) return first.biased(i);
        else return rest.template biased<WHICH - 1>(i);
    }
};
