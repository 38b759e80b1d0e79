"""Whether an export may take the place of its own template."""

from collections.abc import Collection, Mapping

from fluximport.checkpoint import Checkpoint, files_of, open_checkpoint, opened_of
from fluximport.errors import CheckpointError
from fluximport.formats.streams import Window
from fluximport.storage.output import Output
from fluximport.tensors import LazyTensor, Storage
from fluximport.tensors.views import as_view
from fluximport.text import listing


def files_behind(template: Checkpoint) -> list[Storage]:
    """The files behind a template, which may be a plain mapping of another checkpoint's tensors."""
    return list({*files_of(template), *_storages(template)})


def tensor_files(template: Checkpoint) -> set[Storage]:
    """The template's own files that hold its tensors."""
    return _storages(template) & set(files_of(template))


def _storages(template: Checkpoint) -> set[Storage]:
    return {_file(window.storage) for tensor in template.values() for window in as_view(tensor).windows()}


def _file(storage: Storage) -> Storage:
    return _file(storage._parent) if isinstance(storage, Window) else storage


def check_in_place(
    output: Output, entry: Output, tensors: Mapping[str, LazyTensor], rewritten: Collection[str] = ()
) -> dict[str, str]:
    """Raise unless `tensors` stand for all that the template at `entry` holds. The result is its metadata, to keep.

    `rewritten` names the entries beside the tensors that the export writes anew.
    """
    refusal = "it is the template, and holds more than these weights{}. Choose another path."
    try:
        old = open_checkpoint(entry.location, adapter=False, storage_options=entry.storage_options)
    except CheckpointError as error:
        raise output.error(refusal.format("")) from error
    with old:
        extras = [str(key) for key in old.extras if key not in old.metadata and key not in rewritten]
        if lost := opened_of(old).contents.unread + extras + _lost(old, tensors):
            raise output.error(refusal.format(f" ({listing(lost, 3)})"))
        return old.metadata


def _lost(old: Checkpoint, tensors: Mapping[str, LazyTensor]) -> list[str]:
    spellings = {name: (name, stored, f"{old.key}.{stored}") for name, stored in old.original_names.items()}
    return [name for name, names in spellings.items() if not any(each in tensors for each in names)]
