"""Photos as people save them, and the bytes that they become."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import opgraph
from opgraph.inputs import photos
from opgraph.inputs.datasets import of_photos
from opgraph.types import TensorType

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
RGB = photos.Frame(3, 4, 6, nhwc=True)


def saved(folder, pixels, name="photo.png", **options):
    (folder / name).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(folder / name, **options)
    return folder / name


def test_a_photo_of_the_right_size_is_not_touched(tmp_path):
    path = saved(tmp_path, PIXELS)
    assert np.array_equal(photos.read(path, RGB), PIXELS)
    assert np.array_equal(photos.read(path, photos.Frame(3, 4, 6, nhwc=False)), PIXELS.transpose(2, 0, 1))


def test_grey_and_colour_convert_both_ways(tmp_path):
    grey = PIXELS[..., 0]
    assert np.array_equal(photos.read(saved(tmp_path, grey), RGB), np.dstack([grey] * 3))
    assert np.array_equal(photos.read(saved(tmp_path, grey * np.uint16(257)), RGB), np.dstack([grey] * 3))
    luma = photos.read(saved(tmp_path, PIXELS), photos.Frame(1, 4, 6, nhwc=False))
    assert luma.shape == (1, 4, 6)
    assert np.abs(luma[0] - PIXELS @ [0.299, 0.587, 0.114]).max() < 0.51


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "tif"), ("CMYK", "jpg"), ("P", "gif"), ("P", "png"), ("LA", "png"), ("1", "bmp")],
)
def test_other_colour_modes_give_the_same_pixels(tmp_path, mode, suffix):
    colour = (255, 255, 255) if mode in ("LA", "1") else (255, 0, 51)
    path = tmp_path / f"photo.{suffix}"
    Image.new("RGB", (RGB.width, RGB.height), colour).convert(mode).save(path, quality=100)
    assert (photos.read(path, RGB) == colour).all()


def test_transparent_pixels_are_white(tmp_path):
    opaque = np.arange(24).reshape(4, 6, 1) % 2 == 0
    path = saved(tmp_path, np.dstack([PIXELS, opaque * np.uint8(255)]))
    assert np.array_equal(photos.read(path, RGB), np.where(opaque, PIXELS, 255))


def test_a_turned_photo_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    assert np.array_equal(photos.read(saved(tmp_path, np.rot90(PIXELS), exif=exif), RGB), PIXELS)


def test_a_photo_of_another_shape_is_scaled_and_cropped_at_its_centre(tmp_path):
    wide = np.zeros((40, 200, 3), np.uint8)
    wide[:, 50:100], wide[:, 100:150] = (200, 0, 0), (0, 0, 200)
    got = photos.read(saved(tmp_path, wide), photos.Frame(3, 10, 10, nhwc=True))
    assert (got[:, :3] == (200, 0, 0)).all() and (got[:, 7:] == (0, 0, 200)).all()


def test_a_folder_is_sorted_and_streamed_without_its_other_files(tmp_path):
    for shade, name in [
        (3, "sub/a.bmp"),
        (2, "b.PNG"),
        (1, "a.png"),
        (9, ".hidden.png"),
        (9, ".cache/x.png"),
    ]:
        saved(tmp_path, np.full_like(PIXELS, shade), name)
    (tmp_path / "labels.txt").write_text("cat")
    batches = of_photos(tmp_path, RGB).rows(2)
    assert [batch[:, 0, 0, 0].tolist() for batch in batches] == [[1, 2], [3]]


@pytest.mark.parametrize("folder", [".", "./", "../here"])
def test_a_folder_is_listed_in_the_order_of_its_paths(folder, tmp_path, monkeypatch):
    names = ["a/b/c.png", "a/b.png", "a b/a.png", "a-b.png", "a.png", "b.JPG"]
    for name in reversed(names):
        saved(tmp_path / "here", PIXELS, name)
    monkeypatch.chdir(tmp_path / "here")
    assert photos.find(Path(folder)) == sorted(Path(folder, name) for name in names)
    data = of_photos(Path(folder), RGB)
    assert (data.labels, len(data.whole())) == (tuple(names), len(names))


def test_linked_folders_are_read_once_and_what_is_passed_over_is_said(tmp_path, caplog):
    saved(tmp_path, PIXELS, "cats/a.jfif", format="JPEG")
    (split := tmp_path / "split").mkdir()
    (split / "cats").symlink_to("../cats")
    (tmp_path / "cats" / "back").symlink_to("../split")
    (split / "b.txt").touch()
    assert photos.find(split) == [split / "cats" / "a.jfif"]
    assert caplog.messages == [f"skipped 1 of 2 files, such as {split / 'b.txt'}, for their suffix"]


def test_an_image_of_floats_is_refused_rather_than_read_as_black(tmp_path):
    with pytest.raises(opgraph.Error, match=r"f\.tiff: holds floats"):
        photos.read(saved(tmp_path, np.full((4, 6), 0.5, np.float32), "f.tiff"), RGB)


def test_bad_files_are_named(tmp_path):
    with pytest.raises(opgraph.Error, match="holds no photos"):
        photos.find(tmp_path)
    path = saved(tmp_path, PIXELS)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(opgraph.Error, match=r"photo\.png: cannot read: .*truncated"):
        photos.read(path, RGB)
    path.write_text("<html>")
    with pytest.raises(opgraph.Error, match=r"photo\.png: cannot read: it is not a photo"):
        photos.read(path, RGB)


def test_postscript_is_not_run_whatever_its_suffix(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.jpg", "EPS")
    with pytest.raises(opgraph.Error, match=r"photo\.jpg: is a PostScript program"):
        photos.read(tmp_path / "photo.jpg", RGB)


def test_without_pillow_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(opgraph.Error, match=r"opgraph\[photos\]"):
        photos.read(tmp_path / "photo.png", RGB)


def test_only_u8_images_take_photos():
    assert photos.frame_of(TensorType("u8", (1, 3, 4, 6)), {}, True) == RGB
    for dtype, shape in [("f32", (1, 3, 4, 6)), ("u8", (1, 2, 4, 6)), ("u8", (3, 4, 6))]:
        assert photos.frame_of(TensorType(dtype, shape), {}, False) is None


def tiff(path, data, bits, *, channels=1, photometric=1, sample_format=1, order="<", planes=False):
    """An uncompressed TIFF of 4×1 pixels, of the kinds that Pillow cannot write."""
    strips = channels if planes else 1
    length = len(data) // strips
    tags = {
        256: [4],
        257: [1],
        258: [bits] * channels,
        259: [1],
        262: [photometric],
        277: [channels],
        278: [1],
    }
    tags |= {273: [8 + length * i for i in range(strips)], 279: [length] * strips, 284: [1 + planes]}
    entries = b""
    for tag, values in sorted((tags | {339: [sample_format]}).items()):
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, data = struct.pack(f"{order}I", 8 + len(data)), data + packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), packed)
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{order}H", len(entries) // 12) + entries + bytes(4))


def png(path, samples, colour_type, transparent=None):
    """A PNG of 4×1 pixels with 16 bits a channel."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 4, 1, 16, colour_type, 0, 0, 0)]
    chunks += [] if transparent is None else [b"tRNS" + struct.pack(">H", transparent)]
    chunks += [b"IDAT" + zlib.compress(b"\0" + words(samples, ">u2")), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def pnm(path, samples, greatest):
    path.write_bytes(f"P{5 if len(samples) == 4 else 6} 4 1 {greatest}\n".encode() + words(samples, ">u2"))


def words(samples, dtype="<u2"):
    return np.asarray(samples, dtype).tobytes()


SHADES = np.array([0, 85, 170, 255])
OF_12_BITS, OF_16_BITS = SHADES * 4095 // 255, SHADES * 257
STRIP = photos.Frame(3, 1, 4, nhwc=True)
DEEP = {
    "packed 12-bit TIFF": lambda p: tiff(p, bytes.fromhex("000555aaafff"), 12),
    "4-bit TIFF": lambda p: tiff(p, bytes.fromhex("05af"), 4),
    "big-endian TIFF": lambda p: tiff(p, words(OF_16_BITS, ">u2"), 16, order=">"),
    "TIFF whose white is 0": lambda p: tiff(p, words(65535 - OF_16_BITS), 16, photometric=0),
    "colour TIFF": lambda p: tiff(p, words(OF_16_BITS.repeat(3)), 16, channels=3, photometric=2),
    "8-bit planes": lambda p: tiff(p, words([SHADES] * 3, "u1"), 8, channels=3, photometric=2, planes=True),
    "colour PNG": lambda p: png(p, OF_16_BITS.repeat(3), 2),
    "PNG with alpha": lambda p: png(p, [0, 65535, 21845, 65535, 43690, 65535, 0, 0], 4),
    "PNG with a transparent shade": lambda p: png(p, [*OF_16_BITS[:3], 7], 0, transparent=7),
    "12-bit PGM": lambda p: pnm(p, OF_12_BITS, 4095),
    "12-bit PPM": lambda p: pnm(p, OF_12_BITS.repeat(3), 4095),
    "16-bit PGM": lambda p: pnm(p, OF_16_BITS, 65535),
    "PGM as text": lambda p: p.write_text("P2 4 1 3\n0 1 2 3\n"),
}
UNCLEAR = {
    "int32": (lambda p: tiff(p, words(SHADES, "<i4"), 32, sample_format=2), "holds signed integers"),
    "uint32": (lambda p: tiff(p, words(SHADES, "<u4"), 32), "holds integers of 32 bits"),
    "int16": (lambda p: tiff(p, words(SHADES, "<i2"), 16, sample_format=2), "holds signed integers"),
    "int8": (lambda p: tiff(p, words(SHADES - 128, "i1"), 8, sample_format=2), "holds signed integers"),
    "10-bit TIFF": (lambda p: tiff(p, bytes(6), 10), "a number of bits that Pillow cannot decode"),
    "12 of 16 bits": (lambda p: tiff(p, words(OF_12_BITS), 16), "uses at most 12"),
    "8 of 16 bits": (lambda p: png(p, SHADES, 0), "uses at most 12"),
    "12 of 16 bits, in colour": (lambda p: png(p, OF_12_BITS.repeat(3), 2), "uses at most 12"),
    "12 of 16 bits, PGM": (lambda p: pnm(p, OF_12_BITS, 65535), "uses at most 12"),
    "12 of 16 bits, PPM": (lambda p: pnm(p, OF_12_BITS.repeat(3), 65535), "uses at most 12"),
    "16-bit planes": (
        lambda p: tiff(p, words([OF_16_BITS] * 3), 16, channels=3, photometric=2, planes=True),
        "planes of 16 bits",
    ),
    "HEIC": (lambda p: p.write_bytes(b"\0\0\0\x18ftypheic" + bytes(50)), "is a HEIC photo"),
    "LFS": (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
}


@pytest.mark.parametrize("kind", DEEP)
def test_every_depth_gives_the_same_shades(tmp_path, kind, caplog):
    DEEP[kind](tmp_path / "photo.png")
    assert photos.read(tmp_path / "photo.png", STRIP)[0].T.tolist() == [SHADES.tolist()] * 3
    assert not caplog.messages


@pytest.mark.parametrize("kind", UNCLEAR)
def test_a_photo_that_would_be_misread_is_refused(tmp_path, kind):
    write, message = UNCLEAR[kind]
    write(tmp_path / "photo.png")
    with pytest.raises(opgraph.Error, match=rf"photo\.png: .*{message}"):
        photos.read(tmp_path / "photo.png", STRIP)


def test_a_dark_photo_is_read_and_one_that_may_have_14_bits_gets_a_warning(tmp_path, caplog):
    png(tmp_path / "dark.png", [0, 257, 514, 771], 0)
    assert photos.read(tmp_path / "dark.png", STRIP)[0, :, 0].tolist() == [0, 1, 2, 3] and not caplog.messages
    png(tmp_path / "dim.png", SHADES * 64, 0)
    assert photos.read(tmp_path / "dim.png", STRIP)[0, :, 0].tolist() == [0, 21, 42, 63]
    assert "dim.png: has 16 bits a channel but uses at most 14" in caplog.text


def test_further_pages_get_a_warning(tmp_path, caplog):
    path = saved(tmp_path, PIXELS, "stack.tif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    assert np.array_equal(photos.read(path, RGB), PIXELS) and "only the first is read" in caplog.text


def test_a_jpeg_past_pillows_limit_is_decoded_at_a_smaller_size(tmp_path, monkeypatch):
    halves = np.repeat(np.uint8([[40, 200]]), 64, 0).repeat(48, 1)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert photos.read(saved(tmp_path, halves, "big.jpg"), RGB)[0, [0, -1], 0].tolist() == [40, 200]
    with pytest.raises(opgraph.Error, match=r"big\.png: cannot read: .*exceeds limit"):
        photos.read(saved(tmp_path, halves, "big.png"), RGB)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_jpeg_past_our_own_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr("opgraph.inputs.pixels.MAX_JPEG_PIXELS", 6000)
    photos.read(saved(tmp_path, np.zeros((60, 100), np.uint8), "most.jpg"), RGB)
    with pytest.raises(opgraph.Error, match=r"more\.jpg: cannot read: .*exceeds limit of 6000"):
        photos.read(saved(tmp_path, np.zeros((60, 101), np.uint8), "more.jpg"), RGB)
    assert Image.MAX_IMAGE_PIXELS == 1000
