"""Loading the rules and the model that a command names, as `FILE.py:NAME` or `MODULE:NAME`."""

import functools
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fluximport.dependencies import explaining_imports
from fluximport.errors import RuleError


def load_rules(spec: str | None) -> Any:
    return () if spec is None else load_object(spec, "RULES")


def load_object(spec: str, default_name: str | None = None) -> Any:
    where, colon, name = spec.rpartition(":")
    if not colon or not name.isidentifier():
        where, name = spec, default_name or ""
    if not name:
        raise RuleError(f"{spec}: say which name to take from it, as in {spec}:like")
    module = _import(where)
    if not hasattr(module, name):
        raise RuleError(f"{where} defines no {name}")
    return getattr(module, name)


def _import(where: str) -> ModuleType:
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise FileNotFoundError(f"{where}: no such file")
    # As `python FILE.py` and `python -m MODULE` do, so that the user's own imports work.
    folder = str(Path(where).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        with explaining_imports():
            if is_file:
                return _run_file(Path(where).resolve(), Path(where).stat().st_mtime_ns)
            return importlib.import_module(where)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        line = f", line {frames[0].lineno}" if frames else ""
        raise RuleError(f"cannot load {where}{line}: {type(error).__name__}: {error}") from error


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Cached, since `--rules` and `--like` often name one file."""
    module = ModuleType(f"fluximport_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
