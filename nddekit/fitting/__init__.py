"""Find a delay in measurements, and say how sure it is.

The parts, in the order in which a fit uses them:

data         `data`, and `observe` for what the instrument sees
parameters   `unknowns`, `bounds`; `opening`, `pasts`, `shaped` and `spline` for the history
the model    `pose` joins those into a `setup`, and `shots` solves it for many trials at once
likelihood   `likelihood` is the interface; `normal` and `counts` stand on `measurement`
search       `search` descends within the `box`, and `strategy` decides how hard
uncertainty  `inference`, with `profiles`, `nodelay` and `derived`
the answer   `result`, `report`, `forecast`, `comparison` and `pictures`
"""

from .calls import fit, study
from .comparison import Comparison, compare
from .result import Result

__all__ = ["Comparison", "Result", "compare", "fit", "study"]
