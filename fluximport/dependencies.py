"""Explaining a library that cannot be imported with the installed JAX.

Flax, optax and Orbax use JAX's private modules, so a new JAX can break them, with an error that names neither.
"""

import contextlib
import traceback
from collections.abc import Iterator

from fluximport.errors import FluxImportError

# As in pyproject.toml, which says why a version is left out.
JAX_REQUIREMENT = "jax>=0.10.2,!=0.12.2"
_DISTRIBUTIONS = {"flax": "flax", "optax": "optax", "orbax": "orbax-checkpoint", "jaxlib": "jaxlib", "jax": "jaxlib"}


class DependencyError(FluxImportError, ImportError):
    """A library that this call needs is absent, or does not work with the installed JAX."""


@contextlib.contextmanager
def explaining_imports() -> Iterator[None]:
    """Put this around an import. If one of JAX's libraries fails, the error gives the versions and the remedy."""
    try:
        yield
    except DependencyError:
        raise
    except Exception as error:
        package = _failed_package(error)
        if package is None:
            raise
        distribution = _DISTRIBUTIONS[package]
        raise DependencyError(
            f"{_with_version(distribution)} cannot be imported with {_with_version('jax')} "
            f"({type(error).__name__}: {error}). To get versions that work together, run: "
            f'python -m pip install --upgrade "{JAX_REQUIREMENT}" {distribution}'
        ) from error


def _failed_package(error: Exception) -> str | None:
    """The outermost of those libraries whose import was under way, or None if the fault lies elsewhere."""
    modules: list[str] = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if isinstance(error, ModuleNotFoundError) and error.name:
        modules.append(error.name)
    for module in modules:
        package = module.partition(".")[0]
        if package in _DISTRIBUTIONS:
            return package
    return None


def _with_version(distribution: str) -> str:
    # This module is slow to import, and only an error needs it.
    from importlib import metadata

    try:
        return f"{distribution} {metadata.version(distribution)}"
    except metadata.PackageNotFoundError:
        return f"{distribution} (not installed)"
