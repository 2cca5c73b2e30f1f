"""The signs of named sizes, which a division toward zero depends on.

A formula for the sign is long, and keeps sizes from cancelling. Most models need none: `(T - 10) / 5` stands
beside a conv that refuses a `T` below 10. So an import first assumes each sign, and is done again if the
graph takes sizes at which one would be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from opgraph.ir import Graph
from opgraph.onnx.tensors import NeedsNumbers, counts_in
from opgraph.sizes import Size, Symbolic, bounds, evaluate, named, names_in, parts_of, substitute

MAX_SCANNED = 2**12  # values of a name


class Signs:
    """Assumes the signs at the default sizes; or with `minimums`, only those that hold from there on."""

    def __init__(self, minimums: Mapping[str, int] | None = None) -> None:
        self._minimums = minimums
        self.assumed: set[Size] = set()  # to be 0 or more

    def truncated(self, top: Size, bottom: Size, defaults: Mapping[str, int]) -> Size:
        """`top / bottom`, rounded toward 0. `NeedsNumbers` says that no size does that."""
        below = self._sign(bottom, defaults) or 2 * _indicator(bottom) - 1
        if above := self._sign(top, defaults):
            return floored(top * above, bottom * below) * below * above
        return floored(top + (bottom * below - 1) * (1 - _indicator(top)), bottom * below) * below

    def _sign(self, size: Size, defaults: Mapping[str, int]) -> int | None:
        low, high = bounds(_counted_from(size, dict.fromkeys(counts_in(size), 0)))
        if low >= 0 or high <= 0:
            return 1 if low >= 0 else -1
        sign = -1 if evaluate(size, defaults) < 0 else 1
        if counts_in(size) or not (self._minimums is None or _holds_from(size * sign, self._minimums)):
            return None
        self.assumed.add(size * sign)
        return sign

    def are_right_in(self, graph: Graph) -> bool:
        """Whether the graph's conditions refuse all sizes at which an assumed sign is wrong."""
        if not self.assumed:
            return True
        minimums = minimums_of(graph)
        margins = [0, *(c.left - c.right for c in graph.conditions)]
        return all(any(_holds_from(size - m, minimums) for m in margins) for size in self.assumed)


def minimums_of(graph: Graph) -> dict[str, int]:
    """For each name, a value below which the graph's conditions take none."""
    minimums = {}
    for name in graph.dims:
        own = [c for c in graph.conditions if names_in(c.left, c.right) == {name}]
        taken = (value for value in range(1, MAX_SCANNED) if not any(c.fault({name: value}) for c in own))
        minimums[name] = next(taken, MAX_SCANNED)
    return minimums


def _holds_from(size: Size, minimums: Mapping[str, int]) -> bool:
    return bounds(_counted_from(size, minimums))[0] >= 0


def _counted_from(size: Size, minimums: Mapping[str, int]) -> Size:
    """`size` in names that are 1 at their `minimums`, as `bounds` takes them."""
    shifted: dict[str, Any] = {name: named(name) + (minimum - 1) for name, minimum in minimums.items()}
    return substitute(size, shifted)


def floored(top: Size, bottom: Size) -> Size:
    """`top // bottom` in the shorter of two forms, so that a pad to a multiple cancels against its size."""
    if isinstance(bottom, int) and bottom > 0:
        return min(top // bottom, (bottom - 1 - top) // bottom * -1, key=parts_of)
    return top // bottom


def _indicator(size: Size) -> Size:
    if counts_in(size) or (found := is_natural(size, unbounded=True)) is None:
        raise NeedsNumbers(size)
    return found


def is_natural(size: Size, *, unbounded: bool) -> Size | None:
    """1 where `size` is 0 or more, and 0 elsewhere. A floor says that if `size` has bounds.

    With none it takes a long formula: of two sizes above 0, `p` is at least `q` where `2*p // (p + q)` is 1.
    """
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return int(low >= 0)
    if not math.isinf(reach := max(-low, high + 1)):
        return (size + int(reach)) // int(reach)
    if not unbounded:
        return None
    assert isinstance(size, Symbolic)
    p = sum((Symbolic((term,)) for term in size.terms if term[1] > 0), 1)
    q = p - size
    return 2 * p // (p + q) if min(bounds(p)[0], bounds(q)[0]) > 0 else None
