"""A layout in einops notation, with only the sizes that the leaf's shape cannot supply.

    tensor [32, 48] -> leaf [48, 4, 8]        (n h) i -> i n h                  the leaf gives n and h
    the same, with rotary pairs interleaved   (n two h) i -> i n (h two)        two=2
    the same, for a flat leaf [48, 32]        (n two h) i -> i (n h two)        two=2, h=HEAD / 2

A layout is a list of `Factor`s, each a part of one of the leaf's axes. `before` groups them by the tensor's axes, and
`after` by the leaf's. Of the sizes that must be given, a count such as `two` is the same in every model, and `HEAD`
follows the model. Any other is true of this model only, and `guards.py` makes the rules refuse another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fluximport.dataflow.factors import Factor, Factors, flat, in_leaf_order, regroup, size_of
from fluximport.dataflow.graph import Shape
from fluximport.discovery.recipes import Combined, Layout, Scale, Source
from fluximport.discovery.segments import Segment, indices_of
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.lines import step
from fluximport.discovery.writing.sizes import Size, SizeNames
from fluximport.rules.calls import Call, Expression

_NUMBER_WORDS = {2: "two", 3: "three"}
_OUTPUT_LETTERS = {1: "o", 2: "nh", 3: "gnh", 4: "egnh"}
_MOST_LISTED = 3


class FactorRoles(NamedTuple):
    """A layout's factors in the tensor's order, by what a product does with them. Without one, all are outputs."""

    outputs: list[Factor]
    inputs: list[Factor]
    window: list[Factor]


@dataclass(frozen=True)
class Notation:
    """How one tensor becomes a weight of the model, or one entry of it."""

    weight: ModelWeight
    layout: Layout
    source: Source
    axes: tuple[int, ...]
    """The axes of the leaf that the tensor fills. The others are stacked."""
    size_names: SizeNames
    groups: Factor | None = None
    """The factor that counts the groups of a split, where no other layout may share its name."""
    gives_every_size: bool = False

    # What the layout does.

    @cached_property
    def before(self) -> list[Factors]:
        """The factors of each axis of the tensor."""
        order = [factor for factor in self.layout.order if factor.axis in self.axes]
        groups = regroup(order, self.source.shape)
        if groups is None:
            return [tuple(order)]
        if self.weight.product is None:
            groups = [_without_units(group) for group in groups]
        return [_joined_neighbours(group) for group in groups]

    @cached_property
    def after(self) -> list[Factors]:
        """The factors of each axis of the leaf."""
        factors = in_leaf_order(flat(self.before))
        return [tuple(factor for factor in factors if factor.axis == axis) for axis in self.axes]

    @property
    def shape(self) -> Shape:
        return tuple(self.weight.shape[axis] for axis in self.axes)

    @property
    def rank(self) -> int:
        """The rank of the tensor."""
        return len(self.source.shape)

    @cached_property
    def permutation(self) -> tuple[int, ...] | None:
        """The order of the tensor's axes, if none is split or merged."""
        before, after = self.before, self.after
        if self.keeps_order and self.source.shape == tuple(map(size_of, after)):
            return tuple(range(len(after)))
        if len(before) == len(after) and all(len(group) == 1 and group in before for group in after):
            return tuple(before.index(group) for group in after)
        return None

    @property
    def keeps_order(self) -> bool:
        """Whether the leaf has the tensor's elements in the same order."""
        moving = tuple(factor for factor in flat(self.before) if factor.size > 1)
        return moving == in_leaf_order(moving)

    @property
    def only_rearranges(self) -> bool:
        """Whether einops notation says all that the layout does."""
        layout = self.layout
        does_more = layout.flipped or layout.scale or layout.offset or layout.segments
        return not does_more and math.prod(self.shape) == math.prod(self.source.shape)

    @property
    def is_copy(self) -> bool:
        return self.only_rearranges and self.permutation == tuple(range(self.rank))

    @property
    def is_flat(self) -> bool:
        """Whether the leaf has all of its outputs along one axis."""
        product = self.weight.product
        return len(product.outputs if product else self.axes) == 1

    @cached_property
    def head(self) -> int:
        """The size of a head, if the weight makes attention's queries, keys or values. Otherwise it is 0."""
        matrix = self.weight.bias_of or self.weight
        if not matrix.is_attention:
            return 0
        return matrix.head or max(sibling.head for sibling in matrix.siblings)

    @property
    def head_counts(self) -> tuple[int, ...]:
        """The sizes of the factors that count heads, in the tensor's order."""
        factors = self._roles.outputs if self.head else self._roles.inputs
        return tuple(factor.size for factor in factors if factor not in (*self._head_factors, *self._counts))

    # How a rule says it.

    def pattern(self) -> str:
        return f"{self._side(self.before)} -> {self._side(self.after)}"

    @cached_property
    def names(self) -> dict[Factor, str]:
        """A name for each factor: `o` and `i` for plain outputs and inputs, `n h` for heads, `c s` for a map."""
        outputs, inputs, window = self._roles
        counts = {factor: name for factor, name in self._counts.items() if factor in self._given}
        others = [factor for factor in outputs if factor not in counts]
        names = dict(zip(others, self._output_letters(others, has_counts=bool(counts)), strict=False))
        names |= dict(zip(inputs, self._input_letters(), strict=False))
        names |= dict(zip(window, "xyzpqr", strict=False))
        if self.groups:
            names[self.groups] = "groups"
        return names | counts

    def sizes(self) -> dict[str, Size]:
        """The sizes that go with the pattern."""
        return {self.names[factor]: self._size_of(factor) for factor in self._given}

    def steps(self) -> list[Call]:
        layout = self.layout
        steps = list(self._rearrangement())
        if layout.segments:
            steps.append(step("take", listed_indices(layout.segments), axis=self.axes.index(layout.input_axis)))
        if layout.flipped:
            steps.append(step("flip", *map(self.axes.index, layout.flipped)))
        if layout.scale:
            steps.append(self._scale_step(layout.scale))
        if layout.offset:
            steps.append(step("offset", layout.offset))
        return [*steps, *self._resizes()]

    # What the rule holds of this model alone.

    @cached_property
    def fixed_axes(self) -> set[int]:
        """The axes of the tensor whose layout has a number that may be wrong for a tensor of another length."""
        fixed = {factor for factor in self._given if isinstance(self._size_of(factor), int) and factor.size > 1}
        fixed -= {*self._counts, *self._head_factors, *self._padded_factors}
        return {axis for axis, group in enumerate(self.before) if not fixed.isdisjoint(group)}

    @property
    def needs_equal_parts(self) -> bool:
        """Whether the layout holds the number of fused layers, and so takes them all to have one length."""
        return self._fused_factor() in self._given

    @property
    def holds_head_size(self) -> bool:
        """Whether the rule has a number that follows from the size of a head, and the leaf would not refuse it."""
        scale = self.layout.scale
        if scale and self._axis_of(scale) is None and not self.size_names.is_head_size(scale.size):
            return True
        numbers = [factor for factor in self._head_factors if factor in self._given and factor not in self._counts]
        return self.is_flat and any(isinstance(self._size_of(factor), int) for factor in numbers)

    def comment(self) -> str:
        if self.layout.segments:
            return "These indices are for this model's sizes."
        if self._unplaced_factors:
            return "This model is too small to show the order of these axes, so the sizes refuse a larger one."
        if self._padded_factors:
            return "This size is the one before the padding. Discover on a toy with the real size."
        return ""

    # The meaning of each factor.

    @cached_property
    def _roles(self) -> FactorRoles:
        product, factors = self.weight.product, flat(self.before)
        if product is None:
            return FactorRoles(list(factors), [], [])
        inputs = [factor for factor in factors if _lies_in(factor, product.inputs)]
        window = [factor for factor in factors if _lies_in(factor, product.window)]
        return FactorRoles([factor for factor in factors if factor not in inputs + window], inputs, window)

    @cached_property
    def _head_factors(self) -> list[Factor]:
        """The factors that make up one head. PyTorch keeps those innermost."""
        factors = self._roles.outputs if self.head else self._roles.inputs
        for start in reversed(range(len(factors))):
            if size_of(factors[start:]) == self._head_on_either_side:
                return factors[start:]
        return []

    @property
    def _head_on_either_side(self) -> int:
        """The size of the heads that the weight makes, or that it takes as attention's output projection does."""
        return self.head or self.size_names.head_taken_by(self.weight)

    @cached_property
    def _channel_factor(self) -> Factor | None:
        """The factor for a flattened map's channels, which the tensor has first and the leaf has last."""
        for group in self.before:
            if len(group) > 1 and group[0].stride == 1 and group[0].size == self.size_names.channels_at(self.weight):
                return group[0]
        return None

    @cached_property
    def _counts(self) -> dict[Factor, str]:
        """The factors that count rotary halves or fused layers, which no model has more of, with their names."""
        counts = {}
        halves = [factor for factor in self._head_factors if factor.size == 2]
        if len(self._head_factors) == 2 and len(halves) == 1:
            counts[halves[0]] = "two"
        if (fused := self._fused_factor()) is not None:
            word = _NUMBER_WORDS.get(fused.size, "parts")
            counts[fused] = "parts" if word in counts.values() else word
        return counts

    def _fused_factor(self) -> Factor | None:
        """The factor that counts fused layers. A size of 2 or 3 is no evidence, since a toy has 2 or 3 of anything."""
        others = [factor for factor in self._roles.outputs if factor not in (*self._head_factors, self._channel_factor)]
        if isinstance(self.source, Combined) and others and others[0].size == len(self.source.members):
            return others[0]
        if not self.weight.uses:
            return None
        parts = self.size_names.parts_of(self.weight.bias_of or self.weight)
        # Rotary embeddings slice queries and keys in halves too.
        for count in (3,) if self.head else (2, 3):
            matching = [factor for factor in others if factor.size == count]
            if len(matching) == 1 and parts.is_sliced_into(count):
                return matching[0]
        return None

    @cached_property
    def _unplaced_factors(self) -> list[Factor]:
        """The factors whose order the values cannot show: one of length 1, or the two halves of a head of 4."""
        if [factor.size for factor in self._head_factors] == [2, 2]:
            return self._head_factors
        if self.head:
            return []  # `guards.py` judges a single head by how the model uses it.
        sharing = flat(group for group in self.before if len(group) > 1)
        return [factor for factor in self._roles.outputs if factor.size == 1 and factor in sharing]

    @cached_property
    def _padded_factors(self) -> list[Factor]:
        """The factors that the leaf has longer, and that share an axis of the tensor, as a padded head's features do.

        Their sizes must be stated. A leaf with each head twice would otherwise pass as one with heads of half the size.
        """
        padded = flat(group for group, length in zip(self.after, self.shape, strict=True) if size_of(group) < length)
        return [factor for group in self.before if len(group) > 1 for factor in group if factor in padded]

    @cached_property
    def _given(self) -> list[Factor]:
        """Enough factors to settle the sizes of the rest, preferring those that are right for any model."""
        if self.permutation is not None:
            return []
        given = [*self._unplaced_factors, *self._padded_factors]
        if self.gives_every_size:
            return list(dict.fromkeys([*given, *(factor for group in self.before for factor in group[1:])]))
        halves = [factor for factor in self._head_factors if factor in self._counts]
        channels = [self._channel_factor] if self._channel_factor else []
        for factor in (*halves, *self._head_factors, *channels, *self._counts, *reversed(flat(self.before))):
            if factor not in _solvable(given, [*self.before, *self.after]):
                given.append(factor)
        return given

    def _size_of(self, factor: Factor) -> Size:
        if factor in (*self._counts, *self._unplaced_factors, *self._padded_factors):
            return factor.size
        if factor == self._channel_factor:
            return self.size_names.channels(factor.size)
        varying = [each for each in self._head_factors if each not in self._counts]
        if varying == [factor]:
            return self.size_names.in_heads(factor.size, self._head_on_either_side)
        return factor.size

    # The parts of the text.

    def _side(self, groups: Sequence[Factors]) -> str:
        terms = []
        for group in groups:
            text = " ".join(self.names[factor] for factor in group)
            terms.append(f"({text})" if len(group) > 1 else text or "1")
        return " ".join(terms)

    def _output_letters(self, outputs: Sequence[Factor], *, has_counts: bool) -> str:
        if len(outputs) == 2 and self._channel_factor in outputs and len(self._roles.inputs) < 2:
            return "cs"
        if has_counts and len(outputs) == 1:
            return "h"
        if has_counts or self.weight.product:
            return _OUTPUT_LETTERS.get(len(outputs), "abefgjklnh")
        return "abcdefgh"

    def _input_letters(self) -> str:
        outputs, inputs, _ = self._roles
        if len(inputs) == 1:
            return "i"
        are_heads = len(inputs) == 2 and len(outputs) == 1 and set(inputs).isdisjoint(self._given)
        return "nh" if are_heads else "cstuvw"

    def _rearrangement(self) -> Iterator[Call]:
        permutation = self.permutation
        if permutation is None:
            if self.keeps_order and sum(size > 1 for size in self.shape) < 2 and not self.head:
                yield step("reshape", *(-1 if size > 1 else 1 for size in self.shape))
            else:
                yield step("rearrange", self.pattern(), **self.sizes())
        elif permutation == (1, 0):
            yield step("transpose")
        elif permutation != tuple(range(len(permutation))):
            yield step("transpose", *permutation)

    def _resizes(self) -> Iterator[Call]:
        """The steps that pad or cut each axis to the leaf's length."""
        for axis, (group, length) in enumerate(zip(self.after, self.shape, strict=True)):
            if size_of(group) == length:
                continue
            if self.layout.skipped:
                yield step("take", slice(self.layout.skipped, None), axis=axis)
            elif size_of(group) > length:
                yield step("take", None, axis=axis)
            else:
                yield step("pad", length if self.gives_every_size else None, axis=axis)

    def _scale_step(self, scale: Scale) -> Call:
        axis = self._axis_of(scale)
        if axis is None:
            return step("scale", self.size_names.head_to_the(scale.power, scale.size))
        from_end = axis - len(self.axes)
        text = f"lambda shape: shape[{from_end}] ** {scale.power}"
        return step("scale", Expression(text, lambda shape: shape[from_end] ** scale.power))

    def _axis_of(self, scale: Scale) -> int | None:
        """The axis whose length the scale is a power of."""
        outputs = self._roles.outputs
        if not outputs or self.weight.shape[outputs[-1].axis] != scale.size:
            return None
        return self.axes.index(outputs[-1].axis)


def listed_indices(segments: Sequence[Segment]) -> Expression:
    """The indices for a `take`, as a list with ranges in it."""
    items = []
    for start, size, channels in segments:
        if channels > 1:
            pixels = size // channels
            items.append(f"*({start} + {pixels} * c + s for s in range({pixels}) for c in range({channels}))")
        elif size > _MOST_LISTED:
            items.append(f"*range({start}, {start + size})")
        else:
            items += map(str, range(start, start + size))
    return Expression(f"[{', '.join(items)}]", indices_of(segments).tolist())


def _solvable(given: Sequence[Factor], groups: Sequence[Factors]) -> set[Factor]:
    """The factors whose sizes follow from the given ones. A group's product is known, so it settles one unknown."""
    known = set(given)
    while solved := [unknown for group in groups if len(unknown := set(group) - known) == 1]:
        known.update(*solved)
    return known


def _lies_in(factor: Factor, wholes: Factors) -> bool:
    """Whether the factor is one of these, or a part of one."""
    for whole in wholes:
        if factor.axis == whole.axis and whole.stride <= factor.stride <= whole.stride * max(whole.size - 1, 1):
            return True
    return False


def _without_units(group: Factors) -> Factors:
    return tuple(factor for factor in group if factor.size > 1) if len(group) > 1 else group


def _joined_neighbours(group: Factors) -> Factors:
    """Factors that lie side by side in the tensor and in the leaf need only one name."""
    joined: list[Factor] = []
    for factor in group:
        if joined and joined[-1].axis == factor.axis and joined[-1].stride == factor.stride * factor.size:
            factor = factor._replace(size=joined.pop().size * factor.size)
        joined.append(factor)
    return tuple(joined)
