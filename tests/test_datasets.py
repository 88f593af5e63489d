import hashlib
import re
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from nddekit import datasets

FILES = {
    "blowflies.csv": b"day;count;set\n0;10;1\n1;20;1\n0;30;4\n",
    "data_step_test.csv": b"0,0,290.5\n1.01,50,291.25\n",
}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder served on loopback in place of the real addresses, and an empty cache."""
    folder = tmp_path / "served"
    folder.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    sources = {}
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
        address = f"http://127.0.0.1:{server.server_port}/{name}"
        sources[name] = (address, hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(datasets, "_SOURCES", sources)
    monkeypatch.setenv("NDDEKIT_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def test_the_first_use_downloads_into_the_chosen_folder(served, tmp_path):
    assert datasets.missing() == list(FILES)
    assert datasets.blowflies(4).to_dict("list") == {"day": [0], "count": [30]}
    assert datasets.missing() == ["data_step_test.csv"]
    assert (tmp_path / "cache" / "blowflies.csv").read_bytes() == FILES["blowflies.csv"]


def test_a_filled_cache_needs_no_server_and_no_writing(served, tmp_path):
    for path in datasets.download():
        (served / path.name).unlink()
    cache = tmp_path / "cache"
    cache.chmod(0o555)
    before = cache.stat().st_mtime_ns
    assert list(datasets.heater()["temperature"]) == [290.5, 291.25]
    assert cache.stat().st_mtime_ns == before
    cache.chmod(0o755)


def failure(capfd):
    """What a notebook shows when the blowflies cannot be had. Nothing else may be printed."""
    with pytest.raises(OSError) as caught:
        datasets.blowflies()
    assert "Downloading" not in capfd.readouterr().err
    (shown,) = caught.value._render_traceback_()  # IPython's hook
    assert re.search(r"Save http://127\.0\.0\.1\S+\nas \S+blowflies\.csv, and run", shown)
    assert shown.count("\n") == 2
    return shown


def test_a_page_that_is_not_the_file_is_refused_and_not_kept(served, capfd):
    (served / "blowflies.csv").write_bytes(b"<html>Sign in to use this network</html>")
    assert "not that file" in failure(capfd)
    assert "blowflies.csv" in datasets.missing()


def test_a_file_that_the_server_lacks(served, capfd):
    (served / "blowflies.csv").unlink()
    assert "refused" in failure(capfd)


def test_offline(served, monkeypatch, capfd):
    with socket.socket() as deaf:  # it holds a port, and does not listen
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}/blowflies.csv"
        monkeypatch.setitem(datasets._SOURCES, "blowflies.csv", (address, "0" * 64))
        assert "could not be reached" in failure(capfd)


def test_a_page_saved_by_hand_in_place_of_the_file(served, tmp_path, capfd):
    (served / "blowflies.csv").unlink()
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "blowflies.csv").write_bytes(b"<html></html>")
    assert "copy that you have differs" in failure(capfd)


def test_an_unknown_experiment_is_an_error():
    with pytest.raises(ValueError, match="5, but must be 1, 2, 3 or 4"):
        datasets.blowflies(5)


def test_the_bundled_lynx_series_is_whole():
    lynx = datasets.lynx()
    assert list(lynx["year"]) == list(range(1821, 1935))
    assert lynx["count"].sum() == 175334  # as in R


def test_the_bundled_el_nino_series_runs_month_by_month():
    sea = datasets.el_nino()
    assert sea["temperature"].iloc[[0, 1, 12, -1]].tolist() == [23.11, 24.2, 24.19, 22.07]
    assert int(sea["year"][sea["anomaly"].idxmax()]) in (1983, 1997)  # the two great events
    assert sea.groupby(sea["month"] % 12)["anomaly"].mean().abs().max() < 1e-12
