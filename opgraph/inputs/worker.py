"""A process that decodes photos, and leaves their pixels in memory that it shares with its parent.

Pillow lets go of the GIL while it decodes and scales, but not while it parses a file or copies its pixels,
so threads stop gaining at a few cores. The process runs this module: `multiprocessing` would either fork a
process that holds a CUDA context, or run the caller's script again.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from opgraph.errors import Error
from opgraph.inputs.photos import Frame, Photo, UnreadablePhoto, fitted
from opgraph.inputs.recycling import Recycler

if TYPE_CHECKING:
    from asyncio import StreamReader

IS_AVAILABLE = hasattr(os, "memfd_create")  # on Linux
_LENGTH = struct.Struct("<Q")  # before each message, which is a pickle


class Worker:
    """Answers each `request` that is sent on `channel`, one at a time, with at most `nbytes` of pixels.

    It is in a session of its own, out of Ctrl-C's reach, and ends when its channel closes.
    """

    def __init__(self, nbytes: int) -> None:
        self._copies = Recycler()
        self.channel, theirs = socket.socketpair()
        for end in (self.channel, theirs):
            end.setblocking(True)  # whatever default timeout the program has set
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs, open(os.memfd_create("opgraph-photos"), "r+b") as memory:
            memory.truncate(nbytes)
            self._memory = mmap.mmap(memory.fileno(), nbytes)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(memory.fileno())],
                stdin=theirs.fileno(),
                pass_fds=[memory.fileno()],
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def decode(self, files: Sequence[str], out: np.ndarray, frame: Frame) -> list[Photo | UnreadablePhoto]:
        """Sends a request, and waits for its answer."""
        self.channel.sendall(request(files, frame))
        with self.channel.makefile("rb") as stream:
            return self.photos(_receive(stream), frame, out)

    def photos(
        self, answer: bytes, frame: Frame, out: np.ndarray | None = None
    ) -> list[Photo | UnreadablePhoto]:
        """Those of the last request, given its answer. Their pixels are copied to `out` or a new array."""
        if isinstance(found := pickle.loads(answer), Exception):
            raise found
        batch = self._copies.empty((len(found), *frame.shape)) if out is None else out
        batch[...] = np.ndarray(batch.shape, np.uint8, self._memory)
        return [
            each if isinstance(each, UnreadablePhoto) else Photo(batch[index], *each)
            for index, each in enumerate(found)
        ]


def request(sources: Sequence[str | bytes], frame: Frame, max_pixels: int | None = None) -> bytes:
    return _message((sources, frame, max_pixels))


async def answer(reader: StreamReader) -> bytes:
    """The next message on a worker's channel, for an event loop. It is what `Worker.photos` takes."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(length)


def _message(value: object) -> bytes:
    pickled = pickle.dumps(value)
    return _LENGTH.pack(len(pickled)) + pickled


def _receive(stream: BinaryIO) -> bytes:
    if len(head := stream.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(head)
        if len(pickled := stream.read(length)) == length:
            return pickled
    raise EOFError


def _decode(memory: mmap.mmap, sources: Sequence[str | bytes], frame: Frame, max_pixels: int | None) -> Any:
    batch, found = np.ndarray((len(sources), *frame.shape), np.uint8, memory), list[Any]()
    for index, source in enumerate(sources):
        try:
            photo = fitted(source, frame, max_pixels)
        except UnreadablePhoto as error:
            found.append(UnreadablePhoto(error.diagnostics))  # without the frames that hold its pixels
        except (Error, MemoryError) as error:
            return error
        else:
            batch[index] = photo.pixels
            found.append((photo.placement, photo.warnings))
    return found


def _answer_until_closed() -> None:
    with suppress(ImportError):  # or the first photo would wait for Pillow to load
        from opgraph.inputs import fitting, pixels  # noqa: F401
    memory = mmap.mmap(int(sys.argv[1]), 0)
    with socket.socket(fileno=sys.stdin.fileno()) as channel, suppress(EOFError, ConnectionError):
        stream = channel.makefile("rb")
        while True:
            channel.sendall(_message(_decode(memory, *pickle.loads(_receive(stream)))))


if __name__ == "__main__":
    _answer_until_closed()
