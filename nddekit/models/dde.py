"""Models written in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nddekit.arrays import as_array, as_tensor, attach

MAX_DELAYS = 10_000


class DDE(nn.Module):
    """The equation x'(t) = field(t, x(t), x(t - delays[0]), x(t - delays[1]), ...).

    Parameters
    ----------
    field : callable or module
        It gets t as a 0-d float64 tensor, and states shaped like the history. Gradients reach
        every tensor that it uses, whether a parameter or not.
    delays : number, sequence or 1-D tensor
        Numbers become the float64 parameter `delays`. Tensors are used as given. An empty
        sequence makes an ODE.

    Examples
    --------
    >>> DDE(lambda t, x, y: x * (1 - y), delays=1.5).delays.tolist()
    [1.5]
    """

    def __init__(self, field: Callable[..., Tensor], delays: Any = ()) -> None:
        super().__init__()
        if not callable(field):
            raise TypeError(f"field must be a function of (t, x, *delayed), not {field!r:.60}.")
        self.field = field
        self.delays = delays

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "delays":
            return super().__setattr__(name, value)
        tensor = as_tensor(value, "delays")
        if tensor.ndim > 1:
            raise ValueError(
                f"delays has the shape {tuple(tensor.shape)}, but an nk.DDE shares one 1-D set "
                "of delays. For a batch over delays, use an nk.equation."
            )
        if tensor.numel() > MAX_DELAYS:
            raise ValueError(f"There are {len(tensor):,} delays, and the limit is {MAX_DELAYS:,}.")
        if hasattr(self, "_parts"):
            del self._parts
        if isinstance(value, Tensor) or not tensor.requires_grad:
            return attach(
                self, name, value if isinstance(value, Tensor) else as_array(value).ravel()
            )
        if hasattr(self, name):
            delattr(self, name)
        return self.add_module("_parts", _Parts(value))

    def __getattr__(self, name: str) -> Any:
        if name == "delays" and hasattr(self, "_parts"):
            return self._parts()
        return super().__getattr__(name)


class _Parts(nn.Module):
    """Delays that were given one by one, some of them as tensors. Each solve stacks them anew."""

    def __init__(self, parts: Any) -> None:
        super().__init__()
        self.count = len(parts)
        for i, part in enumerate(parts):
            attach(self, str(i), part)

    def forward(self) -> Tensor:
        return torch.cat([getattr(self, str(i)).reshape(1) for i in range(self.count)])
