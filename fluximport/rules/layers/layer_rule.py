"""The second stage: how a layer rule takes a module's tensors and says where they go."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fluximport.rules.model import Layer, Model
from fluximport.rules.moves import Move, Positions, dotted, follow
from fluximport.rules.patterns import Captures, Pattern, Template, join
from fluximport.rules.problems import Problems
from fluximport.rules.rule import Rule
from fluximport.rules.values import Misfit, Value
from fluximport.text import format_shape


class Claim(NamedTuple):
    path: str
    value: Value
    collection: str = "params"


@dataclass
class Scope:
    """The tensors that are on offer, and the model as it looks from before the moves."""

    values: dict[str, Value]
    taken: set[str]
    model: Model | None
    problems: Problems
    moves: Sequence[Move] = ()
    positions: Positions = ()

    def layer_at(self, path: str) -> Layer | None:
        return self.model.layer_at(follow(path, self.moves)[0]) if self.model else None

    def shape_at(self, path: str) -> tuple[int, ...] | None:
        """The shape that the model expects of one tensor, before any stacking."""
        moved, positions = follow(path, self.moves)
        slots = self.model.slots_at(moved) if self.model else []
        if len(slots) != 1:
            return None
        shape = list(slots[0][0].shape)
        for position in reversed(self.positions + positions):
            if not -len(shape) <= position.axis < len(shape):
                return None
            del shape[position.axis]
        return tuple(shape)


class Module:
    """One PyTorch module that a rule has matched."""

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
        name = join(self.name, tensor)
        if name in self.scope.taken or name not in self.scope.values:
            return None
        self.scope.taken.add(name)
        self.took.append(name)
        return self.scope.values[name]


Conversion = Callable[[Module], Iterable[Claim]]


class LayerRule(Rule):
    def __init__(
        self,
        call: str,
        pattern: str,
        to: str | None,
        convert: Conversion,
        *,
        fields: Collection[str] = (),
        matches_tensors: bool = False,
        mixes_layouts: bool = False,
    ) -> None:
        super().__init__(call, pattern)
        self.pattern = Pattern(pattern)
        self.to = None if to is None else Template(dotted(to), self.pattern, fields)
        self.convert = convert
        self.matches_tensors = matches_tensors
        self.mixes_layouts = mixes_layouts


def require_rank(value: Value, fits: bool, wanted: str) -> None:
    if fits:
        return
    rank = len(value.shape)
    likely = {0: "fx.param", 1: "fx.norm", 2: "fx.linear or fx.embedding"}.get(rank, "fx.conv or fx.patch_embed")
    raise Misfit(
        f"{value.entries()[0]} has rank {rank}, shape {format_shape(value.shape)}, and the rule needs {wanted}. "
        f"Claim it with an earlier rule (perhaps {likely}), or narrow the pattern."
    )
