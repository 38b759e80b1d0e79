"""Where in the checkpoint the axes of a leaf come from, and what a check says when it doubts their order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fluximport.errors import LayoutCause, Problem
from fluximport.rules.calls import Call
from fluximport.rules.edits import EditMark
from fluximport.rules.engine.matching import Leaf
from fluximport.rules.layers.custom import CustomConversion
from fluximport.rules.layers.layer_rule import Conversion
from fluximport.rules.layers.linear import LinearConversion
from fluximport.rules.model import LayerTraits, Model
from fluximport.rules.moves import Move
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.step import Step
from fluximport.rules.uses import Use
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import constant

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)


class Origin:
    """A leaf, traced back to its tensor in the edited state dict, which is called its entry.

    A stacked leaf has one member for each block, and the first stands for all. Any other leaf is its own one member.
    """

    def __init__(self, leaf: Leaf, model: Model | None) -> None:
        self.leaf = leaf
        self._model = model
        self.member = leaf.value
        self.axes = list(range(len(leaf.value.shape)))
        """The leaf's axis for each axis of a member."""
        self.stacked: list[int] = []
        """The leaf's axis for each stack, starting with that of the last `fx.stack`."""
        while isinstance(stack := self.member.operation, Stack):
            self.stacked.append(self.axes.pop(stack.axis))
            self.member = self.member.inputs[0]
        self.entry = next(entries_in(self.member))
        self.module, self.tensor = split_name(self.entry)
        self.needed_flow = False
        """Whether a check has asked for `use`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.value.shape

    @property
    def stack_rules(self) -> list[Move]:
        """The rule behind each of `stacked`."""
        return [position.rule for position in reversed(self.leaf.positions)][: len(self.stacked)]

    @property
    def use(self) -> Use | None:
        """How the model uses the leaf, or None if that is unknown or needs no check. Asking may trace the model."""
        if self._model is None or self._model.flow is None or self.leaf.slot is None or self.is_confirmed:
            return None
        self.needed_flow = True
        return self._model.flow.uses.get(self.leaf.slot)

    @property
    def layer(self) -> LayerTraits | None:
        """The stock layer that holds the leaf, if it is in one."""
        return self._model.layers.get(self.leaf.keys[:-1]) if self._model else None

    @property
    def conversion(self) -> Conversion | None:
        """What the written rule does. It is None for a leaf that was inferred."""
        return self.leaf.rule.convert if self.leaf.rule else None

    @property
    def is_custom(self) -> bool:
        """Whether `fx.layer` or `fx.param` claimed the entry."""
        return isinstance(self.conversion, CustomConversion)

    @property
    def has_layout(self) -> bool:
        """Whether an `fx.linear` with a `layout=` claimed the entry."""
        return isinstance(self.conversion, LinearConversion) and self.conversion.layout is not None

    def may_be(self, kind: type[Conversion]) -> bool:
        """Whether the entry may be of this kind of layer, since no rule says that it is of another."""
        return self.leaf.inferred or self.is_custom or isinstance(self.conversion, kind)

    @property
    def is_declared_in_out(self) -> bool:
        """Whether a rule says `stored="in_out"` of the entry."""
        return self.entry.in_out or (self.leaf.rule is not None and self.leaf.rule.mixes_layouts)

    @cached_property
    def modules(self) -> list[str]:
        """The PyTorch modules behind all the members."""
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.leaf.value.entries()))

    @property
    def tensors(self) -> list[str]:
        """The names, within their modules, of the entries behind one member."""
        return [split_name(entry)[1] for entry in entries_in(self.member)]

    @cached_property
    def operations(self) -> list[Operation]:
        """The operations that lead from the entry to the member."""
        before_entry = len(list(self.entry.operations()))
        return list(self.member.operations())[before_entry:]

    @cached_property
    def edits(self) -> list[EditMark]:
        return [operation for operation in self.entry.operations() if isinstance(operation, EditMark)]

    @property
    def edit_steps(self) -> list[Step]:
        return [step for edit in self.edits for step in edit.steps]

    @cached_property
    def _written_steps(self) -> list[Step]:
        """The steps that the user wrote for the entry, a `layout=` included."""
        if not (self.is_custom or self.has_layout):
            return self.edit_steps
        return self.edit_steps + [operation for operation in self.operations if isinstance(operation, Step)]

    @property
    def is_confirmed(self) -> bool:
        """Whether an `fx.edit` with no steps says that the entry is right as it is."""
        return any(not edit.steps for edit in self.edits)

    @property
    def states_axes(self) -> bool:
        """Whether a rule says which axis goes where."""
        return self.is_confirmed or any(step.moves_axes for step in self._written_steps)

    @property
    def states_order(self) -> bool:
        """Whether a rule gives the order of the elements along the axes, of which a transpose says nothing."""
        return self.is_confirmed or any(step.moves_elements for step in self._written_steps)

    @cached_property
    def places(self) -> list[int] | None:
        """The leaf's axis for each axis of the entry, if the axes are at most permuted."""
        order = permutation(self.operations, self.entry)
        if order is None or len(order) != len(self.axes):
            return None
        places = [self.axes[axis] for axis in order]
        return places if tuple(self.shape[axis] for axis in places) == self.entry.shape else None


def permutation(operations: Iterable[Operation], like: Value) -> list[int] | None:
    """Where each axis of a tensor like this one ends up, or None if the operations do more than permute axes."""
    # A probe whose sizes all differ shows where its axes went.
    sizes = _PRIMES[: len(like.shape)]
    probe = constant(0, sizes, like.tensor.dtype)
    for operation in operations:
        if not isinstance(operation, Step):
            return None
        if not operation.moves_axes:
            continue
        try:
            probe = operation.do(probe)
        except Mismatch:
            return None
    if sorted(probe.shape) != list(sizes):
        return None
    return [probe.shape.index(size) for size in sizes]


def entries_in(value: Value) -> Iterator[Value]:
    """The tensors of the edited state dict that a value is made from."""
    if value.name is not None:
        yield value
    else:
        for part in value.inputs:
            yield from entries_in(part)


def split_name(entry: Value) -> tuple[str, str]:
    """An entry's module, and its name within that."""
    module, _, tensor = entry.entries()[0].rpartition(".")
    return module, tensor


def edit_with(steps: Mapping[str, Sequence[Call]]) -> Call:
    """An `fx.edit` with these steps for each tensor, less the name of its module."""
    return Call.of("edit", steps)


def as_it_is(tensors: Iterable[str]) -> Call:
    """The rule that confirms the order of these tensors, less the name of its module."""
    return edit_with({tensor: [] for tensor in tensors})


@dataclass(frozen=True)
class Doubt:
    """Why a module's tensors may be in the wrong order, and the rule for either answer, less the module's name."""

    origin: Origin
    cause: LayoutCause
    tensors: Sequence[str]
    fix: Call | None
    """The rule that mends the order, if there is one."""
    otherwise: Call
    """The rule for when the order is right."""
    facts: Mapping[str, Any] = field(default_factory=dict)

    def problem(self, modules: Sequence[str], pattern: str) -> Problem:
        """The problem for these modules, whose rules name them by `pattern`."""
        facts = {"cause": self.cause, "modules": tuple(modules), "tensors": tuple(self.tensors), **self.facts}
        if self.fix is not None:
            facts["fix"] = self.fix.named(pattern)
        facts["otherwise"] = self.otherwise.named(pattern)
        facts["is_edited"] = bool(self.origin.edits)
        return Problem("layout", modules[0], self.origin.leaf.path, facts)
