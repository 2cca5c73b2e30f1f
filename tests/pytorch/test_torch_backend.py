"""Under `torch.compile`, the engine runs what it can, and the rest stays in PyTorch."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from opgraph.torch.piece import say_once  # noqa: E402
from opgraph.torch.runner import Route  # noqa: E402

GROUP = "torch_dynamo_backends"
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]


def compiled(model, **options):
    torch.compiler.reset()
    say_once.cache_clear()
    backend = EntryPoint("opgraph", PROJECT["entry-points"][GROUP]["opgraph"], GROUP).load()
    return torch.compile(model, backend=backend, options={"tune": False}, **options)


@pytest.fixture
def calls(monkeypatch):
    """The engine of each call."""
    found, call = [], Route.__call__
    monkeypatch.setattr(Route, "__call__", lambda self, *args: found.append(self.engine) or call(self, *args))
    return found


def test_one_engine_serves_every_batch_until_the_weights_change(device, calls):
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(inplace=True)).to(device).eval()
    fast = compiled(model, dynamic=True)
    for batch in (3, 5):
        assert_close(fast(x := torch.randn(batch, 8, device=device)), model(x))
    model[0].weight.neg_()
    assert_close(fast(x), model(x))
    assert len(calls) == 3 and calls[0] is calls[1] is not calls[2]


def test_what_the_engine_lacks_is_named_and_stays_in_pytorch(device, calls, caplog):
    def function(x, total):
        y = torch.lgamma(x.abs() + 1).tanh()
        total += y
        return {"y": y}

    x, ours, theirs = torch.randn(3, 4, device=device), *torch.ones(2, 3, 4, device=device).unbind()
    ours = ours.clone()
    assert_close(compiled(function)(x, ours), function(x, theirs))
    assert_close(ours, theirs)
    assert "aten.lgamma stays in PyTorch" in caplog.text
    assert len(calls) == 2


def test_training_stays_in_pytorch(device, calls, caplog):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device), torch.randn(3, 4, device=device)
    assert_close(compiled(model)(x), model(x))
    assert model[1].num_batches_tracked == 2 and "it is in training mode" in caplog.text
    with torch.enable_grad():
        compiled(model[0])(x).sum().backward()
    assert_close(model[0].weight.grad, x.sum(0).expand(4, 4))
    assert "its gradients are needed" in caplog.text and not calls
