"""`export_torch_ckpt`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fluximport.checkpoint import Checkpoint, Source, open_checkpoint
from fluximport.diagnostics.messages import check, error_of, report_warnings
from fluximport.errors import CheckpointError, unsuited, warn
from fluximport.exporting.reverse import reverse
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.formats.torch.zip_writer import write_torch_zip
from fluximport.loading.arguments import Unused, check_byte_count, check_choices, checked_reading_options
from fluximport.loading.importer import match
from fluximport.progress import byte_progress
from fluximport.rules import Rule
from fluximport.rules.moves import Fresh
from fluximport.rules.rule import checked_rules
from fluximport.saving import structure
from fluximport.saving.params import check_output_path
from fluximport.saving.saved import open_params
from fluximport.targets import target_of
from fluximport.targets.arrays import as_lazy
from fluximport.targets.trees import as_tree
from fluximport.tensors import LazyTensor
from fluximport.text import listing

_DEFAULT_SHARD_BYTES = 5 * 10**9
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def export_torch_ckpt(
    params: Any,
    path: str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    *,
    template: Source,
    like: Any = None,
    unused: Unused = "error",
    max_shard_bytes: int | None = None,
    progress: bool | None = None,
    **reading_options: Any,
) -> None:
    """Write Flax parameters as a PyTorch state dict, by running the rules of their import backwards.

    Args:
        params: A pytree of arrays, an NNX module, or the path of what `save_params` wrote.
        path: A `.safetensors` file; a `.pt`, `.pth`, `.bin`, `.ckpt` or `.tar` file for `torch.load`; or else a
            folder, which gets safetensors under transformers' file names and keeps its other files.
        rules: The rules of the import. `fresh` rules are set aside, so that a trained head is never left out.
        template: Any checkpoint of the PyTorch model. It gives the names, dtypes and ties, and the values of
            whatever the rules skip.
        like: The `like` of the import, where that inferred rules and `params` is not an NNX module itself.
        unused: What to do about tensors of the template that no rule claims. If allowed, they are copied.
        max_shard_bytes: For a folder, the size at which a new shard starts. The default is 5 GB.
        progress: Whether to show a progress bar. By default, large exports show one on a terminal.
        reading_options: How to read the template, as for `open_checkpoint`. What `strip_prefix` drops is put back.

    >>> template, rules = {"fc.weight": np.zeros((1, 2), np.float32)}, [fx.linear("fc")]
    >>> fx.export_torch_ckpt({"fc": {"kernel": np.array([[3.0], [4.0]])}}, "fc.pt", rules, template=template)
    >>> fx.read_state_dict("fc.pt")
    {'fc.weight': array([[3., 4.]], dtype=float32)}
    """
    check_choices(unused, "error")
    is_folder = _is_folder(path, max_shard_bytes)
    with ExitStack() as stack:
        if isinstance(params, str | os.PathLike):
            saved = stack.enter_context(open_params(params))
            params = structure.unflatten(saved.structure, lambda name, _: saved.tensors[name])
        prefix = reading_options.pop("strip_prefix", None)
        whole = stack.enter_context(open_checkpoint(template, **checked_reading_options(reading_options)))
        if _is_same_file(path, template) and (reading_options.get("select") or whole.extras != whole.metadata):
            raise CheckpointError(
                f"{path}: it is the template, and holds more than these weights. Choose another path."
            )
        if is_folder and reading_options.get("select"):
            warn(
                f"{path} gets only the selected tensors, without their prefix. For a whole model that "
                "from_pretrained loads, pass that prefix as strip_prefix= and fx.skip the rest."
            )
        checkpoint = open_checkpoint(whole, strip_prefix=prefix)
        exported = _state_dict(params, checkpoint, rules, like, unused)
        tensors = dict(zip(whole, exported.values(), strict=True))
        metadata = {"format": "pt"} | whole.ties
        with byte_progress("Writing", sum(tensor.nbytes for tensor in tensors.values()), progress) as advance:
            if is_folder:
                size = max_shard_bytes or _DEFAULT_SHARD_BYTES
                write_safetensors_shards(path, tensors, max_shard_bytes=size, metadata=metadata, advance=advance)
            elif Path(path).suffix == ".safetensors":
                write_safetensors(path, tensors, metadata=metadata, advance=advance)
            else:
                write_torch_zip(path, tensors, advance=advance)


def _is_folder(path: str | os.PathLike[str], max_shard_bytes: int | None) -> bool:
    check_output_path(path)
    suffix = Path(path).suffix
    if max_shard_bytes is not None:
        check_byte_count("max_shard_bytes", max_shard_bytes)
        if suffix in _FILE_SUFFIXES:
            raise CheckpointError(f"{path}: shards go into a folder. Give a folder's name, or drop max_shard_bytes=.")
    elif suffix[1:].isalpha() and suffix not in _FILE_SUFFIXES and not Path(path).is_dir():
        raise CheckpointError(
            f"{path}: end a file's name in one of {listing(_FILE_SUFFIXES)}, or make the folder first."
        )
    return suffix not in _FILE_SUFFIXES


def _is_same_file(path: str | os.PathLike[str], template: Source) -> bool:
    return (
        not isinstance(template, Mapping) and Path(path).is_file() and Path(path).resolve() == Path(template).resolve()
    )


def _state_dict(
    params: Any, template: Checkpoint, rules: Iterable[Rule], like: Any, unused: Unused
) -> Mapping[str, LazyTensor]:
    target = target_of(params if like is None else like)
    given = target.slots_of(as_tree(params))
    listed = checked_rules(rules)
    matching = match(template, [rule for rule in listed if not isinstance(rule, Fresh)], target)
    heading = f"Cannot export to the layout of {template.source}."
    if matching.unused and not target.infers:
        heading += " If the import inferred rules from like=, pass the same like= here."
    if len(matching.request.rules) < len(listed):
        heading += " fx.fresh has no effect on an export: the template must have those layers, at their new sizes."
    check(
        matching,
        heading,
        unused=matching.unused if unused == "error" else [],
        missing=[slot for slot in matching.missing if slot in given],
        others=[
            unsuited(leaf.path, "it is in like= and not in params.")
            for leaf in matching.leaves
            if leaf.slot not in given
        ],
        is_export=True,
        for_missing="They would be lost. Add a rule, use a template that has them, or take them out of params",
    )
    report_warnings(matching, template.source, warn_of_unused=unused == "warn")
    slots = [leaf.slot for leaf in matching.leaves if leaf.slot]
    tensors, problems = reverse(matching, {slot: as_lazy(given[slot].leaf, slot.path) for slot in slots})
    if problems:
        raise error_of(heading, problems)
    return tensors
