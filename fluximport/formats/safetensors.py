"""Reading safetensors. The library's own reader maps the file, and has no NumPy form of most small floats."""

import math
from typing import Any

from fluximport.formats import dtypes, limits
from fluximport.formats.reading import (
    FileContents,
    Reading,
    Refusal,
    checked_shape,
    checked_sizes,
    cut_short,
    parse_json,
    read_exactly,
)
from fluximport.tensors import LazyTensor, Storage, Strided, unreadable
from fluximport.tensors.shapes import Shape
from fluximport.text import format_shape

PARAMS_FORMAT = "fluximport-params"
"""The `format` in the metadata of a file that `save_params` wrote."""
_FLOAT6 = {"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}
_PACKED_BITS = {"F4": 4} | dict.fromkeys(_FLOAT6, 6)


def read_safetensors(file: Storage, head: bytes, reading: Reading) -> FileContents:
    """Parse a safetensors header into lazy tensors. `head` is at least the file's first 8 bytes."""
    length = int.from_bytes(head[:8], "little")
    if length > limits.HEADER_BYTES:
        raise Refusal(
            f"its safetensors header claims {length} bytes, past the limit of {limits.HEADER_BYTES}; "
            f"the file has {file.size}"
        )
    header = parse_json(read_exactly(file, 8, length), "its safetensors header")
    if not isinstance(header, dict):
        raise Refusal("its safetensors header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Refusal("its __metadata__ does not map text to text")
    start = 8 + length
    tensors: dict[str, LazyTensor] = {}
    spans = []
    # A large file has few shapes, and each needs checking only once.
    checked: dict[tuple[str, Shape, int], Strided] = {}
    for name, entry in header.items():
        try:
            code, shape, begin, end = _fields(entry)
            if (like := checked.get((code, shape, end - begin))) is not None:
                tensors[name] = like.moved_to(start + begin)
            else:
                tensor = _tensor(file, start + begin, end - begin, code, checked_shape(shape))
                if code == "F4":
                    reading.note(tensor, "4-bit floats, unpacked")
                elif isinstance(tensor, Strided) and not tensor.problem:
                    checked[code, shape, end - begin] = tensor
                tensors[name] = reading.admit(tensor, file.name, name.__str__) if tensor.problem else tensor
        except Refusal as refusal:
            raise Refusal(f"{name}: {refusal}") from None
        spans.append((begin, end, name))
    _check_coverage(spans, start, file.size)
    return FileContents(tensors, metadata)


def _fields(entry: Any) -> tuple[str, Shape, int, int]:
    try:
        code, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError):
        raise Refusal("its entry needs a dtype, a shape and data_offsets") from None
    span = checked_sizes(offsets, "data_offsets")
    if len(span) != 2 or span[0] > span[1]:
        raise Refusal("data_offsets is not a beginning and an end")
    if not isinstance(code, str):
        raise Refusal("its dtype is not text")
    return code, checked_sizes(shape, "a tensor's shape"), span[0], span[1]


def _tensor(file: Storage, offset: int, length: int, code: str, shape: Shape) -> LazyTensor:
    dtype = dtypes.named(dtypes.SAFETENSORS[code]) if code in dtypes.SAFETENSORS else None
    bits = _PACKED_BITS.get(code) or (None if dtype is None else 8 * dtype.itemsize)
    if bits and math.prod(shape) * bits != 8 * length:
        needed = math.prod(shape) * bits / 8
        raise Refusal(f"{code}{format_shape(shape)} takes {needed:.15g} bytes, but its offsets span {length}")
    if code in _FLOAT6:
        cause = f"its dtype, {code}, is not supported: safetensors does not say how the bits are packed"
        return unreadable(shape, dtypes.named(_FLOAT6[code]), cause)
    if dtype is None:
        return unreadable(shape, dtypes.BYTE, f"its dtype, {code}, is not supported")
    if code == "F4":
        return dtypes.unpack_float4(Strided.row_major(file, offset, (length,), dtypes.BYTE), shape)
    return Strided.row_major(file, offset, shape, dtype)


def _check_coverage(spans: list[tuple[int, int, str]], start: int, size: int) -> None:
    covered = 0
    for begin, end, name in sorted(spans):
        if begin != covered:
            fault = "overlaps another tensor" if begin < covered else "follows a gap"
            raise Refusal(f"the data of {name} {fault}: its offset is {begin}, and should be {covered}")
        covered = end
    if start + covered > size:
        raise cut_short(size, start + covered)
    if start + covered < size:
        raise Refusal(f"the file has {size} bytes, but its header accounts for only {start + covered}")
