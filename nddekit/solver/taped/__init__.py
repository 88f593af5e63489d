"""History functions that are plain mathematics, followed with no scan and no call of Python.

`fingerprint` parts a function into its structure and its numbers. `recording` calls a twin of it on
the symbols of `tape`, once for each structure, so a new lambda with other numbers finds its tape
ready. `discs` runs the tape in compiled code, and bounds what lies between its samples.
`tables` takes its place if the function reads a SciPy interpolant or calls `np.interp`.

Whatever any of these cannot take is left to `solver.sampling`.
"""
