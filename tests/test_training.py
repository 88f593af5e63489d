"""nk.train and nk.landscape."""

import functools

import numpy as np
import pandas as pd
import pytest
import sympy
import torch

import nddekit as nk
from nddekit.systems import decay, logistic

T = np.linspace(0, 10, 101)
SHORT = np.linspace(0, 2, 21)


@nk.equation
def lagged(t, x, a=1.0, tau=1.0):
    return -a * x(t - tau)


def exact(t, a=1.0, tau=1.0, c=1.0):
    """x' = -a x(t - τ) from the constant history c, by the method of steps, up to t = 2τ."""
    return c * (1 - a * t + a**2 * np.maximum(t - tau, 0) ** 2 / 2)


class Lagged(torch.nn.Module):
    def __init__(self, a, dtype=torch.float64):
        super().__init__()
        self.a = torch.nn.Parameter(torch.tensor(a, dtype=dtype))

    def forward(self, t, x, y):
        return -self.a * y


@pytest.mark.parametrize("loss", ["integral", "squares"])
def test_reaches_the_threshold_on_the_papers_logistic_equation(loss):
    data = nk.solve(logistic(r=1.0, a=1.0, tau=1.0), 2.0, T).x
    model = logistic(r=1.75, a=1.75, tau=1.75)
    record = nk.train(model, T, data, threshold=1e-3, loss=loss)
    assert record.converged and record.epochs < 200
    assert record.loss[-1] < 1e-3 <= record.loss[:-1].min()
    assert record.final == pytest.approx({"r": 1, "a": 1, "tau": 1}, abs=0.02)
    assert record.params["tau"][[0, -1]].tolist() == [1.75, model.tau.item()]


@pytest.mark.parametrize("loss", ["integral", "squares"])
def test_reaches_the_threshold_on_the_papers_decay_equation(loss):
    data = nk.solve(decay(a=-2.0, b=-2.0, tau=1.0), 2.0, T).x
    record = nk.train(decay(a=-3.0, b=-3.0, tau=2.0), T, data, threshold=1e-3, loss=loss)
    assert record.converged
    assert record.final == pytest.approx({"a": -2, "b": -2, "tau": 1}, rel=0.07)


def test_the_losses_are_equation_2_and_the_sum_of_squares():
    t = np.array([0, 0.1, 0.5, 0.6, 1.0])
    miss = (exact(t, a=1.5) - exact(t)) ** 2
    first = functools.partial(nk.train, lagged(a=1.5), t, exact(t), epochs=0)
    assert first().loss == pytest.approx([np.trapezoid(miss, t) + miss[-1]])
    assert first(loss="squares").loss == pytest.approx([miss.sum()])
    assert first(loss=lambda x, data: (x - data).abs().max()).loss == pytest.approx([0.5])


def test_a_step_of_plain_descent_follows_the_closed_form_gradient():
    t, data = [0, 1.5], [1.0, 0.0]  # x(1.5) = -0.375, ∂x/∂a = -1.25, ∂x/∂τ = -0.5
    record = nk.train(lagged(), t, data, loss="squares", optimizer=torch.optim.SGD, epochs=1)
    assert record.final == pytest.approx({"a": 1 - 0.075 * 1.25, "tau": 1 - 0.075 * 0.5})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_kinds_of_model_take_the_same_path(dtype):
    equation = nk.train(lagged(a=1.3, tau=1.4), SHORT, exact(SHORT), epochs=8)
    field = nk.train(nk.DDE(Lagged(1.3, dtype), 1.4), SHORT, exact(SHORT), epochs=8)
    assert field.params["delays"][:, 0] == pytest.approx(equation.params["tau"], abs=1e-3)
    assert field.params["field.a"] == pytest.approx(equation.params["a"], abs=1e-3)


def test_lbfgs_learns_the_history_too_and_gaps_are_skipped():
    data = exact(SHORT, a=0.8, tau=1.1, c=2.0)
    data[[0, 7, 8]] = np.nan
    x0 = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    lbfgs = functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
    record = nk.train(lagged(), SHORT, data, history=x0, optimizer=lbfgs, lr=1, epochs=4)
    assert record.final == pytest.approx({"a": 0.8, "tau": 1.1, "x0": 2.0}, abs=1e-3)


def test_a_captured_tensor_is_learned_and_a_fixed_one_is_not():
    a = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)
    model = nk.DDE(lambda t, x, y: -a * y, 1.0)
    record = nk.train(model, SHORT, exact(SHORT), fixed="delays", epochs=1)
    assert (a.item(), model.delays.item()) == pytest.approx((1.2, 1.0))
    assert list(record.params) == ["captured1"]


@pytest.mark.parametrize("model", [lagged(tau=0.15), nk.DDE(Lagged(1.0), 0.15)], ids=type)
def test_a_delay_stops_at_zero(model):
    t = SHORT[:6]
    record = nk.train(
        model,
        t,
        np.exp(-0.5 * t),
        epochs=3,
        lr=0.2,
        fixed=["a"] if model.__class__ is not nk.DDE else ["field.a"],
    )
    (delay,) = record.params.values()
    assert delay.min() == 0 == delay[-1]


def test_a_delay_that_is_a_difference_stays_positive():
    @nk.equation
    def gap(t, x, p=1.1, q=1.0):
        return -x(t - (p - q))

    record = nk.train(gap(), SHORT, np.exp(-0.5 * SHORT), epochs=10)
    lag = record.params["p"] - record.params["q"]
    assert record.epochs == 10 and lag.min() >= 0 and lag[-1] < 0.01


def test_the_logarithm_of_a_delay_may_be_negative():
    @nk.equation
    def logged(t, x, u=0.1):
        return -x(t - sympy.exp(u))

    t = SHORT[:17]
    record = nk.train(logged(), t, exact(t, tau=0.8), threshold=1e-9)
    assert record.final["u"] == pytest.approx(np.log(0.8), abs=0.01)


def test_an_interrupt_keeps_the_record_and_the_model_agrees_with_it(capsys):
    class Interrupted(torch.optim.Adam):
        calls = 0

        def step(self, closure):
            super().step(closure)
            self.calls += 1
            if self.calls == 5:
                raise KeyboardInterrupt

    model = lagged(a=1.5)
    record = nk.train(model, SHORT, exact(SHORT), optimizer=Interrupted)
    assert (record.reason, record.epochs) == ("interrupted", 4)
    assert "interrupted after 4 of 1000 epochs" in capsys.readouterr().err
    assert model.a.item() == record.final["a"] != 1.5


def test_divergence_warns_and_keeps_the_last_good_values():
    @nk.equation
    def burst(t, x, k=0.1):
        return k * x(t) ** 2 * x(t - 5)

    model = burst()
    with pytest.warns(RuntimeWarning, match="diverged after 0 epochs"):
        record = nk.train(model, SHORT, 1 + SHORT, lr=5.0)
    assert record.reason == "diverged" and model.k.item() == 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.ones(20)}, "one row for each time"),
        ({"data": np.ones((21, 2)), "history": 1.0}, r"data \(21, 2\)"),
        ({"data": np.full(21, np.inf)}, "infinite in row 0"),
        ({"data": np.r_[np.nan, np.ones(20)]}, "give the history"),
        ({"loss": "mse"}, "'mse'"),
        ({"fixed": ["tua"]}, "'tua'.*a, tau"),
        ({"fixed": ["a", "tau"]}, "nothing is left"),
        ({"lr": -1}, "positive lr"),
        ({"model": lagged(tau=torch.ones((), requires_grad=True) + 1)}, "tau was computed"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        nk.train(**{"model": lagged(), "t": SHORT, "data": exact(SHORT)} | change)


@pytest.mark.parametrize(
    ("model", "names"),
    [(lagged(), ["tau", "a"]), (nk.DDE(Lagged(1.0), 1.0), ["delays", "field.a"])],
)
def test_a_landscape_matches_the_closed_form_and_leaves_the_model_alone(model, names):
    taus, rates = [1.0, 1.25, 1.7], [0.5, 1.5]
    over = dict(zip(names, [taus, rates], strict=True))
    land = nk.landscape(model, SHORT, exact(SHORT), over, loss="squares")
    expected = [[((exact(SHORT, a, tau) - exact(SHORT)) ** 2).sum() for a in rates] for tau in taus]
    assert land.loss == pytest.approx(np.array(expected), rel=1e-5)
    assert [p.item() for p in model.parameters()] == [1.0, 1.0]


def test_a_landscape_in_many_chunks_over_the_history_or_with_a_loss_of_ones_own():
    values = np.linspace(0.5, 1.5, 301)
    land = nk.landscape(lagged(), SHORT, exact(SHORT), {"x0": values}, history=1, loss="squares")
    assert land.loss == pytest.approx((values - 1) ** 2 * (exact(SHORT) ** 2).sum(), abs=1e-9)
    land = nk.landscape(lagged(), [0, 1], [1, 0], {"a": values}, loss=lambda x, d: (x - d).sum())
    assert land.loss == pytest.approx(1 - values, abs=1e-9)


@pytest.mark.parametrize("members", [3, 16])
def test_a_landscape_over_a_batch_of_histories_and_over_one_of_them(members):
    starts = torch.linspace(1, 2, members, dtype=torch.float64)[:, None]
    data, taus = exact(SHORT[:, None], c=starts.numpy().T), np.linspace(1, 1.5, 20)
    over = {"tau": taus, "x0[1, 0]": [0.5, 3.0]}
    land = nk.landscape(lagged(), SHORT, data, over, history=starts, loss="squares")
    for (i, j), loss in np.ndenumerate(land.loss):
        c = np.where(np.arange(members) == 1, over["x0[1, 0]"][j], starts.numpy().T)
        assert loss == pytest.approx(((exact(SHORT[:, None], 1, taus[i], c) - data) ** 2).sum())


def test_every_spelling_of_a_gap_is_skipped():
    gap, clean = np.arange(len(SHORT)) % 3 == 1, exact(SHORT)
    masked = np.ma.array(np.where(gap, -999, clean), mask=gap)
    table = pd.DataFrame({"x": clean}, dtype="Float64").mask(gap[:, None])
    for data in (masked, table, masked.tolist()):
        assert nk.train(lagged(), SHORT, data, epochs=0).loss[0] < 1e-12


def test_likely_slips_name_their_fix():
    model, data = lagged(), exact(SHORT)
    with pytest.raises(TypeError, match="give the class"):
        nk.train(model, SHORT, data, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="names with values"):
        nk.landscape(model, SHORT, data, ["tau"])
    with pytest.raises(TypeError, match="function that computes the loss"):
        nk.check_gradient(model.tau**2, model)
    with pytest.raises(ValueError, match="limit is 10,000"):
        nk.DDE(lambda t, x, *delayed: -x, np.ones(10_001))


def test_minima_are_the_aliases_of_a_sine():
    t, taus = np.linspace(0, 3, 31), np.linspace(1, 9, 401)
    land = nk.landscape(lagged(), t, np.sin(t), {"tau": taus}, history=lambda s: s.sin()[:, None])
    best = sorted(pit["tau"] for pit in land.minima()[:2])
    assert best == pytest.approx([np.pi / 2, 5 * np.pi / 2], abs=0.02)


def test_a_blow_up_is_nan_in_a_landscape():
    @nk.equation
    def burst(t, x, k=0.1):
        return k * x(t) ** 2 * x(t - 5)

    land = nk.landscape(burst(), SHORT, 1 / (1 - 0.1 * SHORT), {"k": [0, 0.1, 0.2, 1]})
    assert np.isnan(land.loss).tolist() == [False, False, False, True]
    assert land.minima() == [{"k": 0.1}]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"tua": [1]}, "'tua'"),
        ({}, "one or two names"),
        ({"a": 1.0}, "1-D values"),
        ({"a": np.ones(10**5), "tau": np.ones(10**5)}, "limit"),
    ],
)
def test_bad_grids_are_explained(over, message):
    with pytest.raises(ValueError, match=message):
        nk.landscape(lagged(), SHORT, exact(SHORT), over)


def cycle(settling, noise=0.0):
    """The logistic equation at τ = 1.9, recorded after it has run from rest for so long."""
    t = np.linspace(0, 20, 101)
    x = nk.solve(nk.systems.logistic(tau=1.9), 0.5, np.r_[-settling - 1e-9, t]).x.detach()[1:]
    return t, x + noise * x.std() * torch.randn_like(x)


# At 62 the record begins in a trough, where noise would hide the first miss. That gets the note.
@pytest.mark.parametrize(("settling", "noise"), [(2.6, 0), (2.6, 0.05), (6, 0), (6, 0.05), (62, 0)])
def test_the_default_history_is_questioned_on_a_record_that_is_already_moving(settling, noise):
    t, data = cycle(settling, noise)
    with pytest.warns(RuntimeWarning, match=r"moving already.*history=nk\.Series"):
        nk.train(nk.systems.logistic(tau=1.85), t, data, lr=0.02, epochs=3)
    with pytest.warns(RuntimeWarning, match="moving already"):
        nk.landscape(nk.systems.logistic(tau=1.85), t, data, {"tau": [1, 2]})


@pytest.mark.filterwarnings("error")
def test_the_history_that_the_warning_advises_finds_the_delay():
    t, data = cycle(62)
    past = nk.Series(t, data)
    record = nk.train(
        nk.systems.logistic(tau=1.7), t[15:], data[15:], history=past, lr=0.01, epochs=300
    )
    assert record.final["tau"] == pytest.approx(1.9, abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noise", [0, 0.05, 0.3])
@pytest.mark.parametrize("tau", [0.3, 1.0, 1.9, 3.0, 6.0])
def test_a_record_from_rest_is_not_questioned_however_poor_the_model(tau, noise):
    nk.train(nk.systems.logistic(r=0.8, tau=tau), *cycle(0, noise), lr=0.02, epochs=3)


@pytest.mark.filterwarnings("ignore:This record")
@pytest.mark.parametrize("settling", [0, 6, 62])
def test_a_run_from_the_default_history_that_stalls_far_from_the_data_has_a_note(settling):
    record = nk.train(nk.systems.logistic(tau=1.7), *cycle(settling, 0.03), lr=0.03, epochs=200)
    assert ("moving already" in repr(record)) == (settling > 0)
    assert (abs(record.final["tau"] - 1.9) > 0.05) == (settling > 0)


@nk.equation(inputs=["u"])
def driven(t, x, u, k=0.2, dead=0.0):
    return u(t - dead) - k * x(t)


@pytest.mark.parametrize("unit", [1e-9, 1e-5, 1e6])
def test_the_units_of_the_data_do_not_change_a_run(unit):
    t = np.linspace(0, 5, 30)

    def learned(size):
        model = nk.equation(lambda t, x, k=1.0: -k * x(t))()
        return nk.train(model, t, size * np.exp(-0.3 * t), epochs=150).final["k"]

    assert [learned(1.0), learned(unit)] == pytest.approx([0.3, 0.3], abs=1e-3)


def test_a_dose_at_the_first_time_is_not_counted_twice():
    t = np.linspace(0, 10, 30)
    data = 10 * np.exp(-0.2 * t)
    dose = {"u": nk.Impulses([0], 10)}
    with pytest.raises(ValueError, match="history=0"):
        nk.train(driven(), t, data, inputs=dose)
    with pytest.raises(ValueError, match="history=0"):
        nk.landscape(driven(), t, data, {"k": [0.1, 0.2]}, inputs=dose)
    assert nk.train(driven(), t, data, history=0, inputs=dose, epochs=0).loss[0] < 1e-9


def test_an_input_before_the_first_sample_is_pointed_out_with_a_cure_that_works():
    t = np.arange(20.0, 50.0)
    data = 5 * (1 - np.exp(-0.2 * (t - 17)))
    options = {"history": 0, "inputs": {"u": nk.Series([0, 10, 99], [0, 1, 1], "previous")}}
    with pytest.warns(RuntimeWarning, match="Begin t at 10"):
        nk.train(driven(dead=7.0), t, data, epochs=0, **options)
    run = nk.train(driven(dead=7.0), [10, *t], [np.nan, *data], epochs=0, **options)
    assert run.loss[0] < 1e-9
