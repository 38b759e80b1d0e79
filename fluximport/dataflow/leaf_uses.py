"""Following each leaf through the steps that prepare it, to where it meets an activation.

Here the role of an axis is the number of the leaf's axis that it came from.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fluximport.dataflow import labels
from fluximport.dataflow.axes import Array, Link, Step, dot_axes
from fluximport.dataflow.feature_maps import FeatureMaps, Found
from fluximport.dataflow.labels import Labels, plain, role_of, roles_in
from fluximport.dataflow.primitives import INPUT_NAME
from fluximport.rules.model import Slot
from fluximport.rules.uses import Axes, FeatureMap, Product, Side, Use


def as_input(array: Any) -> Any:
    """Mark an example array in the program being traced, where it would pass for a constant."""
    # Small arrays of integers are ids or lengths, which a model may read in Python. Larger ones are images.
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.ndim < 4:
        return array
    return checkpoint_name(jnp.zeros(array.shape, array.dtype), INPUT_NAME)


class _View(NamedTuple):
    """A leaf, as it lies in an array that is made from it."""

    labels: Labels
    reordered: frozenset[int] = frozenset()
    """The leaf's axes whose entries the model has put in another order."""
    is_flipped: bool = False

    def axes(self, along: Iterable[int]) -> Axes:
        return tuple(dict.fromkeys(roles_in(self.labels[axis] for axis in along)))


class LeafUses:
    def __init__(self, steps: Sequence[Step], slots: Mapping[Array, Slot], maps: FeatureMaps) -> None:
        self.found: dict[Slot, Use] = {}
        self._maps = maps
        self._activations: set[Array] = set()
        self._views = {
            array: {slot: _View(tuple(plain(size, axis) for axis, size in enumerate(array.shape)))}
            for array, slot in slots.items()
            if slot.places
        }
        for step in steps:
            self._step(step)

    @property
    def weights(self) -> set[Array]:
        """The arrays that are made from leaves, and from no activation."""
        return {array for array, views in self._views.items() if views} - self._activations

    def _step(self, step: Step) -> None:
        operands = [link.operand for link in step.links]
        is_product = step.name in ("dot_general", "conv_general_dilated")
        if (
            not self._activations.isdisjoint(operands)
            or (is_product and not all(operand in self._views for operand in operands))
            or (step.name == "name" and step.params["name"] == INPUT_NAME)
        ):
            self._activations.add(step.result)
        for number, link in enumerate(step.links):
            for slot, view in self._views.get(link.operand, {}).items():
                use = self.found.setdefault(slot, Use())
                if step.name == "dot_general":
                    self._dot(step, number, slot, view)
                elif is_product and number == 1:
                    self._convolution(step, slot, view)
                elif not is_product:
                    use.stepped.update(view.axes(_picked_axes(step, link)))
                    self._pass_on(step, link, slot, view)

    def _pass_on(self, step: Step, link: Link, slot: Slot, before: _View) -> None:
        use, result = self.found[slot], step.result
        view = _moved(step, link, before)
        spanned = [axis for axis, label in enumerate(view.labels) if any(True for _ in roles_in([label]))]
        if step.name == "gather" and len(spanned) < 2 <= len(slot.shape):
            use.is_looked_up = True
            self._activations.add(result)
        elif not any(
            other.operand in self._activations and other.operand.shape[axis] > 1
            for other in step.links
            if other is not link
            for axis, place in (other.axes or {}).items()
            if place in spanned
        ):
            views = self._views.setdefault(result, {})
            if spanned and len(spanned) >= len(views[slot].axes(range(len(result.shape))) if slot in views else ()):
                views[slot] = view
            return
        use.is_scale |= step.name in ("mul", "div")
        self._note(slot, "each", view, self._maps.along(result, spanned))

    def _dot(self, step: Step, number: int, slot: Slot, view: _View) -> None:
        dots = dot_axes(step.params, [link.operand for link in step.links])
        own, other = dots[number], dots[1 - number]
        facing = dict(sorted(zip(other.contracted, own.contracted, strict=True)))
        use = self.found[slot]
        use.products.append(Product(view.axes(facing.values()), view.axes(own.free), view.axes(own.batch)))
        places = step.links[number].axes or {}
        self._note_sides(step, step.links[1 - number].operand, slot, view, facing, {places[a]: a for a in own.free})

    def _convolution(self, step: Step, slot: Slot, view: _View) -> None:
        numbers = step.params["dimension_numbers"]
        outputs, inputs, *window = numbers.rhs_spec
        window = [axis for _, axis in sorted(zip(numbers.lhs_spec[2:], window, strict=True))]
        self.found[slot].products.append(
            Product(
                view.axes([inputs]),
                view.axes([outputs]),
                window=view.axes(window),
                input_dilation=tuple(step.params["lhs_dilation"]),
                groups=step.params["feature_group_count"],
                is_flipped=view.is_flipped,
            )
        )
        operand = step.links[0].operand
        self._note_sides(step, operand, slot, view, {numbers.lhs_spec[1]: inputs}, {numbers.out_spec[1]: outputs})

    def _note_sides(
        self, step: Step, operand: Array, slot: Slot, view: _View, inputs: Mapping[int, int], outputs: Mapping[int, int]
    ) -> None:
        """`inputs` and `outputs` lead from the axes of the other operand, and of the result, to the view's."""
        sides: list[tuple[Side, Mapping[int, int], list[Found]]] = [
            ("input", inputs, self._maps.along(operand, list(inputs))),
            ("output", outputs, self._maps.along(step.result, list(outputs))),
        ]
        for side, places, maps in sides:
            self._note(slot, side, view, [each._replace(axes=tuple(places[a] for a in each.axes)) for each in maps])

    def _note(self, slot: Slot, side: Side, view: _View, maps: Iterable[Found]) -> None:
        for found in maps:
            along = [view.labels[axis] for axis in found.axes]
            axes = tuple(role for label in along if (role := role_of(label)) is not None)
            is_whole = [label[0].size for label in along if label] == [slot.shape[axis] for axis in axes]
            if axes and is_whole and view.reordered.isdisjoint(axes):
                feature_map = FeatureMap(side, axes, found.shape, found.start, found.is_shuffle, found.is_row_major)
                if feature_map not in self.found[slot].maps:
                    self.found[slot].maps.append(feature_map)


def _picked_axes(step: Step, link: Link) -> Sequence[int]:
    """The operand's axes of which the step takes single entries."""
    if step.name == "unstack":
        return [step.params["axis"]]
    if step.name in ("slice", "dynamic_slice", "gather") and link is step.links[0]:
        sizes = step.params.get("slice_sizes", step.result.shape)
        return [axis for axis, size in enumerate(sizes) if size == 1]
    return []


def _moved(step: Step, link: Link, view: _View) -> _View:
    view = view._replace(labels=labels.forward(view.labels, link, step.result.shape))
    if step.name == "rev":
        reversed_axes = view.axes(step.params["dimensions"])
        return _View(view.labels, view.reordered.union(reversed_axes), not view.is_flipped)
    if step.name == "transpose":
        roles = list(roles_in(view.labels))
        return view._replace(reordered=view.reordered.union(role for role in roles if roles.count(role) > 1))
    return view
