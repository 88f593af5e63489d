"""Equations whose states and parameters are arrays, in every call that takes an equation."""

import copy
import pickle

import numpy as np
import pytest
import sympy
import torch
from matplotlib.mathtext import MathTextParser
from pytest import approx
from reference import leaf

import nddekit as nk

RANDOM = np.random.default_rng(0)
M = RANDOM.normal(size=(3, 3))
LAGS = np.array([[0.4, 1.1], [0.7, 0.5]])
START = [1.0, -0.5]
TIMES = np.linspace(0, 6, 61)


@nk.equation(shapes={"x": 2, "W": (2, 2), "D": (2, 2)})
def pair(t, x, W=((-0.5, 1.0), (-1.5, -0.3)), D=LAGS, leak=0.2):
    return np.sum(W * np.tanh(x(t - D)), axis=1) - leak * x(t)


@nk.equation
def pair_by_hand(t, u, v, w=1.0, d=1.1, leak=0.2):
    return (
        -0.5 * sympy.tanh(u(t - 0.4)) + w * sympy.tanh(v(t - d)) - leak * u(t),
        -1.5 * sympy.tanh(u(t - 0.7)) - 0.3 * sympy.tanh(v(t - 0.5)) - leak * v(t),
    )


def filled_in(y, W):
    out = np.zeros_like(y)
    out[1:] = y[:-1]
    out[0] = W[1, 2]
    out += y**2
    np.add.at(out, [0, 0, 2], y)
    return out


@pytest.mark.parametrize(
    "formula",
    [
        lambda y, W: W @ y + y @ W.T - M @ y + np.dot(W, y) + W.dot(y) + y @ y,
        lambda y, W: (W @ W @ M)[1] * y[::-1] / y[0] + y[[2, 2, 0]],
        lambda y, W: np.sum(W * np.sin(y - y[:, None]), axis=1) + W.sum(0) + np.sum(W),
        lambda y, W: np.mean(y) + W.mean(axis=1) + np.mean(W, 0, keepdims=True)[0] + sum(y),
        lambda y, W: np.roll(y, 1) - np.flip(y) + np.cumsum(y) + np.prod(y) + np.trace(W),
        lambda y, W: np.concatenate([[y[0]], np.diff(y)]) + np.append(y[1:], 2.0),
        lambda y, W: np.stack([y[0], W[0, 0], 1.0]) + np.hstack([0, y[:2]]) + np.pad(y[:1], 1),
        lambda y, W: np.einsum("ij,j->i", W, y) + np.outer(y, y)[2] + np.diag(W) + np.diag(y) @ y,
        lambda y, W: np.subtract.outer(y, y).ravel()[2:5] + W.reshape(9)[::3] + len(y) * y.shape[0],
        lambda y, W: np.maximum(y, 0) + np.clip(W[0], -0.2, 0.3) + abs(y) + y.clip(0.1) + 2**y,
        lambda y, W: np.max(y) + W.min(axis=0) + np.max(W) + np.linalg.norm(y) + np.std(y) + y,
        lambda y, W: np.where(y > 0, y, W[0]) + np.where(M[0] > 0, y, 7) + (y < 0) * 3 + (y == 0.7),
        lambda y, W: ((y > 0) & ~(W[0] > 0)).astype(float) + np.any(y > 0.5) + np.sum(y > 0),
        lambda y, W: np.array([y[i] * W[i, -1] for i in range(3)]) + [e**2 for e in y],
        lambda y, W: (
            y[M[0] > 0].sum() + np.polyval([1, 2, 3], y) + np.average(y, weights=[1, 2, 3])
        ),
        lambda y, W: (M > 0) @ y + np.full(3, y[0]) * np.ones_like(y) + np.cross(y, W[0]),
        filled_in,
    ],
)
def test_an_array_formula_means_what_it_does_in_numpy(formula):
    """Until the delay has passed, x' is the formula at the history."""
    equation = nk.equation(shapes={"x": 3, "W": (3, 3)})(lambda t, x, W=M: formula(x(t - 2), W))
    y = np.array([0.7, -0.4, 0.2])
    assert nk.solve(equation(), y, [0, 1]).x[-1].tolist() == approx(y + formula(y, M))


def test_states_are_flattened_in_order():
    @nk.equation(shapes={"grid": (2, 2), "v": 2})
    def mixed(t, grid, s, v):
        return np.array([[1, 2], [3, 4]]) * s(t - 1), 5, [grid[0, 1](t - 1), 7]

    assert mixed.states == (
        "grid[0, 0]",
        "grid[0, 1]",
        "grid[1, 0]",
        "grid[1, 1]",
        "s",
        "v[0]",
        "v[1]",
    )
    assert nk.solve(mixed(), 1.0, [0, 1]).x[-1].tolist() == approx([2, 3, 4, 5, 6, 2, 8])


def test_a_matrix_of_lags_and_its_gradient(gradient):
    model, by_hand = pair(), pair_by_hand()
    x, expected = (nk.solve(m, START, TIMES, gradient=gradient).x for m in (model, by_hand))
    (x.square().sum() + expected.square().sum()).backward()
    assert torch.allclose(x, expected, atol=1e-6)
    found = [model.W.grad[0, 1], model.D.grad[0, 1], model.leak.grad]
    assert found == approx([p.grad.item() for p in by_hand.parameters()], rel=1e-4)


@pytest.mark.parametrize("f", [np.positive, np.sin])
def test_the_gradient_of_a_mean_field(f):
    """Until the delay has passed, x(t) is c + t mean(f(c)) for the history c."""
    model = nk.equation(shapes={"x": 20})(lambda t, x: np.mean(f(x(t - 2))))()
    c = leaf(np.linspace(0, 1, 20))
    weights = torch.arange(20.0)
    (weights * nk.solve(model, c, [0, 1]).x[-1]).sum().backward()
    slope = c.detach().cos() if f is np.sin else 1
    assert c.grad.tolist() == approx((weights + weights.mean() * slope).tolist())


def test_leading_axes_are_a_batch():
    W, leak = leaf(RANDOM.normal(size=(3, 2, 2))), leaf([[0.1], [0.5]])
    x = nk.solve(pair(W=W, leak=leak), START, [0, 2]).x[-1]
    member = nk.solve(pair(W=W[2], leak=leak[1, 0]), START, [0, 2]).x[-1]
    assert x.shape == (2, 3, 2) and torch.allclose(x[1, 2], member)
    slopes = (torch.autograd.grad(y.sum(), W)[0] for y in (x[1, 2], member))
    assert torch.allclose(*slopes, atol=1e-6)


def test_a_mask_spares_the_lags_that_it_hides():
    ring = np.roll(np.eye(60), 1, axis=1)
    lags = np.where(ring, 1 + RANDOM.random((60, 60)), np.nan)
    model = nk.equation(shapes={"x": 60})(lambda t, x: np.sum(ring * x(t - lags), axis=1))()
    start = np.arange(60.0)
    assert len(model.delays) == 60
    assert nk.solve(model, start, [0, 1]).x[-1].tolist() == approx(start + np.roll(start, -1))


def test_entries_by_name():
    model = pair(D=0.5, **{"W[0, 1]": 3.0}).replace(**{"D[1, 0]": 2.0})
    assert model.W.tolist() == [[-0.5, 3], [-1.5, -0.3]]
    assert model.D.tolist() == [[0.5, 0.5], [2, 0.5]]
    assert model.numbers()["D[1, 0]"] == 2 and model.W.requires_grad
    assert pair.delay_parameters == ("D[0, 0]", "D[0, 1]", "D[1, 0]", "D[1, 1]")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert nk.solve(twin, START, [0, 3]).x.equal(nk.solve(model, START, [0, 3]).x)


@pytest.mark.parametrize(
    ("shapes", "body", "message"),
    [
        ({"y": 2}, lambda t, x: x(t), "'y' is not a known"),
        ({"x": 0}, lambda t, x: x(t), "positive whole number"),
        ({"x": 2.5}, lambda t, x: x(t), "positive whole number"),
        ({"x": 10**9}, lambda t, x: x(t), "over 1,000 states"),
        ({"W": (10**5, 10**5)}, lambda t, x, W=0.0: x(t), "over 50,000 parameters"),
        ({"x": 600}, lambda t, x: np.full((600, 600), 2.0) @ x(t), "over 300,000 operations"),
        ({"x": 2, "W": (2, 2)}, lambda t, x, W=M: W @ x(t), r"W has the shape \(3, 3\)"),
        ({"x": 3}, lambda t, x: x(t)[:2], r"returns 2 expression"),
        ({"x": (2, 3)}, lambda t, x: x(t).T, r"shape\(s\) \(3, 2\)"),
        ({"x": 3}, lambda t, x: x(t - M), r"shape\(s\) \(3, 3\)"),
        ({"x": 3}, lambda t, x, W=M: W @ x(t), "shapes="),
        ({"x": 3}, lambda t, x: sympy.tanh(x(t)), "use NumPy's"),
        ({"x": 3}, lambda t, x: x(t)[x(t) > 0], "np.where"),
        ({"x": 3}, lambda t, x: np.sort(x(t)), "np.where"),
        ({"x": 3}, lambda t, x: x(t) if np.all(x(t) > 0) else 0, "np.where"),
        ({"x": 3}, lambda t, x: np.add(M[0], x(t), out=np.zeros(3)), "zeros_like"),
        ({"x": 3}, lambda t, x: np.exp(1j * x(t)), "two real ones"),
        ({"x": 3}, lambda t, x: x(t - 1).diff(t, 2), "first order"),
    ],
)
def test_what_is_refused(shapes, body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.equation(shapes=shapes)(body)()


@pytest.fixture(scope="module")
def record():
    return nk.solve(pair(), START, TIMES).x.detach().numpy()


@pytest.mark.parametrize(
    ("observe", "seen"),
    [("x", lambda x: x), (lambda x: np.exp(x).mean(), lambda x: np.exp(x).mean(1))],
)
def test_fitting_an_entry(record, observe, seen):
    held = ["W", "leak", "D[0, 0]", "D[1, 0]", "D[1, 1]"]
    options = {"history": START, "fixed": held, "bounds": {"D": (0.1, 2)}, "observe": observe}
    result = nk.fit(pair(**{"D[0, 1]": 0.3}), TIMES, seen(record), **options)
    assert result.model.D.detach().numpy() == approx(LAGS, abs=1e-4)
    assert "D[0, 1]" in str(result)


def test_an_array_of_inputs():
    """Each input is a step, which makes a ramp after its own dead time."""
    plant = nk.equation(inputs=["u"], shapes={"x": 2, "u": 2, "dead": 2})(
        lambda t, x, u, dead=(0.5, 2.0): u(t - dead)
    )
    steps = np.outer(TIMES >= 1, [2, 3])
    ramps = np.maximum(TIMES[:, None] - [1.5, 3], 0) * [2, 3]
    x = nk.solve(plant(), 0.0, TIMES, inputs={"u": nk.Series(TIMES, steps, "previous")}).x
    assert x.detach().numpy() == approx(ramps)
    result = nk.fit(plant(dead=1.0), TIMES, ramps, history=0.0, inputs={"u": steps})
    assert result.model.dead.tolist() == approx([0.5, 2], abs=1e-4)
    with pytest.raises(ValueError, match=r"times and then \(2,\)"):
        nk.solve(plant(), 0.0, TIMES, inputs={"u": nk.Series(TIMES, TIMES)})


def test_training_a_matrix_of_lags(record):
    model = pair(D=LAGS + 0.1)
    nk.train(model, TIMES, record, history=START, fixed=["W", "leak"], lr=0.02, epochs=150)
    assert model.D.detach().numpy() == approx(LAGS, abs=0.02)


def test_training_stops_a_lag_at_zero():
    undelayed = nk.solve(pair(D=0.0), START, TIMES).x.detach()
    model = pair(D=0.05)
    nk.train(model, TIMES, undelayed, history=START, fixed=["W", "leak"], lr=0.2, epochs=1)
    assert model.D.min() == 0


def test_a_landscape_over_entries(record):
    over = {"D[0, 1]": [0.9, 1.1, 1.3], "W[1, 0]": [-2, -1.5, -1]}
    land = nk.landscape(pair(**{"D[0, 1]": 0.2}), TIMES, record, over, history=START)
    assert land.minima() == [{"D[0, 1]": 1.1, "W[1, 0]": -1.5}] and land.loss.min() < 1e-10


def test_sliders_for_a_network():
    network = nk.equation(shapes={"x": 9, "W": (9, 9)})(
        lambda t, x, W=0.1, tau=1.0: W @ np.tanh(x(t - tau)) - x(t)
    )
    assert "W[8, 2], τ, x₀" in repr(nk.explore(network(), ranges={"W[8, 2]": (-1, 1)}))
    assert "D[0, 1]" in repr(nk.explore(pair(), START))


def test_stability_of_an_array():
    ours, by_hand = (nk.stability.roots(m, near=0) for m in (pair(), pair_by_hand()))
    assert np.asarray(ours)[0] == approx(np.asarray(by_hand)[0])
    critical = nk.stability.critical_delay(pair(leak=0.8), "D[0, 1]", near=0)
    assert critical == approx(nk.stability.critical_delay(pair_by_hand(leak=0.8), "d", near=0))


def test_a_large_array_is_typeset_in_brief():
    network = nk.equation(shapes={"x": 30, "W": (30, 30)})(lambda t, x, W=0.1: W @ x(t - 1) - x(t))
    text = network()._repr_latex_()
    assert r"{W}_{29, 29} {x}_{29}" in text and r"\cdots" in text and r"\vdots" in text
    assert len(text) < 1000 and repr(network).count("\n") == 3
    MathTextParser("path").parse("$" + text.split("&=")[1].split(r"\\")[0] + "$")
