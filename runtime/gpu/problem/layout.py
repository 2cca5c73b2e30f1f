"""Gives every tensor of a plan its view, at sizes that are fixed or vary over a range.

Images lie channels-last and matrices row-major. Bytes that a product reads or writes have their fastest axis
padded to 16, and an image that a conv pads with a zero point gets a border that holds it. A reshape,
transpose or slice is another view of its source, and the parts of a concat are views of its result, where
strides can say so. A candidate that needs some other layout copies to scratch, and the tuner counts that
against it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from opgraph.plan import Plan
from opgraph.steps import (
    Concat,
    Cumsum,
    Gather,
    Move,
    Norm,
    Pad,
    Pool,
    Product,
    Reduce,
    Reshape,
    Slice,
    Step,
    Tile,
    Transpose,
)
from runtime.gpu.problem.candidates import Problem
from runtime.gpu.problem.varying import substituted, upper, varies
from runtime.gpu.problem.views import (
    Order,
    View,
    allocate,
    channels_last,
    constant,
    inverse,
    is_long,
    row_major,
)


def lay_out(
    plan: Plan, dims: Mapping[str, int], given: Mapping[str, Order]
) -> tuple[dict[str, View], list[Problem]]:
    """The ports' views by tensor, and the steps on views. `given` has the orders that the caller fixed."""
    steps = tuple(step.sized(lambda size: substituted(size, dims.__getitem__)) for step in plan.steps)
    layout = _Layout(plan := replace(plan, steps=steps), dims, given)
    uses = Counter(name for step in plan.steps for name in set(step.reads))
    uses.update(port.tensor for port in plan.outputs)
    ordered, problems = _residuals_last(plan.steps, uses), []
    views = [step for step in plan.steps if layout.is_view(step)]
    for step in reversed(views):  # whoever reads a view reads its source's memory
        uses[step.sources[0]] += uses[step.result]
    inexact = _inexact_values(plan)  # a norm of one has no bytes to keep, and cuDNN may run it
    for step in ordered:
        sources, result = tuple(map(layout.view, step.sources)), layout.view(step.result)
        loaded = [(layout.view(operand.tensor), operand.trailing) for operand in step.operands]
        operands = tuple(view.expanded(view.rank, more).broadcast(result.shape) for view, more in loaded)
        exact = plan.is_exact(step) and not (isinstance(step.head, Norm) and step.result in inexact)
        problems.append(Problem(step, sources, operands, result, exact, uses[step.result]))
    return {port.tensor: layout.view(port.tensor) for port in plan.inputs + plan.outputs}, problems


def _inexact_values(plan: Plan) -> set[str]:
    """The results of inexact steps, and all that is made from them."""
    found: set[str] = set()
    for step in plan.steps:
        if not plan.is_exact(step) or not found.isdisjoint(step.reads):
            found.add(step.result)
    return found


def sliced(source: View, head: Slice, shape: tuple[int, ...]) -> View:
    """The elements that `head` picks. A negative step gives a negative stride, which only a copy may read."""
    firsts = zip(cast(Sequence[int], head.start), source.shape, strict=True)
    starts = [start if varies(start) or start >= 0 else start + size for start, size in firsts]
    shift = sum(start * stride for start, stride in zip(starts, source.strides, strict=True))
    steps = zip(source.strides, head.step, shape, strict=True)
    return source.strided(
        shape, [stride * (step if is_long(size) else 1) for stride, step, size in steps], shift
    )


def tiled(source: View, result: View) -> tuple[View, View]:
    """Views of one shape, in which each axis is two: which repeat it is, and where in the source."""
    source = source.expanded(0, result.rank - source.rank)
    for axis in reversed(range(result.rank)):
        result, source = result.split(axis, result.shape[axis] // source.shape[axis]), source.expanded(axis)
    return source.broadcast(result.shape), result


def _residuals_last(steps: Sequence[Step], uses: Mapping[str, int]) -> list[Step]:
    """Delays a product that only serves as another's residual until just before it, so that they can fuse."""
    residuals = {o.tensor for step in steps if isinstance(step.head, Product) for o in step.operands}
    roots: dict[str, str] = {}  # the tensor whose memory a move's result may share
    for step in steps:
        if isinstance(step.head, Reshape | Transpose | Slice | Tile):
            roots[step.result] = roots.get(step.sources[0], step.sources[0])
    inputs_only = {name for step in steps if step.head is None for name in step.reads}
    inputs_only |= {name for name, root in roots.items() if root in inputs_only}
    ordered: list[Step] = []
    delayed: dict[str, Step] = {}
    for step in steps:
        due = [delayed.pop(name) for name in dict.fromkeys(step.reads) if name in delayed]
        is_residual = step.result in residuals and uses[step.result] == 1 and isinstance(step.head, Product)
        # A pointwise step may overwrite what it reads last, so no reader of that may move past it.
        if is_residual and not due and not inputs_only.intersection(step.reads):
            delayed[step.result] = step
        else:
            ordered += [*due, step]
    return ordered


class _Layout:
    def __init__(self, plan: Plan, dims: Mapping[str, int], given: Mapping[str, Order]) -> None:
        self.plan = plan
        self.shapes = {
            name: tuple(substituted(size, dims.__getitem__) for size in tensor.shape)
            for name, tensor in plan.tensors.items()
        }
        self.makers = {step.result: step for step in plan.steps}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        self.ports = {port.tensor for port in plan.inputs + plan.outputs}
        self.views: dict[str, View] = {}
        self.orders = {p.tensor: channels_last(4) for p in plan.inputs + plan.outputs if p.nhwc} | dict(given)
        for step in plan.steps:
            for name in dict.fromkeys(step.sources):
                self.readers[name].append(step)
        for step in plan.steps:
            self.orders.setdefault(step.result, self._natural_order(step))
        for step in reversed(plan.steps):
            if isinstance(step.head, Concat):
                self._share_with_parts(step, step.head.axis)

    def view(self, name: str) -> View:
        if name not in self.views:
            self.views[name] = self._alias(name) or self._new(name)
        return self.views[name]

    def is_view(self, step: Step) -> bool:
        """Whether its result is its one source's memory."""
        result = self.view(step.result)
        return (
            isinstance(step.head, Reshape | Transpose | Slice | Tile)
            and result.buffer is self.view(step.sources[0]).buffer
        )

    def _order(self, name: str) -> Order:
        return self.orders.get(name, row_major(len(self.shapes[name])))

    def _natural_order(self, step: Step) -> Order:
        shape = self.shapes[step.result]
        if isinstance(step.head, Reshape):  # so that, if it must be a copy, it is one
            return row_major(len(shape))
        for other in (step, *self.readers[step.result]):
            if other.head and (order := other.head.memory_order(len(shape))) is not None:
                return order
        if isinstance(step.head, Transpose):
            if self._makes_rows(step.sources[0], step.head.order):
                return row_major(len(shape))
            return tuple(step.head.order.index(axis) for axis in self._order(step.sources[0]))
        if isinstance(step.head, Slice | Pad | Pool) and len(self.shapes[step.sources[0]]) == len(shape):
            return self._order(step.sources[0])
        alike = [n for n in step.reads if self.shapes[n] == shape or isinstance(step.head, Concat)]
        made_first = sorted(alike, key=lambda name: name not in self.makers)
        return self._order(made_first[0]) if alike else row_major(len(shape))

    def _makes_rows(self, name: str, order: Order) -> bool:
        """Whether a reshape lies row-major once it is transposed, as an image that is made tokens does."""
        if not (maker := self.makers.get(name)) or not isinstance(maker.head, Reshape) or name in self.ports:
            return False
        source = maker.sources[0]
        view = allocate(source, "u8", self.shapes[source], self._order(source)).reshaped(self.shapes[name])
        return bool(view and view.is_dense(order))

    def _alias(self, name: str) -> View | None:
        step = self.makers.get(name)
        if step is None or name in self.ports:
            return None
        if (
            isinstance(step.head, Slice | Reshape)
            and varies(*self.shapes[name])
            and self.view(step.sources[0]).is_constant
            and not self._is_read_in_place(name)
        ):
            return None  # a constant may be packed, once for all sizes
        if isinstance(step.head, Tile):
            source, shape = self.view(step.sources[0]), self.shapes[name]
            spreads = all(
                own in (1, size) for own, size in zip(source.shape[::-1], shape[::-1], strict=False)
            )
            return source.broadcast(shape) if spreads and self._is_read_in_place(name) else None
        if isinstance(step.head, Transpose):
            return replace(self.view(step.sources[0]).permuted(step.head.order), fill=None)
        if isinstance(step.head, Slice):
            return self._slice_in_place(self.view(step.sources[0]), step.head, name)
        return (
            self.view(step.sources[0]).reshaped(self.shapes[name]) if isinstance(step.head, Reshape) else None
        )

    def _is_read_in_place(self, name: str) -> bool:
        """Whether all its readers take any strides, 0 among them, and pack no constant."""
        heads = (step.head for step in self.plan.steps if name in step.reads)
        return all(head is None or isinstance(head, Gather | Reduce | Cumsum | Concat) for head in heads)

    def _slice_in_place(self, source: View, head: Slice, name: str) -> View | None:
        """As for the parts of a concat, only where readers still find whole, aligned runs."""
        if not self.shapes[name] or 0 in self.shapes[name] or min(head.step) < 0:
            return None
        view, fastest = sliced(source, head, self.shapes[name]), source.order[-1]
        return view if head.step[fastest] == 1 and view.alignment(fastest) == 16 else None

    def _new(self, name: str) -> View:
        dtype, shape, order = self.plan.tensors[name].dtype, self.shapes[name], self._order(name)
        if name in self.plan.constants:
            return constant(repr(name), dtype, shape, partial(self.plan.constants.__getitem__, name))
        if name in self.ports:
            return allocate(name, dtype, shape, order, is_port=True)
        margins, fill = self._border(name)
        in_product = any(isinstance(step.head, Product) for step in (self.makers[name], *self.readers[name]))
        if dtype in ("i8", "u8") and in_product and shape and (fill is None or order[-1] == 1):
            margins[order[-1]] = (0, -shape[order[-1]] % 16)
        return allocate(name, dtype, shape, order, tuple(margins), fill)

    def _border(self, name: str) -> tuple[list[tuple[int, int]], int | None]:
        shape = self.shapes[name]
        margins, fill = [(0, 0)] * len(shape), None
        for step in self.readers[name]:
            head = step.head
            if isinstance(head, Product) and head.form == "conv" and head.x_fill and step.sources[0] == name:
                assert head.slide
                for axis, pads in enumerate(head.slide.pads(shape[2:], self.shapes[step.sources[1]][2:]), 2):
                    margins[axis] = (
                        max(margins[axis][0], upper(pads[0])),
                        max(margins[axis][1], upper(pads[1])),
                    )
                    fill = head.x_fill if any(pads) else fill
        return margins, fill

    def _share_with_parts(self, step: Step, axis: int) -> None:
        whole, start = self.view(step.result), 0
        for name in step.sources:
            part = whole.sliced(axis, start, self.shapes[name][axis])
            start += part.shape[axis]
            if self._order(name) == self._order(step.result) and part.alignment(whole.order[-1]) == 16:
                self._place(name, part)

    def _place(self, name: str, view: View) -> None:
        """Has the step that computes a tensor, or what it is a reshape or transpose of, write into `view`."""
        if not (maker := self.makers.get(name)) or name in self.views or name in self.ports:
            return
        if isinstance(head := maker.head, Transpose):
            self._place(maker.sources[0], view.permuted(inverse(head.order)))
        elif isinstance(head, Reshape):
            if source := view.reshaped(self.shapes[maker.sources[0]]):
                self._place(maker.sources[0], source)
        elif isinstance(head, Concat | Pad) or not isinstance(head, Move):
            fastest = self._order(name)[-1:]
            fits = any(view.strides[axis] == 1 and view.alignment(axis) == 16 for axis in fastest)
            if fits and self._border(name)[1] is None:
                self.views[name] = view
