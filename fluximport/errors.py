"""The exceptions that fluximport raises."""


class FluxImportError(Exception):
    """The base of every error that fluximport raises about a file, a rule or a model."""


class CheckpointError(FluxImportError):
    """A file cannot be read or written. The message gives its path and the cause."""


class RuleError(FluxImportError):
    """A checkpoint does not map onto a model. The message lists every problem, each with its likely fix."""
