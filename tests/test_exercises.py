import contextlib
import signal
from fractions import Fraction

import numpy as np
import pytest
import sympy
import torch

from nddekit.exercises import check, check_parts, claim

t = sympy.Symbol("t")
x = sympy.Function("x")


@pytest.mark.parametrize(
    ("answer", "right", "status"),
    [
        (..., 1.0, "unattempted"),
        ([1.0, ...], [1.0, 2.0], "unattempted"),
        (0, 0.0, "right"),
        (1e-9, 2e-9, "wrong"),
        (float("nan"), 1.0, "wrong"),
        (-1.0, 1.0, "mistake"),
        ([1.0, 1.0], 1.0, "wrong"),
        ("one", 1.0, "wrong"),
        (torch.ones(2, 1, requires_grad=True), np.ones(2), "right"),
        (" Calm", "calm", "right"),
        (0.5 * (t - 1) * (t + 1), t**2 / 2 - sympy.Rational(1, 2), "right"),
        (t, t**2, "wrong"),
        (3, lambda n: n > 2, "right"),
    ],
)
def test_verdicts(answer, right, status):
    assert check(answer, right, {"Mind the sign.": -1.0}).status == status


def test_a_function_that_returns_the_dots_is_unattempted_however_it_is_used():
    assert check(lambda x: ..., 2.0, probe=lambda f: f(1) + 1).status == "unattempted"


def test_an_error_in_the_answer_is_shown_as_text():
    verdict = check(lambda: {}["<b>"], 1.0, probe=lambda f: f())
    assert verdict.status == "wrong" and "KeyError" in repr(verdict)
    assert "&lt;b&gt;" in verdict._repr_html_()


def test_a_mistake_of_another_type_does_not_hide_the_hint():
    assert check(t, t**2, {"No.": 1.0}, hint="Square it.").message == "Square it."


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        (2 * sympy.pi, 2 * np.pi),
        (sympy.Rational(-1, 2), -0.5),
        (Fraction(-1, 2), -0.5),
        ([sympy.Rational(7, 5), 2], [1.4, 2.0]),
        (sympy.Matrix([[0, -sympy.pi], [sympy.pi, 0]]), [[0, -np.pi], [np.pi, 0]]),
        (np.array([sympy.sqrt(2), 1]), [2**0.5, 1]),
        (sympy.Integer(4), lambda n: torch.ones(1) * n == 4),
        (1 - sympy.Symbol("t", positive=True) ** 2 / 2, 1 - t**2 / 2),
        (1 - sympy.Integral(sympy.Symbol("s"), (sympy.Symbol("s"), 0, t)), 1 - t**2 / 2),
        (x(t) * (1 - x(t - 2)), x(t) - x(t - 2) * x(t)),
    ],
)
def test_a_right_answer_is_right_in_any_form(answer, right):
    assert check(answer, right).status == "right"
    assert check(lambda: answer, right, probe=lambda f: f()).status == "right"


@pytest.mark.parametrize(
    "answer",
    [
        1 - np.linspace(0, 4, 301) ** 2 / 2,
        1 - t * np.linspace(0, 4, 301) / 2,
        torch.ones(301),
        1 - sympy.Symbol("s") ** 2 / 2,
        1 - x(t) ** 2 / 2,
        (1 + sympy.sin(t) + sympy.exp(t)) ** 300,
        "1 - t**2/2",
    ],
)
def test_something_else_in_place_of_a_formula_gets_the_hint(answer):
    assert repr(check(answer, 1 - t**2 / 2, {"No.": 1 - t}, hint="Hint.")) == "Not yet. Hint."


def test_delays_in_a_formula_are_told_apart():
    assert check(x(t - 5), x(t - 7)).status == "wrong"


def test_a_function_without_return_is_told_so():
    verdict = check(lambda: None, 1.0, probe=lambda f: f())
    assert verdict.status == "mistake" and "return" in verdict.message


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer signals")
def test_an_endless_loop_is_stopped_even_if_it_catches_errors():
    def endless():
        while True:
            with contextlib.suppress(Exception):
                sum(range(1000))

    verdict = check(endless, 1.0, probe=lambda f: f(), seconds=0.1)
    assert verdict.status == "wrong" and "still running" in verdict.message
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (1, 2, "Right."),
        (1, 0, "Not yet. a is right. As for b: Hint b."),
        (0, 2, "Not yet. b is right. As for a: Hint a."),
        (1, ..., "Nearly. a is right. As for b: Replace"),
        (..., ..., "Not tried yet."),
    ],
)
def test_the_hint_is_for_the_part_that_is_wrong(a, b, words):
    verdict = check_parts(a=check(a, 1, hint="Hint a."), b=check(b, 2, hint="Hint b."))
    assert repr(verdict).startswith(words)


def test_a_claim_speaks_only_when_it_fails(capsys):
    claim(np.True_, "all is well")
    assert capsys.readouterr().out == ""
    claim(torch.tensor(1.0) > 2, "one exceeds two")
    assert "one exceeds two" in capsys.readouterr().out
