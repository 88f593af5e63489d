"""A switch whose argument comes to rest just on its threshold, or leaves from there."""

import numpy as np
import pytest
import sympy
from pytest import approx

import nddekit as nk


def either(condition, on=1.0, off=0.0):
    return np.where(condition, on, off)


def check(model, span, exact, history=0.0, **options):
    """The last state at the end, and its derivative in p, against a closed form."""
    for value in (0.93, 1.1234, 1.4):
        at_value = model(p=value)
        x = nk.solve(at_value, history, [0, span], **options).x[-1].reshape(-1)[-1]
        x.backward()
        slope = (exact(value + 1e-6) - exact(value - 1e-6)) / 2e-6
        assert [x.item(), at_value.p.grad.item()] == approx([exact(value), slope], abs=1e-6)


RATES = {
    "daylight": (lambda t, x, p: either(np.maximum(np.sin(p * t), 0) > 0), lambda p: np.pi / p),
    "onset": (lambda t, x, p: either(np.maximum(t - p, 0) > 0), lambda p: 4 - p),
    "offset": (lambda t, x, p: either(np.maximum(p - t, 0) > 0), lambda p: p),
    "half at rest": (lambda t, x, p: sympy.Heaviside(sympy.Max(p - t, 0)), lambda p: 2 + p / 2),
    "saturation": (
        lambda t, x, p: either(np.clip(p * x, 0, 1) >= 1, 0.2, 1),
        lambda p: 0.8 + 0.8 / p,
    ),
    "overflow": (
        lambda t, x, p: either(np.maximum(p * x - 1, 0) > 0, 0.2, 1),
        lambda p: 0.8 + 0.8 / p,
    ),
    "top stair": (lambda t, x, p: np.floor(np.minimum(p * t, 2)), lambda p: 8 - 3 / p),
}


@pytest.mark.parametrize("name", RATES)
def test_an_argument_that_is_clipped(name):
    rate, exact = RATES[name]
    check(nk.equation(lambda t, x, p=1.0: rate(t, x(t), p)), 4, exact)


INPUTS = {
    "rain": (lambda u: either(u > 0), [0, 0, 0.3, 0], lambda p: 1.4 * (1.4 + p)),
    "flat top": (lambda u: either(sympy.Eq(u, 1)), [0, 0.1, 1, 1, 0.3], lambda p: 0.7 * (1.75 + p)),
    "never above": (lambda u: either(u > 0.9), [0, 0.1, 0.9, 0.9, 0.3], lambda p: 0),
    "only touching": (lambda u: either(u > 0), [1, 0.3, 0, 0.7], lambda p: 12.5),
    "through a sample": (np.sign, [1, 0.3, 0, -0.7], lambda p: (p + 1.4) ** 2 - 12.5),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_that_is_flat(name):
    switch, values, exact = INPUTS[name]
    series = nk.Series([*0.7 * np.arange(len(values)), 9], [*values, values[-1]])
    model = nk.equation(inputs=["u"])(lambda t, x, u, p=1.0: t * switch(u(t - p)))
    check(model, 5, exact, inputs={"u": series})


def test_a_stock_that_ran_out_a_delay_ago():
    @nk.equation
    def stock(t, x, days, p=1.0):
        return either(x(t) > 0, -p), either(x(t - 1) > 0)

    check(stock, 5, lambda p: 1 + 1 / p, history=[1.0, 0.0])
