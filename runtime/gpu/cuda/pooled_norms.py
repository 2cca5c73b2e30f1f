"""A norm that is only pooled over the tokens, as for a sentence's embedding. Its result is never stored.

One launch finds each row's statistics, and the reduction makes the normalized values from the norm's source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opgraph.steps import Gather, Reduce, Step
from runtime.gpu.cuda import indexing, rows, sums
from runtime.gpu.problem import residuals
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.views import View, row_major


def offers(problems: Sequence[Problem], target: Target) -> Iterator[Offer]:
    """For a norm of packed tokens, the gather that puts them back in their places, and a reduction."""
    if len(problems) != 3 or not residuals.is_worth_recomputing(norm := problems[0]) or norm.statistics:
        return
    _, gather, reduction = problems
    if gather.step.head != Gather(0) or not isinstance(reduction.step.head, Reduce):
        return
    table, x = gather.sources[0], norm.sources[0]
    # Its two uses are the reshape that makes it a table, and the gather.
    is_table = norm.uses == 2 and table.is_reshape_of(norm.result) and table.shape[1:] == x.shape[-1:]
    is_read_once = gather.uses == 1 and reduction.step.reads.count(gather.step.result) == 1
    is_pooled = is_read_once and reduction.step.sources == (gather.step.result,)
    if is_table and is_pooled and x.is_dense(row_major(x.rank)) and rows.works_by_rows(norm):
        yield Offer("cuda", "statistics + reduce", partial(_launches, norm, gather, reduction, target))


def _launches(norm: Problem, gather: Problem, reduction: Problem, target: Target) -> list[Launch]:
    packed, placed = (residuals.statistics_of(problem.result) for problem in (norm, gather))
    (measuring,) = rows.offers([replace(norm, statistics=packed, uses=0)], target)
    step, indices = gather.step, gather.sources[1]
    move = Step(step.result, step.head, step.sources)
    placing = replace(gather, step=move, sources=(_table(packed), indices), operands=(), result=placed)
    remade = residuals.recomputing(gather, replace(norm, statistics=placed), "s")
    remade = replace(remade, sources=(_table(norm.sources[0]), indices))
    return [*measuring.make(), *indexing.gather(placing), *sums.reduce(reduction, target, remade)]


def _table(view: View) -> View:
    return view.strided((math.prod(view.shape[:-1]), view.shape[-1]), (view.shape[-1], 1))
