"""Pairing parameters with a template's tensors, by planning the import that would have made them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fluximport.checkpoint import Checkpoint, Source, lora_factors_of, open_checkpoint, packed_weights_of
from fluximport.diagnostics.messages import check, error_of, report_warnings
from fluximport.errors import Problem, RuleError, unsuited
from fluximport.exporting.lora import KernelFactors, merged, scaled_factors
from fluximport.exporting.resize import resized_tensors
from fluximport.loading.arguments import Unused, checked_reading_options
from fluximport.loading.importer import match
from fluximport.rules import Rule
from fluximport.rules.engine import pipeline
from fluximport.rules.engine.matching import Matching
from fluximport.rules.expectations import ExpectOfModel
from fluximport.rules.model import Slot
from fluximport.rules.moves import Fresh
from fluximport.rules.rule import checked_rules
from fluximport.rules.values import Mismatch
from fluximport.saving import structure
from fluximport.saving.hosts import on_first_process
from fluximport.saving.saved import open_params
from fluximport.targets import Target, target_of
from fluximport.targets.trees import as_tree
from fluximport.tensors import LazyTensor, Storage, is_floating


@dataclass(frozen=True)
class Pairing:
    template: Checkpoint
    """Under the names of the output, which have the prefix that `strip_prefix` dropped."""
    matching: Matching
    leaves: Mapping[Slot, LazyTensor]
    factors: Mapping[Slot, KernelFactors]
    """The LoRA factors of each kernel that has some."""
    heading: str
    import_from: Callable[[Checkpoint], Matching]
    """Plans the import itself, `fresh` rules included, from a checkpoint with the template's names."""
    params_files: Sequence[Storage] = ()
    """The files that the parameters are read from."""

    @property
    def names(self) -> dict[str, str]:
        """For each name that the rules see, the name in the output."""
        return dict(zip(self.matching.tensors, self.template, strict=True))

    def refuse(self, problems: Sequence[Problem]) -> None:
        if problems:
            raise error_of(self.heading, problems)

    def check_can_cast(self, dtype: np.dtype[Any] | None) -> None:
        if dtype is not None and packed_weights_of(self.template):
            raise RuleError(f"{self.heading} The parameters stay quantized, so dtype= has no weights to cast.")

    def left_out_leaves(self, adapted: Checkpoint) -> dict[Slot, LazyTensor]:
        """The leaves that the parameters leave out, as the import made them from the template with its adapter.

        A kernel has the adapter merged in, unless the model's factors took it. Factors alone do not show which.
        """
        left_out = {leaf.slot for leaf in self.matching.leaves if leaf.slot and leaf.slot not in self.leaves}
        found: dict[Slot, LazyTensor] = {}
        for leaf in self.import_from(adapted).leaves if left_out else ():
            if leaf.slot in left_out and leaf.slot is not None:
                found[leaf.slot] = _unrounded(leaf.value.tensor)
        return found

    def merged_leaves(self) -> dict[Slot, LazyTensor]:
        """The leaves, with each pair of LoRA factors added to its kernel. A kernel that is absent is the template's."""
        names = self.names
        imported = self.left_out_leaves(self.template) if lora_factors_of(self.template) else {}
        packed = {name for stored in packed_weights_of(self.template).values() for name in stored}
        leaves, problems = dict(self.leaves), []
        for leaf in self.matching.leaves:
            if leaf.slot is None or leaf.slot not in self.factors:
                continue
            try:
                if packed.intersection(names[name] for name in leaf.value.sources()):
                    raise Mismatch("LoRA factors cannot be merged into codes. Use fx.export_adapter, or a dense model")
                kernel = leaves.get(leaf.slot) or imported.get(leaf.slot) or leaf.value.tensor
                leaves[leaf.slot] = merged(leaf.value, kernel, self.factors[leaf.slot])
            except Mismatch as mismatch:
                problems.append(unsuited(leaf.path, f"{mismatch}."))
        self.refuse(problems)
        return leaves


def _unrounded(tensor: LazyTensor) -> LazyTensor:
    """A weight with an adapter merged in is rounded to the dtype in which it is read, and 16 bits would lose much."""
    return tensor.astype(np.float32) if tensor.dtype.itemsize == 2 and is_floating(tensor.dtype) else tensor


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
    with ExitStack() as stack:
        files: Sequence[Storage] = ()
        if isinstance(params, str | os.PathLike):
            saved = stack.enter_context(open_params(params, reading_options.get("storage_options")))
            params = structure.unflatten(saved.structure, lambda name, _: saved.tensors[name])
            files = saved.files
        target, given = _given_leaves(params, like)

        def run(tensors: dict[str, LazyTensor]) -> None:
            leaves = {slot: tensors[slot.path] for slot in given}
            with _paired(template, reading_options, rules, target, leaves, unused, resize) as pairing:
                work(replace(pairing, params_files=files))

        on_first_process({slot.path: leaf for slot, leaf in given.items()}, run)


def open_pairing(
    params: Any,
    rules: Iterable[Rule],
    template: Source,
    like: Any,
    unused: Unused,
    reading_options: dict[str, Any],
    lazy_leaf: Callable[[Any, str], LazyTensor],
) -> AbstractContextManager[Pairing]:
    """The pairing in every process, of leaves that `lazy_leaf(leaf, path)` views. Leaving it closes the template."""
    target, given = _given_leaves(params, like)
    leaves = {slot: lazy_leaf(leaf, slot.path) for slot, leaf in given.items()}
    return _paired(template, reading_options, rules, target, leaves, unused, resize=False)


def _given_leaves(params: Any, like: Any) -> tuple[Target, dict[Slot, Any]]:
    target = target_of(params if like is None else like, only_to_run=True)
    entries = target.slots_of(as_tree(params))
    return target, {slot: entry.leaf for slot, entry in entries.items() if _has_values(slot, entry.leaf)}


@contextmanager
def _paired(
    template: Source,
    reading_options: dict[str, Any],
    rules: Iterable[Rule],
    target: Target,
    leaves: Mapping[Slot, LazyTensor],
    unused: Unused,
    resize: bool,
) -> Iterator[Pairing]:
    options = dict(checked_reading_options(reading_options))
    prefix = options.pop("strip_prefix", None)
    # False reads the base alone, though its folder may hold an adapter from an earlier export.
    options["adapter"] = options.get("adapter") or False
    with open_checkpoint(template, **options) as whole:
        yield _pair(whole, prefix, checked_rules(rules), target, leaves, unused, resize)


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
    rules = [rule for rule in listed if _applies_to_export(rule)]
    checkpoint = open_checkpoint(whole, strip_prefix=prefix)
    matching = match(checkpoint, rules, target, keep_factors=False)
    if _needs_dense(checkpoint, matching, leaves):
        return _pair(open_checkpoint(whole, dequantize=True), prefix, listed, target, leaves, unused, resize)
    if resize and (resized := resized_tensors(matching)):
        matching = pipeline.match(replace(matching.request, tensors={**matching.tensors, **resized}))

    factors = scaled_factors(matching, leaves)
    heading = f"Cannot export to the layout of {whole.source}."
    if matching.unused and matching.missing and not factors.slots and _look_like_factors(leaves):
        heading += " params holds only LoRA factors, so pass the whole model as like=, to show their layers."
    elif matching.unused and not target.infers:
        heading += " If the import inferred rules from like=, pass the same like= here."
    if len(rules) < len(listed):
        heading += " fx.fresh has no effect on an export: the template must have those layers, at their new sizes."
    # Parameters with LoRA factors may leave out the frozen base.
    absent = [] if factors.slots else [leaf.path for leaf in matching.leaves if leaf.slot not in leaves]
    check(
        matching,
        heading,
        unused=matching.unused if unused == "error" else [],
        missing=[slot for slot in matching.missing if slot in leaves and slot not in factors.slots],
        others=[unsuited(path, "it is in like= and not in params.") for path in absent],
        is_export=True,
        for_missing="They would be lost. Add a rule (for LoRA factors, fx.lora with the layer's alpha / rank as "
        "scale=), use a template that has them, or take them out of params",
    )
    report_warnings(matching, whole.source, warn_of_unused=unused == "warn")

    def import_from(source: Checkpoint) -> Matching:
        return match(open_checkpoint(source, strip_prefix=prefix), listed, target)

    pairing = Pairing(whole, matching, leaves, factors.by_kernel, heading, import_from)
    pairing.refuse(factors.problems)
    return pairing


def _look_like_factors(leaves: Iterable[Slot]) -> bool:
    """This only chooses the words of an error, so names will do."""
    return all("lora" in slot.path.lower() for slot in leaves)


def _applies_to_export(rule: Rule) -> bool:
    """A fresh leaf has been trained since, and must not be lost. One that the model never uses can stay behind."""
    return rule.if_unused if isinstance(rule, Fresh) else not isinstance(rule, ExpectOfModel)


def _needs_dense(checkpoint: Checkpoint, matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> bool:
    """Whether the template is quantized, and the parameters are its dense weights and not its codes and scales."""
    if not packed_weights_of(checkpoint):
        return False
    claimed = {name for leaf in matching.leaves for name in leaf.value.sources()}
    if any(claimed.intersection(stored[1:]) for stored in packed_weights_of(checkpoint).values()):
        return False
    lacks_kernels = any(slot in leaves for slot in matching.missing)
    return lacks_kernels or any(stored[0] in claimed for stored in packed_weights_of(checkpoint).values())
