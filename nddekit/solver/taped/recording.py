"""Getting a function's tape, and trusting it only once it has matched the function."""

import functools
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch

from nddekit.arrays import as_array
from nddekit.bytecode import CATCH, names_in
from nddekit.engine.mesh import LEFT, LEVEL, TERMS, WIDTH
from nddekit.engine.primitives import TINY
from nddekit.models.pieces import Past, evaluate

from ..functions import OverTimes
from ..sampling import FIRST_PIECES
from .fingerprint import Fingerprint, rebuilt
from .slopes import slopes, with_gradient
from .tables import Held, Piecewise, StandIn, interp
from .tape import DIFFERENTIABLE, MEANINGS, NUMBER, TIME, Recorder, Symbols, Untaped

MOST_TAPES = 256
MOST_LEARNED = 64  # numbers
SLOPE_SLACK = 1000.0  # the tolerance of their derivatives, over that of the values
# How closely a tape must match, as a share of the largest value. It works in double precision.
AGREEMENT = 1e-11
COARSE_AGREEMENT = 1e-6
PRYING = {CATCH, "IS_OP"}  # instructions that could tell a twin from the original

_tapes: dict[Hashable, "Tape | None"] = {}
_NEW: Any = object()


class Tape:
    """The operations of all functions with one structure.

    If `whole`, its integers are written into it, as they may be indices or the lengths of loops.
    """

    def __init__(self, mark: Fingerprint, function: OverTimes, whole: bool) -> None:
        recorder = Recorder(len(mark.numbers))
        time = Symbols(recorder, recorder.note(TIME))

        def numbers() -> Iterator[Any]:
            for place, number in enumerate(mark.numbers):
                if whole and type(number) is int:
                    yield number
                else:
                    yield Symbols(recorder, recorder.note(NUMBER, place))

        def call() -> Any:
            twin = rebuilt(mark.structure[0], numbers(), functools.partial(_stand_in, recorder))
            return twin(time[None] if function.together else time)

        results = recorder.every_path(call, {})
        self.shape = tuple(function.example.shape[1:])
        self.dtype = function.example.dtype
        self.coarse = mark.coarse or self.dtype is not torch.float64
        if results.shape != (1,) * function.together + self.shape or not function.example.is_cpu:
            raise Untaped
        self.values = results.at.flatten()
        places = [first + i for first, x in mark.learned.items() for i in range(x.numel())]
        if len(places) > MOST_LEARNED or (places and recorder.readings):
            raise Untaped
        self.piecewise = Piecewise(recorder, self.values) if recorder.readings else None
        lanes = [slopes(recorder, self.values, place) for place in places]
        self.results = np.concatenate([self.values, *lanes])
        self.slack = np.where(np.arange(len(self.results)) < len(self.values), 1, SLOPE_SLACK)
        self.operations = np.array([*recorder.operations])
        self.constants = [*map(float.fromhex, recorder.constants)]
        self.trusted = False
        self.kept: tuple[Hashable, Any] | None = None  # the last run

    def past(self, mark: Fingerprint, first: float, last: float, bound: float) -> Past | None:
        """The function on [first, last], or None if it is undefined or singular somewhere there."""
        numbers = np.array(mark.numbers + self.constants, np.float64)
        problem = self.operations, numbers, first, last, bound, self.slack
        if self.piecewise:
            past = self.piecewise.past(numbers, mark.held, first, last)
        else:
            past = self._followed(problem)
        if past is None:
            return None
        table, coef, start = past
        if mark.learned:
            # Step control cannot see the derivatives, so steps stop on the knots. They stop on
            # those knots' echoes too, if the derivatives are rougher than the values.
            halved = len(coef) > FIRST_PIECES
            rougher = halved and len(coef) > len(_follow()(*problem, self.values)[1])
            table[:, LEVEL] = np.minimum(table[:, LEVEL], 1 if rougher else TERMS - 1)
            lanes = coef.reshape(*coef.shape[:2], -1, len(self.values))
            starts = start.reshape(lanes.shape[2:])
            coef, start = with_gradient(lanes, starts, self.shape, *mark.learned.values())
        elif len(self.shape) != 1:
            coef = coef.reshape(*coef.shape[:2], *self.shape)
            start = start.reshape(self.shape)
        if self.dtype is not torch.float64:
            return Past(table, *(torch.as_tensor(x).to(self.dtype) for x in (coef, start)))
        return Past(table, coef, start)

    def _followed(self, problem: tuple[Any, ...]) -> Past | None:
        """From `discs.follow`. The last is kept, as hundreds of jumps take milliseconds to find."""
        key = problem[1].tobytes(), problem[2:5]
        kept = self.kept
        if kept is None or kept[0] != key:
            kept = self.kept = key, _follow()(*problem, self.results)
        table, coef, start = kept[1]
        return Past(table.copy(), coef, start) if len(coef) else None

    def matches(self, past: Past, function: OverTimes) -> bool:
        """Whether the function has the past's values at its end, and in each piece's middle."""
        times = past.table[:, LEFT] + past.table[:, WIDTH] / 2
        times[-1] = past.table[-1, LEFT]
        theirs = function(torch.from_numpy(times))
        ours = evaluate(past.table, as_array(past.coef), times)
        ours[-1] = as_array(past.start)
        bound = (COARSE_AGREEMENT if self.coarse else AGREEMENT) * abs(ours).max(0)
        return bool((abs(as_array(theirs) - ours) <= bound).all())


def taped_past(
    mark: Fingerprint, function: Callable[[], OverTimes], first: float, last: float, bound: float
) -> Past | None:
    """The function on [first, last] to within `bound` of its size, if a tape can stand for it."""
    key: Hashable = mark.structure
    tape = _tape(key, mark, function, whole=False)
    if tape is None:
        key = key, tuple(number for number in mark.numbers if type(number) is int)
        tape = _tape(key, mark, function, whole=True)
    if tape is None or (past := tape.past(mark, first, last, bound)) is None:
        return None
    if not tape.trusted:
        if not tape.matches(past, function()):
            _tapes[key] = None
            return None
        tape.trusted = last - first > TINY  # a varying delay first asks for one instant
    return past


def _tape(
    key: Hashable, mark: Fingerprint, function: Callable[[], OverTimes], whole: bool
) -> Tape | None:
    """The tape that is kept under the key, which is recorded if this is its first use."""
    tape = _tapes.get(key, _NEW)
    if tape is not _NEW:
        return tape
    example = function()  # which raises for a slip in the function itself
    try:
        tape = Tape(mark, example, whole)
    except Exception:  # anything may refuse a symbol, in any way
        tape = None
    if len(_tapes) >= MOST_TAPES:
        _tapes.clear()
    _tapes[key] = tape
    return tape


@functools.cache
def _follow() -> Callable[..., Any]:
    """Numba is not imported until it is first needed."""
    from .discs import compiled

    return compiled()


def _stand_in(recorder: Recorder, value: Any) -> Any:
    """What takes the place of a library, or of one of its functions, in a twin."""
    if isinstance(value, CodeType) and not names_in(value).instructions.isdisjoint(PRYING):
        raise Untaped
    if isinstance(value, Held):
        return StandIn(recorder, value)
    if isinstance(value, ModuleType):
        return _Library(recorder, value)
    if value is np.interp:
        return interp
    if callable(value) and value in MEANINGS:
        return _Function(recorder, value)
    return value


class _Library:
    def __init__(self, recorder: Recorder, module: ModuleType) -> None:
        self._recorder = recorder
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(self._recorder, getattr(self._module, name))


class _Function:
    """A library's function, which writes to the tape if it is given symbols."""

    def __init__(self, recorder: Recorder, function: Callable[..., Any]) -> None:
        self._recorder = recorder
        self._function = function
        self.dtype = np.dtype(float) if function is float else None  # for `dtype=float`

    def __call__(self, first: Any, /, *args: Any, **options: Any) -> Any:
        if not _holds_symbols([first, args, *options.values()]):
            return self._function(first, *args, **options)
        if self._function not in DIFFERENTIABLE:
            for operand in filter(_holds_symbols, [first, *args]):
                self._recorder.detach(operand)
        return MEANINGS[self._function](self._recorder.symbols(first), *args, **options)


def _holds_symbols(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_symbols, value))
    return isinstance(value, Symbols)
