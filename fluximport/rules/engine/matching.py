"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from fluximport.errors import Problem, UnsuitedCause
from fluximport.rules.edits import StateDict
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.model import Model, Path, Slot
from fluximport.rules.moves import Moves, Positions
from fluximport.rules.rule import Rule
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor

if TYPE_CHECKING:
    from fluximport.checkpoint.adapters.merged import AdaptedWeight
    from fluximport.checkpoint.quantized.kept import KeptWeight

# The caller's options decide whether these stop an import.
_TOLERABLE = {"unused", "missing", "unmatched_rule"}


def leaf_problem(path: str, cause: UnsuitedCause, **facts: object) -> Problem:
    """A leaf cannot be made or exported. `diagnostics/reasons.py` has the words for each cause."""
    return Problem("unsuited_leaf", target=path, facts={"cause": cause, **facts})


class LeafRefusal(Exception):
    """Ends the work on one leaf. The stage that catches it reports the problem, and goes on to the next."""

    def __init__(self, path: str, cause: UnsuitedCause, **facts: object) -> None:
        super().__init__(path, cause)
        self.problem = leaf_problem(path, cause, **facts)


@contextmanager
def refusing(path: str, cause: UnsuitedCause) -> Iterator[None]:
    """Turn a `Mismatch` into the refusal of a leaf, with its text as the fact `detail`."""
    try:
        yield
    except Mismatch as mismatch:
        raise LeafRefusal(path, cause, detail=str(mismatch)) from mismatch


@dataclass(frozen=True, eq=False)
class Request:
    """A checkpoint's tensors, the rules, and the model that they are to fill."""

    tensors: Mapping[str, LazyTensor]
    rules: Sequence[Rule]
    model: Model | None = None
    infer: bool = False
    ties: Mapping[str, str] = field(default_factory=dict)
    """For each tied name that the file dropped, the name that it kept."""
    packed: Callable[[], Mapping[str, Sequence[str]]] = dict
    """Gives the tensors that make up each quantized weight in the file's config, the codes first."""
    quantized: Mapping[str, "KeptWeight"] = field(default_factory=dict)
    """The same weights as codes and scales, where a rule asks for those."""
    factors: Mapping[str, "AdaptedWeight"] = field(default_factory=dict)
    """For each weight that an adapter is merged into, the base and the factors."""
    is_channels_last: bool = False
    """Whether every convolution in the file is `[out, *window, in]`, as in the files that MLX writes."""

    @cached_property
    def moves(self) -> Moves:
        return Moves(self.rules)

    @cached_property
    def layer_rules(self) -> list[LayerRule]:
        return [rule for rule in self.rules if isinstance(rule, LayerRule)]

    @cached_property
    def mixed_layouts(self) -> bool:
        return any(rule.mixes_layouts for rule in self.rules)


class Leaf(NamedTuple):
    """One leaf of the result, and the value that fills it."""

    path: str
    keys: Path
    slot: Slot | None
    value: Value
    rule: LayerRule | None
    """The rule that claimed it, or None if any part of it was inferred."""
    twins: Sequence[Value] = ()
    """What the file holds for the other paths of a shared parameter."""
    positions: Positions = ()
    """For a stacked leaf, those of its first entry, from the innermost stack out."""
    is_codes: bool = False
    codes_path: str | None = None
    """For a leaf of scales, the path of the leaf of codes that they scale."""

    @property
    def inferred(self) -> bool:
        return self.rule is None


@dataclass(frozen=True, eq=False)
class Matching:
    """A checkpoint's tensors paired with a model's leaves, and whatever is wrong with that."""

    request: Request
    state: StateDict
    leaves: Sequence[Leaf]
    must_agree: Sequence[tuple[Value, Value]]
    """Pairs of values that stand for one parameter, so that loading must find them equal."""
    unused: Sequence[str]
    missing: Sequence[Slot]
    unmatched_rules: Sequence[Rule]
    unplaced: Mapping[str, str]
    """For each entry that was claimed for a path that the model lacks, that path."""
    problems: Sequence[Problem]

    @property
    def tensors(self) -> Mapping[str, LazyTensor]:
        return self.request.tensors

    @property
    def errors(self) -> list[Problem]:
        """The problems that no option excuses."""
        return [problem for problem in self.problems if problem.kind not in _TOLERABLE]

    def destination(self, name: str) -> str:
        """The path that an unused entry was bound for."""
        return self.unplaced.get(name) or self.request.moves.follow(name).path

    def embeddings(self) -> list[Leaf]:
        """The leaves that are embedding tables."""
        layers = self.request.model.layers if self.request.model else {}
        return [
            leaf
            for leaf in self.leaves
            if leaf.keys[-1] == "embedding" or ((layer := layers.get(leaf.keys[:-1])) and layer.is_embedding)
        ]

    def tied_groups(self) -> list[list[str]]:
        """The checkpoint's names in groups that are one tensor: the same view of the file, or declared tied."""
        groups: dict[Hashable, list[str]] = {}
        for name, tensor in self.tensors.items():
            groups.setdefault(tensor.identity, []).append(name)
        group_of = {name: group for group in groups.values() for name in group}
        for name, source in self.state.ties:
            first, second = group_of.get(name), group_of.get(source)
            if first and second and first is not second and self.tensors[name].shape == self.tensors[source].shape:
                first += second
                group_of.update(dict.fromkeys(second, first))
                second.clear()
        return [group for group in groups.values() if group]
