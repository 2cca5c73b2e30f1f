"""Times a few hundred ordinary int8 layers, and prints the worst against their rooflines. Needs a GPU.

    python benchmarks/sweep.py [REGEX] [--worst 40] [--rare]

Each layer is a graph of its own, at a batch that gives it a roofline of about 50 µs, so that it fills the
card. That roofline is at the card's rated peaks, with its input read once and its output
written once. Each must give the CPU's bytes for its first and last image.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial

import contest
import numpy as np
from quantized import random_inputs
from sweep_layers import Layer, layers, rare_layers

import opgraph
import runtime
from opgraph.plan.work import work_of
from opgraph.weights import random_weights
from runtime import timing
from runtime.gpu.build.loader import jobs

SECONDS = 50e-6
TRIVIAL = "opgraph 1\ngraph g() {\ninput x: f32[1]\noutput y = -x\n}"


@dataclass(frozen=True)
class Result:
    kind: str
    layer: str
    batch: int
    seconds: float
    roofline: float
    kernels: list[str]
    is_right: bool

    @property
    def ratio(self) -> float:
        return self.seconds / self.roofline


def roofline(plan: opgraph.Plan, peaks: dict[str, float]) -> float:
    (work,) = work_of(plan, [[step.result for step in plan.steps]])
    if (seconds := work.roofline(peaks)) is None:
        raise SystemExit("the rated peaks of this GPU are not known")
    return seconds


def sized(layer: Layer, peaks: dict[str, float]) -> opgraph.Plan:
    weights = random_weights(graph := layer.graph())
    an_image = roofline(opgraph.compile(graph, weights, {"N": 1024}), peaks) / 1024
    return opgraph.compile(graph, weights, {"N": max(round(SECONDS / an_image), 2)})


def measure(layer: Layer, peaks: dict[str, float], args: argparse.Namespace) -> Result:
    import cupy

    from runtime.gpu.device.clocks import time_each

    plan = sized(layer, peaks)
    engine, batch = runtime.Engine(plan, "cuda", **contest.engine_options(args)), plan.dims["N"]
    three = random_inputs(plan, {"N": 3})["image"]
    with contest.locked(args.lock):
        x = cupy.asarray(three)[cupy.arange(batch) % 3]
        out = engine(x)
        seconds = statistics.median(time_each(lambda: engine(x, out), 30)[10:])
        found = out["out"][[0, batch - 1]].get()
    is_right = np.array_equal(found, runtime.Engine(plan, "cpu")(three[[0, (batch - 1) % 3]])["out"])
    kernels = [placement.kernel for placement in engine.explain() if placement.kernel != "view"]
    return Result(layer.kind, str(layer), batch, seconds, roofline(plan, peaks), kernels, is_right)


def report(results: list[Result], worst: int) -> None:
    for r in sorted(results, key=lambda r: r.ratio)[-worst:]:
        print(
            f"{r.ratio:6.1f}× {r.seconds * 1e6:7.0f} µs  {r.layer}, batch {r.batch}: {'; '.join(r.kernels)}"
        )
    by_kind = defaultdict(list)
    for r in results:
        by_kind[r.kind].append(r.ratio)
    print(f"\n{'kind':12}{'layers':>7}{'median':>8}{'worst':>7}{'within 2.5×':>13}")
    for kind, ratios in (*by_kind.items(), ("all", [r.ratio for r in results])):
        within = sum(ratio <= 2.5 for ratio in ratios) / len(ratios)
        print(f"{kind:12}{len(ratios):7}{statistics.median(ratios):8.1f}{max(ratios):7.1f}{within:13.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("regex", nargs="?", default="", help="of the layers to time, such as grouped|pool")
    parser.add_argument("--worst", type=int, default=40, metavar="N", help="how many layers to list")
    parser.add_argument("--rare", action="store_true", help="time layers that few networks have instead")
    contest.add_engine_options(parser)
    args = parser.parse_args()
    offered = rare_layers() if args.rare else layers()
    if not (chosen := [layer for layer in offered if re.search(args.regex, str(layer))]):
        raise SystemExit(f"no layer matches {args.regex}")
    peaks = timing.peaks(engine := runtime.Engine(opgraph.parse(TRIVIAL), "cuda"))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs(), spawn, contest.take_turns_at_tuning, (args.lock,)) as pool:
        results = list(pool.map(partial(measure, peaks=peaks, args=args), chosen))
    print(engine.device_name)
    report(results, args.worst)
    if args.json:
        figures = {"card": engine.device_name, "results": list(map(asdict, results))}
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if wrong := [r.layer for r in results if not r.is_right]:
        raise SystemExit("these do not give the CPU's bytes:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
