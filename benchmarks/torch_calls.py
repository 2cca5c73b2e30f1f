"""Times the host's part of a call: a module from `opgraph.torch.compile`, beside its engine alone.

    python benchmarks/torch_calls.py [--device cpu] [--layers 53]

The model is tiny, but has as many weights to watch as a ResNet-50. On a GPU no call waits for its kernels,
and the engine gets CuPy's arrays, with `out=`. So the difference is all that PyTorch's tensors add.
The empty back end computes nothing, and so shows what `torch.compile` itself takes.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

import opgraph.torch


def microseconds(calls: Mapping[str, Callable[[], Any]], wait: Callable[[], None]) -> dict[str, float]:
    """The median of each. The calls take turns, and each starts with nothing queued."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2000):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


class Network(nn.Module):
    """Only the first layer runs, so that on the CPU its arithmetic does not drown the rest."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)) for _ in range(layers)
        )

    def forward(self, x: Any) -> Any:
        return self.layers[0](x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=53)
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    model, x = Network(given.layers).to(given.device).eval(), torch.randn(1, 16, 2, 2, device=given.device)
    fast, dynamo = opgraph.torch.compile(model, (x,)), torch.compile(model, backend="opgraph")
    engine, result = fast.engine, fast(x)
    idle = torch.compile(model, backend=lambda *_: lambda *_: (result,))
    if x.is_cuda:
        from cupy import from_dlpack
    else:
        from numpy import from_dlpack
    inputs, out = {"x": from_dlpack(x)}, {"output": from_dlpack(result)}
    calls = {
        "engine": lambda: engine(inputs, out),
        "opgraph.torch.compile": lambda: fast(x),
        'backend="opgraph"': lambda: dynamo(x),
        "an empty back end": lambda: idle(x),
        "eager PyTorch": lambda: model(x),
    }
    found = microseconds(calls, torch.cuda.synchronize if x.is_cuda else lambda: None)
    print(f"{engine.device_name}, PyTorch {torch.__version__}, {len(model.state_dict())} weights")
    for name, each in found.items():
        print(f"{name:22} {each:7.1f} µs  {each - found['engine']:+7.1f}")


if __name__ == "__main__":
    main()
