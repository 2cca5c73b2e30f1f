"""The graph's inputs and outputs: their named sizes, and which of them are channels-last."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from opgraph.errors import Error
from opgraph.ir import Output, fresh_name
from opgraph.onnx.builder import DTYPE_HINT, Builder
from opgraph.onnx.model import Model, Operation, Port
from opgraph.onnx.rules import pointwise
from opgraph.onnx.tensors import CHANNELS_LAST, Tensor, Value, writable
from opgraph.sizes import named
from opgraph.syntax.spelling import is_bare
from opgraph.types import DTYPES, FLOATS, TensorType

_MADE_UP = re.compile(r"|unk__\d+|None|\?|-1|s\d+")  # what exporters call a size that has no name
_KEEPS_AXES = {*pointwise.RULES, "QuantizeLinear", "DequantizeLinear", "Pad", "Slice", "Concat"}


def free_sizes(model: Model, nhwc: Container[str]) -> tuple[dict[tuple[str, int], str], dict[str, int]]:
    """The name of each free size, by input and axis, and each name's default. A free batch size is N."""
    names: dict[tuple[str, int], str] = {}
    by_label: dict[str, str] = {}
    defaults: dict[str, int] = {}
    for port in model.inputs:
        rank = len(port.shape or ())
        letters = "NHWC" if port.name in nhwc else {3: "NTC", 4: "NCHW", 5: "NCDHW"}.get(rank, "NT")
        for axis, label in enumerate(port.shape or ()):
            if isinstance(label, int):
                continue
            made_up, ours = _MADE_UP.fullmatch(label), label in model.default_sizes
            if label in by_label:
                name = by_label[label]
            elif not axis and not ours and (made_up or "N" not in defaults):
                name = "N"
            else:
                name = fresh_name(
                    label if is_bare(label) and not made_up else letters[axis : axis + 1] or "S", defaults
                )
            if label not in ("", "None", "?", "-1"):
                by_label[label] = name
            names[port.name, axis] = name
            usual = {4: 224, 5: 32}.get(rank, 128) if axis else 1
            defaults.setdefault(name, model.default_sizes.get(label, usual))
    return names, defaults


def channels_last_inputs(model: Model) -> set[str]:
    """The images that the model turns from [N, H, W, C] to [N, C, H, W] before any op needs their axes."""
    readers = defaultdict(list)
    for operation in model.operations:
        for name in operation.inputs:
            readers[name].append(operation)

    def turns(operation: Operation, port: Port) -> bool:
        if operation.op == "Reshape" and port.shape and port.shape[3] == 1:  # tf2onnx's way with one channel
            shape = model.constants.get(operation.inputs[-1])
            return shape is not None and shape.ravel().tolist()[1:] == [1, *port.shape[1:3]]
        perm = operation.attributes.get("perm")
        return operation.op == "Transpose" and isinstance(perm, tuple) and perm == (0, 3, 1, 2)

    def is_turned(port: Port) -> bool:
        seen, waiting = {port.name}, [port.name]
        for name in waiting:
            for operation in readers[name]:
                if turns(operation, port):
                    return True
                if operation.op in _KEEPS_AXES:
                    waiting += [made for made in operation.outputs if made not in seen]
                    seen.update(operation.outputs)
        return False

    return {port.name for port in model.inputs if len(port.shape or ()) == 4 and is_turned(port)}


def declare(
    b: Builder, port: Port, names: dict[tuple[str, int], str], fixed: Container[str], nhwc: bool
) -> Value:
    if port.dtype not in DTYPES:
        hint = f"{DTYPE_HINT}; --weights, or weights=, binds an input to a constant"
        raise Error(f"is {port.dtype}", hint=hint)
    if port.shape is None:
        raise Error("has no shape")
    free = {axis: names[port.name, axis] for axis, size in enumerate(port.shape) if isinstance(size, str)}
    shape = [
        size if isinstance(size, int) else b.dims[free[axis]] if free[axis] in fixed else named(free[axis])
        for axis, size in enumerate(port.shape)
    ]
    if not nhwc:
        return Value(b.input(port.name, TensorType(port.dtype, tuple(shape))), port.dtype)
    type = TensorType(port.dtype, (shape[0], shape[3], shape[1], shape[2]), layout="nhwc")
    return Value(b.input(port.name, type), port.dtype, CHANNELS_LAST)


def export(b: Builder, name: str, tensor: Tensor) -> Output:
    if tensor.dtype not in DTYPES:
        raise Error(f"is {tensor.dtype}", hint=DTYPE_HINT)
    value = b.value(tensor)
    if value.dtype in FLOATS and b.types[value.name].dtype != value.dtype:
        op = "cast" if b.types[value.name].scale is None else "dequantize"
        value = replace(
            value, name=b.emit(op, value.name, dtype=None if value.dtype == "f32" else value.dtype)
        )
    type = b.types[value.name]
    if value.order == CHANNELS_LAST and all(map(writable, type.shape)):
        return Output(name, value.name, replace(type, layout="nhwc"))
    return Output(name, b.operand(value))
