"""Files that hold the values of inputs, read a batch at a time so that they need not fit in memory."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opgraph.errors import Error, Place
from opgraph.files import shards, unreadable
from opgraph.files.arrays import UNNAMED, array_names, raw_dtype, read_stored
from opgraph.inputs.decoders import Decode, decode_all
from opgraph.inputs.photos import Frame, Photo, UnreadablePhoto, photos_under, read

# The dtypes that the safetensors library can hand to NumPy.
_SLICED = ("F16", "F32", "F64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class Data:
    """One input's values. `rows(size)` gives them in slices of axis 0.

    Photos have `labels`, and `photos(indices, batch_size)` decodes those.
    With `unnamed`, the dtype is `UNNAMED`.
    """

    shape: tuple[int, ...]
    whole: Callable[[], np.ndarray]
    rows: Callable[[int], Iterator[np.ndarray]]
    labels: tuple[str, ...] = ()
    photos: Callable[[Sequence[int], int], Generator[Photo | UnreadablePhoto, None, None]] | None = None
    unnamed: bool = False


def of_array(array: np.ndarray) -> Data:
    def rows(size: int) -> Iterator[np.ndarray]:
        return (array[first : first + size] for first in range(0, len(array), size))

    return Data(array.shape, lambda: array, rows, unnamed=array.dtype == UNNAMED)


def of_photos(path: Path, frame: Frame, decode: Decode = decode_all) -> Data:
    if path.is_dir():
        labels, prefix = tuple(photos_under(path)), os.path.join(*path.parts, "")
    else:
        labels, prefix = (str(path),), ""
    files = [prefix + label for label in labels]

    def rows(size: int) -> Iterator[np.ndarray]:
        for first in range(0, len(files), size):
            yield np.stack([read(file, frame) for file in files[first : first + size]])

    def decoded(indices: Sequence[int], batch_size: int) -> Generator[Photo | UnreadablePhoto, None, None]:
        return decode([files[index] for index in indices], frame, batch_size)

    return Data((len(files), *frame.shape), lambda: next(rows(len(files))), rows, labels, decoded)


def of_npy(path: Path) -> Data:
    def rows(size: int) -> Iterator[np.ndarray]:
        # Pages that were read count as memory in use until their mapping ends, so each batch has its own.
        return (np.array(_mapped(path)[first : first + size]) for first in range(0, shape[0], size))

    shape, unnamed = _mapped(path).shape, _mapped(path).dtype == UNNAMED
    return Data(shape, lambda: _mapped(path), rows, unnamed=unnamed)


def _mapped(path: Path) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            raw = raw_dtype(file, "the array", Place(str(path)))
            np.lib.format.read_magic(file)
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return array if raw is None else array.view(raw)
    except Error:
        raise
    except OSError as error:
        raise unreadable(error, Place(str(path))) from None
    except Exception as error:  # NumPy's header parser has no narrower class
        raise Error(f"is not a whole .npy file of numbers: {error}", Place(str(path))) from None


def of_archive(path: Path) -> dict[str, Data]:
    """The arrays of an .npz or .safetensors file."""
    if shards.named_by(path):
        return {name: of_array(array) for name, array in read_stored(path).items()}
    names = array_names(path)
    of_name = _of_member if zipfile.is_zipfile(path) else _of_tensor
    return {name: of_name(path, name) for name in names}


def _of_tensor(path: Path, name: str) -> Data:
    from safetensors import safe_open

    def whole() -> np.ndarray:
        return read_stored(path, [name])[name]

    def part(first: int, size: int) -> np.ndarray:
        with safe_open(path, "numpy") as file:
            return file.get_slice(name)[first : min(first + size, shape[0])]

    with safe_open(path, "numpy") as file:
        shape, dtype = tuple(file.get_slice(name).get_shape()), file.get_slice(name).get_dtype()
    if not (shape and all(shape)) or dtype not in _SLICED:
        return of_array(whole())
    return Data(shape, whole, lambda size: (part(first, size) for first in range(0, shape[0], size)))


def _of_member(path: Path, name: str) -> Data:
    def whole() -> np.ndarray:
        return read_stored(path, [name])[name]

    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
            raw = raw_dtype(stream, name, Place(str(path)))
            np.lib.format.read_magic(stream)
            shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
            start = stream.tell()
    except Exception:  # another version of the format, or damage, which the whole reader will name
        return of_array(whole())
    if by_columns or dtype.hasobject:
        return of_array(whole())
    dtype = dtype if raw is None else raw

    def rows(size: int) -> Iterator[np.ndarray]:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
                stream.read(start)
                for first in range(0, shape[0], size):
                    part = (min(size, shape[0] - first), *shape[1:])
                    yield np.frombuffer(stream.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)
        except MemoryError:
            raise
        except Exception as error:  # zipfile and zlib share no narrower class
            raise Error(f"is a damaged .npz file: {error}", Place(str(path))) from None

    return Data(shape, whole, rows, unnamed=dtype == UNNAMED)
