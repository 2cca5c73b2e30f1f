"""Shows GPU and host memory over many calls, batch sizes and engines. Needs a GPU to itself.

    python benchmarks/soak.py

Each line gives megabytes at five even points of one run. The first comes after a fifth of the work.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from pathlib import Path

import cupy
import numpy as np

import opgraph
import runtime
from opgraph.weights import random_weights

GRAPH = """opgraph 1
block unit(x) {
  param w: i8[64, 64, 3, 3](scale=0.001)
  return conv(x, w, pad=1) |> relu |> requantize(scale=0.05)
}
graph soak(N=8) {
  input x: i8[N, 64, 28, 28](scale=0.05, layout=nhwc)
  a = unit(x)
  b = unit(a)
  output y = global_avg_pool(b)
}"""


def megabytes() -> tuple[float, float]:
    """In use on the whole card, and by this process on the host."""
    cupy.cuda.Device().synchronize()
    gc.collect()
    free, total = cupy.cuda.runtime.memGetInfo()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (total - free) / 1e6, pages * os.sysconf("SC_PAGESIZE") / 1e6


def watch(title: str, count: int, step: Callable[[int], object]) -> None:
    marks = []
    for index in range(count):
        step(index)
        if (index + 1) % (count // 5) == 0:
            marks.append(megabytes())
    gpu, host = (" ".join(f"{value:5.0f}" for value in values) for values in zip(*marks, strict=True))
    print(f"{title:32} GPU {gpu}    host {host}", flush=True)


def main() -> None:
    graph = opgraph.parse(GRAPH)
    plan = opgraph.compile(graph, random_weights(graph))
    x = np.random.default_rng(0).integers(-128, 128, (200, 28, 28, 64), np.int8)
    on_gpu, sizes = cupy.asarray(x), np.random.default_rng(0).permutation(200) + 1

    def engine(backend: str) -> runtime.Engine:
        return runtime.Engine(plan, "cuda", tune=False, backends=[backend])

    own, cudnn = engine("cuda"), engine("cudnn")
    print(own.device_name)
    watch("100,000 calls", 100_000, lambda i: (own, cudnn)[i % 2]({"x": on_gpu[i % 99 :][:8]}))
    watch("1,000 batches from the host", 10, lambda _: list(own.map([{"x": x[:8]}] * 100)))
    watch("200 batch sizes", 200, lambda i: own({"x": on_gpu[: sizes[i]]}))
    watch("100 engines made and dropped", 100, lambda i: engine(("cuda", "cudnn")[i % 2])({"x": on_gpu[:8]}))


if __name__ == "__main__":
    main()
