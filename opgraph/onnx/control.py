"""If, Loop and Scan, as the nodes that they run. A graph has no control flow of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from opgraph.errors import Diagnostic, Error
from opgraph.onnx import counts
from opgraph.onnx.builder import Builder
from opgraph.onnx.loops import Unroller
from opgraph.onnx.model import Branch, Operation
from opgraph.onnx.rules import logic, moves, sequences
from opgraph.onnx.size_formulas import SizeFormulas
from opgraph.onnx.tensors import Known, NeedsNumbers, Operand, Tensor, Value

FLOWS = ("If", "Loop", "Scan")

Run: TypeAlias = Callable[[Branch, Sequence[Any]], list[Any]]  # adds a graph's nodes, and gives its results


def follow(
    b: Builder,
    operation: Operation,
    operands: Sequence[Operand | None],
    run: Run,
    formulas: SizeFormulas,
    *,
    lost: bool,
) -> Sequence[Operand | None]:
    """The node's results. If an operand is `lost`, only a branch that is surely taken shows faults."""
    condition = operands[0] if operands else None
    if operation.op == "If" and isinstance(condition, Tensor) and b.is_constant(condition):
        return run(_branch(operation, taken=bool(b.number(condition, "the condition"))), ())
    if lost:
        return []
    if operation.op == "If":
        assert isinstance(condition, Value)
        return _choice(b, operation, condition, run, formulas)

    def trip(body: Branch, arguments: list[Any]) -> list[Any]:
        b.unroll(1 + len(body.operations))
        return run(body, arguments)

    unroller = Unroller(trip, Known, b.number, partial(sequences.unbound, b), partial(sequences.stacked, b))
    return unroller.results(operation, operands, b.opset)


def _branch(choice: Operation, *, taken: bool) -> Branch:
    return choice.attributes["then_branch" if taken else "else_branch"]


def _choice(b: Builder, choice: Operation, condition: Value, run: Run, formulas: SizeFormulas) -> list[Any]:
    """Both branches are computed, and the condition picks between their results."""
    then, otherwise = (_branch(choice, taken=taken) for taken in (True, False))
    # PyTorch's squeeze(axis) of a size that it cannot tell. Who wrote that meant the size to be 1.
    squeezes = any(operation.op == "Squeeze" for operation in then.operations)
    if squeezes and (sides := formulas.equated(condition)) and 1 in sides:
        if b.prefer(sides[0], "==", sides[1]):
            return run(then, ())
        b.refuse_sized([condition])
    try:
        b.refuse_sized([condition])
        refusal = _unlike_branches(b, condition)
    except NeedsNumbers as error:
        if b.free_sizes.are_given(error.names):
            raise
        refusal = error
    sides_of_it, faults = [], list[Diagnostic]()
    for branch in (then, otherwise):
        try:
            sides_of_it.append(run(branch, ()))
        except Error as error:
            faults += error.diagnostics
    if faults:
        raise refusal if isinstance(refusal, NeedsNumbers) else Error(faults)
    pairs = list(zip(*sides_of_it, strict=True))
    if not all(isinstance(x, Tensor) and isinstance(y, Tensor) for x, y in pairs):
        raise refusal
    if any(b.shape(x) != b.shape(y) and not counts.is_all_or_none(b.shape(x), b.shape(y)) for x, y in pairs):
        raise refusal
    flag = moves.reshaped(b, condition, ())
    return [(logic.where if b.shape(x) == b.shape(y) else counts.either)(b, flag, x, y) for x, y in pairs]


def _unlike_branches(b: Builder, condition: Value) -> Error:
    sources = {condition.name}
    for node in reversed(b.nodes.values()):
        sources.update(node.reads if node.name in sources else ())
    inputs = [name for name in b.inputs if name in sources]
    hint = None
    if inputs and all(set(b.types[name].shape) <= {1} for name in inputs):
        names = " and ".join(b.preferred_names[name] for name in inputs)
        hint = f"it follows from {names}, which --weights, or weights=, binds to a constant"
    return Error("its branches give different shapes, so the condition must be a constant", hint=hint)
