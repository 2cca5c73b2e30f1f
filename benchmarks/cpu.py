"""Times an int8 graph on the CPU, beside ONNX Runtime on its export. Needs the onnx extra.

python benchmarks/cpu.py GRAPH [BATCH]
"""

from __future__ import annotations

import os
import statistics
import sys
import time

import numpy as np
import onnxruntime

import opgraph
import runtime
from opgraph.onnx import to_model


def main(path: str, batch: str = "8") -> None:
    graph = opgraph.read(path)
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (int(batch), 224, 224, 3), np.uint8)}
    engine = runtime.Engine(opgraph.compile(graph), "cpu")
    session = onnxruntime.InferenceSession(to_model(graph).SerializeToString())
    calls = {
        "opgraph": lambda: engine(inputs)["logits"],
        "ONNX Runtime": lambda: session.run(None, inputs)[0],
    }
    if not np.corrcoef(*(call().ravel() for call in calls.values()))[0, 1] > 0.9:
        raise SystemExit("the two do not compute the same network")
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    print(f"{graph.name}, batch {batch}, on {os.cpu_count()} cores; medians of 5 calls")
    for name, times in seconds.items():
        print(f"  {name:14} {int(batch) / statistics.median(times):6.1f} images/s")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
