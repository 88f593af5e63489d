"""Every use of PyTorch beyond its documented interface."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pull(value: Tensor, cotangent: Tensor, inputs: tuple[Tensor, ...]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, keeping the graph, without argument checks that double its time."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward((value,), (cotangent,), True, False, inputs, True, False)


def add_each(totals: list[Tensor], parts: Sequence[Tensor], factor: float) -> None:
    """totals[i] += factor parts[i], in one call."""
    torch._foreach_add_(totals, tuple(parts), alpha=factor)


def magnitudes(tensors: list[Tensor]) -> list[float]:
    """The largest magnitude in each tensor."""
    return [size.item() for size in torch._foreach_norm(tensors, math.inf)] if tensors else []


def version(x: Tensor) -> int:
    """A count that rises whenever the tensor is written to."""
    return 0 if x.is_inference() else x._version


def has_hooks(x: Tensor) -> bool:
    """Whether `register_hook` was called on the tensor."""
    return bool(x._backward_hooks)


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient a node of autograd's graph gathers, if it is such a node."""
    return getattr(node, "variable", None)


def inside_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()
