"""The first stage: rules that edit the PyTorch state dict."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from fluximport.rules.patterns import Pattern, Template, join, prefixes
from fluximport.rules.problems import Problems
from fluximport.rules.rule import Rule, call_text
from fluximport.rules.steps.arithmetic import WeightNorm
from fluximport.rules.values import Misfit, Value
from fluximport.tensors import LazyTensor

WEIGHT_NORM_SPELLINGS = (
    ("weight_v", "weight_g"),
    ("parametrizations.weight.original1", "parametrizations.weight.original0"),
)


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

    def modules(self) -> dict[str, None]:
        """Every name that has tensors below it, in file order."""
        found: dict[str, None] = {}
        for name in self.entries:
            for prefix in prefixes(name):
                if prefix in found:
                    break
                found[prefix] = None
        return found

    def add(self, name: str, value: Value, *, in_out: bool = False) -> None:
        if name in self.entries:
            raise Misfit(
                f"it makes {name}, which exists already. New names are whole names: "
                "capture what varies, as in 'blocks.{i}.q'."
            )
        self.entries[name] = value.named(name, in_out=in_out)

    def tie(self, name: str, source: str) -> None:
        self.ties.append((name, source))
        self.tied_sources.update(self.entries[source].sources())
        if name not in self.entries:
            self.add(name, self.entries[source])
            self.optional.add(name)


class Edit(Rule, ABC):
    @abstractmethod
    def edit(self, state: StateDict, problems: Problems) -> bool:
        """Change `state`, and say whether the rule matched anything."""


class _Skip(Edit):
    def __init__(self, pattern: str) -> None:
        super().__init__(call_text("skip", pattern), pattern)
        self._pattern = Pattern(pattern)

    def edit(self, state: StateDict, problems: Problems) -> bool:
        names = [name for name in state.entries if self._pattern.match_start(name)]
        for name in names:
            del state.entries[name]
        return bool(names)


def skip(pattern: str) -> Rule:
    """Leave out a tensor, or a whole subtree. An export copies it from the template."""
    return _Skip(pattern)


class _Tie(Edit):
    def __init__(self, name: str, source: str) -> None:
        super().__init__(call_text("tie", name, source), source)
        self._ways = [(Pattern(source), Template(name, Pattern(source)))]
        if "*" not in source.replace("**}", "") and set(Pattern(name).captures) == set(Pattern(source).captures):
            self._ways.append((Pattern(name), Template(source, Pattern(name))))

    def edit(self, state: StateDict, problems: Problems) -> bool:
        matched = False
        for is_reverse, (pattern, template) in enumerate(self._ways):
            for source in list(state.entries):
                if found := pattern.match_start(source):
                    matched = True
                    name = join(template.fill(found[0]), found[1])
                    if name != source and not (is_reverse and (name in state.in_file or name in state.entries)):
                        state.tie(name, source)
        return matched


def tie(name: str, source: str) -> Rule:
    """Declare two tensors, or two modules, to be one. Whichever the file lacks is taken from the other.

    The model may use either name, or both. If it uses one and the file holds two that differ, that is an error.
    """
    return _Tie(name, source)


class _WeightNorm(Edit):
    def __init__(self, name: str) -> None:
        super().__init__(call_text("weight_norm", name), name)
        self._pattern = Pattern(name)

    def edit(self, state: StateDict, problems: Problems) -> bool:
        matched = False
        for module, _ in self._pattern.select(state.modules()):
            for spelling in WEIGHT_NORM_SPELLINGS:
                names = [join(module, part) for part in spelling]
                if all(name in state.entries for name in names):
                    matched = True
                    try:
                        state.add(
                            join(module, "weight"),
                            Value.of(WeightNorm(), [state.entries.pop(n) for n in names]),
                        )
                    except Misfit as misfit:
                        problems.misfit(self, module, misfit)
        return matched


def weight_norm(name: str) -> Rule:
    """Merge a module's weight-norm length and direction, in either of PyTorch's spellings, into its `weight`."""
    return _WeightNorm(name)
