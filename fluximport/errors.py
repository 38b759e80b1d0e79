"""The exceptions and warnings that fluximport raises."""

import inspect
import warnings


class FluxImportError(Exception):
    """The base of every error that fluximport raises about a file, a rule or a model."""


class CheckpointError(FluxImportError):
    """A file cannot be read or written. The message gives its path and the cause."""


class RuleError(FluxImportError):
    """A checkpoint does not map onto a model. The message lists every problem, each with its likely fix."""


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the caller's line, however deep in the package it arose."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fluximport."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
