"""Which files of a folder belong to an Orbax checkpoint. It needs no Orbax, which is slow to import."""

import json
import os
import re

from fluximport.errors import CheckpointError
from fluximport.storage.output import Output, StorageOptions, resolve_output
from fluximport.storage.output.base import is_temporary
from fluximport.text import listing

ENTRY_POINTS = ("_METADATA",)

_DATABASE = r"(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
_RECORDS = r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt|array_metadatas/process_\d+"
_FILE = re.compile(f"{_DATABASE}|{_RECORDS}")
_FOLDER = re.compile(r"d|ocdbt\.process_\w+|array_metadatas")
# Without its database, Orbax gives each array a Zarr folder.
_ZARR_FILE = re.compile(r"\.zarray|zarr\.json|\d+(\.\d+)*|c(/\d+)*")


def find_orbax_folder(source: str | os.PathLike[str], storage_options: StorageOptions = None) -> Output | None:
    """The Orbax folder that `source` names: itself, or the one tree of a `CheckpointManager`'s step."""
    try:
        folder = resolve_output(source, storage_options)
    except CheckpointError:
        # An address that is only for reading, or a wrong one, which the readers explain.
        return None
    entries = folder.entries()
    if "_METADATA" in entries:
        return folder
    inner = [name for name, is_folder in entries.items() if is_folder and not is_temporary(name)]
    if "_CHECKPOINT_METADATA" in entries or list(entries) == inner == ["default"]:
        return _only_tree(folder, inner)
    # A training run's folder may have weights of its own beside its steps.
    if not any(name.endswith(".safetensors") for name in entries):
        for step in sorted(filter(str.isdecimal, inner), key=int, reverse=True):
            if (folder / step / "_CHECKPOINT_METADATA").exists():
                raise folder.error(f"it holds the steps of a run. Name one, such as the latest, {folder / step}")
    return None


def _only_tree(step: Output, subfolders: list[str]) -> Output:
    """The one subfolder of a `CheckpointManager`'s step that holds a tree of arrays."""
    trees = [name for name in subfolders if (step / name / "_METADATA").exists()]
    if not trees:
        raise step.error("this Orbax folder holds no tree of arrays, or its save did not finish")
    if len(trees) > 1:
        raise step.error(f"this step holds several trees, {listing(trees)}. Name one, as in {step / trees[0]}")
    return step / trees[0]


def orbax_files(folder: Output) -> list[str]:
    """The checkpoint's files by relative path, without any that a user has put among them."""
    arrays, found = _zarr_folders(folder), []
    for name, is_folder in folder.entries().items():
        if not is_folder:
            if _FILE.fullmatch(name):
                found.append(name)
        elif name in arrays:
            found += [f"{name}/{inner}" for inner in (folder / name).walk() if _ZARR_FILE.fullmatch(inner)]
        elif _FOLDER.fullmatch(name):
            found += [path for inner in (folder / name).walk() if _FILE.fullmatch(path := f"{name}/{inner}")]
    return found


def earlier_files(folder: Output) -> list[str]:
    """The files that a save into this folder replaces. A folder that has files, and no checkpoint, is refused."""
    files = orbax_files(folder)
    if "_METADATA" not in files:
        # What a killed save left does not count.
        own = {name.partition("/")[0] for name in files}
        if any(name not in own and not is_temporary(name) for name in folder.entries()):
            raise folder.error("this folder holds other files, and no earlier save. Choose a new or empty folder.")
    return files


def _zarr_folders(folder: Output) -> set[str]:
    try:
        metadata = json.loads((folder / "_METADATA").read_bytes())
        if metadata.get("use_ocdbt"):
            return set()
        leaves = metadata["tree_metadata"].values()
        return {".".join(str(key["key"]) for key in leaf["key_metadata"]) for leaf in leaves}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return set()
