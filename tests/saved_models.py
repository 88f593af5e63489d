"""One model of each kind. saved/state_dicts.pt has their states and outputs from version 0.2.0."""

import torch

import nddekit as nk
from nddekit.layers import MLP, ConvField, NeuralDDE, NeuralODE

STEPS = {"method": "rk4", "dt": 0.125}
VECTORS = torch.linspace(-1, 1, 6).reshape(3, 2)
IMAGES = torch.linspace(-1, 1, 18).reshape(2, 1, 3, 3)


def small(states=2, delays=1):
    return MLP(states, delays, hidden=[3])


BUILDERS = {
    "equation": nk.systems.logistic,
    "DDE": lambda: nk.DDE(small(delays=2), [0.3, 0.7]),
    "DDE with a parameter": lambda: nk.DDE(small(), torch.nn.Parameter(torch.tensor(0.5))),
    "DDE with listed tensors": lambda: nk.DDE(
        small(delays=2), [torch.nn.Parameter(torch.tensor(0.3)), 0.7]
    ),
    "NeuralODE": lambda: NeuralODE(small(3, 0), augment=1, **STEPS),
    "NeuralDDE": lambda: NeuralDDE(small(), 0.5, **STEPS),
    "learned delay": lambda: NeuralDDE(small(), 0.5, learn_delays=True, **STEPS),
    "bounded delays": lambda: NeuralDDE(small(2, 2), [0.3, 0.7], learn_delays=(0.1, 2), **STEPS),
    "NODE+NDDE": lambda: NeuralDDE(
        ConvField(2, filters=2), augment=1, history_field=ConvField(2, 0, filters=2), **STEPS
    ),
}


@torch.no_grad()
def output(name, model):
    if isinstance(model, NeuralDDE):
        return model(IMAGES if name == "NODE+NDDE" else VECTORS)
    return nk.solve(model, 0.5 if name == "equation" else VECTORS, [0, 1], **STEPS).x[-1]
