"""Inference requests and responses of the Open Inference Protocol, with Triton's binary tensors."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opgraph.errors import Error
from opgraph.inputs.photos import image_shape
from opgraph.sizes import show
from opgraph.types import DTYPES, Arrays
from runtime.ports import check_names
from runtime.serve import tensors
from runtime.serve.model import Model, Sizing
from runtime.serve.tensors import DATATYPES, Shape, brief

VERSION = "1"  # of every model
JSON_LENGTH = "Inference-Header-Content-Length"
MAX_RANK, MAX_NAME, MAX_TENSORS = 64, 1024, 1024
SHORT_JSON = 1024  # bytes
# Parameters of Triton's other extensions, which would change the answer if they were heeded.
UNSUPPORTED = ("classification", "shared_memory_region")

T = TypeVar("T")
_KINDS = {str: "a string", int: "a whole number", bool: "true or false", list: "an array", dict: "an object"}
_decode = json.JSONDecoder(parse_constant=str).decode
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class _Input:
    datatype: str
    shape: Shape
    data: object  # the JSON value, or a slice of the binary data


@dataclass(frozen=True)
class Header:
    """The JSON of a request, checked against its model."""

    id: str | None
    inputs: Mapping[str, _Input]
    sizing: Sizing
    outputs: Mapping[str, bool]  # those to answer with, in order, and whether each goes as binary data


def read_request(
    model: Model, body: bytes, json_length: int | None
) -> tuple[Header, dict[str, np.ndarray], dict[str, list[bytes]]]:
    """The header, the inputs that came as arrays, and those that came as encoded photos.

    Nothing is allocated for a shape until it has been found in range, and its data is there.
    """
    if json_length is not None and json_length > len(body):
        raise Error(f"{JSON_LENGTH} is {json_length}, but the body has {len(body)} bytes")
    text = body[:json_length]
    binary = memoryview(body)[len(text) :]
    read = _recent_header if len(text) <= SHORT_JSON else _header
    header, arrays, photos = read(model, text, None if json_length is None else len(binary)), {}, {}
    for name, given in header.inputs.items():
        try:
            if given.datatype == "BYTES":
                photos[name] = _strings(given, binary)
            else:
                arrays[name] = _array(given, binary, model.input_dtypes[name])
        except Error as error:
            raise Error(f"input {name}: {error}") from None
    return header, arrays, photos


def write_response(model: Model, header: Header, arrays: Arrays) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    binary = [arrays[name].tobytes() for name, is_binary in header.outputs.items() if is_binary]
    if header.id is None and len(binary) == len(header.outputs):
        text = _recent_answer(model, *[(name, arrays[name].shape) for name in header.outputs])
    else:
        outputs = [
            _output(model, name, arrays[name].shape, None if is_binary else arrays[name])
            for name, is_binary in header.outputs.items()
        ]
        text = _answer(model, header.id, outputs)
    return b"".join([text, *binary]), len(text) if binary else None


@functools.lru_cache(256)
def _recent_answer(model: Model, *outputs: tuple[str, Shape]) -> bytes:
    return _answer(model, None, [_output(model, name, shape, None) for name, shape in outputs])


def _answer(model: Model, id: str | None, outputs: list[dict[str, Any]]) -> bytes:
    document = {"model_name": model.name, "model_version": VERSION, "outputs": outputs}
    return _encode(document if id is None else {"id": id, **document}).encode()


def _output(model: Model, name: str, shape: Shape, values: np.ndarray | None) -> dict[str, Any]:
    """With no `values`, they follow as binary data."""
    dtype = model.output_dtypes[name]
    output = {"name": name, "datatype": DATATYPES[dtype], "shape": shape}
    if values is None:
        return output | {"parameters": {"binary_data_size": math.prod(shape) * DTYPES[dtype].itemsize}}
    return output | {"data": tensors.to_json(values, dtype)}


def _header(model: Model, text: bytes, binary_length: int | None) -> Header:
    document = _document(text, is_whole_body=binary_length is None)
    inputs = _inputs(document, binary_length or 0)
    outputs = _outputs(document) or dict.fromkeys(model.output_dtypes, _wants_binary(document))
    if inputs.keys() != model.input_dtypes.keys() or not outputs.keys() <= model.output_dtypes.keys():
        check_names(model.plan, inputs, outputs)
    sizing = model.sizing(tuple([_array_shape(model, name, inputs[name]) for name in model.input_dtypes]))
    return Header(_optional(document, "id", str, "the request"), inputs, sizing, outputs)


# Before binary data, a client mostly sends the same JSON every time.
_recent_header = functools.lru_cache(256)(_header)


def _document(text: bytes, *, is_whole_body: bool) -> dict[str, Any]:
    try:
        document = _decode(text.decode("utf-8-sig"))
    except RecursionError:
        raise Error("the request's JSON is nested too deeply") from None
    except ValueError as error:
        if not is_whole_body:
            raise Error(f"the {len(text)} bytes that {JSON_LENGTH} gives are not JSON: {error}") from None
        hint = f"binary data needs the header {JSON_LENGTH}" if b"binary_data_size" in text[:4096] else None
        raise Error(f"the body is not JSON: {error}", hint=hint) from None
    if not isinstance(document, dict):
        raise Error(f"the request must be a JSON object, not {brief(document)}")
    return document


def _inputs(document: dict[str, Any], binary_length: int) -> dict[str, _Input]:
    inputs, start = {}, 0
    for name, entry in _by_name(_required(document, "inputs", list, "the request"), "input").items():
        owner = f"input {name}"
        shape = _required(entry, "shape", list, owner)
        if len(shape) > MAX_RANK or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise Error(f"{owner}: shape must be at most {MAX_RANK} whole numbers, each from 0 to 2^63")
        size = _optional(_parameters(entry, owner), "binary_data_size", int, owner)
        if (size is None) == ((data := entry.get("data")) is None):
            raise Error(f"{owner} must have either data or the parameter binary_data_size")
        if size is not None:
            if not 0 <= size <= (left := binary_length - start):
                raise Error(f"{owner}: binary_data_size is {brief(size)}, but the body has {left} bytes left")
            data, start = slice(start, start + size), start + size
        inputs[name] = _Input(_required(entry, "datatype", str, owner), tuple(shape), data)
    if start != binary_length:
        raise Error(f"the body has {binary_length} bytes of binary data, but the inputs take {start}")
    return inputs


def _outputs(document: dict[str, Any]) -> dict[str, bool]:
    outputs = {}
    for name, entry in _by_name(_optional(document, "outputs", list, "the request") or [], "output").items():
        is_binary = _optional(_parameters(entry, f"output {name}"), "binary_data", bool, f"output {name}")
        outputs[name] = _wants_binary(document) if is_binary is None else is_binary
    return outputs


def _wants_binary(document: dict[str, Any]) -> bool:
    return bool(_optional(_parameters(document, "the request"), "binary_data_output", bool, "the request"))


def _array_shape(model: Model, name: str, given: _Input) -> Shape:
    """Of the array that the engine will get, if the datatype is one that the input takes."""
    wanted, frame = DATATYPES[model.input_dtypes[name]], model.frames.get(name)
    if given.datatype == wanted:
        return given.shape
    if given.datatype != "BYTES" or frame is None:
        declared = next(value.type for value in model.plan.graph.inputs if value.name == name)
        is_image = given.datatype == "BYTES" and image_shape(declared, model.plan.dims)
        hint = "serve's --mean and --std make a float image input take photos" if is_image else None
        or_photos = ", or BYTES for encoded photos" if frame else ""
        raise Error(f"input {name} is {brief(given.datatype)} but must be {wanted}{or_photos}", hint=hint)
    if not given.shape or given.shape[1:] not in ((), (1,)):
        raise Error(f"input {name} has shape {show(given.shape)}, but N encoded photos have [N] or [N, 1]")
    return (given.shape[0], *frame.shape)


def _array(given: _Input, binary: memoryview, dtype: str) -> np.ndarray:
    if isinstance(given.data, slice):
        return tensors.from_binary(binary[given.data], dtype, given.shape)
    return tensors.from_json(given.data, dtype, given.shape)


def _strings(given: _Input, binary: memoryview) -> list[bytes]:
    if isinstance(given.data, slice):
        return tensors.strings_from_binary(binary[given.data], given.shape[0])
    return tensors.strings_from_json(given.data, given.shape)


def _by_name(entries: list[Any], role: str) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if not isinstance(entry, dict):
            raise Error(f"each {role} must be an object, not {brief(entry)}")
        if len(name := _required(entry, "name", str, f"an {role}")) > MAX_NAME:
            raise Error(f"an {role} has a name of {len(name)} characters")
        if name in named:
            raise Error(f"{role} {name} is given twice")
        if len(named) == MAX_TENSORS:
            raise Error(f"the request has more than {MAX_TENSORS} {role}s")
        named[name] = entry
    return named


def _parameters(entry: dict[str, Any], owner: str) -> dict[str, Any]:
    parameters = _optional(entry, "parameters", dict, owner) or {}
    for key in UNSUPPORTED:
        if parameters.get(key):
            raise Error(f"{owner}: the parameter {key} is not supported")
    return parameters


def _optional(entry: dict[str, Any], key: str, kind: type[T], owner: str) -> T | None:
    """A null counts as left out, since some clients write every field."""
    if (value := entry.get(key)) is not None and type(value) is not kind:
        raise Error(f"{owner}: {key} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def _required(entry: dict[str, Any], key: str, kind: type[T], owner: str) -> T:
    if (value := _optional(entry, key, kind, owner)) is None:
        raise Error(f"{owner} has no {key}")
    return value
