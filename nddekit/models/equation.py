"""Models written as mathematics."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import sympy
import torch
from sympy.core.function import AppliedUndef
from sympy.printing.latex import LatexPrinter
from torch import Tensor, nn

from nddekit.arrays import as_tensor, attach
from nddekit.checks import require_known

from .codegen import Compiled, TorchFunction, compile_model
from .delays import find_delays
from .lowering import STAIRCASE, STATE, Lowered, T
from .tracing import Traced, symbol, trace


class Equation:
    """A family of models. Call it with parameter values to get one.

    Attributes
    ----------
    states, parameters, inputs : tuple of str
    delay_parameters, durations : tuple of str
        The parameters that set a delay, and those of them that are never negative; see `Delays`.
    rhs : tuple of SymPy expressions
        In the time `t`, the parameters' `symbols`, and `calls` such as x(t - tau).
    lookbacks : list of SymPy expressions
        How far back each delayed state or input is read.
    """

    def __init__(self, traced: Traced) -> None:
        self.name, self.t, self.states, self.inputs, self.defaults, self.rhs = traced
        self.parameters = tuple(self.defaults)
        for name in self.parameters:
            if hasattr(EquationModel, name) or name in ("equation", *vars(nn.Module())):
                raise ValueError(
                    f"A model already has an attribute {name!r}. Rename the parameter."
                )
        self.symbols = {name: symbol(name) for name in self.parameters}
        self.lowered = Lowered(traced)
        self.calls = sympy.Tuple(*self.rhs).atoms(AppliedUndef)
        delays = find_delays(self.rhs, self.t, self.symbols)
        self.lookbacks, self.delay_parameters, self.durations = delays
        self.workspaces: dict[Any, list[Any]] = {}  # idle memory for the compiled engine

    def __call__(self, /, *args: Any, **values: Any) -> "EquationModel":
        if args:
            example = ", ".join(f"{name}={value}" for name, value in self.defaults.items())
            raise TypeError(f"Give parameters by name, as in {self.name}({example}).")
        for name in values:
            require_known(name, self.defaults, f"parameter of {self.name}", TypeError)
        return EquationModel(self, self.defaults | values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Equation, (self.lowered.traced,)

    def __deepcopy__(self, _: Any) -> "Equation":
        return self

    def __repr__(self) -> str:
        return "\n".join(
            f"{x}'({self.t}) = {f}" for x, f in zip(self.states, self.rhs, strict=True)
        )

    def latex(self, values: dict[str, str] | None = None) -> str:
        """The equations as LaTeX, followed by any values of the parameters."""
        names = {s: _latex_name(name) for name, s in self.symbols.items()}
        rows = [
            rf"\frac{{d{_latex_name(x)}}}{{d{sympy.latex(self.t)}}} &= "
            + Printer({"symbol_names": names}).doprint(f)
            for x, f in zip(self.states, self.rhs, strict=True)
        ]
        listed = [f"{_latex_name(name)} = {value}" for name, value in (values or {}).items()]
        return (
            r"\begin{aligned}"
            + r" \\ ".join(rows)
            + r"\end{aligned}"
            + (r" \qquad " + r",\ ".join(listed) if listed else "")
        )

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self.latex()}$"

    @functools.cached_property
    def compiled(self) -> Compiled:
        """The right-hand side and its derivatives as machine code."""
        return compile_model(self.lowered)

    @functools.cached_property
    def torch_rhs(self) -> Callable[..., Tensor]:
        """f(p, t, *z) in PyTorch; see `Lowered`."""
        return TorchFunction(self.lowered, self.lowered.rhs)

    @functools.cached_property
    def torch_times(self) -> list[Callable[..., Tensor]]:
        """Each lookup's α(p, t, *z) in PyTorch."""
        return [TorchFunction(self.lowered, [lookup.time]) for lookup in self.lowered.lookups]

    @functools.cached_property
    def torch_lags(self) -> Callable[..., Tensor]:
        """The constant delays of the state, as a function of (p, t) in PyTorch."""
        constant = [j for j in self.lowered.lookups if j.source == STATE and not j.varying]
        return TorchFunction(self.lowered, [T - lookup.time for lookup in constant])

    @property
    def lags(self) -> tuple[sympy.Expr, ...]:
        """The distinct delays of the state, which must be constant."""
        for lookup in self.lowered.lookups:
            if lookup.source == STATE and lookup.varying:
                raise ValueError(f"The delay in {lookup.text} varies. This needs constant delays.")
        return tuple(self.lowered.lags.values())

    def autonomous_form(self) -> tuple[list[sympy.Expr], list[Any], list[list[Any]]]:
        """The right-hand side in plain symbols: those of x(t), and those of x(t - lag) by lag."""
        rows = {
            row: [sympy.Dummy(x, real=True) for x in self.states] for row in (0, *self.lowered.lags)
        }
        delayed = [rows[row] for row, _ in zip(self.lowered.lags, self.lags, strict=True)]
        places = {call: self.lowered.place_of(call) for call in self.calls}
        plain = {call: rows[row][column] for call, (row, column) in places.items() if row in rows}
        return [part.xreplace(plain) for part in self.rhs], rows[0], delayed


class Printer(LatexPrinter):
    """Writes 1 - a x as people do, where SymPy has -a x + 1."""

    def _as_ordered_terms(self, expr: sympy.Expr, order: Any = None) -> list[sympy.Expr]:
        *terms, last = super()._as_ordered_terms(expr, order)
        leads = last.is_Number and last > 0 and terms[0].could_extract_minus_sign()
        return [last, *terms] if leads else [*terms, last]


def _latex_name(name: str) -> str:
    text = sympy.latex(sympy.Symbol(name.strip("_") or "p"))
    return rf"\mathrm{{{text}}}" if text.isalpha() and len(text) > 1 else text


class EquationModel(nn.Module):
    """An equation with values for its parameters, each an attribute of that name."""

    def __init__(self, equation: Equation, values: dict[str, Any]) -> None:
        super().__init__()
        self.equation = equation
        for name, value in values.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "equation" or name not in self.equation.defaults:
            return super().__setattr__(name, value)
        return attach(self, name, value)

    def values(self) -> dict[str, Tensor]:
        """Each parameter's tensor, in the order of the equation's arguments."""
        own: dict[str, Any] = self._parameters
        names = self.equation.parameters
        return {name: own[name] if name in own else getattr(self, name) for name in names}

    def numbers(self) -> dict[str, float]:
        """Each parameter's value, for calls that take one model and not a batch."""
        for name, value in self.values().items():
            if value.numel() != 1:
                shape = tuple(value.shape)
                raise ValueError(f"{name} is a batch of the shape {shape}. Give it one value.")
        return {name: value.item() for name, value in self.values().items()}

    def replace(self, /, **values: Any) -> "EquationModel":
        """A new model with these values, and copies of the others."""
        copies = {name: value.tolist() for name, value in self.values().items()}
        return self.equation(**(copies | values))

    @property
    def delays(self) -> Tensor:
        """The constant delays of the state, along the last axis."""
        zero = torch.zeros((), dtype=torch.float64)
        return self.equation.torch_lags(list(self.values().values()), zero)

    def field(self, t: Any, x: Tensor, *delayed: Tensor) -> Tensor:
        """The right-hand side in PyTorch, called like the field of an `nk.DDE`."""
        equation = self.equation
        if equation.inputs or len(delayed) != len(equation.lags):
            raise ValueError("field() takes one delayed state for each delay, and has no inputs.")
        p, t = list(self.values().values()), as_tensor(t, "t")
        z, states = [x], iter(delayed)
        for lookup, time in zip(equation.lowered.lookups, equation.torch_times, strict=True):
            if not lookup.switch:
                z.append(next(states))
            elif lookup.source == STAIRCASE:
                z.append(time(p, t, *z).floor().to(x))
            else:
                z.append((time(p, t, *z) > 0).to(x))
        value = equation.torch_rhs(p, t, *z)
        return value.expand(torch.broadcast_shapes(value.shape, x.shape))

    def _shown(self) -> dict[str, str]:
        return {
            name: f"{value.item():.4g}"
            if value.ndim == 0
            else f"({'×'.join(map(str, value.shape))})"
            for name, value in self.values().items()
        }

    def __repr__(self) -> str:
        return f"{self.equation.name}({', '.join(f'{k}={v}' for k, v in self._shown().items())})"

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self.equation.latex(self._shown())}$"


@overload
def equation(function: Callable[..., Any], /) -> Equation: ...
@overload
def equation(*, inputs: Sequence[str]) -> Callable[[Callable[..., Any]], Equation]: ...
def equation(function: Callable[..., Any] | None = None, /, *, inputs: Sequence[str] = ()) -> Any:
    """Turn a function written with SymPy into a delay equation that solves as machine code.

    After `t`, arguments without a default are the states, and those with one are the parameters.
    The function returns one expression for each state. Delays are read off those expressions.

    Parameters
    ----------
    inputs : sequence of str
        Arguments that are measured inputs, to be given to `solve` as `Series`.

    Examples
    --------
    >>> @equation
    ... def logistic(t, x, r=1.0, tau=1.0):
    ...     return r * x(t) * (1 - x(t - tau))
    >>> logistic(r=1.75)
    logistic(r=1.75, tau=1)
    """

    def decorate(function: Callable[..., Any]) -> Equation:
        made = Equation(trace(function, [inputs] if isinstance(inputs, str) else inputs))
        made.__doc__ = function.__doc__
        return made

    return decorate if function is None else decorate(function)
