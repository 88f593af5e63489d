import numpy as np
import pytest
import sympy
import torch

from nddekit.exercises import check

t = sympy.Symbol("t")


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
