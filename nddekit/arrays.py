"""Numbers, lists, arrays and tensors as users give them."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

REAL_FORM = (
    "Give a complex state as two real ones: with z = u + i v, z' = (a + i b) z(t - tau) is "
    "u' = a u(t - tau) - b v(t - tau) and v' = b u(t - tau) + a v(t - tau)."
)
_SEQUENCES = list, tuple
_FLOAT64 = np.dtype(np.float64)


def as_array(value: object, name: str = "The value") -> np.ndarray:
    """A float64 copy on the host. What is masked, None or pandas' NA becomes NaN."""
    if isinstance(value, Tensor) and value.dtype is torch.float64:
        return value.numpy(force=True).copy()
    if _holds_tensor(value):
        tensor = as_tensor(value.cpu() if isinstance(value, Tensor) else value, name)
        return tensor.cpu().double().numpy(force=True).copy()
    return _from_numbers(value, name)


def _from_numbers(value: object, name: str) -> np.ndarray:
    """`as_array`, for what holds no tensor."""
    if type(value) is np.ndarray and value.dtype is _FLOAT64:
        return value.copy()
    array = np.asarray(value)
    if array.dtype.kind in "OU" and array.ndim:
        from pandas import isna

        try:
            array = np.where(isna(array), np.nan, array.astype(object)).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, with NaN where missing: {error}") from None
    if array.dtype.kind not in "fiub":
        if array.dtype.kind == "c":
            raise TypeError(f"{name} is complex, but must hold real numbers. {REAL_FORM}")
        fix = " Turn dates into, say, days since the first." if array.dtype.kind in "mM" else ""
        raise TypeError(f"{name} must hold real numbers, but it is {value!r:.60}.{fix}")
    array = array.astype(np.float64, order="C")
    if isinstance(value, np.ndarray) and np.ma.isMaskedArray(value):
        array[np.ma.getmaskarray(value)] = np.nan
    return array


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor as it is, or else a float64 one. Tensors inside a list keep their gradients."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{name} is complex, but must hold real numbers. {REAL_FORM}")
        return value if value.is_floating_point() else value.double()
    if not _holds_tensor(value):
        return torch.from_numpy(_from_numbers(value, name))
    parts = [as_tensor(part, name) for part in value]
    device = max((part.device for part in parts), key=lambda device: device.type != "cpu")
    return torch.stack([part.to(device) for part in torch.broadcast_tensors(*parts)])


def as_numbers(value: object, name: str) -> np.ndarray | Tensor:
    """`as_tensor` for what holds a tensor, and else `as_array`, which is quicker."""
    if type(value) is list and only_numbers(value):
        return np.fromiter(value, _FLOAT64, len(value))
    return as_tensor(value, name) if _holds_tensor(value) else _from_numbers(value, name)


def all_finite(x: Tensor) -> bool:
    """Whether no entry is NaN or infinite. A finite sum shows that, and is far quicker to take."""
    return math.isfinite(x.sum().item()) or bool(x.isfinite().all())


def only_numbers(values: list | tuple) -> bool:
    """Whether these are all Python's own floats and integers."""
    return {float, int}.issuperset(map(type, values))


def _holds_tensor(value: object) -> bool:
    if not isinstance(value, _SEQUENCES):
        return isinstance(value, Tensor)
    kinds = set(map(type, value))
    if kinds == {list} or kinds == {tuple}:  # a table, which is quicker to search as one row
        return _holds_tensor([*itertools.chain.from_iterable(value)])
    for kind in kinds:
        if issubclass(kind, (Tensor, *_SEQUENCES)):
            return any(map(_holds_tensor, value))
    return False


def attach(module: nn.Module, name: str, value: object) -> None:
    """Give a module a tensor as it is, or numbers as a new parameter, in place of any before."""
    tensor = as_tensor(value, name)
    if not (isinstance(value, Tensor) or tensor.requires_grad):
        tensor = nn.Parameter(tensor, requires_grad=tensor.numel() > 0)
    before = getattr(module, name, tensor)
    if isinstance(before, nn.Parameter) != isinstance(tensor, nn.Parameter):
        delattr(module, name)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def as_times(value: object, name: str, least: int) -> np.ndarray:
    """Finite times that increase, as a float64 array."""
    times = value if isinstance(value, Tensor) else as_numbers(value, name)
    if isinstance(times, Tensor):
        if times.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which is not supported. Detach it, and use "
                "solution(s) for derivatives in the time s."
            )
        times = as_array(times, name)
    if times.ndim != 1 or len(times) < least:
        raise ValueError(
            f"{name} must be a 1-D sequence of {least} or more times, not of shape {times.shape}."
        )
    # Every solve passes here. Times that rise hold no NaN, so only their ends can be infinite.
    # To search their bytes for a False is several times quicker than all().
    rising = times[1:] > times[:-1]
    if b"\0" in rising.tobytes() or not math.isfinite(times.item(-1) - times.item(0)):
        if not np.isfinite(times).all():
            raise ValueError(f"{name} must be finite times, but it holds NaN or infinity.")
        i = int(np.argmin(rising))
        raise ValueError(
            f"{name} must be strictly increasing, but {times[i]:g} at index {i} is followed by "
            f"{times[i + 1]:g}. Sort the times and drop repeats."
        )
    return times
