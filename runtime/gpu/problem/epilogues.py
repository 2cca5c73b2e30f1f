"""Joins a pointwise step to the product before it, with the product's own rounding kept between them.

Other quantizers round a conv before they add its residual, which makes the sum a step of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opgraph.steps import Instruction, Product
from runtime.gpu.problem.candidates import Problem


def with_epilogues_joined(problems: Sequence[Problem]) -> list[Problem]:
    """The same work in fewer problems, if any can be joined. Only our own kernels can run the new ones."""
    reads_a_port = any(view.buffer.is_port for p in problems for view in (*p.sources, *p.operands))
    joined = [problems[0]]
    for problem in problems[1:]:
        # A pointwise step may overwrite an input, of which a product's other threads would still read parts.
        if _follows(joined[-1], problem) and not (problem.result.buffer.is_port and reads_a_port):
            joined[-1] = _joined(joined[-1], problem)
        else:
            joined.append(problem)
    return joined


def _follows(product: Problem, pointwise: Problem) -> bool:
    first, second = product.step, pointwise.step
    if not isinstance(first.head, Product) or second.head or first.integer or second.integer:
        return False
    read = [v for o, v in zip(second.operands, pointwise.operands, strict=True) if o.tensor == first.result]
    return product.uses == 1 and product.result.dtype in ("i8", "u8") and set(read) == {product.result}


def _joined(product: Problem, pointwise: Problem) -> Problem:
    first, second = product.step, pointwise.step
    rounded = (*first.formula, Instruction(f"stored<{product.result.dtype}>", (first.value,)))
    if first.formula and first.formula[-1].op == "lookup" and second.formula:  # a table holds stored values
        rounded = first.formula
    start, operands, views = len(rounded), list(first.operands), list(product.operands)
    names = {f"v{index}": f"v{start + index}" for index in range(len(second.formula))}
    for index, (operand, view) in enumerate(zip(second.operands, pointwise.operands, strict=True)):
        names[f"a{index}"] = f"v{start - 1}" if operand.tensor == first.result else f"a{len(views)}"
        if operand.tensor != first.result:
            operands.append(operand)
            views.append(view)
    formula = (*rounded, *(line.renamed(names) for line in second.formula))
    step = replace(first, result=second.result, operands=tuple(operands), formula=formula)
    exact = product.exact and pointwise.exact
    return replace(pointwise, step=step, sources=product.sources, operands=tuple(views), exact=exact)
