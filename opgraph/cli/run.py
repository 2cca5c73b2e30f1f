"""`opgraph run`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource, build_engine, weights_file
from opgraph.cli.options import PATH, engine_options, input_options, json_option, plan_source
from opgraph.cli.shadowing import require_our_runtime
from opgraph.cli.targets import check_target, data_paths
from opgraph.cli.terminal import progress, say, say_json, say_table
from opgraph.errors import Error

if TYPE_CHECKING:
    import numpy as np

    from opgraph.inputs.decoders import Decode
    from opgraph.inputs.feed import Feed
    from opgraph.plan import Plan, Port
    from opgraph.types import Arrays
    from runtime import Engine


@click.command(short_help="Run a graph on arrays or photos.")
@input_options
@click.option("--random", is_flag=True, help="Fill missing inputs and weights with seeded values.")
@click.option("--top", type=click.IntRange(1), metavar="K", help="Print each sample's K best classes.")
@click.option("-o", "--output", type=PATH, help="Write the outputs to an .npz or .safetensors file.")
@click.option(
    "--decoder",
    type=click.Choice(["cpu", "gpu"]),
    default="cpu",
    help="Where to decode and scale JPEGs. The GPU's pixels differ a little. Default: cpu.",
)
@plan_source
@engine_options()
@json_option
def run(
    source: PlanSource,
    given: tuple[str, ...],
    seed: int,
    random: bool,
    top: int | None,
    output: Path | None,
    decoder: str,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Runs a graph on arrays or photos, and prints or saves its outputs.

    Photos go in batches of the graph's batch size, which --dim sets.
    """
    from opgraph.files.arrays import write_arrays
    from opgraph.inputs.decoders import decode_all
    from opgraph.inputs.feed import open_feed

    decode = _gpu_decoder(options["device"]) if decoder == "gpu" else decode_all
    plan = source.load("always" if random else "never", seed).plan
    if output:
        read = [weights_file(plan.graph, source.weights), *data_paths(given)]
        check_target(output, (".npz", ".safetensors"), read)
    scores = _scores_port(plan) if top else None
    feed = open_feed(plan, given, seed if random else None, decode=decode)
    kept = plan.outputs if output or not scores else ()
    needed = kept or ([scores] if scores else [])
    parts: dict[str, list[np.ndarray]] = {port.name: [] for port in kept}
    best: list[tuple[list[int], list[float]]] = []
    with ExitStack() as stack:  # stops the decoders at once after Ctrl-C or a fault
        engine, calls = _in_batches(feed, needed, options, stack) if feed.labels else _at_once(feed, options)
        for results in calls:
            for name, arrays in parts.items():
                arrays.append(results[name])
            if scores and top:
                best += _best(plan, scores, results[scores.name], top)
    outputs = {port.name: _joined(parts.pop(port.name)) for port in kept}
    labels = feed.labels_read
    if output:
        write_arrays(
            output, outputs | _placement_arrays(feed, outputs), photos=labels if feed.passed_over else ()
        )

    samples = labels if len(labels) == len(best) else [str(index) for index in range(len(best))]
    if as_json:
        shapes = _shapes(feed, outputs)
        described = {
            port.name: {"dtype": plan.tensors[port.tensor].dtype, "shape": shapes[port.name]}
            | ({} if output or top else {"values": _plain(outputs[port.name]).tolist()})
            for port in plan.outputs
        }
        lost = [feed.labels[index] for index in sorted(feed.passed_over)]
        placed = {name: list(map(asdict, found)) for name, found in feed.placements_read.items()}
        ranked = [{"sample": s, "classes": c, "scores": v} for s, (c, v) in zip(samples, best, strict=True)]
        say_json(
            {"device": engine.device_name, "outputs": described}
            | ({"photos": labels} if labels else {})
            | ({"passed_over": lost} if lost else {})
            | ({"placements": placed} if placed else {})
            | ({"top": ranked} if top else {})
        )
    elif top:
        cells = ([f"{index} ({score:.4g})" for index, score in zip(*row, strict=True)] for row in best)
        say_table([[sample, *row] for sample, row in zip(samples, cells, strict=True)])
    else:
        for port in plan.outputs:
            _print(plan, port, outputs[port.name], values=not output)


def _gpu_decoder(device: str) -> Decode:
    require_our_runtime()
    from runtime.jpegs import decoder_named

    return decoder_named("gpu", device)


def _at_once(feed: Feed, options: dict[str, Any]) -> tuple[Engine, Iterable[Arrays]]:
    inputs = feed.whole()
    engine = build_engine(feed.plan_for(inputs), options)
    return engine, [engine(inputs)]


def _in_batches(
    feed: Feed, needed: Sequence[Port], options: dict[str, Any], stack: ExitStack
) -> tuple[Engine, Iterable[Arrays]]:
    """The engine, and the `needed` outputs of each call, which is made only when they are asked for."""
    plan = feed.plan
    apart = [port.name for port in needed if plan.port_shape(port)[:1] != (feed.batch_axis,)]
    if not feed.batched or (apart and (feed.any_batch_size or feed.count == feed.batch_size)):
        return _at_once(feed, options)
    if apart:
        message = f"the graph takes {feed.batch_size} photos, not {feed.count}"
        raise Error(f"{message}, and output {apart[0]} has no batch axis along which to join several runs")
    if feed.count <= feed.batch_size and feed.any_batch_size and not plan.cache:
        return _at_once(feed, options)
    counts: deque[int] = deque()

    def batches() -> Iterator[Arrays]:
        # A short last batch is filled up, since another size would need other kernels.
        for inputs, count in stack.enter_context(closing(feed.batches(feed.batch_size, fill=True))):
            counts.append(count)
            yield inputs

    rest = batches()
    first = next(rest)
    engine = build_engine(feed.plan_for(first), options)

    def calls() -> Iterator[Arrays]:
        done = 0
        with progress("running") as report:
            for outputs in engine.map(itertools.chain([first], rest)):
                count = counts.popleft()
                yield {port.name: outputs[port.name][:count] for port in needed}
                done += count
                report(done + len(feed.passed_over), feed.count)

    return engine, calls()


def _placement_arrays(feed: Feed, outputs: Arrays) -> dict[str, np.ndarray]:
    """For each letterboxed or stretched input, the size, scale and offset of its photos, as x and y."""
    import numpy as np

    from opgraph.ir import fresh_name

    return {
        fresh_name(f"{name}.{part}", outputs): np.array([getattr(each, part) for each in found])
        for name, found in feed.placements_read.items()
        for part in ("size", "scale", "offset")
    }


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    import numpy as np

    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _shapes(feed: Feed, outputs: Arrays) -> dict[str, tuple[int, ...]]:
    """The shape of each output over all the samples, whether or not it was kept."""
    from opgraph.sizes import concrete, solve

    plan, count = feed.plan, feed.count - len(feed.passed_over)
    given = {n: (count, *d.shape[1:]) if n in feed.batched else d.shape for n, d in feed.data.items()}
    known = (
        pair for port in plan.inputs for pair in zip(plan.port_shape(port), given[port.name], strict=True)
    )
    dims = {**plan.dims, **solve(known)}
    shapes = {}
    for port in plan.outputs:
        shape = plan.port_shape(port)
        is_batched = feed.batched and shape[:1] == (feed.batch_axis,)
        shapes[port.name] = (count, *concrete(shape[1:], dims)) if is_batched else concrete(shape, dims)
    return shapes | {name: array.shape for name, array in outputs.items()}


def _scores_port(plan: Plan) -> Port:
    """The first output that has one row of class scores for each sample."""
    from opgraph.sizes import show

    for port in plan.outputs:
        shape = plan.tensors[port.tensor].shape
        if len(shape) >= 2 and all(size == 1 for size in shape[2:]):
            return port
    shapes = ", ".join(f"{port.name} is {show(plan.port_shape(port))}" for port in plan.outputs)
    raise Error(f"--top needs an output of shape [samples, classes], but {shapes}")


def _best(plan: Plan, port: Port, stored: np.ndarray, top: int) -> list[tuple[list[int], list[float]]]:
    """Each row's `top` classes, and their real scores."""
    import numpy as np

    from opgraph.check import require_types
    from opgraph.types import to_real

    require_types(graph := plan.graph, "give real scores")
    value = next(output.value for output in graph.outputs if output.name == port.name)
    logical = np.moveaxis(stored, -1, 1) if port.nhwc else stored
    scores = to_real(logical, graph.types[value], graph.arrays()).reshape(logical.shape[:2])
    # Sorting whole rows of a thousand classes would take longer than a GPU does to compute them.
    cutoffs = -np.partition(-scores, min(top, logical.shape[1]) - 1, axis=1)[:, :top][:, -1:]
    near = map(np.flatnonzero, ~(scores < cutoffs))
    best = (c[np.argsort(-row[c], kind="stable")[:top]] for row, c in zip(scores, near, strict=True))
    return [(classes.tolist(), row[classes].tolist()) for row, classes in zip(scores, best, strict=True)]


def _plain(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "iub" else array.astype("float32")


def _print(plan: Plan, port: Port, array: np.ndarray, values: bool) -> None:
    import numpy as np

    from opgraph.types import TensorType

    value = next(output.value for output in plan.graph.outputs if output.name == port.name)
    type = plan.graph.types.get(value) or TensorType(plan.tensors[port.tensor].dtype, ())
    say(f"{port.name}: {replace(type, shape=array.shape, layout=None)}")
    if values:
        edge = 3 if array.ndim <= 2 else 1
        click.echo(
            np.array2string(_plain(array), max_line_width=110, precision=5, threshold=200, edgeitems=edge)
        )
