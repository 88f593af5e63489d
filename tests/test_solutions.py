"""A solution is its own: through copies, pickles, continuations and interrupts."""

import _thread
import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
from pytest import approx

import nddekit as nk

HISTORIES = {
    "number": lambda: 1.0,
    "tensor": lambda: torch.ones(1, dtype=torch.float64, requires_grad=True),
    "series": lambda: nk.Series([-1, 0], [[1.0], [1.0]]),
    "function": lambda: lambda s: torch.ones_like(s)[:, None],
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_outlives_its_original(basic, gradient, history, clone):
    original = nk.solve(basic(), HISTORIES[history](), [0, 0.5], gradient=gradient)
    original(0.1)
    twin = clone(clone(original))
    del original
    gc.collect()
    nk.solve(basic(a=7.0), 3.0, [0, 0.5])(0.2)
    assert [twin(0.3).item(), twin.x[-1].item(), twin.mesh[-1].item()] == approx([0.7, 0.5, 0.5])
    assert nk.solve(basic(), twin, [0.5, 2]).x[-1].item() == approx(-0.5)


def test_a_copy_of_a_batch():
    twin = copy.deepcopy(nk.solve(nk.systems.decay(a=0.0, b=[-1.0, -2.0]), 1.0, [0, 1]))
    assert twin(0.25).flatten().tolist() == approx([0.75, 0.5])


def test_a_pickle_loads_in_another_process():
    solution = nk.solve(nk.systems.decay(a=0.0, b=-1.0), 1.0, [0, 2])
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(1.5).item())"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(solution))
    assert float(output) == approx(-0.375)


@pytest.mark.parametrize("form", ["array", "tensor", "series", "function"])
def test_continuing_uses_the_past_that_was_solved(basic, form):
    values, start = torch.ones(2, 1, dtype=torch.float64), np.ones(1)
    history = {
        "array": values.numpy()[0],
        "tensor": values[0],
        "series": nk.Series([-1, 0], values),
        "function": lambda s: values[0] + 0 * s[:, None],
    }[form]
    first = nk.solve(basic(), history, [0, 0.5], x0=start)
    values[:] = 5
    start[:] = 5
    assert nk.solve(basic(), first, [0.5, 1]).x[-1].item() == approx(0, abs=1e-6)


def test_a_continuation_holds_no_more_of_the_past_as_the_chain_grows():
    model = nk.systems.mackey_glass(tau=12.0)
    solution = nk.solve(model, 0.5, [0, 5])
    sizes = []
    with torch.no_grad():
        for start in range(5, 505, 5):
            solution = nk.solve(model, solution, [start, start + 5])
            sizes.append(len(pickle.dumps(solution)))
    assert max(sizes[-10:]) < 1.5 * max(sizes[20:30])
    assert solution.x[-1].item() == approx(nk.solve(model, 0.5, [0, 505]).x[-1].item(), abs=1e-4)


def test_continuations_keep_little_memory():
    model = nk.systems.logistic(tau=1.4)
    with torch.no_grad():
        solution = nk.solve(model, nk.solve(model, 2.0, [-1, 0]), [0, 1])
        tracemalloc.start()
        for day in range(1, 41):
            solution = nk.solve(model, solution, [day, day + 1])
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert solution.x[-1].item() == approx(nk.solve(model, 2.0, [-1, 41]).x[-1].item(), abs=1e-5)
    assert held < 40 * 30_000 + 3 * 8e6  # and the workspaces that any solve keeps for reuse


def test_the_same_call_works_after_an_interrupt_at_any_moment(interruptible):
    model = nk.systems.mackey_glass(tau=np.linspace(2, 30, 24))

    def call():
        return nk.solve(model, 1.2, [0, 1500], on_failure="nan").x

    expected = call()
    began = time.perf_counter()
    call()
    duration = time.perf_counter() - began
    for fraction in np.random.default_rng(0).uniform(0, 1.2, 25):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(fraction * duration, _thread.interrupt_main).start()
            call()
            while True:  # the interrupt always lands in this block
                time.sleep(0.001)
        assert torch.equal(call(), expected)


def test_a_gradient_passes_back_through_many_continuations():
    model = nk.systems.decay(a=0.0, b=-1.0)
    solution = 1.0
    for k in range(150):
        solution = nk.solve(model, solution, [k / 100, (k + 1) / 100])
    solution.x[-1].backward()
    assert [solution.x[-1].item(), model.b.grad.item()] == approx([-0.375, 1.25])


def test_the_steps_of_a_chain_with_gradients_do_not_multiply():
    model = nk.systems.logistic(r=1.5, tau=1.2345)
    solution = 2.0
    for day in range(100):
        solution = nk.solve(model, solution, [day, day + 1])
    assert solution.steps < 30


def test_a_gradient_passes_back_into_a_solution_at_rest(basic):
    """Its steps are long, but its derivative in b is (1 - cos 40t) / 40."""
    model = nk.equation(lambda t, x, b=0.0: b * np.sin(40 * t))()
    earlier = nk.solve(model, 0.0, [0, 3])
    later = nk.solve(basic(), earlier, [2.5, 3.5])
    assert later.x[0].item() == 0
    later.x[-1].backward()
    expected = (np.sin(100) - np.sin(60)) / 1600 - np.cos(100) / 40
    assert model.b.grad.item() == approx(expected, rel=1e-4)


def test_a_continuation_takes_its_own_earlier_steps_and_not_those_of_the_last_solve(basic):
    solutions = [nk.solve(basic(), height, [0, 1]) for height in (1.0, 2.0, 3.0)]
    ends = [nk.solve(basic(), earlier, [1, 2]).x[-1].item() for earlier in solutions[::-1]]
    assert ends == approx([-1.5, -1, -0.5])


def test_a_long_chaotic_solution_is_continued_alike_with_and_without_gradients():
    model = nk.systems.mackey_glass()
    earlier = nk.solve(model, 1.2, [-10_000, 0])
    with torch.no_grad():
        expected = nk.solve(model, earlier, [0, 100]).x[-1].item()
    assert nk.solve(model, earlier, [0, 100]).x[-1].item() == approx(expected, abs=1e-5)
