"""Folders, wherever they are, and which of their files holds the weights."""

import re
from abc import ABC, abstractmethod
from contextlib import suppress

from fluximport.storage.reading import Reading, Refusal
from fluximport.tensors import Storage
from fluximport.text import listing

_INDEX = ".index.json"
# In transformers' and diffusers' order of preference.
_SAFETENSORS_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.safetensors")
_TORCH_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pkl")
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|(rng|random)_states?(_\d+)?)\.\w+")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5,})(?=\.)")


class Folder(ABC):
    name: str

    @abstractmethod
    def open(self, member: str) -> Storage:
        """Open a file by its relative path, or raise `FileNotFoundError`."""

    @abstractmethod
    def members(self) -> list[str]:
        """The names of the files directly inside, as far as they can be listed."""

    def open_named(self, member: object, role: str, reading: Reading) -> Storage:
        """Open a file that another file names, once however it is spelt.

        Links are followed, since the Hub's cache is made of them.
        """
        if not isinstance(member, str) or not member:
            raise Refusal(f"the name of a {role} is not text")
        parts = [part for part in member.split("/") if part != "."]
        if not member.isprintable() or {"", ".."} & set(parts) or re.search(r"[\\:]|%2[eEfF]|%5[cC]", member):
            raise Refusal(f"the {role} name {member!r} points outside its folder")
        if (path := "/".join(parts)) not in reading.named_files:
            try:
                reading.named_files[path] = reading.adopt(self.open(path))
            except FileNotFoundError:
                raise Refusal(f"the {role} {member} is missing from {self.name}") from None
        return reading.named_files[path]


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
