"""Find a delay in measurements, and say how sure it is."""

from .api import fit, study
from .result import Result

__all__ = ["Result", "fit", "study"]
