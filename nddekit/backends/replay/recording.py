"""One call of a field, as a list of PyTorch's operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ..tensor.surroundings import Dice, uncompiled
from . import Refusal
from .continuity import sign_of
from .graph import DTYPES, Number
from .operations import FILLS, KNOWN, MODELLED

FLOATS = (float, np.floating)
TENSORS = (Tensor, nn.Parameter)  # and no other subclass
METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype"}
METADATA |= {"device", "is_cpu", "is_cuda", "is_floating_point", "is_complex", "layout"}
ESCAPES = {"item", "bool", "tolist", "numpy", "array", "__float__", "__int__", "index"}
IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "mod", "floordiv")}
IN_PLACE |= {"__iand__", "__ior__", "__ixor__", "__setitem__"}
# These change their arguments, or something else that outlives the call, and do not say so.
SILENT_WRITERS = {"__set__", "backward", "register_hook", "instance_norm"}
SHARERS = {"numpy", "array", "dlpack", "untyped_storage", "storage", "data_ptr"}  # of memory


class Step(NamedTuple):
    """One operation that depends on t or on the state."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Sequence[Tensor]
    in_place: bool


@functools.cache
def _plain_name(name: str) -> tuple[str, bool]:
    """An operation's name without its underscores, and whether it writes to its first argument."""
    if name in ("__float__", "__int__"):  # which are not the casts float() and int()
        return name, False
    if name in IN_PLACE:
        return name.removeprefix("__i").strip("_"), True
    return name.strip("_"), name.endswith("_") and not name.endswith("__")


def _flatten(value: Any, leaves: list[Any]) -> list[Any]:
    """Append all that is nested in some arguments, with marks for how it is nested."""
    for part in value:
        if type(part) in (tuple, list):
            leaves.append((type(part), len(part)))
            _flatten(part, leaves)
        elif type(part) is slice:
            leaves.append(slice)
            _flatten((part.start, part.stop, part.step), leaves)
        else:
            leaves.append(part)
    return leaves


class Recording(TorchFunctionMode):
    """Calls a field once. The *traced* tensors are its arguments, and those made from them.

    The arguments hold NaN, so a constant that was made from them out of sight holds NaN too.

    Attributes
    ----------
    constants, numbers : list
        The other tensors that the steps use, and their Python floats.
    signature : list
        It is the same for two calls that differ only in the values of those.
    derived : dict
        By their ids, the tensors that the call made from constants.
    sources : dict
        What the derived ones were made from: a leaf, and the tensor that it stands in for.
    """

    def __init__(self, field: Callable[..., Tensor], state: Tensor, delays: int) -> None:
        time = torch.from_numpy(np.array(math.nan))
        blank = np.full((1 + delays, *state.shape), math.nan, DTYPES[state.dtype])
        self.arguments = [time, *(torch.from_numpy(blank[r, ...]) for r in range(1 + delays))]
        self.traced = {id(x): number for number, x in enumerate(self.arguments)}
        self.steps: list[Step] = []
        self.constants: list[Tensor] = []
        self.numbers: list[float] = []
        self.signature: list[Any] = [blank.shape, state.dtype]
        self.derived: dict[int, Tensor] = {}
        self.sources: dict[int, tuple[Tensor, Tensor]] = {}
        self.taped = torch.is_grad_enabled()
        self._constants: dict[int, int] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._dice: Dice | None = None
        self._refusal: Refusal | None = None
        try:
            with uncompiled(), self:
                self.result = field(*self.arguments)
        except Exception as error:  # if the fault is the field's own, tensors will meet it too
            self._refusal = self._refusal or Refusal(f"raised {type(error).__name__}")
        finally:
            if self._dice and self._dice.thrown():
                self._dice.rewind()
                self._refusal = Refusal("draws random numbers")
        if self._refusal:
            raise self._refusal
        self.signature.append(self._token(self.result))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._watch(func, args, kwargs or {})
        except Refusal as refusal:
            self._refusal = self._refusal or refusal  # in case the field catches it
            raise

    def _watch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        full_name = func.__name__
        name, in_place = _plain_name(
            func.__self__.__name__ if full_name == "__get__" else full_name
        )
        if name in METADATA:
            return func(*args, **kwargs)
        leaves = _flatten(args, [])
        if kwargs:
            in_place = in_place or bool(kwargs.get("inplace"))
            _flatten(kwargs.items(), leaves)
        writes = in_place and id(args[0] if args else None) not in self.traced
        writes = writes or (name == "batch_norm" and kwargs.get("training", True))
        if writes or full_name in SILENT_WRITERS or kwargs.get("out") is not None:
            raise Refusal(f"writes to a tensor, with `{full_name}`")
        used = leaves[MODELLED.get(name, slice(None))]
        if name not in FILLS and self.traced.keys().isdisjoint(map(id, used)):
            if name in SHARERS:
                raise Refusal(f"may write to a tensor, through `{full_name}`")
            return self._compute(func, args, kwargs)

        self._require_known(name, kwargs)
        result = func(*args, **kwargs)
        results = [args[0]] if in_place else result if type(result) in (tuple, list) else [result]
        for x in results:
            if not (isinstance(x, Tensor) and x.dtype in DTYPES and x.is_cpu):
                if name in FILLS:
                    return result
                raise Refusal(f"uses `{name}` to make indices, or numbers of another dtype")
        self.signature += [func, *map(self._token, leaves)]
        if name in ("pow", "rpow"):  # which is worked out differently for each exponent
            self.signature += [x for x in leaves if isinstance(x, FLOATS)]
        elif name in FILLS:
            self.signature.append(result.dtype)
        kwargs = {key: self._kept(value) for key, value in kwargs.items()}
        self.steps.append(Step(name, func, self._kept(args), kwargs, results, in_place))
        for x in results:
            self.traced.setdefault(id(x), len(self.traced))
        return result

    def _require_known(self, name: str, kwargs: dict[str, Any]) -> None:
        if name in ESCAPES:
            raise Refusal("branches on a value, or turns t or the state into Python's numbers")
        if name == "dropout" and kwargs.get("training", True) and kwargs.get("p", True):
            raise Refusal("draws random numbers")
        if name not in KNOWN:
            raise Refusal(f"uses `{name}`")
        if torch.is_grad_enabled() != self.taped:
            raise Refusal("turns gradients on or off")

    def _token(self, value: Any) -> Any:
        """What the signature keeps of an argument."""
        if isinstance(value, Tensor):
            number = self.traced.get(id(value))
            return (Tensor, number) if number is not None else self._constant(value)
        if isinstance(value, FLOATS):
            return float, sign_of(float(value))
        if isinstance(value, np.ndarray):
            raise Refusal("combines the state with a NumPy array")
        return type(value), value

    def _constant(self, x: Tensor) -> Any:
        number = self._constants.setdefault(id(x), len(self.constants))
        if number < len(self.constants):
            return number
        ordinary = type(x) in TENSORS and x.is_cpu and x.layout is torch.strided
        if not ordinary or x.is_complex() or (x.is_floating_point() and x.dtype not in DTYPES):
            raise Refusal("uses a tensor that is not a plain one of real numbers on the CPU")
        self.constants.append(x)
        indices = None if x.dtype in DTYPES else x.numpy().tobytes()
        return x.shape, x.dtype, self.taped and x.requires_grad, indices

    def _kept(self, value: Any) -> Any:
        """Arguments with their lists copied, as the field may add to them, and floats numbered."""
        if type(value) in (tuple, list):
            return type(value)([x if type(x) in TENSORS else self._kept(x) for x in value])
        if isinstance(value, FLOATS):
            self.numbers.append(float(value))
            return Number(len(self.numbers) - 1, float(value))
        return value

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Leave an operation on constants to PyTorch."""
        self._dice = self._dice or Dice(torch.device("cpu"))
        # Its graph keeps copies, since the constants may change before the sweep.
        with saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            result = func(*self._cut(args), **{key: self._cut(x) for key, x in kwargs.items()})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor) and x.grad_fn and id(x) not in self.sources:
                self.derived[id(x)] = x
        return result

    def _cut(self, value: Any) -> Any:
        """Arguments with a stand-in for each outside tensor that has a graph of its own."""
        if type(value) in (tuple, list):
            return type(value)(map(self._cut, value))
        if not (self.taped and isinstance(value, Tensor) and value.requires_grad):
            return value
        if id(value) in self.derived:
            return value
        leaf = value
        if value.grad_fn:
            leaf = self._stand_ins.setdefault(id(value), value.detach().requires_grad_())
        self.sources.setdefault(id(leaf), (leaf, value))
        return leaf
