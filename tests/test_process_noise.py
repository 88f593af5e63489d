"""`nk.fit` notices noise in the dynamics, and follows such a record with a Kalman filter."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import sympy
from scipy import stats
from scipy.linalg import expm, solve_continuous_lyapunov, toeplitz
from scipy.signal import lfilter
from scipy.special import lambertw

import nddekit as nk
from benchmarks.noise_cases import OTHERS, TARGETS, T, linear, log_logistic, rate_b
from benchmarks.noisy_records import euler_maruyama
from nddekit import systems

CASES = {case.name: case for case in TARGETS + OTHERS}
CYCLE = CASES["record B"]
BOUNDS = {"tau": (0.3, 6)}


def assert_finds(result, rel=0.1, **truth):
    assert result.filtered
    for name, value in truth.items():
        assert result.params[name] == pytest.approx(value, rel=rel)
        assert abs(result.params[name] - value) < 4 * result.stderr[name]


def cycle(t=T, seed=0, error=0.15):
    """The hidden path of record B, and its measurements."""
    rng = np.random.default_rng(seed)
    x = euler_maruyama(rate_b, [2.3], [0.15], [0.5], t, 1, rng, transient=30)[0, :, 0]
    return x, rng.normal(x, error)


def linear_system(A, t, process, error):
    """The distribution of samples of x[0], for dx = A x dt from rest, with noise in x[0] alone."""
    settled = solve_continuous_lyapunov(A, -(process**2) * np.diag(np.eye(len(A))[0]))
    first = np.array([expm(A * s)[0] for s in t])
    covariance = toeplitz(first @ settled[0]) - first @ settled @ first.T
    return stats.multivariate_normal(cov=covariance + error**2 * np.eye(len(t)))


@pytest.fixture(scope="module")
def result():
    return CYCLE.fit(cycle()[1])


def test_the_report_names_the_choice_and_the_size_of_each_noise(result):
    assert_finds(result, tau=2.3, r=0.8)
    assert result.noise["process[y]"] == pytest.approx(0.15, rel=0.3)
    assert result.noise["sd"] == pytest.approx(0.15, rel=0.3)
    assert "Kalman filter" in str(result) and "process noise of 0.1" in str(result)
    assert list(result.params) == ["r", "level", "tau", "y0"]


def test_the_likelihood_is_that_of_the_exact_normal_distribution():
    """For x' = -b x(t - τ) + noise from rest, x(t) = ∫ G(t - s) dW with a known polynomial G."""
    t, b, tau = np.linspace(0, 12, 41), 0.8, 1.37
    rng = np.random.default_rng(0)
    y = rng.normal(
        euler_maruyama(lambda t, x, y: -b * y, [tau], [0.3], [0], t, 1, rng).ravel(), 0.1
    )
    options = {"history": 0.0, "fixed": ["a"], "search": "local", "process_noise": True}
    found = nk.fit(systems.decay(a=0.0, b=-b, tau=tau), t, y, **options)

    ago = t[:, None] - np.arange(0.001, 12, 0.002)
    terms = (np.maximum(ago - k * tau, 0) ** k * (-b) ** k / math.factorial(k) for k in range(10))
    G = sum(terms) * (ago > 0)
    exact = stats.multivariate_normal(cov=0.3**2 * 0.002 * G @ G.T + 0.1**2 * np.eye(41)).logpdf(y)
    # A fit cuts time only as finely as its estimate needs, so cut it finer for this comparison.
    likelihood = found.inference.likelihood
    finer = replace(likelihood, grid=likelihood.grid._replace(step=0.025, spacing=0.025))
    z = np.append([-b, tau], found.inference.best[2:])[None]
    ours = finer.log_likelihood(z, {"process[x]": 0.3, "sd": 0.1})
    assert ours == pytest.approx(exact, abs=0.02)


def test_doses_and_stairs_have_the_likelihood_of_the_exact_normal_distribution():
    @nk.equation(inputs=["u"])
    def dosed(t, x, u, k=0.5, share=0.8, lag=0.37, rise=0.2):
        return share * u(t - lag) - k * x(t) + rise * sympy.floor(t / 4.1)

    t, doses = np.linspace(0, 12, 41), {1.0: 3.0, 6.2: 2.0}
    mean = sum(0.8 * a * np.exp(-0.5 * (t - s - 0.37)) * (t > s + 0.37) for s, a in doses.items())
    mean -= sum(0.4 * np.expm1(-0.5 * np.maximum(t - s, 0)) for s in (4.1, 8.2))
    process = 0.1**2 * (np.exp(-0.5 * abs(t - t[:, None])) - np.exp(-0.5 * (t + t[:, None])))
    exact = stats.multivariate_normal(mean, process + 0.05**2 * np.eye(41))
    y = exact.rvs(random_state=0)

    inputs = {"u": nk.Impulses(list(doses), list(doses.values()))}
    options = {"history": 0.0, "fixed": ["lag"], "search": "local", "process_noise": True}
    found = nk.fit(dosed(), t, y, inputs=inputs, **options)
    truth = {"k": 0.5, "share": 0.8, "rise": 0.2, "process[x]": 0.1, "sd": 0.05}
    assert found.log_likelihood_at(truth) == pytest.approx(exact.logpdf(y), abs=0.05)
    before, after = found.predict([1.369, 1.371]).ravel()
    assert after - before == pytest.approx(3 * found.params["share"], rel=0.01)


def test_without_process_noise_the_filter_agrees_with_least_squares():
    t = np.linspace(0, 10, 101)
    x = nk.solve(systems.logistic(tau=1.3), 2.0, t).x.detach().numpy()
    data = np.random.default_rng(1).normal(x, 0.02)
    plain, forced = (
        nk.fit(systems.logistic(), t, data, history=2.0, process_noise=way)
        for way in ("auto", True)
    )
    assert forced.filtered and not plain.filtered and "No process noise" in str(plain)
    assert forced.params["tau"] == pytest.approx(plain.params["tau"], abs=plain.stderr["tau"])
    assert forced.stderr["tau"] == pytest.approx(plain.stderr["tau"], rel=0.3)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_measurement_noise_keeps_the_answer_of_least_squares(correlation):
    t = np.linspace(0, 10, 101)
    x = nk.solve(systems.logistic(), 2.0, t).x.detach().numpy()[:, 0]
    data = x + lfilter([0.02], [1, -correlation], np.random.default_rng(0).normal(size=101))
    auto, off = (
        nk.fit(systems.logistic(), t, data, history=2.0, process_noise=way)
        for way in ("auto", False)
    )
    assert not auto.filtered and auto.params == pytest.approx(off.params, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "Mackey-Glass cycle",
        "drifting sensor",
        "logistic counts on a log scale",
        "two delays",
        "thermostat with a relay",
        "chaotic Ikeda",
    ],
)
def test_finds_the_delay_of_other_noisy_systems(name):
    case = CASES[name]
    assert_finds(case.fit(case.data(1)[0]), 0.15, **case.truth)


def test_a_hidden_state_is_followed_and_can_be_named():
    case = CASES["hidden state"]
    found = case.fit(case.data(1)[0], process_noise=["x"])
    low, high = found.interval("tau")
    assert low < 2 < high and "process[x]" in found.noise and "process[y]" not in found.noise


def test_a_flat_ridge_does_not_carry_the_estimate_to_its_far_end():
    case = CASES["record A"]
    found = case.fit(case.data(30)[12])
    assert found.params["tau"] == pytest.approx(2, abs=0.3) and found.interval("tau")[0] < 1
    assert "nearly flat in tau" in found.sentence()
    assert found.derived(lambda p: p["tau"])[1] == pytest.approx(found.interval("tau"), abs=0.05)


def test_residuals_that_ring_count_although_neighbours_are_uncorrelated():
    t, rng = 2.5 * np.arange(120), np.random.default_rng(0)
    x = euler_maruyama(lambda t, x, y: -0.1 * x - 0.45 * y, [3], [0.4], [0], t, 1, rng, step=0.05)
    assert nk.fit(linear(), t, rng.normal(x.ravel(), 0.1), bounds=BOUNDS, fixed=["level"]).filtered


def test_uneven_and_missing_samples_in_several_experiments():
    rng = np.random.default_rng(0)
    times = [np.sort(rng.choice(6000, 120, replace=False)) / 100 for _ in range(2)]
    data = [cycle(t, seed)[1] for seed, t in enumerate(times)]
    data[0][40:60] = np.nan
    assert_finds(nk.fit(log_logistic(), times, data, bounds=BOUNDS), tau=2.3)


def test_a_dense_record():
    t = 0.02 * np.arange(3000)
    assert_finds(nk.fit(log_logistic(), t, cycle(t)[1], bounds=BOUNDS), tau=2.3)


def test_an_observed_function_of_a_delayed_state():
    data = np.random.default_rng(1).normal(3 * np.tanh(cycle()[0][:-2] / 3), 0.1)

    def meter(t, y):
        return 3 * sympy.tanh(y(t - 1) / 3)

    assert_finds(nk.fit(log_logistic(), T[2:], data, bounds=BOUNDS, observe=meter), tau=2.3)


def test_one_measured_function_of_a_later_state():
    @nk.equation
    def pair(t, idle, y, r=1.0, tau=1.0):
        return -idle(t), r * (1 - sympy.exp(y(t - tau) - 1))

    options = {"history": (0, None), "process_noise": ["y"], "observe": lambda y: 2 * y}
    assert_finds(nk.fit(pair(), T, 2 * cycle()[1], bounds=BOUNDS, **options), tau=2.3)


def test_known_error_bars_outliers_and_counts():
    x, data = cycle()
    assert_finds(CYCLE.fit(data, sigma=0.15), tau=2.3)
    data[7::20] += 4
    assert_finds(CYCLE.fit(data, loss="huber"), tau=2.3)
    counts = np.random.default_rng(0).poisson(40 * np.exp(x))
    assert_finds(
        nk.fit(systems.logistic(), T, counts, bounds=BOUNDS, likelihood="poisson"), tau=2.3
    )


def test_counts_whose_scatter_has_two_sources_get_a_caveat():
    counts = np.random.default_rng(0).poisson(40 * np.exp(cycle()[0]))
    result = nk.fit(systems.logistic(), T, counts, bounds=BOUNDS, likelihood="negative_binomial")
    assert result.filtered and "scatter may be in the dynamics" in result.sentence()


def test_a_delay_that_depends_on_the_state():
    @nk.equation
    def crowded(t, x, b=1.0, tau=1.0):
        return -b * sympy.tanh(x(t - tau - 0.3 * sympy.tanh(x(t))))

    x = nk.solve(crowded(tau=2.0), 0.5, T, noise={"x": 0.15}, seed=0).x.detach().numpy()
    data = np.random.default_rng(0).normal(x, 0.05)
    assert_finds(nk.fit(crowded(), T, data, bounds={"tau": (0.5, 6)}), tau=2.0, b=1.0)


def test_units_and_offsets_change_nothing():
    data = CASES["record A"].data(30)[27:]
    plain = nk.fit(linear(), T, data[0], bounds=BOUNDS)
    scaled = nk.fit(linear(), 1e9 + 3e3 * T, 1e-6 * data[0], bounds={"tau": (900, 18e3)})
    assert scaled.params["tau"] / 3e3 == pytest.approx(plain.params["tau"], abs=0.02)


def test_predictions_follow_the_data_and_the_forecast_widens(result):
    x, data = cycle()
    assert np.std(result.predict(T)[:, 0] - x) < 0.8 * np.std(data - x)
    low, high = result.band(T)
    assert 0.88 < np.mean((low[:, 0] < x) & (x < high[:, 0])) < 0.995
    low, high = result.band(T[-1] + np.array([0, 2, 30]))
    width = (high - low).ravel()
    assert width[2] > 1.5 * width[1] > 2.5 * width[0]


def test_between_uneven_samples_the_band_is_that_of_the_exact_smoother():
    """For x' = -0.7 x + noise from rest, the path and its samples are jointly normal."""

    def shared(s, u, process):
        s = s[:, None]
        return process**2 / 1.4 * (np.exp(-0.7 * abs(s - u)) - np.exp(-0.7 * (s + u)))

    rng = np.random.default_rng(0)
    t, wanted = np.sort(rng.uniform(0, 40, 80)), np.linspace(0.1, 45, 500)
    y = rng.multivariate_normal(np.zeros(80), shared(t, t, 0.5) + 0.1**2 * np.eye(80))
    options = {"history": 0.0, "t0": 0, "fixed": ["b", "tau"], "bounds": {"a": (-0.7001, -0.7)}}
    found = nk.fit(systems.decay(a=-0.7, b=0.0), t, y, process_noise=True, **options)

    process, error = found.noise["process[x]"], found.noise["sd"]
    cross = shared(t, wanted, process)
    weights = np.linalg.solve(shared(t, t, process) + error**2 * np.eye(80), cross)
    sd = np.sqrt(np.diag(shared(wanted, wanted, process) - cross.T @ weights))
    low, high = (end.ravel() for end in found.band(wanted))
    assert (low + high) / 2 == pytest.approx(y @ weights, abs=0.002)
    inside = wanted < t[-1]  # beyond the record, the doubt about the rate counts too
    assert (high - low)[inside] / 2 == pytest.approx(1.96 * sd[inside], rel=0.05)


def test_a_new_history_gives_the_plain_solution_and_a_band_from_zero(result):
    t = np.linspace(0, 10, 21)
    plain = nk.solve(result.model, 0.5, t).x.detach().numpy()
    np.testing.assert_allclose(result.predict(t, history=0.5), plain, atol=0.02)
    low, high = result.band([0, 0.5], history=0.5)
    assert (high - low).ravel() == pytest.approx(
        [0, 4 * result.noise["process[y]"] * 0.5**0.5], 0.1
    )


def test_the_plot_shows_white_innovations(result):
    panel = next(ax for ax in result.plot().axes if "innovation" in ax.get_ylabel())
    shown = panel.lines[-1].get_ydata()
    np.testing.assert_array_equal(shown, result.residuals)
    assert abs(np.corrcoef(shown[1:], shown[:-1])[0, 1]) < 0.15


def test_the_bootstrap_agrees_with_the_standard_error_after_pickling(result):
    again = pickle.loads(pickle.dumps(result))
    assert again.bootstrap(40)["tau"].std() == pytest.approx(result.stderr["tau"], rel=0.4)


def test_what_the_filter_cannot_take_gets_an_interval_only_if_the_residuals_are_white():
    @nk.equation
    def stepped(t, y, r=1.0, tau=1.0):
        return r * (1 - sympy.exp(y(t - tau) - 1)) + 0.01 * sympy.floor(y(t))

    model, options = stepped(r=0.8, tau=2.3), {"t": T[:120], "search": "local"}
    noisy = cycle()[1][:120]
    doubted = nk.fit(model, data=noisy, **options)
    assert not doubted.filtered and "cannot take the term floor(y(t))" in doubted.notes[0]
    assert doubted.interval("tau") == (0, np.inf) and "no interval" in doubted.sentence()
    assert np.isfinite(nk.fit(model, data=noisy, **options, process_noise=False).stderr["tau"])
    with pytest.raises(ValueError, match=r"cannot take the term floor\(y\(t\)\)"):
        nk.fit(model, data=noisy, **options, process_noise=True)

    measured = np.random.default_rng(0).normal(nk.solve(model, 0.5, T[:120]).x.detach(), 0.1)
    low, high = nk.fit(model, data=measured, **options).interval("tau")
    assert 2.2 < low < high < 2.4


def test_a_gamma_kernel_has_the_likelihood_of_its_chain_of_compartments():
    @nk.equation
    def spread(t, x, b=0.9, mean=2.0, shape=3.0):
        return -0.3 * x(t) - b * nk.average(lambda s: x(t - s), nk.Gamma(mean, shape))

    A = np.diag([-0.3, -1.5, -1.5, -1.5]) + np.diag([1.5] * 3, -1) + np.diag([-0.9], 3)
    exact = linear_system(A, T[:81], 0.3, 0.1)
    y = exact.rvs(random_state=0)
    found = nk.fit(spread(), T[:81], y, history=0.0, fixed=["shape"], search="local")
    truth = {"b": 0.9, "mean": 2.0, "process[x]": 0.3, "sd": 0.1}
    assert found.log_likelihood_at(truth) == pytest.approx(exact.logpdf(y), abs=0.3)


def test_a_stiff_system_has_the_likelihood_of_the_exact_normal_distribution():
    @nk.equation
    def quick(t, x, y, b=0.5, k=3000.0):
        return -b * y(t), k * (x(t) - y(t))

    exact = linear_system(np.array([[0, -0.5], [3000, -3000]]), T[:81], 0.3, 0.1)
    y = exact.rvs(random_state=0)
    options = {"history": 0.0, "observe": "x", "fixed": ["k"], "search": "local"}
    found = nk.fit(quick(), T[:81], y, process_noise=["x"], **options)
    truth = {"b": 0.5, "process[x]": 0.3, "sd": 0.1}
    assert found.log_likelihood_at(truth) == pytest.approx(exact.logpdf(y), abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process_noise": "z"}, "'z'"),
        ({"process_noise": 0.1}, "size is fitted"),
        ({"process_noise": True, "segment": 10}, "segment= is for least squares"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CYCLE.fit(np.sin(T), **options)


@pytest.mark.parametrize("bounds", [(0.5, 12), (3, 24)])
def test_el_nino_is_a_damped_oscillator(bounds):
    sea = nk.datasets.el_nino()
    found = nk.fit(systems.decay(), sea["month"], sea["anomaly"], bounds={"tau": bounds})
    a, b, tau = (found.params[name] for name in ("a", "b", "tau"))
    root = a + lambertw(b * tau * np.exp(-a * tau)) / tau  # the rightmost
    assert -0.2 < root.real < -0.05 and abs(root.imag) > 0.1


def test_chaos_with_measurement_noise_alone_is_followed():
    t = np.arange(0, 2400, 2)
    clean = nk.solve(systems.mackey_glass(tau=30.0), 1.2, t, rtol=1e-10).x.detach().numpy()
    data = np.random.default_rng(0).normal(clean, 0.05 * clean.std())
    options = {"history": 1.2, "fixed": ["n"], "bounds": {"tau": (2, 40)}}
    found = nk.fit(systems.mackey_glass(), t, data, **options)
    assert_finds(found, 0.01, tau=30, beta=0.2)
    assert np.std(found.predict(t) - clean) < 0.03 * clean.std()


@nk.equation(inputs=["u"])
def tank(t, y, u, gain=1.0, lag=5.0, dead=1.0):
    return (gain * u(t - dead) - y(t)) / lag


def tank_record(seed):
    """Times, the input, the true level and its measurements."""
    t, rng = np.arange(300.0), np.random.default_rng(seed)
    u = np.repeat(np.random.default_rng(0).choice([0, 1.0, 2], 15), 20)

    def rate(s, y):
        return (2 * u[int(max(s - 6.5, 0))] - y) / 12

    x = euler_maruyama(rate, [], [0.08], [2 * u[0]], t, 1, rng, step=0.05).ravel()
    return t, u, x, rng.normal(x, 0.05)


@pytest.mark.parametrize("seed", range(3))
def test_noise_in_a_driven_plant_is_not_taken_for_a_slow_meter(seed):
    t, u, x, data = tank_record(seed)
    found = nk.fit(tank(), t, data, inputs={"u": u})
    low, high = found.band(t)
    assert found.filtered and np.mean((low[:, 0] < x) & (x < high[:, 0])) > 0.85


@pytest.mark.parametrize("process_noise", [True, False])
def test_future_inputs_carry_on_the_records_own(process_noise):
    t, u, _, data = tank_record(0)
    options = {"inputs": {"u": u}, "process_noise": process_noise, "search": "local"}
    found = nk.fit(tank(gain=2.0, lag=12.0, dead=6.5), t, data, **options)
    whole, planned = np.arange(340.0), np.append(u, np.full(40, 3.0))
    expected = found.predict(whole, inputs={"u": planned})
    for first in (250, 299, 300):
        later = found.predict(whole[first:], inputs={"u": planned[first:]})
        np.testing.assert_allclose(later, expected[first:], atol=1e-4)
    with pytest.raises(ValueError, match="fill the gap"):
        found.predict(whole[320:], inputs={"u": planned[320:]})


@pytest.mark.parametrize("seed", [103, 105, 112])
def test_the_best_of_many_delays_is_no_evidence_of_one(seed):
    """The records come from dx = -x / 2 dt + noise, which has no delay."""
    rng, fade = np.random.default_rng(seed), np.exp(-0.3)
    kicks = rng.normal(0, 0.3, 250) * np.append(1, np.full(249, np.sqrt(1 - fade**2)))
    data = lfilter([1], [1, -fade], kicks) + rng.normal(0, 0.05, 250)
    found = nk.fit(linear(), 0.6 * np.arange(250), data, fixed=["level"])
    assert found.filtered and "no evidence of a delay" in found.sentence()
    assert found.interval("tau") == (0, np.inf) and np.prod(found.interval("b")) <= 0


def test_an_interval_holds_every_delay_that_its_profile_accepts():
    sea = nk.datasets.el_nino()
    found = nk.fit(systems.decay(), sea["month"], sea["anomaly"])
    low, high = found.interval("tau")
    assert low < 23 and high > 147  # the profile accepts both of these
