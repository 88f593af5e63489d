"""Time rivals in turns, so that a change in the machine's load falls on all of them."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence


def once(work: Callable[[], object]) -> float:
    """Seconds that one call takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def least(work: Callable[[], object], calls: int = 5) -> float:
    """The least seconds of so many calls, or of fewer if they take over a second."""
    times = [once(work)]
    while len(times) < calls and sum(times) < 1:
        times.append(once(work))
    return min(times)


def race(*rivals: Callable[[], object], rounds: int = 7, turn: float = 0.05) -> list[float]:
    """Median seconds for a call of each rival, after one call to warm up.

    In each round a rival is called for about `turn` seconds, and at least once.
    """
    for rival in rivals:
        rival()
    samples: list[list[float]] = [[] for _ in rivals]
    for _ in range(rounds):
        for rival, times in zip(rivals, samples, strict=True):
            spent = 0.0
            while not spent or spent + times[-1] <= turn:
                times.append(once(rival))
                spent += times[-1]
    return [statistics.median(times) for times in samples]


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def ratio(value: float, digits: int = 3) -> str:
    """So many digits, with no exponent."""
    return f"{float(f'{value:.{digits}g}'):,g}×"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
