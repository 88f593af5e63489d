"""`nk.fit` finds the delay, whatever form the data take."""

import numpy as np
import pandas as pd
import pytest
import sympy
import torch

import nddekit as nk
from nddekit import systems

T = np.linspace(0, 10, 101)


def simulate(model, history, t=T, noise=0.1, seed=0, **options):
    x = nk.solve(model, history, t, rtol=1e-10, **options).x.detach().numpy()
    return x + noise * x.std(0) * np.random.default_rng(seed).normal(size=x.shape)


def assert_recovers(result, rel=0.05, **truth):
    for name, value in truth.items():
        assert result.params[name] == pytest.approx(value, rel=rel)
        assert abs(result.params[name] - value) < 4 * result.stderr[name] + 1e-6 * abs(value)


@nk.equation
def feedback(t, x, a=1.0, tau=1.0):
    return -a * x(t - tau)


@nk.equation(inputs=["u"])
def heater(t, T, u, gain=1.0, lag=50.0, dead=5.0, ambient=290.0):
    return (ambient - T(t) + gain * u(t - dead)) / lag


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("system", "history", "t", "bounds"),
    [
        (systems.logistic, 2.0, T, {"r": (0.2, 3), "a": (0.2, 3), "tau": (0.1, 5)}),
        (systems.decay, 2.0, T, {"a": (-5, 0), "b": (-5, 0), "tau": (0.1, 5)}),
        (
            systems.mackey_glass,
            1.2,
            np.arange(301),
            {"beta": (0.05, 0.5), "gamma": (0.02, 0.3), "tau": (2, 40)},
        ),
    ],
)
def test_finds_the_delay_from_a_random_start(system, history, t, bounds, seed):
    rng = np.random.default_rng(seed)
    start = system(**{name: rng.uniform(*pair) for name, pair in bounds.items()})
    data, fixed = simulate(system(), history, t, seed=seed), set(system.defaults) - set(bounds)
    result = nk.fit(start, t, data[:, 0], history=history, bounds=bounds, fixed=fixed, seed=seed)
    assert_recovers(result, tau=system.defaults["tau"])
    assert all(result.params[name] == system.defaults[name] for name in fixed)


def test_closed_form_data_give_exact_parameters_and_predictions():
    def exact(t):  # x' = -0.8 x(t - 1.3) with history 2, by the method of steps
        return 2 - 1.6 * t + 0.64 * np.maximum(t - 1.3, 0) ** 2

    t = np.linspace(0, 2.5, 26)
    result = nk.fit(feedback(), t, exact(t))
    assert result.params == pytest.approx({"a": 0.8, "tau": 1.3, "x0": 2.0}, rel=1e-6)
    later = np.array([2.55, 0.7, 0.7])
    np.testing.assert_allclose(result.predict(later), exact(later)[:, None], atol=1e-6)


def test_is_reproducible_and_leaves_its_arguments_alone():
    model, data = systems.logistic(tau=3.0), torch.tensor(simulate(systems.logistic(), 2.0))
    copy = data.clone()
    first, second = (nk.fit(model, torch.tensor(T), data, seed=5) for _ in range(2))
    assert first.params == second.params and first.stderr == second.stderr
    assert model.tau.item() == 3.0 and model.tau.grad is None and torch.equal(data, copy)
    assert first.model.tau.item() == first.params["tau"]


@pytest.mark.parametrize(("time", "size", "offset"), [(1e-4, 1e-9, 0), (3e4, 1e9, 1.7e9)])
def test_units_and_offsets_change_nothing(time, size, offset):
    data = simulate(systems.logistic(), 2.0)
    plain = nk.fit(systems.logistic(), T, data)
    scaled = nk.fit(systems.logistic(), offset + time * T, size * data)
    assert scaled.params["tau"] / time == pytest.approx(plain.params["tau"], rel=1e-4)
    assert scaled.stderr["tau"] / time == pytest.approx(plain.stderr["tau"], rel=1e-2)
    assert scaled.params["x0"] / size == pytest.approx(plain.params["x0"], rel=1e-4)


def test_widens_its_own_bounds_but_not_the_users():
    data = simulate(feedback(a=0.3, tau=5.6), 1.0, noise=0.01)  # beyond half of the record
    own = nk.fit(feedback(), T, data, history=1.0)
    assert_recovers(own, tau=5.6)
    assert own.bounds["tau"][1] > 5.6 and "Bounds were chosen" in str(own)
    given = nk.fit(feedback(), T, data, history=1.0, bounds={"tau": (0, 5)})
    assert given.params["tau"] == pytest.approx(5)
    assert "tau sits on its upper bound" in str(given)


def test_goes_on_after_trials_blow_up():
    @nk.equation
    def explosive(t, x, c=1.0, tau=2.0):
        return c * x(t) ** 2 * x(t - tau)

    t = np.linspace(0, 2, 21)
    result = nk.fit(explosive(), t, 1 / (1 - 0.4 * t), history=1.0, fixed="tau")
    assert result.params["c"] == pytest.approx(0.4, rel=1e-6)
    with pytest.raises(nk.SolveError, match="blows up"):
        result.predict([4.0])
    with pytest.raises(nk.SolveError, match="no trial"):
        nk.fit(explosive(), t, t, history=1.0, fixed="tau", bounds={"c": (1, 2)})


def test_local_search_stays_in_its_valley():
    t, start = np.arange(301), systems.mackey_glass(tau=6.0)
    data = simulate(systems.mackey_glass(), 1.2, t)
    options = {"history": 1.2, "fixed": ["n"], "bounds": {"tau": (2, 40)}}
    assert nk.fit(start, t, data, search="local", **options).rms > 0.1
    assert nk.fit(start, t, data, **options).rms < 0.03


def test_a_long_chaotic_record_is_cut_into_segments():
    t = np.arange(0, 2400, 2)
    clean, data = (simulate(systems.mackey_glass(tau=30.0), 1.2, t, noise) for noise in (0, 0.05))
    options = {"history": 1.2, "fixed": ["n"], "bounds": {"tau": (2, 40)}}
    result = nk.fit(systems.mackey_glass(), t, data, process_noise=False, **options)
    assert_recovers(result, 0.01, tau=30, beta=0.2)
    assert "multiple shooting" in str(result)
    assert np.std(result.predict(t) - clean) < 0.03 * clean.std()
    np.testing.assert_allclose(data - result.predict(t), result.residuals, atol=1e-3)


def test_uneven_shuffled_repeated_and_missing_samples():
    rng = np.random.default_rng(1)
    t = np.sort(np.append(0, rng.uniform(0.3, 10, 80)))
    data = simulate(systems.logistic(), 2.0, t, 0.05)[:, 0]
    data[(t > 4) & (t < 6)] = np.nan
    rows = np.append(rng.permutation(80) + 1, [5, 6])
    result = nk.fit(systems.logistic(tau=3.0), t[rows], data[rows], history=2.0, t0=0)
    assert_recovers(result, tau=1.0)
    np.testing.assert_allclose(
        result.residuals, data[rows] - result.predict(t[rows])[:, 0], atol=1e-6
    )


def test_one_state_of_three_is_enough():
    t, history = np.arange(81), [0.99, 0.01, 0.0]
    data = simulate(systems.sir(beta=0.8, gamma=0.15, tau=6.0), history, t, 0.01)
    padded = np.where([False, True, False], data, np.nan)
    ways = [(padded, None), (data[:, 1], "I"), (pd.Series(data[:, 1], name="i"), None)]
    fits = [nk.fit(systems.sir(), t, y, history=history, observe=seen) for y, seen in ways]
    assert_recovers(fits[0], tau=6.0)
    assert all(fit.params == pytest.approx(fits[0].params, rel=1e-5) for fit in fits)
    assert fits[1].predict(t).shape == (81, 3)


def test_an_observed_function_with_its_own_parameter():
    data = 40 * np.log(simulate(systems.logistic(), 2.0, noise=0.02))

    def meter(x, k=1.0):
        return k * sympy.log(x)

    result = nk.fit(systems.logistic(tau=3.0), T, data, history=2.0, observe=meter)
    assert_recovers(result, tau=1.0, k=40)


def test_experiments_share_parameters_and_the_precise_one_counts_for_more():
    times = [T, T[:60] + 100]
    data = [
        simulate(systems.logistic(), 2.0, times[0], 0.3),
        simulate(systems.logistic(), 0.3, times[1], 0.01, 1),
    ]
    both = nk.fit(systems.logistic(tau=3.0), times, data)
    assert_recovers(both, 0.1, tau=1.0, **{"x0[0]": 2.0, "x0[1]": 0.3})
    assert both.stderr["tau"] < 1.1 * nk.fit(systems.logistic(), times[1], data[1]).stderr["tau"]
    assert both.predict([100], experiment=1)[0, 0] == both.params["x0[1]"]


def test_a_weight_counts_like_a_repeat():
    data, weights = simulate(systems.logistic(), 2.0), np.arange(101) % 3
    weighted = nk.fit(systems.logistic(), T, data, history=2.0, weights=weights)
    repeated = nk.fit(
        systems.logistic(), T.repeat(weights), data.repeat(weights), history=2.0, t0=0
    )
    assert weighted.params == pytest.approx(repeated.params, rel=1e-5)


def test_log_scale_suits_noise_in_proportion():
    clean = simulate(systems.logistic(r=2.2), 0.5, noise=0)
    data = clean * np.exp(np.random.default_rng(0).normal(0, 0.2, clean.shape))
    result = nk.fit(systems.logistic(tau=3.0), T, data, history=0.5, scale="log")
    assert_recovers(result, tau=1.0, r=2.2)
    assert result.rms == pytest.approx(np.sqrt(np.mean(np.log(data / result.predict(T)) ** 2)))


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_robust_losses_ignore_outliers(loss):
    data = simulate(systems.logistic(), 2.0, noise=0.03)
    data[5::12] += 4
    result = nk.fit(systems.logistic(tau=3.0), T, data, history=2.0, loss=loss)
    assert_recovers(result, 0.01, tau=1.0, a=1.0)
    assert abs(nk.fit(systems.logistic(), T, data, history=2.0).params["a"] - 1) > 0.1


def test_a_history_with_parameters():
    def history(s, level=1.0, slope=0.0):
        return level + slope * torch.sin(s)[:, None]

    data = simulate(systems.logistic(tau=1.5), lambda s: history(s, 1.5, 0.8), noise=0.01)
    result = nk.fit(systems.logistic(), T, data, history=history)
    assert_recovers(result, tau=1.5, level=1.5, slope=0.8)
    assert result.predict([-1.0])[0, 0] == pytest.approx(1.5 - 0.8 * np.sin(1), abs=0.02)


def test_a_known_series_as_history():
    history = nk.Series([-3, -0.4, 0], [0.5, 2.0, 2.0], kind="previous")
    data = simulate(systems.logistic(), history, noise=0.02)
    assert_recovers(nk.fit(systems.logistic(tau=3.0), T, data, history=history), tau=1.0)


def test_the_opening_of_the_data_as_history():
    t = np.arange(800)
    data = simulate(systems.mackey_glass(), 1.2, t)
    model, bounds = systems.mackey_glass(tau=5.0), {"tau": (2, 40)}
    result = nk.fit(model, t[500:], data[500:], history="data", bounds=bounds, fixed=["n"])
    assert_recovers(result, 0.01, tau=17)
    assert result.rms < 0.11 * data.std()


def test_dead_time_of_a_step_test_with_dates():
    t = np.arange(0, 400.0, 2)
    data = 300 + 18 * -np.expm1(-np.maximum(t - 20 - 13.3, 0) / 90)
    table = pd.DataFrame({"when": pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(t, "s")})
    table["power"], table["kelvin"] = 50 * (t >= 20), data
    options = {"history": "ambient", "inputs": {"u": table.power}}
    result = nk.fit(heater(), table.when, table.kelvin, **options)
    assert result.params == pytest.approx({"gain": 0.36, "lag": 90, "dead": 13.3, "ambient": 300})
    assert "dead (seconds)" in str(result)
    np.testing.assert_allclose(result.predict(table.when[50:])[:, 0], data[50:], rtol=1e-7)
    bounds = {"dead": (0, pd.Timedelta(seconds=90))}
    minutes = nk.fit(heater(), table.when, table.kelvin, unit="minutes", bounds=bounds, **options)
    assert minutes.params["dead"] == pytest.approx(13.3 / 60) and minutes.bounds["dead"] == (0, 1.5)


@nk.equation
def pantograph(t, x, a=-1.0, q=0.5):
    return a * x(q * t) - 0.5 * x(t)


@nk.equation
def seasonal(t, x, tau=1.0, c=0.1):
    return x(t) * (1 - x(t - tau - c * sympy.sin(t)))


@nk.equation
def crowded(t, x, k=1.0, c=1.0):
    return -k * x(t - c * x(t) ** 2) + sympy.cos(t)


@pytest.mark.parametrize(
    ("equation", "truth"),
    [
        (pantograph, {"a": -2, "q": 0.3}),
        (seasonal, {"tau": 1.6, "c": -0.5}),
        (crowded, {"k": 1.3, "c": 0.4}),
    ],
)
def test_learns_delays_that_vary(equation, truth):
    data = simulate(equation(**truth), 1.5, noise=0.01)
    result = nk.fit(equation(), T, data, history=1.5)
    assert_recovers(result, **truth)
    assert "clearly better than no delay" in str(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": T[:50]}, r"\(101,\).*\(50,\)"),
        ({"data": T * np.nan}, "missing"),
        ({"data": np.where(T > 9.85, 1, np.nan)}, "2 data points are fewer than the 4"),
        ({"data": np.where(T == 1, np.inf, 1)}, "infinite in row 10"),
        ({"data": ["a"] * 101}, "must hold numbers"),
        ({"data": np.ones((101, 2))}, "2 column"),
        ({"t": np.where(T == 1, np.nan, T)}, "row 10 has data"),
        ({"bounds": {"tau": (5, 0.1)}}, "reversed"),
        ({"bounds": {"tau": (-1, 1)}}, "cannot be negative"),
        ({"bounds": {"tau": 3}}, "pair"),
        ({"bounds": {"delay": (0, 1)}}, "'delay'.*r, a, tau"),
        ({"fixed": ["K"]}, "'K'"),
        ({"fixed": ["r", "a", "tau", "x0"]}, "0 parameters are free"),
        ({"history": [1, 2]}, "2 entries"),
        ({"history": "data", "bounds": {"tau": (0, 20)}}, "nothing to fit"),
        ({"weights": -T}, "not negative"),
        ({"scale": "log"}, "log1p"),
        ({"loss": "l1"}, "huber"),
        ({"observe": "y"}, "'y'"),
        ({"t0": 3}, "before t0"),
        ({"segment": 0.01}, "longer than the 0.099 between samples"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, message):
    with pytest.raises(ValueError, match=message):
        nk.fit(systems.logistic(), **{"t": T, "data": np.sin(T)} | changes)


@pytest.mark.parametrize("learn", [nk.fit, nk.train])
def test_values_in_fixed_are_not_ignored(learn):
    with pytest.raises(TypeError, match="Put values in the model"):
        learn(systems.logistic(), T, np.cos(T) + 2, fixed={"r": 2.0})


def test_absurd_numbers_of_refits_are_refused():
    result = nk.fit(systems.decay(), T, np.exp(-T), search="local", seed=None)
    assert len(result.bootstrap(2)) == 2
    for call in (lambda: result.bootstrap(10**9), lambda: result.profile(points=10**9)):
        with pytest.raises(ValueError, match="1,000,000"):
            call()


def test_a_pytorch_model_is_pointed_to_train():
    with pytest.raises(TypeError, match=r"nk\.train"):
        nk.fit(nk.DDE(lambda t, x, y: -y, 1.0), T, T)


real_data = pytest.mark.skipif(
    bool(nk.datasets.missing()), reason="fetch the real data with nk.datasets.download()"
)


@real_data
@pytest.mark.parametrize(
    ("group", "end", "tau", "rms"), [(1, 999, 14.48, 978.7), (4, 200, 14.8, 1177)]
)
def test_blowflies_reach_the_reference_residual(group, end, tau, rms):
    flies = nk.datasets.blowflies(group).query("day <= @end")
    bounds = {"P": (0.5, 40), "N0": (50, 3000), "delta": (0.02, 1), "tau": (2, 40)}
    start = systems.blowflies(P=30.0, N0=2000.0, delta=0.8, tau=33.0)
    result = nk.fit(start, flies["day"], flies["count"], bounds=bounds, process_noise=False)
    assert result.rms == pytest.approx(rms, rel=0.001)
    assert result.params["tau"] == pytest.approx(tau, abs=0.02)


@real_data
@pytest.mark.parametrize(
    ("history", "dead", "rms"), [("ambient", 14.24, 0.3812), (None, 15.27, 0.3702)]
)
def test_heater_reaches_the_minimum_of_the_closed_form(history, dead, rms):
    t, power, kelvin = nk.datasets.heater().to_numpy().T
    result = nk.fit(heater(), t, kelvin, history=history, inputs={"u": power}, process_noise=False)
    assert result.rms == pytest.approx(rms, rel=0.001)
    assert result.params["dead"] == pytest.approx(dead, abs=0.01)
