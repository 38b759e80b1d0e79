"""The state dict that rules edit, and the rules `skip`, `tie` and `edit`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Pattern, Template, join, prefixes, with_spanning_captures
from fluximport.rules.calls import Call
from fluximport.rules.indexes import NameIndex
from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step, checked_steps
from fluximport.rules.values import Mismatch, Operation, Value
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
        self.derived_from: dict[str, Value] = {}
        """The entries that a `derive` rule took, which another such rule may read too."""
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


class EditMark(Operation):
    """Changes nothing. It follows the steps of an edit, and tells the layout checks that the user wrote those."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps

    def __repr__(self) -> str:
        return "edited"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0]

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [result]


class TensorEdit(Edit):
    def __init__(self, name: str, tensors: Mapping[str, Sequence[Step]]) -> None:
        super().__init__(Call.of("edit", name, tensors), name)
        self._module = Pattern(name)
        self._steps = {tensor: checked_steps(steps) for tensor, steps in tensors.items()}

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        found: set[str] = set()
        has_unlisted_tensors = False
        problems = []
        for name in state.candidates(self._module):
            tensor = self._tensor_named(name)
            if tensor is None:
                has_unlisted_tensors |= self._module.match(name.rpartition(".")[0]) is not None
                continue
            found.add(tensor)
            value, steps = state.entries[name], self._steps[tensor]
            try:
                state.entries[name] = value.then(*steps, EditMark(steps)).named(name, in_out=value.in_out)
            except Mismatch as mismatch:
                problems.append(self.problem(name, mismatch))

        # Steps that reach no tensor leave a weight unedited. Only a name that cannot be a slip for another is passed
        # over, as "bias" is where the modules hold nothing but the edited "weight".
        absent = tuple(tensor for tensor, steps in self._steps.items() if steps and tensor not in found)
        if absent and (has_unlisted_tensors or not found):
            problems.append(Problem("idle_rule", facts={"rule": repr(self), "tensors": absent}))
        return EditResult(bool(found), problems)

    def _tensor_named(self, name: str) -> str | None:
        """Which of the rule's tensors an entry is, if it lies in a module that the rule matches."""
        for tensor in self._steps:
            module = name.removesuffix(tensor).removesuffix(".")
            if join(module, tensor) == name and self._module.match(module) is not None:
                return tensor
        return None


def edit(name: str, tensors: Mapping[str, Sequence[Step]]) -> Rule:
    """Pass a module's tensors through steps, and leave them under their names for a rule or for inference.

    An empty list of steps tells the layout checks that the tensor is in the right order as it is.
    Steps that reach no tensor are an error.

    Args:
        name: A pattern for the PyTorch module.
        tensors: The steps for each of its tensors. A tensor that a module lacks is passed over.

    >>> rule = fx.edit("rnn", {"weight_ih_l0": [fx.rearrange("o (c h w) -> o (h w c)", c=16, h=5)]})
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(tensor, str) and tensor for tensor in tensors):
        raise RuleError(f"edit({name!r}) takes the steps for each tensor by name, as in {{'weight': [fx.transpose()]}}")
    return TensorEdit(name, tensors)
