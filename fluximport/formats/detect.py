"""Telling containers apart by their first bytes.

Each reader is imported only once a file calls for it, since a first import would otherwise wait for all of them.
"""

import re

from fluximport.formats import limits
from fluximport.formats.non_checkpoints import HEAD_BYTES, refuse_non_checkpoint
from fluximport.formats.reading import FileContents, Reading, Refusal, errors_about
from fluximport.formats.safetensors import read_safetensors
from fluximport.storage.folder import Folder
from fluximport.tensors import Storage
from fluximport.text import listing

_ZIP_SIGNATURE = b"PK\x03\x04"
_JSON = rb"(\xef\xbb\xbf)?\s*\{\s*[\"}]"
# Protocols 0 and 1 have no mark of their own, only the usual first instructions.
_PICKLE = rb"(?s)\x80[\x02-\x05]|L\d+L?\n|[}\]]q[\x00\x01]|\([dl]p\d|c[\w.]+\n[\w.]+\n|\([(c}\]X]"


def read_file(
    file: Storage, reading: Reading, folder: Folder | None = None, *, is_bundled: bool = False
) -> FileContents:
    """Read any container. Given its `folder`, the file may be an index of others there.

    A file that `is_bundled` in an archive cannot be a bundle itself, so the work stays bounded.
    """
    with errors_about(file.name):
        head = file.read(0, min(file.size, HEAD_BYTES))
        is_json_inside = head[8:].lstrip().startswith(b"{")
        if is_json_inside and 2 <= int.from_bytes(head[:8], "little") <= limits.HEADER_BYTES:
            return read_safetensors(file, head, reading)
        if head.startswith(_ZIP_SIGNATURE):
            return _read_zip(file, reading, is_bundled)
        if head[257:262] == b"ustar" and re.match(rb"[ -~]+\0", head):
            return _read_tar(file, reading, is_bundled)
        refuse_non_checkpoint(head)
        if head.startswith(bytes(4)) and int.from_bytes(head[4:8], "little") <= limits.RANK:
            from fluximport.formats.latent import read_latent_file

            return read_latent_file(file, reading)
        if folder is not None and re.match(_JSON, head):
            from fluximport.formats.shards import ShardIndex, read_shards

            return read_shards(ShardIndex.read(file), folder, reading, read_file)
        if re.match(_PICKLE, head):
            return _read_pickle(file, reading, folder)
        if is_json_inside:
            return read_safetensors(file, head, reading)
        if file.size < 16 and not head.decode("latin-1").isprintable():
            raise Refusal(f"the file is cut short: it has only {file.size} bytes")
        raise Refusal(f"it is not a PyTorch, safetensors or latent file. It starts with {head[:48]!r}.")


def _read_bundled(file: Storage, reading: Reading) -> FileContents:
    return read_file(file, reading, is_bundled=True)


def _read_zip(file: Storage, reading: Reading, is_bundled: bool) -> FileContents:
    from fluximport.formats.torch.zip import open_archive, read_torch_archive

    archive = open_archive(file, reading)
    if "policy.pth" in archive.members and not is_bundled:
        from fluximport.formats import bundles

        if bundles.is_baselines(archive):
            return bundles.read_baselines(file, archive, reading, _read_bundled)
    return read_torch_archive(file, archive, reading)


def _read_pickle(file: Storage, reading: Reading, folder: Folder | None) -> FileContents:
    from fluximport.formats.torch.distributed import is_distributed, read_distributed
    from fluximport.formats.torch.legacy import load_pickled, tree_builder

    graph = load_pickled(file)
    if folder is not None and is_distributed(graph):
        return read_distributed(graph, file.name, folder, reading)
    return tree_builder(file, reading).contents(graph)


def _read_tar(file: Storage, reading: Reading, is_bundled: bool) -> FileContents:
    from fluximport.formats import bundles
    from fluximport.formats.tar_members import tar_members
    from fluximport.formats.torch.tar import TORCH_MEMBERS, read_torch_tar

    members = {}
    for name, member in tar_members(file):
        members[name] = member
        if members.keys() >= TORCH_MEMBERS:
            return read_torch_tar(file, members, reading)
    if bundles.is_nemo(members) and not is_bundled:
        return bundles.read_nemo(file, members, reading, _read_bundled)
    raise Refusal(f"it is a tar archive of {listing(list(members))}, not a checkpoint. Extract it first.")
