"""Every use of PyTorch beyond its documented interface."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def pull(value: Tensor, cotangent: Tensor, inputs: tuple[Tensor, ...]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, keeping the graph, without argument checks that double its time."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward((value,), (cotangent,), True, False, inputs, True, False)


@contextlib.contextmanager
def muted(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Keep the tensors' hooks from running, while parts of their gradients are gathered."""
    silenced = [(hooks, dict(hooks)) for leaf in leaves if (hooks := leaf._backward_hooks)]
    try:
        for hooks, _ in silenced:
            hooks.clear()
        yield
    finally:
        for hooks, kept in silenced:
            hooks.update(kept)


def leaf_of(node: Any) -> Tensor:
    """The leaf whose gradient this last node of autograd's graph gathers."""
    return node.variable


def registries(module: torch.nn.Module) -> list[dict]:
    """The dictionaries in which a module keeps its parameters, its buffers and its modules."""
    return [module._parameters, module._buffers, module._modules]


def inside_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()
