"""Photos as people save them, and the bytes that they become."""

import sys

import numpy as np
import pytest
from PIL import Image

import opgraph
from opgraph import photos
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
    batches = photos.batches(photos.find(tmp_path), RGB, 2)
    assert [batch[:, 0, 0, 0].tolist() for batch in batches] == [[1, 2], [3]]


def test_linked_folders_are_read_once_and_what_is_passed_over_is_said(tmp_path, caplog):
    saved(tmp_path, PIXELS, "cats/a.jfif", format="JPEG")
    (split := tmp_path / "split").mkdir()
    (split / "cats").symlink_to("../cats")
    (tmp_path / "cats" / "back").symlink_to("../split")
    (split / "b.heic").touch()
    assert photos.find(split) == [split / "cats" / "a.jfif"]
    assert caplog.messages == [f"passed over 1 of 2 files, such as {split / 'b.heic'}, for their suffix"]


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
