"""A layout in einops notation, with only the sizes that the model's shapes cannot supply.

A [512, 768] tensor that fills a [768, 8, 64] leaf is `(n h) i -> i n h`, and needs no size, since the leaf gives `n`
and `h`. With interleaved rotary pairs it is `(n two h) i -> i n (h two)`, and needs `two=2`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fluximport.dataflow.factors import Factor, Factors, flat, in_leaf_order, regroup, size_of
from fluximport.dataflow.graph import Shape
from fluximport.discovery.recipes import Layout, Scale
from fluximport.discovery.segments import Segment, indices_of
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.calls import step
from fluximport.rules.calls import Call, Expression

ONE_HEAD = "One key head does not show the order of several, so these sizes refuse any other model."
_COUNTS = {2: "two", 3: "three"}
_OUTPUT_NAMES = {1: "o", 2: "nh", 3: "gnh", 4: "egnh"}


@dataclass(frozen=True)
class Notation:
    """How one tensor becomes a weight, or one entry of it. `axes` are those of the leaf that it fills."""

    weight: ModelWeight
    layout: Layout
    source: Shape
    axes: tuple[int, ...]
    groups: Factor | None = None
    """The factor that counts the groups of a split, where no other layout may share its name."""
    is_pinned: bool = False
    """Whether its rule must hold every size, so that it refuses a model for which it may be wrong."""

    @cached_property
    def before(self) -> list[Factors]:
        order = [factor for factor in self.layout.order if factor.axis in self.axes]
        groups = regroup(order, self.source)
        if groups is None:
            return [tuple(order)]
        if self.weight.product is None:
            groups = [tuple(f for f in group if f.size > 1) if len(group) > 1 else group for group in groups]
        return [_merged(group) for group in groups]

    @cached_property
    def after(self) -> list[Factors]:
        factors = in_leaf_order(flat(self.before))
        return [tuple(factor for factor in factors if factor.axis == axis) for axis in self.axes]

    @property
    def shape(self) -> Shape:
        return tuple(self.weight.shape[axis] for axis in self.axes)

    @cached_property
    def permutation(self) -> tuple[int, ...] | None:
        """The order of the source's axes, if none is split or merged."""
        before, after = self.before, self.after
        if self.source == tuple(map(size_of, after)) and _moves_nothing(flat(before)):
            return tuple(range(len(after)))
        fits = len(before) == len(after) and all(len(group) == 1 and group in before for group in after)
        return tuple(before.index(group) for group in after) if fits else None

    @property
    def only_rearranges(self) -> bool:
        layout = self.layout
        return not (layout.flipped or layout.scale or layout.offset or layout.segments) and math.prod(
            self.shape
        ) == math.prod(self.source)

    @property
    def is_copy(self) -> bool:
        return self.only_rearranges and self.permutation == tuple(range(len(self.source)))

    @property
    def keeps_order(self) -> bool:
        return _moves_nothing(flat(self.before))

    @property
    def is_flat(self) -> bool:
        """Whether the leaf has all of its outputs along one axis."""
        product = self.weight.product
        return len(product.outputs if product else self.axes) == 1

    @property
    def reorders_outputs(self) -> bool:
        return not _moves_nothing(self._roles[0])

    def pattern(self) -> str:
        names = self.names()

        def side(groups: list[Factors]) -> str:
            texts = (" ".join(names[factor] for factor in group) for group in groups)
            return " ".join(f"({text})" if " " in text else text or "1" for text in texts)

        return f"{side(self.before)} -> {side(self.after)}"

    def names(self) -> dict[Factor, str]:
        outputs, inputs, window = self._roles
        given = self._given
        counts = {factor: _COUNTS[factor.size] for factor in given if self._is_count(factor)}
        rest = [factor for factor in outputs if factor not in counts]
        letters = "h" if counts and len(rest) == 1 else _OUTPUT_NAMES.get(len(rest), "abefgjklnh")
        if len(rest) == 2 and given and not self.weight.is_attention and len(inputs) == 1:
            letters = "cs"
        names = dict(zip(rest, letters if self.weight.product or counts else "abcdefgh", strict=False)) | counts
        is_heads = len(inputs) == 2 and len(outputs) == 1 and not set(inputs) & set(given)
        names |= dict(zip(inputs, "i" if len(inputs) == 1 else "nh" if is_heads else "cstuvw", strict=False))
        names |= {self.groups: "groups"} if self.groups else {}
        return names | dict(zip(window, "xyzpqr", strict=False))

    def sizes(self, everything: bool = False) -> dict[str, int]:
        names = self.names()
        if self.is_pinned:
            return {names[factor]: factor.size for factor in flat(self.before)}
        given = [factor for group in self.before for factor in group[1:]] if everything else self._given
        return {names[factor]: factor.size for factor in given}

    def comment(self) -> str:
        if self.is_pinned:
            return ONE_HEAD
        names, scale = self.names(), self.layout.scale
        held = [f"{names[factor]}={factor.size}" for factor in self._given if not self._is_count(factor)]
        held += [f"the {scale.size} in the scale"] if scale and self._axis_of(scale) is None else []
        held += ["the indices"] if self.layout.segments else []
        return size_comment(" and ".join(held)) if held else ""

    def steps(self, every_size: bool = False) -> list[Call]:
        layout, permutation, steps = self.layout, self.permutation, []
        if permutation is None and self.keeps_order and sum(size > 1 for size in self.shape) < 2:
            steps.append(step("reshape", *(-1 if size > 1 else 1 for size in self.shape)))
        elif permutation is None:
            steps.append(step("rearrange", self.pattern(), **self.sizes(every_size)))
        elif permutation != tuple(range(len(permutation))):
            steps.append(step("transpose", *(permutation if len(permutation) > 2 else ())))
        if layout.segments:
            steps.append(step("take", listed_indices(layout.segments), axis=self.axes.index(layout.input_axis)))
        if layout.flipped:
            steps.append(step("flip", *map(self.axes.index, layout.flipped)))
        if scale := layout.scale:
            axis = self._axis_of(scale)
            steps.append(scale_step(scale, None if axis is None else axis - len(self.axes)))
        if layout.offset:
            steps.append(step("offset", layout.offset))
        for axis, (group, size) in enumerate(zip(self.after, self.shape, strict=True)):
            if size_of(group) != size and layout.skipped:
                steps.append(
                    step("take", Expression(f"slice({layout.skipped}, None)", slice(layout.skipped, None)), axis=axis)
                )
            elif size_of(group) != size:
                steps.append(
                    step(
                        "pad" if size_of(group) < size else "take",
                        size if every_size and size_of(group) < size else None,
                        axis=axis,
                    )
                )
        return steps

    @cached_property
    def _roles(self) -> tuple[list[Factor], list[Factor], list[Factor]]:
        product, factors = self.weight.product, flat(self.before)
        if product is None:
            return list(factors), [], []

        def among(role: Factors) -> list[Factor]:
            return [
                f
                for f in factors
                if any(f.axis == g.axis and g.stride <= f.stride <= g.stride * max(g.size - 1, 1) for g in role)
            ]

        inputs, window = among(product.inputs), among(product.window)
        return [factor for factor in factors if factor not in inputs + window], inputs, window

    def _axis_of(self, scale: Scale) -> int | None:
        """The axis whose length the scale is a power of."""
        outputs = self._roles[0]
        axis = outputs[-1].axis if outputs else None
        return self.axes.index(axis) if axis is not None and self.weight.shape[axis] == scale.size else None

    def _is_count(self, factor: Factor) -> bool:
        """Whether the factor counts rotary halves or fused parts, which no model has more of."""
        outputs = self._roles[0]
        is_alone = len((self.weight.leader or self.weight).siblings) < 2 or not self.weight.is_attention
        if factor.size == 2 and factor in outputs[-2:] and (len(outputs) > 2 or is_alone):
            return factor == next(other for other in outputs[-2:] if other.size == 2)
        threes = [other for other in outputs[:2] if other.size == 3]
        return threes[:1] == [factor] and len(outputs) > 2 and is_alone

    @cached_property
    def _given(self) -> list[Factor]:
        """Enough sizes to settle the rest. An inner size, such as a head's, varies least between models."""
        groups, given = [*self.before, *self.after], []
        known: set[Factor] = set()
        for factor in sorted(flat(self.before), key=self._is_count)[::-1]:
            while solved := [left for group in groups if len(left := set(group) - known) == 1]:
                known.update(*solved)
            if factor not in known:
                known.add(factor)
                given.append(factor)
        return given


def scale_step(scale: Scale, axis: int | None = None) -> Call:
    """A scale by a power of the length of this axis, or else of the size that was found."""
    if axis is None:
        return step("scale", Expression(f"{scale.size} ** {scale.power}", scale.size**scale.power))
    text = f"lambda shape: shape[{axis}] ** {scale.power}"
    return step("scale", Expression(text, lambda shape: shape[axis] ** scale.power))


def listed_indices(segments: Sequence[Segment]) -> Expression:
    items = []
    for start, size, channels in segments:
        if channels > 1:
            pixels = size // channels
            items.append(f"*({start} + {pixels} * c + s for s in range({pixels}) for c in range({channels}))")
        elif size > 3:
            items.append(f"*range({start}, {start + size})")
        else:
            items += map(str, range(start, start + size))
    return Expression(f"[{', '.join(items)}]", indices_of(segments).tolist())


def size_comment(what: str) -> str:
    return f"Check {what} for a model of another size: `like` cannot supply it."


def _moves_nothing(factors: Sequence[Factor]) -> bool:
    moving = tuple(factor for factor in factors if factor.size > 1)
    return moving == in_leaf_order(moving)


def _merged(group: Factors) -> Factors:
    merged: list[Factor] = []
    for factor in group:
        if merged and merged[-1].axis == factor.axis and merged[-1].stride == factor.stride * factor.size:
            factor = factor._replace(size=merged.pop().size * factor.size)
        merged.append(factor)
    return tuple(merged)
