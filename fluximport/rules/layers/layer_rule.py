"""How a layer rule takes a module's tensors, and says where they and the module's outputs go.

`linear("h.{i}.fc", to="blocks.{i}.dense")` is a `LayerRule` with a `LinearConversion`. The engine hands the conversion
each `TorchModule` that the pattern matches, such as `h.0.fc`. The conversion takes `weight` and `bias` from it, and
gives a `Claim` for `blocks.0.dense.kernel` and one for `blocks.0.dense.bias`.

Comparing traces has no tensors to go by. There the conversion names the `Twin` of each recorded PyTorch layer, which
is the JAX module that gives the same outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.patterns import Captures, Pattern, Template, join
from fluximport.rules.calls import Call
from fluximport.rules.model import LayerTraits, Model
from fluximport.rules.moves import Moves, Positions, dotted, entry_shape
from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step, fitted
from fluximport.rules.values import Mismatch, Value
from fluximport.text import format_shape

LeafNames = str | Sequence[str] | None


class Claim(NamedTuple):
    """A value, and the dotted path of the leaf that it is bound for."""

    path: str
    value: Value
    collection: str = "params"


@dataclass
class Scope:
    """The tensors that are on offer, and the model as it looks from before the moves."""

    values: Mapping[str, Value]
    model: Model | None = None
    moves: Moves = field(default_factory=Moves)
    positions: Positions = ()
    taken: set[str] = field(default_factory=set)

    def layer_at(self, path: str) -> LayerTraits | None:
        return self.model.layer_at(self.moves.follow(path).path) if self.model else None

    def shape_at(self, path: str) -> tuple[int, ...] | None:
        """The shape that the model expects of one tensor, before any stacking."""
        if self.model is None:
            return None
        moved = self.moves.follow(path)
        if len(slots := self.model.slots_at(moved.path)) != 1:
            return None
        slot, _ = slots[0]
        positions = self.positions + moved.positions
        return entry_shape(slot.shape, positions) if positions else slot.shape

    def size_at(self, path: str) -> int | None:
        return None if (shape := self.shape_at(path)) is None else math.prod(shape)


class TorchModule:
    """One PyTorch module that a rule has matched."""

    __slots__ = ("captures", "name", "scope", "to", "took")

    def __init__(self, scope: Scope, name: str, to: Template | None = None, captures: Captures | None = None) -> None:
        self.scope = scope
        self.name = name
        self.to = to
        self.captures = captures or {}
        self.took: list[str] = []

    def target(self, leaf: str = "", **fields: str) -> str:
        return join(self.name if self.to is None else self.to.fill({**self.captures, **fields}), leaf)

    def peek(self, tensor: str) -> Value | None:
        """One of the module's tensors, whether or not an earlier rule took it."""
        return self.scope.values.get(join(self.name, tensor))

    def take(self, tensor: str) -> Value | None:
        """One of the module's tensors, unless it is absent or an earlier rule took it."""
        name, taken = join(self.name, tensor), self.scope.taken
        if name in taken or (value := self.scope.values.get(name)) is None:
            return None
        taken.add(name)
        self.took.append(name)
        return value

    def weight_and_bias(self) -> tuple[Value | None, Value | None]:
        """Take both, as far as they are unclaimed. A module with no weight is not that kind of layer."""
        if (weight := self.take("weight")) is None and self.peek("weight") is None:
            return None, None
        return weight, self.take("bias")

    def claim(self, leaf: str, value: Value, *steps: Step) -> Claim:
        """The value after the steps, bound for a leaf, whose shape gives the sizes that they leave out."""
        path = self.target(leaf)
        for step in steps:
            if step.needs_model:
                return Claim(path, value.then(*fitted(steps, value.tensor, self.scope.shape_at(path))))
        return Claim(path, value.then(*steps) if steps else value)


class TracedLayer(NamedTuple):
    """A layer of a PyTorch trace, which has no tensors to go by."""

    name: str
    torch_class: str
    features: NDArray[Any]
    """A number for each of its output features."""


class Twin(NamedTuple):
    """A JAX module that gives these features of a traced layer."""

    path: str
    features: NDArray[Any]
    is_sure: bool = True
    """False if steps of the user's own may have changed the outputs."""


class OtherTrace(Protocol):
    """The JAX model's trace, by paths from before the moves."""

    def holds(self, path: str) -> bool:
        """Whether a module at or below `path` was called."""

    def module_class(self, path: str) -> str | None:
        """The class's name of the module at `path`, if that was called."""

    def output_shapes(self, path: str) -> list[tuple[int, ...]]: ...


class Conversion(ABC):
    """What a layer rule does to each module that it matches. Each subclass is a frozen dataclass of its options."""

    needs_weight: ClassVar[bool] = False
    """Whether it passes over every module that has no `weight`, so that the engine need not offer those."""
    is_inferred: ClassVar[bool] = True
    """Whether inference does the same to a layer of its kind."""
    matches_tensors: ClassVar[bool] = False
    """Whether its rule's pattern names single tensors, and not modules."""
    target_fields: ClassVar[Collection[str]] = ()
    """What `to=` may use besides the pattern's captures."""

    @abstractmethod
    def __call__(self, module: TorchModule) -> Iterable[Claim]:
        """Take the module's tensors, and say which leaves they become."""

    @abstractmethod
    def rule_call(self, name: str, to: str | None) -> Call:
        """The call that makes a rule with this conversion."""

    @property
    def mixes_layouts(self) -> bool:
        """Whether it takes weights that are stored as [in, out]."""
        return False

    def leaves(self) -> Mapping[str, str]:
        """The leaf that each tensor becomes, for those that become one leaf."""
        return {}

    def steps(self, tensor: str) -> Sequence[Step]:
        """The steps that the user wrote for one of `leaves`."""
        return ()

    def twins(self, rule: "LayerRule", layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        """Where the layer's outputs are in JAX, or None if the rule would pass over the layer."""
        # These PyTorch layers have no tensor called `weight`.
        if layer.torch_class in ("LSTM", "GRU", "RNN", "MultiheadAttention") or rule.pattern.match(layer.name) is None:
            return None
        return [Twin(rule.target(layer.name), layer.features)]

    def container_twin(self, rule: "LayerRule", name: str) -> str | None:
        """The JAX module for a PyTorch module whose layers the rule takes together."""
        return None


@dataclass(frozen=True, repr=False)
class LayerRule(Rule):
    """A rule that claims the tensors of the modules that it matches."""

    to: Template | None
    """The path of the JAX module, or None if it is the PyTorch module's."""
    convert: Conversion

    @classmethod
    def of(cls, name: str, to: str | None, convert: Conversion) -> "LayerRule":
        pattern = Pattern(name)
        return cls(pattern, None if to is None else Template(dotted(to), pattern, convert.target_fields), convert)

    @property
    def call(self) -> Call:
        return self.convert.rule_call(self.pattern.text, None if self.to is None else self.to.text)

    @property
    def mixes_layouts(self) -> bool:
        return self.convert.mixes_layouts

    @property
    def matches_tensors(self) -> bool:
        return self.convert.matches_tensors

    @property
    def differs_from_inference(self) -> bool:
        """Whether the rule says more than the kind of layer, so that inference cannot stand in for it."""
        has_steps = any(self.convert.steps(tensor) for tensor in self.convert.leaves())
        return self.to is not None or self.mixes_layouts or has_steps or not self.convert.is_inferred

    def target(self, name: str, **fields: str) -> str:
        """Where a name that the pattern matches goes, before any move."""
        return name if self.to is None else self.to.fill({**(self.pattern.match(name) or {}), **fields})

    def leaf_for(self, entry: str) -> str | None:
        """The path that the rule gives one tensor, if it makes one leaf of it."""
        found = self._split(entry)
        return found and join(self.target(found[0]), self.convert.leaves()[found[1]])

    def steps_for(self, entry: str) -> Sequence[Step]:
        return self.convert.steps(found[1]) if (found := self._split(entry)) else ()

    def _split(self, entry: str) -> tuple[str, str] | None:
        """The module that the rule matches, and the tensor's name in it."""
        for tensor in self.convert.leaves():
            module = entry.removesuffix(tensor).removesuffix(".") if tensor else entry
            if join(module, tensor) == entry and self.pattern.match(module) is not None:
                return module, tensor
        return None


def leaf_names(leaf: LeafNames, default: str) -> tuple[str, str]:
    """The names of the weight's leaf and of the bias's, from a `leaf=` option."""
    if leaf is None:
        return default, "bias"
    names = (leaf, "bias") if isinstance(leaf, str) else leaf
    if not isinstance(names, list | tuple) or len(names) != 2 or not all(isinstance(name, str) for name in names):
        raise RuleError(
            f"leaf= is the name of the weight's leaf, or the names of the weight's and the bias's, not {leaf!r}"
        )
    return dotted(names[0]), dotted(names[1])


def leaf_option(weight: str, bias: str, default: str) -> LeafNames:
    """The shortest `leaf=` that gives these names."""
    if bias != "bias":
        return weight, bias
    return None if weight == default else weight


def require_rank(value: Value, fits: bool, wanted: str) -> None:
    """Refuse a tensor that does not fit its rule, and name the rule that its rank suggests."""
    if fits:
        return
    rank = len(value.shape)
    likely = {0: "fx.param", 1: "fx.norm", 2: "fx.linear or fx.embedding"}.get(rank, "fx.conv or fx.patch_embed")
    raise Mismatch(
        f"{value.entries()[0]} has rank {rank}, shape {format_shape(value.shape)}, and the rule needs {wanted}. "
        f"Claim it with an earlier rule (perhaps {likely}), or narrow the pattern."
    )


def require_bias_fits(weight: Value, bias: Value | None, axis: int, advice: str) -> None:
    """Refuse a bias that is not as long as the weight's output axis."""
    if bias is not None and bias.shape != (weight.shape[axis],):
        raise Mismatch(
            f"the bias {format_shape(bias.shape)} does not fit the weight {format_shape(weight.shape)}. {advice}"
        )
