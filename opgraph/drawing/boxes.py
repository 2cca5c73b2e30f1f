"""What a picture shows: a box for each input, step and output, and which boxes each one reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opgraph.drawing.times import Profile, microseconds
from opgraph.ir import Graph, Node
from opgraph.ops import OPS, products
from opgraph.ops.record import Op
from opgraph.plan import Plan
from opgraph.sizes import show

Kind = Literal["port", "product", "reduction", "pointwise", "move"]


@dataclass(frozen=True)
class Box:
    """`type` labels the edge that leaves it, `notes` are its tooltip, and `reads` index earlier boxes."""

    kind: Kind
    name: str
    lines: tuple[str, ...] = ()
    type: str = ""
    notes: tuple[str, ...] = ()
    reads: tuple[int, ...] = ()
    bar: float | None = None  # its time, as a share of the slowest kernel's


def plan_boxes(plan: Plan, profile: Profile | None = None) -> list[Box]:
    graph, nodes = plan.graph, plan.graph.producers
    boxes = _Boxes(graph)
    times = _times(profile) if profile else {}
    for step in plan.steps:
        box = _box(graph, step.result, [nodes[name] for name in step.nodes])
        tensor, (timed, bar) = plan.tensors[step.result], times.get(step.result, ((), None))
        notes = (*box.notes, f"ends because {step.cut}")
        type = f"{tensor.dtype}{show(tensor.shape)}"
        boxes.add(replace(box, lines=box.lines + timed, type=type, notes=notes, bar=bar), step.reads)
    return boxes.with_outputs((port.name, port.tensor) for port in plan.outputs)


def graph_boxes(graph: Graph) -> list[Box]:
    """A pipe's inner values, such as `y~1`, share the box of the node that they lead to."""
    readers, boxes = graph.readers(), _Boxes(graph)
    pipes: dict[str, list[Node]] = {}
    for node in graph.nodes:
        pipe = pipes.pop(node.reads[0], []) if node.reads else []
        pipe.append(node)
        if "~" in node.name and [_first_read(reader) for reader in readers[node.name]] == [node.name]:
            pipes[node.name] = pipe
        else:
            boxes.add(_box(graph, node.name, pipe, " |> "), [name for each in pipe for name in each.reads])
    return boxes.with_outputs((output.name, output.value) for output in graph.outputs)


class _Boxes:
    """Boxes in order, from a graph's inputs on. Constants get none."""

    def __init__(self, graph: Graph) -> None:
        self._boxes: list[Box] = []
        self._index: dict[str, int] = {}
        for value in graph.inputs:
            type = graph.types[value.name]
            label, notes = f"{type.dtype}{show(type.shape)}", (f"input {value.name}: {value.type}",)
            self.add(Box("port", value.name, type=label, notes=notes), ())

    def add(self, box: Box, reads: Iterable[str]) -> None:
        self._boxes.append(replace(box, reads=self._find(reads)))
        self._index[box.name] = len(self._boxes) - 1

    def with_outputs(self, outputs: Iterable[tuple[str, str]]) -> list[Box]:
        ends = [Box("port", name, notes=(f"output {name}",), reads=self._find([v])) for name, v in outputs]
        return self._boxes + ends

    def _find(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(self._index[name] for name in dict.fromkeys(names) if name in self._index)


def _first_read(reader: object) -> str | None:
    return reader.reads[0] if isinstance(reader, Node) else None


def _box(graph: Graph, name: str, nodes: Sequence[Node], joint: str = " + ") -> Box:
    if not nodes:
        return Box("move", name, ("copy",), notes=(name,))
    result, inner = nodes[-1].name, {node.name for node in nodes}
    type, ops = graph.types[result], joint.join(_op(graph, node) for node in nodes)
    operands = dict.fromkeys(read for node in nodes for read in node.reads if read not in inner)
    notes = (f"{name}: {type}", ops, *(f"reads {read}: {graph.types[read]}" for read in operands))
    return Box(
        _kind([OPS[node.op] for node in nodes]), name, (ops,), f"{type.dtype}{show(type.shape)}", notes
    )


def _kind(ops: Sequence[Op]) -> Kind:
    """That of the op which is likely to cost the most."""
    if heads := [op for op in ops if op.fusion == "head"]:
        return "product" if any(op in products.OPS for op in heads) else "reduction"
    return "move" if all(op.fusion == "moves" for op in ops) else "pointwise"


def _op(graph: Graph, node: Node) -> str:
    """The op, with its window, stride and groups: `conv 3×3 /2 g32`."""
    settings = graph.settings[node.name]
    is_conv = node.op in ("conv", "conv_transpose")
    window = graph.types[node.reads[1]].shape[2:] if is_conv else settings.get("window") or ()
    stride, groups = settings.get("stride") or (1,), settings.get("groups", 1)
    words = [node.op, "×".join(map(str, window))]
    if set(stride) != {1}:
        words.append("/" + "×".join(map(str, stride if len(set(stride)) > 1 else stride[:1])))
    return " ".join(filter(None, [*words, f"g{groups}" * (groups != 1)]))


def _times(profile: Profile) -> Mapping[str, tuple[tuple[str, ...], float | None]]:
    """Each step's lines and bar. A kernel that spans steps gives its time at the first."""
    seconds = [kernel.seconds for kernel in profile.kernels]
    total, slowest = sum(seconds) or 1, max(seconds, default=0) or 1
    times: dict[str, tuple[tuple[str, ...], float | None]] = {}
    for kernel in profile.kernels:
        line = f"{microseconds(kernel.seconds)}, {kernel.seconds / total:.1%}, {kernel.name}"
        times |= dict.fromkeys(kernel.steps[:1], ((line,), kernel.seconds / slowest))
        times |= dict.fromkeys(kernel.steps[1:], ((f"in the kernel of {kernel.steps[0]}",), None))
    return times
