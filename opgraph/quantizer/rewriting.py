"""Writes the int8 graph: int8 weights, corrected biases, and a requantize at the end of each step."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opgraph.check import check
from opgraph.ir import Graph, Node, Output, Param, fresh_name
from opgraph.passes.prune import prune
from opgraph.quantizer.moments import Moments
from opgraph.quantizer.naming import name_by_step
from opgraph.quantizer.placement import Placement
from opgraph.quantizer.ranges import MIN_SCALE, Grid
from opgraph.types import FLOATS, TensorType


def rewrite(graph: Graph, placement: Placement, grids: list[Grid], moments: dict[str, Moments]) -> Graph:
    draft = _Draft(graph)
    for node in placement.products:
        for index in range(2):
            if (node.name, index) in placement.weights:
                draft.round_weights(node, index, placement.weights[node.name, index], moments.get(node.name))
    rounded = draft.round_values(placement, grids)
    return name_by_step(prune(_restore_outputs(rounded, graph)))


class _Draft:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers = graph.readers()
        self.arrays = graph.arrays()
        self.taken = set(graph.types)
        self.nodes = {node.name: node for node in graph.nodes}
        self.params = {param.name: param for param in graph.params}
        self.grid_params = {t.scale for t in graph.types.values() if isinstance(t.scale, str)}
        self.shared: dict[tuple[str, int | None], str] = {}
        self.new_biases: dict[str, str] = {}  # by the product's name

    def fresh(self, wish: str) -> str:
        name = fresh_name(wish, self.taken)
        self.taken.add(name)
        return name

    def owned(self, name: str) -> bool:
        """Whether `name` is a float param that only one node reads, so that it may change."""
        alone = name in self.arrays and len(self.readers[name]) == 1 and name not in self.grid_params
        return alone and self.graph.types[name].dtype in FLOATS

    def put_floats(self, name: str, data: np.ndarray) -> str:
        self.params[name] = Param(name, TensorType("f32", data.shape), data=data.astype(np.float32))
        return name

    def round_weights(self, node: Node, index: int, axis: int | None, moments: Moments | None) -> None:
        source = node.reads[index]
        weights = self.arrays[source].astype(np.float64)
        others = tuple(other for other in range(weights.ndim) if other != axis)
        peak = np.abs(weights).max(others, keepdims=True, initial=0)
        scale = np.maximum(peak / 127, MIN_SCALE).astype(np.float32)
        if (source, axis) not in self.shared:
            alone = self.owned(source)
            name = self.shared[source, axis] = source if alone else self.fresh(f"{source}.i8")
            steps = moments.rounded(weights / scale) if moments and alone else np.rint(weights / scale)
            holder = self.put_floats(self.fresh(f"{source}_scale"), scale.ravel())
            type = TensorType("i8", weights.shape, holder, axis=axis)
            self.params[name] = Param(name, type, data=steps.astype(np.int8))
        name = self.shared[source, axis]
        operands = list(self.nodes[node.name].operands)
        operands[index] = name
        self.nodes[node.name] = replace(node, operands=tuple(operands))
        if moments:
            self.correct_bias(node, moments.mean_response(weights - self.params[name].data * scale))

    def correct_bias(self, product: Node, shift: np.ndarray) -> None:
        """Adds `shift` to each channel of `product`, in the bias that it has if that can take it."""
        channels = 1 if product.op == "conv" else self.graph.types[product.name].rank - 1
        match self.readers[product.name]:
            case [Node(name, "bias", (x, str(b)))] if x == product.name and self.owned(b):
                if self.graph.settings[name]["axis"] == channels:
                    self.put_floats(b, self.arrays[b].astype(np.float64) + shift)
                    return
        if shift.any():
            self.new_biases[product.name] = self.put_floats(self.fresh(f"{product.name}.bias"), shift)

    def round_values(self, placement: Placement, grids: list[Grid]) -> Graph:
        """The graph with each family's sources rounded to its grid."""
        graph = self.graph
        pairs = list(zip(placement.families, grids, strict=True))
        grid_of = {name: grid for family, grid in pairs for name in family.sources}
        keepers = {name for family, _ in pairs for name in family.members} - grid_of.keys()
        rounded: dict[str, str] = {}  # the int8 forms of values whose float forms stay
        nodes: list[Node] = []

        def rounding(name: str, op: str, operand: str, grid: Grid) -> Node:
            zero_point = {"zero_point": grid.zero_point} if grid.zero_point else {}
            return Node(name, op, (operand,), {"scale": grid.scale, **zero_point})

        def keep_both(name: str) -> None:
            rounded[name] = self.fresh(f"{name}.i8")
            nodes.append(rounding(rounded[name], "quantize", name, grid_of[name]))

        for value in graph.inputs + graph.params:
            if value.name in grid_of:
                keep_both(value.name)
        for node in self.nodes.values():
            if node.op == "bias" and (node.reads[0] in grid_of or node.reads[0] in self.new_biases):
                # It no longer comes straight after the op that gave it its axis.
                node = replace(node, attributes={"axis": graph.settings[node.name]["axis"]})
            if node.name in placement.inside or node.name in keepers:
                read = (rounded.get(o, o) if isinstance(o, str) else o for o in node.operands)
                node = replace(node, operands=tuple(read))
            name, chain = node.name, [node]
            if name in self.new_biases:
                chain.append(Node(name, "bias", ("", self.new_biases[name])))
            is_output = any(isinstance(reader, Output) for reader in self.readers[name])
            if name in grid_of and not is_output:
                chain.append(rounding(name, "requantize", "", grid_of[name]))
            for index, link in enumerate(chain):
                operands = (nodes[-1].name, *link.operands[1:]) if index else link.operands
                inner = name if link is chain[-1] else self.fresh(f"{name}~")
                nodes.append(replace(link, name=inner, operands=operands))
            if name in grid_of and is_output:
                keep_both(name)
        outputs = tuple(replace(output, type=None) for output in graph.outputs)
        return check(replace(graph, params=tuple(self.params.values()), nodes=tuple(nodes), outputs=outputs))


def _restore_outputs(graph: Graph, original: Graph) -> Graph:
    """`graph` with its outputs in the types that those of `original` have."""
    nodes, outputs, taken = list(graph.nodes), [], set(graph.types)
    for output in original.outputs:
        dtype = original.types[output.value].dtype
        if graph.types[output.value].dtype != dtype:
            name = fresh_name(f"{output.name}.{dtype}", taken)
            taken.add(name)
            nodes.append(
                Node(name, "dequantize", (output.value,), {"dtype": dtype} if dtype != "f32" else {})
            )
            output = replace(output, value=name)
        outputs.append(output)
    return check(replace(graph, nodes=tuple(nodes), outputs=tuple(outputs)))
