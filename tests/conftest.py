"""Fixtures that run one suite on every device and back end that is present."""

import os
from dataclasses import dataclass

import pytest

import opgraph
import runtime


@dataclass(frozen=True)
class Backend:
    """A device, and who may run convs and matmuls on it."""

    device: str
    backends: tuple[str, ...] | None = None

    def engine(self, plan, **options):
        """An untuned engine: timing candidates would multiply the time that the suite takes."""
        options = {"device": self.device, "tune": False, **options}
        try:
            return runtime.Engine(plan, backends=self.backends, **options)
        except opgraph.Error as error:
            if self.backends != ("cudnn",) or "no allowed back end" not in str(error):
                raise
        return runtime.Engine(plan, **options)


BACKENDS = {"cpu": Backend("cpu"), "cuda": Backend("cuda", ("cuda",)), "cudnn": Backend("cuda", ("cudnn",))}


def _require(device):
    if device == "cuda":
        from runtime.device import gpu_fault

        if fault := gpu_fault():
            pytest.skip(fault)


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless OPGRAPH_CACHE names one."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("OPGRAPH_CACHE"):
            patch.setenv("OPGRAPH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield os.environ["OPGRAPH_CACHE"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    _require(request.param)
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The CPU; the GPU with our own kernels alone ("cuda"); and with cuDNN, if it takes the graph."""
    chosen = BACKENDS[request.param]
    _require(chosen.device)
    return chosen


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
