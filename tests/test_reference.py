"""Solutions and derivatives against closed forms and an independent solver."""

import pytest
from reference import CASES, MODELS, errors

CONSTANT = [name for name in CASES if MODELS[name][1]]
LAST = slice(-1, None)


@pytest.mark.parametrize(("rtol", "bounds"), [(None, (1e-5, 1e-4)), (1e-10, (1e-8, 2e-6))])
@pytest.mark.parametrize("name", CASES)
def test_equation(name, rtol, bounds):
    solution, derivatives = errors(name, "equation", rtol=rtol)
    assert solution < bounds[0]
    assert derivatives < bounds[1]


@pytest.mark.parametrize(
    ("rtol", "rows", "bounds"),
    [(None, slice(2, None, 3), (1e-5, 1e-4)), (1e-10, LAST, (1e-8, 2e-6))],
)
@pytest.mark.parametrize("name", CONSTANT)
def test_pytorch_field(name, rtol, rows, bounds):
    solution, derivatives = errors(name, "dde", rows, rtol=rtol)
    assert solution < bounds[0]
    assert derivatives < bounds[1]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "equation") for name in CASES]
    + [(name, "dde") for name in ("logistic", "jump_at_start", "zero_solution", "tiny_delay")],
)
def test_backprop(name, kind):
    solution, derivatives = errors(name, kind, LAST, gradient="backprop")
    assert solution < 1e-5
    assert derivatives < 1e-4
