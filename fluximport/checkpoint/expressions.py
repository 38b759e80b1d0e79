"""Regular expressions from a config file, run under a time limit.

One such as `(.*)*x` takes a backtracking matcher years on an ordinary name, and Python's `re` cannot be stopped. The
`regex` package has the same syntax and takes a timeout.
"""

import math
import re
import time

import regex

from fluximport.formats.reading import Refusal

# Real configs need milliseconds. The limits count the processor's time, so a busy machine does not trip them.
_MATCH_SECONDS = 2.0
_TOTAL_SECONDS = 5.0
# Compiling has no timeout. It writes out every counted repeat, so nested ones multiply.
_LONGEST_UNROLLED = 1_000_000
_COUNTED_REPEAT = re.compile(r"\{\s*([0-9][0-9\s]*)")


class Expressions:
    """The expressions under one key of a config. `where` names that key in a refusal."""

    def __init__(self, where: str, texts: list[str]) -> None:
        self._where = where
        self._seconds_left = _TOTAL_SECONDS
        self._compiled = []
        for text in texts:
            start = time.thread_time()
            self._compiled.append(self._compile(text))
            self._spend(time.thread_time() - start)

    def first_match(self, name: str) -> int | None:
        """The index of the first expression that matches the start of `name`."""
        for index, expression in enumerate(self._compiled):
            start = time.thread_time()
            try:
                is_match = expression.match(name, timeout=_MATCH_SECONDS) is not None
            except (TimeoutError, MemoryError):
                raise self._refusal(f"{expression.pattern!r}, which takes too long to match {name}") from None
            self._spend(time.thread_time() - start)
            if is_match:
                return index
        return None

    def _compile(self, text: str) -> "regex.Pattern[str]":
        try:
            counts = [max(1, int("".join(digits.split()))) for digits in _COUNTED_REPEAT.findall(text)]
            if len(text) > _LONGEST_UNROLLED or len(text) * math.prod(counts) > _LONGEST_UNROLLED:
                raise self._refusal(f"{text!r}, which is too long or repeats too much")
            return regex.compile(text, regex.VERSION0)
        except (regex.error, ValueError, KeyError, OverflowError) as error:
            raise Refusal(f"{self._where} holds a bad regular expression, {text!r} ({error})") from None

    def _spend(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise self._refusal("regular expressions that together take too long")

    def _refusal(self, what: str) -> Refusal:
        return Refusal(f"{self._where} holds {what}. Write it more simply, or list the names in full.")
