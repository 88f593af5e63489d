"""The operations of PyTorch that can be replayed, by name. None of them can make a field jump."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ..tensor.switches.operations import by_name
from . import Refusal
from .graph import Number, Value

MOST_FACTORS = 32  # a whole power up to this is a product
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
GELU_CUBIC = 0.044715

# These only rearrange the entries of their first argument, so they are done to its places.
REARRANGEMENTS = {
    *("getitem", "select", "narrow", "index_select", "gather", "unbind", "split", "chunk"),
    *("tensor_split", "split_with_sizes", "cat", "concat", "concatenate", "stack", "hstack"),
    *("vstack", "column_stack", "view", "reshape", "flatten", "unflatten", "ravel", "squeeze"),
    *("unsqueeze", "view_as", "reshape_as", "expand", "expand_as", "broadcast_to", "repeat"),
    *("tile", "repeat_interleave", "T", "mT", "t", "transpose", "swapaxes", "permute", "movedim"),
    *("moveaxis", "flip", "roll", "diagonal", "atleast_1d", "atleast_2d", "contiguous", "clone"),
}
COPIES = {"to", "type", "type_as", "float", "double", "cpu", "as_tensor", "dropout", "positive"}
FILLS = by_name({"zeros empty zeros_like empty_like new_zeros new_empty": 0})
FILLS |= by_name({"ones ones_like new_ones": 1})
# These take only a shape or a dtype from some arguments. The slice holds those whose values count.
MODELLED = by_name({"to type_as view_as reshape_as expand_as": slice(1)})
MODELLED |= by_name({"new_tensor new_full full_like": slice(1, None)})


def _add(input: Any, other: Any, alpha: Any = None) -> Value:
    other = other if alpha is None else _either(input, other).builder.apply("mul", other, alpha)
    return input + other if isinstance(input, Value) else other + input


def _sub(input: Any, other: Any, alpha: Any = None) -> Value:
    builder = _either(input, other).builder
    return builder.value(input) - (other if alpha is None else builder.value(other) * alpha)


def _mul(input: Any, other: Any) -> Value:
    return _either(input, other).builder.apply("mul", input, other)


def _div(input: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Refusal("rounds a quotient, which may make it jump")
    return _either(input, other).builder.value(input) / other


def _either(input: Any, other: Any) -> Value:
    return input if isinstance(input, Value) else other


def _pow(input: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value):
        return exponent.builder.apply("pow", input, exponent)
    n = exponent.value if isinstance(exponent, Number) else exponent
    if n < 0:
        return 1 / _pow(input, -n)
    if n == 0.5:
        return input.apply("sqrt")
    if n % 1 or not 0 < n <= MOST_FACTORS:
        return input.apply("pow", n)
    if n == 1:
        return input
    half = _pow(input, n // 2)
    return half * half * input if n % 2 else half * half


def _corner(operation: str, input: Any, *others: Any) -> Value:
    return input.builder.corner(operation, input, *others)


def _leaky_relu(input: Value, negative_slope: Any = 0.01) -> Value:
    above = _corner("relu", input)
    return above + (input - above) * negative_slope


def _prelu(input: Value, weight: Value) -> Value:
    channels = [-1, *[1] * (len(input.shape) - 2)] if weight.places.numel() > 1 else []
    return _leaky_relu(input, weight.moved("reshape", channels))


def _elu(input: Value, alpha: Any = 1) -> Value:
    above = input.apply("relu")
    return above + (input - above).apply("expm1") * alpha


def _clamp(input: Value, min: Any = None, max: Any = None, way: str = "at_least") -> Value:
    if min is not None:
        input = _corner(way, input, min)
    return input if max is None else -_corner(way, -input, -input.builder.value(max))


def _hardtanh(input: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return _clamp(input, min_val, max_val, "above")


def _maximum(input: Value, other: Any = None, *_: Any, **__: Any) -> Value:
    if not isinstance(other, Value):
        raise Refusal("takes the largest or the least along an axis")
    return _corner("maximum", input, other)


def _minimum(input: Value, other: Any = None, *_: Any, **__: Any) -> Value:
    return -_maximum(-input, -other if isinstance(other, Value) else None)


def _softplus(input: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return input.builder.apply("softplus", input * beta, threshold) / beta


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        step = (input * math.sqrt(0.5)).apply("erf")
    else:
        step = (math.sqrt(2 / math.pi) * (input + GELU_CUBIC * _pow(input, 3))).apply("tanh")
    return 0.5 * input * (1 + step)


def _linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    if len(weight.shape) == 2 and (bias is None or len(bias.shape) < 2):
        return input.builder.product(input, weight.moved("t"), bias)
    product = _matmul(input, weight.moved("t"))
    return product if bias is None else product + bias


def _matmul(input: Value, other: Value) -> Value:
    if len(other.shape) == 1:
        return _matmul(input, other.moved("unsqueeze", -1)).moved("squeeze", -1)
    if len(other.shape) == 2:
        return input.builder.product(input, other)
    if len(input.shape) == 1:
        return _matmul(other.moved("transpose", -1, -2), input)
    if len(input.shape) == 2:
        flipped = _matmul(other.moved("transpose", -1, -2), input.moved("t"))
        return flipped.moved("transpose", -1, -2)
    return _sum(input.moved("unsqueeze", -1) * other.moved("unsqueeze", -3), -2)


def _sum(input: Value, dim: Any = None, keepdim: bool = False, **options: Any) -> Value:
    """A product with a column of ones."""
    dim = options.pop("axis", dim)
    keepdim = options.pop("keepdims", keepdim)
    if options.keys() - {"dtype"}:
        raise Refusal(f"gives a sum the option `{min(options)}`")
    count = len(input.shape)
    named = [dim] if isinstance(dim, int) else dim or range(count)
    axes = sorted(axis % count for axis in named) if count else []
    rest = [axis for axis in range(count) if axis not in axes]
    terms = math.prod(input.shape[axis] for axis in axes)
    rows = input.moved("permute", rest + axes).moved("reshape", -1, terms)
    total = input.builder.product(rows, input.builder.value(1).moved("expand", terms, 1))
    shape = [1 if a in axes else n for a, n in enumerate(input.shape) if keepdim or a in rest]
    return total.moved("reshape", shape)


def _mean(input: Value, *args: Any, **options: Any) -> Value:
    total = _sum(input, *args, **options)
    return total / (input.places.numel() // total.places.numel())


def _var(
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Value:
    if isinstance(dim, bool):  # as in x.var(False)
        dim, unbiased = None, dim
    centred = input - _mean(input, dim, True)
    total = _sum(centred * centred, dim, keepdim)
    count = input.builder.value(input.places.numel() // total.places.numel())
    return total / (count - (unbiased if correction is None else correction))


def _norm(
    input: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Value:
    if options.pop("ord", p) not in (2, "fro", None):
        raise Refusal("takes a norm other than the default one")
    return _sum(input * input, dim, keepdim, **options).apply("length")


def _cumsum(input: Value, dim: int) -> Value:
    builder = input.builder
    upper = torch.ones(input.shape[dim], input.shape[dim], dtype=torch.bool).triu()
    matrix = Value(builder, builder.value(1).places.where(upper, builder.value(0).places))
    return builder.product(input.moved("movedim", dim, -1), matrix).moved("movedim", -1, dim)


def _diff(input: Value, n: int = 1, dim: int = -1) -> Value:
    for _ in range(n):
        length = input.shape[dim] - 1
        input = input.moved("narrow", dim, 1, length) - input.moved("narrow", dim, 0, length)
    return input


def _einsum(equation: str, *operands: Value) -> Value:
    """Spread each operand along every axis, multiply, and sum. PyTorch lines up the axes."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in given and "..." not in wanted):
        raise Refusal("uses `einsum` without the axes of its result")
    summed = "".join(sorted(set(given) - set(wanted) - set(".,")))
    ones = [torch.ones_like(x.places) for x in operands]
    factors = []
    for i, x in enumerate(operands):
        places = torch.einsum(f"{given}->{wanted}{summed}", *ones[:i], x.places, *ones[i + 1 :])
        factors.append(Value(x.builder, places))
    product = functools.reduce(operator.mul, factors)
    return _sum(product, range(-len(summed), 0)) if summed else product


def _pad(input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    if mode != "constant":
        return Value(input.builder, nn.functional.pad(input.places, pad, mode))
    padded = nn.functional.pad(input.places + 1, pad)
    return Value(
        input.builder, (padded - 1).where(padded > 0, input.builder.value(value or 0).places)
    )


def _filled(input: Value, *size_and_value: Any, fill_value: Any = None, **_: Any) -> Value:
    return input.builder.value(size_and_value[-1] if fill_value is None else fill_value)


def _chunks(input: Value, count: int, dim: int = -1) -> list[Value]:
    return [Value(input.builder, part) for part in input.places.chunk(count, dim)]


def _glu(input: Value, dim: int = -1) -> Value:
    value, gate = _chunks(input, 2, dim)
    return value * gate.apply("sigmoid")


def _gru_cell(
    input: Value, hx: Value, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None
) -> Value:
    given = _chunks(_linear(input, w_ih, b_ih), 3)
    held = _chunks(_linear(hx, w_hh, b_hh), 3)
    reset, update = ((given[i] + held[i]).apply("sigmoid") for i in range(2))
    new = (given[2] + reset * held[2]).apply("tanh")
    return new + update * (hx - new)


def _normalised(centred: Value, variance: Value, eps: Any, weight: Any, bias: Any) -> Value:
    result = centred / (variance + eps).apply("sqrt")
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


def _batch_norm(
    input: Value, mean: Value, variance: Value, weight: Any, bias: Any, eps: Any, **_: Any
) -> Value:
    """With the running statistics. `recording` refuses one that is in training."""
    channels_last = input.moved("movedim", 1, -1)
    return _normalised(channels_last - mean, variance, eps, weight, bias).moved("movedim", -1, 1)


def _rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    eps = np.finfo(input.builder.dtype).eps if eps is None else eps
    square = _mean(input * input, range(-len(normalized_shape), 0), True)
    return _normalised(input, square, eps, weight, None)


def _layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    axes = range(-len(normalized_shape), 0)
    centred = input - _mean(input, axes, True)
    return _normalised(centred, _mean(centred * centred, axes, True), eps, weight, bias)


def _group_norm(
    input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    groups = input.moved("reshape", input.shape[0], num_groups, -1)
    result = _layer_norm(groups, groups.shape[-1:], eps=eps).moved("reshape", input.shape)
    channels = [-1, *[1] * (len(input.shape) - 2)]
    result = result if weight is None else result * weight.moved("reshape", channels)
    return result if bias is None else result + bias.moved("reshape", channels)


def _swapped(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda other, input, **options: rule(input, other, **options)


def _function(name: str) -> Callable[..., Value]:
    return lambda input: input.apply(name)


# Each takes the operation's own arguments, with a `Value` for each tensor.
SMOOTH: dict[str, Callable[..., Value]] = by_name(
    {
        "add radd": _add,
        "sub subtract": _sub,
        "rsub": _swapped(_sub),
        "mul rmul multiply": _mul,
        "div divide truediv true_divide": _div,
        "rdiv rtruediv": _swapped(_div),
        "reciprocal": lambda input: 1 / input,
        "neg negative": operator.neg,
        "pow": _pow,
        "rpow": _swapped(_pow),
        "square": lambda input: input * input,
        "sqrt": _function("sqrt"),
        "rsqrt": lambda input: 1 / input.apply("sqrt"),
        "lerp": lambda input, end, weight: input + (end - input) * weight,
        "atan arctan": _function("atan"),
        "asinh arcsinh": _function("asinh"),
        "sigmoid special_expit": _function("sigmoid"),
        "silu": lambda input: input * input.apply("sigmoid"),
        "softplus": _softplus,
        "log_sigmoid": lambda input: -_softplus(-input, 1, math.inf),
        "mish": lambda input: input * _softplus(input, 1, math.inf).apply("tanh"),
        "softsign": lambda input: input / (1 + input.apply("abs")),
        "tanhshrink": lambda input: input - input.apply("tanh"),
        "gelu": _gelu,
        "elu": _elu,
        "celu": lambda input, alpha=1: _elu(input / alpha) * alpha,
        "linear": _linear,
        "matmul mm mv bmm dot": _matmul,
        "rmatmul": _swapped(_matmul),
        "addmm": lambda input, mat1, mat2: input + _matmul(mat1, mat2),
        "sum": _sum,
        "mean": _mean,
        "var": _var,
        "cumsum": _cumsum,
        "diff": _diff,
        "einsum": _einsum,
        "outer": lambda input, vec2: input.moved("unsqueeze", 1) * vec2,
        "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
        "pad": _pad,
        "full_like new_full": _filled,
        "glu": _glu,
        "gru_cell": _gru_cell,
        "batch_norm": _batch_norm,
        "rms_norm": _rms_norm,
        "layer_norm": _layer_norm,
        "group_norm": _group_norm,
    }
)
for _name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf"):
    SMOOTH[_name] = _function(_name)
CORNERED: dict[str, Callable[..., Value]] = by_name(
    {
        "relu": functools.partial(_corner, "relu"),
        "abs absolute": functools.partial(_corner, "abs"),
        "leaky_relu": _leaky_relu,
        "prelu": _prelu,
        "selu": lambda input: SELU_SCALE * _elu(input, SELU_ALPHA),
        "clamp clip clamp_min": _clamp,
        "clamp_max": lambda input, max: _clamp(input, None, max),
        "hardtanh": _hardtanh,
        "relu6": lambda input: _hardtanh(input, 0, 6),
        "hardswish": lambda input: input * _hardtanh(input + 3, 0, 6) / 6,
        "hardsigmoid": lambda input: _hardtanh(input + 3, 0, 6) / 6,
        "norm linalg_vector_norm": _norm,
        "std": lambda *args, **options: _var(*args, **options).apply("length"),
        "max maximum": _maximum,
        "min minimum": _minimum,
    }
)
KNOWN = {*REARRANGEMENTS, *COPIES, *FILLS, *SMOOTH, *CORNERED}
KNOWN |= {"setitem", "copy", "where", "masked_fill"}  # which `translation` does itself


def rearranges(name: str, args: Any) -> bool:
    """`view` can also read the same bits as another dtype."""
    return name in REARRANGEMENTS and not any(isinstance(x, torch.dtype) for x in args)
