"""Times photos from files to logits, beside a PyTorch DataLoader with torch.compile.

    python benchmarks/photos.py FOLDER resnet50-int8.og [--images 51200] [--batch 256]
    python benchmarks/photos.py FOLDER        # the batches alone, with no network
    python benchmarks/photos.py FOLDER --decoders   # the same, for our two decoders: Pillow and the GPU

The folder's photos are repeated, by links, up to --images. Both sides decode and crop them with Pillow, on a
worker for each core, and leave the normalization to the network. The time includes listing the folder and
starting the workers, but not building kernels. The two take turns.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peer import pytorch_network
from PIL import Image, ImageOps

import opgraph
import runtime
from opgraph.inputs import photos
from opgraph.inputs.decoders import cores
from opgraph.inputs.feed import open_feed
from runtime.jpegs import decoder_named

NO_NETWORK = "opgraph 1\ngraph none(N=1) {\ninput x: u8[N, 3, 224, 224](layout=nhwc)\noutput y = relu(x)\n}"
Contender = Callable[[], Iterator[Any]]  # gives a result for each batch


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder: Path, frame: photos.Frame) -> None:
        self.files, self.size = sorted(folder.iterdir()), (frame.width, frame.height)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self.files[index]) as file:
            image = ImageOps.fit(file.convert("RGB"), self.size, Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(image))


def our_batches(
    plan: opgraph.Plan, folder: Path, batch: int, decoder: str = "cpu"
) -> Iterator[dict[str, np.ndarray]]:
    """As `opgraph run` reads them."""
    feed = open_feed(plan, [str(folder)], decode=decoder_named(decoder))
    return (inputs for inputs, _ in feed.batches(batch, fill=True))


def contenders(folder: Path, batch: int, model: Path | None, device: str) -> tuple[dict[str, Contender], str]:
    """Each side, and what they run."""
    plan = opgraph.compile(model or opgraph.parse(NO_NETWORK), dims={"N": batch})
    ((name, frame),) = photos.frames_of(plan).items()

    def their_batches(pinned: bool = False) -> Iterator[torch.Tensor]:
        dataset = Photos(folder, frame)
        return iter(torch.utils.data.DataLoader(dataset, batch, num_workers=cores(), pin_memory=pinned))

    if model is None:
        return {
            "opgraph": lambda: (b[name] for b in our_batches(plan, folder, batch)),
            "DataLoader": their_batches,
        }, "no network"

    torch.backends.cudnn.benchmark = True
    engine = runtime.Engine(plan, device)
    peer = torch.compile(pytorch_network(plan.graph, engine.device), dynamic=False)

    def ours() -> Iterator[np.ndarray]:
        return (outputs[plan.outputs[0].name] for outputs in engine.map(our_batches(plan, folder, batch)))

    def theirs() -> Iterator[torch.Tensor]:
        for images in their_batches(pinned=engine.device == "cuda"):
            with torch.no_grad():
                logits = peer(images.to(engine.device, non_blocking=True))
            yield logits  # left on the GPU, so that nothing waits before the end
        if engine.device == "cuda":
            torch.cuda.synchronize()

    return {"opgraph": ours, "DataLoader, torch.compile": theirs}, f"{plan.name} on {engine.device_name}"


def decoders(folder: Path, batch: int) -> tuple[dict[str, Contender], str]:
    """Each decoder, and how their pixels differ in the first batch."""
    plan = opgraph.compile(opgraph.parse(NO_NETWORK), dims={"N": batch})

    def batches(decoder: str) -> Iterator[np.ndarray]:
        return (inputs["x"] for inputs in our_batches(plan, folder, batch, decoder))

    def first_batch(decoder: str) -> np.ndarray:
        start, running = time.perf_counter(), batches(decoder)
        pixels = next(running)
        print(f"--decoder {decoder}: the first batch took {time.perf_counter() - start:.2f} s")
        return pixels.astype(int)

    gaps = np.abs(first_batch("cpu") - first_batch("gpu"))
    sides: dict[str, Contender] = {f"--decoder {name}": partial(batches, name) for name in ("cpu", "gpu")}
    return sides, f"{np.mean(gaps > 0):.2%} of the pixels' values differ, by at most {gaps.max()}"


def require_alike(sides: dict[str, Contender]) -> None:
    """Of the first batch's results. This also warms each side up."""
    ours, theirs = (torch.as_tensor(next(each())).cpu().double().numpy() for each in sides.values())
    if not (likeness := np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]) > 0.9:
        raise SystemExit(f"the two do not compute the same: their correlation is {likeness:.3f}")


def measure(contender: Contender, images: int) -> tuple[float, float, float]:
    """For each image: the seconds that passed, those of CPU in all processes, and those in this one."""
    start = time.perf_counter(), sum(os.times()[:4]), time.process_time()
    if (count := sum(map(len, contender()))) != images:
        raise SystemExit(f"{count} of {images} photos were read")
    end = time.perf_counter(), sum(os.times()[:4]), time.process_time()
    wall, cpu, own = ((b - a) / images for a, b in zip(start, end, strict=True))
    return wall, cpu, own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "model", type=Path, nargs="?", help="a ResNet that takes photos, with the batch size N"
    )
    parser.add_argument("--decoders", action="store_true", help="needs the extra opgraph[jpeg]")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--images", type=int, default=3200 * cores(), help="default: 3,200 for each core")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if args.decoders and args.model:
        parser.error("--decoders takes no model")
    images = max(args.images // args.batch, 1) * args.batch
    with tempfile.TemporaryDirectory() as folder:
        for index, file in zip(range(images), itertools.cycle(photos.find(args.folder))):
            Path(folder, f"{index:08}{file.suffix}").symlink_to(file.absolute())
        if args.decoders:
            sides, subject = decoders(Path(folder), args.batch)
        else:
            sides, subject = contenders(Path(folder), args.batch, args.model, args.device)
        require_alike(sides)
        turns = [{name: measure(side, images) for name, side in sides.items()} for _ in range(args.turns)]
    print(f"{subject}: {images:,} photos in batches of {args.batch}, on {cores()} cores")
    print(
        f"{f'medians of {args.turns} turns':26}{'images/s':>10}{'CPU µs each':>14}{'in the main process':>22}"
    )
    for name in sides:
        wall, cpu, own = map(statistics.median, zip(*(turn[name] for turn in turns), strict=True))
        print(f"{name:26}{1 / wall:10,.0f}{cpu * 1e6:14,.0f}{own * 1e6:22,.0f}")


if __name__ == "__main__":
    main()
