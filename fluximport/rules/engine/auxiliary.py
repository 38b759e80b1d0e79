"""The stage after assembly that adds scales and LoRA factors beside the leaves of their weights.

Until here, the rules have seen one weight: the codes of a quantized one, or a base with its adapter merged in.

    before    fc/kernel = transpose(base + update)
    after     fc/kernel = transpose(base),   fc/lora_a and fc/lora_b = the update's factors, after the same transpose
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fluximport.checkpoint.adapters.merged import AdaptedWeight
from fluximport.rules.auxiliary.low_rank import LowRank
from fluximport.rules.auxiliary.rules import LoraRule, rule_for
from fluximport.rules.auxiliary.tracking import follow
from fluximport.rules.engine.assemble import Assembled
from fluximport.rules.engine.codes import KeptCodes
from fluximport.rules.engine.lora_leaves import FactorFinder, matrix_shapes, slot_at
from fluximport.rules.engine.matching import Leaf, LeafRefusal, Request, refusing
from fluximport.rules.model import Path
from fluximport.rules.steps.affine import scale
from fluximport.rules.steps.arithmetic import Decoded, Stack
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import constant


def add_auxiliary_leaves(request: Request, codes: KeptCodes | None, assembled: Assembled) -> Assembled:
    """The same leaves, with those for scales and LoRA factors after the weights that they belong to."""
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
    adder = _LeafAdder(request, codes or KeptCodes(), result)
    return replace(result, leaves=[new for leaf in assembled.leaves for new in adder.leaves_for(leaf)])


class _LeafAdder:
    """Makes the auxiliary leaves, and notes in `result` which leaves they fill and what went wrong."""

    def __init__(self, request: Request, codes: KeptCodes, result: Assembled) -> None:
        self._request = request
        self._codes = codes
        self._result = result
        self._taken = {leaf.keys for leaf in result.leaves}
        self._finder = FactorFinder(request, result.leaves)

    def leaves_for(self, leaf: Leaf) -> list[Leaf]:
        """The weight's own leaf, followed by its scales and its factors if it has any."""
        adapted = [name for name in leaf.value.sources() if name in self._request.factors]
        try:
            with refusing(leaf.path, "unkept_factors"):
                base, *factors = self._with_factors(leaf, adapted) if adapted else [leaf]
            with refusing(leaf.path, "unkept_scales"):
                base, *scales = self._with_scales(base)
            if scales and adapted and not factors:
                raise LeafRefusal(leaf.path, "adapter_on_codes")
        except LeafRefusal as refusal:
            self._result.problems.append(refusal.problem)
            return [leaf]
        return [base, *scales, *factors]

    def _with_scales(self, leaf: Leaf) -> list[Leaf]:
        if not self._codes.scales or (scales := follow(leaf.value, self._codes.scales.get)) is None:
            return [leaf]
        rule = next(self._codes.rule_of[name] for name in leaf.value.sources() if name in self._codes.rule_of)
        new = self._beside(leaf, rule.place(leaf.keys), "scales")
        value = scales.value if new.slot is None else scales.fitted(new.slot.shape)
        for twin in leaf.twins:
            if (other := follow(twin, self._codes.scales.get)) is None:
                raise LeafRefusal(leaf.path, "shared_codes")
            self._result.must_agree.append((scales.value, other.value))
        return [leaf._replace(is_codes=True), new._replace(value=value, codes_path=leaf.path)]

    def _with_factors(self, leaf: Leaf, adapted: Sequence[str]) -> list[Leaf]:
        weights, places = self._request.factors, self._finder.places(leaf)
        # Factors that are fresh start anew, on top of the merged weight.
        if places is None or all(slot_at(self._request, place) in self._result.settled for place in places):
            return [leaf]
        for name in adapted:
            if obstacle := weights[name].obstacle:
                raise Mismatch(obstacle)
        updates = {layer: follow(layer, self._update_of) for layer in _layers(leaf.value)}
        if not any(updates.values()):
            return [leaf]
        if leaf.twins:
            raise LeafRefusal(leaf.path, "shared_adapter")
        return [leaf._replace(value=_on_bases(leaf.value, weights)), *self._factor_leaves(leaf, places, updates)]

    def _factor_leaves(self, leaf: Leaf, places: Sequence[Path], updates: Mapping[Value, LowRank | None]) -> list[Leaf]:
        added = [self._beside(leaf, place, "LoRA factors") for place in places]
        a, b = _stacked_factors(leaf.value, updates)
        if (layer_scale := self._finder.scale(leaf, places)) != 1:
            # The layer multiplies by it again.
            b = b.then(scale(1 / layer_scale))
        if slots := self._finder.slots(places):
            # The factors of an einsum keep the several axes of its kernel.
            wanted = slots[0].shape, slots[1].shape
            if wanted != (a.shape, b.shape) and matrix_shapes(leaf.value.shape, *wanted) == (a.shape, b.shape):
                a, b = a.then(reshape(wanted[0])), b.then(reshape(wanted[1]))
        for new, value in zip(added, (a, b), strict=True):
            if new.slot is not None and new.slot.shape != value.shape:
                raise LeafRefusal(leaf.path, "factor_shape", factor=new.path, shape=value.shape, wanted=new.slot.shape)
        return [added[0]._replace(value=a), added[1]._replace(value=b)]

    def _update_of(self, value: Value) -> LowRank | None:
        """The adapter's update of a tensor of the file, or of the codes that were decoded from one."""
        if value.inputs and not isinstance(value.operation, Decoded):
            return None
        weight = self._request.factors.get(value.sources()[0])
        return None if weight is None else LowRank.of(weight.a, weight.b, is_in_out=weight.is_in_out)

    def _beside(self, leaf: Leaf, place: Path, content: str) -> Leaf:
        """A leaf like `leaf` at another place, which must be free."""
        slot, path = slot_at(self._request, place), "/".join(place)
        if slot is None and self._request.model is not None:
            raise LeafRefusal(leaf.path, "no_auxiliary_leaf", place=path, content=content)
        if place in self._taken or slot in self._result.settled:
            raise LeafRefusal(leaf.path, "filled_auxiliary_leaf", place=path, content=content)
        self._taken.add(place)
        if slot is not None:
            self._result.settled.add(slot)
            path = slot.path
        return leaf._replace(path=path, keys=place, slot=slot, twins=())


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
