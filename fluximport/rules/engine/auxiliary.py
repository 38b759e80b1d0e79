"""The stage after assembly that adds scales and LoRA factors beside the leaves of their weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fluximport.checkpoint.adapters.merged import AdaptedWeight
from fluximport.errors import unsuited
from fluximport.rules.auxiliary.low_rank import LowRank
from fluximport.rules.auxiliary.rules import LoraRule, rule_for
from fluximport.rules.auxiliary.tracking import Decoded, follow
from fluximport.rules.engine.assemble import Assembled
from fluximport.rules.engine.codes import KeptCodes
from fluximport.rules.engine.lora_leaves import FactorFinder, matrix_shapes, slot_at
from fluximport.rules.engine.matching import Leaf, Request
from fluximport.rules.model import Path
from fluximport.rules.steps.affine import scale
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import constant
from fluximport.text import format_shape


def add_auxiliary_leaves(request: Request, codes: KeptCodes | None, assembled: Assembled) -> Assembled:
    rules = [rule for rule in request.rules if isinstance(rule, LoraRule)]
    # Without an adapter, a lora rule has nothing to do, so that one list serves the base and the export too.
    matched = {rule for rule in rules if rule_for([rule], list(request.factors or request.tensors))}
    result = replace(
        assembled,
        matched=assembled.matched | matched,
        problems=list(assembled.problems),
        must_agree=list(assembled.must_agree),
        settled=set(assembled.settled),
    )
    stage = _Stage(request, codes or KeptCodes(), result)
    return replace(result, leaves=[new for leaf in assembled.leaves for new in stage.leaves_for(leaf)])


class _Stage:
    def __init__(self, request: Request, codes: KeptCodes, result: Assembled) -> None:
        self._request, self._codes, self._result = request, codes, result
        self._taken = {leaf.keys for leaf in result.leaves}
        self._finder = FactorFinder(request, result.leaves)

    def leaves_for(self, leaf: Leaf) -> list[Leaf]:
        adapted = [name for name in leaf.value.sources() if name in self._request.factors]
        try:
            base, *factors = self._with_factors(leaf, adapted) if adapted else [leaf]
        except Mismatch as mismatch:
            return self._refuse(
                leaf, f"its LoRA factors cannot stay apart: {mismatch}. A plain layer takes them merged."
            )
        try:
            scaled = self._with_scales(base)
            if len(scaled) > 1 and adapted and not factors:
                raise Mismatch("it has an adapter, which cannot be merged into codes. Keep that apart with fx.lora")
        except Mismatch as mismatch:
            return self._refuse(leaf, f"it cannot stay quantized: {mismatch}.")
        return [*scaled, *factors]

    def _refuse(self, leaf: Leaf, reason: str) -> list[Leaf]:
        self._result.problems.append(unsuited(leaf.path, reason))
        return [leaf]

    def _with_scales(self, leaf: Leaf) -> list[Leaf]:
        if not self._codes.scales or (scales := follow(leaf.value, self._codes.scales.get)) is None:
            return [leaf]
        rule = next(self._codes.rule_of[name] for name in leaf.value.sources() if name in self._codes.rule_of)
        new = self._beside(leaf, rule.place(leaf.keys))
        value = scales.value if new.slot is None else scales.fitted(new.slot.shape)
        for twin in leaf.twins:
            if (other := follow(twin, self._codes.scales.get)) is None:
                raise Mismatch("it is shared with a weight that does not stay quantized")
            self._result.must_agree.append((scales.value, other.value))
        return [leaf._replace(is_codes=True), new._replace(value=value, codes_path=leaf.path)]

    def _with_factors(self, leaf: Leaf, adapted: Sequence[str]) -> list[Leaf]:
        factors, places = self._request.factors, self._finder.places(leaf)
        # Factors that are fresh start anew, on top of the merged weight.
        if places is None or all(slot_at(self._request, place) in self._result.settled for place in places):
            return [leaf]
        if obstacle := next(filter(None, (factors[name].obstacle for name in adapted)), None):
            raise Mismatch(obstacle)
        updates = {layer: follow(layer, self._update_of) for layer in _layers(leaf.value)}
        if not any(updates.values()):
            return [leaf]
        if leaf.twins:
            raise Mismatch("the weight is shared between layers")
        added = [self._beside(leaf, place) for place in places]
        leaves = [leaf._replace(value=_on_bases(leaf.value, factors))]
        a, b = _stacked_factors(leaf.value, updates)
        if (layer_scale := self._finder.scale(leaf, places)) != 1:
            # The layer multiplies by it again.
            b = b.then(scale(1 / layer_scale))
        if slots := self._finder.slots(places):
            shapes = slots[0].shape, slots[1].shape
            if shapes != (a.shape, b.shape) == matrix_shapes(leaf.value.shape, *shapes):
                a, b = a.then(reshape(shapes[0])), b.then(reshape(shapes[1]))
        for new, value in zip(added, (a, b), strict=True):
            if new.slot is not None and new.slot.shape != value.shape:
                found, wanted = format_shape(value.shape), format_shape(new.slot.shape)
                raise Mismatch(f"the adapter gives {found} for {new.path}, which is {wanted} in the model")
            leaves.append(new._replace(value=value))
        return leaves

    def _update_of(self, value: Value) -> LowRank | None:
        factors = None if value.inputs else self._request.factors.get(value.entries()[0])
        if factors is None and isinstance(value.operation, Decoded):
            factors = self._request.factors.get(value.sources()[0])
        return None if factors is None else LowRank.of(factors.a, factors.b, is_in_out=factors.is_in_out)

    def _beside(self, leaf: Leaf, place: Path) -> Leaf:
        """A leaf like `leaf` at another place, which must be free."""
        slot = slot_at(self._request, place)
        if slot is None and self._request.model is not None:
            raise Mismatch(f"the model has no leaf {'/'.join(place)}")
        if place in self._taken or slot in self._result.settled:
            raise Mismatch(f"{'/'.join(place)} is fresh, or is filled by another tensor")
        self._taken.add(place)
        self._result.settled.update([slot] if slot else [])
        return leaf._replace(path=slot.path if slot else "/".join(place), keys=place, slot=slot, twins=())


def _layers(value: Value) -> Iterator[Value]:
    """The entries of a stacked leaf, or else the leaf's own value."""
    if isinstance(value.operation, Stack):
        for entry in value.inputs:
            yield from _layers(entry)
    else:
        yield value


def _stacked_factors(whole: Value, updates: Mapping[Value, LowRank | None]) -> list[Value]:
    """Zeros stand for the ranks that an entry of a stack lacks, and for an entry with no adapter."""
    rank = max(update.rank for update in updates.values() if update)
    pairs = {layer: update.matrices(rank) for layer, update in updates.items() if update}
    zeros = [constant(0, factor.shape, factor.dtype) for factor in next(iter(pairs.values()))]

    def factor(value: Value, side: int) -> Value:
        if not isinstance(value.operation, Stack):
            return Value.of(Decoded(pairs.get(value, zeros)[side], f"LoRA factor {'ab'[side]}"), [value])
        return Value.of(value.operation, [factor(entry, side) for entry in value.inputs])

    return [factor(whole, 0), factor(whole, 1)]


def _on_bases(value: Value, factors: Mapping[str, AdaptedWeight]) -> Value:
    """The same value, made from the weights as they are without the adapter."""
    if not value.inputs:
        name = value.entries()[0]
        return Value(factors[name].base, name) if name in factors else value
    inputs = [_on_bases(source, factors) for source in value.inputs]
    # Codes never had the adapter in them.
    if isinstance(value.operation, Decoded) or inputs == list(value.inputs):
        return value
    if value.operation is None:
        return Value(inputs[0].tensor, value.name, None, inputs, in_out=value.in_out)
    return Value.of(value.operation, inputs)
