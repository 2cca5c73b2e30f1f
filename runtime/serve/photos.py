"""Encoded photos, which an image input takes as a BYTES tensor."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opgraph.errors import Error
from opgraph.inputs import fitting, pixels, worker  # noqa: F401  # so that Pillow is missed at the start
from opgraph.inputs.decoders import cores
from opgraph.inputs.photos import Frame, Photo, UnreadablePhoto, fitted
from opgraph.types import Arrays
from runtime.serve.limits import HttpError

MAX_PIXELS = 1 << 26  # a small file can hold a huge photo
MAX_DECODERS = 32


class Decoders:
    """A decoder for each core, if there are `frames`. Any thread may make it, and the event loop uses it."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        nbytes = max((frame.nbytes for frame in frames), default=0)
        self._idle: asyncio.LifoQueue[_Process | _Thread] = asyncio.LifoQueue()  # the last has warm caches
        for _ in range(min(cores(), MAX_DECODERS) if nbytes else 0):
            self._idle.put_nowait(_Process(nbytes) if worker.IS_AVAILABLE else _Thread())

    async def decoded(self, photos: Mapping[str, Sequence[bytes]], frames: Mapping[str, Frame]) -> Arrays:
        """Each input's batch of pixels, fitted as its graph says."""
        arrays = {}
        for name, files in photos.items():
            calls = [self._decode(file, frames[name]) for file in files]
            found = await asyncio.gather(*calls) if len(calls) > 1 else [await calls[0]]
            rows = []
            for index, photo in enumerate(found):
                if isinstance(photo, UnreadablePhoto):
                    fault = photo.diagnostics[0]
                    raise Error(f"input {name}, photo {index}: {fault.message}", hint=fault.hint)
                rows.append(photo.pixels[None])
            arrays[name] = np.concatenate(rows) if len(rows) > 1 else rows[0]
        return arrays

    async def _decode(self, file: bytes, frame: Frame) -> Photo | UnreadablePhoto:
        decoder = await self._idle.get()
        try:
            return await decoder.decode(file, frame)
        finally:
            self._idle.put_nowait(decoder)


class _Process:
    """The event loop talks to it directly, as a thread between them would cost two turns at the GIL."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes, self._worker = nbytes, worker.Worker(nbytes)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def decode(self, file: bytes, frame: Frame) -> Photo | UnreadablePhoto:
        """A process that has ended is replaced. The photo may not be at fault, so it gets a second try."""
        for _ in range(2):
            self._streams = self._streams or await asyncio.open_unix_connection(sock=self._worker.channel)
            reader, writer = self._streams
            try:
                if writer.is_closing():
                    raise EOFError
                writer.write(worker.request([file], frame, MAX_PIXELS))
                (length,) = worker.LENGTH.unpack(await reader.readexactly(worker.LENGTH.size))
                return self._worker.photos(await reader.readexactly(length), frame)[0]
            except (EOFError, ConnectionError):
                writer.close()
                status = self._worker.process.wait()
                self._worker, self._streams = worker.Worker(self._nbytes), None
        raise HttpError(500, f"the process that was decoding the photo ended with status {status}")


class _Thread:
    async def decode(self, file: bytes, frame: Frame) -> Photo | UnreadablePhoto:
        try:
            return await asyncio.to_thread(fitted, file, frame, MAX_PIXELS)
        except UnreadablePhoto as error:
            return UnreadablePhoto(error.diagnostics)
