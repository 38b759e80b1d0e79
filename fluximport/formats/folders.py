"""Which file of a folder holds the weights."""

import os
import re
from contextlib import suppress

from fluximport.formats.reading import Refusal, blame
from fluximport.storage.folder import Folder
from fluximport.storage.sources import StorageOptions, locate
from fluximport.tensors import Storage
from fluximport.text import listing

_INDEX = ".index.json"
# In transformers' and diffusers' order of preference.
_SAFETENSORS_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.safetensors")
_TORCH_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pkl")
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|(rng|random)_states?(_\d+)?)\.\w+")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5,})(?=\.)")


def open_source(source: str | os.PathLike[str], storage_options: StorageOptions = None) -> tuple[Storage, Folder]:
    """The file that `source` names, or the one that stands for it if it is a folder; and its folder."""
    file, folder = locate(source, storage_options)
    with blame(folder.name):
        return file or open_weights(folder), folder


def open_weights(folder: Folder) -> Storage:
    """The file, or the index of shards, that stands for a model's folder."""
    for name in (*_SAFETENSORS_NAMES, *_TORCH_NAMES):
        for member in (name, name + _INDEX):
            with suppress(FileNotFoundError):
                return folder.open(member)
    return folder.open(_only_weights(sorted(folder.members())))


def _only_weights(members: list[str]) -> str:
    if ".metadata" in members or "__0.metadata" in members:
        return ".metadata" if ".metadata" in members else "__0.metadata"
    candidates = [name for name in members if not _NOT_WEIGHTS.fullmatch(name)]
    for suffixes in ((".safetensors",), _TORCH_SUFFIXES):
        files = [name for name in candidates if name.endswith(suffixes)]
        shards = [name for name in files if (match := _SHARD_NUMBER.search(name)) and int(match[1]) > 1]
        indexes = [n for n in candidates if n.endswith(_INDEX) and n.removesuffix(_INDEX).endswith(suffixes)]
        found = indexes + [name for name in files if not (indexes and _SHARD_NUMBER.search(name))]
        if shards and not indexes:
            raise Refusal(f"the folder has shards ({listing(shards, 2)}) but their index, *{_INDEX}, is missing")
        if len(found) > 1:
            raise Refusal(f"the folder has several weight files: {listing(found)}. Name the one to read.")
        if found:
            return found[0]
    if any(name.endswith(".distcp") for name in members):
        raise Refusal("the folder has .distcp files but their .metadata is missing; the save did not finish")
    if "_METADATA" in members or "_CHECKPOINT_METADATA" in members:
        raise Refusal("it is an Orbax checkpoint. Read it with load_params.")
    if len(candidates) == 1 and not candidates[0].endswith((".json", ".md", ".txt")):
        return candidates[0]
    contents = f"It has {listing(members)}." if members else "Name the file to read."
    raise Refusal(f"found no PyTorch or safetensors weights in the folder. {contents}")
