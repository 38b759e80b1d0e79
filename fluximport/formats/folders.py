"""Which file of a folder holds the weights.

The first of these that the folder has is taken:

1. A name that transformers or diffusers gives, such as `model.safetensors`, alone or as an index of shards.
2. The `.metadata` of a distributed checkpoint, or else the files of its ranks.
3. The only safetensors file or index, then the only PyTorch one, then the only `.nemo`.
4. The weights in the subfolder that DeepSpeed's `latest` names.
5. The folder's only file, whatever its name.

Files such as `optimizer.pt` do not count. A folder that could mean two models is refused.
"""

import os
import re
from contextlib import closing, suppress

from fluximport.formats.reading import Refusal, errors_about, path_inside
from fluximport.formats.shards import SHARD_NUMBER, ShardIndex, whole_sets
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.messages import about
from fluximport.storage.sources import StorageOptions, locate
from fluximport.tensors import Storage
from fluximport.text import listing

_INDEX = ".index.json"
# In transformers' and diffusers' order of preference.
_SAFETENSORS_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.safetensors")
_TORCH_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
_USUAL_NAMES = tuple(name + ending for name in (*_SAFETENSORS_NAMES, *_TORCH_NAMES) for ending in ("", _INDEX))
_USUAL_STEMS = {name.partition(".")[0] for name in _USUAL_NAMES}
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pkl")
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|(rng|random)_states?(_\d+)?)\.\w+")
# Beside DeepSpeed's model file: its optimizer's parts, and the further ranks of ZeRO stage 3, which repeat the first.
_DEEPSPEED_EXTRAS = re.compile(r".*_optim_states\.pt|zero_pp_rank_[1-9]\d*_mp_rank_\d+_model_states\.pt")
# One file for each rank: FSDP2's, as verl names them, and the safetensors of torch.distributed.checkpoint.
_FSDP_RANK = re.compile(r"model_world_size_(\d+)_rank_\d+\.pt")
_DCP_RANK = re.compile(r"shard-\d{5,}-model-\d{5,}-of-(\d{5,})\.safetensors")
# A variant such as fp16 comes after "index" today, and came before it in older diffusers.
_VARIANT_INDEX = re.compile(r"(.+)\.(index\.[^.]+|[^.]+\.index)\.json")
_PARTS_ADVICE = " If they are tensor-parallel parts, say how each tensor is cut with parts=."
_LONGEST_TAG = 255


def open_source(source: str | os.PathLike[str], storage_options: StorageOptions = None) -> tuple[Storage, Folder]:
    """The file that `source` names, or the one that stands for it if it is a folder; and the folder of that file."""
    file, folder = locate(source, storage_options)
    with errors_about(folder.name):
        return locate_weights(folder) if file is None else (file, folder)


def open_weights(folder: Folder) -> Storage:
    return locate_weights(folder)[0]


def locate_weights(folder: Folder, *, follow_latest: bool = True) -> tuple[Storage, Folder]:
    """The file, or the index of shards, that stands for a model's folder; and the folder that it lies in."""
    unavailable = None
    for member in _USUAL_NAMES:
        try:
            file = folder.open(member)
        except Unavailable as error:
            unavailable = unavailable or error
        except FileNotFoundError:
            pass
        else:
            is_single = not member.endswith(_INDEX)
            if is_single and folder.holds(member + _INDEX):
                return _single_file_or_index(folder, member, file), folder
            return file, folder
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
        raise type(unavailable)(
            f"{unavailable}. Of what can be reached, {about(folder.name, refusal)}"
        ) from unavailable


def _single_file_or_index(folder: Folder, member: str, single: Storage) -> Storage:
    """Choose between a file and an index of the same name. An earlier save may have left either of them behind."""
    index_file = folder.open(member + _INDEX)
    index = ShardIndex.read(index_file)
    others = [shard for shard in index.shards if shard != member]
    if others and member in index.shards:
        single.close()
        return index_file
    index_file.close()
    if not index.is_switching and any(folder.map(folder.holds, others)):
        single.close()
        raise Refusal(
            f"the folder holds two models: {member}, and the shards of {member}{_INDEX}. One is probably left from an "
            f"earlier save. Delete that, or name the one to read, as in {folder.name}/{member}{_INDEX}"
        )
    return single


def passed_over(folder: Folder, chosen: str) -> list[str]:
    """The files of weights in other formats, or under other usual names, that lost to the `chosen` one."""
    if chosen in (*_USUAL_NAMES, *ADAPTER_WEIGHTS):
        order = ADAPTER_WEIGHTS if chosen in ADAPTER_WEIGHTS else _USUAL_NAMES
        later = order[order.index(chosen) + 1 :]
        names = [name for name in later if name != chosen + _INDEX]
        usual = [name for name, is_there in zip(names, folder.map(folder.holds, names), strict=True) if is_there]
        return usual if chosen in ADAPTER_WEIGHTS else usual + _other_saves(folder)
    if ".safetensors" not in chosen:
        return []
    names = [name for name in _candidates(sorted(folder.members())) if not SHARD_NUMBER.search(name)]
    names = [name for name in names if name not in ADAPTER_WEIGHTS]
    return [name for name in names if name.removesuffix(_INDEX).endswith(_TORCH_SUFFIXES)]


def _other_saves(folder: Folder) -> list[str]:
    """The files that have a model's usual stem and no usual name: `model.pt`, or shards that lack their index."""
    members = sorted(folder.visible_members())
    singles = [name for name in members if name.partition(".")[0] in _USUAL_STEMS and name not in _USUAL_NAMES]
    found = [name for name in singles if "." + name.partition(".")[2] in _TORCH_SUFFIXES]
    for shards in whole_sets(members):
        whole = SHARD_NUMBER.sub("", shards[0])
        if whole in _USUAL_NAMES and whole + _INDEX not in members:
            found += shards
    return found


def is_usual_name(member: str) -> bool:
    """Whether transformers or diffusers would load a file of this name as the folder's model."""
    return member in _USUAL_NAMES


def _only_weights(members: list[str]) -> str | None:
    """The file that stands for a folder in which no file has one of the usual names."""
    for metadata in (".metadata", "__0.metadata"):
        if metadata in members:
            return metadata
    candidates = _candidates(members)
    for pattern in (_FSDP_RANK, _DCP_RANK):
        if rank_file := _first_rank_file(candidates, pattern):
            return rank_file
    for suffixes in ((".safetensors",), _TORCH_SUFFIXES, (".nemo",)):
        if file := _only_file_of_format(candidates, suffixes):
            return file
    return None


def _first_rank_file(candidates: list[str], pattern: re.Pattern[str]) -> str | None:
    """The first file of a save that has one for each rank. It leads to the others."""
    # The pattern's group is a count of ranks or of files, which tells one save from another.
    saves: dict[str, str] = {}
    for name in candidates:
        if found := pattern.fullmatch(name):
            saves.setdefault(found[1], name)
    if len(saves) > 1:
        raise Refusal(f"the folder has the ranks of several saves: {listing(list(saves.values()))}. Name one.")
    return next(iter(saves.values()), None)


def _only_file_of_format(candidates: list[str], suffixes: tuple[str, ...]) -> str | None:
    """The one file or index of a format, or else the first of a whole set of shards that has no index."""
    files = [name for name in candidates if name.endswith(suffixes)]
    shards = [name for name in files if _is_one_of_several_shards(name)]
    indexes = _indexes(candidates, suffixes, has_shards=bool(shards))
    if indexes:
        return _the_only(indexes + [name for name in files if not SHARD_NUMBER.search(name)])
    if not shards:
        return _the_only(files)
    sets = whole_sets(shards)
    if not sets or sets[0] != files:
        raise Refusal(f"the folder has shards ({listing(shards, 2)}) but their index, *{_INDEX}, is missing")
    return files[0]


def _is_one_of_several_shards(name: str) -> bool:
    found = SHARD_NUMBER.search(name)
    return found is not None and int(found["count"]) > 1


def _indexes(candidates: list[str], suffixes: tuple[str, ...], *, has_shards: bool) -> list[str]:
    """The indexes of a format. That of a variant, such as fp16, counts only for shards that have no plain one."""
    plain = [name for name in candidates if name.endswith(_INDEX) and name.removesuffix(_INDEX).endswith(suffixes)]
    if plain or not has_shards:
        return plain
    return [name for name in candidates if (found := _VARIANT_INDEX.fullmatch(name)) and found[1].endswith(suffixes)]


def _the_only(files: list[str]) -> str | None:
    if len(files) > 1:
        advice = _PARTS_ADVICE if any(re.match(r"consolidated\.\d+\.|mp_rank_\d", name) for name in files) else ""
        raise Refusal(f"the folder has several weight files: {listing(files)}. Name the one to read.{advice}")
    return files[0] if files else None


def _candidates(members: list[str]) -> list[str]:
    """The files that may hold weights: all but hidden files and the usual state of a training run."""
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
