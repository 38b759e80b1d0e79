"""Wording shared by messages and tables."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def string_literal(text: str) -> str:
    """Python source for a name from a file, in double quotes where it needs no escape."""
    return f'"{text}"' if text.isprintable() and not set(text) & set("\"'\\") else ascii(text)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_shape(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def listing(names: Sequence[str], limit: int = 8) -> str:
    """Join names for a message, and count those past `limit`."""
    shown = ", ".join(printable(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
