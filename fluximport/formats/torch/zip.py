"""The zip archives that `torch.save` has written since PyTorch 1.6, and TorchScript's."""

import re
from contextlib import suppress
from typing import Any

from fluximport.formats.archive import Archive, NoDirectory, data_start
from fluximport.formats.reading import FileContents, Reading, Refusal, cut_short
from fluximport.formats.streams import Window
from fluximport.formats.torch.legacy import tree_builder
from fluximport.formats.torch.pickles import views
from fluximport.formats.torch.pickles.machine import Machine
from fluximport.formats.torch.pickles.nodes import TorchStorage
from fluximport.formats.torch.pickles.tree import TreeBuilder
from fluximport.formats.torch.script import ScriptClasses
from fluximport.tensors import ComputedStorage, Storage
from fluximport.text import listing

# What `torch.save` itself puts into a zip.
_RECORD = re.compile(r"data\.pkl|data/.*|byteorder|version|\..*", re.DOTALL)
_OTHER_ARCHIVES = {
    "archive_format": "a torch.export archive (.pt2). Save the program's state_dict with torch.save instead",
    "serialized_exported_program.json": "a torch.export archive. Save its state_dict with torch.save instead",
    "model.json": "a TorchScript archive from before PyTorch 1.3, which is not supported",
    "model.weights.h5": "a Keras model, not a PyTorch checkpoint",
}


def read_torch_zip(file: Storage, reading: Reading) -> FileContents:
    return read_torch_archive(file, open_archive(file, reading), reading)


def open_archive(file: Storage, reading: Reading) -> Archive:
    try:
        archive = Archive(file, reading)
    except NoDirectory as error:
        if (needed := _least_size(file)) > file.size:
            raise cut_short(file.size, needed) from None
        raise Refusal(
            f"the file is cut short or damaged: it has {file.size} bytes, and no zip directory ends them ({error})"
        ) from None
    if reading.verify:
        archive.verify()
    return archive


def read_torch_archive(file: Storage, archive: Archive, reading: Reading) -> FileContents:
    root = _root(archive)
    graph = _load(archive, root, "data")
    if root + "constants.pkl" not in archive.members:
        contents = tree_builder(file, reading).contents(graph)
        contents.unread += [name for name in archive.members if not _RECORD.fullmatch(name.removeprefix(root))]
        return contents
    builder = tree_builder(file, reading, ScriptClasses(archive, root).members)
    return FileContents(builder.build(graph) or _frozen(archive, root, builder, reading), unread=["TorchScript code"])


def _frozen(archive: Archive, root: str, builder: TreeBuilder, reading: Reading) -> dict[str, Any]:
    constants = builder.build(_load(archive, root, "constants"))
    if not constants:
        return {}
    reading.remarks.append("the TorchScript module is frozen: its weights are constants that have no names")
    return {"constants": constants}


def _root(archive: Archive) -> str:
    """The folder that the members share. It is the name under which the file was first saved."""
    names = [name for name in archive.members if not name.startswith("__MACOSX/")]
    _refuse_other_archives(names)
    roots = [name.removesuffix("data.pkl") for name in names if name.rpartition("/")[2] == "data.pkl"]
    if not roots:
        raise Refusal(f"it is a zip archive with no data.pkl, so not a PyTorch checkpoint. It has {listing(names)}.")
    # A pickle near the top of the zip is the checkpoint's own, whatever lies in deeper folders.
    shallow = [root for root in roots if root.count("/") <= 1]
    roots = shallow or roots
    if len(roots) > 1:
        raise Refusal(f"the zip holds several checkpoints: {listing(roots)}")
    return roots[0]


def _refuse_other_archives(names: list[str]) -> None:
    """Refuse by name the zips that users may take for checkpoints."""
    for name in names:
        if name.count("/") <= 1 and (kind := _OTHER_ARCHIVES.get(name.rpartition("/")[2])):
            raise Refusal(f"it is {kind}")
    if names and all(name.endswith(".npy") for name in names):
        raise Refusal("it is a NumPy .npz archive. Pass np.load(path) as the source.")


def _load(archive: Archive, root: str, record: str) -> Any:
    """Read the pickle `record`, whose storages are in the folder of the same name."""
    order = archive.read(root + "byteorder") if root + "byteorder" in archive.members else b"little"
    if order not in (b"little", b"big"):
        raise Refusal("its byteorder record is neither little nor big")
    has_crcs = archive.members[f"{root}{record}.pkl"].CRC != 0
    opened: dict[str, Storage] = {}

    def resolve(identifier: Any) -> TorchStorage:
        kind, key, size = _storage_id(identifier)
        if key not in opened:
            opened[key] = _open_storage(archive, f"{root}{record}/{key}", has_crcs)
        if opened[key].size != size:
            raise Refusal(f"storage {key} should have {size} bytes, but the zip holds {opened[key].size}")
        return TorchStorage(opened[key], kind, order == b"big")

    return Machine(archive.open_header(f"{root}{record}.pkl")).load(resolve)


def _storage_id(identifier: Any) -> tuple[str, str, int]:
    match identifier:
        case "storage", cls, str(key), _, count:
            kind = views.storage_kind(cls)
            return kind, key, views.storage_bytes(kind, count)
    raise views.not_a_storage(identifier)


def _open_storage(archive: Archive, name: str, has_crcs: bool) -> Storage:
    if name not in archive.members:
        raise Refusal(f"the storage {name} is missing from the zip")
    storage = archive.open(name)
    if has_crcs and storage.size and archive.members[name].CRC == 0:
        cause = "it was saved under torch.serialization.skip_data, so the file has no values for it"
        return ComputedStorage(storage.name, storage.size, bytes, cause)
    return storage


def _least_size(file: Storage) -> int:
    """What a zip that has lost its end must have held, going by the pickle at its start."""
    sizes = {}

    def count(identifier: Any) -> None:
        _, key, size = _storage_id(identifier)
        sizes[key] = size

    end = 0
    with suppress(Refusal):
        if (start := data_start(file, 0)) is not None and start < file.size:
            machine = Machine(Window(file, start, file.size - start))
            machine.load(count)
            end = start + machine.stream.tell()
    return end + sum(sizes.values())
