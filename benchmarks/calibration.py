"""The peak memory of a process that quantizes a small convnet, on 100 inputs and on 1,000.

python benchmarks/calibration.py [DEVICE]
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import opgraph
from opgraph.weights import random_weights, write_arrays

GRAPH = """opgraph 1
graph small(N=4) {
  input image: u8[N, 3, 128, 128](layout=nhwc)
  param w1: f32[16, 3, 3, 3]
  param w2: f32[16, 16, 3, 3]
  param w3: f32[32, 16, 3, 3]
  param w4: f32[10, 32]
  stem = image |> div(255) |> conv(w1, stride=2, pad=1) |> relu
  block = conv(stem, w2, pad=1) |> add(stem) |> relu
  output logits = conv(block, w3, stride=2, pad=1) |> relu |> global_avg_pool |> flatten |> linear(w4)
}
"""
COUNTS = (100, 1000)
FORMS = ("generator", "photos", "data.npz", "data.npy", "data.safetensors")


def batches(count: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (random.integers(0, 256, (20, 128, 128, 3), np.uint8) for _ in range(count // 20))


def write(folder: Path, count: int) -> None:
    from PIL import Image

    images = np.concatenate(list(batches(count)))
    np.save(folder / "data.npy", images)
    write_arrays(folder / "data.npz", {"image": images})
    write_arrays(folder / "data.safetensors", {"image": images})
    (folder / "photos").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / "photos" / f"{index}.jpg")


def calibrate(data: Path, count: int, device: str) -> None:
    graph, start = opgraph.parse(GRAPH), time.perf_counter()
    given = batches(count) if data.name == "generator" else data
    assert opgraph.quantize(graph, given, random_weights(graph), device=device).samples == count
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{data.name:17} {count:5} inputs: {peak / 1e6:6.1f} MB, {time.perf_counter() - start:5.1f} s")


def main(device: str = "auto") -> None:
    """Each job has a process of its own, since a child starts with its parent's peak."""
    with tempfile.TemporaryDirectory() as root:
        for count in COUNTS:
            Path(root, str(count)).mkdir()
            subprocess.run([sys.executable, __file__, "--write", f"{root}/{count}", str(count)], check=True)
        for form in FORMS:
            for count in COUNTS:
                job = ["--calibrate", f"{root}/{count}/{form}", str(count), device]
                subprocess.run([sys.executable, __file__, *job], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write", folder, count]:
            write(Path(folder), int(count))
        case ["--calibrate", data, count, device]:
            calibrate(Path(data), int(count), device)
        case [] | ["auto" | "cpu" | "cuda"]:
            main(*sys.argv[1:])
        case _:
            sys.exit(__doc__)
