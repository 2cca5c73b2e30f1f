import pytest

from runtime.device import gpu_fault


@pytest.fixture(autouse=True)
def cupy():
    if fault := gpu_fault():
        pytest.skip(fault)
    import cupy

    return cupy
