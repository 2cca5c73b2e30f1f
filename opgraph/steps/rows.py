"""The heads that work row by row: norms, and scales that are found at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opgraph.sizes import Natural, Shape
from opgraph.steps.head import Axes, Head, HeadWork, Sizes, Text, elementwise

RUN, SLOTS = 8, 2048  # of a norm's order of summing
LARGEST_CODE = 127  # what a block's peak is rounded to


@dataclass(frozen=True)
class Norm(Head):
    """Normalizes each row `x` of `n` elements along `axis`. Every operation below is one in f32.

    With `groups`, `axis` is 1, and a row is one group of channels of one sample, pixel by pixel.

        centred:    d = x - Σx / n      m = Σd / n      v = max(Σd² / n - m * m, 0)
        otherwise:  d = x               m = 0           v = Σd² / n
        s = (d - m) * (1 / sqrt(v + eps))

    `m` is what rounding left of the mean, so a large mean costs no accuracy.

    A sum is taken in this order, with -0 for terms past the row's end. Each run of RUN terms is summed as a
    balanced tree of neighbours. Run `i` is added to slot `i % SLOTS`, in order. Then the upper half of the
    slots is added to the lower half, until one is left. Any power of two of threads can follow that.

    A group norm of bytes is `integer`. Its `Σx / n` is rounded to an integer, with halves going up, and so
    `Σd` and `Σd²` are exact in any order. Each is then converted to f32.
    """

    axis: Natural
    eps: float
    centred: bool = True
    groups: Natural = 0
    integer: bool = False

    arity = 1

    @property
    def fastest_axis(self) -> int:
        return self.axis

    def is_exact(self, dtypes: Sequence[str]) -> bool:
        return True

    def independent_axes(self, sources: Sequence[Shape], result: Shape) -> Axes:
        return elementwise([0] if self.groups else (a for a in range(len(result)) if a != self.axis))

    def work(self, sources: Sequence[Sizes], result: Sizes) -> HeadWork:
        return HeadWork.reading_all(sources)

    def text(self) -> Text:
        if self.groups:
            integer = self.integer and "true"
            return "group_norm", {"groups": self.groups, "eps": np.float32(self.eps), "integer": integer}
        options = {"axis": str(self.axis), "eps": np.float32(self.eps)}
        return "layer_norm" if self.centred else "rms_norm", options


class _Blockwise(Head):
    """Cuts the last axis into blocks of `block` elements, of which the last may be short. 0 is for one."""

    fastest_axis = -1

    def is_exact(self, dtypes: Sequence[str]) -> bool:
        return True

    def independent_axes(self, sources: Sequence[Shape], result: Shape) -> Axes:
        return elementwise(range(len(result) - 1), len(sources))

    def work(self, sources: Sequence[Sizes], result: Sizes) -> HeadWork:
        return HeadWork.reading_all(sources)


@dataclass(frozen=True)
class BlockScales(_Blockwise):
    """For each block, `max(max |x| * f32(1 / 127), 2⁻¹²⁶)`. NaN wins."""

    block: Natural = 0

    arity = 1

    def text(self) -> Text:
        return "block_scales", {"block": self.block}


@dataclass(frozen=True)
class Rescale(_Blockwise):
    """Of the sources (x, scales): `x * scale`, with its block's scale. If it `divides`, `x * (1 / scale)`."""

    block: Natural = 0
    divides: bool = False

    arity = 2

    def text(self) -> Text:
        return "block_div" if self.divides else "block_mul", {"block": self.block}
