"""Training on windows, and learning a network with its delay."""

import functools
import io

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

import nddekit as nk
from nddekit.layers import MLP, NeuralDDE, NeuralODE, Windows, discovery, learn
from nddekit.layers.trainer import Trainer
from nddekit.layers.windows import Batch

EVEN = np.linspace(0, 40, 401)
UNEVEN = np.sort(np.random.default_rng(0).uniform(0, 40, 400))
FIXED = {"method": "rk4", "dt": 0.25}


def sine_layer():
    """sin t solves x' = -x(t - π/2)."""
    return NeuralDDE(lambda t, x, y: -y, np.pi / 2, **FIXED)


@pytest.mark.parametrize("t", [EVEN, UNEVEN, UNEVEN + 1e9])
def test_the_true_model_forecasts_every_window(t):
    data = np.stack([np.sin(t - t[0]), np.cos(t - t[0])], 1)
    data[::7, 1] = np.nan
    assert Windows(t, data, length=4, reach=2).loss(sine_layer()) < 1e-6


def test_the_loss_is_the_mean_over_each_windows_own_samples():
    windows = Windows(UNEVEN, 3 * UNEVEN, length=2, reach=0)
    still = NeuralODE(lambda t, x: 0 * x, augment=1)
    since = UNEVEN - UNEVEN[0] - windows.starts[[5, 2, 40], None].numpy()
    expected = np.mean((3 * since[(since > 0) & (since <= 2)]) ** 2)
    assert windows.loss(still, [5, 2, 40]).item() == pytest.approx(expected, rel=1e-5)


def test_no_history_is_invented_across_a_gap():
    t = EVEN[(EVEN < 15) | (EVEN > 24)]
    windows = Windows(t, np.sin(t), length=4, reach=2)
    assert not ((windows.starts > 15) & (windows.starts < 26)).any()
    assert windows.loss(sine_layer()) < 1e-6


def test_noise_is_smoothed_out_of_the_history():
    noise = 0.1 * np.random.default_rng(1).normal(size=len(EVEN))
    loss = Windows(EVEN, np.sin(EVEN) + noise, length=2, reach=2).loss(sine_layer())
    assert 0.8 * noise.var() < loss < 1.3 * noise.var()


def test_training_finds_a_weight_and_a_delay_from_uneven_samples():
    class Feedback(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(torch.tensor(0.5))

        def forward(self, t, x, y):
            return -self.a * y

    layer = NeuralDDE(Feedback(), 1.1, learn_delays=(0.6, 2), method="rk4", dt=0.5)
    Windows(UNEVEN, np.sin(UNEVEN), length=2, reach=2).train(layer, steps=120, lr=0.1)
    assert [layer.field.a.item(), layer.delays.item()] == pytest.approx([1, np.pi / 2], abs=0.01)


@pytest.mark.parametrize("on", ["slopes", "forecasts"])
def test_the_trainers_gradient_matches_finite_differences(on):
    data = np.stack([np.sin(UNEVEN), np.cos(2 * UNEVEN)], 1)
    data[::7, 1] = np.nan
    windows = Windows(UNEVEN, data, length=2, reach=2, stride=3)
    layer = NeuralDDE(MLP(2, 2, [5, 4]).double(), [0.71, 1.43], learn_delays=True, **FIXED)
    trainer = Trainer(layer, windows.curve)
    loss = trainer.on_slopes(np.arange(2.1, 38))
    if on == "forecasts":
        loss = trainer.on_forecasts(Batch(windows, slice(None), FIXED["dt"]))
    start = trainer.vector.copy()
    _, gradient = trainer.objective(start, loss, 0.5)
    for part in np.split(np.arange(len(start)), trainer.weight_count + np.array([0, 2])):
        step = np.zeros_like(start)
        step[part] = 1e-6 * np.random.default_rng(0).normal(size=len(part))
        above, below = (trainer.objective(start + each, loss, 0.5)[0] for each in (step, -step))
        assert gradient @ step == pytest.approx((above - below) / 2, rel=1e-3)


def test_learn_shows_its_stage_and_its_progress(monkeypatch):
    shown = io.StringIO()
    bar = functools.partial(tqdm, file=shown, mininterval=0, miniters=0)
    monkeypatch.setattr(discovery, "progress", bar)
    learn(EVEN[:120:4], np.sin(EVEN[:120:4]), (1, 3), hidden=[2])
    assert "1/5 scanning the delays:   0%" in shown.getvalue()
    assert "5/5 training on forecasts:  9" in shown.getvalue()


def test_learn_finds_the_delay_in_noise_whatever_the_units():
    t = np.arange(700.0)
    x = nk.solve(nk.systems.mackey_glass(tau=17), 0.9, t).x[100:, 0].detach().numpy()
    t, x = 1e6 + 60 * t[100:], 300 + 1e-3 * x
    noisy = x + 0.05 * x.std() * np.random.default_rng(0).normal(size=len(x))
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    result = learn(t[:550], noisy[:550], bounds=(5 * 60, 30 * 60), hidden=[12])
    assert result.delays == pytest.approx([17 * 60], rel=0.01)
    assert result.notes == []
    assert np.sqrt(np.mean((result.forecast(t[550:])[:, 0] - x[550:]) ** 2)) < 0.15 * x.std()
    assert (result.history(t[:550])[:, 0].numpy() - x[:550]).std() < 0.03 * x.std()
    jumbled = result.forecast(t[[560, 549, 560]])
    np.testing.assert_allclose(jumbled, result.forecast(t[549:])[[11, 0, 11]], rtol=1e-12)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads


def test_learn_says_that_a_sine_has_no_one_delay():
    data = np.sin(EVEN) + 0.02 * np.random.default_rng(0).normal(size=len(EVEN))
    assert "do not single out" in repr(learn(EVEN, data, bounds=(0.8, 2.4), hidden=[4]))


@pytest.mark.parametrize(
    ("model", "t", "bounds", "noise", "law"),
    [
        (nk.systems.logistic(tau=1.9), np.arange(300) * 0.2, (0.5, 5), 0.0, "growth"),
        (nk.systems.logistic(tau=2.6), np.arange(300) * 0.2, (0.5, 5), 0.03, "growth"),
        (nk.systems.mackey_glass(tau=10.0), np.arange(400.0), (5, 30), 0.03, "feedback"),
    ],
    ids=["logistic", "spiky logistic", "Mackey-Glass"],
)
def test_on_a_cycle_learn_takes_the_delay_of_a_simple_law_and_says_so(model, t, bounds, noise, law):
    x = nk.solve(model, 0.5, np.r_[-t[-1], t]).x.detach().numpy()[1:]
    x += noise * x.std() * np.random.default_rng(0).normal(size=x.shape)
    result = learn(t, x, bounds, hidden=[6])
    assert result.delays == pytest.approx([model.tau.item()], rel=0.02)
    assert "do not single out" in repr(result) and law in repr(result)


@pytest.mark.parametrize(
    ("model", "span", "bounds", "tau"),
    [
        (nk.systems.mackey_glass(tau=5.0), 500, (5, 30), 5.0),
        (nk.systems.mackey_glass(tau=6.0), 500, (5, 30), 6.0),
        (nk.systems.logistic(tau=2.4), 120, (0.5, 15), 2.4),
    ],
    ids=["on the bound", "near the bound", "spiky"],
)
def test_learn_adds_no_half_periods_to_a_cycles_delay(model, span, bounds, tau):
    t = np.linspace(0, span, 600)
    x = nk.solve(model, 0.5, np.r_[-span, t]).x.detach().numpy()[1:]
    x += 0.05 * x.std() * np.random.default_rng(0).normal(size=x.shape)
    assert learn(t, x, bounds, hidden=[6]).delays == pytest.approx([tau], rel=0.1)


def test_learn_reports_the_error_on_the_samples_as_given():
    result = learn(EVEN, np.random.default_rng(0).normal(size=len(EVEN)), (1, 3), hidden=[4])
    assert result.rms == pytest.approx(1, abs=0.1) and "forecasts are poor" in repr(result)


def test_learn_doubts_a_handful_of_samples():
    assert "any delay" in repr(learn(EVEN[:120:8], np.sin(EVEN[:120:8]), (1, 3), hidden=[4]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Windows(EVEN[::-1], EVEN, 1, 1), "increasing"),
        (lambda: Windows(EVEN, EVEN[1:], 1, 1), "one row for each time"),
        (lambda: Windows(EVEN, EVEN * np.nan, 1, 1), "all of the data are missing"),
        (lambda: Windows(EVEN[:9], EVEN[:9], 0.1, 0.1), "at least 10"),
        (lambda: Windows(EVEN, EVEN, 30, 20), "no window"),
        (lambda: Windows(EVEN, EVEN, 1, 1).loss(NeuralDDE(MLP(1), 3.0)), "raise reach"),
        (lambda: learn(EVEN, np.ones(401), (1, 2)), "constant"),
        (lambda: learn(EVEN, np.sin(EVEN), (1, 30)), "lower the upper bound"),
        (lambda: learn(EVEN, np.sin(EVEN), [(1, 2)] * 5), "at most 4"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_dense_samples_cost_the_solver_no_more_steps():
    def evaluations(samples):
        t, calls = np.linspace(0, 40, samples), []
        layer = NeuralDDE(lambda t, x, y: calls.append(t) or -y, np.pi / 2, **FIXED)
        data = np.sin(t) + 0.05 * np.random.default_rng(0).normal(size=samples)
        assert Windows(t, data, length=4, reach=2).loss(layer) < 1.3 * 0.05**2
        return len(calls)

    assert evaluations(40_000) <= 2 * evaluations(400)


def test_a_gap_of_thousands_of_samples_is_bridged():
    t = np.r_[0:20:0.01, 80:100:0.01]
    assert Windows(t, np.sin(t), length=4, reach=2).loss(sine_layer()) < 1e-6
