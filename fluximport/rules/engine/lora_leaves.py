"""Where a model keeps the LoRA factors of a weight, and the scale at which it applies them.

Imports and exports both ask here, so that they cannot disagree.
"""

import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from fluximport.rules.auxiliary.rules import LoraRule, rule_for
from fluximport.rules.engine.matching import Leaf, LeafRefusal, Request
from fluximport.rules.layers.custom import CustomConversion
from fluximport.rules.layers.linear import Linear
from fluximport.rules.layers.lora import LoraLayer
from fluximport.rules.model import KernelUpdate, Path, Slot
from fluximport.rules.moves import entry_shape
from fluximport.rules.steps.step import Step
from fluximport.tensors.shapes import Shape

# A program that computes in bfloat16 holds its scale rounded to 8 bits.
_SCALE_TOLERANCE = 2**-7


class FactorFinder:
    """Finds factors among the model's leaves that none of `leaves` fills.

    Args:
        by_path: Whether the paths that NNX gives its factors are enough, as they must be for saved parameters.
    """

    def __init__(self, request: Request, leaves: Iterable[Leaf], *, by_path: bool = False) -> None:
        self._request, self._by_path = request, by_path
        self._flow = request.model.flow if request.model else None
        self._rules = [rule for rule in request.rules if isinstance(rule, LoraRule)]
        self._spare = set(request.model.slots if request.model else ()) - {leaf.slot for leaf in leaves}

    def places(self, leaf: Leaf) -> list[Path] | None:
        """The paths of a weight's two factors: by a rule, by the data flow, or where NNX or qwix keeps them."""
        names = leaf.value.sources()
        is_matrix = len(leaf.value.shape) - len(leaf.positions) >= 2
        if leaf.codes_path or not is_matrix or any(name.endswith("bias") for name in names):
            return None
        if rule := rule_for(self._rules, names):
            return rule.places(leaf.keys)
        if update := self._update_of(leaf):
            return [update.a.places[0], update.b.places[0]]
        usual = self._nnx_places(leaf)
        for places in [*usual, _qwix_places(leaf)]:
            if self.slots(places):
                return places
        # An NNX layer has factors even where something else fills them, and the caller reports that.
        return usual[0] if usual else None

    def slots(self, places: Sequence[Path]) -> tuple[Slot, Slot] | None:
        """The two leaves at these paths, if the model has both and no tensor fills them."""
        a, b = (slot_at(self._request, place) for place in places)
        return (a, b) if a in self._spare and b in self._spare and a and b else None

    def scale(self, leaf: Leaf, places: Sequence[Path]) -> float:
        """The number by which the layer multiplies the product of the factors at `places`."""
        rule = rule_for(self._rules, leaf.value.sources())
        update = self._update_of(leaf)
        shown = update.scale if update and (update.a, update.b) == self.slots(places) else None
        if rule and rule.scale is not None:
            if shown is not None and not math.isclose(shown, rule.scale, rel_tol=_SCALE_TOLERANCE):
                raise LeafRefusal(leaf.path, "other_lora_scale", lora_rule=repr(rule), scale=shown)
            return rule.scale
        if shown is not None:
            return shown
        if self._has_no_scale(leaf, list(places)):
            return 1.0
        raise self._unknown_scale(leaf, places, rule)

    def is_outputs_first(self, leaf: Leaf, a: Shape, b: Shape) -> bool:
        """Whether a kernel with factors of these shapes is `[out, in]`. Its update is then `(a @ b).T`."""
        kernel, left, right = (entry_shape(shape, leaf.positions) or () for shape in (leaf.value.shape, a, b))
        if min(len(left), len(right)) < 2:
            return False
        inputs, outputs = left[-2], right[-1]
        if inputs != outputs:
            return kernel[-2:] == (outputs, inputs) and len(kernel) == len(left)
        layer = self._request.model.layers.get(leaf.keys[:-1]) if self._request.model else None
        if isinstance(layer, Linear):
            return layer.stores_outputs_first
        if layer is None and _is_copied(leaf) and self._update_of(leaf) is None:
            raise LeafRefusal(leaf.path, "unknown_lora_orientation")
        return False

    def _has_no_scale(self, leaf: Leaf, places: list[Path]) -> bool:
        layer = self._request.model.layers.get(places[0][:-1]) if self._request.model else None
        if isinstance(layer, LoraLayer) and places in self._nnx_places(leaf):
            return not layer.may_be_scaled
        # A bare tree has no layers, so it is all as the rules describe it, unless it is qwix's, which always scales.
        is_bare_tree = not self._request.infer and self._flow is None
        return is_bare_tree and places != _qwix_places(leaf)

    def _unknown_scale(self, leaf: Leaf, places: Sequence[Path], rule: LoraRule | None) -> LeafRefusal:
        return LeafRefusal(
            leaf.path,
            "unknown_lora_scale",
            lora_rule=None if rule is None else repr(rule),
            module=leaf.value.sources()[0].rpartition(".")[0],
            factors=tuple(posixpath.relpath("/".join(place), "/".join(leaf.keys[:-1]) or ".") for place in places),
            has_blueprint=self._flow is not None,
            failure="" if self._flow is None else self._flow.failure,
        )

    def _update_of(self, leaf: Leaf) -> KernelUpdate | None:
        return self._updates.get(leaf.slot) if leaf.slot else None

    @cached_property
    def _updates(self) -> Mapping[Slot, KernelUpdate]:
        # Tracing takes time, and is of no use unless two leaves are left that could be factors.
        matrices = {slot for slot in self._spare if len(slot.shape) >= 2 and slot.places}
        return self._flow.low_rank_updates(matrices) if self._flow and len(matrices) >= 2 else {}

    def _nnx_places(self, leaf: Leaf) -> list[list[Path]]:
        """Where `nnx.LoRALinear`, and `nnx.LoRA` around a base module, keep the factors."""
        places = leaf.slot.places if leaf.slot else ()
        owners = [place[:-1] for place in places if place[-1] in ("kernel", "embedding")]
        homes = [(*owner, "lora") for owner in owners]
        homes += [owner[:-1] for owner in owners if owner[-1:] == (LoraLayer.wrapped_child,)]
        # Another layer with the same names may scale its update.
        layers = self._request.model.layers if self._request.model else {}
        known = [home for home in homes if self._by_path or isinstance(layers.get(home), LoraLayer)]
        return [[(*home, "lora_a"), (*home, "lora_b")] for home in known]


def _is_copied(leaf: Leaf) -> bool:
    """Whether a leaf has its weight's axes as they are stored, and no rule says which of them are the inputs."""
    if leaf.rule is not None and not isinstance(leaf.rule.convert, CustomConversion):
        return False
    return not any(isinstance(step, Step) and step.moves_axes for step in leaf.value.operations())


def _qwix_places(leaf: Leaf) -> list[Path]:
    return [(*leaf.keys[:-1], f"{leaf.keys[-1]}_lora_{side}") for side in "ab"]


def slot_at(request: Request, place: Path) -> Slot | None:
    """The model's leaf at a path, if there is exactly one."""
    slots = request.model.slots_at(".".join(place)) if request.model else []
    return slots[0][0] if len(slots) == 1 else None


def matrix_shapes(kernel: Shape, a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The shapes of the factors as matrices, where they keep the kernel's several axes, as those of an einsum do.

    For a kernel `[width, heads, size]`, the factor `[rank, heads, size]` is the matrix `[rank, heads * size]`.
    """
    stacked = len(a) + len(b) - 2 - len(kernel)
    inputs_end = len(a) - 1
    if not 0 <= stacked < inputs_end:
        return a, b
    stack, inputs, outputs, rank = kernel[:stacked], kernel[stacked:inputs_end], kernel[inputs_end:], a[-1]
    if (a, b) != ((*stack, *inputs, rank), (*stack, rank, *outputs)):
        return a, b
    return (*stack, math.prod(inputs), rank), (*stack, rank, math.prod(outputs))
