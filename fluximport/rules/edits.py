"""The state dict that rules edit, and the rules `skip` and `tie`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from fluximport.errors import Problem
from fluximport.patterns import Pattern, Template, join, prefixes, with_spanning_captures
from fluximport.rules.calls import Call
from fluximport.rules.indexes import NameIndex
from fluximport.rules.rule import Rule
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor


class StateDict:
    """The checkpoint's tensors while the rules edit them."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.entries = {name: Value(tensor, name) for name, tensor in tensors.items()}
        self.in_file = dict(self.entries)
        self.ties: list[tuple[str, str]] = []
        self.optional: set[str] = set()
        """Names that a tie added, which no model is obliged to use."""
        self.tied_sources: set[str] = set()
        """The file's tensors behind the ties, which may be on names that an earlier edit made."""
        self._index = NameIndex(self.entries)

    def modules(self) -> dict[str, None]:
        """Every name that has tensors below it, in file order."""
        found: dict[str, None] = {}
        for name in self.entries:
            for prefix in prefixes(name):
                if prefix in found:
                    break
                found[prefix] = None
        return found

    def modules_with(self, tensor: str) -> list[str]:
        """The modules that have a tensor of this name, in the file order of those."""
        ending = f".{tensor}"
        return [name[: -len(ending)] for name in self.entries if name.endswith(ending) or name == tensor]

    def candidates(self, pattern: Pattern) -> list[str]:
        """Some of the entries, among them all that lie at or below a match of the pattern."""
        return [name for name in self._index.candidates(pattern) if name in self.entries]

    def add(self, name: str, value: Value, *, in_out: bool = False) -> None:
        if name in self.entries:
            raise Mismatch(
                f"it makes {name}, which exists already. New names are whole names: "
                "capture what varies, as in 'blocks.{i}.q'."
            )
        self.entries[name] = value.named(name, in_out=in_out)
        self._index.add(name)

    def tie(self, name: str, source: str) -> None:
        self.ties.append((name, source))
        self.tied_sources.update(self.entries[source].sources())
        if name not in self.entries:
            self.add(name, self.entries[source])
            self.optional.add(name)


class SizeInModel(Protocol):
    def __call__(self, entry: str, axis: str = "", /) -> int | None:
        """The size of the leaf that an entry is bound for, or of an axis that its rule's layout names, if known."""


class EditResult(NamedTuple):
    matched: bool
    problems: Sequence[Problem] = ()


class Edit(Rule, ABC):
    @abstractmethod
    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        """Change `state`."""

    def problem(self, source: str, mismatch: Mismatch) -> Problem:
        return Problem("unsuited_rule", source, facts={"rule": repr(self), "reason": str(mismatch)})


class _Skip(Edit):
    def __init__(self, pattern: str) -> None:
        super().__init__(Call.of("skip", pattern), pattern)
        self._pattern = Pattern(pattern)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        names = [name for name in state.candidates(self._pattern) if self._pattern.match_start(name)]
        for name in names:
            del state.entries[name]
        return EditResult(bool(names))


def skip(pattern: str) -> Rule:
    """Leave out a tensor, or a whole subtree. An export copies it from the template."""
    return _Skip(pattern)


class _Tie(Edit):
    def __init__(self, name: str, source: str) -> None:
        super().__init__(Call.of("tie", name, source), source)
        Template(name, Pattern(source))
        name, source = with_spanning_captures(name, source)
        self._ways = [(Pattern(source), Template(name, Pattern(source)))]
        if "*" not in source.replace("**}", "") and set(Pattern(name).captures) == set(Pattern(source).captures):
            self._ways.append((Pattern(name), Template(source, Pattern(name))))

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matched = False
        for is_reverse, (pattern, template) in enumerate(self._ways):
            for source in state.candidates(pattern):
                if found := pattern.match_start(source):
                    matched = True
                    name = join(template.fill(found[0]), found[1])
                    if name != source and not (is_reverse and (name in state.in_file or name in state.entries)):
                        state.tie(name, source)
        return EditResult(matched)


def tie(name: str, source: str) -> Rule:
    """Declare two tensors, or two modules, to be one. Whichever the file lacks is taken from the other.

    Either may capture what the other uses, as in `tie("{m**}.v", "{m}.w")`. The model may use either name, or both.
    If it uses one and the file holds two that differ, that is an error.
    """
    return _Tie(name, source)
