"""Launches of `kernels/packing.cu`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Launch, Offer, Problem
from runtime.gpu.problem.packed_heads import TABLES, Packing
from runtime.gpu.problem.views import allocate


def offers(problems: Sequence[Problem]) -> Iterator[Offer]:
    """The tables of one mask are made together."""
    if len(problems) > 1 and all(
        isinstance(problem.step.head, Packing) and problem.sources == problems[0].sources
        for problem in problems
    ):
        yield Offer("cuda", "packing", partial(tables, problems))


def tables(problems: Sequence[Problem]) -> list[Launch]:
    head, flags = cast(Packing, problems[0].step.head), problems[0].sources
    (samples, tokens), wanted = flags[0].shape, {cast(Packing, p.step.head).table: p.result for p in problems}
    counts = allocate("counts", "i32", (samples, 2), (0, 1))

    def launch(*, counting: bool) -> Launch:
        source = KernelSource("packing")
        source.tensor("Counts", counts)
        source.sizes(Samples=samples, Length=tokens)
        source.define(COUNTS=counting)
        for index, view in enumerate(flags):
            source.tensor(f"Flags{index}", view)
        shown = [f"(Flags{i}::load<1>(args, at).get<float>(0) != {n})" for i, n in enumerate(head.hidden)]
        source.lines += [
            "enum Kind { KEY, QUERY, DEAD, NONE };",
            "DEVICE Kind kind_of(const Args& args, const Index* at) {",
            f"    const bool is_key = {shown[0]};",
            f"    const bool is_read = (at[1] < {head.leading}) | {' | '.join(shown)};",
            "    return is_key ? KEY : is_read ? QUERY : DEAD;",
            "}",
        ]
        for table in TABLES:
            body = ""
            if table in wanted and not counting:
                source.tensor(table.title(), wanted[table])
                body = f"const Index at[2] = {{i, j}}; *{table.title()}::address(args, at) = value;"
            source.lines.append(
                f"DEVICE void write_{table}(const Args& args, int i, int j, int value) {{ {body} }}"
            )
        return source.launch_threads(samples * 32, threads=128)

    return [launch(counting=True), launch(counting=False)]
