"""Adding a tableau is all that it takes to add a method."""

import pytest
from reference import errors, problem

import nddekit as nk
from nddekit.engine.methods import METHODS, tableau

NEW = {
    "ralston": tableau(3, a=[[1 / 2], [0, 3 / 4]], b=[2 / 9, 1 / 3, 4 / 9], embedded=[0, 1, 0]),
    "bogacki_shampine": tableau(
        3,
        a=[[1 / 2], [0, 3 / 4], [2 / 9, 1 / 3, 4 / 9]],
        b=[2 / 9, 1 / 3, 4 / 9, 0],
        embedded=[7 / 24, 1 / 4, 1 / 3, 1 / 8],
    ),
    "cash_karp": tableau(
        5,
        a=[
            [1 / 5],
            [3 / 40, 9 / 40],
            [3 / 10, -9 / 10, 6 / 5],
            [-11 / 54, 5 / 2, -70 / 27, 35 / 27],
            [1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096],
        ],
        b=[37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771],
        embedded=[2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4],
    ),
}


@pytest.mark.parametrize("method", NEW)
@pytest.mark.parametrize(
    ("name", "kind"),
    [("logistic", "equation"), ("state_dependent_delay", "equation"), ("jump_at_start", "dde")],
)
def test_a_new_adaptive_method_meets_its_tolerance(method, name, kind, monkeypatch):
    monkeypatch.setitem(METHODS, method, NEW[method])
    solution, derivatives = errors(name, kind, slice(-1, None), method=method, rtol=1e-6)
    assert solution < 3e-5
    assert derivatives < 3e-4
    assert nk.solve(**problem(name, kind)[1], method=method, rtol=1e-6).steps < 2000


def test_a_method_declares_whether_it_reuses_a_stage():
    assert [NEW[name].reuses for name in ("ralston", "bogacki_shampine")] == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": [2 / 9, 1 / 3, 4 / 8]}, "b meet the conditions of order 0"),
        ({"a": [[1 / 2], [1 / 4, 1 / 2]]}, "b meet the conditions of order 2"),
        ({"embedded": [1, 0, 0]}, "embedded meet the conditions of order 1"),
        ({"order": 2, "b": [0, 1, 0], "embedded": [2 / 9, 1 / 3, 4 / 9]}, "swap the two"),
        ({"dense": [[2 / 9, 1 / 3, 4 / 9]]}, "dense meet"),
        ({"a": [[1 / 2]]}, "a needs rows"),
    ],
)
def test_a_wrong_tableau_is_refused(changes, message):
    right = {"a": [[1 / 2], [0, 3 / 4]], "b": [2 / 9, 1 / 3, 4 / 9], "embedded": [0, 1, 0]}
    with pytest.raises(ValueError, match=message):
        tableau(**{"order": 3} | right | changes)
