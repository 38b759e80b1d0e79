"""Which file of a folder holds the weights."""

import os
import re
from contextlib import closing, suppress

from fluximport.errors import warn
from fluximport.formats.reading import Refusal, errors_about, path_inside
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.messages import about
from fluximport.storage.sources import StorageOptions, locate
from fluximport.tensors import Storage
from fluximport.text import listing

_INDEX = ".index.json"
# In transformers' and diffusers' order of preference.
_SAFETENSORS_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.safetensors")
_TORCH_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pkl")
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|(rng|random)_states?(_\d+)?)\.\w+")
# Beside DeepSpeed's model file: its optimizer's parts, and the further ranks of ZeRO stage 3, which repeat the first.
_DEEPSPEED_EXTRAS = re.compile(r".*_optim_states\.pt|zero_pp_rank_[1-9]\d*_mp_rank_\d+_model_states\.pt")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5,})(?=\.)")
# A variant such as fp16 comes after "index" today, and came before it in older diffusers.
_VARIANT_INDEX = re.compile(r"(.+)\.(index\.[^.]+|[^.]+\.index)\.json")
_PARTS_ADVICE = " If they are tensor-parallel parts, say how each tensor is cut with parts=."
_LONGEST_TAG = 255


def open_source(source: str | os.PathLike[str], storage_options: StorageOptions = None) -> tuple[Storage, Folder]:
    """The file that `source` names, or the one that stands for it if it is a folder; and the folder of that file."""
    file, folder = locate(source, storage_options)
    with errors_about(folder.name):
        return locate_weights(folder) if file is None else (file, folder)


def warn_of_adapter(folder: Folder, file: Storage) -> None:
    """Warn if the folder has an adapter beside `file`, which was chosen to stand for it."""
    if not file.name.endswith(ADAPTER_WEIGHTS) and any(folder.map(folder.holds, ADAPTER_WEIGHTS)):
        cause = (
            "the folder has both a model and an adapter, and only the model is read. "
            f"Pass adapter={folder.name!r} to apply the adapter, or name {file.name} to read the model alone."
        )
        warn(about(folder.name, cause))


def open_weights(folder: Folder) -> Storage:
    return locate_weights(folder)[0]


def locate_weights(folder: Folder, *, follow_latest: bool = True) -> tuple[Storage, Folder]:
    """The file, or the index of shards, that stands for a model's folder; and the folder that it lies in."""
    unavailable = None
    for name in (*_SAFETENSORS_NAMES, *_TORCH_NAMES):
        for member in (name, name + _INDEX):
            try:
                return folder.open(member), folder
            except Unavailable as error:
                unavailable = unavailable or error
            except FileNotFoundError:
                pass
    try:
        members = sorted(folder.members())
        if (only := _only_weights(members)) is None:
            if follow_latest and "latest" in members and (latest := latest_step(folder)):
                return locate_weights(latest, follow_latest=False)
            only = _lone_file(members)
        return folder.open(only), folder
    except Refusal as refusal:
        if unavailable is None:
            raise
        raise type(unavailable)(f"{unavailable}. Of what is cached, {about(folder.name, refusal)}") from unavailable


def _only_weights(members: list[str]) -> str | None:
    if ".metadata" in members or "__0.metadata" in members:
        return ".metadata" if ".metadata" in members else "__0.metadata"
    candidates = _candidates(members)
    for suffixes in ((".safetensors",), _TORCH_SUFFIXES, (".nemo",)):
        files = [name for name in candidates if name.endswith(suffixes)]
        shards = [name for name in files if (match := _SHARD_NUMBER.search(name)) and int(match[1]) > 1]
        indexes = [n for n in candidates if n.endswith(_INDEX) and n.removesuffix(_INDEX).endswith(suffixes)]
        if shards and not indexes:
            indexes = [n for n in candidates if (match := _VARIANT_INDEX.fullmatch(n)) and match[1].endswith(suffixes)]
        if shards and not indexes:
            raise Refusal(f"the folder has shards ({listing(shards, 2)}) but their index, *{_INDEX}, is missing")
        found = indexes + [name for name in files if not (indexes and _SHARD_NUMBER.search(name))]
        if len(found) > 1:
            advice = _PARTS_ADVICE if any(re.match(r"consolidated\.\d+\.|mp_rank_\d", name) for name in found) else ""
            raise Refusal(f"the folder has several weight files: {listing(found)}. Name the one to read.{advice}")
        if found:
            return found[0]
    return None


def _candidates(members: list[str]) -> list[str]:
    candidates = [name for name in members if not _NOT_WEIGHTS.fullmatch(name)]
    others = [name for name in candidates if not _DEEPSPEED_EXTRAS.fullmatch(name)]
    return others if any(name.endswith("_model_states.pt") for name in others) else candidates


def latest_step(folder: Folder) -> Folder | None:
    """The folder that DeepSpeed's `latest` names. None if that file is no such name, as a checkpoint is not."""
    with closing(folder.open("latest")) as file:
        tag = file.read(0, file.size).decode(errors="replace").strip() if file.size <= _LONGEST_TAG else ""
    if not tag or not tag.isprintable() or "\ufffd" in tag:
        return None
    with suppress(FileNotFoundError):
        if (step := folder.subfolder(path_inside(tag, "step"))).members():
            return step
    raise Refusal(f"its file `latest` names the folder {tag}, which is missing or empty")


def _lone_file(members: list[str]) -> str:
    """The one file of a folder where no name has a usual ending."""
    if any(name.endswith(".distcp") for name in members):
        raise Refusal("the folder has .distcp files but their .metadata is missing; the save did not finish")
    if "_METADATA" in members or "_CHECKPOINT_METADATA" in members:
        raise Refusal("it is an Orbax checkpoint. Read it with load_params.")
    candidates = _candidates(members)
    if len(candidates) == 1 and not candidates[0].endswith((".json", ".md", ".txt")):
        return candidates[0]
    contents = f"It has {listing(members)}." if members else "Name the file to read."
    raise Refusal(f"found no PyTorch or safetensors weights in the folder. {contents}")
