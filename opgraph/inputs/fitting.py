"""Scales a photo to an input's size, in each of `types.FITS`. This module needs Pillow."""

from __future__ import annotations

from typing import TypeAlias

from PIL import Image, ImageOps

LETTERBOX_GREY = 114  # YOLO's

Box: TypeAlias = tuple[float, float, float, float]


def box_of(photo: tuple[int, int], size: tuple[int, int], how: str) -> Box:
    """The left, top, width and height that a whole photo has in an image of `size`."""
    if photo == size or how == "stretch":
        return 0.0, 0.0, *size
    ratios = size[0] / photo[0], size[1] / photo[1]
    if how == "crop":
        width, height = (side * max(ratios) for side in photo)
        return (size[0] - width) / 2, (size[1] - height) / 2, width, height
    width, height = (max(round(side * min(ratios)), 1) for side in photo)
    return float((size[0] - width) // 2), float((size[1] - height) // 2), width, height


def fit(image: Image.Image, size: tuple[int, int], how: str) -> tuple[Image.Image, Box]:
    """An image of `size`, and the photo's box in it."""
    box = box_of(image.size, size, how)
    if image.size == size:
        return image, box
    if how == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR), box
    if how == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BICUBIC), box
    left, top, width, height = map(int, box)
    canvas = Image.new(image.mode, size, (LETTERBOX_GREY,) * len(image.mode))
    canvas.paste(_as_opencv_scales(image, (width, height)), (left, top))
    return canvas, box


def _as_opencv_scales(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Bilinear with no antialiasing, as YOLO is trained. Pillow's `resize` always filters what it shrinks."""
    if size[0] >= image.width and size[1] >= image.height:
        return image.resize(size, Image.Resampling.BILINEAR)
    matrix = image.width / size[0], 0, 0, 0, image.height / size[1], 0
    return image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
