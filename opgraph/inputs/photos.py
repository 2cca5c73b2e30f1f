"""Photos as the bytes that a `u8` image input takes."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opgraph.errors import Error, Place, printable
from opgraph.files import unreadable
from opgraph.sizes import Shape, concrete, evaluate, show
from opgraph.types import TensorType, as_numpy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from opgraph.plan import Plan

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".heic",  # these two cannot be read, but are photos, whose loss must be reported
    ".heif",
)
FLAGS_HINT = (
    "say what it takes, such as --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 for ImageNet's, "
    "--mean 0.5 --std 0.5 for -1 to 1, or --std 255 for 0 to 1; see also --bgr and --fit"
)


class UnreadablePhoto(Error):
    """A fault of one photo, which need not stop the others."""


@dataclass(frozen=True)
class Frame:
    """The form in which an input takes each photo."""

    channels: int
    height: int
    width: int
    nhwc: bool
    fit: str = "crop"

    @property
    def shape(self) -> tuple[int, int, int]:
        sizes = (self.height, self.width)
        return (*sizes, self.channels) if self.nhwc else (self.channels, *sizes)

    @property
    def nbytes(self) -> int:
        return self.channels * self.height * self.width


@dataclass(frozen=True)
class Placement:
    """Where an upright photo of `size` lies in an input: its point `p` is at `p * scale + offset`.

    Each pair is x and then y, in pixels.
    """

    size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]

    @classmethod
    def of(cls, size: tuple[int, int], box: tuple[float, float, float, float]) -> Placement:
        """From the left, top, width and height that the photo has in the input."""
        return cls(size, (box[2] / size[0], box[3] / size[1]), box[:2])

    def to_photo(self, boxes: ArrayLike) -> np.ndarray:
        """Boxes `[…, 4]` of x1, y1, x2, y2, or points `[…, 2]`, from the input's pixels to the photo's.

        They are clipped to the photo.
        """
        given = as_numpy(boxes).astype(np.float64)
        if given.shape[-1:] not in ((2,), (4,)):
            raise Error(f"boxes must end in an axis of 4, or points in one of 2, not be {show(given.shape)}")
        points = (given.reshape(-1, 2) - self.offset) / self.scale
        return points.clip(0, self.size).reshape(given.shape)


@dataclass(frozen=True, eq=False)
class Photo:
    """A photo's `pixels`, as one sample of an input, and its `placement` among them."""

    pixels: np.ndarray = field(repr=False)
    placement: Placement
    warnings: tuple[str, ...] = ()


def image_shape(type: TensorType, dims: Mapping[str, int]) -> Shape | None:
    """An input's sizes as N, C, H, W, if it could take photos. Its channels may be declared last."""
    if type.rank != 4 or (type.is_plain_integer and type.dtype != "u8"):
        return None
    turned = () if type.layout else [(type.shape[0], type.shape[3], *type.shape[1:3])]
    return next((shape for shape in (type.shape, *turned) if evaluate(shape[1], dims) in (1, 3)), None)


def needs_normalization(name: str, type: TensorType, place: Place | None = None) -> Error:
    """The fault of giving photos to an image input that is not `u8`."""
    message = f"input {name} is {type}, and the model does not say how photos are normalized"
    return Error(message, place, FLAGS_HINT)


def frame_of(type: TensorType, dims: Mapping[str, int], nhwc: bool) -> Frame | None:
    """The frame of an input of `type`, if it takes photos: `u8` of rank 4, with 1 or 3 channels."""
    if type.dtype != "u8" or (shape := image_shape(type, dims)) is None:
        return None
    channels, height, width = concrete(shape[1:], dims)
    nhwc = nhwc or shape != type.shape
    return Frame(channels, height, width, nhwc, type.fit or "crop") if height * width else None


def frames_of(plan: Plan) -> dict[str, Frame]:
    """The inputs that take photos, at the plan's default sizes."""
    frames = {i.name: frame_of(i.type, plan.dims, bool(i.type.layout)) for i in plan.graph.inputs}
    return {name: frame for name, frame in frames.items() if frame}


def names_photos(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def find(path: Path) -> list[Path]:
    """The photo `path`, or the photos in and under the folder `path`, sorted. It warns of other files."""
    return [path / name for name in photos_under(path)] if path.is_dir() else [path]


def photos_under(folder: Path) -> list[str]:
    """What `find` gives, as names within the folder, which are several times as quick to list."""
    names = _names_under(folder)
    if not (found := [name for name in names if name.lower().endswith(SUFFIXES)]):
        raise Error(
            "the folder holds no photos", Place(str(folder)), f"photos end in {', '.join(SUFFIXES[:-2])}"
        )
    warn_of_skipped([folder / name for name in set(names) - set(found)], len(names), "for their suffix")
    return found


def warn_of_skipped(skipped: Collection[Path], total: int, reason: str) -> None:
    if skipped:
        message = f"skipped {len(skipped)} of {total} files, such as {min(skipped)}, {reason}"
        logging.getLogger("opgraph").warning(printable(message))


def pass_over(error: UnreadablePhoto) -> None:
    """Logs a photo that is left out. The record's mark gives a command its exit status."""
    logging.getLogger("opgraph").warning(f"skipped {error}", extra={"unreadable_photo": True})


def files_under(folder: Path) -> list[Path]:
    """All but the hidden ones, sorted. Links are followed, and no folder is entered twice."""
    return [folder / name for name in _names_under(folder)]


def _names_under(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise unreadable(error, Place(error.filename))

    found, entered = list[str](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = "".join(part + os.sep for part in Path(parent).relative_to(folder).parts)
        found += (prefix + name for name in names if not name.startswith("."))
    return sorted(found, key=lambda name: name.replace(os.sep, "\0"))  # part by part, as paths are


def read(source: str | Path | bytes, frame: Frame, max_pixels: int | None = None) -> np.ndarray:
    """The pixels that `fitted` gives. Its warnings are logged."""
    return log_warnings(fitted(source, frame, max_pixels)).pixels


def log_warnings(photo: Photo) -> Photo:
    for message in photo.warnings:
        logging.getLogger("opgraph").warning(message)
    return photo


def fitted(source: str | Path | bytes, frame: Frame, max_pixels: int | None = None) -> Photo:
    """The photo in a file or in a file's bytes: upright, over white where it is transparent, in the frame.

    One of more than `max_pixels` is refused before it is decoded. Many threads may call this at once.
    """
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise Error("reading photos needs pillow", hint="install the extra: opgraph[photos]") from None
    from opgraph.inputs.fitting import fit
    from opgraph.inputs.pixels import decode

    mode, size = "RGB" if frame.channels == 3 else "L", (frame.width, frame.height)
    try:
        decoded = decode(source, mode, max(size), max_pixels)
    except Error as error:
        raise UnreadablePhoto(error.diagnostics) from None
    image, box = fit(decoded.image, size, frame.fit)
    pixels = np.asarray(image).reshape(frame.height, frame.width, frame.channels)
    placement = Placement.of(decoded.size, box)
    return Photo(pixels if frame.nhwc else pixels.transpose(2, 0, 1).copy(), placement, decoded.warnings)
