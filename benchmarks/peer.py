"""The peer: a graph's network in PyTorch, in fp16 and channels last, with no quantization."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from opgraph.ir import Graph, Node
from opgraph.types import to_real


def pytorch_network(graph: Graph, device: str = "cuda") -> torch.nn.Module:
    """From photo bytes, [N, H, W, 3], to logits. Batch norms come folded; weights are dequantized.

    On the CPU it is in fp32.
    """
    arrays, readers = graph.arrays(), graph.readers()
    dtype = torch.float32 if device == "cpu" else torch.float16
    root, traced = torch.nn.Module(), torch.fx.Graph()
    values: dict[str, Any] = {
        graph.inputs[0].name: traced.call_function(_from_photos, (traced.placeholder("photos"), dtype))
    }
    for index, name in enumerate(name for name in arrays if readers[name]):
        weights = torch.tensor(to_real(arrays[name], graph.types[name], arrays)).to(device, dtype)
        layout = torch.channels_last if weights.ndim == 4 else torch.contiguous_format
        root.register_buffer(f"p{index}", weights.contiguous(memory_format=layout))
        values[name] = traced.get_attr(f"p{index}")
    for node in graph.nodes:
        operands: list[Any] = [values[o] if isinstance(o, str) else o for o in node.operands]
        if node.op == "bias":  # into the conv or linear before it, as in an nn.Conv2d
            operands[0].kwargs = {**operands[0].kwargs, "bias": operands[1]}
        if node.op in ("bias", "quantize", "requantize", "dequantize", "cast"):
            values[node.name] = operands[0]
        else:
            function, options = _call(node, graph.settings[node.name])
            values[node.name] = traced.call_function(function, tuple(operands), options)
    traced.output(values[graph.outputs[0].value])
    return torch.fx.GraphModule(root, traced)


def _from_photos(photos: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return photos.permute(0, 3, 1, 2).to(dtype)


def _call(node: Node, given: Any) -> tuple[Callable, dict[str, Any]]:
    slide = given.get("slide")
    sliding = slide and {"stride": slide.stride, "padding": tuple(before for before, _ in slide.pad)}
    match node.op:
        case "conv":
            return F.conv2d, sliding | {"groups": given["groups"]}
        case "max_pool":
            return F.max_pool2d, sliding | {"kernel_size": given["window"]}
        case "global_avg_pool":
            return F.adaptive_avg_pool2d, {"output_size": 1}
        case "flatten":
            return torch.flatten, {"start_dim": 1}
        case "clip":
            return torch.clamp, dict(given)
        case "linear":
            return F.linear, {}
    return getattr(torch, node.op), {}


def graphed(call: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
    """A function that replays `call` from a CUDA graph, and the tensor that it fills."""
    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
    graph.call = call  # it owns the input and the weights, which the graph only points at
    return graph.replay, result
