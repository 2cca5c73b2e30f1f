"""Ways to see inside a run: plans that give out, or take in, the values between their steps."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from opgraph.check import check
from opgraph.errors import Error
from opgraph.ir import Graph, Output, fresh_name
from opgraph.lowering import lower
from opgraph.passes import optimize
from opgraph.plan import Plan, Port
from opgraph.sizes import names_in
from opgraph.types import FLOATS, Arrays, to_real

if TYPE_CHECKING:
    from runtime import Engine

_SHORTEST_RANGE = 128


def exposed(plan: Plan) -> Plan:
    """`plan` with every step's result as an output of the same name."""
    return replace(plan, outputs=tuple(Port(step.result, step.result) for step in plan.steps))


def isolated(plan: Plan, cut: Container[str]) -> tuple[Plan, dict[str, str]]:
    """`exposed(plan)`, but steps read the results in `cut` from new inputs. Also gives those, by result."""
    tensors, read = dict(plan.tensors), {name for step in plan.steps for name in step.reads}
    given: dict[str, str] = {}
    for name in (step.result for step in plan.steps if step.result in cut and step.result in read):
        given[name] = fresh_name(f"{name}.given", tensors)
        tensors[given[name]] = tensors[name]
    steps = tuple(
        replace(
            step,
            sources=tuple(given.get(name, name) for name in step.sources),
            operands=tuple(replace(o, tensor=given.get(o.tensor, o.tensor)) for o in step.operands),
        )
        for step in plan.steps
    )
    inputs = (*plan.inputs, *(Port(name, name) for name in given.values()))
    return replace(exposed(plan), inputs=inputs, tensors=tensors, steps=steps, cache={}), given


class Runner:
    """Runs a plan on untuned kernels, which are built for the sizes of the first call.

    They are our own: cuDNN takes longer to build its plans than they would save on so few calls.
    A GPU would compile them again for each length of a sequence, so a second length builds a whole range.
    """

    def __init__(self, plan: Plan, device: str) -> None:
        self._plan, self._device = plan, device
        self._engine: Engine | None = None
        self._longest = 0.0  # of the lengths that need no new range

    def __call__(self, inputs: Arrays) -> Arrays:
        from runtime import Engine

        dims = self._plan.read_dims({name: array.shape for name, array in inputs.items()})
        build = partial(Engine, device=self._device, tune=False, backends=["cuda"])
        if self._engine is None:
            self._engine = build(replace(self._plan, dims=dims))
        elif self._engine.device != "cpu" and (sizes := self._wider_ranges(self._engine.plan.dims, dims)):
            try:
                self._engine = build(self._engine.plan, sizes=sizes)
            except Error:  # the range needs too much memory, say, and each size is built as it comes
                self._longest = math.inf
        return self._engine(inputs)

    def _wider_ranges(self, first: Mapping[str, int], dims: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        """Ranges with room to spare, if one size besides the batch's has changed, to beyond those built."""
        shapes = [self._plan.port_shape(port) for port in self._plan.inputs]
        lengths = names_in(*(size for shape in shapes for size in shape[1:]))
        changed = [name for name in lengths if dims[name] != first[name]]
        if len(changed) != 1 or dims[length := changed[0]] <= self._longest:
            return {}
        self._longest = longest = max(4 * dims[length], first[length], _SHORTEST_RANGE)
        batches = names_in(*(size for shape in shapes for size in shape[:1])) - lengths
        return {name: (1, max(first[name], dims[name], 1)) for name in batches} | {length: (1, longest)}


class Observer:
    """Runs a bound graph for the real numbers, in f32, that the values `names` hold."""

    def __init__(self, graph: Graph, names: Iterable[str], device: str) -> None:
        outputs = tuple(Output(name, name) for name in dict.fromkeys(names))
        self._types, self._arrays = graph.types, graph.arrays()
        self._run = (
            Runner(lower(optimize(check(replace(graph, outputs=outputs)))), device) if outputs else None
        )

    def __call__(self, inputs: Arrays) -> Arrays:
        values = {}
        for name, stored in (self._run(inputs) if self._run else {}).items():
            type = self._types[name]
            real = stored if type.dtype in FLOATS else to_real(stored, type, self._arrays)
            values[name] = real.astype(np.float32, copy=False)
        return values
