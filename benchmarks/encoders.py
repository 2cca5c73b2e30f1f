"""Times transformer encoders beside a bare PyTorch encoder of the same sizes. Needs a GPU and PyTorch.

    python benchmarks/encoders.py --model vit-int8.og 256 1 --model bert-int8.og 256x128 1x128 256x128/64

A size is a batch of photos, or BATCHxTOKENS, where /64 says that only 64 tokens of each row are not padding,
and /1..127 that the rows' lengths are spread evenly from 1 to 127, in a random order.
Params that a graph's weights file lacks get seeded values. So where a model is too large to take to the GPU,
--strip copies its graph with the scales and vectors alone: the timed plan is then still the one that
calibration on the real weights chose.

Every contender is built in a process of its own, side by side. Then they take turns, each from a CUDA graph
with its input on the GPU, and opgraph's outputs are compared with the CPU's.
"""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import contest
import numpy as np
from seeded import filled, strip

import opgraph
from opgraph.inputs.feed import open_feed
from opgraph.sizes import concrete


@dataclass(frozen=True)
class Case:
    graph: Path
    batch: int
    tokens: int = 0
    real: int = 0  # tokens in each row, if the rest are padding
    longest: int = 0  # if their number varies from `real` to this
    zero_padding: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        size = f"{self.batch}" + f"x{self.tokens}" * bool(self.tokens) + f"/{self.real}" * bool(self.real)
        return f"{self.graph.stem} {size}" + f"..{self.longest}" * bool(self.longest)

    def lengths(self) -> np.ndarray:
        shortest = self.real or self.tokens
        return np.linspace(shortest, self.longest or shortest, self.batch).round()

    def ours(self, options: dict[str, Any]) -> contest.Ours:
        graph = filled(opgraph.read(self.graph))
        sizes = zip(graph.inputs[0].type.shape, (self.batch, self.tokens), strict=False)
        dims = {str(name): size for name, size in sizes if not isinstance(name, int)}
        plan = opgraph.compile(graph, dims=dims, zero_padding=self.zero_padding and bool(self.tokens))

        def make_inputs(seed: int) -> dict[str, np.ndarray]:
            inputs = dict(open_feed(plan, (), seed).first())
            for name in (name for name in inputs if "mask" in name):
                lengths = np.random.default_rng(seed).permutation(self.lengths())
                inputs[name] = (np.arange(self.tokens) < lengths[:, None]).astype(inputs[name].dtype)
            return inputs

        return contest.Ours(plan, make_inputs, options)

    def peer(self, name: str) -> contest.Peer:
        """PyTorch's encoder, with the sizes of the graph."""
        from encoder_peer import Architecture, pytorch_encoder

        graph = opgraph.read(self.graph)
        shapes = {name: concrete(type.shape, graph.dims) for name, type in graph.types.items()}
        layers = [node for node in graph.nodes if node.op == "attention"]
        hidden = max(shapes[n.name][-1] for n in graph.nodes if n.op in ("linear", "matmul"))
        width, heads = shapes[layers[0].name][-1], graph.settings[layers[0].name]["heads"]
        side = 0 if self.tokens else shapes[graph.inputs[0].name][-1]
        model = Architecture(len(layers), width, heads, hidden, side)
        return contest.Peer(pytorch_encoder(model, self.batch, self.tokens, fp8=name == "fp8"))

    def for_peers(self) -> Case:
        return replace(self, real=0, longest=0)


def read_case(graph: str, size: str, *, zero_padding: bool) -> Case:
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+)(?:/(\d+)(?:\.\.(\d+))?)?)?", size)):
        raise SystemExit(f"{size} is not a size such as 256, 256x128, 256x128/64 or 256x128/1..127")
    return Case(Path(graph), *map(int, match.groups(0)), zero_padding=zero_padding)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", action="append", required=True, metavar=("GRAPH", "SIZE"))
    parser.add_argument("--zero-padding", action="store_true", help="compile text models with that option")
    contest.add_options(parser, ("fp16", "fp8"))
    parser.add_argument(
        "--strip", type=Path, metavar="DIR", help="only copy the graphs there, with no matrices"
    )
    args = parser.parse_args()
    if args.strip:
        for graph, *_ in args.model:
            strip(Path(graph), args.strip)
    else:
        given = [(graph, size) for graph, *sizes in args.model for size in sizes]
        contest.run([read_case(*each, zero_padding=args.zero_padding) for each in given], args)


if __name__ == "__main__":
    main()
