"""How long an engine's calls take."""

from __future__ import annotations

import time
from collections.abc import Mapping

import numpy as np

from runtime.engine import Engine


def latencies(engine: Engine, inputs: Mapping[str, np.ndarray], repeats: int) -> list[float]:
    """Seconds for each of `repeats` calls, after a warm-up, with the inputs already on the device."""
    if engine.device == "cuda":
        from runtime.gpu import driver

        on_gpu = {name: driver.to_device(array) for name, array in inputs.items()}
        out = engine(on_gpu)
        driver.time_each(lambda: engine(on_gpu, out), 10)
        return driver.time_each(lambda: engine(on_gpu, out), repeats)
    engine(inputs)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        engine(inputs)
        seconds.append(time.perf_counter() - start)
    return seconds
