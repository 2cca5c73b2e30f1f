// Rearranges elements within small cells, such as the channels of a pixel, and applies a formula to them.
// `Outer` is the axes that number the cells. Each tensor has those, and then axes of its own within a cell.
//
//     source 0   source 1           A block loads CELLS cells into shared memory in aligned runs. Each
//     ┌──────────┬──────┐           thread then picks the elements of one run of the result from each of
//     │ a b c d  │ e f  │ CELL      several cells, at the bytes that the table `Places` gives.
//     └──────────┴──────┘ bytes
//       a e b f  c d      result
#include "problem.cuh"

// The index of run `piece` in a cell of shape `Inner`, whose last size counts runs. Gives that run's length.
template <class Inner, int N, int COLUMNS> DEVICE int locate(const Args& args, int piece, Index* at) {
    Inner::split(args, (Index)piece, at + Outer::COUNT);
    return run_length<N, Size<COLUMNS>>(args, at[Outer::COUNT + Inner::COUNT - 1] *= N);
}

// Every source's loads are issued before any is waited for.
template <class Source, class... Rest> DEVICE void fetch(const Args& args, u8* cells, Index first, int count) {
    using X = typename Source::X;
    constexpr int N = Source::RUN, BYTES = N * sizeof(typename X::Element), PIECES = Source::PIECES;
    constexpr int ROUNDS = (CELLS * PIECES + THREADS - 1) / THREADS;
    Pack<typename X::Element, N> runs[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const u32 i = round * THREADS + threadIdx.x;
        Index at[Outer::COUNT + Source::Inner::COUNT];
        Outer::split(args, first + (Index)(i / PIECES), at);
        const int length = locate<typename Source::Inner, N, Source::COLUMNS>(args, i % PIECES, at);
        runs[round] = X::template load<N>(args, at, i < count * PIECES ? length : 0);
    }
    if constexpr (sizeof...(Rest) > 0) fetch<Rest...>(args, cells, first, count);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const u32 i = round * THREADS + threadIdx.x;
        u8* to = cells + i / PIECES * CELL + Source::PLACE + i % PIECES * BYTES;
        if (i >= CELLS * PIECES) continue;
        if constexpr (BYTES >= 4) {
            Words<BYTES> words;
            UNROLL for (int j = 0; j < BYTES / 4; j++) words.words[j] = runs[round].words[j];
            *(Words<BYTES>*)to = words;
        } else {
            *(Either<BYTES == 2, u16, u8>*)to = runs[round].words[0];
        }
    }
}

template <class... Each> DEVICE void fetch_all(Types<Each...>, const Args& args, u8* cells, Index first, int count) {
    fetch<Each...>(args, cells, first, count);
}

// A template, so that picked elements are stored as they are only where they have the result's dtype.
template <class F> DEVICE void scatter(
    const Args& args, const u8* cells, Index first, int count, int piece, const Pack<i32, RUN>& places) {
    constexpr int DOWN = THREADS / minimum(PIECES, THREADS);
    Index at[Outer::COUNT + Inner::COUNT] = {};
    const int stored = locate<Inner, RUN, STORED>(args, piece, at);
    const int length = STORED == COLUMNS ? stored : minimum<int>(RUN, COLUMNS - at[Outer::COUNT + Inner::COUNT - 1]);
    typename F::template Fixed<RUN> fixed;
    if (!COPY) fixed.load(args, at, length);
#pragma unroll 2
    for (int cell = threadIdx.x / PIECES; cell < count; cell += DOWN) {
        Pack<Picked::Element, RUN> run = {};
        UNROLL for (int i = 0; i < RUN; i++)
            run.set_bits(i, *(const Picked::Bits*)(cells + cell * CELL + places.words[i]));
        Outer::split(args, first + cell, at);
        if constexpr (COPY) {
            F::Y::store(args, at, run, stored);
        } else {
            typename F::Value s[RUN];
            typename F::template Varying<RUN> varying;
            varying.load(args, at, length);
            UNROLL for (int i = 0; i < RUN; i++) s[i] = run.template get<typename F::Value>(i);
            finish<F>(args, at, s, stored, fixed, varying);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) shuffle(const __grid_constant__ Args args) {
    __shared__ alignas(16) u8 cells[CELLS * CELL];
    constexpr int ACROSS = minimum(PIECES, THREADS);
    const auto places_of = [&](int piece) {
        const Index index[2] = {piece, 0};
        return Places::load<RUN>(args, index);
    };
    int piece = threadIdx.x % ACROSS;
    auto places = places_of(piece);
    const Index first = (Index)block_index(args) * CELLS;
    const int count = minimum<Index>(CELLS, Outer::product(args) - first);
    await_inputs();
    fetch_all(Sources{}, args, cells, first, count);
    __syncthreads();
    if (threadIdx.x >= THREADS / ACROSS * ACROSS) return;
    while (true) {
        scatter<Formula>(args, cells, first, count, piece, places);
        if (PIECES == ACROSS || (piece += ACROSS) >= PIECES) return;
        places = places_of(piece);
    }
}
