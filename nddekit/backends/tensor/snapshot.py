"""A field's tensors as they were at the solve, since they may change before its sweep."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .torch_internals import inside_transform


class Snapshot:
    """Copies of some tensors. Every write goes through `data`, which autograd does not notice."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        distinct = {} if inside_transform() else {id(x): x for x in tensors}
        self.tensors = [x for x in distinct.values() if x.layout is torch.strided]
        self.memories = [x.data for x in self.tensors]  # `x.data = other` leaves these behind
        self.copies = [_unexpanded(memory).clone() for memory in self.memories]

    @contextlib.contextmanager
    def restored(self) -> Iterator[bool]:
        """Give the tensors their old values for a while. Yields whether any had changed."""
        with contextlib.ExitStack() as undo:
            changed = False
            for x, memory, copy in zip(self.tensors, self.memories, self.copies, strict=True):
                if x.data_ptr() != memory.data_ptr():
                    changed = True
                    undo.callback(setattr, x, "data", x.data)
                    x.data = memory
                entries = _unexpanded(memory)
                if not torch.equal(entries, copy):
                    changed = True
                    undo.callback(entries.copy_, entries.clone())
                    entries.copy_(copy)
            yield changed


def _unexpanded(x: Tensor) -> Tensor:
    """A view that holds each of a broadcast tensor's entries once, and so can be written to."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]
