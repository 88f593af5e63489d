"""Lessons in real JupyterLab: sliders redraw, and the controls act while training runs."""

import os
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import nddekit as nk
from nddekit.systems import logistic
from tools.browser import CHROMIUM, open_notebook, run_all

NOTEBOOK = Path(__file__).parent.parent / "notebooks" / "07_training_lab.ipynb"
PATIENCE = 60_000  # milliseconds
pytestmark = pytest.mark.skipif(
    CHROMIUM is None and os.environ.get("CI") != "true", reason="needs chromium on the PATH"
)


def drag(page, slider, fraction):
    """Pull the handle to a fraction of its track."""
    track = slider.locator(".noUi-base").bounding_box()
    slider.locator(".noUi-handle").hover(force=True)
    page.mouse.down()
    page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=8)
    page.mouse.up()


def test_a_drag_redraws_the_figure():
    with open_notebook(NOTEBOOK.with_stem("01_what_a_delay_does")) as page:
        run_all(page)
        live = page.locator(".jp-OutputArea-output", has=page.locator(".widget-slider"))
        picture = live.locator("img.widget-image")
        for slider in [live.locator(".widget-slider").first, live.locator(".widget-slider").last]:
            for fraction in 0.1, 0.9:
                slider.scroll_into_view_if_needed()
                before = picture.get_attribute("src")
                drag(page, slider, fraction)
                expect(picture).not_to_have_attribute("src", before, timeout=PATIENCE)
        expect(live.locator(".widget-vbox > .widget-html")).to_be_empty()  # errors would show here


def test_the_controls_act_during_training():
    assert CHROMIUM, "CI must install Chromium"
    with open_notebook(NOTEBOOK) as page:
        run_all(page)
        lab = page.locator(
            ".jp-OutputArea-output", has=page.get_by_role("button", name="Start")
        ).first
        status = lab.locator(".widget-vbox > .widget-html")
        picture = lab.locator("img.widget-image")
        delay, rate = lab.locator(".widget-slider").all()
        lab.scroll_into_view_if_needed()

        def read():
            pairs = re.findall(r"(epoch|loss|τ) =? ?(\S+)", status.inner_text())
            return {name: float(value) for name, value in pairs}

        def after(epochs):
            target = read()["epoch"] + epochs
            page.wait_for_function(
                "([line, n]) => +line.innerText.match(/epoch (\\d+)/)[1] >= n",
                arg=[status.element_handle(), target],
            )
            return read()

        def shows(text):
            expect(status).to_contain_text(text, timeout=PATIENCE)

        shows("Paused · epoch 60 ")
        lab.get_by_role("button", name="Reset").click()
        shows("Ready · epoch 0 ")
        before, first_picture = read(), picture.screenshot()
        drag(page, rate, 0.0)  # to 0.0001, so that the run cannot finish before a slow browser acts
        lab.get_by_role("button", name="Start").click()
        shows("Training")
        slow = after(10)
        assert slow["loss"] < before["loss"]
        assert abs(slow["τ"] - before["τ"]) < 3e-4 * slow["epoch"] + 1e-3

        drag(page, delay, 5 / 6)  # to 5, across the ridge
        shows(re.compile(r"Training.*τ = (4\.9|5(\.0| ))"))
        dragged = after(20)
        assert dragged["τ"] == pytest.approx(5, abs=0.15)
        drag(page, rate, 0.4)  # to 0.01
        shows(re.compile(r"a = ([02]|1\.[0-59])"))  # from 1.75: out of reach at the old rate
        assert read()["loss"] < dragged["loss"]

        lab.get_by_role("button", name="Pause").click()
        shows("Paused")
        paused = read()
        page.wait_for_timeout(1000)
        assert read() == paused and picture.screenshot() != first_picture
        ticks = float(delay.locator(".noUi-handle").get_attribute("aria-valuenow"))
        assert ticks / 100 == pytest.approx(paused["τ"], abs=0.011)
        lab.get_by_role("button", name="Reset").click()
        shows("Ready · epoch 0 · loss 18.6 · τ = 1.75")

        # Left alone, it takes the path of nk.train: the moving slider does not feed back.
        rate.locator(".widget-readout").fill("0.1")
        rate.locator(".widget-readout").press("Enter")
        lab.get_by_role("button", name="Start").click()
        t, start = np.linspace(0, 10, 101), logistic(r=1.75, a=1.75, tau=1.75)
        record = nk.train(start, t, nk.solve(logistic(), 2.0, t).x, threshold=1e-5)
        shows(f"Converged · epoch {record.epochs} ")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A notebook with a slow dashboard, a cell to play in, and one that keeps the kernel busy."""
    sources = [
        "import time\nimport nddekit as nk\nlab = nk.dashboard()\nlab.controls['lr'].value = 1e-4",
        "lab",
        "shown = globals().get('shown', 0) + 1\nlab if shown == 1 else nk.explore(lab.model)",
        "print('busy', flush=True)\ntime.sleep(3)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    path = tmp_path_factory.mktemp("lab") / "scratch.ipynb"
    nbformat.write(notebook, path)
    with open_notebook(path) as page:
        run_cell(page, 0)
        run_cell(page, 1)
        yield page


def run_cell(page, index, wait=True):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
    command = "jupyterapp.commands.execute('notebook:run-cell').then(() => null)"
    page.evaluate(command if wait else f"void {command}")


class Lab:
    """The dashboard in the second cell, after Reset."""

    def __init__(self, page):
        self.cell = page.locator(".jp-CodeCell").nth(1)
        self.status = self.cell.locator(".widget-vbox > .widget-html")
        self.press("Reset")
        self.shows("Ready · epoch 0 ")

    def press(self, name):
        self.cell.get_by_role("button", name=name).dispatch_event("click")

    def shows(self, text):
        expect(self.status).to_contain_text(text, timeout=PATIENCE)

    def read(self, name):
        return float(re.search(rf"{name} =? ?(\S+)", self.status.inner_text())[1])


def test_a_slow_browser_keeps_control(scratch):
    lab = Lab(scratch)
    throttle = scratch.context.new_cdp_session(scratch)
    throttle.send("Emulation.setCPUThrottlingRate", {"rate": 20})
    try:
        lab.press("Start")
        lab.shows(re.compile(r"Training · epoch \d\d"))
        slider = lab.cell.locator(".widget-slider").first
        handle = slider.locator(".noUi-handle")
        track = slider.locator(".noUi-base").bounding_box()
        handle.hover(force=True)
        scratch.mouse.down()
        scratch.mouse.move(track["x"] + track["width"] / 2, track["y"], steps=2)  # to τ = 3
        held = handle.get_attribute("aria-valuenow")
        lab.shows(re.compile(r"τ = (2\.9|3)"))
        assert handle.get_attribute("aria-valuenow") == held
        scratch.mouse.up()

        # Read the epoch and click in one turn of the browser, so that no frame falls between.
        clicked_at = lab.cell.evaluate("""cell => {
            [...cell.querySelectorAll('button')].find(b => b.innerText.includes('Pause')).click();
            return +cell.innerText.match(/epoch (\\d+)/)[1];
        }""")
        lab.shows("Paused")
        assert lab.read("epoch") <= clicked_at + 3
        assert lab.read("τ") == pytest.approx(float(held) / 100, abs=0.02)
    finally:
        throttle.send("Emulation.setCPUThrottlingRate", {"rate": 1})


def test_clicks_count_while_another_cell_runs(scratch):
    lab = Lab(scratch)
    run_cell(scratch, 3, wait=False)
    expect(scratch.locator(".jp-OutputArea-output", has_text="busy")).to_be_attached(
        timeout=PATIENCE
    )
    for _ in range(5):
        lab.press("Step")
    lab.shows("Paused · epoch 5 ")


def test_a_dashboard_outlives_a_scratch_cell_that_showed_it(scratch):
    lab = Lab(scratch)
    run_cell(scratch, 2)
    run_cell(scratch, 2)
    lab.press("Step")
    lab.shows("Paused · epoch 1 ")


def test_a_saved_notebook_reopens_with_its_picture(scratch):
    lab = Lab(scratch)
    still = lab.cell.locator(".nddekit-still img")
    expect(still).to_be_hidden()
    scratch.evaluate("jupyterapp.shell.currentWidget.context.save()")
    scratch.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    scratch.reload()
    error = lab.cell.get_by_text("model not found")
    expect(error).to_be_attached(timeout=PATIENCE)
    expect(error).to_be_hidden()
    expect(still).to_be_visible()
