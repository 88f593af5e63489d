"""Whole jobs, as a user would do them, and what every call owes the user."""

import signal
import threading
from datetime import datetime, timedelta

import numpy as np
import pytest
from pytest import approx

import nddekit as nk
from nddekit import plots


def exact(model, history, t):
    return nk.solve(model, history, t).x.detach().numpy()


def test_a_step_test_from_a_spreadsheet_that_passes_midnight(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["Step test"], ["Operator:", "nights"], [], ["Time", "Valve (%)", "Outlet (°C)"]]:
        book.active.append(row)
    rng = np.random.default_rng(0)
    for s in range(0, 1200, 10):
        clock = (datetime(2024, 3, 5, 23, 50) + timedelta(seconds=s)).time()
        outlet = 50 - 9 * np.exp(-max(s - 120 - 47, 0) / 180)
        book.active.append([clock, 30 if s < 120 else 45, round(rng.normal(outlet, 0.05), 2)])
    book.save(tmp_path / "step.xlsx")

    @nk.equation(inputs=["u"])
    def tank(t, T, u, gain=1.0, lag=50.0, dead=5.0, ambient=20.0):
        return (ambient - T(t) + gain * u(t - dead)) / lag

    table = nk.read(tmp_path / "step.xlsx")
    result = nk.fit(tank(), table["time"], table["outlet (°c)"], inputs={"u": table["valve (%)"]})
    assert result.unit == "seconds"
    assert [result.params[key] for key in ("gain", "lag", "dead")] == approx([0.6, 180, 47], 0.04)


@nk.equation
def odd(t, N, lambda_=1.0, gamma=1.0, I=0.05, E=0.1, τ=1.2):  # noqa: E741
    return lambda_ * N(t) * (1 - gamma * N(t - τ)) + I - E * N(t - τ) ** 2


T = np.linspace(0, 12, 61)


def test_odd_names_pass_through_the_learners():
    data = exact(odd(), 2.0, T)
    noisy = np.random.default_rng(0).normal(data, 1e-3)
    assert nk.fit(odd(τ=2.0), T, noisy, history=2.0).params == approx(odd.defaults, abs=0.01)
    record = nk.train(odd(τ=1.1), T, data, fixed=["lambda_", "gamma", "I", "E"], lr=0.02, epochs=80)
    assert record.final == approx({"τ": 1.2}, abs=0.01)
    land = nk.landscape(odd(), T, data, {"τ": [1.0, 1.2, 1.3], "lambda_": [0.9, 1.0, 1.1]})
    assert land.minima()[0] == {"τ": 1.2, "lambda_": 1.0}
    ax = plots.landscape(land, plots.subplots(live=True)[1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("τ", "λ")


def test_odd_names_pass_through_the_explorer_stability_and_the_adjoint_equation():
    explorer = nk.explore(odd(), 2.0, T)
    explorer.sliders["τ"].value = 0.5
    explorer.frame()
    drawn = explorer.screen.figure.axes[0].lines[0].get_ydata()
    assert drawn == approx(exact(odd(τ=0.5), 2.0, T)[:, 0])
    assert nk.stability.critical_delay(odd(I=0.0, E=0.0, lambda_=2.0)) == approx(np.pi / 4)
    slope, *gradients = nk.adjoint_equation(odd).rows
    assert slope.expr.name == "psi"  # as λ is taken
    assert [row.variables[0].name for row in gradients] == list(odd.parameters)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("job", ["landscape", "fit"])
def test_a_long_job_can_be_interrupted_and_then_run_again(job, interruptible):
    model = nk.systems.mackey_glass(tau=17.0)

    def run(samples, points):
        t = np.arange(float(samples))
        data = np.random.default_rng(0).normal(exact(model, 1.2, t), 0.005)
        if job == "fit":
            return nk.fit(model, t, data, history=1.2, bounds={"tau": (2, 32)}).params["tau"]
        over = {"tau": np.linspace(2, 32, points)}
        return nk.landscape(model, t, data, over, history=1.2).minima()[0]["tau"]

    before = run(100, 31)
    timer = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run(20_000, 100_000)
    finally:
        timer.cancel()
    assert run(100, 31) == before == approx(17, abs=0.2)
    assert model.tau == 17
