"""Decodes JPEGs on the GPU, through nvImageCodec, and fits them there. Other photos go to Pillow."""

from __future__ import annotations

import functools
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from opgraph.errors import Error, did_you_mean
from opgraph.inputs import decoders
from opgraph.inputs.decoders import Decode
from opgraph.inputs.photos import Frame, Photo, UnreadablePhoto
from opgraph.inputs.recycling import Recycler
from runtime.device import resolve

THREADS = 2  # while one has the GPU decode, the other reads files. Each takes up to a second to start.
CHUNK_PHOTOS = 128
CHUNK_PIXEL_BYTES = 32 << 20  # once fitted
CHUNK_FILE_BYTES = 16 << 20
MAX_PIXELS = 1 << 27  # that a thread holds on the GPU before it fits them; Pillow judges a larger photo


def decoder_named(name: str, device: str = "auto") -> Decode:
    """Pillow for "cpu". For "gpu" it is on `device`, if that names a GPU, and else on the current one."""
    if name == "cpu":
        return decoders.decode_all
    if name != "gpu":
        raise Error(f"decoder must be cpu or gpu, not {name!r}", hint=did_you_mean(str(name), ("cpu", "gpu")))
    _, _, index = resolve(device if device.startswith("cuda") else "cuda").partition(":")
    try:
        import PIL  # noqa: F401
        from nvidia import nvimgcodec
    except ImportError:
        raise Error(
            "decoding on the GPU needs nvImageCodec", hint="install the extra: opgraph[jpeg]"
        ) from None
    from runtime.gpu.device import driver

    return functools.partial(_decode_all, nvimgcodec, int(index) if index else driver.get_device())


def _decode_all(
    library: Any, device: int, files: Sequence[str | Path], frame: Frame, _batch_size: int
) -> Generator[Photo | UnreadablePhoto, None, None]:
    """Its chunks have the size that suits the GPU, whatever the reader's batch."""
    own = threading.local()

    def decode(chunk: list[str]) -> list[Photo | UnreadablePhoto]:
        from runtime.gpu.device import driver

        try:
            with driver.OnDevice(device):
                if not hasattr(own, "decoder"):
                    own.decoder = _Decoder(library, device, frame)
                found = own.decoder.decode(chunk)
        except RuntimeError as error:
            raise Error(f"nvImageCodec failed: {error}", hint="decode on the CPU instead") from None
        others = [file for index, file in enumerate(chunk) if index not in found]
        with closing(decoders.decode_all(others, frame)) as rest:
            return [found.get(index) or next(rest) for index in range(len(chunk))]

    most = min(CHUNK_PHOTOS, CHUNK_PIXEL_BYTES // frame.nbytes)
    with ThreadPoolExecutor(THREADS, "opgraph-photos") as threads:
        yield from decoders.in_order(threads, decode, decoders.chunks(files, most, CHUNK_FILE_BYTES), THREADS)


class _Decoder:
    """For one thread."""

    def __init__(self, library: Any, device: int, frame: Frame) -> None:
        from runtime.gpu.device import driver

        self._library, self._frame, self._stream = library, frame, driver.new_stream()
        kinds = library.BackendKind
        backends = [library.Backend(k) for k in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)]
        threads = max(decoders.cores() // THREADS, 1)
        # Pillow's libjpeg interpolates the colours of a JPEG that stores fewer of them.
        self._decoder = library.Decoder(device, threads, backends, ":fancy_upsampling=1")
        colours = library.ColorSpec.SRGB if frame.channels == 3 else library.ColorSpec.GRAY
        self._params, self._batches = library.DecodeParams(color_spec=colours), Recycler()

    def decode(self, files: Sequence[str]) -> dict[int, Photo]:
        """Those that the GPU takes, by their index."""
        photos, group, pixels = dict[int, Photo](), dict[int, Any](), 0
        for index, file in enumerate(files):
            if (code := self._parsed(file)) is not None:
                if (pixels := pixels + code.width * code.height) > MAX_PIXELS:
                    photos |= self._decoded(group)
                    group, pixels = {}, code.width * code.height
                group[index] = code
        return photos | self._decoded(group)

    def _parsed(self, file: str) -> Any:
        """None for all but whole JPEGs of 8 bits, in colour or grey: nvJPEG would fill in one that is cut."""
        with suppress(OSError, RuntimeError), open(file, "rb", buffering=0) as stream:
            data = stream.readall()
            if data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9"):
                code = self._library.CodeStream(data)
                is_usual = code.num_channels in (1, 3) and code.precision == 8
                return code if is_usual and 0 < code.width * code.height <= MAX_PIXELS else None
        return None

    def _decoded(self, codes: dict[int, Any]) -> dict[int, Photo]:
        from runtime.gpu.fitting import fitted

        if not codes:
            return {}
        found = self._decoder.decode([*codes.values()], params=self._params, cuda_stream=self._stream.ptr)
        images = {index: image for index, image in zip(codes, found, strict=True) if image is not None}
        if not images:
            return {}
        batch = self._batches.empty((len(images), *self._frame.shape))
        return dict(zip(images, fitted([*images.values()], self._frame, batch, self._stream), strict=True))
