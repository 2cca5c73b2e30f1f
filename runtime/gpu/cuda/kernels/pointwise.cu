// A formula with no head, or a copy. A thread takes a run of RUN columns in each of REPEATS rows, and loads
// the operands that are the same in all of them once. Axis ROW is the rows, and the last is the columns.
//
//             RUNS threads        `Work` is (…, tile, …, group of columns, LANES, RUNS). Where some tensor is
//           ┌─────┬─────┐         adjacent along the rows instead, as in a transpose, the lanes of a warp
//     LANES │ RUN │ RUN │         run down them, so that it too is moved in whole sectors.
//           ├─────┼─────┤
//           ┊ REPEATS times
#include "problem.cuh"

constexpr int RANK = Work::COUNT - 2;

// A template, so that `X` is stored only where it has the result's dtype.
template <class F> DEVICE void walk(const Args& args, Index* at, Index first, int count) {
    constexpr bool ALL_INSIDE = REPEATS == 1 || Rows::is_multiple(LANES * REPEATS);
    Results<F, RUN> copied[REPEATS];
    typename F::template Fixed<RUN> fixed;
    typename F::template Varying<RUN> varying[REPEATS];
    UNROLL for (int r = 0; r < REPEATS; r++) {
        at[ROW] = ALL_INSIDE ? first + r * LANES : minimum<Index>(first + r * LANES, Rows::of(args) - 1);
        if constexpr (COPY) copied[r] = X::load<RUN>(args, at, count);
        else varying[r].load(args, at, count);
    }
    if (!COPY) fixed.load(args, at, count);
    UNROLL for (int r = 0; r < REPEATS; r++) {
        const int no_head[RUN] = {};
        at[ROW] = first + r * LANES;
        if (r && !ALL_INSIDE && at[ROW] >= Rows::of(args)) break;
        if constexpr (COPY) F::Y::store(args, at, copied[r], count);
        else finish<F>(args, at, no_head, count, fixed, varying[r]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index(args);
    if (thread >= Work::product(args)) return;
    Index at[RANK + 2];
    Work::split(args, thread, at);
    const Index first = at[ROW] * (LANES * REPEATS) + at[RANK];
    const Index column = at[RANK - 1] = (at[RANK - 1] * RUNS + at[RANK + 1]) * RUN;
    if ((LANES > 1 && first >= Rows::of(args)) || (RUNS > 1 && column >= Columns::of(args))) return;
    const int count = run_length<RUN, Columns>(args, column);
    __builtin_assume(count > 0);
    walk<Formula>(args, at, first, count);
}
