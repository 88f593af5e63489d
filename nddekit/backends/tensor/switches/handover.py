"""Switches that fall on the very time at which one solve is continued by another.

Rounding may start the new solve on either side of such a switch. So it starts with the levels that
the earlier solve had there, and whichever of the two has not yet made the jump makes it.
"""

import numpy as np
import torch
from torch import Tensor

from .evidence import ROUNDING_UNITS, largest
from .operations import Form
from .reading import Reading, numbers

SAME = 1e-10  # of the field's arguments: a crossing is located only so closely


def still_near(start: Reading, form: Form, level: Tensor) -> Tensor:
    """Which entries the new solve finds in the cells of these earlier levels, or just outside."""
    size = max(map(largest, start.arguments))
    g = numbers(form.argument)
    low, high = form.cells(numbers(level))
    rounding = max(ROUNDING_UNITS * torch.finfo(start.value.dtype).eps, SAME)
    near = np.maximum(low - g, g - high) <= rounding * np.maximum(abs(g), size)
    return torch.as_tensor(near, device=level.device).view(level.shape)
