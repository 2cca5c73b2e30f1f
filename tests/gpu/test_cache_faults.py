"""Processes that build real kernels and cuDNN plans into a cache that is shared, damaged or full."""

import signal
import subprocess
import sys

import pytest
from commands import FATAL, FULL, child_environment

import opgraph

BUILD = """
import resource, signal, sys
from networks import CONV, assert_as_on_cpu, compiled, inputs_for
import opgraph, runtime

plan, rounds = compiled(CONV), []
print(flush=True)
exec(sys.stdin.read())
engine = runtime.Engine(plan, "cuda", tune=False, backends=sys.argv[1:], progress=lambda *_: rounds.append(1))
assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))
print("built" if rounds else "found")
try:
    plan.save("p.ogp")
except opgraph.Error as error:
    print(error)
"""


@pytest.fixture(params=["cuda", "cudnn"])
def build(request, tmp_path):
    """Runs `count` processes at once, each after `setup`, and gives the lines that they print."""
    # With CuPy's and the driver's caches off, the only files written are opgraph's.
    environment = child_environment(
        OPGRAPH_CACHE=str(tmp_path / "cache"), CUPY_CACHE_IN_MEMORY="1", CUDA_CACHE_DISABLE="1"
    )
    command = [sys.executable, "-B", "-c", BUILD, request.param]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(setup="", count=1, status=0):
        processes = [subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) for _ in range(count)]
        assert [process.stdout.readline() for process in processes] == ["\n"] * count
        for process in processes:
            with process.stdin:
                process.stdin.write(setup)
        said = "".join(process.stdout.read() for process in processes)
        assert [process.wait() for process in processes] == [status] * count
        return said.splitlines()

    return run


def written(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_two_processes_fill_one_cache_for_a_third(build, tmp_path):
    assert sorted(build(count=2)) in (["built", "built"], ["built", "found"])
    before = written(tmp_path / "cache")
    assert build() == ["found"]
    assert written(tmp_path / "cache") == before
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize(("entries", "outcome"), [("*", "built"), ("cu*", "found")], ids=["all", "code"])
def test_damaged_entries_are_rebuilt_and_a_damaged_plan_file_is_refused(entries, outcome, build, tmp_path):
    build()
    files, damaged = list((tmp_path / "cache").glob(entries)), {}
    assert files
    for path in [*files, tmp_path / "p.ogp"]:
        damaged[path] = bytearray(path.read_bytes())
        damaged[path][len(damaged[path]) // 2] ^= 1
        path.write_bytes(damaged[path])
    with pytest.raises(opgraph.Error, match="checksum does not match"):
        opgraph.load(tmp_path / "p.ogp")
    assert build() == [outcome]
    assert [path.name for path, content in damaged.items() if path.read_bytes() == content] == []
    assert build() == ["found"]


def test_a_full_disk_and_a_kill_in_a_write_leave_the_old_plan_file_and_a_usable_cache(build, tmp_path):
    (tmp_path / "p.ogp").write_bytes(b"old")
    assert build(FULL) == ["built", "p.ogp: cannot write: File too large"]
    assert not list(tmp_path.rglob("*.tmp"))
    build(FATAL + FULL, status=-signal.SIGXFSZ)
    (draft,) = (tmp_path / "cache").glob(".*.tmp")
    assert (draft.stat().st_size, (tmp_path / "p.ogp").read_bytes()) == (1000, b"old")
    build()
    assert any(key.startswith(("cubin", "cudnn")) for key in opgraph.load(tmp_path / "p.ogp").cache)
