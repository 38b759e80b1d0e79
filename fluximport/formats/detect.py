"""Telling containers apart by their first bytes, and naming what is no checkpoint at all."""

import re

from fluximport.formats import limits
from fluximport.formats.archive import SIGNATURE
from fluximport.formats.distributed import is_distributed, read_distributed
from fluximport.formats.folder import Folder
from fluximport.formats.latent import read_latent_file
from fluximport.formats.reading import Contents, Reading, Refusal, blame
from fluximport.formats.safetensors import read_safetensors
from fluximport.formats.shards import read_shards
from fluximport.formats.torch_legacy import load_pickled, tree_builder
from fluximport.formats.torch_tar import read_torch_tar
from fluximport.formats.torch_zip import read_torch_zip
from fluximport.tensors import Storage

_HEAD_BYTES = 512
_NOT_CHECKPOINTS = {
    rb"version https://(git-lfs|hawser)": (
        "a Git LFS pointer, not the file that it stands for. Run `git lfs pull`, or download the file itself."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|meta|script|title|h1)": (
        "an HTML page, not a checkpoint. The download gave an error, login or preview page."
    ),
    rb"\s*<(\?xml|Error>)": "an XML page, not a checkpoint. The download probably gave an error.",
    rb"GGUF": "a GGUF file, for llama.cpp. Use the model's safetensors or PyTorch weights.",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a\x42]": (
        "an ONNX model. Use the model's safetensors or PyTorch weights."
    ),
    rb"(?s)([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[ -~]": (
        "a Flax msgpack file. Read it with flax.serialization.msgpack_restore."
    ),
    rb"\x89HDF": "an HDF5 file, as Keras and TensorFlow write, not a PyTorch checkpoint.",
    rb"\x93NUMPY": "a NumPy .npy file. Read it with np.load.",
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "compressed. Decompress it first.",
    rb"PK\x05\x06": "an empty zip archive.",
}
_JSON = rb"(\xef\xbb\xbf)?\s*\{\s*[\"}]"
# Protocols 0 and 1 have no mark of their own, only the usual first instructions.
_PICKLE = rb"(?s)\x80[\x02-\x05]|L\d+L?\n|[}\]]q[\x00\x01]|\([dl]p\d|c[\w.]+\n[\w.]+\n|\([(c}\]X]"


def read_file(file: Storage, reading: Reading, folder: Folder | None = None) -> Contents:
    """Read any container. Given its `folder`, the file may be an index of others there."""
    with blame(file.name):
        head = file.read(0, min(file.size, _HEAD_BYTES))
        if not head:
            raise Refusal("the file is empty (0 bytes). Download or copy it again.")
        is_json_inside = head[8:].lstrip().startswith(b"{")
        if is_json_inside and 2 <= int.from_bytes(head[:8], "little") <= limits.HEADER_BYTES:
            return read_safetensors(file, reading)
        if head.startswith(SIGNATURE):
            return read_torch_zip(file, reading)
        if head[257:262] == b"ustar" and re.match(rb"[ -~]+\0", head):
            return read_torch_tar(file, reading)
        if not any(head) and len(head) >= 16:
            raise Refusal("the file starts with nothing but zeros; its download may not have finished")
        if head.startswith(bytes(4)):
            return read_latent_file(file, reading)
        for pattern, what in _NOT_CHECKPOINTS.items():
            if re.match(pattern, head):
                raise Refusal(f"it is {what}")
        if folder is not None and re.match(_JSON, head):
            return read_shards(file, folder, reading, read_file)
        if re.match(_PICKLE, head):
            graph = load_pickled(file)
            if folder is not None and is_distributed(graph):
                return read_distributed(graph, file.name, folder, reading)
            return Contents(tree_builder(file.name, reading).build(graph))
        if is_json_inside:
            return read_safetensors(file, reading)
        if file.size < 16 and not head.decode("latin-1").isprintable():
            raise Refusal(f"the file is cut short: it has only {file.size} bytes")
        raise Refusal(f"it is not a PyTorch, safetensors or latent file. It starts with {head[:48]!r}.")
