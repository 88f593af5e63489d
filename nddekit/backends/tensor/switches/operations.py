"""PyTorch's operations that switch, and those that have a scale of their own, by name."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.resolution import PHASE, RATIO, TRANSITION

SHARP = 1e-12  # the width over which `normalize` smooths its jump by default

Operand = Any  # a tensor or a number
Cells = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from levels to their cells' ends


class Form(NamedTuple):
    """One use of an operation, as a switch."""

    argument: Tensor
    level: Tensor
    cells: Cells
    result: Callable[[Tensor], Operand]  # of the operation, at any levels
    corner: bool = False  # whether the result is continuous


def _between(edges: Any) -> Cells:
    """Cells whose level is the number of edges below them."""

    def cells(level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = np.concatenate([[-np.inf], torch.as_tensor(edges).numpy(force=True), [np.inf]])
        return ends[level.astype(int)], ends[level.astype(int) + 1]

    return cells


TWO_SIDES = _between([0.0])
THREE_SIGNS = _between([0.0, 0.0])  # zero is a cell of its own, since a state can rest there
ROUNDINGS: dict[str, Cells] = {
    "floor": lambda level: (level, level + 1),
    "ceil": lambda level: (level - 1, level),
    "round": lambda level: (level - 0.5, level + 0.5),
    "trunc": lambda level: (level - (level <= 0), level + (level >= 0)),
}


def _above(compare: Callable[..., Tensor], input: Operand, other: Operand) -> Form:
    return Form(input - other, compare(input, other), TWO_SIDES, torch.clone)


def _below(compare: Callable[..., Tensor], input: Operand, other: Operand) -> Form:
    return _above(compare, other, input)


def _sign(input: Tensor) -> Form:
    return Form(input.clone(), input.detach().sign() + 1, THREE_SIGNS, lambda level: level - 1)


def times_sign(k: Operand, g: Tensor) -> Form:
    """k sign(g), however it was written; see `quotients`."""
    return _sign(g)._replace(result=lambda level: k * (level - 1))


def _heaviside(input: Tensor, values: Tensor) -> Form:
    return _sign(input)._replace(result=lambda level: torch.where(level == 1, values, level / 2))


def _normalize(input: Tensor, dim: Any = 1, eps: float = SHARP, **_: Any) -> Form | None:
    """A vector with one entry becomes its sign."""
    single = isinstance(dim, int) and input.shape[dim] == 1
    return _sign(input) if single and eps <= SHARP else None


def _copysign(input: Tensor, other: Operand) -> Form | None:
    if not isinstance(other, Tensor):
        return None
    negative = other.signbit()
    return Form(-other, negative, TWO_SIDES, lambda level: input.abs().where(~level, -input.abs()))


def _rounded(way: str, input: Tensor, decimals: int = 0) -> Form:
    scale = 10**decimals
    argument = input * scale
    level = getattr(torch, way)(argument.detach())
    return Form(argument, level, ROUNDINGS[way], lambda level: level / scale)


def _quotient(input: Operand, other: Operand, rounding_mode: str | None = None) -> Form | None:
    if rounding_mode is None:
        return None
    level = torch.div(input, other, rounding_mode=rounding_mode).detach()
    return Form(input / other, level, ROUNDINGS[rounding_mode], torch.clone)


def _remainder(way: str, input: Operand, other: Operand = 1) -> Form | None:
    form = _quotient(input, other, way)
    return form and form._replace(result=lambda level: input - other * level)


def _cast(input: Tensor, *args: Any, **kwargs: Any) -> Form | None:
    """`to` or `type`, which truncate if they make integers."""
    dtypes = [getattr(x, "dtype", x) for x in (*args, *kwargs.values())]
    for dtype in dtypes:
        if dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
            return _rounded("trunc", input)._replace(result=operator.methodcaller("to", dtype))
    return None


def _bucket(input: Operand, boundaries: Tensor, **options: Any) -> Form | None:
    if boundaries.ndim != 1 or not isinstance(input, Tensor) or "sorter" in options:
        return None
    level = torch.searchsorted(boundaries, input.contiguous(), **options)
    argument = input.clone()
    if boundaries.requires_grad and len(boundaries):
        # To raise the nearest edge is to lower the argument, so the gradient passes through that.
        middles = (boundaries[1:] + boundaries[:-1]).detach() / 2
        edge = boundaries[torch.searchsorted(middles, input.contiguous())]
        argument = input - (edge - edge.detach()).to(input.dtype)
    return Form(argument, level, _between(boundaries), torch.clone)


def _searchsorted(sorted_sequence: Tensor, input: Operand, **options: Any) -> Form | None:
    return _bucket(input, sorted_sequence, **options)


def _threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Form:
    form = _above(operator.gt, input, threshold)
    return form._replace(result=lambda level: input.where(level, value))


def _hardshrink(input: Tensor, lambd: float = 0.5) -> Form:
    return _above(operator.gt, input.abs(), lambd)._replace(result=input.mul)


def _corner(argument: Tensor, above: Operand, below: Operand) -> Form:
    """A corner on which autograd takes the slope of `below`.

    A stage may lie exactly on a corner. It has the slope of its step only if each level, that of
    the corner itself too, stands for the slope that autograd gives there.
    """

    def result(level: Tensor) -> Tensor:
        return torch.where(level, above, below)

    return Form(argument, argument > 0, TWO_SIDES, result, corner=True)


def _even_corner(argument: Tensor, above: Tensor, below: Tensor, plain: Tensor) -> Form:
    """A corner on which the `plain` result has the mean of both slopes, so it is a cell itself."""

    def result(level: Tensor) -> Tensor:
        return torch.where(level == 1, plain, torch.where(level == 2, above, below))

    level = (argument > 0).long() + (argument >= 0)
    return Form(argument, level, THREE_SIGNS, result, corner=True)


def _leaky(input: Tensor, negative_slope: Operand = 0.01, inplace: bool = False) -> Form:
    return _corner(input.clone(), input, input * negative_slope)


def _prelu(input: Tensor, weight: Tensor) -> Form:
    shape = [-1, *[1] * (input.ndim - 2)] if weight.numel() > 1 else []  # for each channel
    return _leaky(input, weight.reshape(shape))


def _larger(input: Tensor, other: Operand = None, *_: Any, **__: Any) -> Form | None:
    if not isinstance(other, Tensor):
        return None
    return _even_corner(input - other, input, other, input.maximum(other))


def _smaller(input: Tensor, other: Operand = None, *_: Any, **__: Any) -> Form | None:
    if not isinstance(other, Tensor):
        return None
    return _even_corner(input - other, other, input, input.minimum(other))


def _clamp(input: Tensor, min: Operand = None, max: Operand = None) -> Form:
    if max is None:
        return _corner(min - input, min, input)
    if min is None:
        return _corner(input - max, max, input)

    def result(outside: Tensor) -> Tensor:
        return torch.where(outside[1], max, torch.where(outside[0], min, input))

    argument = torch.stack(torch.broadcast_tensors(min - input, input - max))
    return Form(argument, argument > 0, TWO_SIDES, result, corner=True)


def _hardtanh(
    input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Form:
    """A clamp, except that autograd takes it to be flat on its corners."""
    clamp = _clamp(input, min_val, max_val)
    return clamp._replace(level=clamp.argument >= 0)


def by_name(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in table.items() for name in names.split()}


# Each takes the operation's own arguments, and gives None if that use of it is no switch.
SWITCHES: dict[str, Callable[..., Form | None]] = by_name(
    {
        "gt greater": functools.partial(_above, operator.gt),
        "ge greater_equal": functools.partial(_above, operator.ge),
        "lt less": functools.partial(_below, operator.gt),
        "le less_equal": functools.partial(_below, operator.ge),
        "sign sgn": _sign,
        "signbit": lambda input: Form(-input, input.signbit(), TWO_SIDES, torch.clone),
        "heaviside": _heaviside,
        "copysign": _copysign,
        "normalize": _normalize,
        "floor": functools.partial(_rounded, "floor"),
        "ceil": functools.partial(_rounded, "ceil"),
        "round": functools.partial(_rounded, "round"),
        "trunc fix": functools.partial(_rounded, "trunc"),
        "long": lambda input: _cast(input, torch.int64),
        "int": lambda input: _cast(input, torch.int32),
        "to type type_as": _cast,
        "div divide": _quotient,
        "floor_divide floordiv ifloordiv": functools.partial(_quotient, rounding_mode="floor"),
        "rfloordiv": lambda other, input: _quotient(input, other, "floor"),
        "remainder mod imod": functools.partial(_remainder, "floor"),
        "rmod": lambda other, input: _remainder("floor", input, other),
        "fmod frac": functools.partial(_remainder, "trunc"),
        "bucketize": _bucket,
        "searchsorted": _searchsorted,
        "threshold": _threshold,
        "hardshrink": _hardshrink,
    }
)
JUMPS = SWITCHES.keys() - {
    "to",
    "type",
    "type_as",
    "div",
    "divide",
    "normalize",
}  # those seldom switch
SIGN = "g / abs(g)"
# Autograd fails on these, though their derivative is 0. So their results always come from the form.
UNDIFFERENTIABLE = {"heaviside", "floor_divide", "floordiv", "ifloordiv", "rfloordiv", SIGN}
UNDIFFERENTIABLE |= {"normalize"}  # whose own slope is huge within SHARP of zero
# A corner in time can hide a pulse, as in relu(1 - abs(t - c)). One in the state matters only to
# the gradient, whose integrand jumps there.
CORNERS: dict[str, Callable[..., Form | None]] = by_name(
    {
        "abs absolute": lambda input: _even_corner(input.clone(), input, -input, input.abs()),
        "relu": lambda input, inplace=False: _corner(input.clone(), input, 0),
        "relu6": lambda input, inplace=False: _hardtanh(input, 0, 6),
        "leaky_relu": _leaky,
        "prelu": _prelu,
        "max maximum": _larger,
        "min minimum": _smaller,
        "fmax": lambda input, other: _clamp(input, other),
        "fmin": lambda input, other: _clamp(input, None, other),
        "clamp clip clamp_min": _clamp,
        "clamp_max": lambda input, max: _clamp(input, None, max),
        "hardtanh": _hardtanh,
    }
)
# The kind of scale that each function has in its first argument; see `engine.resolution`.
SCALES: dict[str, int] = by_name(
    {
        "sin cos tan sinc": PHASE,
        "exp exp2 expm1 sinh cosh tanh asinh arcsinh atan arctan erf erfc": TRANSITION,
        "sigmoid special_expit special_erf special_ndtr softplus silu gelu softmax": TRANSITION,
        "log log2 log10 reciprocal rsqrt rdiv rtruediv": RATIO,
    }
)
# These level off so fast that a bump made of them does not show from afar. So does 1 / (1 + uⁿ).
LEVELLING = {"exp", "exp2", "expm1", "sinh", "cosh", "tanh", "erf", "erfc", "sigmoid"}
LEVELLING |= {"special_expit", "special_erf", "special_ndtr", "softplus", "silu", "gelu"}
# A corner after one of these is a network's hidden unit, and any other is a *ramp*.
LAYERS = {"linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "einsum"}
LAYERS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
FLAT_POWER = 4
DIVISIONS = {"div", "divide", "truediv", "true_divide"}
POLES = DIVISIONS | {"rsqrt", "reciprocal"}
COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
EQUALITIES = {"eq", "ne"}
POWERS = {"pow", "ipow", "rpow"}
# These hand a tensor's numbers to Python or NumPy, where nothing can be watched.
ESCAPES = {"item", "__float__", "tolist", "numpy", "__array__"}
# These jump where no single argument passes an edge. So does any other that makes integers.
BRANCH_CUTS = {"atan2", "arctan2", "angle"}
STEADY = {"eq", "ne", "isnan", "isinf", "isfinite", "isclose"}  # these change only for an instant


def lasting_writes(target: Tensor, index: Any) -> Tensor | None:
    """Which writes of target[index] = value last, or None if no entry is written twice."""
    parts = index if isinstance(index, tuple) else [index]
    if not any(isinstance(part, Tensor | list | np.ndarray) for part in parts):
        return None
    places = torch.arange(target.numel(), device=target.device).view(target.shape)[index]
    order = torch.arange(places.numel(), device=target.device).view(places.shape)
    last = places.new_zeros(target.numel())
    last.scatter_reduce_(0, places.flatten(), order.flatten(), "amax")
    lasting = last[places] == order
    return None if lasting.all() else lasting


@functools.lru_cache(maxsize=8)
def inside_script(script: Any) -> tuple[bool, list[bool]]:
    """Whether a function or method in TorchScript may jump, and which of its arguments it uses."""
    graph = script.inlined_graph
    names = set(re.findall(r"aten::(\w+?)_?\(", str(graph)))
    used = [bool(argument.uses()) for argument in graph.inputs()]
    is_method = isinstance(script, torch.ScriptMethod)
    return not names.isdisjoint(JUMPS | BRANCH_CUTS | POLES), used[is_method:]
