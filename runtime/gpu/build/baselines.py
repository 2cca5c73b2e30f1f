"""Our plainest kernel for each head."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from opgraph.steps import (
    Attention,
    BlockScales,
    Concat,
    Cumsum,
    Gather,
    Head,
    Norm,
    Pad,
    Pool,
    Product,
    Range,
    Reduce,
    Rescale,
    Reshape,
    Resize,
    Slice,
    Softmax,
    Suppression,
    Tile,
    TopK,
    Transpose,
)
from runtime.gpu.cuda import (
    attention,
    group_norms,
    indexing,
    norms,
    packing,
    pointwise,
    products,
    ranking,
    reductions,
    resampling,
    sums,
)
from runtime.gpu.problem.candidates import Candidate, Offer, Problem, Target
from runtime.gpu.problem.moves import Shuffle
from runtime.gpu.problem.packed_heads import PackedAttention, Packing


def baseline(problem: Problem, target: Target) -> Candidate:
    """Our plainest kernel for a step. It runs any problem, and other candidates are checked against it."""
    offer = baseline_offer(problem, target)
    return Candidate(offer.backend, offer.name, tuple(offer.make()))


def baseline_offer(problem: Problem, target: Target) -> Offer:
    head = problem.step.head
    if not problem.result.size:
        return Offer("cuda", "nothing", list)
    if head is None:
        return Offer("cuda", "pointwise", partial(pointwise.pointwise, problem))
    return BASELINES[type(head)](problem, target)


def _plain_product(problem: Problem, _: Target) -> Offer:
    is_odd = products.has_thin_groups(problem) or products.has_odd_blocks(problem)
    kernel = products.direct if is_odd else products.tiled
    return Offer("cuda", kernel.__name__, partial(kernel, problem))


def _norm(problem: Problem, target: Target) -> Offer:
    if isinstance(head := problem.step.head, Norm) and head.integer:
        return Offer("cuda", "group_moments", partial(group_norms.launches, problem, head, target))
    return Offer("cuda", "normalize", partial(norms.norm, problem))


def _blockwise(problem: Problem, _: Target) -> Offer:
    return Offer("cuda", "blockwise", partial(norms.blockwise, problem))


def _plain_attention(problem: Problem, _: Target) -> Offer:
    return Offer("cuda", "attention", partial(attention.plain, problem))


def _move(problem: Problem, _: Target) -> Offer:
    launches = pointwise.move(problem)
    return Offer("cuda", "copy" if launches else "view", lambda: launches)


# Every head has one, which runs any step of that head.
BASELINES: dict[type[Head], Callable[[Problem, Target], Offer]] = {
    Product: _plain_product,
    Pool: lambda problem, target: Offer("cuda", "pool", partial(reductions.pool, problem, target)),
    Softmax: lambda problem, _: Offer("cuda", "softmax", partial(reductions.softmax, problem)),
    Norm: _norm,
    BlockScales: _blockwise,
    Rescale: _blockwise,
    Attention: _plain_attention,
    PackedAttention: _plain_attention,
    Packing: lambda problem, _: Offer("cuda", "packing", partial(packing.tables, [problem])),
    Resize: lambda problem, _: Offer("cuda", "resample", partial(resampling.resample, problem)),
    Gather: lambda problem, _: Offer("cuda", "gather", partial(indexing.gather, problem)),
    Range: lambda problem, _: Offer("cuda", "range", partial(indexing.count, problem)),
    Reduce: lambda problem, target: Offer("cuda", "reduce", partial(sums.reduce, problem, target)),
    Cumsum: lambda problem, _: Offer("cuda", "cumsum", partial(sums.cumsum, problem)),
    TopK: lambda problem, _: Offer("cuda", "rank", partial(ranking.top_k, problem)),
    Suppression: lambda problem, _: Offer("cuda", "rank + suppress", partial(ranking.suppression, problem)),
    **dict.fromkeys((Reshape, Transpose, Concat, Slice, Pad, Tile, Shuffle), _move),
}
