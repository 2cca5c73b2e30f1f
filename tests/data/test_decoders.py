"""Folders that are decoded on all cores, by threads or by processes."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from commands import child_environment
from PIL import Image

import opgraph
import opgraph.photos
from opgraph.inputs import decoders, recycling
from opgraph.inputs.feed import open_feed
from opgraph.inputs.recycling import Recycler

GRAPH = "opgraph 1\ngraph g(N=1) {\ninput x: u8[N, 3, 8, 8](layout=nhwc)\noutput y = relu(x)\n}"
PIXELS = np.random.default_rng(0).integers(0, 256, (90, 8, 8, 3), np.uint8)
BROKEN = (0, 41)
# A user's script, with no guard on `__main__`.
SCRIPT = f"""import sys, time, opgraph, opgraph.photos
from opgraph.inputs import decoders
decoders.cores, decoders.PHOTOS_FOR_A_PROCESS = lambda: 2, 1
print("started")
photos = opgraph.photos.read_folder(sys.argv[1], opgraph.compile(opgraph.parse({GRAPH!r})))
print(next(photos)[0].name, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(path := folder / f"{index:02}.png")
        if index in BROKEN:
            path.write_bytes(path.read_bytes()[:100])
    return folder


@pytest.fixture
def plan():
    return opgraph.compile(opgraph.parse(GRAPH))


@pytest.fixture
def processes(monkeypatch):
    """Those that are started, which must all have ended with the test, as must the threads."""
    started, start = [], decoders.Worker
    monkeypatch.setattr(decoders, "cores", lambda: 2)
    monkeypatch.setattr(decoders, "Worker", lambda nbytes: started.append(worker := start(nbytes)) or worker)
    yield started
    assert all(worker.process.returncode is not None for worker in started)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("opgraph-photos")]


@pytest.mark.parametrize("is_long", [False, True], ids=["threads", "processes"])
def test_photos_come_in_order_without_the_broken_ones(is_long, folder, plan, processes, monkeypatch, caplog):
    monkeypatch.setattr(decoders, "PHOTOS_FOR_A_PROCESS", 1 if is_long else 1000)
    paths, photos = zip(*opgraph.photos.read_folder(folder, plan), strict=True)
    kept = [index for index in range(len(PIXELS)) if index not in BROKEN]
    assert [int(path.stem) for path in paths] == kept
    assert np.array_equal([photo.pixels for photo in photos], PIXELS[kept])
    assert [record.getMessage().split(": ")[0] for record in caplog.records] == [
        f"skipped {folder / f'{index:02}.png'}" for index in BROKEN
    ]
    assert bool(processes) == is_long


@pytest.mark.parametrize("size", [1, 3, 4, 10, 45, 200])
def test_batches_that_are_kept_hold_their_own_photos(size, folder, plan, processes, monkeypatch):
    monkeypatch.setattr(decoders, "PHOTOS_FOR_A_PROCESS", 1)
    monkeypatch.setattr(decoders, "CHUNK_PHOTOS", 4)
    monkeypatch.setattr(recycling, "MIN_BYTES", 0)
    feed, readable = open_feed(plan, [str(folder)]), np.delete(PIXELS, BROKEN, axis=0)
    expected = [readable[first : first + size].tolist() for first in range(0, len(readable), size)]
    for _ in range(2):  # the second pass knows which photos to leave out
        assert [inputs["x"].tolist() for inputs, _ in list(feed.batches(size, fill=False))] == expected
    assert [inputs["x"].tolist() for inputs, _ in feed.batches(size, fill=False)] == expected


def test_a_long_runs_batches_are_not_copied_again(folder, plan, processes, monkeypatch):
    monkeypatch.setattr(decoders, "PHOTOS_FOR_A_PROCESS", 1)
    monkeypatch.setattr(np, "concatenate", None)
    (feed := open_feed(plan, [str(folder)])).passed_over.update(BROKEN)
    assert [count for _, count in feed.batches(30, fill=False)] == [30, 30, 28]


def test_it_reads_only_a_little_ahead(folder, plan, processes, monkeypatch):
    read, fitted = [], decoders.fitted
    monkeypatch.setattr(decoders, "CHUNK_PHOTOS", 2)
    monkeypatch.setattr(decoders, "fitted", lambda file, *rest: read.append(file) or fitted(file, *rest))
    next(photos := opgraph.photos.read_folder(folder, plan))
    photos.close()
    assert 2 <= len(read) <= 10


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    recycler, row = Recycler(), 1 << 20
    view = recycler.empty((4, row))[1:].T[0]
    other = recycler.empty((4, row))
    assert not np.shares_memory(view, other)
    address = view.ctypes.data - row
    del view
    assert recycler.empty((3, row)).ctypes.data == address
    assert recycler.empty((5, row)).shape == (5, row)


def test_a_process_that_dies_is_an_error_that_names_its_photos(folder, plan, processes, monkeypatch):
    monkeypatch.setattr(decoders, "PHOTOS_FOR_A_PROCESS", 1)
    monkeypatch.setattr(decoders, "CHUNK_PHOTOS", 2)
    next(photos := opgraph.photos.read_folder(folder, plan))
    for worker in processes:
        worker.process.kill()
    with pytest.raises(opgraph.Error, match=r"ended with status -9\nhint: .*\d\d\.png"):
        list(photos)


@pytest.mark.parametrize("end", ["the last line", "SIGINT", "SIGKILL"])
def test_an_unguarded_script_runs_once_and_leaves_no_process(end, folder, tmp_path):
    (script := Path(tmp_path, "script.py")).write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, script, folder]
    with subprocess.Popen(command, text=True, env=child_environment(), process_group=0, **pipes) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["started\n", "01.png\n"]
        if number := getattr(signal, end, 0):
            os.killpg(process.pid, number)  # as a terminal sends Ctrl-C
        out, errors = process.communicate(timeout=120)  # the pipes close only once the decoders have ended
    assert (out, process.returncode, errors.count("Traceback")) == ("", -number, end == "SIGINT")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan: opgraph.photos.read_folder("absent", plan), "absent: no such file or folder"),
        (lambda plan: opgraph.photos.read_folder(".", plan.graph), "must be a Plan, not Graph"),
        (lambda plan: opgraph.photos.read_folder(".", plan, decoder="cuda"), "decoder must be cpu or gpu"),
        (lambda plan: opgraph.photos.read(b"text", plan), "not a photo in a known format"),
        (lambda plan: opgraph.photos.read(PIXELS[0], plan), "ndarray"),
        (lambda plan: opgraph.photos.prepare(plan.graph, fit="pad"), "fit must be one of"),
        (lambda plan: opgraph.photos.prepare(3, fit="crop"), "not int"),
    ],
)
def test_a_wrong_call_is_an_error(call, message, plan):
    with pytest.raises(opgraph.Error, match=message):
        call(plan)
