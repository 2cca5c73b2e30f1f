"""What the GPU back ends share: buffers, candidates, the tuner, programs and contexts.

Only `driver`, `libcuda`, `clocks` and `transfer` use CuPy. Candidates can be made and listed without it.
"""

import os
import tempfile


def _spare_cupy_a_read_only_home() -> None:
    """CuPy 14 fails to import, or later to compile, if it cannot write its own cache of kernels."""
    folder = os.path.expanduser("~/.cupy/kernel_cache")
    while not os.path.exists(folder) and folder != (parent := os.path.dirname(folder)):
        folder = parent
    if "CUPY_CACHE_DIR" not in os.environ and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        # The folder need only exist: nothing is read from it or written to it.
        os.environ.update(CUPY_CACHE_DIR=tempfile.gettempdir(), CUPY_CACHE_IN_MEMORY="1")


_spare_cupy_a_read_only_home()
