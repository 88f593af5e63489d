"""Open a notebook in real JupyterLab, in headless Chromium, on loopback.

python -m tools.browser NOTEBOOK FOLDER [--run] photographs it page by page into FOLDER.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

ROOT = Path(__file__).parent.parent
RESULTS = Path("benchmarks/results")  # lesson 13 reads these by a relative path
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # every cell is in the page
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@contextlib.contextmanager
def server(home: Path) -> Iterator[dict]:
    """Serve `home` with settings of its own, and yield Jupyter's record of the server."""
    for name, values in SETTINGS.items():
        file = home / f".settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values), encoding="utf-8")
    environment = os.environ | {
        "JUPYTER_TOKEN": secrets.token_hex(16),
        "JUPYTER_RUNTIME_DIR": str(home / ".runtime"),
        "JUPYTER_CONFIG_DIR": str(home / ".config"),
        "JUPYTERLAB_SETTINGS_DIR": str(home / ".settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / ".workspaces"),
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
    ]
    options += ["--LabApp.extension_manager=readonly", f"--ServerApp.root_dir={home}"]
    log = home / ".log"
    with log.open("w") as sink:
        command = [sys.executable, "-m", "jupyterlab", *options]
        process = subprocess.Popen(command, env=environment, stdout=sink, stderr=sink)
    try:
        deadline = time.monotonic() + 120
        info = home / f".runtime/jpserver-{process.pid}.json"
        while not (info.exists() and info.read_text(encoding="utf-8").rstrip().endswith("}")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(encoding='utf-8')}")
            time.sleep(0.1)
        yield json.loads(info.read_text(encoding="utf-8"))
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def open_notebook(notebook: Path, width: int = 1200, height: int = 1600) -> Iterator[Page]:
    """Yield a page that shows a copy of the notebook, with its kernel ready."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "notebooks", notebook.name)
        copy.parent.mkdir()
        shutil.copy(notebook, copy)
        shutil.copytree(ROOT / RESULTS, folder / RESULTS)
        with server(Path(folder)) as lab, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(120_000)
            page.goto(f"{lab['url']}lab/tree/notebooks/{copy.name}?token={lab['token']}")
            kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            page.wait_for_function(f"{kernel}?.status == 'idle'")
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield page


def run_all(page: Page) -> None:
    """Run every cell, wait for the last, and fail if one raised."""
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
    expect(page.locator(".jp-OutputArea-output", has_text="Traceback")).to_have_count(0)
    expect(page.locator(".jp-CodeCell .jp-InputArea-prompt").last).to_have_text(re.compile(r"\d"))


def photograph(page: Page, stem: Path) -> list[Path]:
    """Save the notebook as STEM-01.png, STEM-02.png and so on, with the solutions unfolded."""
    page.wait_for_timeout(4000)  # MathJax typesets after the cells appear
    page.evaluate("document.querySelectorAll('.jp-Cell details').forEach(d => d.open = true)")
    panel = page.locator(".jp-Notebook .jp-WindowedPanel-outer")
    end = panel.evaluate("p => p.querySelector('.jp-WindowedPanel-viewport').offsetHeight")
    files = []
    for top in range(0, end, panel.evaluate("p => p.clientHeight") - 60):
        panel.evaluate("(p, top) => p.scrollTo(0, top)", top)
        page.wait_for_timeout(300)
        files.append(stem.with_name(f"{stem.name}-{len(files) + 1:02}.png"))
        panel.screenshot(path=files[-1])
    return files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", action="store_true", help="run it first, so that widgets are live")
    arguments = parser.parse_args()
    with open_notebook(arguments.notebook) as page:
        if arguments.run:
            run_all(page)
        print(*photograph(page, arguments.folder / arguments.notebook.stem), sep="\n")
