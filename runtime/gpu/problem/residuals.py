"""Spares a post-norm encoder from storing its normalized residual.

A norm's result is read twice: at once, to be rounded to 8 bits, and later as the residual of a matmul. If the
norm stores each row's statistics instead, that matmul's epilogue can make the same value from its source.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from opgraph.steps import Instruction, Norm, Operand, Product
from opgraph.types import FLOATS
from runtime.gpu.problem.candidates import Problem
from runtime.gpu.problem.views import View, allocate, row_major

STATISTICS = 4  # of a row, in one load or store: its mean, what rounding left of that, its gain, and a spare
FEWEST_ELEMENTS = 1 << 20  # a smaller result stays in L2, and the longer epilogue costs more than it saves


def with_residuals_recomputed(
    problems: Sequence[Problem], works_by_rows: Callable[[Problem], bool], is_fused: Callable[[Problem], bool]
) -> list[Problem]:
    """`works_by_rows` says what may share a norm's kernel, and `is_fused` which matmuls take any epilogue."""
    found, readers = list(problems), defaultdict(list)
    makers = {problem.step.result: index for index, problem in enumerate(problems)}
    for index, problem in enumerate(problems):
        for name in set(problem.step.reads):
            readers[name].append(index)
    for index, norm in enumerate(problems):
        if not is_worth_recomputing(norm) or len(readers[norm.step.result]) != norm.uses or norm.uses < 2:
            continue
        *near, last = readers[norm.step.result]
        maker = makers.get(norm.step.sources[0])
        # The source must be stored anyway, and the result only for the matmul's sake.
        if maker is None or works_by_rows(problems[maker]):
            continue
        if not all(map(works_by_rows, problems[index : near[-1] + 1])):
            continue
        if not _only_adds(found[last], norm) or not is_fused(found[last]):
            continue
        statistics = statistics_of(norm.result)
        found[index] = replace(found[index], statistics=statistics, uses=found[index].uses - 1)
        found[maker] = replace(found[maker], uses=found[maker].uses + 1)
        found[last] = _reading_the_source(found[last], found[index])
    return found


def is_worth_recomputing(norm: Problem) -> bool:
    head, result = norm.step.head, norm.result
    if not isinstance(head, Norm) or head.groups or head.axis != result.rank - 1:
        return False
    x = norm.sources[0]
    is_affine = len(norm.step.formula) <= 1 and all(view.is_constant_row for view in norm.operands)
    is_smaller = result.dtype in FLOATS and x.itemsize <= result.itemsize
    is_ours = not x.buffer.is_port and result.is_dense(row_major(result.rank))
    return is_affine and is_smaller and is_ours and norm.tuned(result.size) >= FEWEST_ELEMENTS


def _only_adds(product: Problem, norm: Problem) -> bool:
    """Whether it is a matmul that reads the norm's result as it lies, and only in its epilogue."""
    step, name = product.step, norm.step.result
    if not isinstance(step.head, Product) or step.integer or name in step.sources:
        return False
    return [v for o, v in zip(step.operands, product.operands, strict=True) if o.tensor == name] == [
        norm.result
    ]


def statistics_of(rows: View) -> View:
    shape = (*rows.shape[:-1], STATISTICS)
    return allocate(f"{rows.buffer.name} statistics", "f32", shape, row_major(len(shape)))


def _reading_the_source(product: Problem, norm: Problem) -> Problem:
    operands, views = list(product.step.operands), list(product.operands)
    residual = [operand.tensor for operand in operands].index(norm.step.result)
    operands[residual], views[residual] = Operand(norm.step.sources[0]), norm.sources[0]
    step = replace(product.step, operands=tuple(operands))
    return recomputing(replace(product, step=step, operands=tuple(views)), norm, f"a{residual}")


def recomputing(reader: Problem, norm: Problem, argument: str) -> Problem:
    """With a formula that first makes the norm's result of `argument`, which is now the norm's source."""
    step, head, statistics, shape = reader.step, norm.step.head, norm.statistics, reader.result.shape
    assert isinstance(head, Norm) and statistics
    operands, views, lines, value = list(step.operands), list(reader.operands), list[Instruction](), argument
    for op, column in (("sub", 0), ("sub", 1), ("mul", 2))[0 if head.centred else 2 :]:
        lines.append(Instruction(op, (value, f"a{len(views)}")))
        operands.append(Operand(statistics.buffer.name))
        views.append(statistics.sliced(statistics.rank - 1, column, 1).broadcast(shape))
        value = f"v{len(lines) - 1}"
    names = {"s": value} | {f"a{index}": f"a{len(views) + index}" for index in range(len(norm.operands))}
    lines += [line.renamed(names) for line in norm.step.formula]
    lines.append(Instruction(f"stored<{norm.result.dtype}>", (f"v{len(lines) - 1}",)))
    views += [view.strided(shape[-1:], view.strides[-1:]).broadcast(shape) for view in norm.operands]

    names = {f"v{index}": f"v{len(lines) + index}" for index in range(len(step.formula))}
    names[argument] = f"v{len(lines) - 1}"
    formula = (*lines, *(line.renamed(names) for line in step.formula))
    step = replace(step, operands=(*operands, *norm.step.operands), formula=formula)
    return replace(reader, step=step, operands=tuple(views))
