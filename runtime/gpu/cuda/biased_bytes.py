"""Shortens a prologue's formula by starting from `Pack::biased`, which is one instruction from a byte.

Every value up to the product is an integer below 2^24, so the results are the same.
"""

from __future__ import annotations

from dataclasses import replace

from opgraph.steps import Instruction
from runtime.gpu.problem.candidates import Problem

BIASES = {"i8": 2**15 + 128, "u8": 2**15}


def on_biased(prologue: Problem) -> Problem | None:
    """With a formula that takes `s` biased, if that is shorter. Operand `a0` is `b0` when it is biased."""
    formula = _gate(prologue) or _centred(prologue)
    return replace(prologue, step=replace(prologue.step, formula=formula)) if formula else None


def _zero_point(line: Instruction, name: str) -> int | None:
    """What the line takes off `name`, if that could be a byte's zero point."""
    is_one = line.op == "sub" and line.args[0] == name and line.args[1] in range(-128, 256)
    return int(line.args[1]) if is_one else None


def _centred(prologue: Problem) -> tuple[Instruction, ...]:
    """Takes the bias off along with the zero point, if that is all that reads `s`."""
    formula = prologue.step.formula
    readers = [line for line in formula if "s" in line.args]
    if len(readers) != 1 or (zero_point := _zero_point(readers[0], "s")) is None:
        return ()
    joined = Instruction("sub", ("s", zero_point + BIASES[prologue.sources[0].dtype]))
    return tuple(joined if line is readers[0] else line for line in formula)


def _gate(prologue: Problem) -> tuple[Instruction, ...]:
    """(s - z) × g as s × g - z × g, where a byte gives g, so that pixels with one gate share z × g."""
    formula, dtypes = prologue.step.formula, [view.dtype for view in (*prologue.sources, *prologue.operands)]
    if len(formula) < 2 or len(dtypes) != 2 or dtypes[1] not in BIASES:
        return ()
    *subs, product, scaling = formula
    factors = {"s": ("s", 0), "a0": ("a0", 0)}
    for index, line in enumerate(subs):
        if (name := line.args[0]) not in ("s", "a0") or (zero_point := _zero_point(line, str(name))) is None:
            return ()
        factors[f"v{index}"] = (str(name), zero_point)
    zero_points = dict(factors[arg] for arg in product.args if isinstance(arg, str) and arg in factors)
    last, read = f"v{len(subs)}", {arg for arg in scaling.args if isinstance(arg, str)}
    is_scaled = scaling.op in ("fma", "mul") and read == {last}
    if product.op != "mul" or len(zero_points) != 2 or not is_scaled:
        return ()
    return (
        Instruction("sub", ("b0", zero_points["a0"] + BIASES[dtypes[1]])),
        Instruction("mul", ("v0", -zero_points["s"] - BIASES[dtypes[0]])),
        Instruction("fma", ("s", "v0", "v1")),
        scaling.renamed({last: "v2"}),
    )
