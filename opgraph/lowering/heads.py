"""The head of a step, and the grid on which its value `s` lies."""

from __future__ import annotations

import numpy as np

from opgraph.ir import Graph, Node
from opgraph.steps import Concat, Head, Pad, Pool, Product, Reshape, Resize, Slice, Softmax, Transpose
from opgraph.types import INTEGERS, Arrays, grid, to_stored

ONE, ZERO = np.ones(()), np.zeros(())


def lower_head(
    graph: Graph, node: Node, arrays: Arrays, integer: bool
) -> tuple[Head, np.ndarray, np.ndarray]:
    """The head, with the scale and zero point of `s`, shaped to broadcast against the result."""
    given, x = graph.settings[node.name], graph.types[node.reads[0]]
    scale, zero_point = grid(x, arrays)
    match node.op:
        case "max_pool":
            return Pool("max", given["window"], given["slide"]), scale, zero_point
        case "avg_pool":
            return (
                Pool("mean", given["window"], given["slide"], given["count_pad"], int(zero_point)),
                scale,
                ZERO,
            )
        case "global_avg_pool":
            return Pool("mean", offset=int(zero_point)), scale, ZERO
        case "mean":
            if scale.ndim and not given["keep"]:
                scale = scale.reshape((1,) * (x.rank - scale.ndim) + scale.shape).squeeze(given["axes"])
            return Pool("mean", offset=int(zero_point), axes=given["axes"]), scale, ZERO
        case "resize":
            return Resize(given["fractions"], given["coordinates"], given["rounding"]), scale, zero_point
        case "slice":
            return Slice(given["firsts"], given["steps"]), ONE, ZERO
        case "pad":
            fills = to_stored(np.asarray(given["value"], np.float64), x, arrays).ravel()
            return Pad(given["pad"], given["mode"], float(fills[0]) if fills.size else 0), ONE, ZERO
        case "softmax":
            return Softmax(given["axis"], float(scale)), ONE, ZERO
        case "flatten" | "reshape":
            return Reshape(), ONE, ZERO
        case "transpose":
            return Transpose(given["order"]), ONE, ZERO
        case "concat":
            return Concat(given["axis"]), ONE, ZERO
    return _product(graph, node, arrays, integer)


def _product(graph: Graph, node: Node, arrays: Arrays, integer: bool) -> tuple[Head, np.ndarray, np.ndarray]:
    x, w = (graph.types[name] for name in node.reads)
    given = graph.settings[node.name]
    form = "conv_transpose" if node.op == "conv_input_grad" else node.op
    (x_scale, x_zero), (w_scale, w_zero) = grid(x, arrays), grid(w, arrays)

    def per_result(values: np.ndarray) -> np.ndarray:
        """Values shaped like w, but for 1 along the summed axes, as they line up with the result."""
        if not values.ndim:
            return values
        if form == "matmul":
            return (
                values[..., 0] if w.rank == 1 else values[..., 0, :] if x.rank == 1 < values.ndim else values
            )
        tiled = np.tile(values.ravel(), given["groups"] if form == "conv_transpose" else 1)
        return tiled.reshape(-1, *[1] * (w.rank - 2))

    # With constant weights, what x's zero point adds to each sum is known now, and goes into the bias.
    x_offset, zero_point = int(x_zero), ZERO
    if (
        x.dtype in INTEGERS
        and node.reads[1] in arrays
        and form in ("conv", "matmul", "linear")
        and not integer
    ):
        x_offset = 128 if x.dtype == "u8" else 0
        summed = (max(w.rank - 2, 0),) if form == "matmul" else tuple(range(1, w.rank))
        if x_zero != x_offset:
            totals = (arrays[node.reads[1]] - w_zero).sum(summed, keepdims=True)
            zero_point = (x_zero - x_offset) * per_result(totals)
    if form == "matmul" and w.rank == 1 and x_scale.ndim:
        x_scale = x_scale[..., 0]
    w_offset = tuple(int(z) for z in w_zero.ravel())
    head = Product(
        form,  # type: ignore[arg-type]
        given.get("slide"),
        given.get("groups", 1),
        x_fill=int(x_zero),
        x_offset=x_offset,
        w_offset=w_offset if len(set(w_offset)) > 1 else w_offset[:1] or (0,),
    )
    return head, x_scale * per_result(w_scale), zero_point
