// The epilogue that ends every kernel: a step's formula on a run of the head's values, and the store.
//
// A formula F has `Value` (float, int or i64), its result `Y`, and `apply`. Its operands come in two sets, so that
// kernels can load each when it suits them: `Fixed<N>` vary along the last axis only, `Varying<N>` are the rest.
// If it ends in a lookup, `apply` stops before that, and `args.pointers[F::TABLE]` is the table. Else TABLE is -1.
#pragma once
#include "tensors.cuh"

template <class F, int N> using Results = Pack<typename F::Y::Element, N>;

// `word`, with its lowest `count` bytes, which are values of `apply` rounded to i8, made into results.
template <class F> DEVICE u32 looked_up(const Args& args, u32 word, int count = 4) {
    u32 found = word;
    if constexpr (F::TABLE >= 0) {
        UNROLL for (int i = 0; i < count; i++) {
            const u32 entry = table_entry(args.pointers[F::TABLE], word, i);
            found = count == 4 && i == 0 ? entry : __byte_perm(found, entry, 0x3210 ^ (4 ^ i) << 4 * i);
        }
    }
    return found;
}

// The rounded results, for a kernel that keeps them in registers.
template <class F, int N, class S>
DEVICE Results<F, N> evaluate(
    const Args& args, const S (&s)[N], const typename F::template Fixed<N>& fixed,
    const typename F::template Varying<N>& varying) {
    typename F::Value values[N];
    UNROLL for (int i = 0; i < N; i++) values[i] = F::apply(args, s[i], fixed, varying, i);
    if constexpr (F::TABLE >= 0) {
        const auto indices = Pack<i8, N>::of(values);
        Results<F, N> results;
        UNROLL for (int i = 0; i < N; i += 4)
            results.words[i / 4] = looked_up<F>(args, indices.words[i / 4], minimum(4, N - i));
        return results;
    } else {
        return Results<F, N>::of(values);
    }
}

// The same, with the first `count` of them stored at `index`.
template <class F, int N, class S>
DEVICE Results<F, N> finish(
    const Args& args, const Index* index, const S (&s)[N], int count, const typename F::template Fixed<N>& fixed,
    const typename F::template Varying<N>& varying) {
    const auto results = evaluate<F>(args, s, fixed, varying);
    F::Y::store(args, index, results, count);
    return results;
}

// For a kernel that has loaded no operand ahead.
template <class F, int N, class S> DEVICE void finish(const Args& args, const Index* index, const S (&s)[N], int count) {
    typename F::template Fixed<N> fixed;
    typename F::template Varying<N> varying;
    fixed.load(args, index, count);
    varying.load(args, index, count);
    finish<F>(args, index, s, count, fixed, varying);
}

// The result of a formula, which loads as a tensor does and is never stored. Any head is loaded from S.
template <class F, class S = void> struct Computed {
    using Element = typename F::Y::Element;

    template <int N> static DEVICE Results<F, N> load(const Args& args, const Index* index, int count) {
        typename F::template Fixed<N> fixed;
        typename F::template Varying<N> varying;
        fixed.load(args, index, count);
        varying.load(args, index, count);
        typename F::Value s[N] = {};
        if constexpr (!SAME<S, void>) {
            const auto run = S::template load<N>(args, index, count);
            UNROLL for (int i = 0; i < N; i++) s[i] = run.template get<typename F::Value>(i);
        }
        return evaluate<F>(args, s, fixed, varying);
    }
};
