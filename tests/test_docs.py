"""The snippets in the README and the manual, the examples and the notebooks all run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import advnoise
from tests.helpers import loader_of, small_problem

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs" / "quick-start.md"]
PAGES = [
    page
    for page in ROOT.glob("docs/*.md")
    if SNIPPET.search(page.read_text()) and page not in FIRST_PAGES
]


@pytest.mark.hub
@pytest.mark.parametrize("page", FIRST_PAGES, ids=lambda page: page.name)
def test_first_pages_run_when_pasted_into_a_fresh_python(page, tmp_path):
    pasted = "\n".join(SNIPPET.findall(page.read_text()))
    command = [sys.executable, "-i"]
    done = subprocess.run(command, input=pasted, cwd=tmp_path, capture_output=True, text=True)
    assert not re.search(r"Traceback|SyntaxError|AdvnoiseWarning", done.stderr), done.stderr
    assert "great white shark" in done.stdout and "robust accuracy" in done.stdout.lower()


@pytest.mark.filterwarnings("ignore:The fit does little better")  # on a random network
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, images, labels = small_problem()
    loader = loader_of(images, labels)
    names = {"__name__": __name__, "advnoise": advnoise, "torch": torch, "model": model}
    names |= {"other_model": advnoise.models.Ensemble(model), "images": images, "labels": labels}
    names |= {"loader": loader, "fit_loader": loader}
    for snippet in SNIPPET.findall(page.read_text()):
        exec(compile(snippet, page.name, "exec", dont_inherit=True), names)


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_the_plain_loop_trains_a_robust_network():
    report = runpy.run_path(ROOT / "examples" / "plain_loop.py", run_name="__main__")["report"]
    assert report.robust_accuracy[1] > 0.6


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_draw(path):
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
