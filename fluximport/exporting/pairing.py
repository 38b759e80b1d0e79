"""Pairing parameters with a template's tensors, by planning the import that would have made them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import jax

from fluximport.checkpoint import Checkpoint, Source, open_checkpoint
from fluximport.diagnostics.messages import check, error_of, report_warnings
from fluximport.errors import Problem, unsuited
from fluximport.exporting.lora import Factors
from fluximport.exporting.resize import resized_tensors
from fluximport.loading.arguments import Unused, checked_reading_options
from fluximport.loading.importer import match
from fluximport.rules import Rule
from fluximport.rules.engine import pipeline
from fluximport.rules.engine.apart import factor_slots
from fluximport.rules.engine.matching import Matching
from fluximport.rules.expectations import ExpectHeadSize
from fluximport.rules.model import Slot
from fluximport.rules.moves import Fresh
from fluximport.rules.rule import checked_rules
from fluximport.saving import structure
from fluximport.saving.hosts import on_first_process
from fluximport.saving.saved import open_params
from fluximport.targets import Target, target_of
from fluximport.targets.trees import as_tree
from fluximport.tensors import LazyTensor, Storage


@dataclass(frozen=True)
class Pairing:
    template: Checkpoint
    """Under the names of the output, which have the prefix that `strip_prefix` dropped."""
    matching: Matching
    leaves: Mapping[Slot, LazyTensor]
    factors: Mapping[Slot, Factors]
    """The LoRA factors of each kernel that has some."""
    heading: str
    params_files: Sequence[Storage] = ()
    """The files that the parameters are read from."""

    @property
    def names(self) -> dict[str, str]:
        """For each name that the rules see, the name in the output."""
        return dict(zip(self.matching.tensors, self.template, strict=True))

    def refuse(self, problems: Sequence[Problem]) -> None:
        if problems:
            raise error_of(self.heading, problems)


def with_pairing(
    work: Callable[[Pairing], None],
    params: Any,
    rules: Iterable[Rule],
    template: Source,
    like: Any,
    unused: Unused,
    reading_options: dict[str, Any],
    *,
    resize: bool = False,
) -> None:
    """Call `work` while the files are open. If the arrays span processes, it runs in the first one only."""
    options = dict(checked_reading_options(reading_options))
    prefix = options.pop("strip_prefix", None)
    # False reads the base without a warning about an adapter in its folder, which may be an earlier export.
    options["adapter"] = options.get("adapter") or False
    with ExitStack() as stack:
        files: Sequence[Storage] = ()
        if isinstance(params, str | os.PathLike):
            saved = stack.enter_context(open_params(params, options.get("storage_options")))
            params = structure.unflatten(saved.structure, lambda name, _: saved.tensors[name])
            files = saved.files
        target = target_of(params if like is None else like)
        given = {
            slot: entry.leaf
            for slot, entry in target.slots_of(as_tree(params)).items()
            if _has_values(slot, entry.leaf)
        }

        def run(tensors: dict[str, LazyTensor]) -> None:
            leaves = {slot: tensors[slot.path] for slot in given}
            with open_checkpoint(template, **options) as whole:
                pairing = _pair(whole, prefix, checked_rules(rules), target, leaves, unused, resize)
                work(replace(pairing, params_files=files))

        on_first_process({slot.path: leaf for slot, leaf in given.items()}, run)


def _has_values(slot: Slot, leaf: Any) -> bool:
    """False for random keys and caches. An abstract weight passes, to be refused by name."""
    return bool(slot.places) and (slot.required or not isinstance(leaf, jax.ShapeDtypeStruct))


def _pair(
    whole: Checkpoint,
    prefix: str | None,
    listed: list[Rule],
    target: Target,
    leaves: Mapping[Slot, LazyTensor],
    unused: Unused,
    resize: bool,
) -> Pairing:
    rules = [rule for rule in listed if not isinstance(rule, Fresh | ExpectHeadSize)]
    checkpoint = open_checkpoint(whole, strip_prefix=prefix)
    matching = match(checkpoint, rules, target, keep_factors=False)
    if _needs_dense(checkpoint, matching, leaves):
        return _pair(open_checkpoint(whole, dequantize=True), prefix, listed, target, leaves, unused, resize)
    if resize and (resized := resized_tensors(matching)):
        matching = pipeline.match(replace(matching.request, tensors={**matching.tensors, **resized}))

    pairs = {base: pair for base, pair in factor_slots(matching).items() if all(slot in leaves for slot in pair)}
    placed = {slot for pair in pairs.values() for slot in pair}
    heading = f"Cannot export to the layout of {whole.source}."
    if matching.unused and not target.infers:
        heading += " If the import inferred rules from like=, pass the same like= here."
    if len(rules) < len(listed):
        heading += " fx.fresh has no effect on an export: the template must have those layers, at their new sizes."
    # Parameters with LoRA factors may leave out the frozen base.
    absent = [] if pairs else [leaf.path for leaf in matching.leaves if leaf.slot not in leaves]
    check(
        matching,
        heading,
        unused=matching.unused if unused == "error" else [],
        missing=[slot for slot in matching.missing if slot in leaves and slot not in placed],
        others=[unsuited(path, "it is in like= and not in params.") for path in absent],
        is_export=True,
        for_missing="They would be lost. Add a rule (fx.lora for LoRA factors), use a template that has them, "
        "or take them out of params",
    )
    report_warnings(matching, whole.source, warn_of_unused=unused == "warn")
    factors = {base: Factors(leaves[a], leaves[b]) for base, (a, b) in pairs.items()}
    return Pairing(whole, matching, leaves, factors, heading)


def _needs_dense(checkpoint: Checkpoint, matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> bool:
    """Whether the template is quantized, and the parameters are its dense weights and not its codes and scales."""
    if not checkpoint._packed:
        return False
    claimed = {name for leaf in matching.leaves for name in leaf.value.sources()}
    if any(claimed.intersection(stored[1:]) for stored in checkpoint._packed.values()):
        return False
    lacks_kernels = any(slot in leaves for slot in matching.missing)
    return lacks_kernels or any(stored[0] in claimed for stored in checkpoint._packed.values())
