"""Folders of `torch.distributed.checkpoint`: a pickle that says where each chunk of each tensor lies."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluximport.formats import dtypes, limits
from fluximport.formats.folder import Folder
from fluximport.formats.pickles import views
from fluximport.formats.pickles.nodes import Call, Global, Pairs, attribute
from fluximport.formats.reading import Contents, Reading, Refusal, blame, checked_shape, checked_sizes
from fluximport.formats.reading import cut_short
from fluximport.formats.streams import Window
from fluximport.formats.torch_zip import read_torch_zip
from fluximport.tensors import LazyTensor, Storage, concatenate


def is_distributed(graph: Any) -> bool:
    return False


def read_distributed(graph: Any, name: str, folder: Folder, reading: Reading) -> Contents:
    raise NotImplementedError
