import math

import pytest
import torch

import nddekit as nk


def tensor(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("rtol", [None, 1e-10])
def test_passes_the_solver_and_leaves_the_model_as_it_was(rtol):
    model = nk.systems.logistic(r=1.2, a=0.9, tau=1.23)
    report = nk.check_gradient(lambda: nk.solve(model, 2.0, [0, 4, 9], rtol=rtol).x.sum(), model)
    assert report and [row.name for row in report.rows] == ["r", "a", "tau"]
    assert [(p.item(), p.grad) for p in model.parameters()] == [
        (1.2, None),
        (0.9, None),
        (1.23, None),
    ]


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize(
    ("factor", "words"),
    [(1, "agrees"), (-1, "sign"), (0, "no gradient"), (1.002, "off by"), (math.nan, "WRONG")],
)
def test_names_the_mistake_in_any_units(scale, factor, words):
    w = tensor(2 * scale)
    claim = factor * math.cos(2) / scale
    report = nk.check_gradient(lambda: torch.sin(w / scale), {"w": w}, {"w": claim})
    assert words in report.rows[0].verdict
    assert bool(report) == (factor == 1)


def test_finds_a_broken_graph_and_the_entry_it_breaks():
    w = tensor([1.0, 2.0])
    report = nk.check_gradient(lambda: w[0] ** 3 + w[1].detach() ** 3, {"w": w})
    assert [row.verdict[:5] for row in report.rows] == ["agree", "WRONG"]
    assert report.rows[1].name == "w[1]"
    assert not nk.check_gradient(lambda: w.detach().sum(), {"w": w})


@pytest.mark.parametrize("values", [(1.7468, 0.9802, 1.2184), (0.833, 0.5945, 0.5233)])
def test_an_adaptive_mesh_does_not_condemn_a_right_gradient(values):
    t = torch.linspace(0, 8, 301)
    model = nk.systems.logistic(**dict(zip(["r", "a", "tau"], values, strict=True)))
    data = nk.solve(nk.systems.logistic(r=1, a=1, tau=1), 2.0, t).x.detach()
    report = nk.check_gradient(lambda: (nk.solve(model, 2.0, t).x - data).square().sum(), model)
    assert "WRONG" not in repr(report)


def test_a_large_tensor_costs_one_direction():
    w, calls = torch.linspace(0, 1, 5000).double().requires_grad_(), []

    def loss():
        calls.append(None)
        return w.sin().sum()

    assert nk.check_gradient(loss, {"w": w}) and len(calls) < 25
    assert not nk.check_gradient(loss, {"w": w}, {"w": w.detach().cos().flip(0)})


def test_a_minimum_and_an_unused_parameter_pass():
    w, unused = tensor(1.0), tensor(0.0)
    assert nk.check_gradient(lambda: w.exp() - math.e * w, {"w": w, "unused": unused})


def test_a_rough_loss_is_unclear_and_not_wrong():
    w = tensor(1.0, torch.float32)
    report = nk.check_gradient(lambda: w.sin() + 1e5, {"w": w})
    assert report.rows[0].verdict.startswith("UNCLEAR") and not report


def test_chaos_is_unclear_and_not_wrong():
    model = nk.systems.mackey_glass(tau=30.0)
    report = nk.check_gradient(lambda: nk.solve(model, 0.9, [0, 4000]).x[-1].sum(), model)
    assert all(row.verdict.startswith("UNCLEAR") for row in report.rows)


@pytest.mark.parametrize("loss", [lambda w: 0 * w + 3, lambda w: w.exp() - math.e * w])
def test_a_slope_claimed_where_there_is_none_is_wrong(loss):
    w = tensor(1.0)
    assert "WRONG" in repr(nk.check_gradient(lambda: loss(w), {"w": w}, {"w": 1.0}))


def test_a_delay_at_the_edge_of_its_domain_is_unclear():
    model = nk.systems.decay(tau=0.0)
    report = nk.check_gradient(lambda: nk.solve(model, 1.0, [0, 1]).x.sum(), model)
    assert [row.verdict[:7] for row in report.rows] == ["agrees", "agrees", "UNCLEAR"]


def test_an_interrupt_puts_the_parameter_back():
    w = tensor(1.0)

    def loss():
        if w != 1:
            raise KeyboardInterrupt
        return w**2

    with pytest.raises(KeyboardInterrupt):
        nk.check_gradient(loss, {"w": w})
    assert w == 1


def test_names_stay_text():
    w = tensor(1.0)
    assert "&lt;b&gt;" in nk.check_gradient(lambda: w**2, {"<b>": w})._repr_html_()


def test_bad_arguments_are_explained():
    w = tensor(1.0)
    for parameters, gradient, message in [
        ({}, None, "nothing to check"),
        ({"w": 2 * w}, None, "leaf"),
        ({"w": w}, {"v": 1.0}, "'v'"),
        ({"w": w}, {"w": [1.0, 2.0]}, "2 entries"),
        ({"w": w.detach()}, None, "requires_grad_"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.check_gradient(lambda: w**2, parameters, gradient)
