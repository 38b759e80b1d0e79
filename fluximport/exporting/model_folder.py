"""Writing a folder that transformers, diffusers or PEFT loads."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from fluximport.checkpoint import Checkpoint
from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG, PEFT_ROOT
from fluximport.checkpoint.settings import read_settings
from fluximport.errors import CheckpointError, warn
from fluximport.exporting.companions import companion_files
from fluximport.exporting.config import Config, Weights, agreeing_config
from fluximport.exporting.replacing import check_in_place, check_not_a_part, files_behind
from fluximport.formats.reading import errors_about
from fluximport.formats.safetensors_writer import weight_files
from fluximport.storage.folder import Folder
from fluximport.storage.output import Output

ADAPTER = "adapter_model"
_TRANSFORMERS = "model"
_DIFFUSERS = "diffusion_pytorch_model"
_OPEN_CLIP = "open_clip_model"
STEMS = (_TRANSFORMERS, _DIFFUSERS, _OPEN_CLIP, ADAPTER)
_CONFIG = "config.json"
_FACTOR = re.compile(r"(^|[._])lora[._]", re.IGNORECASE)


@dataclass(frozen=True)
class FolderContents:
    """What goes into a folder along with the tensors."""

    stem: str
    """The name of the weights, without its ending."""
    files: dict[str, bytes]
    kept_metadata: dict[str, str]


def folder_contents(output: Output, template: Checkpoint, weights: Weights, changes: Config) -> FolderContents:
    """Settle the files, and refuse a folder that they would harm."""
    source = model_folder(template)
    if any(select for select, _ in template._choices.narrowings):
        source = None
        warn(
            f"{output.name} gets only the selected tensors, without their prefix. For a whole model that "
            "from_pretrained loads, pass that prefix as strip_prefix= and fx.skip the rest."
        )
    files = companion_files(source, are_dense=weights.are_dense) if source else {}
    stem = _stem(output, template, weights.tensors, files)
    _check_loads(output, stem)
    kept_metadata = _check_replaces(output, stem, template, weights)

    name, other = (ADAPTER_CONFIG, _CONFIG) if stem == ADAPTER else (_CONFIG, ADAPTER_CONFIG)
    files.pop(other, None)
    described_in = source if name in files else None
    files = {member: data for member, data in files.items() if not (output / member).exists()}
    try:
        own, original = _read_config(output.as_folder(), name), _read_config(described_in, name)
    except CheckpointError:
        if changes:
            raise
        # No library reads it, so it cannot contradict the weights.
        return FolderContents(stem, files, kept_metadata)
    if stem == ADAPTER:
        # The ranks and scales belong to the factors, so here the template's come first.
        config = (own or {}) | (original or {}) | changes
    else:
        config = agreeing_config(own, original, weights, changes)
    if config != ((original if own is None else own) or {}):
        files[name] = config_bytes(config)
    return FolderContents(stem, files, kept_metadata)


def _read_config(folder: Folder | None, name: str) -> Config | None:
    with errors_about(folder.name if folder else name):
        return read_settings(folder, name)


def config_bytes(config: Config) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def model_folder(template: Checkpoint) -> Folder | None:
    """The template's folder, if that is what was named. A single file may lie among another model's."""
    opened = template._opened
    is_index = opened.file is not None and opened.file.name.endswith(".index.json")
    return opened.folder if opened.is_folder or is_index else None


def _has_weights(members: Collection[str], stem: str) -> bool:
    """In any format or variant, as `diffusion_pytorch_model.fp16.bin` is."""
    pattern = rf"(pytorch_)?{stem}(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin)"
    return any(re.fullmatch(pattern, member) for member in members)


def _stem(output: Output, template: Checkpoint, names: Collection[str], files: dict[str, bytes]) -> str:
    entry = [re.split(r"[/\\]", file.name)[-1]] if (file := template._opened.file) else []
    members = output.files()
    is_beside_a_config = _CONFIG in members or ADAPTER_CONFIG in members
    if _has_weights(entry, ADAPTER) or _is_peft(names) or (is_beside_a_config and all(map(_FACTOR.search, names))):
        return ADAPTER
    config = (output / _CONFIG).read_bytes() if _CONFIG in members else files.get(_CONFIG, b"")
    if _has_weights(members, _DIFFUSERS) or b'"_diffusers_version"' in config:
        return _DIFFUSERS
    is_folder = model_folder(template) is not None
    for stem in (_DIFFUSERS, _OPEN_CLIP):
        if _has_weights(entry, stem) and (is_folder or _has_weights(members, stem)):
            return stem
    return _TRANSFORMERS


def _is_peft(names: Collection[str]) -> bool:
    """Whether PEFT named these, and they are not the state dict of a whole model, in which each layer has its base."""
    adapted = {name[: found.start()] for name in names if (found := _FACTOR.search(name))}
    bases = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    return all(name.startswith(PEFT_ROOT) for name in names) and not (bases and adapted <= bases)


def _check_loads(output: Output, stem: str) -> None:
    """The new weights must be the ones that the folder's library loads."""
    members = output.files()
    if "model_index.json" in members and stem != ADAPTER:
        raise output.error("it is a diffusers pipeline. Name the folder of one of its models, such as unet.")
    if stem != ADAPTER and ADAPTER_CONFIG in members:
        if not _has_weights(members, stem):
            raise output.error(
                "it holds a PEFT adapter, which would stay in force, and these are a whole model's weights. "
                "Choose another folder, or write an adapter with fx.export_adapter."
            )
        warn(f"{output.name} also holds a PEFT adapter, which from_pretrained applies on top of the new weights.")
    if stem == _DIFFUSERS and (others := weight_files(output, _TRANSFORMERS)):
        warn(f"{output.name} also holds {others[0]}, which diffusers ignores and fluximport reads first. Remove it.")


def _check_replaces(output: Output, stem: str, template: Checkpoint, weights: Weights) -> dict[str, str]:
    names = weight_files(output, stem)
    entries = [output / name for name in names if name.startswith(f"{stem}.")]
    read = files_behind(template)
    if any((output / name).is_among(read) for name in names):
        kept: dict[str, str] = {}
        for entry in entries or [output / name for name in names]:
            kept |= check_in_place(output, entry, weights.tensors)
        return kept
    check_not_a_part(output, entries, weights.tensors)
    return {}
