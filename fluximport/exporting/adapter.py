"""`export_adapter`, which writes LoRA factors, and whatever else was trained, as a folder for PEFT."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fluximport.checkpoint import Checkpoint, Source, choices_of, open_checkpoint
from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG
from fluximport.errors import RuleError
from fluximport.exporting import lora
from fluximport.exporting.model_folder import ADAPTER, check_adapter_is_beside_its_base, config_bytes
from fluximport.exporting.pairing import Pairing, with_pairing
from fluximport.exporting.peft_layout import AdaptedLayer, peft_files
from fluximport.exporting.replacing import files_behind
from fluximport.exporting.reverse import is_as_imported, reverse, tied_groups
from fluximport.formats.safetensors_writer import write_safetensors_shards
from fluximport.loading.arguments import Unused, check_choices
from fluximport.rules import Rule
from fluximport.rules.engine.matching import leaf_problem
from fluximport.rules.values import Mismatch, Value
from fluximport.storage.output import resolve_output
from fluximport.tensors import LazyTensor
from fluximport.text import listing


def export_adapter(
    params: Any,
    folder: str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    *,
    template: Source,
    like: Any = None,
    unused: Unused = "error",
    **reading_options: Any,
) -> None:
    """Write the LoRA factors among `params` as a folder that PEFT loads onto the base model.

    Any other leaf that differs from the base, such as a trained head, is written whole, so no training is lost.

    The factors go back through the rules: a fused layer gets one update from those of its parts, whose ranks add up.
    A kernel that the rules compute, as `scale` and `apply` do, or whose inputs they mix with its outputs, is refused.
    `export_torch_ckpt` can merge such factors into the base.

    Args:
        params: A module, a pytree of arrays, or the path of what `save_params` wrote. With `like`, it may leave
            out the frozen base.
        folder: A local folder or an fsspec URL. An earlier adapter there is replaced, and other files stay. If
            it holds a whole model, that must be the base.
        rules: The rules that import the base.
        template: The base model's checkpoint. A folder or a Hub repository is named in the adapter's config.
        like: The `like` of the import, where that inferred rules and `params` is not a module itself.
        unused: What to do about tensors of the base that no rule claims.
        **reading_options: How to read the base, as for `open_checkpoint`. `storage_options` serves `params` and
            `folder` too.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Dict(fc=nnx.LoRALinear(3, 2, lora_rank=1, use_bias=False, rngs=nnx.Rngs(0)))
        >>> fx.export_adapter(model, "adapter", template={"fc.weight": model.fc.kernel[...].T})
        >>> list(fx.read_state_dict("adapter"))
        ['base_model.model.fc.lora_A.weight', 'base_model.model.fc.lora_B.weight']
    """
    check_choices(unused, "error")
    storage_options = reading_options.get("storage_options")
    # The new adapter takes the place of the one that was imported.
    earlier_adapter = reading_options.pop("adapter", None)
    output = resolve_output(folder, storage_options)
    if output.suffix in (".safetensors", ".bin", ".pt") and not output.is_folder():
        raise output.error("an adapter is a folder of weights and a config. Give a folder's name.")

    def write(pairing: Pairing) -> None:
        if not pairing.factors:
            raise RuleError(
                f"{pairing.heading} The parameters have no LoRA factors, such as nnx.LoRALinear's lora_a and lora_b. "
                "For a whole model, use fx.export_torch_ckpt."
            )
        if choices_of(pairing.template).adapters:
            raise RuleError(f"{pairing.heading} It has an adapter merged in, and the template must be the base alone.")
        if not earlier_adapter or all(leaf.slot in pairing.leaves for leaf in pairing.matching.leaves):
            write_files(pairing)
            return
        with open_checkpoint(pairing.template, adapter=earlier_adapter, storage_options=storage_options) as adapted:
            write_files(_with_adapted_leaves(pairing, adapted))

    def write_files(pairing: Pairing) -> None:
        layers = _layers(pairing)
        tensors, config = peft_files(pairing.template, layers, _trained(pairing))

        def small_files() -> dict[str, bytes]:
            check_adapter_is_beside_its_base(output, pairing.template)
            return {ADAPTER_CONFIG: config_bytes(config)}

        write_safetensors_shards(
            output.protecting([*pairing.params_files, *files_behind(pairing.template)]),
            tensors,
            # PEFT reads no index of shards.
            max_shard_bytes=sys.maxsize,
            stem=ADAPTER,
            small_files=small_files,
            metadata={"format": "pt"},
        )

    with_pairing(write, params, rules, template, like, unused, reading_options)


def _with_adapted_leaves(pairing: Pairing, adapted: Checkpoint) -> Pairing:
    """Add what the imported adapter changed outside the factors, such as a head, which the new one must keep."""
    changed = {name for name, whole in pairing.names.items() if adapted[whole] is not pairing.template[whole]}
    slots = {leaf.slot for leaf in pairing.matching.leaves if changed.intersection(leaf.value.sources())}
    leaves = {slot: tensor for slot, tensor in pairing.left_out_leaves(adapted).items() if slot in slots}
    return replace(pairing, leaves={**leaves, **pairing.leaves})


def _layers(pairing: Pairing) -> dict[str, AdaptedLayer]:
    """The update of each PyTorch module that has one, by the module's name."""
    template, names = pairing.matching.tensors, pairing.names
    parts: dict[str, list[lora.WeightUpdate]] = {}
    kinds = {}
    problems = []
    for leaf in pairing.matching.leaves:
        if leaf.slot is None or leaf.slot not in pairing.factors:
            continue
        try:
            for value in (leaf.value, *leaf.twins):
                for layer, source, update in lora.updates(value, pairing.factors[leaf.slot], template):
                    module = _module(layer, source, names)
                    parts.setdefault(module, []).append(update)
                    kinds[module] = template[source].shape, leaf.keys[-1] == "embedding"
        except Mismatch as mismatch:
            problems.append(leaf_problem(leaf.path, "no_peft_factors", detail=str(mismatch)))
    layers = {}
    for module, updates in parts.items():
        try:
            layers[module] = AdaptedLayer(lora.joined(updates), *kinds[module])
        except Mismatch as mismatch:
            problems.append(leaf_problem(module, "no_peft_factors", detail=str(mismatch)))
    pairing.refuse(problems)
    return layers


def _module(layer: Value, source: str, names: Mapping[str, str]) -> str:
    """The PyTorch module whose weight a kernel is made from."""
    entry = layer
    while entry.name is None and len(entry.inputs) == 1:
        entry = entry.inputs[0]
    # A tied head has a module of its own, though the file may hold its weight under the embedding's name only.
    is_alias = entry.name is not None and next(entry.operations(), None) is None
    name = entry.name if is_alias and entry.name else source
    module, _, tensor = names.get(name, name).rpartition(".")
    if tensor != "weight" or not module:
        raise Mismatch(f"PEFT adapts the weights of layers, and {name} is a bare parameter")
    if name.removesuffix("out_proj.weight") + "in_proj_weight" in names:
        raise Mismatch(f"nn.MultiheadAttention never calls {module}, so an adapter there has no effect")
    return module


def _trained(pairing: Pairing) -> dict[str, LazyTensor]:
    """The base's tensors that the parameters have changed, not rounded to the base's dtype."""
    sources = _sources_of_changed_leaves(pairing)
    if not sources:
        return {}
    matching, names = pairing.matching, pairing.names
    changed, problems = reverse(matching, pairing.leaves)
    pairing.refuse(problems)
    for group in tied_groups(matching):
        if sources.intersection(group):
            sources.update(group)
    trained = {}
    for name, tensor in changed.items():
        old = matching.tensors[name]
        if name in sources and not is_as_imported(old, tensor):
            # Arithmetic on the way back gives float64, which is more than the parameters held.
            is_widened = tensor.dtype == np.float64 and old.dtype != np.float64
            trained[names[name]] = tensor.astype(np.float32, name) if is_widened else tensor
    return trained


def _sources_of_changed_leaves(pairing: Pairing) -> set[str]:
    """The names of the base's tensors behind each leaf that is no longer as an import would make it."""
    sources: set[str] = set()
    unknown = []
    for leaf in pairing.matching.leaves:
        if leaf.slot is None or leaf.slot not in pairing.leaves:
            continue
        if leaf.value.tensor.problem is not None:
            unknown.append(leaf.path)
        elif not is_as_imported(leaf.value.tensor, pairing.leaves[leaf.slot]):
            sources.update(name for value in (leaf.value, *leaf.twins) for name in value.sources())
    if unknown:
        raise RuleError(
            f"{pairing.heading} It has no values, so any training of {listing(unknown, 3)} cannot be seen, and would "
            "be left out. Pass the base's checkpoint as the template, or only the LoRA factors, with like=."
        )
    return sources
