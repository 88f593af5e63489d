"""What the first call of each kind costs, in a process that has made no other."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from .timing import duration, table

MODEL = "import nddekit as nk, numpy as np; m, t = nk.systems.logistic(), np.linspace(0, 10, 101)"
DATA = f"{MODEL}; x = np.random.default_rng(0).normal(nk.solve(m, 2.0, t).x.detach(), 0.03)"
RING = f"{DATA}; from benchmarks.growth import ring"
# name: what has run before, and what is timed. The first solve fills an empty cache.
USES = {
    "`import torch`": ("", "import torch"),
    "then `import nddekit`": ("import torch", "import nddekit"),
    "the first solve ever, which compiles the engine": (MODEL, "nk.solve(m, 2.0, t)"),
    "the first solve of a later process": (MODEL, "nk.solve(m, 2.0, t)"),
    "then a fit and its report": (DATA, "repr(nk.fit(m, t, x))"),
    "or ten epochs of training": (DATA, "nk.train(m, t, x, epochs=10)"),
    "or the explorer's first frame": (DATA, "nk.explore(m)"),
    "or the dashboard's first frame": (DATA, "nk.dashboard()"),
    "or a new equation of 10 states": (RING, "nk.solve(ring(10, (1.0,))(), 1.0, t)"),
    "or one of 100 states": (RING, "nk.solve(ring(100, (1.0,))(), 1.0, t)"),
}


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        for name, (before, timed) in USES.items():
            clock = f"from benchmarks.timing import once; print(once(lambda: exec({timed!r})))"
            code = f"{before}\n{clock}"
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            seconds = subprocess.check_output([sys.executable, "-c", code], env=env)
            yield [name, duration(float(seconds))]


if __name__ == "__main__":
    table(["first use", "time"], rows())
