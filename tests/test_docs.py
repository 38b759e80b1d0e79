"""The examples in the manual and in the docstrings run."""

import doctest
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import brainharmony
import brainharmony.training
import fluximport as fx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [(package, name) for package in (fx, brainharmony, brainharmony.training) for name in package.__all__]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(page, monkeypatch, capsys):
    if page.name == "keras.md":
        pytest.importorskip("keras")
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), vars(module))
    printed = capsys.readouterr().out.split()
    for shown in re.findall(r"^```output\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert " ".join(shown.split()) in " ".join(printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("package", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_the_examples_in_a_public_docstring_run(package, name):
    value = getattr(package, name)
    if callable(value):
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
        for test in doctest.DocTestFinder().find(value, name, globs={"fx": fx, "np": np, "bh": brainharmony}):
            assert not runner.run(test).failed
