"""What the GPU back ends share: buffers, candidates, the tuner, programs and contexts.

Only `driver`, and the modules that run things, import CuPy. Candidates can be made and listed without it.
"""
