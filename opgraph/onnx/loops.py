"""The trips of Loop and Scan, whether their values are nodes of a graph or arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgraph.errors import Error
from opgraph.onnx.model import Branch, Operation


@dataclass(frozen=True)
class Unroller:
    """What a loop does with its values."""

    trip: Callable[[Branch, list[Any]], list[Any]]  # the body's results, from its arguments
    constant: Callable[[np.ndarray], Any]
    number: Callable[[Any, str], Any]  # that of a scalar, given what to call it in an error
    unbound: Callable[[Any, int], Sequence[Any]]  # the slices along an axis
    stacked: Callable[[Sequence[Any], int], Any]

    def results(self, operation: Operation, operands: Sequence[Any], opset: int) -> list[Any]:
        """An operand that is left out is None."""
        if operation.op == "Scan" and opset < 9:
            raise Error("of opset 8 is not supported")
        body = operation.attributes["body"]
        unroll = self._loop if operation.op == "Loop" else self._scan
        return unroll(operation, body, list(operands[: len(body.inputs)]))

    def _loop(self, loop: Operation, body: Branch, operands: list[Any]) -> list[Any]:
        count, going, *state = operands
        trips = np.inf if count is None else self.number(count, "the number of trips")
        heeded, rows = going is not None, list[list[Any]]()
        going = going if heeded else self.constant(np.array(True))
        while len(rows) < trips and (not heeded or self.number(going, "the condition")):
            going, *results = self.trip(body, [self.constant(np.array(len(rows), np.int64)), going, *state])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return state + [self.stacked(column, 0) for column in _columns(rows, len(loop.outputs) - len(state))]

    def _scan(self, scan: Operation, body: Branch, operands: list[Any]) -> list[Any]:
        scanned = scan.attributes["num_scan_inputs"]
        state, rows = operands[:-scanned], []

        def ways(side: str, items: list[Any]) -> list[tuple[Any, int, int]]:
            """Each item with its axis, and with 1 or -1 for its direction."""
            zeros = [0] * len(items)
            axes, backward = (scan.attributes.get(f"scan_{side}_{k}", zeros) for k in ("axes", "directions"))
            return list(zip(items, axes, (-1 if flag else 1 for flag in backward), strict=True))

        inputs = [self.unbound(x, axis)[::step] for x, axis, step in ways("input", operands[-scanned:])]
        for items in zip(*inputs, strict=True):
            results = self.trip(body, [*state, *items])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        columns = _columns(rows, len(scan.outputs) - len(state))
        return state + [self.stacked(x[::step], axis) for x, axis, step in ways("output", columns)]


def _columns(rows: list[list[Any]], count: int) -> list[tuple[Any, ...]]:
    if count and not rows:
        raise Error("makes no trip, so the shapes of its results are unknown")
    return list(zip(*rows, strict=True))
