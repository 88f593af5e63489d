"""A neural field's gradient: time against torchdde and JAX, and memory against backprop."""

import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import nddekit as nk

from .timing import duration, race, table

COMMAND = [sys.executable, "-m", "benchmarks.network"]
STEPS, LAG = 50, 10  # the delay is ten steps
TIMES = torch.linspace(0, 5, STEPS + 1, dtype=torch.float64)


class Field(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, t: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.net(torch.cat([x, y], 1))


def jax_scan(field: Field, history: torch.Tensor) -> Callable[[], Any]:
    """RK4 written for this problem alone: the delay is fixed, and stages reuse earlier stages."""
    import jax
    import jax.numpy as jnp

    weights = [jnp.asarray(p.detach().numpy()) for p in field.parameters()]
    start, h = jnp.asarray(history.numpy()), 0.1

    def loss(w: list[Any]) -> Any:
        def f(x: Any, y: Any) -> Any:
            hidden = jnp.tanh(jnp.concatenate([x, y], 1) @ w[0].T + w[1])
            return jnp.tanh(hidden @ w[2].T + w[3]) @ w[4].T + w[5]

        def step(carry: Any, _: None) -> Any:
            x, past = carry
            states, slopes = [x], [f(x, past[0, 0])]
            for i, c in enumerate((0.5, 0.5, 1.0), start=1):
                states.append(x + c * h * slopes[-1])
                slopes.append(f(states[-1], past[0, i]))
            x = x + h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
            return (x, jnp.concatenate([past[1:], jnp.stack(states)[None]])), x

        past = jnp.broadcast_to(start, (LAG, 4, *start.shape))
        return jnp.square(jax.lax.scan(step, (start, past), length=STEPS)[1]).mean()

    compiled = jax.jit(jax.value_and_grad(loss))
    return lambda: jax.block_until_ready(compiled(weights))


def problem(batch: int) -> tuple[Field, torch.Tensor]:
    torch.manual_seed(0)
    field = Field(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    return field, torch.randn(batch, 2)


def speed(batch: int, target: float) -> list[str]:
    from .peers import torchdde_rk4

    field, history = problem(batch)
    model, t, delays = nk.DDE(field, 1.0), TIMES.float(), torch.ones(1, requires_grad=True)

    def bare() -> None:
        x = history.clone().requires_grad_()
        for _ in range(4 * STEPS):
            field(t, x, x).backward(history)

    ours, theirs, *others = race(
        lambda: nk.solve(model, history, TIMES, method="rk4", dt=0.1).x.square().mean().backward(),
        lambda: torchdde_rk4(field, history, t, delays).square().mean().backward(),
        bare,
    )
    others += [float(subprocess.check_output([*COMMAND, str(batch)]))]  # its threads disturb ours
    times = map(duration, (ours, theirs, *others))
    return [f"{batch:,}", *times, f"{target}×", f"{theirs / ours:.2f}×"]


def peak_memory(gradient: str) -> float:
    """Megabytes that 50 steps add to this process's peak, on Linux."""
    layers = [nn.Conv2d(10, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
    model, images = nk.DDE(Field(*layers, nn.Conv2d(64, 5, 1)), 0.5), torch.randn(16, 5, 28, 28)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    x = nk.solve(model, images, [0, 1], method="rk4", dt=1 / STEPS, gradient=gradient).x
    x[-1].square().mean().backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory() -> Iterator[list[str]]:
    ours, theirs = (float(subprocess.check_output([*COMMAND, g])) for g in ("adjoint", "backprop"))
    yield [f"{ours:.0f} MB", f"{theirs:.0f} MB", "under 0.2", f"{ours / theirs:.2f}"]


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].isdigit():
        print(*race(jax_scan(*problem(int(sys.argv[1])))))
    elif sys.argv[1:]:
        print(peak_memory(sys.argv[1]))
    else:
        table(["adjoint", "backprop", "target", "measured"], memory())
        header = ["batch", "nddekit", "torchdde", "200 bare passes", "JAX", "target", "measured"]
        table(header, (speed(*case) for case in ((1, 4), (64, 3.5), (1024, 1.5))))
