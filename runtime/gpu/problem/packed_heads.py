"""The heads that only a plan with packed tokens has. `packing.py` makes such plans, and no file holds one.

A packed tensor keeps its shape, [N, T, …] or [N * T, …], but its N * T *rows* are in another order. First
come the *live* tokens of each sample in turn: those that attention takes as keys, and then any others that
are read. The rows after the last sample's hold anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opgraph.sizes import Shape
from opgraph.steps import Attention, Head
from opgraph.steps.head import Axes, HeadWork, Sizes, Text

Table: TypeAlias = Literal["spans", "tokens", "positions", "rows"]
TABLES: tuple[Table, ...] = ("spans", "tokens", "positions", "rows")


@dataclass(frozen=True)
class Packing(Head):
    """One table of i32, from sources that are all [N, T].

    A token is a key where the first source is true. It is live if it is a key, or among its sample's
    `leading` first, or if any source differs there from its entry of `hidden`. Each kind keeps its order.

        spans      [N, 4]   each sample's first row, its keys, its live tokens, and those of all samples
        tokens     [N, T]   by row: its token, as sample * T + position, or 0 if the row is not live
        positions  [N, T]   by row: that position, or 0
        rows       [N, T]   by token: its row, or 0 if it is not live
    """

    table: Table
    leading: int
    hidden: tuple[int, ...]

    arity = None
    fastest_axis = -1

    def is_exact(self, dtypes: Sequence[str]) -> bool:
        return True

    def independent_axes(self, sources: Sequence[Shape], result: Shape) -> Axes:
        return {}

    def work(self, sources: Sequence[Sizes], result: Sizes) -> HeadWork:
        return HeadWork.reading_all(sources)

    def text(self) -> Text:
        return "packing", {"table": self.table, "leading": self.leading}


@dataclass(frozen=True)
class PackedAttention(Attention):
    """Of the sources q, k, v and `spans`. k and v are packed, and q and the result if `packed_queries`."""

    packed_queries: bool = True

    @property
    def arity(self) -> int:
        return 4

    def independent_axes(self, sources: Sequence[Shape], result: Shape) -> Axes:
        return {}

    def text(self) -> Text:
        return "packed_attention", super().text()[1]
