"""Files that people often have in place of a checkpoint."""

import re

from fluximport.formats.reading import Refusal

HEAD_BYTES = 512
_NOT_CHECKPOINTS = {
    rb"version https://(git-lfs|hawser)": (
        "a Git LFS pointer, not the file that it stands for. Run `git lfs pull`, or download the file itself."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--|meta|script|title|h1)": (
        "an HTML page, not a checkpoint. The download gave an error, login or preview page."
    ),
    rb"\s*<(\?xml|Error>)": "an XML page, not a checkpoint. The download probably gave an error.",
    rb"GGUF": "a GGUF file, for llama.cpp. Use the model's safetensors or PyTorch weights.",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a\x42]": ("an ONNX model. Use the model's safetensors or PyTorch weights."),
    rb"(?s)([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[ -~]": (
        "a Flax msgpack file. Read it with flax.serialization.msgpack_restore."
    ),
    rb"\x89HDF": "an HDF5 file, as Keras and TensorFlow write, not a PyTorch checkpoint.",
    rb"\x93NUMPY": "a NumPy .npy file. Read it with np.load.",
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "compressed. Decompress it first.",
    rb"PK\x05\x06": "an empty zip archive.",
}


def refuse_non_checkpoint(head: bytes) -> None:
    """Say what a file is, if its first bytes show it to be one of the usual mistakes."""
    if not head:
        raise Refusal("the file is empty (0 bytes). Download or copy it again.")
    if not any(head) and len(head) >= 16:
        raise Refusal("the file starts with nothing but zeros; its download may not have finished")
    for pattern, what in _NOT_CHECKPOINTS.items():
        if re.match(pattern, head):
            raise Refusal(f"it is {what}")
