// The dtypes, short runs of them in registers, and the instructions of a formula.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
struct f8 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#include "ptx.cuh"

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <class T> constexpr bool IS_BYTE = SAME<T, i8> || SAME<T, u8>;
template <class T> constexpr bool IS_INTEGER = IS_BYTE<T> || SAME<T, i32>;
template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;
template <class T> DEVICE constexpr T minimum(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T maximum(T a, T b) { return a < b ? b : a; }

// f8 is e4m3. Its bits, moved into an f16, are its value over 256. These two need no particular GPU.
DEVICE float f8_to_float(u32 bits) {
    if ((bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000);
    return f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
}

#if __CUDA_ARCH__ < 890
DEVICE u32 float_to_f8(float v) {
    if (v != v) return 0;
    const float size = fminf(fabsf(v), 448.f);
    const u32 bits = __float_as_uint(size), sign = __float_as_uint(v) >> 31 << 7;
    if (size < 0.015625f) return sign | (__float_as_uint(size + 16384.f) & 15);  // whole steps of 2^-9
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

DEVICE u32 pack_f8(float a, float b, float c, float d) {
    return float_to_f8(a) | float_to_f8(b) << 8 | float_to_f8(c) << 16 | float_to_f8(d) << 24;
}
#endif

// A value that the compiler must keep, where it would rather work it out again in every turn of a loop.
template <class T> DEVICE T pinned(T value) { return __shfl_sync(~0u, value, threadIdx.x); }

// Four words as a 4 × 4 matrix of bytes.
DEVICE void transpose_bytes(u32 (&words)[4]) {
    const u32 a = __byte_perm(words[0], words[1], 0x5140), b = __byte_perm(words[0], words[1], 0x7362);
    const u32 c = __byte_perm(words[2], words[3], 0x5140), d = __byte_perm(words[2], words[3], 0x7362);
    words[0] = __byte_perm(a, c, 0x5410), words[1] = __byte_perm(a, c, 0x7632);
    words[2] = __byte_perm(b, d, 0x5410), words[3] = __byte_perm(b, d, 0x7632);
}

// N elements in whole registers. Indices must be known at compile time.
template <class T, int N> struct Pack {
    static constexpr int BITS = 8 * sizeof(T), PER_WORD = 32 / BITS, WORDS = (N + PER_WORD - 1) / PER_WORD;
    u32 words[WORDS];

    DEVICE u32 bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * BITS & ~0u >> (32 - BITS); }

    // The element must still be zero.
    DEVICE void set_bits(int i, u32 bits) { words[i / PER_WORD] |= (bits & ~0u >> (32 - BITS)) << i % PER_WORD * BITS; }

    // A byte as a float, plus 2^15, and 128 more if it is signed.
    // The byte becomes bits 8 to 15 of 2^15. A conversion instruction has an eighth of the rate.
    DEVICE float biased(int i) const {
        const u32 word = words[i / 4] ^ (SAME<T, i8> ? 0x80808080 : 0);
        return __uint_as_float(__byte_perm(0x47000000, word, 0x3040 + i % 4 * 16));
    }

    template <class V> DEVICE V get(int i) const {
        if constexpr (IS_BYTE<T> && SAME<V, float>) return biased(i) - (SAME<T, i8> ? 32896.f : 32768.f);
        else if constexpr (SAME<T, bool>) return (V)(bits(i) != 0);
        else if constexpr (IS_INTEGER<T>) return (V)(T)bits(i);
        else if constexpr (SAME<T, f32>) return __uint_as_float(bits(i));
        else if constexpr (SAME<T, bf16>) return __uint_as_float(bits(i) << 16);
        else if constexpr (SAME<T, f16>) return f16_to_float(bits(i));
        else return f8_to_float(bits(i));
    }

    // Floats are rounded and saturated. Integers keep their low bits. All but 0 is true.
    template <class V> static DEVICE Pack of(const V (&v)[N]) {
        Pack pack = {};
        if constexpr (SAME<V, float> && (IS_BYTE<T> || SAME<T, f8> || BITS == 16)) {
            UNROLL for (int i = 0; i < N; i += PER_WORD) {
                const auto at = [&](int j) { return v[minimum(i + j, N - 1)]; };
                u32& word = pack.words[i / PER_WORD];
                if constexpr (IS_BYTE<T> && N <= 2) word = push_bytes<SAME<T, i8>>(at(0), at(1), 0);
                else if constexpr (IS_BYTE<T>) word = pack_bytes<SAME<T, i8>>(at(0), at(1), at(2), at(3));
                else if constexpr (SAME<T, f8>) word = pack_f8(at(0), at(1), at(2), at(3));
                else word = SAME<T, f16> ? pack_f16(at(0), at(1)) : pack_bf16(at(0), at(1));
            }
        } else {
            UNROLL for (int i = 0; i < N; i++) {
                if constexpr (SAME<T, bool>) pack.set_bits(i, v[i] != 0);
                else if constexpr (!SAME<V, float>) pack.set_bits(i, v[i]);
                else if constexpr (SAME<T, i32>) pack.set_bits(i, __float2int_rn(v[i]));
                else pack.set_bits(i, __float_as_uint(v[i]));
            }
        }
        return pack;
    }
};

template <int N> struct Pack<i64, N> {
    static constexpr int WORDS = 2 * N;
    u32 words[WORDS];

    DEVICE u64 bits(int i) const { return (u64)words[2 * i + 1] << 32 | words[2 * i]; }
    DEVICE void set_bits(int i, u64 bits) { words[2 * i] = bits, words[2 * i + 1] = bits >> 32; }
    template <class V> DEVICE V get(int i) const { return (V)(i64)bits(i); }

    template <class V> static DEVICE Pack of(const V (&v)[N]) {
        Pack pack;
        UNROLL for (int i = 0; i < N; i++) {
            // Converted to 64 bits, NaN would be the lowest value.
            if constexpr (SAME<V, float>) pack.set_bits(i, v[i] == v[i] ? __float2ll_rn(v[i]) : 0);
            else pack.set_bits(i, (i64)v[i]);
        }
        return pack;
    }
};

// The instructions of opgraph/steps.py. Kernels are compiled with --fmad=false, so each rounds once.
DEVICE float op_fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float op_add(float a, float b) { return a + b; }
DEVICE float op_sub(float a, float b) { return a - b; }
DEVICE float op_mul(float a, float b) { return a * b; }
DEVICE float op_div(float a, float b) { return a / b; }
DEVICE float op_min(float a, float b) { return min_or_nan(a, b); }
DEVICE float op_max(float a, float b) { return max_or_nan(a, b); }
DEVICE float op_sqrt(float a) { return sqrtf(a); }
DEVICE float op_round(float a) { return rintf(a); }
DEVICE float op_floor(float a) { return floorf(a); }
DEVICE float op_trunc(float a) { return truncf(a); }
DEVICE float op_leaky_relu(float a, float b) { return a < 0 ? a * b : a; }

// Only plan files of version 1 hold these. They are not exact.
DEVICE float op_sigmoid(float a) { return 1.f / (1.f + expf(-a)); }
DEVICE float op_tanh(float a) { return tanhf(a); }
DEVICE float op_silu(float a) { return a * op_sigmoid(a); }
DEVICE float op_gelu(float a) { return 0.5f * a * erfcf(-0.70710678f * a); }
DEVICE float op_gelu_tanh(float a) { return a * op_sigmoid(a * fmaf(0.07135482f * a, a, 1.59576912f)); }

DEVICE int op_add(int a, int b) { return (u32)a + (u32)b; }
DEVICE int op_sub(int a, int b) { return (u32)a - (u32)b; }
DEVICE int op_mul(int a, int b) { return (u32)a * (u32)b; }
DEVICE int op_min(int a, int b) { return minimum(a, b); }
DEVICE int op_max(int a, int b) { return maximum(a, b); }
DEVICE int op_abs(int a) { return a < 0 ? op_sub(0, a) : a; }

DEVICE i64 op_add(i64 a, i64 b) { return (u64)a + (u64)b; }
DEVICE i64 op_sub(i64 a, i64 b) { return (u64)a - (u64)b; }
DEVICE i64 op_mul(i64 a, i64 b) { return (u64)a * (u64)b; }
DEVICE i64 op_min(i64 a, i64 b) { return minimum(a, b); }
DEVICE i64 op_max(i64 a, i64 b) { return maximum(a, b); }
DEVICE i64 op_abs(i64 a) { return a < 0 ? op_sub(0ll, a) : a; }

template <class V> DEVICE V op_equal(V a, V b) { return a == b; }
template <class V> DEVICE V op_less(V a, V b) { return a < b; }
template <class V> DEVICE V op_less_equal(V a, V b) { return a <= b; }
template <class V> DEVICE V op_select(V a, V b, V c) { return a != 0 ? b : c; }
template <class V> DEVICE V op_trunc_div(V a, V b) { return b == 0 ? 0 : b == -1 ? op_sub((V)0, a) : a / b; }

// What the sequences of opgraph/functions.py need besides.
DEVICE float op_neg(float a) { return -a; }
DEVICE float op_abs(float a) { return fabsf(a); }
DEVICE float op_copysign(float a, float b) { return copysignf(a, b); }
DEVICE float op_if_less(float a, float b, float c, float d) { return a < b ? c : d; }
DEVICE float op_fma_sat(float a, float b, float c) { return saturated_fma(a, b, c); }
DEVICE float op_power_of_two(float a) { return __uint_as_float(__float_as_uint(a) << 23); }
DEVICE float op_exponent(float a) { return (__float_as_int(a) >> 23) - 127; }
DEVICE float op_significand(float a) { return __uint_as_float(__float_as_uint(a) & 0x7fffff | 0x3f800000); }

// CUDA's own correctly rounded reciprocal, less its test for arguments near the ends of the range.
DEVICE float op_reciprocal(float a) {
    const float rough = approximate_reciprocal(a);
    return fmaf(rough, fmaf(-a, rough, 1.f), rough);
}

// A table has an entry for each i8, in the order of their bits. It is two lines of the L1 cache, so a warp's
// reads meet at most two to a bank, as they would in shared memory.
DEVICE u32 table_entry(const void* table, u32 word, int byte) {
    return load_constant_byte(table, __byte_perm(word, 0, 0x4440 + byte));
}

template <class T> DEVICE float op_lookup(const void* table, float a) {
    return Pack<T, 1>{{table_entry(table, push_bytes<true>(a, a, 0), 0)}}.template get<float>(0);
}

// What a later step would load if this value were stored as T, for kernels that run both.
template <class T> DEVICE float op_stored(float a) {
    const float values[1] = {a};
    return Pack<T, 1>::of(values).template get<float>(0);
}
