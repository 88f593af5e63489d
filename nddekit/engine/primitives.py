"""What the engine is written in. Each backend supplies the memory, `Rows` and a `Field`.

A *bank* is a stack of rows, each the size of the state, and code names a row by its bank and its
index. A row can have further *lanes* beside its value. They hold tangents in the forward loop,
and the estimate of the gradient's error in the sweep.

A *slot* is where the field keeps the record of one evaluation, so that it can be transposed.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import numpy as np

# The types are those of the compiled backend. The tensor backend's index in the same way.
Floats = Annotated[np.ndarray, "floats"]
Ints = Annotated[np.ndarray, "ints"]
PerState = Annotated[np.ndarray, "per state"]  # a number for each entry of the state
Bank = Annotated[np.ndarray, "bank"]  # or a stack of banks, if it is given three sizes
Weights = Sequence[float] | np.ndarray
Entry = Any  # one entry of a row, or with tensors all of them at once; see `Rows.entries`

TINY = 1e-300  # added to a divisor that may be zero

LAG_SLOT = 0  # for the constant lags, which are computed once
SCRATCH_SLOT = 1  # for evaluations that are never transposed
FIRST_SLOT = 2

Function = TypeVar("Function", bound=Callable[..., object])


class Sized(NamedTuple):
    """The shape of a record's array, as numbers or as names that `work.sizes` explains."""

    shape: tuple[str | int, ...]


def sized(*shape: str | int) -> Any:
    """Declare an array's shape. The backend gives it zeros."""
    return Sized(shape)


def in_numbers(shape: Iterable[str | int], sizes: Mapping[str, int]) -> list[int]:
    """A declared shape, with each name replaced by its size."""
    return [sizes[axis] if isinstance(axis, str) else axis for axis in shape]


@functools.cache
def declarations(record: type) -> list[tuple[str, Any, tuple[str | int, ...]]]:
    """Each member of a record: its name, its type, and its shape if it is an array."""
    hints = get_type_hints(record, include_extras=True)
    declared = {name: getattr(record, name, None) for name in hints}
    shapes = {name: value.shape for name, value in declared.items() if isinstance(value, Sized)}
    return [(name, kind, shapes.get(name, ())) for name, kind in hints.items()]


def inline(function: Function) -> Function:
    """Mark an innermost helper, which the compiled backend must copy into its callers."""
    function.__dict__["inline"] = True
    return function


class Rows:
    """Arithmetic on rows."""

    states: int  # the entries in one lane of a row

    def mix(self, out: Bank, i: int, weights: Weights, bank: Bank, n: int) -> None:
        """out[i] = Σ weights[r] bank[r], over r < n."""
        raise NotImplementedError

    def unmix(self, bank: Bank, n: int, weights: Weights, rows: Bank, i: int) -> None:
        """bank[r] += weights[r] rows[i], for r < n: the transpose of `mix`."""
        raise NotImplementedError

    def product(self, out: Bank, matrix: np.ndarray, bank: Bank) -> None:
        """out = matrix @ bank."""
        raise NotImplementedError

    def put(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        """out[i] = factor bank[r]."""
        raise NotImplementedError

    def add(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        """out[i] += factor bank[r]."""
        raise NotImplementedError

    def clear(self, bank: Bank) -> None:
        """bank = 0."""
        raise NotImplementedError

    def discard(self, banks: Bank, piece: int) -> None:
        """banks[piece] = 0, for a bank whose memory may be given back."""
        raise NotImplementedError

    def largest(self, bank: Bank, n: int) -> float:
        """The largest magnitude in the first n rows' first lane; not finite if an entry is not."""
        raise NotImplementedError

    def seed(self, out: Bank, weights: Weights, bank: Bank) -> None:
        """The second lane of each out[r] += weights[r] times the first lane of bank[0]."""
        raise NotImplementedError

    def entries(self) -> Iterable[Entry]:
        """Indices that cover a lane: each column in turn, or with tensors one slice of them all.

        So a loop over the entries, written with the four methods below, serves both backends.
        """
        raise NotImplementedError

    def second_lane(self, i: Entry) -> Entry:
        """The index of the same entries in the second lane."""
        raise NotImplementedError

    def larger(self, a: Entry, b: Entry) -> Entry:
        """The larger of each pair."""
        raise NotImplementedError

    def smaller(self, a: Entry, b: Entry) -> Entry:
        """The smaller of each pair."""
        raise NotImplementedError

    def worst(self, values: Entry) -> float:
        """The largest of the values, as a number."""
        raise NotImplementedError


class Field:
    """The model: f, the time α_j that each lookup reads, and their derivatives.

    Their arguments are the bank z. Its row 0 is x(t), and its row 1 + j is the value of lookup j.
    """

    lanes: int  # of a row in the forward loop
    carrying: int  # whether derivatives travel forward with the values
    learning: int  # whether any α_j needs a gradient
    forgetful: int  # whether it has dropped its records, so that the sweep must repeat each step
    gauges: int  # how many there are; see `resolution`
    groups: int  # of the gradient's entries, which are judged together; see `accuracy`

    def evaluate(self, slot: int, t: float, z: Bank, h: float, out: Bank, i: int) -> None:
        """out[i] = h f(t, z), recorded in the slot."""
        raise NotImplementedError

    def pull(self, slot: int, h: float, lam: Bank, i: int, lam_z: Bank) -> None:
        """Transpose `evaluate`: lam_z = h f_zᵀ lam[i], and ∇_θ J -= h f_θᵀ lam[i]."""
        raise NotImplementedError

    def linearise(self, wanted: bool) -> None:
        """Say whether evaluations must store their Jacobians, even if no gradient needs them.

        Only implicit steps need this and the next three, and only a field that can store its
        Jacobians takes such steps.
        """
        raise NotImplementedError

    def derivative(self, slot: int, entry: int) -> float:
        """One entry of the stored Jacobian of f, or of an α_j."""
        raise NotImplementedError

    def leverage(self, p: int) -> float:
        """1 / |parameter p|, or 0 if that is 0.

        A fast state's slope is a large rate times a small difference. So its derivative in that
        rate is uncertain by the state's own error, times the rate's leverage.
        """
        raise NotImplementedError

    def lane_leverage(self, lane: int) -> float:
        """The same for the parameters that a lane of tangents varies."""
        raise NotImplementedError

    def repeat(self, begin: bool) -> None:
        """The sweep begins or ends the repeat of a step. Keep its records until the next one."""
        raise NotImplementedError

    def when(self, slot: int, j: int, t: float, z: Bank) -> float:
        """α_j(t, z), recorded in the slot."""
        raise NotImplementedError

    def drift(self, slot: int, j: int, z: Bank, out: Bank, i: int, slope: Bank, r: int) -> None:
        """Give out[i] the derivative slope[r] δα_j, and leave its value."""
        raise NotImplementedError

    def undrift(
        self, slot: int, j: int, lam: Bank, i: int, slope: Bank, r: int, lam_z: Bank
    ) -> None:
        """Transpose `drift`: ∂J/∂α_j = -<lam[i], slope[r]>, passed on to what α_j depends on.

        For α = t - τ that is ∂J/∂τ += <lam[i], slope[r]>.
        """
        raise NotImplementedError

    def integrate(self, j: int, slot: int, n: int, newest: int, t: float, c: float) -> None:
        """Fill row 1 + j of z with an integral over the past. The arguments are `look_up`'s."""
        raise NotImplementedError

    def unintegrate(self, j: int, slot: int) -> None:
        """Transpose `integrate`."""
        raise NotImplementedError

    def switch(self, n: int) -> None:
        """Throw the switches that fall on the start of step n.

        This and the next two serve a field that follows its own switches, as one written in
        PyTorch must. An equation's switches are lookups.
        """

    def unswitch(self, n: int) -> None:
        """Transpose `switch`."""

    def first_switch(self, n: int, end: float, accurate: bool) -> float:
        """When a switch is first due in the trial step n; `end` if none is."""
        return end

    def mark(self, k: int, slot: int, j: int, by_time: float, z: Bank) -> None:
        """Set the shift of jump k to by_time δα_j. This and the next six are for `jumps`."""
        raise NotImplementedError

    def unmark(self, k: int, slot: int, j: int, by_time: float, lam_z: Bank) -> None:
        """Transpose `mark`."""
        raise NotImplementedError

    def inherit(self, k: int, parent: int, factor: float) -> None:
        """Add the parent's shift, times a factor, to that of jump k."""
        raise NotImplementedError

    def uninherit(self, k: int, parent: int, factor: float) -> None:
        """Transpose `inherit`."""
        raise NotImplementedError

    def displace(self, k: int, out: Bank, i: int, slope: Bank, r: int) -> None:
        """Give out[i] the derivative slope[r] times the shift of jump k, and leave its value."""
        raise NotImplementedError

    def undisplace(self, k: int, lam: Bank, i: int, slope: Bank, r: int) -> None:
        """Transpose `displace`."""
        raise NotImplementedError

    def seed_shift(self, k: int, lam: float) -> None:
        """Before a sweep, set the λ of jump k's shift."""
        raise NotImplementedError

    def read_gauges(self, t: float, z: Bank, values: Floats) -> None:
        """Write each gauge's value."""
        raise NotImplementedError

    def restart(self, unit: Floats) -> None:
        """Zero the gradient before a sweep, and write 1 / the size of each group's parameters."""
        raise NotImplementedError

    def measure(self, size: Floats, error: Floats) -> None:
        """Write, for each group, the magnitudes of the gradient and of its estimated error."""
        raise NotImplementedError
