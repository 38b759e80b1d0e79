"""The weights that a model folder holds already, which a write into it would replace."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from fluximport.formats.detect import read_file
from fluximport.formats.larger_model import Sizes, check_not_larger
from fluximport.formats.output_kinds import STATE_DICT
from fluximport.formats.reading import FileContents, Reading, errors_about, path_inside
from fluximport.storage.output import Output
from fluximport.text import listing

INDEX_SUFFIX = ".index.json"


def weight_files(folder: Output, stem: str = "model") -> list[str]:
    """The files of a folder that `write_safetensors_shards` replaces."""
    names, single = folder.files(), f"{stem}.safetensors"
    pattern = re.escape(stem) + r"-\d{5,}-of-(\d{5,})\.safetensors"
    totals = {name: int(found[1]) for name in names if (found := re.fullmatch(pattern, name))}
    counts = Counter(totals.values())
    indexed = {member.rpartition("/")[2] for member in _weight_map(folder, stem).values()}
    # A stray shard, which is in no index and in no whole set, is not part of an earlier output.
    shards = {name for name, total in totals.items() if counts[total] == total or name in indexed}
    return [name for name in names if name in shards or name in (single, single + INDEX_SUFFIX)]


def _weight_map(folder: Output, stem: str) -> dict[str, str]:
    """The shard of each tensor, by the folder's index. A damaged index names none."""
    try:
        weight_map = json.loads((folder / f"{stem}.safetensors{INDEX_SUFFIX}").read_bytes())["weight_map"]
        return {name: str(member) for name, member in weight_map.items()}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def check_earlier_weights(folder: Output, stem: str, new_files: Collection[str], new: Sizes) -> None:
    """Raise unless the `new` tensors, in files of these names, may take the place of the folder's weights."""
    with earlier_weights(folder, stem, new_files) as earlier:
        old = earlier.tree
        if unknown := [name for name in _weight_map(folder, stem) if name not in old and name not in new]:
            raise folder.error(
                f"it holds a model with a shard missing, whose tensors {listing(unknown, 3)} this write lacks. "
                "Choose another path, or remove those weights first."
            )
        check_not_larger(folder, old, new)


@contextmanager
def earlier_weights(folder: Output, stem: str, others: Collection[str] = ()) -> Iterator[FileContents]:
    """The tensors and the metadata of the folder's weights of this stem, and of the `others` files that exist.

    The files are read one by one, so that a model counts even if a shard or the index is missing.
    """
    with errors_about(folder.name):
        indexed = [path_inside(member, "shard") for member in dict.fromkeys(_weight_map(folder, stem).values())]
    earlier = FileContents({})
    with closing(Reading()) as reading:
        for name in dict.fromkeys([*weight_files(folder, stem), *indexed, *others]):
            member = folder / name
            try:
                file = reading.adopt(member.open())
            except FileNotFoundError:
                continue
            if name.endswith(INDEX_SUFFIX) or not file.size or not member.is_of_kind(STATE_DICT):
                continue
            contents = read_file(file, reading)
            earlier.tree |= contents.tree
            earlier.metadata |= contents.metadata
        yield earlier
