"""Every example in the README, the manual and the notebooks runs."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from matplotlib import pyplot

import jaxbql as bql

ROOT = Path(__file__).parents[1]
SLOW_PAGES = {"interoperation", "batches", "diagnostics", "laws", "individuals", "nonmem"}
PAGES = [
    path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize(
    "page",
    [pytest.param(path, marks=[pytest.mark.slow] * (path.stem in SLOW_PAGES), id=path.name) for path in PAGES],
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
    pyplot.close("all")
    printed = capsys.readouterr().out
    assert printed and "NOT converged" not in printed
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path), timeout=600)
    drawn = [any("image/png" in each.get("data", {}) for each in cell.get("outputs", [])) for cell in notebook.cells]
    assert any(drawn) and all(
        shown for shown, cell in zip(drawn, notebook.cells, strict=True) if ".plot()" in cell.source
    )


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in bql.__all__ if not re.search(rf"`{name}\b", text)] == []
