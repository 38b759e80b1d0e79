"""Whether an export may take the place of the weights that are in its output."""

from collections.abc import Mapping, Sequence

from fluximport.checkpoint import Checkpoint, files_of, open_checkpoint
from fluximport.errors import CheckpointError
from fluximport.formats.streams import Window
from fluximport.rules.engine.agreement import are_equal
from fluximport.storage.output import Output
from fluximport.tensors import LazyTensor, Storage
from fluximport.tensors.views import as_view
from fluximport.text import listing

# Two files of one model may differ by some buffers. Past this share, the export is a part of it or another model.
_MOST_LOST = 1 / 4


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


def check_in_place(output: Output, entry: Output, tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Raise unless `tensors` stand for all that the template at `entry` holds. The result is its metadata, to keep."""
    refusal = "it is the template, and holds more than these weights{}. Choose another path."
    try:
        old = open_checkpoint(entry.location, storage_options=entry.storage_options)
    except CheckpointError as error:
        raise output.error(refusal.format("")) from error
    with old:
        extras = [str(key) for key in old.extras if key not in old.metadata]
        if lost := old._opened.contents.unread + extras + _lost(old, tensors):
            raise output.error(refusal.format(f" ({listing(lost, 3)})"))
        return old.metadata


def check_not_a_part(output: Output, entries: Sequence[Output], tensors: Mapping[str, LazyTensor]) -> None:
    """A folder's name does not say which weights go, so a part of a model must not take the place of the whole."""
    for entry in entries:
        try:
            old = open_checkpoint(entry.location, storage_options=entry.storage_options)
        except (CheckpointError, FileNotFoundError):
            # The writer judges each of these files by itself.
            continue
        with old:
            total = sum(tensor.size for tensor in old.values())
            if sum(tensor.size for tensor in tensors.values()) >= (1 - _MOST_LOST) * total:
                continue
            lost = [name for name in _lost(old, tensors) if not _is_copy(old, name, tensors)]
            if sum(old[name].size for name in lost) > _MOST_LOST * total:
                raise output.error(
                    f"it holds a larger model, whose tensors {listing(lost, 3)} this export lacks. "
                    "Choose another folder, or remove those weights first."
                )


def _lost(old: Checkpoint, tensors: Mapping[str, LazyTensor]) -> list[str]:
    spellings = {name: (name, stored, f"{old.key}.{stored}") for name, stored in old.original_names.items()}
    return [name for name, names in spellings.items() if not any(each in tensors for each in names)]


def _is_copy(old: Checkpoint, name: str, kept: Mapping[str, LazyTensor]) -> bool:
    """Whether this is the second name of a tied weight."""
    return any(
        are_equal(old[name], old[other]) for other in kept if other in old and old[other].shape == old[name].shape
    )
