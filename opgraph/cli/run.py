"""`opgraph run`."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource, build_engine, weights_file
from opgraph.cli.options import PATH, engine_options, input_options, json_option, plan_source
from opgraph.cli.targets import check_target, data_paths
from opgraph.cli.terminal import progress, say, say_json, say_table
from opgraph.errors import Error

if TYPE_CHECKING:
    import numpy as np

    from opgraph.feed import Feed
    from opgraph.plan import Plan, Port
    from runtime import Engine


@click.command(short_help="Run a graph on arrays or photos.")
@input_options
@click.option("--random", is_flag=True, help="Fill missing inputs and weights with seeded values.")
@click.option("--top", type=click.IntRange(1), metavar="K", help="Print each sample's K best classes.")
@click.option("-o", "--output", type=PATH, help="Write the outputs to an .npz or .safetensors file.")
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
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Runs a graph on arrays or photos, and prints or saves its outputs.

    Photos go in batches of the graph's batch size, which --dim sets.
    """
    from opgraph.arrayfiles import write_arrays
    from opgraph.feed import open_feed

    plan = source.load("always" if random else "never", seed).plan
    if output:
        read = [weights_file(plan.graph, source.weights), *data_paths(given)]
        check_target(output, (".npz", ".safetensors"), read)
    scores = _scores_port(plan) if top else None
    feed = open_feed(plan, given, seed if random else None)
    engine, outputs = _in_batches(feed, options) if feed.labels else _at_once(feed, options)
    if output:
        write_arrays(output, outputs)

    ranked = _ranked(feed, scores, outputs[scores.name], top) if scores and top else None
    if as_json:
        described = {
            port.name: {"dtype": plan.tensors[port.tensor].dtype, "shape": outputs[port.name].shape}
            | ({} if output or top else {"values": _plain(outputs[port.name]).tolist()})
            for port in plan.outputs
        }
        labels = {"photos": feed.labels} if feed.labels else {}
        say_json(
            {"device": engine.device_name, "outputs": described} | labels | ({"top": ranked} if top else {})
        )
    elif ranked is not None:
        pairs = (zip(row["classes"], row["scores"], strict=True) for row in ranked)
        best = ([f"{index} ({score:.4g})" for index, score in row] for row in pairs)
        say_table([[row["sample"], *cells] for row, cells in zip(ranked, best, strict=True)])
    else:
        for port in plan.outputs:
            _print(plan, port, outputs[port.name], values=not output)


def _at_once(feed: Feed, options: dict[str, Any]) -> tuple[Engine, dict[str, np.ndarray]]:
    inputs = feed.whole()
    engine = build_engine(feed.plan_for(inputs), options)
    return engine, engine(inputs)


def _in_batches(feed: Feed, options: dict[str, Any]) -> tuple[Engine, dict[str, np.ndarray]]:
    import numpy as np

    plan = feed.plan
    apart = [port.name for port in plan.outputs if plan.port_shape(port)[:1] != (feed.batch_axis,)]
    if not feed.batched or feed.count == feed.batch_size or (apart and feed.any_batch_size):
        return _at_once(feed, options)
    if apart:
        message = f"the graph takes {feed.batch_size} photos, not {feed.count}"
        raise Error(f"{message}, and output {apart[0]} has no batch axis along which to join several runs")
    if feed.count < feed.batch_size and feed.any_batch_size and not plan.cache:
        return _at_once(feed, options)
    # A short last batch is filled up, since another size would need other kernels.
    batches = (inputs for inputs, _ in feed.batches(feed.batch_size, fill=True))
    first = next(batches)
    engine = build_engine(feed.plan_for(first), options)
    parts = []
    with progress("running") as report:
        for outputs in engine.map(itertools.chain([first], batches)):
            parts.append(outputs)
            report(min(len(parts) * feed.batch_size, feed.count), feed.count)
    return engine, {name: np.concatenate([part[name] for part in parts])[: feed.count] for name in parts[0]}


def _scores_port(plan: Plan) -> Port:
    """The first output that has one row of class scores for each sample."""
    from opgraph.sizes import show

    for port in plan.outputs:
        shape = plan.tensors[port.tensor].shape
        if len(shape) >= 2 and all(size == 1 for size in shape[2:]):
            return port
    shapes = ", ".join(f"{port.name} is {show(plan.port_shape(port))}" for port in plan.outputs)
    raise Error(f"--top needs an output of shape [samples, classes], but {shapes}")


def _ranked(feed: Feed, port: Port, stored: np.ndarray, top: int) -> list[dict[str, Any]]:
    import numpy as np

    from opgraph.types import to_real

    graph = feed.plan.graph
    value = next(output.value for output in graph.outputs if output.name == port.name)
    logical = np.moveaxis(stored, -1, 1) if port.nhwc else stored
    scores = to_real(logical, graph.types[value], graph.arrays()).reshape(logical.shape[:2])
    labels = feed.labels if len(feed.labels) == len(scores) else map(str, range(len(scores)))
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    return [
        {"sample": label, "classes": classes.tolist(), "scores": row[classes].tolist()}
        for label, row, classes in zip(labels, scores, best, strict=True)
    ]


def _plain(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "iu" else array.astype("float32")


def _print(plan: Plan, port: Port, array: np.ndarray, values: bool) -> None:
    import numpy as np

    value = next(output.value for output in plan.graph.outputs if output.name == port.name)
    say(f"{port.name}: {replace(plan.graph.types[value], shape=array.shape, layout=None)}")
    if values:
        edge = 3 if array.ndim <= 2 else 1
        click.echo(
            np.array2string(_plain(array), max_line_width=110, precision=5, threshold=200, edgeitems=edge)
        )
