// Attention of floats in one sweep, as FlashAttention does it. attention_tiles.cuh has the tiling.
//
// Weights are relative to a score that a row has met. It is replaced, and the sums are scaled to match, only when
// another passes it by far, so most steps need neither that nor any exchange between lanes.
// An f32 is split into two TF32 numbers, whose three largest products keep about 21 bits.
#include "attention_tiles.cuh"

constexpr bool WIDE = SAME<T, f32>;
constexpr int COLUMNS = V_BYTES / sizeof(T) / 8;  // `mma` tiles of the result
constexpr float HEADROOM = 8;                     // doublings that a weight may rise above 1

template <int N> DEVICE void split_tf32(const u32 (&x)[N], u32 (&high)[N], u32 (&low)[N]) {
    UNROLL for (int i = 0; i < N; i++) {
        high[i] = (x[i] + 0x1000) & 0xffffe000;
        low[i] = __float_as_uint(__uint_as_float(x[i]) - __uint_as_float(high[i]));
    }
}

DEVICE void mma_tf32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Tensor cores round their sums toward zero, which would add up over a long one. So they make only short ones.
DEVICE void mma(f32, float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    u32 a_high[4], a_low[4], b_high[2], b_low[2];
    split_tf32(a, a_high, a_low);
    split_tf32(b, b_high, b_low);
    float part[4] = {};
    mma_tf32(part, a_low, b_high);
    mma_tf32(part, a_high, b_low);
    mma_tf32(part, a_high, b_high);
    UNROLL for (int i = 0; i < 4; i++) d[i] += part[i];
}

template <int TILES>
DEVICE void add_values(const Walk& walk, int row, const float (&weights)[TILES][4], float (&sums)[COLUMNS][4]) {
    UNROLL for (int tile = 0; tile < TILES; tile += WIDE ? 1 : 2) {
        const float(&w)[4] = weights[tile];
        if constexpr (WIDE) {
            const u32 a[4] = {
                __float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]), __float_as_uint(w[3])};
            const u32* v = (const u32*)walk.shared.v[row + 8 * tile + 2 * walk.t] + walk.g;
            UNROLL for (int c = 0; c < COLUMNS; c++) mma(T{}, sums[c], a, {v[8 * c], v[8 * c + V_PITCH / 4]});
        } else {
            const float(&next)[4] = weights[tile + 1];
            const auto pack = [](float a, float b) { return SAME<T, f16> ? pack_f16(a, b) : pack_bf16(a, b); };
            const u32 a[4] = {pack(w[0], w[1]), pack(w[2], w[3]), pack(next[0], next[1]), pack(next[2], next[3])};
            UNROLL for (int c = 0; c + 1 < COLUMNS; c += 2) {
                u32 b[2][2];
                ldmatrix<true>(b[0], &walk.shared.v[row + 8 * tile + walk.lane % 16][16 * (c + walk.lane / 16)]);
                mma(T{}, sums[c], a, b[0]);
                mma(T{}, sums[c + 1], a, b[1]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_float(const __grid_constant__ Args args) {
    await_inputs();
    Walk walk(args, place_of_block(args));
    const float scale = scales_of(args, walk.head).get<float>(0);
    const float rate = ADDITIVE ? LOG2_E : scale * LOG2_E, headroom = HEADROOM / rate;
    const auto as_it_lies = [](auto) {};

    walk.run(as_it_lies, [&](auto next) {
        float sums[COLUMNS][4] = {}, totals[2] = {}, shifts[2] = {}, bases[2] = {minus_infinity(), minus_infinity()};
        walk.sweep<true>(as_it_lies, [&](auto step) {
            float scores[step.TILES][4] = {}, largest[2] = {minus_infinity(), minus_infinity()};
            walk.score(step.row, scores, [](auto& d, auto& a, auto& b) { mma(T{}, d, a, b); });
            UNROLL for (int n = 0; n < 4 * step.TILES; n++) {
                float& score = scores[n / 4][n % 4];
                if constexpr (ADDITIVE) score = score * scale + walk.mask_of(step.first_key, n / 4, n % 4);
                score = step.sees(n / 4, n % 4) ? score : minus_infinity();
                largest[n % 4 / 2] = fmaxf(largest[n % 4 / 2], score);
            }
            if (__any_sync(~0u, largest[0] - bases[0] > headroom || largest[1] - bases[1] > headroom)) {
                UNROLL for (int half = 0; half < 2; half++) {
                    const float own = fmaxf(largest[half], bases[half]);
                    const float base = over_query(own, [](float a, float b) { return fmaxf(a, b); });
                    shifts[half] = shift_of(base);
                    const float factor = exp2_approx((bases[half] - shifts[half]) * rate);
                    bases[half] = base, totals[half] *= factor;
                    UNROLL for (int n = 0; n < 2 * COLUMNS; n++) sums[n / 2][2 * half + n % 2] *= factor;
                }
            }
            UNROLL for (int n = 0; n < 4 * step.TILES; n++) {
                float& score = scores[n / 4][n % 4];
                score = exp2_approx((score - shifts[n % 4 / 2]) * rate);
                totals[n % 4 / 2] += score;
            }
            add_values(walk, step.row, scores, sums);
        });

        const Index first = next();
        float inverses[2];
        UNROLL for (int half = 0; half < 2; half++)
            inverses[half] = inverse_of(over_query(totals[half], [](float a, float b) { return a + b; }), bases[half]);
        UNROLL for (int c = 0; c < COLUMNS; c++) {
            float s[2][2];
            UNROLL for (int i = 0; i < 4; i++) s[i / 2][i % 2] = sums[c][i] * inverses[i / 2];
            walk.store(first, 8 * c + 2 * walk.t, s);
        }
    });
}
