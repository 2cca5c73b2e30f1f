"""What the GPU back ends share: buffers, candidates, the tuner, programs and contexts.

Only `driver`, `libcuda`, `clocks` and `transfer` use CuPy. Candidates can be made and listed without it.
"""
