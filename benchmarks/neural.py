"""Neural delay equations against their targets, each over five seeds; then two unknown delays."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import sympy
import torch
from numpy.lib.stride_tricks import sliding_window_view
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


@nk.equation
def sines(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -x(t) + 2 * a * sympy.sin(2 * x(t - tau1)) - 1.6 * b * sympy.sin(2 * x(t - tau2))


@nk.equation
def blood(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    first, second = (x(t - tau) / (1 + x(t - tau) ** 10) for tau in (tau1, tau2))
    return -x(t) + 1.6 * a * first + 0.8 * b * second


@nk.equation
def product(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -x(t) + 4 * a * sympy.sin(x(t - tau1)) * sympy.cos(b * x(t - tau2)) + 0.5


@nk.equation
def lasers(t, x, y, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -x(t) + 3 * a * sympy.sin(y(t - tau1)), -y(t) + 3 * b * sympy.cos(x(t - tau2))


@nk.equation
def neuron(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -4 * x(t) - 3 * a * sympy.tanh(x(t - tau1)) + 2.5 * b * sympy.tanh(x(t - tau2))


@nk.equation
def neurons(t, x, y, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    dx = -4 * x(t) - 5 * a * sympy.tanh(y(t - tau1))
    return dx, -4 * y(t) + 5 * b * sympy.tanh(x(t - tau2))


CHAOTIC, TRANSIENT = (sines, blood, product, lasers), (neuron, neurons)
FAMILIES = CHAOTIC + TRANSIENT


def two_delays(seed: int) -> tuple[np.ndarray, np.ndarray, list, np.ndarray, float]:
    """The times, noisy samples, bounds, true delays and noise level of one random system.

    It is drawn again until its record can tell the delays. In a chaotic one, two nearby histories
    must part. A transient lasts eight times the longer delay, and must not soon become a plain
    cycle: from the third delay on, its stretches of one delay must span four dimensions.
    """
    random, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    states = 2 if family in (lasers, neurons) else 1
    while True:
        delays = random.uniform(1, 3) + np.array([0, random.uniform(0.8, 4)])
        a, b = random.uniform(0.8, 1.2, 2)
        tau1, tau2 = random.permutation(delays)
        model = family(a=a, b=b, tau1=tau1, tau2=tau2)
        past = random.normal(size=(8, 1, states))
        if family in TRANSIENT:
            t = np.linspace(0, 8 * delays[1], 500)
        else:
            t, past = np.linspace(50, 170, 1000), 1 + 0.1 * past
        twins = nk.Series(np.linspace(-7, 0, 8), past + np.array([[0], [1e-4]]))
        x, twin = nk.solve(model, twins, [0, t[-1]], rtol=1e-9)(t).detach().numpy().swapaxes(0, 1)
        parted = (x - twin)[-200:].std() > 0.05 * x.std() > 1e-3
        shapes = np.linalg.svdvals(sliding_window_view(x[125:, 0] - x[125:, 0].mean(), 63))
        if parted if family in CHAOTIC else shapes[3] > 0.2 * shapes[0]:
            break
    noise = random.choice([0, 0.02, 0.05, 0.1])
    data = x + noise * x.std(0) * random.normal(size=x.shape)
    low, high = delays * random.uniform(0.1, 0.8, 2), delays * random.uniform(1.25, 2.5, 2)
    bounds = [
        [(low[0], delays.mean()), (delays.mean(), high[1])],
        [(low[0], high[1]), (low[1], high[1])],
        [(low[0], high[1])] * 2,
    ][random.integers(3)]
    return t, data, bounds, delays, noise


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


def two_delay_lines() -> Iterator[list[str]]:
    """Of ten systems in each family, how many end with each size of error in the worse delay."""
    for k, family in enumerate(FAMILIES):
        errors, doubted = [], []
        for seed in range(9000 + k, 9060, len(FAMILIES)):
            t, data, bounds, delays, _ = two_delays(seed)
            result = learn(t, data, bounds)
            errors.append(abs(np.sort(result.delays) / delays - 1).max())
            doubted.append(bool(result.notes))
        error, noted = np.array(errors), np.array(doubted)
        counts = (error < 0.02, error < 0.1, (error >= 0.1) & noted, (error >= 0.1) & ~noted)
        yield [family.name, f"{np.median(error):.2%}", *(str(each.sum()) for each in counts)]


if __name__ == "__main__":
    table(["task", "target", "seeds 0 to 4", "met"], lines())
    outcomes = ["within 2%", "within 10%", "wrong, with a note", "wrong, with none"]
    table(["family", "median error", *outcomes], two_delay_lines())
