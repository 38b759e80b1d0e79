"""Where in the checkpoint the axes of a leaf come from."""

from collections.abc import Iterator
from functools import cached_property

from fluximport.rules.engine.matching import Leaf
from fluximport.rules.layers.custom import CustomConversion
from fluximport.rules.layers.kind import Layer
from fluximport.rules.model import Model, Slot
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.layout import Layout
from fluximport.rules.tensor_edit import Edited
from fluximport.rules.uses import Use
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import constant

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)


class Origin:
    """A leaf, as the members that are stacked to make it. A leaf that is no stack is its own one member."""

    def __init__(self, leaf: Leaf, slot: Slot, model: Model) -> None:
        self.leaf, self.slot, self.model = leaf, slot, model
        self.first = leaf.value
        """The first member, which stands for all."""
        self.axes = list(range(len(slot.shape)))
        """The leaf's axis for each axis of a member."""
        self.stacked: list[int] = []
        """The leaf's axis for each stack, from the outermost in."""
        while isinstance(stack := self.first.operation, Stack):
            self.stacked.append(self.axes.pop(stack.axis))
            self.first = self.first.inputs[0]
        self.entry = next(entries_in(self.first))
        """The first tensor of the edited state dict behind the first member."""

    @property
    def use(self) -> Use | None:
        """None where the data flow is unknown. Asking may trace the model."""
        return self.model.flow.uses.get(self.slot) if self.model.flow else None

    @property
    def layer(self) -> Layer | None:
        return self.model.layers.get(self.leaf.keys[:-1])

    @property
    def tensor(self) -> str:
        """The entry's name within its PyTorch module."""
        return split_name(self.entry)[1]

    @cached_property
    def modules(self) -> list[str]:
        """The PyTorch modules behind all the members."""
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.leaf.value.entries()))

    @cached_property
    def operations(self) -> list[Operation]:
        """Those that lead from the entry to the member."""
        return list(self.first.operations())[len(list(self.entry.operations())) :]

    @property
    def is_custom(self) -> bool:
        """Whether `fx.layer` or `fx.param` claimed it."""
        return self.leaf.rule is not None and isinstance(self.leaf.rule.convert, CustomConversion)

    @property
    def is_edited(self) -> bool:
        return any(isinstance(operation, Edited) for operation in self.entry.operations())

    @property
    def is_laid_out_by_hand(self) -> bool:
        """Whether the user has written steps or a layout for it."""
        if self.is_edited or self.leaf.rule is None:
            return self.is_edited
        return any(self.is_custom or isinstance(operation, Layout) for operation in self.operations)

    @property
    def is_confirmed(self) -> bool:
        """Whether a rule does for this one layer just what inference would, which says that its layout is meant."""
        rule = self.leaf.rule
        return rule is not None and rule.pattern.is_literal and rule.to is None and self.layer is not None

    @property
    def is_lenient(self) -> bool:
        return self.model.flow is None or self.model.flow.is_lenient

    @cached_property
    def places(self) -> list[int] | None:
        """The leaf's axis for each axis of the entry, if the axes are at most permuted."""
        sizes = _PRIMES[: len(self.entry.shape)]
        probe = constant(0, sizes, self.entry.tensor.dtype)
        try:
            for operation in self.operations:
                probe = operation.forward([probe])
        except (Mismatch, ValueError, IndexError):
            return None
        if sorted(probe.shape) != list(sizes) or len(sizes) != len(self.axes):
            return None
        places = [self.axes[probe.shape.index(size)] for size in sizes]
        return places if tuple(self.slot.shape[axis] for axis in places) == self.entry.shape else None


def entries_in(value: Value) -> Iterator[Value]:
    if value.name is not None:
        yield value
    else:
        for part in value.inputs:
            yield from entries_in(part)


def split_name(entry: Value) -> tuple[str, str]:
    """An entry's module, and its name within that."""
    module, _, tensor = entry.entries()[0].rpartition(".")
    return module, tensor
