"""The examples in the manual and in the docstrings run, and the reference is complete.

`mkdocs build --strict` checks the links.
"""

import doctest
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import brainharmony
import brainharmony.training
import fluximport as fx
from tests.examples.references import hub_file

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
OPTIONAL_PACKAGES = {"keras.md": "keras", "adapters.md": "qwix"}
PUBLIC = [(package, name) for package in (fx, brainharmony, brainharmony.training) for name in package.__all__]
# The rule lists of brainharmony are plain lists, which carry no docstring at run time.
DOCUMENTED = {name: getattr(package, name) for package, name in PUBLIC if not name.endswith("_RULES")}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_page(monkeypatch, capsys):
    """Run a page's `python` blocks as one script, and check that it prints what its `output` blocks show."""

    def run(page):
        module = ModuleType("example")
        monkeypatch.setitem(sys.modules, "example", module)
        for number, example in enumerate(blocks(page, "python"), 1):
            exec(compile(example, f"{page.name}, example {number}", "exec"), vars(module))
        printed = capsys.readouterr().out.split()
        for shown in blocks(page, "output"):
            assert " ".join(shown.split()) in " ".join(printed)
        return module

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != TUTORIAL], ids=lambda page: page.name
)
def test_a_pages_examples_run_and_print_what_it_shows(page, run_page):
    if page.name in OPTIONAL_PACKAGES:
        pytest.importorskip(OPTIONAL_PACKAGES[page.name])
    run_page(page)


@pytest.mark.slow
def test_the_tutorial(run_page):
    hub_file("HuggingFaceTB/SmolLM2-135M-Instruct")
    tutorial = run_page(TUTORIAL)
    assert not tutorial.model.blocks.up.kernel[...].sharding.is_fully_replicated
    # The page holds the exports to 1e-3 of the trained model. That shows something only if training moved it further.
    assert np.abs(tutorial.trace["<model>:logits"] - tutorial.expected).max() > 0.1


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", "\n".join(page.read_text() for page in PAGES), re.MULTILINE)
    assert sorted(listed) == sorted(f"{package.__name__}.{name}" for package, name in PUBLIC)


def test_the_command_line_reference_shows_every_command_and_option():
    page = (DOCS / "reference/cli.md").read_text()
    # tests/test_interface.py keeps this file equal to the parsers.
    commands = re.findall(r"^(\w+ \w+) (.*)", (ROOT / "tests/interface.txt").read_text(), re.MULTILINE)
    assert commands
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE))
    for command, arguments in commands:
        shown = re.findall(r"--[\w-]+", sections[command] + sections["Shared options"])
        assert set(re.findall(r"--[\w-]+", arguments)) <= set(shown), command


@pytest.mark.parametrize("value", DOCUMENTED.values(), ids=DOCUMENTED)
def test_a_public_docstring_describes_each_argument(value):
    if inspect.isfunction(value):
        arguments = set(inspect.signature(value).parameters)
    elif value is fx.Rule:
        arguments = set()  # Only functions make rules, so the fields are not public.
    else:
        # A class describes the fields that it declares. Linen adds `name` and `parent` to every module.
        fields = set(inspect.get_annotations(value)) - {"name", "parent"}
        arguments = {field for field in fields if not field.startswith("_")}
    assert arguments <= set(re.findall(r"^    \**(\w+):", inspect.getdoc(value), re.MULTILINE))


@pytest.mark.parametrize("value", DOCUMENTED.values(), ids=DOCUMENTED)
def test_a_public_docstring_has_an_example_that_runs(value):
    assert re.search(r"^Examples:\n.*>>> ", inspect.getdoc(value), re.DOTALL | re.MULTILINE)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(value, globs={"fx": fx, "np": np, "bh": brainharmony}):
        runner.run(test)
    assert runner.tries and not runner.failures
