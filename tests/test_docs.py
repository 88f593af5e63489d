"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import re
from pathlib import Path

import matplotlib
import pytest

import nddekit as nk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if SAMPLE.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_samples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for sample in SAMPLE.findall(page.read_text(encoding="utf-8")):
        exec(compile(sample, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", SAMPLE.sub("", page.read_text(encoding="utf-8"))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in nk.__all__ if f"nk.{name}" not in text] == []
    assert all(getattr(nk, name).__doc__ for name in nk.__all__)
