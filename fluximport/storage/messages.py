"""Messages about a file."""

from fluximport.errors import CheckpointError
from fluximport.text import printable

_LONGEST_MESSAGE = 2000


def about(name: str, cause: object) -> str:
    """A message about a file, safe to print whatever the file put in it."""
    text = f"{name}: {cause}"
    return printable(text if len(text) <= _LONGEST_MESSAGE else f"{text[:1000]} ... {text[-1000:]}")


def closed_error(name: str) -> CheckpointError:
    cause = "the checkpoint is closed. Read its tensors inside the `with` block, or use read_state_dict."
    return CheckpointError(about(name, cause))


def changed_error(name: str) -> CheckpointError:
    return CheckpointError(about(name, "the file changed after it was opened. Open it again."))
