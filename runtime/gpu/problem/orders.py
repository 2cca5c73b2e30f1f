"""Chooses the order in which each tensor's axes lie in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from opgraph.steps import Concat, Pad, Pool, Reshape, Slice, Step, Transpose
from runtime.gpu.problem.views import Order, View, allocate, channels_last, common_shape, row_major

Shapes = Mapping[str, tuple[int, ...]]


class Orders:
    """What a tensor's maker wants, or else its first reader that cares, or else how its sources lie.

    A reshape that can be a view has that view's order. `fixed` has the orders of some of the `ports`.
    """

    def __init__(
        self, steps: Sequence[Step], shapes: Shapes, fixed: Mapping[str, Order], ports: set[str]
    ) -> None:
        self.shapes, self.ports, self.chosen = shapes, ports, dict(fixed)
        self.makers = {step.result: step for step in steps}
        self.wanted: dict[str, list[Order]] = defaultdict(list)
        for step in steps:
            for name in (step.result, *step.sources):
                self._note(step, name)
        self.transposed = {s.sources[0]: s.head.order for s in steps if isinstance(s.head, Transpose)}
        for step in steps:
            for operand in step.operands:
                if shapes[operand.tensor] == shapes[step.result]:
                    self._note(step, operand.tensor)
        for step in steps:
            self.chosen.setdefault(step.result, self._natural(step))

    def __getitem__(self, name: str) -> Order:
        return self.chosen.get(name, row_major(len(self.shapes[name])))

    def is_image(self, name: str) -> bool:
        """Whether it has pixels, and lies channels-last."""
        rank = len(self.shapes[name])
        return rank > 2 and self[name] == channels_last(rank)

    def as_view(self, reshape: Step) -> View | None:
        """The reshape of a stand-in for its source, if that is a view."""
        return self._dense(reshape.sources[0]).reshaped(self.shapes[reshape.result])

    def _note(self, step: Step, name: str) -> None:
        if step.head and (order := step.head.memory_order(len(self.shapes[name]))) is not None:
            self.wanted[name].append(order)

    def _dense(self, name: str, order: Order | None = None) -> View:
        return allocate(name, "u8", self.shapes[name], self[name] if order is None else order)

    def _natural(self, step: Step) -> Order:
        shape, wanted = self.shapes[step.result], self.wanted[step.result]
        if isinstance(step.head, Reshape):
            return self._of_reshape(step)
        if wanted:
            return wanted[0]
        if isinstance(step.head, Transpose):
            return _usual(self._dense(step.sources[0]).permuted(step.head.order))
        if isinstance(step.head, Slice | Pad | Pool) and len(self.shapes[step.sources[0]]) == len(shape):
            return self[step.sources[0]]
        alike = [n for n in step.reads if self.shapes[n] == shape or isinstance(step.head, Concat)]
        made_first = sorted(alike, key=lambda name: name not in self.makers)
        return self[made_first[0]] if alike else row_major(len(shape))

    def _of_reshape(self, step: Step) -> Order:
        """One in which, if it must be a copy, it is only one."""
        name, common = step.result, common_shape(self.shapes[step.result], self.shapes[step.sources[0]])
        if name not in self.ports and (view := self.as_view(step)):
            return _usual(view)
        plain = row_major(len(self.shapes[name]))
        orders = (*self.wanted[name], self.transposed.get(name, plain))  # which the transpose makes row-major
        return next((order for order in orders if self._dense(name, order).reshaped(common)), plain)


def _usual(view: View) -> Order:
    """The order of a dense view. Axes of size 1 may stand anywhere, so the common orders are tried first."""
    common = [row_major(view.rank), *[channels_last(view.rank)] * (view.rank > 2)]
    return next(filter(view.is_dense, common), view.order)
