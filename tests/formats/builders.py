"""Files that today's PyTorch does not write by itself, and comparison with its tensors."""

import io
import json
import pickle
import struct
import tarfile
import warnings
import zipfile
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def quietly():
    """PyTorch warns about most of the features that old files use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def saved(value, *, legacy=False, protocol=2):
    buffer = io.BytesIO()
    with quietly():
        torch.save(value, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


def tensor_bytes(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    if not plain.numel():
        return b""
    flat = plain.clone(memory_format=torch.contiguous_format).as_strided((plain.numel(),), (1,))
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    """The same names in the same order, and the same dtypes, shapes and bits."""
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        array = np.asarray(found[name])
        assert (f"torch.{array.dtype.name}", array.shape) == (str(tensor.dtype), tuple(tensor.shape)), name
        assert array.tobytes() == tensor_bytes(tensor), name


def members_of(data):
    """A zip's members by name, below its root folder."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members, *, root="archive/", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(root + name), data, compression)
    return buffer.getvalue()


def without_crcs(data):
    """The zip as `compute_crc32=False` leaves it."""
    entry = b"PK\x01\x02"
    first, *entries = data.split(entry)
    return entry.join([first, *(part[:12] + bytes(4) + part[16:] for part in entries)])


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def latent_file(shape, name, data, version=0):
    return struct.pack(f"<{len(shape) + 3}i", version, len(shape), *shape, len(name)) + name.encode() + data


class Reduced:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args, state=None):
        self.recipe = function, args, state

    def __reduce__(self):
        return self.recipe


def tar_file():
    """PyTorch's first format: two views of one storage, and a number."""

    def dump(value):
        return pickle.dumps(value, protocol=2)

    def tensor(key, storage, shape, strides, offset):
        numbers = struct.pack(f"<ii{2 * len(shape) + 1}q", len(shape), -1, *shape, *strides, offset)
        return dump((key, storage, torch.FloatTensor)) + numbers

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return {"first": "20", "second": "21"}.get(value) if isinstance(value, str) else None

    with quietly():
        values = struct.pack("<q", 12) + np.arange(12, dtype="<f4").tobytes()
        storages = dump(1) + dump((10, "cpu", torch.FloatStorage)) + values + dump([])
        tensors = dump(2) + tensor(20, 10, (3, 2), (1, 3), 1) + tensor(21, 10, (2,), (2,), 7)
    root = io.BytesIO()
    Pickler(root, protocol=2).dump({"weight": "first", "bias": "second", "epoch": 3})
    members = {
        "sys_info": dump({"protocol_version": 1000, "little_endian": True}),
        "pickle": root.getvalue(),
        "tensors": tensors,
        "storages": storages,
    }
    return tarred(members)


def tarred(members, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
        end = archive.offset
    return buffer.getvalue()[: end + 1024]
