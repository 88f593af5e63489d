"""What PyTorch may have switched on around a solve: autocast, checkpoints, compilation, dice."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

P = ParamSpec("P")
Result = TypeVar("Result")
NOTHING = contextlib.nullcontext()


def autocasts() -> dict[str, torch.dtype]:
    """The dtype that autocast is using, for each kind of device on which it is on."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Turn off autocast, and keep graphs out of a checkpoint.

    The solver's own sums need every digit. And a checkpoint would repeat the whole solve each time
    that the sweep used a graph of the field.
    """
    with contextlib.ExitStack() as stack:
        for kind in autocasts():
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(outside_checkpoints())
        yield


def outside_checkpoints() -> AbstractContextManager[object]:
    """Let operations keep what their backward pass needs, even within a checkpoint."""
    try:
        with disable_saved_tensors_hooks("This raises if a checkpoint has set its hooks."):
            return NOTHING
    except RuntimeError:
        return saved_tensors_hooks(Tensor.detach, lambda x: x)


def outside_compilation(function: Callable[P, Result]) -> Callable[P, Result]:
    """`torch.compiler.disable`, without importing the compiler for those who do not use it."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Result:
        if _compiler_loaded():
            return _disabled(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return guarded


@functools.cache
def _disabled(function: Callable[P, Result]) -> Callable[P, Result]:
    return torch.compiler.disable(function)


def _compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def uncompiled() -> AbstractContextManager[object]:
    """Run compiled functions as plain Python, so that their operations can be watched."""
    return torch.compiler.set_stance("force_eager") if _compiler_loaded() else NOTHING


class Dice:
    """The state of the random generators, as it was when this was made."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state = self._now()

    def _now(self) -> list[Tensor]:
        state = [torch.get_rng_state()]
        if self.device.type != "cpu":
            state.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return state

    def _set(self, state: Sequence[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(state[1], self.device)

    def thrown(self) -> bool:
        """Whether random numbers have been drawn since."""
        return not all(map(torch.equal, self.state, self._now()))

    def rewind(self) -> None:
        """Go back to that state."""
        self._set(self.state)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Draw the same numbers as then, and afterwards go on as if none had been drawn."""
        now = self._now()
        self.rewind()
        try:
            yield
        finally:
            self._set(now)
