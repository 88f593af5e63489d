"""Neural delay equations against their targets, each over five seeds. Takes about two minutes."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

import nddekit as nk
from benchmarks.timing import table
from nddekit.layers import MLP, NeuralDDE, NeuralODE, Windows, learn

SEEDS = range(5)


def pair(states: int, width: int, activation: type, dt: float) -> list[NeuralDDE]:
    """An NDDE, and the narrowest NODE that has at least as many parameters.

    They train with RK4 steps of `dt`, and are judged with the adaptive solver.
    """
    delayed = MLP(states, 1, [width], activation)
    plain = MLP(states, 0, [-(-width * (3 * states + 1) // (2 * states + 1))], activation)
    return [NeuralDDE(delayed, method="rk4", dt=dt), NeuralODE(plain, method="rk4", dt=dt)]


def descend(model: nn.Module, loss: Callable[[], Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def reflection(layer: NeuralDDE) -> float:
    """The largest error in x(1) = -x(0), on fresh points of [-1, 1]."""
    x = torch.linspace(-1, 1, 41, dtype=torch.float64)[:, None]
    optimizer = torch.optim.LBFGS(
        layer.double().parameters(), max_iter=100, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        decay = 0.03 * sum(p.square().sum() for p in layer.parameters())  # or the field grows stiff
        loss = (layer(x) + x).square().mean().log() + decay
        loss.backward()
        return loss

    optimizer.step(closure)
    layer.options = {}
    fresh = 2 * torch.rand(1000, 1, dtype=torch.float64) - 1
    with torch.no_grad():
        return (layer(fresh) + fresh).abs().max().item()


def annuli_points(n: int) -> tuple[Tensor, Tensor]:
    """The disc of radius 0.5, labelled -1, and the ring from 1 to 1.5, labelled 1."""
    outer = (torch.arange(n) % 2).float()
    radius, angle = outer + 0.5 * torch.rand(n), 2 * torch.pi * torch.rand(n)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), 2 * outer - 1


def annuli(layer: NeuralDDE) -> tuple[float, int]:
    """The accuracy on 10,000 fresh points, and the field evaluations that they take."""
    model, (x, y) = nn.Sequential(layer, nn.Linear(2, 1), nn.Flatten(0)), annuli_points(500)
    descend(model, lambda: (model(x) - y).square().mean(), 400)
    layer.options = {}
    x, y = annuli_points(10_000)
    with torch.no_grad():
        return 100 * (model(x).sign() == y).double().mean().item(), layer.solve(x).evaluations


def mackey_glass(seed: int) -> list[float]:
    """τ from noisy data and its CPU time; then forecast errors from clean data."""
    random, t = np.random.default_rng(seed), np.arange(1100.0)
    model = nk.systems.mackey_glass(beta=0.2, gamma=0.1, n=10, tau=17)
    x = nk.solve(model, random.uniform(0.5, 1.3), np.append(-300, t), rtol=1e-9).x[1:, 0]
    x = ((x - x[:1000].mean()) / x[:1000].std()).detach().numpy()
    began = time.process_time()
    noisy = learn(t[:1000], x[:1000] + 0.1 * random.normal(size=1000), (5, 30), seed=seed)
    seconds = time.process_time() - began
    clean = learn(t[:1000], x[:1000], (5, 30), seed=seed).forecast(t[1000:])

    torch.manual_seed(seed)  # the baseline's clock runs in tens, so that its slopes are near 1
    baseline = NeuralODE(MLP(4, 0, (16, 16)), augment=3, method="rk4", dt=0.25)
    Windows(t[:1000] / 10, x[:1000], length=5, reach=0).train(baseline, steps=300, seed=seed)
    augmented = baseline(torch.tensor([[x[999]]]).float(), t[999:] / 10)[1:, 0, :1].detach().numpy()
    errors = [np.sqrt(np.mean((each[:, 0] - x[1000:]) ** 2)) for each in (clean, augmented)]
    return [noisy.delays[0], seconds, *errors]


def lines() -> Iterator[list[str]]:
    def line(
        name: str, target: str, values: np.ndarray, form: str, met: object = None
    ) -> list[str]:
        verdict = "" if met is None else "yes" if np.all(met) else "no"
        return [name, target, ", ".join(format(value, form) for value in values), verdict]

    def both(task: Callable, *network: object) -> np.ndarray:
        results = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            results.append([task(layer) for layer in pair(*network)])
        return np.array(results).T

    ndde, node = both(reflection, 1, 6, nn.Softplus, 0.1)
    yield line("reflection, NDDE: largest error", "under 1e-3", ndde, ".0e", ndde < 1e-3)
    yield line("reflection, NODE: largest error", "fails", node, ".2f", node > 0.9)
    right, calls = both(annuli, 2, 20, nn.Tanh, 0.25)
    yield line("annuli, NDDE: % right", "100", right[0], ".5g", right[0] == 100)
    yield line("annuli, NODE: % right", "", right[1], ".5g")
    yield line("annuli, NDDE: evaluations", "fewer", calls[0], ".0f", calls[0] < calls[1])
    yield line("annuli, NODE: evaluations", "", calls[1], ".0f")
    tau, seconds, ndde, node = np.array([mackey_glass(seed) for seed in SEEDS]).T
    yield line("Mackey-Glass, 10% noise: τ", "17 ± 0.17", tau, ".2f", abs(tau - 17) < 0.17)
    yield line("its CPU seconds", "", seconds, ".1f")
    yield line("clean, NDDE: forecast error", "under 0.05", ndde, ".4f", ndde < 0.05)
    yield line("clean, augmented NODE: forecast error", "", node, ".2f")


if __name__ == "__main__":
    table(["task", "target", "seeds 0 to 4", "met"], lines())
