"""Photos that are decoded and fitted on the GPU, beside Pillow's."""

import io
import itertools
import threading

import numpy as np
import pytest
from commands import call
from PIL import Image

import opgraph
import opgraph.photos
from opgraph.inputs import photos
from opgraph.types import FITS

SIZES = [(24, 16), (1, 1), (7, 5), (25, 16), (301, 47), (33, 290), (200, 150)]


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("fit", FITS)
def test_the_kernel_scales_as_pillow_does(fit, cupy):
    """Each of two passes rounds and clips, in an order that Pillow chooses. So only one row overshoots."""
    from runtime.gpu.fitting import fitted

    random, stream = np.random.default_rng(0), cupy.cuda.get_current_stream()
    for channels, nhwc in itertools.product((1, 3), (False, True)):
        frame = photos.Frame(channels, 16, 24, nhwc, fit)
        arrays = [random.integers(48, 208, (height, width, channels), np.uint8) for width, height in SIZES]
        arrays.append(np.tile(np.uint8([0, 0, 255, 255])[:, None], (1, 20, channels)))
        batch = np.empty((len(arrays), *frame.shape), np.uint8)
        for array, ours in zip(
            arrays, fitted([*map(cupy.asarray, arrays)], frame, batch, stream), strict=True
        ):
            image = Image.fromarray(array if channels == 3 else array[..., 0])
            theirs = photos.fitted(encoded(image, "PNG"), frame)
            assert ours.placement == theirs.placement
            assert np.abs(ours.pixels.astype(int) - theirs.pixels).max() <= 2


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("nvidia.nvimgcodec")
    blots = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8))
    image = blots.resize((203, 150), Image.Resampling.BICUBIC)
    files = {f"subsampling{n}.jpg": encoded(image, subsampling=n) for n in range(3)}
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        files[f"turned{orientation}.jpg"] = encoded(image, exif=exif)
    files |= {
        "grey.jpg": encoded(image.convert("L")),
        "progressive.jpg": encoded(image, progressive=True),
        "pillow-cmyk.jpg": encoded(image.convert("CMYK")),
        "pillow-png.jpg": encoded(image, "PNG"),
        "unreadable-cut.jpg": encoded(image)[:-500],
        "unreadable-head.jpg": encoded(image)[:100] + b"\xff\xd9",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def graph(channels):
    image = f"input x: u8[N, {channels}, 48, 64](fit=letterbox)"
    return f"opgraph 1\ngraph g(N=4) {{\n{image}\noutput y = relu(x)\n}}"


@pytest.mark.parametrize("channels", [1, 3])
def test_jpegs_are_near_pillows_and_other_photos_are_pillows(channels, folder, monkeypatch, caplog):
    monkeypatch.setattr("runtime.jpegs.CHUNK_PHOTOS", 3)
    monkeypatch.setattr("runtime.jpegs.MAX_PIXELS", 70_000)  # two photos
    plan = opgraph.compile(opgraph.parse(graph(channels)))
    theirs = dict(opgraph.photos.read_folder(folder, plan))
    left = []
    monkeypatch.setattr("opgraph.inputs.decoders.fitted", lambda *a: left.append(a[0]) or photos.fitted(*a))
    ours = dict(opgraph.photos.read_folder(folder, plan, decoder="gpu"))
    assert list(ours) == list(theirs)
    assert caplog.messages[:2] == caplog.messages[2:]
    assert sorted(left) == sorted(map(str, [*folder.glob("pillow*"), *folder.glob("unreadable*")]))
    for path, photo in ours.items():
        assert photo.placement == theirs[path].placement, path.name
        assert np.abs(photo.pixels.astype(int) - theirs[path].pixels).mean() < 1.5, path.name
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("opgraph-photos")]


def test_run_takes_the_gpus_pixels(folder, tmp_path_factory):
    (path := tmp_path_factory.mktemp("run") / "g.og").write_text(graph(3))
    call(f"run {path} -i {folder} --decoder gpu --no-tune -o {path}.npz", 1)
    found = opgraph.photos.read_folder(folder, opgraph.compile(path), decoder="gpu")
    np.testing.assert_array_equal(np.load(f"{path}.npz")["y"], [photo.pixels for _, photo in found])
