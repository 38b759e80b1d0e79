"""The public interface is a promise. To add to it, run `python -m tests.test_interface` and review the diff."""

import contextlib
import dataclasses
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

import brainharmony
import brainharmony.cli
import brainharmony.training
import fluximport
import fluximport.cli.main

PINNED = Path(__file__).with_name("interface.txt")
# Only the functions that return these are public, not their constructors.
OPAQUE = {"Checkpoint", "Discovery", "Plan", "Report"}
HANDLES = {"Rule", "Step"}


def signature(function):
    """Names, kinds and defaults. Annotations are left out, as they print differently in each Python."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(
        inspect.Signature([p for p in parameters if p.name not in ("self", "parent", "name") or p.default is p.empty])
    )
    return re.sub(r"<[^<>]* at 0x\w+>", "...", text)


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, Exception) or value.__name__ in HANDLES:
        yield name
    else:
        yield name + ("" if value.__name__ in OPAQUE else signature(value))
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in sorted(vars(value).keys() - fields - {"setup", "scope"}):
            if not member.startswith("_") or member == "__call__":
                yield from describe(f"{name}.{member}", getattr(value, member))


def options(main):
    """The arguments of each command, from its help."""

    def usage(*command):
        with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit):
            main([*command, "--help"])
        return re.sub(r"\x1b\[[\d;]*m", "", out.getvalue()).partition("\n\n")[0].removeprefix("usage: ")

    for name in sorted(re.search(r"\{(.*?)\}", usage())[1].split(",")):
        text = " ".join(usage(name).split())
        flags = re.findall(r"--[a-z0-9-]+", text)
        positionals = re.sub(r"\[.*\](?= [^.])|--\S+ \S+|\[\S+ \.\.\.\]", "", text)
        yield " ".join([*positionals.split(), *flags])


def interface():
    lines = [
        line
        for package in (fluximport, brainharmony, brainharmony.training)
        for name in package.__all__
        for line in describe(f"{package.__name__}.{name}", getattr(package, name))
    ]
    return [*lines, *options(fluximport.cli.main.main), *options(brainharmony.cli.main)]


def test_the_interface_is_as_pinned():
    assert interface() == PINNED.read_text().splitlines()


@pytest.mark.parametrize("package", [fluximport, brainharmony, brainharmony.training])
def test_each_public_name_has_a_docstring(package):
    values = {name: getattr(package, name) for name in package.__all__}
    # A dataclass without a docstring is given its signature.
    docs = {name: value.__doc__ or "" for name, value in values.items() if callable(value)}
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


def test_importing_changes_no_global_state_and_needs_no_pytorch():
    program = """
import sys
sys.modules["torch"] = None
import fluximport as fx
fx.open_checkpoint, fx.linear, fx.Trace
assert "jax" not in sys.modules
import gc, logging, os, warnings, flax.linen, flax.nnx, jax, numpy, optax, orbax.checkpoint
def state():
    settings = dict(jax.config.values), dict(os.environ), numpy.geterr()
    return settings, list(warnings.filters), list(logging.root.handlers), gc.isenabled()
before = state()
from fluximport import *
from brainharmony import *
from brainharmony.training import *
assert state() == before
jax.config.update("jax_num_cpu_devices", 3)  # This fails once anything has started JAX's backend.
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
