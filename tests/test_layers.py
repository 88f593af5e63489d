"""Neural layers: closed forms, and the habits of an ordinary module."""

import copy
import math
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nddekit as nk
from nddekit.layers import MLP, ConvField, NeuralDDE, NeuralODE

FIXED = {"method": "rk4", "dt": 0.25}


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def full_layer(**options):
    """Every feature at once: augmentation, a history from an ODE, and two learned delays."""
    torch.manual_seed(0)
    field, lead_in = MLP(3, 2, [8]), MLP(3, 0, [8])
    return NeuralDDE(
        field, [0.3, 0.7], learn_delays=True, augment=1, history_field=lead_in, **options
    )


def gradients(layer):
    return torch.cat([p.grad.ravel().double().cpu() for p in layer.parameters()])


def test_a_delay_reflects_and_an_ode_decays():
    x = column(1, -3)
    torch.testing.assert_close(NeuralDDE(lambda t, x, y: -2 * y)(x), -x)
    torch.testing.assert_close(NeuralODE(lambda t, x: -x, T=2)(x), x / math.e**2, rtol=1e-6, atol=0)


def test_a_learned_delay_gets_the_closed_form_gradient():
    for learn, stretch in [(True, 1.0), ((0.0, 4.0), 0.75)]:  # dτ / d shift at τ = 1
        layer = NeuralDDE(lambda t, x, y: -y, 1.0, T=1.5, learn_delays=learn)
        layer(column(1)).sum().backward()
        assert layer.shift.grad.item() == pytest.approx(-0.5 * stretch)


def test_learned_delays_cannot_leave_their_range():
    free = NeuralDDE(MLP(1), 1.0, learn_delays=True)
    bounded = NeuralDDE(MLP(1, 2), [1.0, 5.0], learn_delays=[(0.5, 2), (4, 9)])
    with torch.no_grad():
        free.shift -= 30
        bounded.shift += torch.tensor([-30.0, 30.0])
    assert free.delays.item() > 0
    assert bounded.delays.tolist() == pytest.approx([0.5, 9])


def test_a_fixed_delay_is_no_parameter():
    assert list(NeuralDDE(lambda t, x, y: y).parameters()) == []


def test_an_ode_makes_the_history():
    # φ(s) = exp(a (s + τ)) and x' = y give x(T) = exp(a τ) + (exp(a T) - 1) / a for T ≤ τ.
    a = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    layer = NeuralDDE(lambda t, x, y: y, 2.0, learn_delays=True, history_field=lambda t, x: a * x)
    x = layer(column(1)).sum()
    exact = (a * layer.delays).exp().sum() + (a.exp() - 1) / a
    got, want = (torch.autograd.grad(each, [a, layer.shift]) for each in (x, exact))
    torch.testing.assert_close((x, *got), (exact, *want), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "history",
    [
        column(2, 3),
        lambda s: column(2, 3).expand(len(s), 2, 1),
        nk.Series([-1, 0], column(2, 3).expand(2, 2, 1)),
    ],
)
def test_augmentation_appends_zeros_to_every_kind_of_history(history):
    layer = NeuralDDE(lambda t, x, y: y.roll(1, -1), augment=2)
    assert layer(history).round(decimals=9).tolist() == [[2, 2, 0], [3, 3, 0]]


def test_plain_numbers_are_augmented_in_the_weights_dtype():
    layer = NeuralODE(MLP(2, delays=0), augment=1)
    assert torch.equal(layer([[0.5], [2.0]]), layer(torch.tensor([[0.5], [2.0]])))


def test_images_gain_channels():
    images = torch.rand(2, 3, 5, 4)
    path = NeuralDDE(ConvField(5, filters=4), augment=2, **FIXED)(images, [0, 0.5, 1])
    assert path.shape == (3, 2, 5, 5, 4)
    assert torch.equal(path[0, :, :3], images) and not path[0, :, 3:].any()


def test_the_gradient_of_every_part_matches_finite_differences():
    layer, x = full_layer(rtol=1e-9).double(), torch.tensor([[0.5, -1.0]], dtype=torch.float64)
    layer(x).square().sum().backward()
    for name in ("shift", "field.net.0.weight", "history_field.net.0.weight"):
        parameter, losses = layer.get_parameter(name), []
        direction = torch.rand_like(parameter) + 0.5
        with torch.no_grad():
            for step in (1e-4, -2e-4):
                parameter += step * direction
                losses.append(layer(x).square().sum().item())
            parameter += 1e-4 * direction
        slope = (parameter.grad * direction).sum().item()
        assert slope == pytest.approx((losses[0] - losses[1]) / 2e-4, rel=1e-4)


def test_state_dict_deepcopy_to_and_no_grad(tmp_path):
    layer, x = full_layer(**FIXED), torch.rand(4, 2)
    untrained = layer(x)
    untrained.sum().backward()
    torch.optim.SGD(layer.parameters(), 0.05).step()
    expected = layer(x)
    assert expected.dtype == torch.float32 and not torch.allclose(expected, untrained)

    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    loaded, twin = full_layer(**FIXED), copy.deepcopy(layer)
    loaded.load_state_dict(torch.load(tmp_path / "layer.pt"))
    layer.shift.data += 1
    assert torch.equal(loaded(x), expected) and torch.equal(twin(x), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not twin(x).requires_grad
            torch.testing.assert_close(twin(x), expected)
    wide = twin.to(torch.float64)(x.double())
    torch.testing.assert_close(wide, expected.double(), rtol=1e-4, atol=1e-5)


def _share(rank, folder, x):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    layer = full_layer(**FIXED)
    shared = nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # the second pass fails if the first left a parameter unreduced
        layer.zero_grad()
        shared(x.chunk(2)[rank]).square().mean().backward()
    torch.save(gradients(layer), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_get_the_gradient_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    layer = full_layer(**FIXED)
    x = torch.randn(6, 2)
    torch.multiprocessing.spawn(_share, (tmp_path, x), nprocs=2)
    layer(x).square().mean().backward()
    for rank in range(2):
        shared = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(shared, gradients(layer), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: NeuralDDE(MLP(1), -1.0), "positive"),
        (lambda: NeuralDDE(MLP(1), T=0), "T must be positive"),
        (lambda: NeuralDDE(MLP(1), torch.ones(1, requires_grad=True)), "learn_delays=True"),
        (lambda: NeuralDDE(MLP(1), 5.0, learn_delays=(1, 2)), "inside"),
        (lambda: NeuralDDE(MLP(1), learn_delays=(2, 0.5)), "low < high"),
        (lambda: NeuralDDE(MLP(1), [1, 2])(torch.ones(1, 1)), "delays=2"),
        (lambda: NeuralODE(MLP(1))(torch.ones(1, 1)), "delays=0"),
        (lambda: NeuralODE(MLP(2, 0), augment=1)(torch.ones(1, 2)), "built for 2"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_list_of_tensors_gives_the_layer_only_their_values():
    tau = torch.tensor(0.5, requires_grad=True)
    assert not NeuralDDE(MLP(1), [tau]).delays.requires_grad
