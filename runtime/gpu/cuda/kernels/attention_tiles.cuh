// How the fused attention kernels walk the keys.
//
// A block has one head of one sample. Each of its warps takes a tile of 16 queries at a time, for ROUNDS rounds.
// k and v come into shared memory CHUNK keys at a time, and stay there for all rounds if that is all of them.
// A warp scores a step of 32 keys at once, as four `mma` tiles:
//
//                 keys 0-7   8-15   16-23   24-31
//                 ┌───────┬───────┬───────┬───────┐     Lane 4g + t holds scores[tile][i], of
//    queries 0-7  │ i=0,1 │       │       │       │       query  g + 8 * (i / 2)
//    queries 8-15 │ i=2,3 │       │       │       │       key    8 * tile + 2t + i % 2
//                 └───────┴───────┴───────┴───────┘
//
// A step whose keys are all hidden is neither loaded nor scored, and one whose last 16 are is halved.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

constexpr int WARPS = THREADS / 32, STEPS = CHUNK / 32;
constexpr int SLICES = (DEPTH * sizeof(T) + 31) / 32;  // of 32 bytes, which is what one `mma` sums
// A mask of padding is read once for the block. Any other is read for each score.
constexpr bool KEY_MASK = BOOLEAN && !MASK_BY_QUERY, SCORE_MASK = ADDITIVE || (BOOLEAN && MASK_BY_QUERY);

// For wgmma, four warps run in step, and k lies unit by unit. The 32 bytes more spread a row's units over the banks.
constexpr int IN_STEP = WGMMA ? 4 : 1, K_UNIT_PITCH = 16 * CHUNK + 32;

// Pitches are odd multiples of 16 bytes, so that eight rows lie on different banks.
struct Shared {
    u8 k[CHUNK][K_PITCH], v[CHUNK][V_PITCH];
    u32 visible[STEPS];
};

// A lane's part of a step's mask. Only a `PARTIAL` step has hidden keys, or anything to add.
template <int TILE_COUNT, bool IS_PARTIAL> struct Step {
    static constexpr int TILES = TILE_COUNT;
    static constexpr bool PARTIAL = IS_PARTIAL;
    int row;  // of its first key, in shared memory
    Index first_key;
    u32 seen[2];

    DEVICE bool sees(int tile, int i) const { return !PARTIAL || (seen[i / 2] >> (8 * tile + i % 2) & 1); }
};

// The sample, the head, and which of that head's blocks this is.
DEVICE At place_of_block(const Args& args) {
    At place;
    Work::split(args, (Index)block_index(args), place.index);
    return place;
}

struct Walk : Sequence {
    const Args& args;
    Shared& shared;
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), g = lane / 4, t = lane % 4;
    Index block_query, first_query;
    u32 q[SLICES][4];

    DEVICE Walk(const Args& args, const Index* place)
        : Sequence(args, place[0], place[1]), args(args), shared(shared_memory<Shared>()) {
        block_query = place[2] * (16 * WARPS * ROUNDS);
        // A last round may have work for a few warps only. Blocks take turns, to spread it over the schedulers.
        first_query = block_query + 16 * ((warp + (ROUNDS > 1 ? IN_STEP * blockIdx.x : 0)) % WARPS);
        if constexpr (CAUSAL) keys = minimum<Index>(keys, block_query + 16 * WARPS * ROUNDS);
    }

    DEVICE bool is_resident() const { return ALWAYS_RESIDENT || keys <= CHUNK; }
    DEVICE bool has_queries() const { return first_query - 16 * (warp % IN_STEP) < queries; }
    DEVICE Index query(int half) const { return minimum<Index>(first_query + g + 8 * half, queries - 1); }

    DEVICE void load_queries() {
        constexpr int PER_WORD = 4 / sizeof(T);
        UNROLL for (int half = 0; half < 2; half++) {
            const u32* words = (const u32*)Q::address(args, at_query(query(half), PER_WORD * t));
            UNROLL for (int i = 0; i < 2 * SLICES; i++)
                q[i / 2][i % 2 * 2 + half] = 4 * i * PER_WORD < DEPTH ? words[4 * i] : 0;
        }
    }

    DEVICE u32 in_range(Index first_key) const { return __funnelshift_lc(~0u, 0, maximum<Index>(keys - first_key, 0)); }

    DEVICE u32 visible_in(Index chunk, int step) const {
        return KEY_MASK ? shared.visible[step] : in_range(chunk + 32 * step);
    }

    // 32 rows of X, which has `CHANNELS`, as `BYTES` each. What it lacks is zero.
    template <class X, int CHANNELS, int BYTES, int PITCH, int UNIT_PITCH = 16>
    DEVICE void copy_step(void* to, int step, Index first_key) const {
        constexpr int UNITS = BYTES / 16, PER_UNIT = 16 / sizeof(T);
        UNROLL for (int i = 0; i < UNITS; i++) {
            constexpr bool EVEN = 32 % UNITS == 0;
            const int row = EVEN ? lane / UNITS + 32 / UNITS * i : (lane + 32 * i) / UNITS;
            const int unit = EVEN ? lane % UNITS : (lane + 32 * i) % UNITS;
            const bool real = first_key + row < keys && (UNITS * PER_UNIT == CHANNELS || unit * PER_UNIT < CHANNELS);
            const At at = at_key(real ? first_key + row : 0, real ? unit * PER_UNIT : 0);
            cp_async_or_zero((u8*)to + (32 * step + row) * PITCH + unit * UNIT_PITCH, X::address(args, at), real);
        }
    }

    // Brings in a chunk. Each warp loads its own steps, and may then `rearrange` their rows of v.
    template <bool WITH_V, class Rearrange> DEVICE void stage(Index chunk, Rearrange rearrange) const {
        constexpr int OWN = (STEPS + WARPS - 1) / WARPS;
        u32 visible[OWN];
        UNROLL for (int i = 0; i < OWN; i++) {
            const Index first_key = chunk + 32 * (warp + WARPS * i);
            visible[i] = warp + WARPS * i < STEPS ? in_range(first_key) : 0;
            const Index key = minimum<Index>(first_key + lane, keys - 1);
            if constexpr (KEY_MASK) visible[i] &= __ballot_sync(~0u, mask_at(args, sample, head, 0, key));
        }
        UNROLL for (int i = 0; i < OWN; i++) {
            const int step = warp + WARPS * i;
            if (KEY_MASK && step < STEPS && lane == 0) shared.visible[step] = visible[i];
            if (!visible[i]) continue;
            const Index first_key = chunk + 32 * step;
            copy_step<K, DEPTH, 32 * SLICES, WGMMA ? 16 : K_PITCH, WGMMA ? K_UNIT_PITCH : 16>(shared.k, step, first_key);
            if constexpr (WITH_V) copy_step<V, V_CHANNELS, V_BYTES, V_PITCH>(shared.v, step, first_key);
        }
        cp_async_wait_all();
        __syncwarp();
        if constexpr (WITH_V) {
            UNROLL for (int i = 0; i < OWN; i++)
                if (visible[i]) rearrange(shared.v + 32 * (warp + WARPS * i));
        }
        if constexpr (WGMMA) fence_proxy_async();
        __syncthreads();
    }

    // Calls `use` with each `Step` in which one of the warp's queries sees a key. The whole block must call it.
    template <bool WITH_V, class Rearrange, class Use> DEVICE void sweep(Rearrange rearrange, Use use) const {
        for (Index chunk = 0; chunk < (ALWAYS_RESIDENT ? 1 : keys); chunk += CHUNK) {
            if (!is_resident()) {
                __syncthreads();
                stage<WITH_V>(chunk, rearrange);
                if (!has_queries()) continue;
            }
            const int rows = minimum<Index>(CHUNK, (CAUSAL ? minimum<Index>(keys, first_query + 16) : keys) - chunk);
            int row = 0;
            if constexpr (!SCORE_MASK) {
                int whole = CAUSAL ? minimum<Index>(rows, first_query + 1 - chunk) : rows;
                if constexpr (KEY_MASK) {
                    const u32 partial = __ballot_sync(~0u, lane < STEPS && ~shared.visible[lane % STEPS]);
                    whole = min(whole, 32 * __clz(__brev(partial)));
                }
                _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, row += 32) {
                    if (row + 32 > whole) break;
                    use(Step<4, false>{row, chunk + row});
                }
            }
            _Pragma("unroll 1") for (; row < rows; row += 32) {
                const u32 visible = visible_in(chunk, row / 32);
                if (!visible) continue;
                const u32 seen[2] = {seen_by(0, chunk + row, visible), seen_by(1, chunk + row, visible)};
                if (BOOLEAN && SCORE_MASK && !__any_sync(~0u, seen[0] | seen[1])) continue;
                if (visible >> 16) use(Step<4, true>{row, chunk + row, {seen[0], seen[1]}});
                else use(Step<2, true>{row, chunk + row, {seen[0], seen[1]}});
            }
        }
    }

    // The bits of `Step::seen` for one of the lane's two queries.
    DEVICE u32 seen_by(int half, Index first_key, u32 visible) const {
        if constexpr (CAUSAL) visible &= __funnelshift_lc(~0u, 0, maximum<Index>(query(half) + 1 - first_key, 0));
        u32 allowed = ~0u;
        if constexpr (BOOLEAN && SCORE_MASK) {
            allowed = 0;
            UNROLL for (int i = 0; i < 8; i++)
                allowed |= (mask_of(first_key, i / 2, 2 * half + i % 2) != 0) << (i / 2 * 8 + i % 2);
        }
        return visible >> 2 * t & allowed;
    }

    DEVICE float mask_of(Index first_key, int tile, int i) const {
        const Index key = minimum<Index>(first_key + 8 * tile + 2 * t + i % 2, keys - 1);
        return mask_at(args, sample, head, query(i / 2), key);
    }

    // Adds q · k to the scores of a step, by `multiply(scores, a, b)`.
    template <int TILES, class S, class Multiply>
    DEVICE void score(int row, S (&scores)[TILES][4], Multiply multiply) const {
        const u8* from = &shared.k[row + lane / 16 * 8 + lane % 8][lane / 8 % 2 * 16];
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            UNROLL for (int tile = 0; tile < TILES; tile += 2) {
                u32 b[2][2];
                ldmatrix<false>(b[0], from + 8 * tile * K_PITCH + 32 * slice);
                multiply(scores[tile], q[slice], b[0]);
                multiply(scores[tile + 1], q[slice], b[1]);
            }
        }
    }

    // Brings a later sample into L2 while this one is computed. Joined has whole rows of q, k and v, and each
    // head's first block fetches an equal share of them.
    DEVICE void prefetch() const {
        const Index later = sample + (args.backward ? -AHEAD : AHEAD), heads = Work::at(args, 1);
        if (later < 0 || later >= Samples::of(args) || block_query || threadIdx.x) return;
        const Sequence other(args, later, 0);
        const int first = other.keys * head / heads, count = other.keys * (head + 1) / heads - first;
        if (count) tma_prefetch_bulk(Joined::address(args, other.at_key(first, 0)), count * 3 * heads * DEPTH);
    }

    // Runs `tile(next)` for each round. It calls `next` once it has no more use for q, and gets its own first query.
    template <class Rearrange, class Tile> DEVICE void run(Rearrange rearrange, Tile tile) {
        if (PACKED_QUERIES && block_query >= queries) return;
        load_queries();
        if (is_resident()) stage<true>(0, rearrange);
        if constexpr (AHEAD) prefetch();
        _Pragma("unroll 1") for (int round = 0; round < ROUNDS; round++) {
            if (is_resident() ? !has_queries() : block_query + 16 * WARPS * round >= queries) return;
            tile([&] {
                first_query += 16 * WARPS;
                if (round + 1 < ROUNDS) load_queries();
                return first_query - 16 * WARPS;
            });
        }
    }

    // Finishes a run of channels, for both of the lane's queries.
    template <int N> DEVICE void store(Index first, int channel, const float (&s)[2][N]) const {
        if (V_BYTES != WIDTH * sizeof(T) && channel >= WIDTH) return;
        const int count = WIDTH % N ? minimum(N, WIDTH - channel) : N;
        Formula::Fixed<N> fixed[2];
        Formula::Varying<N> varying[2];
        UNROLL for (int half = 0; half < 2; half++) {  // before any store, so that what the two share is loaded once
            const At at = at_query(minimum<Index>(first + g + 8 * half, queries - 1), channel);
            fixed[half].load(args, at, count);
            varying[half].load(args, at, count);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const Index query = first + g + 8 * half;
            const auto results = evaluate<Formula>(args, s[half], fixed[half], varying[half]);
            if (query < queries) Formula::Y::store(args, at_query(query, channel), results, count);
        }
    }
};

// Over the four lanes that share a query.
template <class V, class Combine> DEVICE V over_query(V value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
}
