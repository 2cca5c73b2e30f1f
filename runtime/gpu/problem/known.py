"""Finds the small tensors that depend on a program's sizes alone, such as a detector's anchors."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opgraph.plan import Plan, Port
from opgraph.steps import Reshape, Slice, Step, Tile, Transpose
from runtime.cpu import Program
from runtime.gpu.problem.moves import unread
from runtime.gpu.problem.orders import Shapes
from runtime.gpu.problem.varying import varies
from runtime.gpu.problem.views import View, constant

MAX_ELEMENTS = 1 << 18  # as each program keeps its own


def with_known_tensors(
    plan: Plan, dims: Mapping[str, int], shapes: Shapes
) -> tuple[list[Step], dict[str, View]]:
    """The steps, of which those that make such tensors do nothing, and those tensors as constants.

    The CPU computes them when they are first loaded. A view of a constant is left to be one.
    """
    outputs = {port.tensor for port in plan.outputs}
    known: dict[str, Step] = {}
    for step in plan.steps:
        shape, named = shapes[step.result], step.head.size_names if step.head else ()
        is_small = (
            not varies(*shape, *(dims[name] for name in named)) and 0 < math.prod(shape) <= MAX_ELEMENTS
        )
        if (
            is_small
            and step.result not in outputs
            and all(n in known or n in plan.constants for n in step.reads)
        ):
            known[step.result] = step
    needed, steps, wanted = set(outputs), list[Step](), list[str]()
    for step in reversed(plan.steps):
        if step.result in known and step.result not in needed:
            step = unread(step)
        elif step.result in known and not isinstance(step.head, Reshape | Slice | Tile | Transpose):
            wanted.append(step.result)
            step = unread(step)
        needed.update(step.reads)
        steps.append(step)
    fixed = {name: size for name, size in dims.items() if not varies(size)}

    @functools.cache
    def computed() -> dict[str, np.ndarray]:
        ports = tuple(Port(name, name) for name in wanted)
        return Program(replace(plan, inputs=(), outputs=ports, steps=tuple(known.values()))).run({}, fixed)

    def view(name: str) -> View:
        return constant(
            f"{name!r} at {fixed}", plan.tensors[name].dtype, shapes[name], lambda: computed()[name]
        )

    return steps[::-1], {name: view(name) for name in wanted}
