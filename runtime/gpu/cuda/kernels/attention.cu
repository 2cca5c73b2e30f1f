// Any attention, plainly. A warp makes 32 * SLOTS channels of one query in one head, in two passes over the keys.
// Each lane scores one key of 32. Then the weights go round the warp, and each lane sums its own channels.
#include "attention.cuh"

constexpr bool INTEGER = SAME<T, i8>;
using Score = Either<INTEGER && !ADDITIVE, double, float>;  // a double holds any sum of integers, and -inf
using Sum = Either<INTEGER, i64, double>;

extern "C" __global__ void __launch_bounds__(THREADS) attention(const __grid_constant__ Args args) {
    await_inputs();
    const int lane = threadIdx.x % 32;
    const Index warp = thread_index(args) / 32;
    if (warp >= Work::product(args)) return;
    Index at[4];
    Work::split(args, warp, at);
    const Index sample = at[0], head = at[1], query = at[2], first_channel = at[3] * 32 * SLOTS + lane;
    const Sequence sequence(args, sample, head);
    if (query >= sequence.queries) return;
    const Index keys = CAUSAL ? minimum<Index>(sequence.keys, query + 1) : sequence.keys;
    const float scale = scales_of(args, head).get<float>(0), rate = scales_of(args, head).get<float>(1);

    const auto score_of = [&](Index key) -> Score {
        if (key >= keys || (BOOLEAN && !mask_at(args, sample, head, query, key))) return minus_infinity();
        Either<INTEGER, int, float> sum = 0;
        for (int channel = 0; channel < DEPTH; channel += RUN) {
            const auto q = Q::load<RUN>(args, sequence.at_query(query, channel));
            const auto k = K::load<RUN>(args, sequence.at_key(key, channel));
            if constexpr (INTEGER) {
                UNROLL for (int i = 0; i < (RUN + 3) / 4; i++) sum = dot4<true>(q.words[i], k.words[i], sum);
            } else {
                UNROLL for (int i = 0; i < RUN; i++) sum = fmaf(q.get<float>(i), k.get<float>(i), sum);
            }
        }
        if constexpr (ADDITIVE) return (float)sum * scale + mask_at(args, sample, head, query, key);
        else return INTEGER ? (Score)sum : sum * scale;
    };
    const auto larger = [](Score a, Score b) { return a < b || b != b ? b : a; };

    Score largest = minus_infinity();
    for (Index key = lane; key < keys; key += 32) largest = larger(largest, score_of(key));
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) largest = larger(largest, __shfl_xor_sync(~0u, largest, lanes));
    const Score shift = largest == minus_infinity() ? 0 : largest;

    Sum total = 0, sums[SLOTS] = {};
    for (Index first = 0; first < keys; first += 32) {
        const Score below = score_of(first + lane) - shift;
        Either<INTEGER, int, float> own, part = 0, parts[SLOTS] = {};
        if constexpr (INTEGER) {
            const float levels = rint((double)below * (ADDITIVE ? LOG2_E : rate) * 256);
            own = levels > -8192 ? weight_bits(levels / 256 + LEVEL_ROUNDER) & 0xffff : 0;
        } else {
            own = expf(below);
        }
        for (int i = 0; i < minimum<Index>(32, keys - first); i++) {
            const auto weight = __shfl_sync(~0u, own, i);
            part += weight;
            UNROLL for (int slot = 0; slot < SLOTS; slot++) {
                const At v_at = sequence.at_key(first + i, minimum<Index>(first_channel + 32 * slot, WIDTH - 1));
                parts[slot] += weight * V::load<1>(args, v_at).get<decltype(part)>(0);
            }
        }
        total += part;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) sums[slot] += parts[slot];
    }
    const float inverse = inverse_of(total, largest);
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
        const Index channel = first_channel + 32 * slot;
        const float s[1] = {(float)sums[slot] * inverse};
        if (channel < WIDTH) finish<Formula>(args, sequence.at_query(query, channel), s, 1);
    }
}
