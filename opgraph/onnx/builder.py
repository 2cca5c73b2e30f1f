"""The graph under construction. Each node is checked as it is added, so rules can ask for types."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from opgraph.check import check, conditions_of
from opgraph.errors import Error, Place
from opgraph.ir import Graph, Input, Node, Output, Param
from opgraph.onnx.free_sizes import FreeSizes
from opgraph.onnx.tensors import (
    COUNT,
    Count,
    Known,
    NeedsNumbers,
    Order,
    Tensor,
    Value,
    counts_in,
    inverse,
    numeric,
)
from opgraph.passes.fold_constants import fold_constants
from opgraph.sizes import (
    Condition,
    Shape,
    Size,
    concrete,
    evaluate,
    map_sizes,
    named,
    names_in,
    names_within,
    substitute,
)
from opgraph.syntax.spelling import shortest_f32
from opgraph.types import DTYPES, FLOATS, TensorType, grid_params, to_real

MAX_FOLDED = 2**28  # elements of all constants that are computed, beyond a few copies of the model's own
MAX_UNROLLED = 2**15  # nodes of all loops and recurrent layers, counted once for each trip

Rewrite: TypeAlias = Callable[["Builder", Node], str]  # names a new node, or a value that stands for it


class TooLarge(Error):
    """Constants or loops would pass their limits."""


class Builder:
    """Values have numbers for names until the end. `preferred_names` has the names to give them then."""

    def __init__(
        self, opset: int, free_sizes: FreeSizes, elements: int, simplify: Rewrite, guard: Rewrite
    ) -> None:
        self.opset = opset
        self.free_sizes = free_sizes
        self.dims = ChainMap({}, free_sizes.defaults)  # counts go in the first
        self.counts: dict[str, Count] = {}
        self.aliases: dict[str, str] = {}  # the value behind each name that gives it another shape
        self.inputs: dict[str, Input] = {}
        self.params: dict[str, Param] = {}
        self.nodes: dict[str, Node] = {}
        self.types: dict[str, TensorType] = {}
        self.settings: dict[str, Mapping[str, Any]] = {}
        self.unfused: dict[str, str] = {}  # by an attention's softmax: why that is still needed, if it is
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.preferred_names: dict[str, str] = {}
        self.whole: set[str] = set()  # roundings to i32 of numbers that were whole already
        self.unscaled: set[str] = set()  # values that were read as plain numbers, and must stay so
        self._subject, self._count, self._place = "", 0, Place("")
        self._budget = MAX_FOLDED + 8 * elements
        self._unrolled = 0
        self._stand_ins: set[str] = set()
        self._unvarying: set[str] = set()
        self._sized: dict[str, set[str]] = {}  # the names, for values that follow from named sizes alone
        self._copies: dict[str, list[str]] = defaultdict(list)
        self._transposes: dict[Value, str] = {}
        self._results: dict[str, str] = {}  # by the text of a call
        self._folded: dict[str, np.ndarray | None] = {}
        self._simplify: Rewrite | None = simplify
        self._guard = guard

    def begin(self, tensor: str, place: Place) -> None:
        """What is added from now on is part of making the ONNX tensor `tensor`, and is named after it."""
        self._subject, self._count, self._place = tensor, 0, place

    def spend(self, elements: int) -> None:
        """Called before a constant is computed: a few bytes of a file can ask for any size."""
        if elements > self._budget:
            raise TooLarge(f"makes a constant of {elements} elements, past the limit of {MAX_FOLDED} in all")
        self._budget -= elements

    def unroll(self, nodes: int) -> None:
        """Called before the nodes of a loop's trips are added."""
        self._unrolled += nodes
        if self._unrolled > MAX_UNROLLED:
            raise TooLarge(f"is too long to unroll: a model's loops may come to {MAX_UNROLLED} nodes in all")

    def prefer(self, left: Size, relation: Literal["==", ">="], right: Size) -> bool:
        """Moves the defaults of free sizes so that this holds, if they can move. Says whether it holds."""
        condition = Condition(left, relation, right, "is broken")
        if counts_in(left, right):
            return left == right
        return not condition.fault({}) if not names_in(left, right) else self.free_sizes.fit([condition])

    def truncated(self, top: Size, bottom: Size) -> Size:
        """`top / bottom`, rounded toward 0."""
        return self.free_sizes.signs.truncated(top, bottom, self.dims)

    def same_size(self, left: Size, right: Size) -> bool:
        """Whether two sizes are equal. Named ones are made so, and the next import has them as one."""
        condition = Condition(left, "==", right, "is broken")
        if isinstance(left - right, int) or counts_in(left, right) or not self.free_sizes.fit([condition]):
            return left == right
        self.free_sizes.record([condition])
        raise NeedsNumbers(left - right)

    def input(self, preferred: str, type: TensorType) -> str:
        name = self._name(preferred)
        self.inputs[name] = Input(name, type)
        self.types[name] = replace(type, layout=None)
        return name

    def stand_in(self, preferred: str, type: TensorType) -> str:
        """An input in the place of a refused node's result."""
        self._stand_ins.add(name := self.input(preferred, type))
        return name

    def count(self, value: str, capacity: Size) -> Size:
        """The named size that the i64 scalar `value` is when the graph runs."""
        count = Count(value, capacity)
        name = next((name for name, old in self.counts.items() if old == count), None)
        if not name:
            name = f"{COUNT}{len(self.counts) + 1}"
            self.counts[name], self.dims[name] = count, max(evaluate(capacity, self.dims), 2)
        return named(name)

    def alias(self, value: str, shape: Shape) -> str:
        """A name for `value` in a shape that is its own once each count is its capacity."""
        value = self.aliases.get(value, value)
        if shape == self.types[value].shape:
            return value
        if not (name := self._results.get(key := repr((value, shape)))):
            name = self._results[key] = self._name(self.preferred_names[value])
            self.aliases[name], self.types[name] = value, replace(self.types[value], shape=shape)
        return name

    def param(self, known: Known, **grid: Any) -> str:
        """A param that holds `known`: the same one each time, if the type is the same."""
        array = numeric(known.array)
        if (dtype := Known(array).dtype) not in DTYPES:
            raise Error(f"reads {known.name or 'a constant'}, which is {dtype}", hint=DTYPE_HINT)
        type = TensorType(dtype, array.shape, **grid)
        for name in self._copies[known.name] if known.name else ():
            if self.params[name].type == type and np.array_equal(self.params[name].data, array):  # type: ignore[arg-type]
                return name
        name = self._name(known.name or f"{self._subject}.constant")
        self.params[name] = Param(name, type, data=np.array(array, order="C"))
        self.types[name] = type
        self._unvarying.add(name)
        self._copies[known.name].append(name)
        return name

    def emit(self, op: str, *operands: str | float, **attributes: Any) -> str:
        """Adds a node, and names it or a plainer value that equals it. Attributes of None are left out."""
        given = {key: value for key, value in attributes.items() if value is not None}
        node = Node("result", op, operands, given)
        type, settings = self._checked(node)
        self._count += 1
        name = self._name(f"{self._subject}~{self._count}")
        names = names_within(tuple(given.values())).union(*(self._sized.get(o, ()) for o in node.reads))
        follows = all(read in self._unvarying or read in self._sized for read in node.reads)
        if names and follows and not names & self.counts.keys():
            self._sized[name] = names
        elif not names and self._unvarying.issuperset(node.reads):
            self.spend(math.prod(concrete(type.shape, self.dims)))
            self._unvarying.add(name)
        self.nodes[name], self.types[name] = replace(node, name=name, place=self._place), type
        for operand in node.reads:
            self.readers[operand].append(self.nodes[name])
        self.settings[name] = settings
        result = self._guard(self, self.nodes[name])
        if self._simplify and result == name:
            result = self._simplify(self, self.nodes[name])
        self._results.setdefault(repr((op, operands, given)), result)
        return result

    def shared(self, op: str, *operands: str | float, **attributes: Any) -> str:
        """As `emit`, unless that very call was made before."""
        given = {key: value for key, value in attributes.items() if value is not None}
        return self._results.get(repr((op, operands, given))) or self.emit(op, *operands, **given)

    @contextmanager
    def as_written(self) -> Iterator[None]:
        """Nodes that are added meanwhile are not simplified."""
        simplify, self._simplify = self._simplify, None
        try:
            yield
        finally:
            self._simplify = simplify

    def compute(self, op: str, *operands: str | float, **attributes: Any) -> str:
        """As `emit`, but dequantizes first if the op cannot take the operands' scales."""
        try:
            return self.emit(op, *operands, **attributes)
        except Error:
            scaled = {o for o in operands if isinstance(o, str) and self.types[o].scale is not None}
            if not scaled:
                raise
        wide = (self.emit("dequantize", o) if o in scaled else o for o in operands)
        return self.emit(op, *wide, **attributes)

    def shape(self, tensor: Tensor) -> Shape:
        if isinstance(tensor, Known):
            return tensor.array.shape
        shape = self.types[tensor.name].shape
        return tuple(shape[axis] for axis in tensor.order) if tensor.order else shape

    def rank(self, tensor: Tensor) -> int:
        return len(self.shape(tensor))

    def value(self, tensor: Tensor) -> Value:
        return tensor if isinstance(tensor, Value) else Value(self.param(tensor), tensor.dtype)

    def operand(self, tensor: Tensor, order: Order | None = None) -> str:
        """The name of a value that is `tensor` once transposed by `order`, a scalar aside."""
        if order and 0 < self.rank(tensor) < len(order):
            shape = (1,) * (len(order) - self.rank(tensor)) + self.shape(tensor)
            if isinstance(tensor, Known):
                tensor = replace(tensor, array=tensor.array.reshape(concrete(shape, {})))
            else:
                tensor = Value(self.compute("reshape", self.operand(tensor), shape=shape), tensor.dtype)
        if order and self.rank(tensor):
            tensor = self.transposed(tensor, inverse(order))
        value = self.value(tensor)
        if value.order and value not in self._transposes:
            self._transposes[value] = self.emit("transpose", value.name, order=value.order)
        return self._transposes.get(value, value.name)

    def aligned(self, tensors: Sequence[Tensor]) -> Order | None:
        """The order in which an op that does not mind can take `tensors` with the least moving."""
        rank = max(map(self.rank, tensors))
        made = (t for t in tensors if isinstance(t, Value) and not self.is_constant(t))
        plain = [t.name for t in made if not t.order and self.rank(t) == rank]
        # Tokens that came from a conv are turned once, not before each layer, and scores not at all.
        if plain and (rank == 3 or any(map(self._follows_matmul, plain))):
            return None
        return next((t.order for t in tensors if isinstance(t, Value) and len(t.order or ()) == rank), None)

    def _follows_matmul(self, name: str) -> bool:
        while (node := self.nodes.get(name)) and node.op in ("add", "mul", "div", "where", "cast"):
            name = node.reads[-1 if node.op == "where" else 0]
        return node is not None and node.op == "matmul"

    def transposed(self, tensor: Tensor, order: Order) -> Tensor:
        if isinstance(tensor, Known):
            return replace(tensor, array=tensor.array.transpose(order))
        if sorted(order) != list(range(self.rank(tensor))):
            raise Error(f"{list(order)} must name each of {self.rank(tensor)} axes once")
        order = tuple(tensor.order[axis] for axis in order) if tensor.order else order
        return replace(tensor, order=None if list(order) == sorted(order) else order)

    def known(self, tensor: Tensor | None) -> np.ndarray | None:
        """The tensor's numbers, if they are known now."""
        if isinstance(tensor, Known):
            return numeric(tensor.array)
        if tensor is None or tensor.dtype not in FLOATS or tensor.name not in self.params:
            return None
        type = self.types[tensor.name]
        arrays = self.arrays(tensor.name, type.scale, type.zero_point)
        real = to_real(arrays[tensor.name], type, arrays).astype(DTYPES[tensor.dtype])
        return real.transpose(tensor.order) if tensor.order else real

    def is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Known) or tensor.name in self._unvarying

    def is_sized(self, tensor: Tensor) -> bool:
        """Whether it is a value that follows from named sizes alone."""
        return isinstance(tensor, Value) and tensor.name in self._sized

    def refuse_sized(self, tensors: Sequence[Tensor]) -> None:
        """Raises `NeedsNumbers` if the tensors would all be constants, were some named sizes numbers."""
        varying = [t.name for t in tensors if not self.is_constant(t)]
        if varying and all(name in self._sized for name in varying):
            raise NeedsNumbers(*(named(size) for name in varying for size in self._sized[name]))

    def constant(self, tensor: Tensor, role: str) -> np.ndarray:
        """The numbers of an operand that cannot wait until the graph runs."""
        if (array := self.known(tensor)) is not None:
            return array
        assert isinstance(tensor, Value)
        self.refuse_sized([tensor])
        arrays = self._computed(tensor.name) if self.is_constant(tensor) else {}
        if tensor.name not in arrays:
            bindable = tensor.name in self.inputs.keys() - self._stand_ins
            hint = "--weights, or weights=, binds an input to a constant" * bindable
            raise Error(
                f"{role} must be a constant, and {self.preferred_names[tensor.name]} is not",
                hint=hint or None,
            )
        array = arrays[tensor.name]
        if tensor.dtype in FLOATS:
            array = to_real(array, self.types[tensor.name], arrays).astype(DTYPES[tensor.dtype])
        return array.transpose(tensor.order) if tensor.order else array

    def computed(self, name: str) -> np.ndarray | None:
        """The stored values of `name`, if neither an input nor a named size bears on them."""
        if name in self.params:
            return self.params[name].data
        if name in self._unvarying and name not in self._folded:
            self._folded[name] = self._computed(name).get(name)
        return self._folded.get(name)

    def integers(self, tensor: Tensor, role: str) -> tuple[int, ...]:
        array = self.constant(tensor, role)
        if array.size and array.dtype.kind not in "iu":
            raise Error(f"{role} must be whole numbers, not {array.dtype}")
        return tuple(array.ravel().tolist())

    def sizes(self, tensor: Tensor, role: str) -> tuple[Size, ...]:
        if isinstance(tensor, Known) and tensor.array.dtype == object:
            return tuple(tensor.array.flat)
        return self.integers(tensor, role)

    def number(self, tensor: Tensor, role: str) -> float:
        array = self.constant(tensor, role)
        if array.size != 1:
            raise Error(f"{role} must be one number, not {array.size}")
        value = float(array.ravel()[0])
        return shortest_f32(value) if array.dtype == np.float32 else value

    def arrays(self, *names: object) -> dict[str, np.ndarray]:
        """The data of those of `names` that name params."""
        params = (self.params[name] for name in names if isinstance(name, str) and name in self.params)
        return {param.name: param.data for param in params if param.data is not None}

    def retype(self, name: str, **grid: Any) -> None:
        """Gives an input another scale, which the values made from it so far inherit."""
        self.inputs[name] = Input(name, replace(self.inputs[name].type, **grid))
        self.types[name] = replace(self.types[name], **grid)
        for node in self.nodes.values():
            self.types[node.name], self.settings[node.name] = self._checked(node)

    def _computed(self, name: str) -> dict[str, np.ndarray]:
        """The data of a value that no input bears on, and of those that it is made from."""
        needed = {name}
        for node in reversed(self.nodes.values()):
            needed.update(node.reads if node.name in needed else ())
        needed |= grid_params(self.types[value] for value in needed)
        params = tuple(param for param in self.params.values() if param.name in needed)
        nodes = tuple(node for node in self.nodes.values() if node.name in needed)
        return fold_constants(check(Graph("", self.dims, (), params, nodes, (Output(name, name),)))).arrays()

    def _name(self, preferred: str) -> str:
        name = f"%{len(self.preferred_names)}"
        self.preferred_names[name] = preferred
        return name

    def _checked(self, node: Node) -> tuple[TensorType, Mapping[str, Any]]:
        types = {name: self.types[name] for name in node.reads}
        named = [name for type in types.values() for name in (type.scale, type.zero_point)]
        grids = self.arrays(*named, *node.attributes.values())
        inputs = tuple(Input(name, type) for name, type in types.items() if name not in grids)
        if node.op == "bias" and not node.attributes:  # its axis comes from the op before it
            after_conv = self.nodes[node.reads[0]].op.startswith("conv")
            node = replace(node, attributes={"axis": 1 if after_conv else -1})
        params, outputs = tuple(self.params[name] for name in grids), (Output(node.name, node.name),)
        graph = Graph("", self.dims, inputs, params, (node,), outputs)
        try:
            graph = check(graph)
        except Error as error:
            conditions = _without_counts(conditions_of(graph))
            if not self.free_sizes.fit(conditions):
                if not (guessed := sorted(self.free_sizes.give_up_on(conditions))):
                    raise
                values = ", ".join(f"{name}={self.dims[name]}" for name in guessed)
                hint = f"this is with {values}, and no other default was found to fit: try --dim or dims="
                raise Error(error.diagnostics[0].message, hint=hint) from None
            graph = self._checked_again(graph)
        self.free_sizes.record(_without_counts(graph.conditions), tentative=node.op == "slice")
        return graph.types[node.name], graph.settings[node.name]

    def _checked_again(self, graph: Graph) -> Graph:
        """A node may be sound for numbers and not for names, as where a size's formula grows too long."""
        try:
            return check(graph)
        except Error as error:
            (node,), shapes = graph.nodes, tuple(value.type.shape for value in graph.inputs)
            names = names_within((*shapes, *node.attributes.values())) - self.counts.keys()
            if not names:
                raise
            number = partial(substitute, values={name: self.dims[name] for name in names})
            given = {key: map_sizes(value, number) for key, value in node.attributes.items()}
            inputs = tuple(
                replace(value, type=replace(value.type, shape=map_sizes(value.type.shape, number)))
                for value in graph.inputs
            )
            try:
                check(replace(graph, inputs=inputs, nodes=(replace(node, attributes=given),)))
            except Error:
                raise error from None
            raise NeedsNumbers(*map(named, names)) from None


def _without_counts(conditions: Iterable[Condition]) -> list[Condition]:
    """Nothing can be checked of a count. Where it is too small for an op, the model fails in any runtime."""
    kept = []
    for condition in conditions:
        if not counts_in(condition.left, condition.right):
            kept.append(condition)
        elif condition.relation == "==":
            raise Error("needs a size that depends on the data to equal another size")
    return kept


DTYPE_HINT = f"opgraph computes on {', '.join(DTYPES)}"
