"""Models that an earlier version saved still load, and results survive copy and pickle."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from saved_models import BUILDERS, output

import nddekit as nk
from nddekit.layers import MLP, NeuralDDE, Windows, learn
from nddekit.systems import logistic

SAVED = Path(__file__).with_name("saved") / "state_dicts.pt"
T = np.linspace(0, 10, 41)


@pytest.fixture(
    params=[copy.copy, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))],
    ids=["copy", "deepcopy", "pickle"],
)
def twin(request):
    return request.param


@pytest.mark.parametrize("name", BUILDERS)
def test_a_state_dict_of_the_released_version_loads_and_gives_the_same_output(name):
    saved = torch.load(SAVED, weights_only=True)[name]
    model = BUILDERS[name]()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(output(name, model), saved["output"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_model(name, twin):
    model = BUILDERS[name]()
    expected = output(name, model)
    assert torch.equal(output(name, twin(model)), expected)


def test_a_record_and_a_landscape(twin):
    data = nk.solve(logistic(), 2.0, T).x
    record = nk.train(logistic(tau=1.2), T, data, epochs=3)
    assert repr(twin(record)) == repr(record)
    assert twin(record).model.tau.item() == record.final["tau"]
    land = nk.landscape(logistic(), T, data, {"tau": [0.5, 1, 2]})
    assert twin(land).minima() == [{"tau": 1}]


def test_a_gradient_report(twin):
    w = torch.tensor(3.0, dtype=torch.float64)
    report = twin(nk.check_gradient(lambda: w**2, {"w": w}, gradient={"w": -6.0}))
    assert not report and "the sign is reversed" in repr(report)


def test_windows(twin):
    windows = Windows(T, np.sin(T), length=2, reach=1)
    layer = NeuralDDE(MLP(1), 0.5, method="heun", dt=0.25).double()
    assert twin(windows).loss(layer) == windows.loss(layer)


@pytest.fixture(scope="module")
def learned():
    return learn(T[::3], np.sin(T[::3]), (1, 2), hidden=[2])


def test_what_learn_found(learned, twin):
    assert repr(twin(learned)) == repr(learned)
    np.testing.assert_array_equal(twin(learned).forecast([10, 11]), learned.forecast([10, 11]))


def test_a_widget_says_why_it_cannot_be(twin):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        twin(nk.explore(logistic()))
