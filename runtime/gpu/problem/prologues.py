"""Makes a pointwise step the prologue of the 1×1 conv after it, whose kernel applies it to what it loads.

The step's own rounding is kept. A norm before a conv, and a squeeze-and-excite gate, are such steps.
"""

from __future__ import annotations

import math
from dataclasses import replace

from opgraph.steps import Instruction, Product
from runtime.gpu.problem.candidates import Problem


def as_prologue(pointwise: Problem, conv: Problem) -> Problem | None:
    """The step with its image of bytes as its one source, which its formula calls `s`, if it can join."""
    step, head = pointwise.step, conv.step.head
    if step.head or step.integer or pointwise.result.dtype != "i8":
        return None
    if not isinstance(head, Product) or head.form != "conv" or not head.slide or head.groups > 1:
        return None
    if pointwise.uses != 1 or conv.sources[0] != pointwise.result or conv.step.reads.count(step.result) != 1:
        return None
    if math.prod(conv.sources[1].shape[2:]) * max(head.slide.stride) != 1 or any(map(any, conv.pads())):
        return None
    images = (
        index
        for index, view in enumerate(pointwise.operands)
        if view.dtype in ("i8", "u8") and view.unbroadcast().shape == view.shape and not view.is_constant
    )
    image = next(images, None)
    return None if image is None else with_source(pointwise, image)


def with_source(pointwise: Problem, operand: int) -> Problem:
    """With one operand as the source, which a kernel loads in its own way and gives the formula as `s`."""
    step = pointwise.step
    others = [index for index in range(len(step.operands)) if index != operand]
    names = {f"a{operand}": "s"} | {f"a{old}": f"a{new}" for new, old in enumerate(others)}
    formula = tuple(line.renamed(names) for line in step.formula or [Instruction("add", ("a0", 0))])
    step = replace(step, operands=tuple(step.operands[index] for index in others), formula=formula)
    operands = tuple(pointwise.operands[index] for index in others)
    return replace(pointwise, step=step, sources=(pointwise.operands[operand],), operands=operands)
