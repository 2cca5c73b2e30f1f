"""From an ONNX model to a Graph with its weights bound."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial

from opgraph.check import check
from opgraph.dims import Shapes
from opgraph.errors import Diagnostic, Error, Place
from opgraph.ir import Graph, Output, fresh_name
from opgraph.lowering.naming import renamed
from opgraph.onnx import counts, ports
from opgraph.onnx.builder import DTYPE_HINT, Builder
from opgraph.onnx.count_guards import guarded
from opgraph.onnx.free_sizes import FreeSizes
from opgraph.onnx.idioms import canonicalize
from opgraph.onnx.model import Model, needed
from opgraph.onnx.patterns import simplify
from opgraph.onnx.rounding import round_early
from opgraph.onnx.scope import Scope, Translation
from opgraph.onnx.signs import Signs, minimums_of
from opgraph.onnx.size_formulas import SizeFormulas
from opgraph.onnx.tensors import Known
from opgraph.passes.fold_constants import fold_constants
from opgraph.passes.prune import prune


class _LacksSizes(Error):
    """Among the causes of a refusal is an op that needs the value of a free size."""


def translate(model: Model, name: str, file: str, dims: Mapping[str, int], data: Shapes) -> Graph:
    """A free size stays free, unless the ops force its value, or need one that `dims` or `data` gives."""
    _refuse_blocked_layout(model)
    model = _with_ranks(_needed(canonicalize(model)), data)
    imported = partial(_imported, model, name, file, dims, data)
    scope, graph = imported(signs := Signs())
    if not signs.are_right_in(graph):
        scope, graph = imported(signs := Signs(minimums_of(graph)))
        if not signs.are_right_in(graph):
            scope, graph = imported(Signs({}))
    b = scope.b
    for cast in scope.shared.narrowed[:1]:
        message = f"Cast {cast}: what the model computes in doubles is computed in f32"
        logging.getLogger("opgraph").warning(str(Diagnostic(message, Place(file))))
    for output in (output for output in graph.outputs if output.value in b.whole):
        message = f"output {output.name} is summed in f32, so it may be rounded where a term passes 2^22"
        logging.getLogger("opgraph").warning(str(Diagnostic(message, Place(file))))
    graph = prune(fold_constants(graph))
    _report_unfused(graph, b.unfused, file)
    return round_early(renamed(graph, _names(graph, b.preferred_names)))


def _imported(
    model: Model, name: str, file: str, dims: Mapping[str, int], data: Shapes, signs: Signs
) -> tuple[Scope, Graph]:
    nhwc = ports.channels_last_inputs(model)
    sizes = FreeSizes(model, nhwc, dims, data, signs)
    try:
        scope, outputs = _settled(partial(_attempt, model, file, sizes, nhwc, any_comparison=False), sizes)
    except _LacksSizes as refusal:
        try:
            scope, outputs = _settled(partial(_attempt, model, file, sizes, nhwc, any_comparison=True), sizes)
        except Error:
            raise Error(refusal.diagnostics) from None
    b = scope.b
    values = (tuple(b.inputs.values()), tuple(b.params.values()), counts.at_capacity(b, outputs))
    return scope, prune(check(Graph(name, sizes.free(), *values, outputs)))


def _settled(
    attempt: Callable[..., tuple[Scope, tuple[Output, ...]]], sizes: FreeSizes
) -> tuple[Scope, tuple[Output, ...]]:
    """Imports the model again until nothing more is learnt of its sizes."""
    while True:
        scope, outputs = attempt(past_faults=False)
        if sizes.revise(scope.shared.wanted, refused=bool(scope.faults)):
            continue
        if not scope.faults:
            return scope, outputs
        # Later nodes have faults of their own, and may force the value that an op needs.
        further, _ = attempt(past_faults=True)
        if not sizes.revise(scope.shared.wanted | further.shared.wanted, refused=True):
            raise (_LacksSizes if scope.shared.wanted else Error)(
                dict.fromkeys(further.faults or scope.faults)
            )


def _report_unfused(graph: Graph, reasons: Mapping[str, str], file: str) -> None:
    """One warning for each reason, with the first softmax that it holds for."""
    softmaxes = defaultdict(list)
    for node in graph.nodes:
        if node.name in reasons and node.place:
            softmaxes[reasons[node.name]].append(node.place.pointer)
    for reason, names in softmaxes.items():
        others = f", and {len(names) - 1} more like it," * (len(names) > 1)
        message = f"the attention of Softmax {names[0]}{others} is not fused: {reason}"
        hint = "it runs as two matmuls and a softmax, whose memory grows with the square of the length"
        logging.getLogger("opgraph").warning(str(Diagnostic(message, Place(file), hint)))


def _attempt(
    model: Model,
    file: str,
    sizes: FreeSizes,
    nhwc: Container[str],
    *,
    any_comparison: bool,
    past_faults: bool,
) -> tuple[Scope, tuple[Output, ...]]:
    sizes.signs.assumed.clear()
    b = Builder(model.opset, sizes, sum(array.size for array in model.constants.values()), simplify, guarded)
    shared = Translation(b, file, SizeFormulas(b, any_comparison=any_comparison), model.declared, past_faults)
    scope = Scope(shared, model.opsets, {name: Known(array, name) for name, array in model.constants.items()})
    scope.varying.update(port.name for port in model.inputs)
    for port in model.inputs:
        with scope.reporting(f"input {port.name}"):
            scope.tensors[port.name] = ports.declare(b, port, nhwc=port.name in nhwc)
    scope.add(model.operations, (port.name for port in model.outputs))
    outputs: list[Output] = []
    for port in model.outputs:
        b.begin(port.name, Place(file))
        with scope.reporting(f"output {port.name}"):
            if isinstance(tensor := scope.tensors.get(port.name), tuple):
                raise Error("is sequence", hint=DTYPE_HINT)
            if tensor:
                outputs += ports.export(b, port, tensor)
            elif not scope.faults:
                raise Error("no node makes it")
    return scope, tuple(outputs)


def _refuse_blocked_layout(model: Model) -> None:
    """The size of the blocks is that of the CPU's vectors, which the file does not state."""
    if any(operation.op.startswith("com.microsoft.nchwc.") for operation in model.operations):
        hint = "use the original, or save it with graph_optimization_level=ORT_ENABLE_EXTENDED"
        raise Error("was optimized by ONNX Runtime for one kind of CPU, in the NCHWc layout", hint=hint)


def _needed(model: Model) -> Model:
    """`model` without the nodes that no output depends on, and the inputs that have a value."""
    inputs = tuple(port for port in model.inputs if port.name not in model.constants)
    for ports_of_a_kind in (inputs, model.outputs):
        if len({port.name for port in ports_of_a_kind} - {""}) < len(ports_of_a_kind):
            raise Error("is damaged: an input or output has no name, or that of another")
    return replace(
        model, inputs=inputs, operations=needed(model.operations, (port.name for port in model.outputs))
    )


def _with_ranks(model: Model, data: Shapes) -> Model:
    """An input that has no shape at all takes its data's rank."""
    inputs = (
        replace(port, shape=("",) * len(data[port.name]))
        if port.shape is None and port.name in data
        else port
        for port in model.inputs
    )
    return replace(model, inputs=tuple(inputs))


def _names(graph: Graph, preferred_names: Mapping[str, str]) -> dict[str, str]:
    """Inputs keep their names, then outputs give theirs to the nodes that make them, then the rest choose."""
    names = {value.name: preferred_names[value.name] for value in graph.inputs}
    taken = {*names.values(), *(output.name for output in graph.outputs)}
    for output in graph.outputs:
        if output.value not in names and output.name not in (preferred_names[i.name] for i in graph.inputs):
            names[output.value] = output.name
    for value in graph.nodes + graph.params:
        if value.name not in names:
            preferred = preferred_names[value.name]
            preferred = (
                preferred if preferred.isprintable() and preferred != "__metadata__" else ascii(preferred)
            )
            names[value.name] = fresh_name(f"{preferred}_", taken) if preferred in taken else preferred
            taken.add(names[value.name])
    return names
