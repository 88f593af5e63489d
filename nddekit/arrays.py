"""Numbers, lists, arrays and tensors as users give them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_NUMBERS = 500_000_000


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor as it is, or else a float64 one. Tensors inside a list keep their gradients."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{name} is complex. Give its real and imaginary parts as two states.")
        return value if value.is_floating_point() else value.double()
    if isinstance(value, list | tuple) and _holds_tensor(value):
        parts = [as_tensor(part, name) for part in value]
        device = max((part.device for part in parts), key=lambda device: device.type != "cpu")
        return torch.stack([part.to(device) for part in torch.broadcast_tensors(*parts)])
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, but it is {value!r:.60}.")
    return torch.from_numpy(array.astype(np.float64, order="C"))


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def as_array(value: Tensor | np.ndarray) -> np.ndarray:
    """A float64 copy on the host."""
    array = value.numpy(force=True) if isinstance(value, Tensor) else value
    return array.astype(np.float64, order="C")


def as_times(value: Any, name: str, least: int) -> np.ndarray:
    """Finite times that increase, as a float64 array."""
    tensor = as_tensor(value, name)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which is not supported. Detach it, and use solution(s) "
            "for derivatives in the time s."
        )
    times = as_array(tensor)
    if times.ndim != 1 or len(times) < least:
        raise ValueError(
            f"{name} must be a 1-D sequence of {least} or more times, not of shape {times.shape}."
        )
    rising = times[1:] > times[:-1]
    if np.count_nonzero(rising) < len(rising) or not -np.inf < times[0] <= times[-1] < np.inf:
        if not np.isfinite(times).all():
            raise ValueError(f"{name} must be finite times, but it holds NaN or infinity.")
        i = int(np.argmin(rising))
        raise ValueError(
            f"{name} must be strictly increasing, but {times[i]:g} at index {i} is followed by "
            f"{times[i + 1]:g}. Sort the times and drop repeats."
        )
    return times


def check_output(numbers: int) -> None:
    """Refuse a result that would exhaust the memory."""
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"The result would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
            "Ask for fewer times, or split the batch."
        )
