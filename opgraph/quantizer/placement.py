"""Decides what is stored in 8 bits: which products, and which values between their steps."""

from __future__ import annotations

from dataclasses import dataclass

from opgraph.ir import Graph, Node, Output
from opgraph.lowering.fusion import fuse
from opgraph.sizes import evaluate, product
from opgraph.types import FLOATS

PRODUCTS = ("conv", "conv_transpose", "linear", "matmul")
MEANS = ("avg_pool", "global_avg_pool")
_KEEPERS = ("max_pool", "flatten", "reshape", "transpose", "concat")


@dataclass(frozen=True)
class Family:
    """Values on one grid: `sources` are rounded to it, and the rest follow by ops that keep a grid.

    Those ops commute with saturation, so the grid need only fit the `sinks`, which other ops read.
    """

    members: tuple[str, ...]
    sources: tuple[str, ...]
    sinks: tuple[str, ...]
    symmetric: bool


@dataclass(frozen=True)
class Placement:
    """`weights` gives, for a product's name and operand index, the axis of that constant's scales.

    `inside` holds the nodes whose step runs one of `products`, or leads to one.
    """

    products: tuple[Node, ...]
    weights: dict[tuple[str, int], int | None]
    families: tuple[Family, ...]
    inside: frozenset[str]


def place(graph: Graph) -> Placement:
    params, readers = graph.arrays(), graph.readers()
    products = {node.name: node for node in graph.nodes if _can_be_int8(graph, node)}
    weights = {
        (node.name, index): _channel_axis(graph, node, index)
        for node in products.values()
        for index, name in enumerate(node.reads)
        if name in params and _is_float(graph, name)
    }

    inside: set[str] = set()
    heads: dict[str, Node | None] = {}  # by the step's result
    for group in reversed(fuse(graph)):
        result = group.nodes[-1].name
        heads[result] = group.head
        leads = any(isinstance(reader, Node) and reader.name in inside for reader in readers[result])
        if leads or (group.head and group.head.name in products):
            inside.update(node.name for node in group.nodes)

    keepers: dict[str, Node] = {}
    made = {node.name for node in graph.nodes}
    for node in graph.nodes:
        lone_relu = node.op == "relu" and all(n in heads or n in keepers or n not in made for n in node.reads)
        if (node.op in _KEEPERS or lone_relu) and all(_is_float(graph, name) for name in node.reads):
            keepers[node.name] = node

    def uses(name: str) -> list[Node | Output]:
        return [r for r in readers[name] if isinstance(r, Output) or r.name not in keepers]

    families: list[Family] = []
    rounded: set[str] = set()
    for members in _connected(graph, keepers):
        sources = [name for name in members if name not in keepers]
        users = [(name, user) for name in members for user in uses(name) if isinstance(user, Node)]
        operands = [(name, user) for name, user in users if user.name in products and name not in params]
        summed = all(
            head and (head.name in products or (head.op in MEANS and head.reads[0] in rounded))
            for head in map(heads.get, sources)
        )
        # Logits and divisors need more than 8 bits, and so does whatever no product follows.
        delicate = any(u.op == "softmax" or (u.op == "div" and u.operands[1] == name) for name, u in users)
        if operands or (summed and not delicate and any(user.name in inside for _, user in users)):
            sinks = tuple(name for name in members if uses(name) and name not in params)
            # A zero point on a product's second operand would cost a pass over the first.
            symmetric = any(user.reads[1] == name for name, user in operands)
            families.append(Family(tuple(members), tuple(sources), sinks, symmetric))
            rounded.update(members)
    return Placement(tuple(products.values()), weights, tuple(families), frozenset(inside))


def _is_float(graph: Graph, name: str) -> bool:
    return graph.types[name].dtype in FLOATS


def _can_be_int8(graph: Graph, node: Node) -> bool:
    """Whether `node` is a product with a float operand, whose sum fits 32 bits once both have 8."""
    if node.op not in PRODUCTS or not any(_is_float(graph, name) for name in node.reads):
        return False
    reach = 1
    for index, name in enumerate(node.reads):
        type = graph.types[name]
        if _is_float(graph, name):
            reach *= 128 if index and name != node.reads[0] else 255
        elif type.dtype in ("i8", "u8") and type.axis in (
            None,
            _channel_axis(graph, node, 1) if index else None,
        ):
            reach *= 255
        else:
            return False
    x, w = (graph.types[name].shape for name in node.reads)
    terms = {"conv": product(w[1:]), "conv_transpose": w[0] * product(w[2:])}.get(node.op, x[-1])
    return evaluate(terms, graph.dims) * reach < 2**31


def _channel_axis(graph: Graph, node: Node, index: int) -> int | None:
    """The axis of an operand that runs along the result's channels."""
    rank = graph.types[node.reads[index]].rank
    if node.op == "matmul":
        return rank - 2 + index if rank > 1 else None
    return int(node.op == "conv_transpose") if index else None


def _connected(graph: Graph, keepers: dict[str, Node]) -> list[list[str]]:
    """The float values, in the sets that `keepers` join, each in the order of the graph."""
    names = [value.name for value in graph.inputs + graph.params + graph.nodes]
    links = [(node.name, name) for node in keepers.values() for name in node.reads]
    return components([name for name in names if _is_float(graph, name)], links)


def components(names: list[str], links: list[tuple[str, str]]) -> list[list[str]]:
    """`names`, split into the sets that `links` join. Order is kept, within sets and between them."""
    parent = {name: name for name in names}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for first, second in links:
        parent[root(first)] = root(second)
    sets: dict[str, list[str]] = {}
    for name in names:
        sets.setdefault(root(name), []).append(name)
    return list(sets.values())
