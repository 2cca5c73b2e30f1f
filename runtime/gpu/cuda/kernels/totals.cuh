// Running sums and maxima of short runs, as the pools keep them.
#pragma once
#include "values.cuh"

// N sums, or maxima, of elements of T. There are at most MOST terms, so bytes can share registers two by two:
// a 16-bit maximum has the right high byte whatever the low ones hold, and a sum of up to 257 fits in 16 bits.
template <class T, int N, bool IS_MAX, i64 MOST> struct Totals {
    static constexpr bool PAIRED = IS_BYTE<T> && N % 4 == 0 && (IS_MAX || MOST <= 257);
    static constexpr bool WIDE = !IS_MAX && (SAME<T, i32> || MOST > (1 << 23));
    static constexpr u32 FLIP = SAME<T, i8> ? 0x80808080 : 0;
    using Value = Either<IS_INTEGER<T>, Either<WIDE, i64, int>, float>;
    using Held = Either<PAIRED, u32, Value>;
    static constexpr int COUNT = PAIRED ? N / 2 : N;
    Held held[COUNT];

    static DEVICE Value lowest() { return IS_INTEGER<T> ? (Value)(int)0x80000000 : (Value)__uint_as_float(0xff800000); }

    static DEVICE Value joined(Value a, Value b) {
        if constexpr (IS_MAX) return op_max(a, b);
        else return a + b;
    }

    // Of no terms.
    static DEVICE Totals none() {
        Totals totals;
        UNROLL for (int i = 0; i < COUNT; i++) totals.held[i] = !IS_MAX ? 0 : PAIRED ? (Held)FLIP : (Held)lowest();
        return totals;
    }

    static DEVICE Totals of(const Pack<T, N>& run) {
        Totals totals;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if constexpr (!PAIRED) totals.held[i] = run.template get<Value>(i);
            else if constexpr (IS_MAX) totals.held[i] = run.words[i / 2] << (i % 2 ? 0 : 8);
            else if (i % 2) totals.held[i] = __byte_perm(run.words[i / 2] ^ FLIP, 0, 0x4341);
            else totals.held[i] = (run.words[i / 2] ^ FLIP) & 0x00ff00ff;
        }
        return totals;
    }

    DEVICE void take(const Totals& other) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            if constexpr (!PAIRED) held[i] = joined(held[i], other.held[i]);
            else if constexpr (IS_MAX && FLIP) held[i] = __vmaxs2(held[i], other.held[i]);
            else if constexpr (IS_MAX) held[i] = __vmaxu2(held[i], other.held[i]);
            else held[i] += other.held[i];
        }
    }

    DEVICE void take(const Pack<T, N>* run) { take(of(*run)); }

    // Paired maxima, as they are stored.
    DEVICE Pack<T, N> largest() const {
        Pack<T, N> run;
        UNROLL for (int i = 0; i < N / 4; i++) run.words[i] = __byte_perm(held[2 * i], held[2 * i + 1], 0x7351);
        return run;
    }

    // Element i of a sum of `terms` terms, less `offset` for each; or of a maximum.
    template <class V> DEVICE V get(int i, i64 terms = 0, int offset = 0) const {
        if constexpr (!PAIRED) {
            return (V)(IS_MAX ? held[i] : held[i] - (Value)offset * (Value)terms);
        } else if constexpr (IS_MAX) {
            return largest().template get<V>(i);
        } else {
            const u32 pair = held[i / 4 * 2 + i % 2], half = i % 4 / 2 ? 0x7632 : 0x7610;
            const int excess = (offset + (FLIP ? 128 : 0)) * (int)terms;
            if constexpr (!SAME<V, float>) return (int)__byte_perm(pair, 0, half) - excess;
            else return __uint_as_float(__byte_perm(pair, 0x4b000000, half)) - (float)(8388608 + excess);
        }
    }
};

// N sums of up to 2^15 bytes, and of their squares. `get` gives both, as 2^32 × the squares + the sum.
template <class T, int N> struct Moments {
    int sums[N], squares[N];

    static DEVICE Moments none() { return {}; }

    // Four runs, of which those that are missing are zero.
    DEVICE void take(const Pack<T, N>* runs) {
        using Word = Either<SAME<T, i8>, int, u32>;
        UNROLL for (int i = 0; i < N; i += 4) {
            u32 words[4] = {runs[0].words[i / 4], runs[1].words[i / 4], runs[2].words[i / 4], runs[3].words[i / 4]};
            transpose_bytes(words);
            UNROLL for (int c = i; c < minimum(i + 4, N); c++) {
                sums[c] = __dp4a((Word)words[c % 4], (Word)0x01010101, (Word)sums[c]);
                squares[c] = __dp4a((Word)words[c % 4], (Word)words[c % 4], (Word)squares[c]);
            }
        }
    }

    template <class V> DEVICE V get(int i, i64) const { return ((V)squares[i] << 32) + sums[i]; }
};
