"""Computes a node of constants with ONNX's own reference implementation, for ops that no rule takes."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from opgraph.errors import Error
from opgraph.onnx.loops import Unroller
from opgraph.onnx.model import Branch, Operation, numpy_type

MAX_SHAPE_DATA = 1024  # elements of an operand whose values may decide the result's shape
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
TRIP_COST = 2**13  # elements that a loop is charged for each node that it runs, so that every loop ends
_ROWS_BEFORE_13 = ("Hardmax", "LogSoftmax", "Softmax")


def can_evaluate(operation: Operation, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX defines the op, and its results depend on its operands alone."""
    domain, _, op = operation.op.rpartition(".")
    pure = not op.startswith(_RANDOM) and op != "SequenceMap"
    return pure and domain in opsets and op.isascii() and onnx.defs.has(op, domain)


def evaluate(
    operation: Operation, operands: Mapping[str, Any], opsets: Mapping[str, int], spend: Callable[[int], None]
) -> dict[str, Any]:
    """The results by name: arrays, or lists of them for a sequence.

    `spend` is told how many elements they have, and beforehand unless the operands' values decide that.
    """
    with _blaming_the_node(operation), warnings.catch_warnings(action="ignore"):
        return _evaluate(operation, dict(operands), dict(opsets), spend)


def result_types(
    operation: Operation,
    types: Mapping[str, onnx.TypeProto],
    operands: Mapping[str, Any],
    opsets: Mapping[str, int],
) -> dict[str, onnx.TypeProto]:
    """What ONNX infers from the operands' `types`, and from the values of those in `operands`."""
    node = node_of(operation)
    if "Conv" in node.op_type:  # onnx 1.19 crashes on weights of another rank
        both = (types.get(name) for name in node.input[:: 3 if node.op_type == "QLinearConv" else 1][:2])
        if len({len(type.tensor_type.shape.dim) if type else None for type in both}) > 1:
            raise Error("its weights and its image have different ranks")
    small = {
        name: onnx.numpy_helper.from_array(x, name)
        for name, x in operands.items()
        if isinstance(x, np.ndarray) and x.size <= MAX_SHAPE_DATA
    }
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    with _blaming_the_node(operation):
        schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        return onnx.shape_inference.infer_node_outputs(schema, node, dict(types), small, None, imports)


@contextmanager
def _blaming_the_node(operation: Operation) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the reference implementation has no narrower class
        logging.getLogger("opgraph").debug("%r could not be computed", operation.name, exc_info=True)
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise Error(f"cannot be computed from its constants: {reason}") from None


def _evaluate(
    operation: Operation, operands: dict[str, Any], opsets: dict[str, int], spend: Callable[[int], None]
) -> dict[str, Any]:
    from onnx.reference import ReferenceEvaluator

    if operation.op == "If":
        branch = operation.attributes["then_branch" if operands[operation.inputs[0]] else "else_branch"]
        return dict(zip(operation.outputs, _branch_results(branch, operands, opsets, spend), strict=True))
    if operation.op in ("Loop", "Scan"):
        return dict(zip(operation.outputs, _unrolled(operation, operands, opsets, spend), strict=True))
    if operation.op == "Scatter":  # the reference has it only under its later name
        operation, opsets = replace(operation, op="ScatterElements"), opsets | {"": 11}
    node = node_of(operation)
    types = {name: _type_of(value) for name, value in operands.items()}
    inferred = result_types(operation, types, operands, opsets)
    shapes = {name: shape for name, type in inferred.items() if (shape := _shape_of(type)) is not None}
    spend(sum(map(math.prod, shapes.values())))

    rows = node.op_type in _ROWS_BEFORE_13 and opsets[""] < 13
    if rows:  # the reference has only the later meaning, of one axis
        x = operands[node.input[0]]
        operands = {node.input[0]: x.reshape(math.prod(x.shape[: operation.attributes.get("axis", 1)]), -1)}
        node = onnx.helper.make_node(node.op_type, node.input, node.output, axis=1)
    inputs = [onnx.helper.make_value_info(name, type) for name, type in types.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], "constants", inputs, outputs)
    # Some of the reference's ops write into their operands.
    copies = {name: list(x) if isinstance(x, list) else np.array(x) for name, x in operands.items()}
    values = ReferenceEvaluator(graph, opsets=opsets).run(None, copies)

    results: dict[str, Any] = {}
    for name, value in zip((output.name for output in outputs), values, strict=True):
        if isinstance(value, list):
            spend(sum(part.size for part in value))
            results[name] = value
            continue
        element = inferred[name].tensor_type.elem_type if name in inferred else 0
        array = np.asarray(value, numpy_type(element) if element else None)
        if array.dtype.kind in "OSU":
            raise Error("gives strings or an empty optional, which are not supported")
        spend(0 if name in shapes else array.size)
        results[name] = array.reshape(shapes[name]) if rows else array
    return results


def _branch_results(
    branch: Branch, outside: Mapping[str, Any], opsets: dict[str, int], spend: Callable[[int], None]
) -> list[Any]:
    """Node by node, so that each is held to the limit."""
    values = {**outside, **branch.constants}
    for operation in branch.operations:
        if not can_evaluate(operation, opsets):
            raise Error(f"its branch has a {operation.op}, which is not supported")
        values |= _evaluate(operation, {n: values[n] for n in operation.inputs if n}, opsets, spend)
    return [values[name] for name in branch.outputs]


def _unrolled(
    loop: Operation, operands: Mapping[str, Any], opsets: dict[str, int], spend: Callable[[int], None]
) -> list[Any]:
    def trip(body: Branch, arguments: list[Any]) -> list[Any]:
        try:
            spend(TRIP_COST * (1 + len(body.operations)))
        except Error:
            raise Error("runs too long to be computed on import") from None
        arrays = (x if isinstance(x, list) else np.asarray(x) for x in arguments)
        given = dict(zip(body.inputs, arrays, strict=True))
        return _branch_results(body, {**operands, **given}, opsets, spend)

    def stacked(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
        spend(sum(part.size for part in parts))
        return np.stack(parts, axis)

    def unbound(x: np.ndarray, axis: int) -> Any:
        return np.moveaxis(x, axis, 0)

    unroller = Unroller(trip, np.asarray, lambda x, _: x.item(), unbound, stacked)
    return unroller.results(loop, [operands.get(name) for name in loop.inputs], opsets[""])


def node_of(operation: Operation, *, graphs: bool = False) -> onnx.NodeProto:
    """Tensors among the attributes are those that were read already, so the reference opens no file."""
    domain, _, op = operation.op.rpartition(".")
    node = onnx.helper.make_node(op, operation.inputs, operation.outputs, domain=domain)
    for attribute in operation.source.attribute if operation.source and operation.attributes else ():
        if attribute.name not in operation.attributes:
            continue
        value = operation.attributes[attribute.name]
        if isinstance(value, np.ndarray):
            attribute = onnx.helper.make_attribute(attribute.name, onnx.numpy_helper.from_array(value))
        elif value is None or (isinstance(value, Branch) and not graphs):
            raise Error(f"the attribute {attribute.name} is not supported")
        node.attribute.append(attribute)
    return node


def _type_of(value: np.ndarray | list[np.ndarray]) -> onnx.TypeProto:
    if isinstance(value, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("f4"))
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _shape_of(type: onnx.TypeProto) -> tuple[int, ...] | None:
    sizes = type.tensor_type.shape.dim
    known = type.tensor_type.HasField("shape") and all(size.HasField("dim_value") for size in sizes)
    return tuple(max(size.dim_value, 0) for size in sizes) if known else None
