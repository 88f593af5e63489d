"""The image script, on a few random pictures."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import images

ROOT = Path(__file__).parents[1]


@pytest.fixture
def command(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(30, 6, 6, 3), dtype=np.uint8), random.integers(10, size=30)
    np.savez(tmp_path / "tiny.npz", x_train=x[:21], y_train=y[:21], x_test=x[21:], y_test=y[21:])
    options = "--rows A1+NODE+NDDE --seeds 0 --parameters 2000 --epochs 3 --batch 8 --shift 1"
    data = ["--device", "cpu", "--data", str(tmp_path / "tiny.npz")]
    return lambda name: [*options.split(), *data, "--out", str(tmp_path / name)]


def losses(arguments):
    (run,) = json.loads(Path(arguments[-1]).read_text(encoding="utf-8"))["runs"]
    return run["train_loss"] + run["test_loss"]


def test_all_twelve_rows_have_matched_sizes():
    shape = (1, 28, 28)
    for row in images.ROWS:
        model = images.classifier(row, shape, images.matched_filters(row, shape, 84_000))
        assert images.size(model) == pytest.approx(84_000, rel=0.015)


def test_an_interrupted_run_resumes_to_the_same_result(command, monkeypatch):
    images.main(command("whole.json"))
    score, calls = images.score, []

    def interrupting(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(images, "score", interrupting)
    monkeypatch.setattr(images, "SAVE_EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        images.main(command("broken.json"))
    images.main(command("broken.json"))
    assert losses(command("broken.json")) == losses(command("whole.json"))
    assert len(calls) == 4  # only the interrupted epoch was done twice
    with pytest.raises(SystemExit, match="other settings"):
        images.main(["--lr", "0.5", *command("broken.json")])


def test_torchrun_gives_the_result_of_one_process(command):
    images.main(command("one.json"))
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    arguments = [sys.executable, *launch.split(), "-m", "benchmarks.images", *command("two.json")]
    subprocess.run(arguments, cwd=ROOT, check=True, timeout=300)
    assert losses(command("two.json")) == pytest.approx(losses(command("one.json")), abs=1e-3)


def test_svhn_is_read_from_torchvisions_own_files(tmp_path, monkeypatch):
    datasets = pytest.importorskip("torchvision.datasets")
    from scipy.io import savemat

    pixels = np.zeros((32, 32, 3, 2), dtype=np.uint8)
    pixels[1, 2, :, 1] = 255
    for part in ("train", "test"):
        savemat(tmp_path / f"{part}_32x32.mat", {"X": pixels, "y": [[10], [3]]})
    monkeypatch.setattr(datasets.SVHN, "download", lambda self: None)
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    settings = SimpleNamespace(dataset="svhn", validate=0, train=0, test=0, pool=1)
    (x, y), _ = images.load(tmp_path, settings)
    assert y.tolist() == [0, 3]
    assert torch.nonzero(x > 0).tolist() == [[1, channel, 1, 2] for channel in range(3)]
