"""Decodes many photos on all cores, in order, a bounded number ahead of their reader.

A thread for each core takes chunks of them. In a long run it passes them to a process of its own.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np

from opgraph.errors import Error
from opgraph.inputs.photos import Frame, Photo, UnreadablePhoto, fitted
from opgraph.inputs.recycling import Recycler
from opgraph.inputs.worker import IS_AVAILABLE, Worker

PHOTOS_FOR_A_PROCESS = 128  # with fewer for each, starting them takes longer than it saves
CHUNK_PHOTOS = 16
CHUNK_PIXEL_BYTES = 4 << 20
CHUNK_FILE_BYTES = 2 << 20  # so that large photos are shared out evenly, and Ctrl-C need not wait for many
CHUNKS_AHEAD = 2  # for each core

# From files, their frame and the reader's batch size, as `decode_all`.
Decode: TypeAlias = Callable[
    [Sequence[str | Path], Frame, int], Generator[Photo | UnreadablePhoto, None, None]
]
Chunk = TypeVar("Chunk")


def cores() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def decode_all(
    files: Sequence[str | Path], frame: Frame, batch_size: int = 1
) -> Generator[Photo | UnreadablePhoto, None, None]:
    """Each file's photo, or its fault. Closing the generator stops the work.

    In a long run, each large batch of photos lies in one array, so that its reader need not join them.
    """
    count = max(min(cores(), len(files)), 1)
    is_long = count > 1 and len(files) >= PHOTOS_FOR_A_PROCESS * count and IS_AVAILABLE
    processes = _Processes() if is_long else None
    threads, ahead = ThreadPoolExecutor(count, "opgraph-photos"), CHUNKS_AHEAD * count
    max_files = min(CHUNK_PHOTOS, CHUNK_PIXEL_BYTES // frame.nbytes, len(files) // (4 * count))
    try:
        if processes:
            placed = _with_rows(files, frame, max_files, max(batch_size, max_files, 1))
            yield from in_order(threads, lambda each: processes.decode(*each, frame), placed, ahead)
        else:
            parts = chunks(files, max_files, CHUNK_FILE_BYTES)
            yield from in_order(threads, lambda chunk: decode_each(chunk, frame), parts, ahead)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        if processes:
            processes.kill()
        threads.shutdown()
        if processes:
            processes.close()


def in_order(
    threads: ThreadPoolExecutor, decode: Callable[[Chunk], list], parts: Iterable[Chunk], ahead: int
) -> Iterator[Photo | UnreadablePhoto]:
    """The photos of each chunk of files, while the next `ahead` chunks are decoded."""
    started = (threads.submit(decode, chunk) for chunk in parts)
    waiting = deque(itertools.islice(started, ahead))
    while waiting:
        photos = waiting.popleft().result()
        waiting.extend(itertools.islice(started, 1))
        yield from photos


def chunks(files: Sequence[str | Path], max_files: int, max_bytes: int) -> Iterator[list[str]]:
    """Of up to `max_files` files, and about `max_bytes`. A chunk's first file stands for the others."""
    start = 0
    while start < len(files):
        count = max_files
        with suppress(OSError):  # its reader will say why
            count = min(max_files, max_bytes // (os.stat(files[start]).st_size + 1))
        yield (chunk := [*map(str, files[start : start + max(count, 1)])])
        start += len(chunk)


def _with_rows(
    files: Sequence[str | Path], frame: Frame, max_files: int, batch_size: int
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Each chunk, with the rows that its pixels will have in the array of its batch."""
    recycler = Recycler()
    for first in range(0, len(files), batch_size):
        batch = files[first : first + batch_size]
        rows = recycler.empty((len(batch), *frame.shape))
        for chunk in chunks(batch, max_files, CHUNK_FILE_BYTES):
            yield chunk, rows[: len(chunk)]
            rows = rows[len(chunk) :]


def decode_each(
    files: Sequence[str | bytes], frame: Frame, max_pixels: int | None = None
) -> list[Photo | UnreadablePhoto]:
    """In this thread."""
    photos: list[Photo | UnreadablePhoto] = []
    for file in files:
        try:
            photos.append(fitted(file, frame, max_pixels))
        except UnreadablePhoto as error:
            photos.append(UnreadablePhoto(error.diagnostics))  # without the frames that hold its pixels
    return photos


class _Processes:
    """A decoding process for each thread that asks, started at its first call."""

    def __init__(self) -> None:
        self._started: dict[int, Worker] = {}
        self._killed = False

    def decode(self, files: Sequence[str], out: np.ndarray, frame: Frame) -> list[Photo | UnreadablePhoto]:
        if (thread := threading.get_ident()) not in self._started:
            self._started[thread] = Worker(max(CHUNK_PIXEL_BYTES, frame.nbytes))
        if self._killed:
            return []
        try:
            return self._started[thread].decode(files, out, frame)
        except (EOFError, ConnectionError):
            message = (
                f"a process that decodes photos ended with status {self._started[thread].process.wait()}"
            )
            raise Error(message, hint=f"it was reading those from {files[0]} to {files[-1]}") from None

    def kill(self) -> None:
        self._killed = True
        for worker in list(self._started.values()):
            worker.process.kill()

    def close(self) -> None:
        """Once no thread is left to start another."""
        self.kill()
        for worker in self._started.values():
            worker.channel.close()
            worker.process.wait()
