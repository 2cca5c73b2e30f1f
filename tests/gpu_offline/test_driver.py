"""CUDA's own failures, which need no GPU to happen."""

import pytest

import opgraph


def test_a_device_that_cuda_refuses_is_an_error():
    """One that other processes have filled fails at the same call."""
    pytest.importorskip("cupy")
    from runtime.gpu.device import driver

    with (
        pytest.raises(opgraph.Error, match="device cuda:999 cannot be used: cudaError"),
        driver.OnDevice(999),
    ):
        pass
