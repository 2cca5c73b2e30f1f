"""A Plan as text, for people to read and to diff."""

from __future__ import annotations

import numpy as np

from opgraph.errors import printable
from opgraph.plan.plan import Plan
from opgraph.sizes import show
from opgraph.steps import Head, Move, Step


def plan_text(plan: Plan) -> str:
    """Every step with its head and its formula."""
    dims = ", ".join(f"{name}={value}" for name, value in plan.dims.items())
    lines = [f"plan {plan.name}({dims})"]
    lines += [f"input {_typed(plan, port.tensor)}{' as nhwc' * port.nhwc}" for port in plan.inputs]
    for step in plan.steps:
        lines += ["", f"step {_typed(plan, step.result)}"]
        if step.head:
            lines.append(f"  s = {_head(step.head, step.sources)}")
        for index, instruction in enumerate(step.formula):
            arguments = ", ".join(_argument(step, arg) for arg in instruction.args)
            if instruction.table:
                arguments += f", [{', '.join(map(str, instruction.table))}]"
            lines.append(f"  v{index} = {instruction.op}({arguments})")
        lines.append(f"  store {_argument(step, step.value)}{f' (exact, in {step.kind})' * step.integer}")
    lines.append("")
    for port in plan.outputs:
        source = f" = {port.tensor}" if port.tensor != port.name else ""
        lines.append(f"output {port.name}{source}{' as nhwc' * port.nhwc}")
    return "\n".join(map(printable, lines)) + "\n"


def step_summary(plan: Plan, step: Step) -> str:
    """One line: the result, its type, and the ops that were fused."""
    ops = [plan.graph.producers[name].op for name in step.nodes]
    ops = ops or [step.head.text()[0] if step.head and not isinstance(step.head, Move) else "copy"]
    return printable(f"{_typed(plan, step.result)} = {' + '.join(ops)}")


def _typed(plan: Plan, name: str) -> str:
    return f"{name}: {plan.tensors[name].dtype}{show(plan.tensors[name].shape)}"


def _argument(step: Step, arg: str | float) -> str:
    if not isinstance(arg, str):
        return str(arg if step.integer else np.float32(arg))
    return step.operands[int(arg[1:])].tensor if arg[0] == "a" else arg


def _head(head: Head, sources: tuple[str, ...]) -> str:
    name, options = head.text()
    given = [f"{key}={value!s}" for key, value in options.items() if value]
    return f"{name}({', '.join([*sources, *given])})"
