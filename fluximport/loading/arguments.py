"""Checks on the arguments that the entry points share."""

import inspect
from typing import Any, Literal, get_args

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.errors import CheckpointError, RuleError

Unused = Literal["error", "warn", "ignore"]
Missing = Literal["error", "keep"]


def check_choices(unused: Unused, missing: Missing) -> None:
    for option, value, choices in (
        ("unused", unused, get_args(Unused)),
        ("missing", missing, get_args(Missing)),
    ):
        if value not in choices:
            raise RuleError(f"{option}= is one of {', '.join(map(repr, choices))}, not {value!r}")


def check_byte_count(option: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise RuleError(f"{option}= is a positive whole number of bytes, such as 2 * 10**9, not {value!r}")


def checked_reading_options(options: dict[str, Any]) -> dict[str, Any]:
    known = list(inspect.signature(open_checkpoint).parameters)[1:]
    for name in options.keys() - known:
        advice = " For strict=False, pass unused='ignore' and missing='keep' to an import." if name == "strict" else ""
        raise TypeError(
            f"{name}= is not an option of this function, nor a reading option ({', '.join(known)}).{advice}"
        )
    return options


def require_weights(checkpoint: Checkpoint) -> None:
    if not checkpoint:
        raise CheckpointError(f"{checkpoint.source}: it holds no weights. `fluximport inspect --raw` lists it all.")
