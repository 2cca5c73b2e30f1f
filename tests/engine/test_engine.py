"""Options, the choice of device, and the engines that `execute` keeps."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opgraph
import runtime
from runtime import device as devices
from runtime import engine
from runtime.cache import Recent

X = {"x": np.float32([1, 2])}


def write_graph(op="mul", path="g.og"):
    body = f"input x: f32[2]\nparam w: f32[2]\noutput y = {op}(x, w)"
    Path(path).write_text(f'opgraph 1\ngraph g weights "w.npz" {{\n{body}\n}}')


def touch(path):
    """A file system's clock may not have moved since the last write."""
    os.utime(path, (0, os.stat(path).st_mtime + 1))


def y(source, **options):
    return runtime.execute(source, X, "cpu", **options)["y"].tolist()


@pytest.fixture(autouse=True)
def built(tmp_path, monkeypatch):
    """The engines that `execute` builds, in a folder with a graph and its weights."""
    monkeypatch.chdir(tmp_path)
    write_graph()
    np.savez("w.npz", w=np.float32([3, 4]))
    engines = []

    def build(*args, **options):
        engines.append(runtime.Engine(*args, **options))
        return engines[-1]

    monkeypatch.setattr(engine, "Engine", build)
    monkeypatch.setattr(engine, "_engines", Recent(8))
    return engines


def test_an_engine_is_kept_for_each_plan_and_set_of_options(built):
    plan = opgraph.compile("g.og")
    assert y("g.og") == y(Path("g.og").resolve()) == y("g.og", tune=True) == [3, 8]
    assert len(built) == 1
    assert y(plan) == y(plan) == y(plan, backends="cuda") == y(plan, backends=iter(["cuda"])) == [3, 8]
    assert len(built) == 3


def test_a_changed_graph_or_weights_file_is_picked_up():
    assert y("g.og") == [3, 8]
    write_graph("add")
    touch("g.og")
    assert y("g.og") == [4, 6]
    np.savez("w.npz", w=np.float32([5, 6]))
    touch("w.npz")
    assert y("g.og") == [6, 8]
    os.remove("w.npz")
    with pytest.raises(opgraph.Error, match=r"w\.npz"):
        y("g.og")


def test_a_replaced_plan_file_is_picked_up():
    for w in ([1, 1], [2, 3]):
        opgraph.compile("g.og", {"w": np.float32(w)}).save("g.ogp")
        assert y("g.ogp") == [w[0], 2 * w[1]]


def test_a_linked_graph_reads_the_weights_that_compile_would():
    os.mkdir("other")
    os.symlink("../g.og", "other/g.og")
    np.savez("other/w.npz", w=np.float32([10, 20]))
    for path in ("g.og", "other/g.og"):
        assert y(path) == y(opgraph.compile(path))


def test_threads_share_one_engine(built):
    def call(n):
        return runtime.execute("g.og", {"x": np.float32([n, 1])}, "cpu")["y"].tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(64))) == [[3 * n, 4] for n in range(64)]
    assert len(built) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": []}, "backends is empty"),
        ({"backends": ["cudn"]}, "unknown back end cudn\nhint: did you mean"),
        ({"backends": 1}, "backends must be a name or a list of names"),
        ({"max_plans": -1}, "max_plans must be a whole number, 0 or more, not -1"),
        ({"max_workspace": "1G"}, "max_workspace must be a whole number"),
        ({"tune": "no"}, "tune must be True or False, not 'no'"),
        ({"allow_tf32": [1]}, "allow_tf32 must be True or False"),
        ({"hopper": False, "backends": "cudnn"}, "cuDNN cannot be kept from Hopper's instructions"),
        ({"device": "gpu"}, "unknown device gpu"),
        ({"device": "cpu:0"}, "unknown device cpu:0"),
        ({"device": ["cpu"]}, "unknown device"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(opgraph.Error, match=message):
        runtime.Engine("g.og", **options)
    with pytest.raises(opgraph.Error, match=message):
        runtime.execute("g.og", X, **options)


def test_execute_names_what_is_wrong():
    with pytest.raises(opgraph.Error, match="execute has no option tuning"):
        y("g.og", tuning=False)
    with pytest.raises(opgraph.Error, match=r"a model must be a path.* not int"):
        y(3)
    with pytest.raises(opgraph.Error, match=r"missing\.og"):
        y("missing.og")


@pytest.mark.parametrize(("fault", "warnings"), [(devices.NO_GPU, 0), ("its driver is too old", 1)])
def test_auto_says_once_why_it_passes_over_a_gpu_and_cuda_never_falls_back(
    fault, warnings, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "gpu_fault", lambda: fault)
    with caplog.at_level(logging.WARNING, "opgraph"):
        assert [runtime.Engine("g.og").device for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.messages == [f"opgraph runs on the CPU: {fault}"] * warnings
    with pytest.raises(opgraph.Error, match=f"device cuda:1 cannot be used: {fault}"):
        runtime.Engine("g.og", "cuda:1")


def test_map_gives_each_batchs_outputs_and_then_the_fault(device):
    engine, x = runtime.Engine("g.og", device), np.zeros(2, np.float32)

    def batches():
        for n in range(5):
            x[:] = n, -n  # the same array each time, as a reader would refill it
            yield {"x": x}
        yield {"x": np.zeros(3, np.float32)}

    found = []
    with pytest.raises(opgraph.Error, match="input x has shape"):
        found.extend(outputs["y"] for outputs in engine.map(batches()))
    assert [y.tolist() for y in found] == [[3 * n, -4 * n] for n in range(5)]
    assert list(engine.map([])) == []


def test_each_batch_starts_before_the_last_one_is_waited_for():
    events = []

    def start(n):
        events.append(f"start {n}")
        return lambda: events.append(f"finish {n}") or 1 / (2 - n)

    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(engine._one_ahead(start, range(9)))
    assert found == [0.5, 1]
    assert ", ".join(events) == "start 0, start 1, finish 0, start 2, finish 1, start 3, finish 2"
