"""Helpers that several test files share."""

import contextlib
from unittest import mock

import jax
import numpy as np
import torch

from fluximport.storage.local import LocalFile
from fluximport.tensors.file_batches import FileBatches


def randomized(module, seed=0):
    """The module in eval mode, with no weight, bias or statistic left at a tidy default."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                values = 0.4 * torch.randn(tensor.shape, generator=generator)
                tensor.copy_(values.abs() + 0.5 if "running_var" in name else values)
    return module.eval()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def by_path(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def assert_same_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(by_path(actual).items(), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), path


def shapes(**leaves):
    """An abstract `like` tree: `shapes(fc__kernel=(2, 3))` is `{"fc": {"kernel": float32[2, 3]}}`."""
    tree = {}
    for name, shape in leaves.items():
        *parents, leaf = name.split("__")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = jax.ShapeDtypeStruct(shape, np.float32)
    return tree


@contextlib.contextmanager
def counting_reads():
    """Yield a list that gets the length of each read of a local file, by Python or by the kernel."""
    counts, read_into, add = [], LocalFile.read_into, FileBatches.add

    def into(self, offset, buffers):
        counts.append(sum(buffer.nbytes for buffer in buffers))
        read_into(self, offset, buffers)

    def to_batch(self, copy, group):
        if is_taken := add(self, copy, group):
            counts.append(copy.fetched_bytes())
        return is_taken

    with mock.patch.object(LocalFile, "read_into", into), mock.patch.object(FileBatches, "add", to_batch):
        yield counts
