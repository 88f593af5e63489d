"""A lowered equation as code: one C function for the engine, and PyTorch functions."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import sympy
import torch
from torch import Tensor

from nddekit.backends.compiled.driver import Program
from nddekit.backends.compiled.integrals import Average, Integral
from nddekit.engine.problem import Wiring

from .fading import fading_roles
from .feeders import feeders
from .gauges import bump_gauges, find_gauges, root_gauges
from .integrands import Convolution
from .listing import Listing
from .lowering import EVENT, INTEGRAL, PARAMETER_ROW, STAIRCASE, Lowered, T
from .machine import Assembler, MachineCode, load
from .rewriting import JUMP, SMOOTH

# The engine calls it with these, where `stride` is the length of a row of z.
_ARGUMENTS = (
    "i64 %job, i64 %linearise, double %t, double* %z, i64 %stride, double* %p, "
    "double* %out, double* %jacobian"
)
# A switch is off at 0, and a stair begins at its whole number. See `Lookups.eager`.
EAGER = {JUMP: -1, STAIRCASE: 1}


def compile_model(lowered: Lowered, sources: Sequence[str] | None = None) -> Program:
    """One function whose job 0 is f and whose job 1 + j is α_j, each with its sparse Jacobian.

    The next job gives the gauges' arguments, with no Jacobian, and further ones give what the
    distributed delays depend on. An integrand is compiled with its equation's `sources`.
    """
    bumps = [] if sources else bump_gauges(lowered)
    roles = [] if sources else fading_roles(lowered)
    sources = sources or lowered.sources
    states = {place for place, (row, _) in lowered.places.items() if row != PARAMETER_ROW}
    listing = Listing(lowered.places, states)
    jobs: list[list[str]] = []
    entries: list[tuple[int, int, int]] = []
    job_start = [0]

    def add_job(outputs: Iterable[sympy.Expr], sloping: bool = True) -> int:
        results = [listing.record(output) for output in outputs]
        slopes = []
        for row, result in enumerate(results if sloping else []):
            found = listing.slopes(result)
            for place in sorted(found, key=lowered.places.__getitem__):
                slopes.append((len(entries), found[place]))
                entries.append((row, *lowered.places[place]))
        jobs.append(_job(lowered, listing, len(jobs), results, slopes))
        job_start.append(len(entries))
        return len(jobs) - 1

    add_job(lowered.rhs)
    for lookup in lowered.lookups:
        add_job([lookup.time])
    roots = root_gauges(lowered)
    gauges = find_gauges(lowered) + bumps + roots
    add_job([gauge.argument for gauge in gauges], sloping=False)
    integrals = []
    averages = []
    for row, part in lowered.integrands.items():
        if isinstance(part, Convolution):
            job = add_job(lowered.rewrite(term.at(sympy.S.Zero)) for term in part.terms)
            for argument in lowered.arguments_of(part):
                add_job([argument])
            landmark = lowered.place_of(part.reading)[0] - 1
            source = sources.index(part.source)
            averages.append(Average(row - 1, job, landmark, source, part.linear, len(part.terms)))
        else:
            job = add_job(lowered.arguments_of(part))
            program = compile_model(lowered.inner[row], sources)
            integrals.append(Integral(row - 1, job, program, part.endless))
    cases = " ".join(f"i64 {job}, label %job{job}" for job in range(len(jobs)))
    body = [f"switch i64 %job, label %end [{cases}]", "end:", "ret void"]
    body += [line for job in jobs for line in job]
    return Program(
        function=MachineCode(_ARGUMENTS, body),
        states=len(lowered.rhs),
        parameters=sum(row == PARAMETER_ROW for row, _ in lowered.places.values()),
        wiring=_wiring(lowered, sources),
        job_start=np.array(job_start),
        entries=np.array(entries, dtype=np.int64).reshape(-1, 3),
        gauge_kinds=[gauge.kind for gauge in gauges],
        integrals=integrals,
        root_gauges=len(roots),
        averages=averages,
        roles=roles,
    )


def _wiring(lowered: Lowered, sources: Sequence[str]) -> Wiring:
    lookups = lowered.lookups
    used = defaultdict(list)
    for row, column in lowered.places.values():
        used[row].append(column)
    entries = [used[1 + j] for j in range(len(lookups))]
    return Wiring(
        source=[sources.index(lookup.source) for lookup in lookups],
        varying=[lookup.varying for lookup in lookups],
        causal=[lookup.causal for lookup in lookups],
        staircase=[lookup.source == STAIRCASE for lookup in lookups],
        neutral=[lookup.neutral for lookup in lookups],
        event=[lookup.source == EVENT for lookup in lookups],
        once=[lowered.is_lagged(lookup) for lookup in lookups],
        integral=[lookup.source == INTEGRAL for lookup in lookups],
        blur=[lookup.blur for lookup in lookups],
        eager=[EAGER.get(lookup.source, 0) for lookup in lookups],
        feeders=feeders(lowered),
        first_entry=[min(columns, default=0) for columns in entries],
        end_entry=[max(columns, default=-1) + 1 for columns in entries],
    )


def _job(
    lowered: Lowered, listing: Listing, job: int, results: list[int], slopes: list[tuple[int, int]]
) -> list[str]:
    """The lines that store the results, and then, if asked, the slopes at their entries."""

    def read(name: str, place: sympy.Symbol) -> list[str]:
        if place == T:
            return [f"{name} = bitcast double %t to double"]
        row, column = lowered.places[place]
        if row == PARAMETER_ROW:
            return load(name, "%p", column)
        return [
            f"{name}.row = mul i64 %stride, {row}",
            f"{name}.index = add i64 {name}.row, {column}",
            *load(name, "%z", f"{name}.index"),
        ]

    path = Assembler(listing, f"j{job}", read)
    lines = [f"job{job}:", *path.store("%out", enumerate(results))]
    if slopes:
        lines += [
            f"%wanted{job} = icmp ne i64 %linearise, 0",
            f"br i1 %wanted{job}, label %slopes{job}, label %end",
            f"slopes{job}:",
            *path.store("%jacobian", slopes),
        ]
    return [*lines, "ret void"]


def _select(switch: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if switch.ndim == 0:  # torch.where would let a NaN in the other branch spoil the gradient
        return a if switch > 0.5 else b
    return torch.where(switch > 0.5, a, b)


def _gamma(x: Tensor) -> Tensor:
    """PyTorch has only log|Γ|. Below zero, the sign of Γ changes at each whole number."""
    return torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1) * x.lgamma().exp()


_IN_PYTORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in SMOOTH if hasattr(torch, name)},
    "gamma": _gamma,
    "loggamma": torch.lgamma,
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": torch.sqrt,
    "Power": torch.pow,
    "step": lambda g: (g > 0).to(g),
    "floor": torch.floor,
    "select": _select,
    "larger": _select,
}


class TorchFunction:
    """The function (p, t, *z) -> the outputs stacked on a last axis, which is z's state axis."""

    def __init__(self, lowered: Lowered, outputs: Sequence[sympy.Expr]) -> None:
        listing = Listing()
        self.results = [listing.record(output) for output in outputs]
        self.numbers: dict[int, Tensor] = {}
        self.places: dict[int, tuple[int, int] | None] = {}  # None for the time
        self.steps: list[tuple[int, Callable[..., Tensor], tuple[int, ...]]] = []
        for position in listing.needed(self.results):
            operation, operands, leaf = listing.instructions[position]
            if operation == "number":
                with torch.inference_mode(False):
                    self.numbers[position] = torch.tensor(leaf, dtype=torch.float64, device="cpu")
            elif operation == "symbol":
                self.places[position] = lowered.places.get(leaf)
            else:
                self.steps.append((position, _IN_PYTORCH[operation], operands))

    def __call__(self, p: Sequence[Tensor], t: Tensor, *z: Tensor) -> Tensor:
        values = dict(self.numbers)
        for position, place in self.places.items():
            if place is None:
                values[position] = t
            else:
                row, column = place
                values[position] = p[column] if row == PARAMETER_ROW else z[row][..., column]
        for position, function, operands in self.steps:
            values[position] = function(*[values[operand] for operand in operands])
        if not self.results:
            return t.new_zeros(0)
        parts = [values[i].to(t) if i in self.numbers else values[i] for i in self.results]
        return torch.stack(torch.broadcast_tensors(*parts), -1)
