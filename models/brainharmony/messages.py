"""Telling the user what was assumed or left out."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

LOGGER = logging.getLogger("brainharmony")


def note(message: str) -> None:
    """State a fact about a correct result. It is logged, so that it is no error where warnings are."""
    LOGGER.warning("%s", printable(message))


def printable(text: str) -> str:
    """The text with its control characters escaped, so that nothing from a file can drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def listing(items: Iterable[object], most: int = 6) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changed = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in changed)
