"""Times int8 networks, from photo bytes to logits, beside PyTorch in fp16. Needs a GPU and PyTorch.

    python benchmarks/networks.py [MODEL…] [--batch N…] [--photos DIR] [--against NAME…] [--json FILE]

A model is a graph that `opgraph quantize` wrote, or the name of one in graphs/, which is then quantized here
with random weights. The contenders take turns. Each replays from a CUDA graph, with its input on the GPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from peer import graphed, pytorch_network

import opgraph
import runtime
from opgraph import resources
from opgraph.check import check
from opgraph.inputs import photos
from opgraph.inputs.datasets import of_photos
from opgraph.ir import Graph, Param
from opgraph.quantizer import quantize
from opgraph.types import TensorType, to_real
from opgraph.weights import bind, random_weights
from runtime.gpu.device.clocks import time_each

TURNS, CALLS = 5, 30
PEERS = {
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    "cudnn": "opgraph, cuDNN only",
    "fp16": "opgraph in fp16",
}


def load(model: str, images: np.ndarray) -> Graph:
    if Path(model).exists():
        return bind(opgraph.read(model), None)
    graph = opgraph.read(resources.path(f"graphs/{model}.og"))
    return quantize(bind(graph, random_weights(graph)), lambda _: [{"image": images[:8]}])


def in_fp16(graph: Graph) -> Graph:
    """The same network with f16 wherever it has int8."""
    arrays = graph.arrays()
    params = [
        Param(
            p.name, TensorType("f16", p.type.shape), data=to_real(arrays[p.name], p.type, arrays).astype("f2")
        )
        if p.type.scale
        else p
        for p in graph.params
    ]
    nodes = [
        replace(n, op="cast", attributes={"dtype": "f16"}) if "scale" in n.attributes else n
        for n in graph.nodes
    ]
    return check(replace(graph, params=tuple(params), nodes=tuple(nodes)))


def measure(graph: Graph, images: np.ndarray, peers: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Milliseconds for each contender, once their answers have been checked."""
    x, dims = cupy.asarray(images), {"N": len(images)}
    plan = opgraph.compile(graph, dims=dims)
    calls: dict[str, Callable[[], object]] = {}
    logits: dict[str, Any] = {}

    def enter(name: str, plan: opgraph.Plan, **options: Any) -> None:
        engine = runtime.Engine(plan, "cuda", **options)
        out = engine({"image": x})
        calls[name], (logits[name],) = lambda: engine({"image": x}, out), out.values()

    enter("opgraph", plan, **options)
    if "cudnn" in peers:
        enter(PEERS["cudnn"], plan, backends=["cudnn"])
    if "fp16" in peers:
        enter(PEERS["fp16"], opgraph.compile(in_fp16(graph), dims=dims))
    if {"eager", "compile"}.intersection(peers):
        network, shared = pytorch_network(plan.graph), torch.from_dlpack(x)
        torch._dynamo.reset()
        forms = {"eager": network, "compile": torch.compile(network, dynamic=False)}
        for peer in (peer for peer in forms if peer in peers):
            calls[PEERS[peer]], logits[PEERS[peer]] = graphed(partial(forms[peer], shared))

    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            seconds[name] += time_each(call, CALLS + 5)[5:]

    # One more call, on mirrored images: anything stale from the calls before would show.
    x.set(images := np.ascontiguousarray(images[:, :, ::-1]))
    for call in calls.values():
        call()
    answers = {
        name: cupy.asnumpy(cupy.from_dlpack(array)).astype(np.float64) for name, array in logits.items()
    }
    ends = sorted({0, len(images) - 1})
    (on_cpu,) = runtime.execute(plan, {"image": images[ends]}, device="cpu").values()
    for name, answer in answers.items():
        if name in ("opgraph", PEERS["cudnn"]) and not np.array_equal(answer[ends], on_cpu):
            raise SystemExit(f"{name} does not give the CPU's logits")
        if not (likeness := np.corrcoef(answer.ravel(), answers["opgraph"].ravel())[0, 1]) > 0.9:
            raise SystemExit(f"{name} does not compute the same network: its correlation is {likeness:.3f}")
    milliseconds = {name: statistics.median(times) * 1e3 for name, times in seconds.items()}
    return {"model": graph.name, "batch": len(images), "ms": milliseconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["resnet50"])
    parser.add_argument("--batch", type=int, nargs="+", default=[256, 1])
    parser.add_argument("--photos", type=Path, help="a folder of photos; by default, random bytes")
    parser.add_argument("--against", nargs="+", choices=PEERS, default=["eager", "compile"])
    parser.add_argument(
        "--backend", nargs="+", choices=["cudnn", "cuda"], help="limit the int8 engine to these"
    )
    parser.add_argument("--no-hopper", action="store_true", help="bar Hopper's instructions, and cuDNN")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    images = np.random.default_rng(0).integers(0, 256, (max(*args.batch, 8), 224, 224, 3), np.uint8)
    if args.photos:
        frame = photos.frame_of(TensorType("u8", (1, 3, 224, 224)), {}, nhwc=True)
        assert frame
        images = np.resize(next(of_photos(args.photos, frame).rows(len(images))), images.shape)
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}; medians of {TURNS * CALLS} calls")
    results, options = [], {"backends": args.backend, "hopper": not args.no_hopper}
    for model in args.models:
        graph = load(model, images)
        for batch in args.batch:
            results.append(result := measure(graph, images[:batch], args.against, options))
            print(f"\n{graph.name}, batch {batch}")
            for name, ms in result["ms"].items():
                ratio = ms / result["ms"]["opgraph"]
                print(
                    f"  {name:20} {ms:8.3f} ms {batch / ms * 1e3:9,.0f} images/s {ratio:6.2f}× as long",
                    flush=True,
                )
            if args.json:
                args.json.write_text(json.dumps({"card": card, "results": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
