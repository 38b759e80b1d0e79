"""Finding names by pattern and patterns by name, so that many rules on many tensors cost their sum.

The name `blocks.3.fc` has the keys `.blocks`, `.blocks.3`, `.blocks.3.fc`, `blocks`, `3` and `fc`. The pattern
`blocks.{i}.fc` has `.blocks`, `blocks` and `fc`. A name has every key of a pattern that matches it, so only the names
under the pattern's rarest key need to be tried.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from fluximport.patterns import Pattern, is_plain

# Trying every pair is cheaper than an index, up to this many patterns.
_FEW_PATTERNS = 8


def _keys(segments: Sequence[str]) -> list[str]:
    """Each literal segment, and each run of them from the start."""
    leading = itertools.takewhile(lambda segment: segment and is_plain(segment), segments)
    runs = itertools.accumulate(f".{segment}" for segment in leading)
    return [*runs, *(segment for segment in segments if segment and is_plain(segment))]


def _name_keys(name: str) -> list[str]:
    segments = name.split(".")
    return [*itertools.accumulate(f".{segment}" for segment in segments), *segments]


class NameIndex:
    """Names in the order that they were added."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)
        self._by_key: dict[str, dict[str, None]] | None = None
        self._searches = 0

    def add(self, name: str) -> None:
        self.names[name] = None
        if self._by_key is not None:
            # `split` and `concat` know `in_proj_weight` as `in_proj` too.
            for key in {*_name_keys(name), *_name_keys(name.rpartition("_")[0])}:
                self._by_key.setdefault(key, {})[name] = None

    def candidates(self, pattern: Pattern) -> Collection[str]:
        """Some of the names, among them all that the pattern matches, whole or at their start."""
        self._searches += 1
        if self._searches <= _FEW_PATTERNS:
            return self.names
        if self._by_key is None:
            self._by_key = {}
            for name in list(self.names):
                self.add(name)
        return min((self._by_key.get(key, {}) for key in _keys(pattern.text.split("."))), key=len, default=self.names)


class PatternIndex:
    """Patterns, each filed under its rarest key."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._always: list[int] = []
        self._by_key: dict[str, list[int]] = {}
        keys = [_keys(pattern.text.split(".")) if len(patterns) > _FEW_PATTERNS else [] for pattern in patterns]
        counts = Counter(key for own in keys for key in own)
        for at, own in enumerate(keys):
            if own:
                rarest = min(own, key=counts.__getitem__)
                self._by_key.setdefault(rarest, []).append(at)
            else:
                self._always.append(at)

    def candidates(self, name: str) -> Sequence[int]:
        """The positions, in order, of some patterns, among them all that match `name` or its start."""
        if not self._by_key:
            return self._always
        return sorted({*self._always, *(at for key in _name_keys(name) for at in self._by_key.get(key, ()))})
