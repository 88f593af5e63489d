"""`nk.fit` says how sure it is, and says so when it is not."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import nddekit as nk
from nddekit.fitting import study
from nddekit.fitting.sandwich import assess

T = np.linspace(0, 10, 101)
CLEAN = nk.solve(nk.systems.logistic(), 2.0, T).x.detach().numpy()[:, 0]
SD = 0.1 * CLEAN.std()
OPTIONS = {"history": 2.0, "bounds": {"tau": (0.1, 5)}}


@nk.equation
def feedback(t, x, a=1.0, tau=1.0):
    return -a * x(t - tau)


def noise(seed, t=T, memory=1e-9):
    """Of size 1, with a correlation of exp(-Δt / memory)."""
    root = np.linalg.cholesky(np.exp(-np.abs(t[:, None] - t) / memory))
    return root @ np.random.default_rng(seed).normal(size=len(t))


@pytest.fixture(scope="module")
def result():
    return nk.fit(nk.systems.logistic(), T, CLEAN + SD * noise(0), **OPTIONS)


def test_a_straight_line_gets_the_textbook_errors():
    @nk.equation
    def line(t, x, slope=1.0):
        return slope + 0 * x(t)

    data = 1 + 2 * T + 0.5 * noise(3)
    result, textbook = nk.fit(line(), T, data), stats.linregress(T, data)
    assert result.params == pytest.approx({"slope": textbook.slope, "x0": textbook.intercept})
    errors = {"slope": textbook.stderr, "x0": textbook.intercept_stderr}
    assert result.stderr == pytest.approx(errors, rel=0.05)
    half = stats.t.ppf(0.975, 99) * textbook.stderr
    assert np.diff(result.interval("slope")) == pytest.approx(2 * half, rel=0.05)
    assert result.correlation.loc["slope", "x0"] == pytest.approx(-5 / np.sqrt(33.5), rel=0.01)
    low, high = result.band([0.0])
    assert high - low == pytest.approx(2 * 1.984 * textbook.intercept_stderr, rel=0.05)


@pytest.mark.parametrize(
    ("memory", "even", "least"), [(1e-9, True, 0.92), (0.45, True, 0.88), (0.45, False, 0.88)]
)
def test_errors_of_a_linear_model_cover_the_truth(memory, even, least):
    t = T if even else np.sort(np.random.default_rng(0).beta(0.5, 0.5, 101)) * 10
    J, hits = np.column_stack([t**0, np.sin(t), np.exp(-t)]), []
    for seed in range(250):
        error = np.linalg.lstsq(J, data := noise(seed, t, memory))[0]
        found = assess(data - J @ error, J, np.diff(t), np.ones(101), 0).errors
        hits.append(abs(error) < found.quantile(0.95) * np.sqrt(np.diag(found.covariance)))
    assert least < np.mean(hits) < 0.98


def test_correlated_noise_widens_the_errors_and_the_bootstrap(result):
    slow = nk.fit(nk.systems.logistic(), T, CLEAN + SD * noise(0, T, 0.45), **OPTIONS)
    assert result.stderr["tau"] == pytest.approx(0.0045, rel=0.2)  # the Cramér-Rao bound
    assert slow.stderr["tau"] > 1.7 * result.stderr["tau"]
    assert "correlated" in str(slow) and "correlated" not in str(result)
    for fit in (result, slow):
        assert fit.bootstrap(300)["tau"].std() == pytest.approx(fit.stderr["tau"], rel=0.25)


def test_bands_hold_the_truth_and_new_measurements(result):
    low, high = result.band(T, level=0.999)
    assert np.all((low[:, 0] <= CLEAN) & (high[:, 0] >= CLEAN)) and np.max(high - low) < 4 * SD
    low, high = result.band(T, noise=True)
    fresh = np.array([CLEAN + SD * noise(seed) for seed in range(1, 20)])
    assert 0.92 < np.mean((fresh > low.T) & (fresh < high.T)) < 0.98


def test_the_profile_matches_fits_with_the_delay_held(result):
    profile = result.profile()
    assert profile["tau"].iloc[[0, -1]].tolist() == [0.1, 5]
    assert np.interp(result.interval("tau"), profile["tau"], profile["excess"]) == pytest.approx(
        1, abs=0.1
    )
    row = profile.iloc[np.argmin(abs(profile["tau"] - 1.3))]
    model = nk.systems.logistic(tau=row["tau"])
    held = nk.fit(model, T, CLEAN + SD * noise(0), history=2.0, fixed=["tau"], process_noise=False)
    assert held.params["r"] == pytest.approx(row["r"], rel=0.01)
    assert held.stderr["tau"] == 0 and held.interval("tau") == (row["tau"], row["tau"])


def test_says_when_the_delay_is_not_unique():
    result = nk.fit(feedback(), T, np.sin(T), history=torch.sin, bounds={"tau": (0.1, 9)})
    found = sorted((p["tau"] / np.pi, p["a"]) for p in [result.params, *result.rivals])
    np.testing.assert_allclose(found, [(0.5, 1), (1.5, -1), (2.5, 1)], rtol=1e-5)
    assert result.params["tau"] == pytest.approx(np.pi / 2)  # the nearest to the start
    assert result.interval("tau") == pytest.approx((np.pi / 2, 5 * np.pi / 2), rel=1e-3)
    assert str(result).count("rival delay") == 2


@pytest.mark.parametrize("size", [0, 0.01])
@pytest.mark.parametrize("bounds", [None, {"tau": (0.1, 3)}])
def test_says_when_the_record_is_too_short_to_show_the_delay(size, bounds):
    t = np.linspace(0, 0.5, 21)
    result = nk.fit(feedback(), t, 1 - t + size * noise(0, t), history=1.0, bounds=bounds)
    assert "do not determine tau" in str(result) and "determine a" not in str(result)
    assert result.stderr["tau"] == np.inf
    assert result.interval("tau")[1] == (bounds["tau"][1] if bounds else np.inf)


def test_claims_nothing_from_as_many_points_as_parameters():
    result = nk.fit(feedback(), [0, 2], [np.nan, -0.5], history=1.0, fixed=["a"])
    assert result.stderr["tau"] == np.inf and "clearly better" not in str(result)


def test_says_so_when_no_parameter_matters():
    result = nk.fit(
        feedback(), T / 20, 1 - T / 20, history=1.0, fixed=["a"], bounds={"tau": (1, 3)}
    )
    assert result.interval("tau") == (1, 3) and "do not determine tau" in str(result)


def test_says_when_only_a_product_is_determined():
    @nk.equation
    def redundant(t, x, r=1.0, s=1.0, tau=1.0):
        return r * s * x(t) * (1 - x(t - tau))

    result = nk.fit(redundant(), T, CLEAN + SD * noise(0), **OPTIONS)
    assert result.stderr["r"] == result.stderr["s"] == np.inf and result.stderr["tau"] < 0.01
    assert "do not determine r" in str(result)


def test_says_whether_a_delay_beats_none(result):
    assert "clearly better than no delay" in str(result)
    instant = nk.fit(feedback(), T / 3, np.exp(-T / 3) + 0.01 * noise(0), history=1.0)
    assert "No delay at all fits about as well" in str(instant)


def test_exports_and_survives_pickling(result):
    row = pickle.loads(pickle.dumps(result)).to_frame().loc["tau"]
    assert row.tolist() == [
        result.params["tau"],
        result.stderr["tau"],
        *result.interval("tau"),
        0.1,
        5,
        "",
    ]
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval("tau", 95)


def test_a_fit_that_swings_between_the_samples_is_doubted(result):
    t = np.arange(0, 140, 5.6)  # the period is 2π
    sine = nk.fit(
        nk.systems.decay(a=0.0, b=-1.0, tau=1.57),
        t,
        np.sin(t) + 0.01 * noise(0)[: len(t)],
        history=lambda s: s.sin(),
        fixed="a",
        search="local",
    )
    assert "between the samples" in str(sine) and "between the samples" not in str(result)


def test_markup_stays_text_in_the_table_and_the_plot():
    data = pd.Series(CLEAN + SD * noise(0), name="<b>$x")
    result = nk.fit(nk.systems.logistic(), T, data, history="start", unit="<b>$_$")
    html = result._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html
    figure = result.plot()
    figure.canvas.draw()
    assert figure.axes[0].get_ylabel() == r"<b>\$x"
    curve, residuals, _ = (ax.lines[-1].get_ydata() for ax in figure.axes)
    assert curve[-1] == pytest.approx(result.predict([10.0]).item())
    np.testing.assert_array_equal(residuals, result.residuals)


def test_bootstraps_and_studies_are_the_same_on_every_executor(result):
    from distributed import Client

    datasets = [CLEAN + SD * noise(seed) for seed in range(3)]

    def work(executor):
        table = study(nk.systems.logistic(), T, datasets, executor=executor, **OPTIONS)
        return result.bootstrap(60, executor), table

    local = work(None)
    assert local[1].loc[("tau", 0), "estimate"] == result.params["tau"] and len(local[0]) == 60
    cluster = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with ThreadPoolExecutor(1) as thread, Client(dashboard_address=None, **cluster) as client:
        for executor in (thread, client.get_executor()):
            for ours, theirs in zip(local, work(executor), strict=True):
                pd.testing.assert_frame_equal(ours, theirs)
