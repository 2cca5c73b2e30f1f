"""NVIDIA's libraries come from their wheels, whatever PyTorch does."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from commands import child_environment

PROGRAM = """
import sys

def use_pytorch():
    import torch
    ones = torch.ones(1, 8, 8, 8, device="cuda")
    assert torch.nn.functional.conv2d(ones, ones).item() == 512

if sys.argv[1] == "absent":
    sys.modules["torch"] = None
if sys.argv[1] == "first":
    use_pytorch()
import runtime
from networks import BLOCK, assert_as_on_cpu, compiled, inputs_for
plan = compiled(BLOCK)
engine = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])
if sys.argv[1] == "later":
    use_pytorch()
assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))
print(open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("pytorch", ["absent", "first", "later"])
def test_libraries_load_from_wheels(pytorch):
    if not any(d.name.replace("_", "-").startswith("nvidia-cudnn-cu") for d in metadata.distributions()):
        pytest.skip("cuDNN is not installed from its wheel")
    if pytorch != "absent" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no GPU support")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, pytorch],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    mapped = {line.split()[-1] for line in done.stdout.splitlines() if "/" in line}
    for library in ("libcudnn", "libcudart", "libnvrtc"):
        files = [file for file in mapped if Path(file).name.startswith(library)]
        assert files and all("-packages/nvidia/" in file for file in files), files
