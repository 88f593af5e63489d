"""The two ways to run the engine. Each owns its primitives, its memory and its driver.

`compiled` has Numba turn the engine into machine code, for a model that is machine code too.
`tensor` runs it as ordinary Python, for a field that is written in PyTorch.
"""
