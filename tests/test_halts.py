"""A state that its own switch halts at the threshold, and that something else goes on to read."""

import itertools

import numpy as np
import pytest
import sympy
import torch
from pytest import approx
from scipy.optimize import brentq

import nddekit as nk

SPAN = 10
LAG = 0.7

# Each drain's rate, and the time in which it empties a stock
DRAINS = {
    "steady": (lambda x, p: -p + 0 * x, lambda stock, p: stock / p),
    "leaky": (lambda x, p: -p - 0.8 * x, lambda stock, p: np.log(1 + 0.8 * stock / p) / 0.8),
    "quadratic": (lambda x, p: -p * (1 + x**2), lambda stock, p: np.arctan(stock) / p),
}
# Round numbers, so that some stocks run out just on a breakpoint
CASES = list(itertools.product([0.3, 0.5, 1.0], [0.2, 0.6, 1.4]))


def emptying(drain, stock, p):
    """When the stock runs out, and the derivative of that time in p."""
    time = DRAINS[drain][1]
    return np.array([time(stock, p), (time(stock, p + 1e-6) - time(stock, p - 1e-6)) / 2e-6])


def check(model, drain, exact, floor=0.0, states=2, **options):
    """The last state at the end, which is exact(the time of emptying), and its derivative in p."""
    for p, stock in CASES:
        at_p = model(p=p)
        history = [floor + stock] + [0.0] * (states - 1)
        x = nk.solve(at_p, history, [0, SPAN], **options).x[-1, -1]
        x.backward()
        time, slope = emptying(drain, stock, p)
        assert x.item() == approx(exact(time), rel=1e-5)
        assert at_p.p.grad.item() == approx((exact(1) - exact(0)) * slope, rel=1e-4, abs=1e-5)


# Each test of the stock, with its values before and after that has run out
READINGS = {
    "above": (lambda g: np.where(g > 0, 1, 0), 1, 0),
    "not below": (lambda g: np.where(g >= 0, 1, 0), 1, 1),
    "equal": (lambda g: np.where(sympy.Eq(g, 0), 1, 0), 0, 1),
    "sign": (np.sign, 1, 0),
}


@pytest.mark.parametrize("floor", [0, 0.3])
@pytest.mark.parametrize("drain", DRAINS)
@pytest.mark.parametrize("name", READINGS)
def test_a_stock_that_is_read_a_delay_later(name, drain, floor):
    reading, before, after = READINGS[name]
    rate = DRAINS[drain][0]

    @nk.equation
    def shop(t, x, y, p=1.0):
        return rate(x(t) - floor, p) * (x(t) > floor), reading(x(t - LAG) - floor)

    check(shop, drain, lambda time: before * (time + LAG) + after * (SPAN - time - LAG), floor)


AVERAGES = {
    "the share of the past": (lambda t, x, k: nk.average(lambda s: 1.0 * (x(t - s) > 0), k), 0.6),
    "any of the past": (lambda t, x, k: 1.0 * (nk.average(lambda s: x(t - s), k) > 0), 1.0),
}


@pytest.mark.parametrize("drain", DRAINS)
@pytest.mark.parametrize("name", AVERAGES)
def test_a_stock_that_is_read_through_a_window(name, drain):
    reading, extra = AVERAGES[name]
    rate = DRAINS[drain][0]

    @nk.equation
    def shop(t, x, y, p=1.0):
        return rate(x(t), p) * (x(t) > 0), reading(t, x, nk.Uniform(0.2, 1))

    check(shop, drain, lambda time: time + extra)


@pytest.mark.parametrize("lag", [0, LAG])
@pytest.mark.parametrize("drain", DRAINS)
def test_a_total_that_is_halted_while_its_parts_move_on(drain, lag):
    rate = DRAINS[drain][0]

    @nk.equation
    def shop(t, store, shelf, y, p=1.0):
        total = store(t) + shelf(t)
        read = store(t - lag) + shelf(t - lag)
        moved = 0.7 * store(t)
        return rate(total, p) * (total > 0) - moved, moved, 1.0 * (read / (3 + read) > 0)

    check(shop, drain, lambda time: time + lag, states=3)


@pytest.mark.parametrize("options", [{"gradient": "backprop"}, {"method": "rk4", "dt": 0.05}])
def test_a_drain_that_is_still_open_at_zero(options):
    @nk.equation
    def shop(t, x, y, p=1.0):
        return -(p + 0.8 * x(t)) * (x(t) >= 0), 1.0 * (x(t - LAG) > 0)

    check(shop, "leaky", lambda time: time + LAG, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("floor", [0, 0.3])
@pytest.mark.parametrize("drain", DRAINS)
def test_a_batch_of_stocks_in_a_pytorch_field(drain, floor, dtype):
    rate = DRAINS[drain][0]
    rates, stocks = zip(*CASES, CASES[0], strict=True)
    p = torch.tensor(rates, dtype=dtype, requires_grad=True)

    def shop(t, x, y):
        stock = x[:, 0] - floor
        return torch.stack([rate(stock, p) * (stock > 0), (y[:, 0] > floor).to(dtype)], -1)

    history = torch.tensor([[floor + stock, 0] for stock in stocks], dtype=dtype)
    y = nk.solve(nk.DDE(shop, LAG), history, [0, SPAN]).x[-1, :, 1]
    y.sum().backward()
    time, slope = emptying(drain, np.array(stocks), np.array(rates))
    assert y.detach().numpy() == approx(time + LAG, rel=3e-5)
    assert p.grad.numpy() == approx(slope, rel=1e-4)


def busy_time(service, end):
    """How long the queue below is in use. Between refills it is empty, and else a closed form."""

    def length(t, since, start):
        return start + (1 - service) * (t - since) - np.cos(t) + np.cos(since)

    total, since, start = 0.0, 0.0, 0.5
    refill = np.arcsin(service - 1)
    while since < end:
        fullest = refill + 2 * np.pi * (since // (2 * np.pi)) + np.arccos(service - 1)
        emptied = brentq(length, fullest, fullest + 2 * np.pi - 1, args=(since, start))
        total += min(emptied, end) - since
        since, start = refill + 2 * np.pi * (since // (2 * np.pi) + 1), 0.0
    return total


@pytest.mark.parametrize("service", [1.3, 1.45, 1.6])
def test_a_queue_that_empties_and_fills_again(service):
    @nk.equation
    def counter(t, queue, y, p=service):
        net = 1 + np.sin(t) - p
        return np.where(queue(t) > 0, net, np.maximum(net, 0)), 1.0 * (queue(t - LAG) > 0)

    model = counter()
    y = nk.solve(model, [0.5, 0], [0, 20]).x[-1, 1]
    y.backward()
    end = 20 - LAG
    slope = (busy_time(service + 1e-6, end) - busy_time(service - 1e-6, end)) / 2e-6
    assert y.item() == approx(LAG + busy_time(service, end), rel=1e-5)
    assert model.p.grad.item() == approx(slope, rel=1e-4)


def leaves(*values):
    return [torch.tensor(float(value), dtype=torch.float64, requires_grad=True) for value in values]


@pytest.mark.parametrize(
    ("inflow", "lag", "stock", "end"), [(3, 0.5, 1, 4), (3, 0.5, 1, 6), (3, 1, 2, 12)]
)
def test_a_stock_that_runs_out_on_a_breakpoint_is_ordered_again(inflow, lag, stock, end):
    t = np.linspace(0, end, 41)
    phase = (t - stock) % ((inflow + 1) * lag)
    refilled = np.minimum((inflow - 1) * (phase - lag), (inflow + 1) * lag - phase).clip(0)
    model = nk.DDE(lambda t, x, y: inflow * (y <= 0).double() - 1.0 * (x > 0), lag)
    x = nk.solve(model, float(stock), t).x.detach().numpy()
    assert x == approx(np.where(t < stock, stock - t, refilled), abs=1e-7)


@pytest.mark.parametrize("end", [3.5, 4, 5, 8])
def test_a_stock_that_runs_out_just_as_its_refill_starts(end):
    """Whichever comes first, what leaves the first stock reaches the second."""
    on, stock = leaves(1, 1)

    def field(t, x, y):
        return torch.stack([4.0 * (t > on) - 1.0 * (x[0] > 0), 1.0 * (y[0] > 0) - 0.5])

    nk.solve(nk.DDE(field, 0.5), stock.expand(2), [0, 3, end]).x[1].sum().backward()
    assert [on.grad.item(), stock.grad.item()] == approx([-4, 2])


@pytest.mark.parametrize("inflow", [1.125, 2])
def test_an_output_at_the_instant_of_a_refill_has_the_slope_of_one_side(inflow):
    (on,) = leaves(2)
    model = nk.DDE(lambda t, x, y: inflow * (t > on) - 1.0 * (x > 0), 2.0)
    nk.solve(model, 0.5, [0, 2, 4]).x[1].backward()
    assert on.grad.item() in (approx(0), approx(1 - inflow))


def test_a_queue_whose_arrivals_jump_behind_a_corner():
    """It is empty when the arrivals start at t = 1, and they go on past the end."""
    (inflow,) = leaves(2)

    def field(t, x, y):
        return torch.where(x > 0, inflow * (y < 0.5) - 0.6, (inflow * (y < 0.5) - 0.6).relu())

    x = nk.solve(nk.DDE(field, 1.0), 0.5, [0, 2.2]).x[1]
    x.backward()
    assert [x.item(), inflow.grad.item()] == approx([1.2 * 1.4, 1.2])


@pytest.mark.parametrize("wait", [0, 0.4, 1.5], ids=["as it runs out", "while empty", "refilling"])
@pytest.mark.parametrize(
    ("inflow", "lag", "stock"), [(3, 0.5, 1.0), (2, 1, 1.0), (3.3, 0.91, 0.77)]
)
def test_a_stock_is_ordered_again_in_a_longer_solve_that_continues(inflow, lag, stock, wait):
    (tau,) = leaves(lag)
    model = nk.DDE(lambda t, x, y: inflow * (y <= 0).double() - 1.0 * (x > 0), tau)
    first = nk.solve(model, stock, [0, stock + wait * lag])
    x = nk.solve(model, first, [stock + wait * lag, stock + 1.8 * lag, 30]).x[1]
    x.backward()
    assert [x.item(), tau.grad.item()] == approx([(inflow - 1) * 0.8 * lag, 1 - inflow])


def test_steps_do_not_creep_up_on_a_jump_that_lies_on_a_breakpoint():
    model = nk.DDE(lambda t, x, y: 0 * y - 1.0 * (x > 0), 0.5)
    assert nk.solve(model, 1.0, [0, 1.4]).steps < 20
