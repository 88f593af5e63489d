"""The delay solver and its adjoint, written once and run two ways.

Read `work` for the vocabulary, then `forward` and `adjoint`. They are plain Python over a few
array primitives. `compiled` gives those primitives Numba bodies, and `tensors` PyTorch ones.
"""
