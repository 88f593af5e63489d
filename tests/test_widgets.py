"""The plots and the widgets, without a browser."""

import asyncio
import base64
import threading

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg

import nddekit as nk
from nddekit import plots
from nddekit.systems import logistic, planar_tanh
from nddekit.training.landscapes import Landscape
from nddekit.widgets import LiveFigure
from nddekit.widgets.examples import EXAMPLES

T = np.linspace(0, 10, 101)


@pytest.fixture(scope="module")
def data():
    return nk.solve(logistic(), 2.0, T).x.detach()


def blank():
    return plots.subplots(live=True)[1]


def press(lab, *names):
    for name in names:
        lab.buttons[name].click()
        lab.frame()


def move(lab, name, value):
    lab.controls[name].value = value
    lab.frame()


def ramp(update=None):
    ax = blank()
    (line,) = ax.plot([0, 1], [0, 1])

    def tilt(slope):
        line.set_ydata([0, update(slope) if update else slope])
        return [line]

    return LiveFigure(ax.figure, tilt, {"slope": (0, 1, 0.5)}), line


def test_a_users_label_stays_text():
    ax = plots.series([0, 1], torch.ones(2, requires_grad=True), blank(), label=r"_$\oops$")
    FigureCanvasAgg(ax.figure).draw()  # mathtext would raise
    assert [text.get_text() for text in ax.get_legend().texts] == ["\u200b_\\$\\oops\\$"]


def test_the_portrait_of_a_sine_a_quarter_period_back_is_a_circle():
    solution = nk.solve(nk.DDE(lambda t, x, y: -y, np.pi / 2), torch.sin, [0, 7], rtol=1e-6)
    x, y = plots.portrait(solution, np.pi / 2, blank()).lines[0].get_data()
    assert x**2 + y**2 == pytest.approx(1, abs=1e-4) and (x[0], y[0]) == pytest.approx(
        (1, 0), abs=1e-4
    )


def test_a_path_is_drawn_on_the_right_axes_of_a_landscape(data):
    record = nk.train(logistic(tau=1.5, r=0.5), T, data, epochs=3)
    land = nk.landscape(logistic(), T, data, {"tau": [0.5, 1, 2], "r": [0.5, 1, 1.2, 1.5]})
    ax = plots.landscape(land, blank(), path=record)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("τ", "r")
    assert ax.lines[0].get_xydata()[0].tolist() == [1.5, 0.5]
    assert plots.path(record, ["tau"], blank()).lines[0].get_ydata()[0] == 1.5
    assert plots.losses(record, blank()).lines[0].get_ydata().tolist() == record.losses


def test_a_blitted_frame_equals_a_full_redraw():
    live, line = ramp()
    live.sliders["slope"].value = 0.9
    live.frame()
    blitted = np.array(live.picture)
    line.set_animated(False)
    live.screen.canvas.draw()
    different = (blitted != np.asarray(live.screen.canvas.buffer_rgba())).any(-1)
    assert line.get_ydata()[1] == 0.9 and different.sum() < 10


def test_the_panels_move_only_when_their_labels_need_room():
    live, line = ramp()
    ax = line.axes
    ax.set_ylabel("height")
    lefts = []
    for top in (1, 0.001, 5):
        ax.set_ylim(0, 1.1 * top)
        live.frame()
        assert ax.yaxis.label.get_window_extent().x0 >= 0
        lefts.append(ax.bbox.x0)
    assert lefts[0] < lefts[1] == lefts[2]


def test_a_tick_that_comes_to_the_right_edge_is_not_cut_off():
    live, line = ramp()
    line.axes.set_xlim(0, 3000)
    live.frame()
    assert line.axes.get_xticklabels()[-1].get_window_extent().x1 <= live.screen.figure.bbox.x1


def test_the_first_frame_of_the_landscape_fills_its_panel():
    ground = nk.dashboard().shown.panels.ground
    assert ground.pixels.shape[1::-1] == tuple(ground.axes.bbox.size.round())


def test_the_bundle_has_a_picture_and_stable_text():
    bundle = ramp()[0]._repr_mimebundle_()
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert bundle["text/plain"].startswith("Sliders for slope")


def test_the_task_drops_stale_events_shows_errors_as_text_and_recovers():
    seen = []

    def update(slope):
        seen.append((slope, threading.current_thread()))
        if slope == 1:
            raise ValueError("<b>steep</b>")
        return slope

    async def drive():
        live, _ = ramp(update)
        live.start()

        async def drag(*values):
            hand = threading.Thread(target=lambda: [live.post("slope", v) for v in values])
            hand.start()
            hand.join()
            while seen[-1][0] != values[-1]:
                await asyncio.sleep(0.01)
            return live.status.value

        assert "ValueError: &lt;b&gt;steep" in await drag(0.1, 0.2, 1)
        assert await drag(0.3) == ""
        live.close()
        await asyncio.wait([live.task])

    asyncio.run(asyncio.wait_for(drive(), 30))
    assert seen == [(slope, threading.current_thread()) for slope in (0.5, 1, 0.3)]


@pytest.mark.parametrize("kind", ["equation", "field"])
def test_the_explorer_follows_its_sliders_and_leaves_the_model_alone(kind):
    model = nk.systems.decay(a=0.0, b=-1.0) if kind == "equation" else nk.DDE(lambda t, x, y: -y, 1)
    live = nk.explore(model, 1.0, [0, 0.5, 1, 1.5, 2])
    live.sliders["tau" if kind == "equation" else "delays"].value = 0.5
    live.sliders["x0"].value = 2
    live.frame()
    series, orbit = (ax.lines[0] for ax in live.screen.figure.axes)
    assert series.get_ydata()[-1] == pytest.approx(2 * -5 / 128, abs=1e-6)
    assert orbit.get_xydata()[1] == pytest.approx([1, 2])
    assert model.delays.item() == 1


def test_the_explorer_takes_systems_and_explains_bad_ranges():
    assert len(nk.explore(planar_tanh(), [1.0, 2.0]).advance([])) == 3
    with pytest.raises(ValueError, match="'tua'"):
        nk.explore(logistic(), ranges={"tua": (0, 1)})
    with pytest.raises(ValueError, match="low before high"):
        nk.explore(logistic(), ranges={"tau": (2, 1)})


def test_the_dashboard_takes_the_steps_of_train(data):
    lab = nk.dashboard().run(5)
    record = nk.train(logistic(r=1.75, a=1.75, tau=1.75), T, data, lr=0.05, epochs=5)
    assert lab.record.loss == pytest.approx(record.loss, rel=1e-5)
    assert lab.controls["delay"].value == round(100 * lab.model.tau.item())
    assert float(lab.readout.value) == pytest.approx(lab.model.tau.item(), rel=1e-3)
    lab.frame()  # the slider's own move must not come back as a drag
    assert lab.model.tau.item() == pytest.approx(record.final["tau"], rel=1e-5)


def test_controls_act_during_training():
    lab = nk.dashboard()
    press(lab, "Start")
    lab.frame()
    move(lab, "lr", 0.001)
    steps = -np.diff(lab.record.params["tau"])
    assert steps == pytest.approx([0.05, 0.05, 0.001], rel=0.3)
    move(lab, "delay", 500)  # ticks of 0.01
    lab.frame()
    assert lab.record.params["tau"][-2:] == pytest.approx([5, 5], abs=0.0011)
    assert lab.record.epochs == 4 and "Training" in lab.status.value
    press(lab, "Pause", "Step", "Step")
    lab.frame()
    assert lab.record.epochs == 6 and "Paused" in lab.status.value
    press(lab, "Reset")
    assert lab.record.epochs == 0 and lab.model.tau.item() == 1.75


def test_divergence_is_reported_and_can_be_reset():
    lab = nk.dashboard()
    move(lab, "lr", 3.0)
    press(lab, "Start")
    assert "Diverged" in lab.status.value and "blows up" in lab.status.value
    assert lab.model.r.item() == 1.75 and not lab.running
    move(lab, "lr", 0.05)
    press(lab, "Reset", "Step")
    assert "Paused · epoch 1 " in lab.status.value


def test_every_ready_made_problem_is_learned_and_noise_sets_a_floor():
    lab = nk.dashboard()
    for name in reversed(EXAMPLES):
        move(lab, "system", name)
        lab.run(1000)
        assert lab.record.converged, name
        assert lab.record.final["tau"] == pytest.approx(lab.shown.example.truth["tau"], abs=0.01)
    move(lab, "noise", "25%")
    spread = lab.shown.example.objective.data.std().item()
    assert lab.record.loss[-1] == pytest.approx(10 * (0.25 * spread) ** 2, rel=0.4)


def test_the_adjoint_panel_has_the_papers_sign():
    """x' = -x(t - 1) and J = x(1.5): λ is -1 after t = 0.5, and -1/2 at the start."""
    model = nk.systems.decay(a=0.0, b=-1.0, tau=1.0)
    lab = nk.dashboard(model, [0, 1.5], [1, 0], loss=lambda x, data: x[-1, 0], threshold=-9)
    t, adjoint = (values[:-1] for values in lab.shown.panels.lines["adjoint"].get_data())
    assert adjoint == pytest.approx(-np.minimum(0.5 + t, 1), abs=0.01)  # first order in the step


def test_the_landscape_is_the_slice_through_the_present_values(data):
    lab = nk.dashboard(logistic(tau=1.2, a=1.3), T, data).run(3)
    scans = []
    lab.shown.survey.publish = scans.append
    press(lab, "Step")
    while not scans:
        lab.frame()
    lab.shown.survey.work(0.2)
    direct = nk.landscape(lab.model, T, data, scans[-1].axes)
    assert np.nanmedian(abs(scans[-1].loss / direct.loss - 1)) < 1e-3


def test_a_network_is_trained_in_place_and_reset(data):
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 2)
    model = nk.DDE(lambda t, x, y: net(torch.cat([x, y]))[:1] + net(torch.cat([y, x]))[1:], 0.3)
    before = net.weight.clone()
    lab = nk.dashboard(model, T[:6], data[:6], history=torch.ones(1), method="heun", dt=0.1)
    press(lab, "Step")
    assert lab.model is model and not torch.equal(net.weight, before)
    press(lab, "Reset")
    assert torch.equal(net.weight, before)


@pytest.mark.parametrize("over", [{"r": [-3, -2, 0.5, 1]}, {"r": [-3, 1], "tau": [0.5, 1]}])
def test_a_landscape_and_its_picture_count_the_solves_that_failed(data, over):
    land = nk.landscape(logistic(), T, data, over)  # with r < 0 and x > 1, x blows up
    assert land.failed == 2 and "2 of the solves failed" in repr(land)
    ax = plots.landscape(land, blank())
    assert [note.get_text() for note in ax.texts] == ["grey: 2 of 4 solves failed"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_landscape_on_which_every_solve_failed_is_drawn(shape):
    axes = {name: np.arange(size) for name, size in zip("ab", shape, strict=False)}
    ax = plots.landscape(Landscape(axes, np.full(shape, np.nan)), blank())
    FigureCanvasAgg(ax.figure).draw()
    assert "solves failed" in ax.texts[0].get_text()


def test_a_picture_of_a_batch_counts_its_failed_members():
    x = nk.solve(logistic(r=[1.0, -3.0, 0.5]), 2.0, T, on_failure="nan").x
    assert plots.series(T, x, blank()).texts[0].get_text() == "1 of 3 curves end in NaN"


def test_clicks_that_wait_while_the_kernel_is_busy_all_count():
    lab = nk.dashboard()
    for name in ["Step", "Step", "Reset", "Step", "Step", "Step"]:
        lab.buttons[name].click()
    lab.frame()
    assert lab.record.epochs == 3 and not lab.running


def test_the_slider_moves_only_when_no_hand_can_be_on_it():
    lab = nk.dashboard()
    slider = lab.controls["delay"]
    written = []
    slider.observe(lambda change: written.append(change.new), "value")
    press(lab, "Start")
    lab.frame()
    move(lab, "delay", 120)
    while lab.running:  # until it converges, with the handle perhaps still held
        lab.shown.step()
    lab.frame()
    assert written == [120] and "Converged" in lab.status.value
    press(lab, "Pause")
    assert written == [120, 100]


def test_a_look_at_another_problem_leaves_the_users_record_alone(data):
    model = logistic(tau=1.3)
    mine = nk.dashboard(model, T, data).run(3)
    record = mine.record
    move(mine, "system", "El Niño")
    move(mine, "noise", "10%")
    press(mine, "Step")
    assert mine.record is record and mine.model is model and record.epochs == 3
    move(mine, "system", "your model")
    press(mine, "Step")
    assert mine.record is record and record.epochs == 4


def test_the_fit_and_the_dot_stay_in_their_frames(data):
    lab = nk.dashboard(logistic(r=1.75, tau=1.75), T, data, ranges={"tau": (0, 3)}, fixed="a")
    exact = nk.dashboard(logistic(tau=1 + 1e-6), T, data, ranges={"tau": (0, 3)})
    for line in lab.shown.panels.lines["fit"], exact.shown.panels.here:
        low, high = line.axes.get_ylim()
        assert low <= np.nanmin(line.get_ydata()) <= np.nanmax(line.get_ydata()) <= high


def test_a_frame_waits_for_the_browser_to_confirm_the_last():
    async def drive():
        lab = nk.dashboard()
        receipts = lab.receipts
        receipts.returned.value = receipts.sent.value  # as the link does in a browser
        lab.start()
        lab.buttons["Start"].click()
        for epoch in 1, 2, 3:
            while lab.record.epochs < epoch:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)
            assert lab.record.epochs == epoch
            receipts.returned.value = receipts.sent.value
        lab.close()
        assert "Stopped" in lab.status.value and not lab.running

    asyncio.run(asyncio.wait_for(drive(), 60))
