"""Joins a nearest upsampling to the conv before it, which then stores each pixel wherever it is repeated."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from operator import mul

from opgraph.ir.sampling import Line
from opgraph.steps import Resize, Step
from runtime.gpu.problem.candidates import Problem
from runtime.gpu.problem.varying import upper

MOST_REPEATS = 9


def is_nearest(step: Step) -> bool:
    """Whether it is a resize that only picks pixels."""
    return isinstance(step.head, Resize) and bool(step.head.rounding) and not step.formula


def with_upsampling_joined(conv: Problem, resize: Problem) -> Problem | None:
    """The conv with `copies`, if the resize repeats each of its pixels a few times along each axis."""
    x, y = conv.result, resize.result
    if not is_nearest(resize.step) or resize.sources[0] != x or x.dtype != y.dtype or y.strides[1] != 1:
        return None
    if not (factors := _factors(resize)) or math.prod(factors) > MOST_REPEATS:
        return None
    steps = y.strides[2:]
    strides = (*y.strides[:2], *map(mul, steps, factors))
    places = itertools.product(*map(range, factors))
    views = [x] * (conv.uses > 1) + [y.strided(x.shape, strides, sum(map(mul, at, steps))) for at in places]
    return replace(conv, result=views[0], copies=tuple(views[1:]))


def _factors(resize: Problem) -> list[int]:
    """How often each spatial axis has its pixels repeated, if that is all that the resize does."""
    head, sizes, counts = resize.step.head, resize.sources[0].shape[2:], resize.result.shape[2:]
    assert isinstance(head, Resize)
    lines = head.lines([*map(upper, sizes)], [*map(upper, counts)])
    repeats = (
        line == Line(line.size, line.count, parts=line.parts) and count == size * line.parts
        for line, size, count in zip(lines, sizes, counts, strict=True)
    )
    return [line.parts for line in lines] if all(repeats) else []
