"""Telling containers apart by their first bytes."""

import re

from fluximport.formats import limits
from fluximport.formats.archive import SIGNATURE
from fluximport.formats.latent import read_latent_file
from fluximport.formats.non_checkpoints import HEAD_BYTES, refuse_impostor
from fluximport.formats.reading import Contents, Reading, Refusal, blame
from fluximport.formats.safetensors import read_safetensors
from fluximport.formats.shards import read_shards
from fluximport.formats.torch.distributed import is_distributed, read_distributed
from fluximport.formats.torch.legacy import load_pickled, tree_builder
from fluximport.formats.torch.tar import read_torch_tar
from fluximport.formats.torch.zip import read_torch_zip
from fluximport.storage.folder import Folder
from fluximport.tensors import Storage

_JSON = rb"(\xef\xbb\xbf)?\s*\{\s*[\"}]"
# Protocols 0 and 1 have no mark of their own, only the usual first instructions.
_PICKLE = rb"(?s)\x80[\x02-\x05]|L\d+L?\n|[}\]]q[\x00\x01]|\([dl]p\d|c[\w.]+\n[\w.]+\n|\([(c}\]X]"


def read_file(file: Storage, reading: Reading, folder: Folder | None = None) -> Contents:
    """Read any container. Given its `folder`, the file may be an index of others there."""
    with blame(file.name):
        head = file.read(0, min(file.size, HEAD_BYTES))
        is_json_inside = head[8:].lstrip().startswith(b"{")
        if is_json_inside and 2 <= int.from_bytes(head[:8], "little") <= limits.HEADER_BYTES:
            return read_safetensors(file, reading)
        if head.startswith(SIGNATURE):
            return read_torch_zip(file, reading)
        if head[257:262] == b"ustar" and re.match(rb"[ -~]+\0", head):
            return read_torch_tar(file, reading)
        refuse_impostor(head)
        if head.startswith(bytes(4)) and int.from_bytes(head[4:8], "little") <= limits.RANK:
            return read_latent_file(file, reading)
        if folder is not None and re.match(_JSON, head):
            return read_shards(file, folder, reading, read_file)
        if re.match(_PICKLE, head):
            graph = load_pickled(file)
            if folder is not None and is_distributed(graph):
                return read_distributed(graph, file.name, folder, reading)
            return Contents(tree_builder(file, reading).build(graph))
        if is_json_inside:
            return read_safetensors(file, reading)
        if file.size < 16 and not head.decode("latin-1").isprintable():
            raise Refusal(f"the file is cut short: it has only {file.size} bytes")
        raise Refusal(f"it is not a PyTorch, safetensors or latent file. It starts with {head[:48]!r}.")
