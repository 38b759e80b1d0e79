"""The state dict that rules edit, and the rules `skip`, `tie` and `edit`."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
    """How an edit asks what the later stages will make of an entry."""

    def __call__(self, entry: str, axis: str = "", /) -> int | None:
        """The size of the leaf that an entry is bound for, or of an axis that its rule's layout names, if known."""


class EditResult(NamedTuple):
    """Whether an edit matched anything, and what went wrong."""

    matched: bool
    problems: Sequence[Problem] = ()


class Edit(Rule):
    """A rule that changes the PyTorch state dict, before any layer rule sees it."""

    @abstractmethod
    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        """Change `state`."""

    def problem(self, source: str, mismatch: Mismatch) -> Problem:
        return Problem("unsuited_rule", source, facts={"rule": repr(self), "reason": str(mismatch)})


@dataclass(frozen=True, repr=False)
class _SkipRule(Edit):
    @property
    def call(self) -> Call:
        return Call.of("skip", self.pattern.text)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        names = [name for name in state.candidates(self.pattern) if self.pattern.match_start(name)]
        for name in names:
            del state.entries[name]
        return EditResult(bool(names))


def skip(pattern: str) -> Rule:
    """Leave out a tensor, or a whole subtree. An export copies it from the template.

    Args:
        pattern: A pattern for the tensors, or for modules above them.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> weights = {"attn.mask": np.ones((9, 9)), "attn.gain": np.ones(4)}
        >>> params = fx.import_torch_ckpt(weights, [fx.skip("**.mask"), fx.param("**")])["params"]
        >>> list(params["attn"])
        ['gain']
    """
    return _SkipRule(Pattern(pattern))


@dataclass(frozen=True, repr=False)
class _TieRule(Edit):
    """The pattern matches the source, and `name` gives the name that is tied to it."""

    name: Template
    reverse: tuple[Pattern, Template] | None
    """The same from the name to the source, where the name says enough to give that."""

    @property
    def call(self) -> Call:
        return Call.of("tie", self.name.text, self.pattern.text)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matched = False
        for name, source in _tied_names(state, self.pattern, self.name):
            matched = True
            if name != source:
                state.tie(name, source)
        if self.reverse is not None:
            for absent, present in _tied_names(state, *self.reverse):
                matched = True
                if absent not in state.in_file and absent not in state.entries:
                    state.tie(absent, present)
        return EditResult(matched)


def _tied_names(state: StateDict, pattern: Pattern, template: Template) -> Iterator[tuple[str, str]]:
    """For each entry at or below a match of the pattern: its name under the template, and its own."""
    for entry in state.candidates(pattern):
        if found := pattern.match_start(entry):
            captures, rest = found
            yield join(template.fill(captures), rest), entry


def tie(name: str, source: str) -> Rule:
    """Declare two tensors, or two modules, to be one. Whichever the file lacks is taken from the other.

    The model may use either name, or both. If it uses one and the file holds two that differ, that is an error.
    Ties that safetensors' `save_model` recorded need no rule.

    Args:
        name: The name of one tensor or module, such as a tied head.
        source: A pattern for the other, such as the embedding. Either argument may use what the other captures, as
            in `tie("{m**}.v", "{m}.w")`.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> rules = [fx.tie("head", "wte"), fx.embedding("wte"), fx.linear("head")]
        >>> params = fx.import_torch_ckpt({"wte.weight": np.ones((100, 4))}, rules)["params"]
        >>> params["wte"]["embedding"].shape, params["head"]["kernel"].shape
        ((100, 4), (4, 100))
    """
    # This refuses bad arguments in the words that they were written in.
    Template(name, Pattern(source))
    name, source = with_spanning_captures(name, source)
    pattern = Pattern(source)
    has_unnamed_wildcard = "*" in source.replace("**}", "")
    reverse = None
    if not has_unnamed_wildcard and set(Pattern(name).captures) == set(pattern.captures):
        reverse = Pattern(name), Template(source, Pattern(name))
    return _TieRule(pattern, Template(name, pattern), reverse)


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


@dataclass(frozen=True, repr=False)
class _EditRule(Edit):
    tensors: tuple[tuple[str, tuple[Step, ...]], ...]
    """The name of each tensor within the module, with its steps."""

    @property
    def call(self) -> Call:
        return Call.of("edit", self.pattern.text, {tensor: list(steps) for tensor, steps in self.tensors})

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        steps_by_tensor = dict(self.tensors)
        found: set[str] = set()
        has_unlisted_tensors = False
        problems = []
        for name in state.candidates(self.pattern):
            tensor = self._tensor_named(name)
            if tensor is None:
                has_unlisted_tensors |= self.pattern.match(name.rpartition(".")[0]) is not None
                continue
            found.add(tensor)
            value, steps = state.entries[name], steps_by_tensor[tensor]
            try:
                state.entries[name] = value.then(*steps, EditMark(steps)).named(name, in_out=value.in_out)
            except Mismatch as mismatch:
                problems.append(self.problem(name, mismatch))

        # Steps that reach no tensor leave a weight unedited. Only a name that cannot be a slip for another is passed
        # over, as "bias" is where the modules hold nothing but the edited "weight".
        absent = tuple(tensor for tensor, steps in self.tensors if steps and tensor not in found)
        if absent and (has_unlisted_tensors or not found):
            problems.append(Problem("idle_rule", facts={"rule": repr(self), "tensors": absent}))
        return EditResult(bool(found), problems)

    def _tensor_named(self, name: str) -> str | None:
        """Which of the rule's tensors an entry is, if it lies in a module that the rule matches."""
        for tensor, _ in self.tensors:
            module = name.removesuffix(tensor).removesuffix(".")
            if join(module, tensor) == name and self.pattern.match(module) is not None:
                return tensor
        return None


def edit(name: str, tensors: Mapping[str, Sequence[Step]]) -> Rule:
    """Pass a module's tensors through steps, and leave them under their names for a rule or for inference.

    An empty list of steps tells the layout checks that the tensor is in the right order as it is. Steps that reach no
    tensor are an error. The steps of an edit take no sizes from `like`.

    Args:
        name: A pattern for the PyTorch module.
        tensors: The steps for each of its tensors. A tensor that a module lacks is passed over.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> rules = [fx.edit("norm", {"weight": [fx.offset(1)]}), fx.norm("norm")]
        >>> fx.import_torch_ckpt({"norm.weight": np.zeros(3)}, rules)["params"]["norm"]["scale"].tolist()
        [1.0, 1.0, 1.0]
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(tensor, str) and tensor for tensor in tensors):
        raise RuleError(
            f"{Call.of('edit', name)} takes the steps for each tensor by name, as in {{'weight': [fx.transpose()]}}"
        )
    return _EditRule(Pattern(name), tuple((tensor, checked_steps(steps)) for tensor, steps in tensors.items()))
