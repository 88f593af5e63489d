"""Many fits at once, on every core or on any executor."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from nddekit.progress import progress


def processes() -> Executor:
    """A process for each core. They stay for a while, and scripts need no main guard."""
    from loky import get_reusable_executor

    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return get_reusable_executor(timeout=60, env=dict.fromkeys(threads, "1"))


def spread(work: Callable, jobs: Sequence[tuple], executor: Executor, label: str) -> list[Any]:
    """`work(*job)` for each job, in order. An error or interrupt cancels what has not begun."""
    futures = [executor.submit(work, *job) for job in jobs]
    try:
        return [future.result() for future in progress(futures, label)]
    finally:
        for future in futures:
            future.cancel()
