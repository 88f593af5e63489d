"""`solve`: histories, batches, threads, and the link between the engine and autograd."""

from .api import solve
from .solution import Solution

__all__ = ["Solution", "solve"]
