"""An equation, once it has been read."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import sympy
from numpy.typing import ArrayLike
from sympy.core.function import AppliedUndef
from torch import Tensor, nn

from nddekit.backends.compiled.driver import Program
from nddekit.checks import require_known

from .codegen import TorchFunction, compile_model
from .delays import Delays, find_delays
from .distributed import Distributed, GammaAverage, UniformAverage
from .lowering import EVENT, INTEGRAL, JUMP, STAIRCASE, STATE, Lowered, T
from .model import EquationModel
from .neutral import Slope
from .shapes import Shape, entries, flattened, layout, with_entries
from .tracing import Traced, parts_of, symbol
from .typeset import as_latex, as_text


class Equation:
    """A family of models. Call it with parameter values to get one.

    Attributes
    ----------
    states, parameters, inputs : tuple of str
        The names of single numbers. An array is listed entry by entry, as "W[0, 1]".
    defaults, shapes : dict
        By the function's arguments, in which an array is whole.
    entries : dict
        For each of `parameters`, its argument and its index there.
    layout : list
        For each of `defaults`, its slice of `parameters` and its shape.
    rhs : tuple of SymPy expressions
        In the time `t`, the parameters' `symbols`, and `calls` such as x(t - tau).
    """

    def __init__(self, traced: Traced) -> None:
        self.name = traced.name
        self.t = traced.t
        self.states = traced.states
        self.inputs = traced.inputs
        self.parameters = traced.parameters
        self.defaults = traced.defaults
        self.shapes = traced.shapes
        self.rhs = traced.rhs
        taken = {"_definition", "_shapes", "state_count", *vars(nn.Module())}
        for name in self.defaults:
            if hasattr(EquationModel, name) or name in taken:
                raise ValueError(
                    f"A model already has an attribute {name!r}. Rename the parameter."
                )
        self.entries = entries(self.defaults, self.shapes)
        self.layout = layout(self.defaults, self.shapes)
        self.symbols = {name: symbol(name) for name in self.parameters}
        self.lowered = Lowered(traced)

    def current(self) -> "Equation":
        """The equation as its function reads now. What is returned never changes."""
        return self

    def __call__(self, /, *args: object, **values: ArrayLike | Tensor) -> EquationModel:
        """A model. A name is an argument's, or that of one entry of an array."""
        reading = self.current()
        if args:
            example = ", ".join(f"{name}={value}" for name, value in reading.defaults.items())
            raise TypeError(f"Give parameters by name, as in {reading.name}({example:.200}).")
        arguments = dict(reading.defaults)
        changes: dict[str, dict[Shape, ArrayLike | Tensor]] = {}
        for name, value in values.items():
            if name in arguments:
                arguments[name] = value
                continue
            known = reading.entries if "[" in name else arguments
            require_known(name, known, f"parameter of {reading.name}", TypeError)
            array, index = reading.entries[name]
            changes.setdefault(array, {})[index] = value
        for name, parts in changes.items():
            arguments[name] = with_entries(name, arguments[name], reading.shapes[name], parts)
        return EquationModel(self, arguments)

    def blocks(self, values: Iterable[Tensor]) -> list[Tensor]:
        """A model's tensors as (*batch, entries). Side by side, they are the `parameters`."""
        pairs = zip(values, self.layout, strict=True)
        return [flattened(value, shape) for value, (_, shape) in pairs]

    def flatten(self, values: Iterable[Tensor]) -> list[Tensor]:
        """From a model's tensors, one for each of `parameters`, in the shape of its batch."""
        flat: list[Tensor] = []
        for value, (_, shape) in zip(values, self.layout, strict=True):
            flat += flattened(value, shape).unbind(-1) if shape else [value]
        return flat

    def __reduce__(self) -> tuple[Any, ...]:
        return Equation, (self.lowered.traced,)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return as_text(self.lowered.traced)

    def latex(self, values: Mapping[str, str] | None = None) -> str:
        """The equations as LaTeX, followed by any values of the parameters."""
        return as_latex(self.lowered.traced, values or {})

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self.latex()}$"

    @functools.cached_property
    def calls(self) -> set[AppliedUndef]:
        """The terms such as x(t) and u(t - tau) in `rhs`."""
        return parts_of(self.rhs, AppliedUndef)

    @functools.cached_property
    def _delays(self) -> Delays:
        return find_delays(self.rhs, self.t, self.symbols)

    @property
    def lookbacks(self) -> list[sympy.Expr]:
        """How far back each delayed state or input is read."""
        return self._delays.lookbacks

    @property
    def delay_parameters(self) -> tuple[str, ...]:
        """The parameters that appear in a lookback."""
        return self._delays.parameters

    @property
    def durations(self) -> tuple[str, ...]:
        """The delay parameters that are lengths of time, and so not negative; see `Delays`."""
        return self._delays.durations

    @functools.cached_property
    def distributed(self) -> list[Distributed]:
        """The distributed delays in `rhs`."""
        return [term for part in self.lowered.integrands.values() for term in part.terms]

    @functools.cached_property
    def neutral(self) -> bool:
        """Whether `rhs` reads a slope."""
        return bool(parts_of(self.rhs, Slope))

    @functools.cached_property
    def kernel_shapes(self) -> tuple[str, ...]:
        """The parameters that are the shape of a gamma kernel, and so are positive."""
        shapes = {term.shape for term in self.distributed if isinstance(term, GammaAverage)}
        return tuple(name for name, s in self.symbols.items() if s in shapes)

    @functools.cached_property
    def window_ends(self) -> list[tuple[str, str]]:
        """The pairs of parameters that are only the ends of a `Uniform`, and so may be swapped."""
        names = {s: name for name, s in self.symbols.items()}
        windows = [term for term in self.distributed if isinstance(term, UniformAverage)]
        pairs = []
        for low, high in dict.fromkeys(term.args[2:] for term in windows):
            bodies = {term: term.body for term in windows if term.args[2:] == (low, high)}
            rest = sympy.Tuple(*self.rhs).xreplace(bodies)
            if low in names and high in names and not rest.has(low, high):
                pairs.append((names[low], names[high]))
        return pairs

    @functools.cached_property
    def compiled(self) -> Program:
        """The right-hand side and its derivatives as machine code."""
        return compile_model(self.lowered)

    @functools.cached_property
    def torch_rhs(self) -> TorchFunction:
        """f(p, t, *z) in PyTorch; see `Lowered`."""
        return TorchFunction(self.lowered, self.lowered.rhs)

    @functools.cached_property
    def torch_times(self) -> list[TorchFunction]:
        """Each lookup's α(p, t, *z) in PyTorch."""
        return [TorchFunction(self.lowered, [lookup.time]) for lookup in self.lowered.lookups]

    @functools.cached_property
    def torch_lags(self) -> TorchFunction:
        """The constant delays of the state, as a function of (p, t) in PyTorch."""
        constant = [j for j in self.lowered.lookups if j.source == STATE and not j.varying]
        return TorchFunction(self.lowered, [T - lookup.time for lookup in constant])

    @functools.cached_property
    def lag_columns(self) -> list[int] | None:
        """Where those delays are among the `parameters`, if each is simply a parameter."""
        constant = [j for j in self.lowered.lookups if j.source == STATE and not j.varying]
        places = [self.lowered.places.get(T - lookup.time) for lookup in constant]
        return [place[1] for place in places if place] if all(places) else None

    @property
    def lags(self) -> tuple[sympy.Expr, ...]:
        """The distinct delays of the state, for an equation that passes `require_plain`."""
        return tuple(self.lowered.lags.values())

    def require_plain(self, what: str, jumps: bool = True) -> None:
        """Refuse all but constant, sharp delays of the state, on behalf of `what`."""
        for lookup in self.lowered.lookups:
            kinds = {
                "a neutral term": lookup.neutral,
                "an event": lookup.source == EVENT,
                "a distributed delay": lookup.source == INTEGRAL,
                "an input": lookup.source in self.inputs,
                "a delay that varies": lookup.source == STATE and lookup.varying,
                "a jump": not jumps and lookup.source in (JUMP, STAIRCASE),
            }
            for kind in filter(kinds.__getitem__, kinds):
                raise ValueError(
                    f"{what} cannot take the term {lookup.text} of {self.name}, which is {kind}. "
                    "nk.solve takes it, and backward() on a loss of its solution gives the "
                    "gradients. So do nk.fit and nk.train."
                )

    def autonomous_form(self) -> tuple[list[sympy.Expr], list[Any], list[list[Any]]]:
        """The right-hand side in plain symbols: those of x(t), and those of x(t - lag) by lag."""
        rows = {
            row: [sympy.Dummy(x, real=True) for x in self.states] for row in (0, *self.lowered.lags)
        }
        delayed = [rows[row] for row, _ in zip(self.lowered.lags, self.lags, strict=True)]
        places = {call: self.lowered.place_of(call) for call in self.calls}
        plain = {call: rows[row][column] for call, (row, column) in places.items() if row in rows}
        return [part.xreplace(plain) for part in self.rhs], rows[0], delayed
