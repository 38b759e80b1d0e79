"""Which files of a folder belong to an Orbax checkpoint. It needs no Orbax, which is slow to import."""

import json
import re

from fluximport.storage.output import Output
from fluximport.storage.output.base import is_temporary

ENTRY_POINTS = ("_METADATA",)

_DATABASE = r"(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
_RECORDS = r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt|array_metadatas/process_\d+"
_FILE = re.compile(f"{_DATABASE}|{_RECORDS}")
_FOLDER = re.compile(r"d|ocdbt\.process_\w+|array_metadatas")
# Without its database, Orbax gives each array a Zarr folder.
_ZARR_FILE = re.compile(r"\.zarray|zarr\.json|\d+(\.\d+)*|c(/\d+)*")


def is_orbax_folder(folder: Output) -> bool:
    return (folder / "_METADATA").state() == "file"


def orbax_files(folder: Output) -> list[str]:
    """The checkpoint's files by relative path, without any that a user has put among them."""
    arrays, found = _zarr_folders(folder), []
    for name, is_folder in folder.entries().items():
        if not is_folder:
            found += [name] if _FILE.fullmatch(name) else []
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
