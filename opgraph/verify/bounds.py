"""A step's real-number result, and how far from it a right one may lie. docs/arithmetic.md has the rules."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from opgraph import steps
from opgraph.ir import Graph, Node
from opgraph.ops import OPS
from opgraph.reference import real_result, wrapped_result
from opgraph.types import INTEGERS, Arrays, grid, to_real

POINTWISE = 2.0**-21  # of each operand, and of the result
TRANSCENDENTAL = 2.0**-20  # of the larger of 1 and the operand
SUM = 2.0**-18  # of the sum of the terms' magnitudes
SHORT_SUM = 2.0**-10  # the same, for f8 and TF32
UNDERFLOW = 2.0**-126
_HALF_ULP = {"f16": (2.0**-11, 2.0**-25), "bf16": (2.0**-8, 0.0)}  # of the value, and the least


class Reference:
    """Follows a step's nodes in float64, carrying with each value a bound on its error in f32.

    `unfused` is for a run that dequantizes integers before it sums them, and rounds each node to its dtype.
    It is the graph that this run was given, in which batch norms are not yet folded.
    """

    def __init__(
        self, graph: Graph, stored: Arrays, dims: Mapping[str, int], allow_tf32: bool, unfused: Graph | None
    ) -> None:
        self.graph, self.stored, self.dims, self.allow_tf32 = graph, stored, dims, allow_tf32
        self.unfused = unfused is not None
        self.refolded = _refolded(graph, unfused) if unfused else set()

    def of_step(self, step: steps.Step) -> tuple[np.ndarray, np.ndarray]:
        reals: dict[str, np.ndarray] = {}
        bounds: dict[str, np.ndarray] = {}
        for node in (self.graph.producers[name] for name in step.nodes):
            for name in node.reads:
                if name not in reals:
                    reals[name] = to_real(self.stored[name], self.graph.types[name], self.stored)
            meaning = wrapped_result if step.integer else real_result
            reals[node.name] = meaning(self.graph, node, reals, self.dims)
            if step.integer or OPS[node.op].fusion == "moves":
                bounds[node.name] = np.zeros(())
            elif OPS[node.op].fusion == "head":
                bounds[node.name] = self._head_bound(node, reals) + UNDERFLOW
            else:
                bounds[node.name] = self._pointwise_bound(node, reals, bounds) + UNDERFLOW
            if self.unfused and (dtype := self.graph.types[node.name].dtype) in _HALF_ULP:
                share, least = _HALF_ULP[dtype]
                bounds[node.name] = bounds[node.name] + share * np.abs(reals[node.name]) + least
        return reals[step.result], bounds[step.result]

    def _meaning(self, node: Node, reals: Arrays) -> np.ndarray:
        return real_result(self.graph, node, reals, self.dims)

    def _offset(self, name: str) -> np.ndarray:
        """The real size of a value's zero point, which a formula folds into its constants."""
        scale, zero_point = grid(self.graph.types[name], self.stored)
        return np.abs(scale * zero_point)

    def _unrounded(self, name: str) -> float:
        """By what share an unfused run's operand may differ from the value that is stored here.

        ONNX Runtime 1.32 computes f16 nodes in f32, and passes that on to the next.
        """
        made = (self.unfused and name in self.graph.producers) or name in self.refolded
        return _HALF_ULP.get(self.graph.types[name].dtype, (0, 0))[0] if made else 0

    def _head_bound(self, node: Node, reals: Arrays) -> np.ndarray:
        real, x, type = np.abs(reals[node.name]), reals[node.reads[0]], self.graph.types[node.reads[0]]
        doubt = sum(map(self._unrounded, node.reads))
        if node.op == "softmax":
            axis = self.graph.settings[node.name]["axis"]
            largest = np.abs(x).max(axis, keepdims=True, initial=0, where=np.isfinite(x))
            return (SUM + 2 * (POINTWISE + doubt) * largest) * real
        exact_sum = type.dtype in INTEGERS and not self.unfused
        if node.op == "resize" and self.graph.settings[node.name]["mode"] == "linear":
            bound = (SUM + doubt) * self._meaning(node, {node.reads[0]: np.abs(x)})
            if self.unfused:  # its positions are f32 too
                bound = bound + POINTWISE * sum(x.shape[2:]) * np.abs(x).max(initial=0, where=np.isfinite(x))
            return bound + POINTWISE * self._offset(node.reads[0]).max(initial=0)
        if node.op in ("max_pool", "resize") or (exact_sum and len(node.reads) == 1):
            return (POINTWISE + doubt) * real + POINTWISE * self._offset(node.reads[0]).max(initial=0)
        if exact_sum:  # the sum is exact, but the zero point's share comes off in f32
            w = reals[node.reads[1]]
            if node.op == "conv":
                totals = w.sum(tuple(range(1, w.ndim)))
            else:
                shape = reals[node.name].shape
                totals = OPS[node.op].meaning(self.graph.settings[node.name], shape, np.ones_like(x), w)
            reach = 128 * grid(type, self.stored)[0].max(initial=0)
            return POINTWISE * (real + reach * np.abs(totals).max(initial=0))
        short = len(node.reads) == 2 and (type.dtype == "f8" or (type.dtype == "f32" and self.allow_tf32))
        magnitude = self._meaning(node, {name: np.abs(reals[name]) for name in node.reads})
        return (SUM + doubt + short * SHORT_SUM * (1 if type.dtype == "f8" else 2)) * magnitude

    def _pointwise_bound(self, node: Node, reals: Arrays, bounds: Arrays) -> np.ndarray:
        real = reals[node.name]
        bound = POINTWISE * (np.abs(real) + self._offset(node.name))
        if node.op in steps.TRANSCENDENTAL:
            bound = bound + TRANSCENDENTAL * np.maximum(np.abs(reals[node.reads[0]]), 1)
        for name in dict.fromkeys(node.reads):
            doubt = bounds.get(name, 0) + POINTWISE * (np.abs(reals[name]) + self._offset(name))
            doubt = np.where(np.isfinite(reals[name]), doubt + self._unrounded(name) * np.abs(reals[name]), 0)
            up, down = (self._meaning(node, {**reals, name: reals[name] + d}) - real for d in (doubt, -doubt))
            bound = bound + np.maximum(np.abs(up), np.abs(down))
        return bound


def _refolded(graph: Graph, written: Graph) -> set[str]:
    """The filters and biases that were rounded again when a batch norm of `written` was folded into them."""
    norms = {node.name for node in written.nodes if node.op == "batch_norm"}
    biases = [node for node in graph.nodes if node.op == "bias" and node.name in norms]
    return {node.reads[1] for bias in biases for node in (bias, graph.producers[bias.reads[0]])}
