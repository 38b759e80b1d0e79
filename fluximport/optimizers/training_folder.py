"""A training run whose optimizer is in a file beside the weights, as transformers' Trainer and Accelerate save it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from fluximport.checkpoint import Checkpoint, opened_of, read_tree
from fluximport.checkpoint.settings import read_settings
from fluximport.formats.archive import SIGNATURE
from fluximport.formats.detect import read_file
from fluximport.formats.reading import Reading, errors_about
from fluximport.optimizers.torch_state import holds_optimizer

_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")


class SavedRun(NamedTuple):
    tree: Any
    """What holds the optimizer's state, and `global_step` if that is known."""
    is_in_model_order: bool = True
    """Whether the weights are listed as the model lists them. A safetensors file and a shard index sort them."""


@contextmanager
def read_run(checkpoint: Checkpoint) -> Iterator[SavedRun]:
    opened = opened_of(checkpoint)
    with read_tree(checkpoint) as tree, closing(Reading(verify=opened.reading.verify)) as reading:
        file = None
        if opened.is_folder and opened.folder and not holds_optimizer(tree):
            for name in _OPTIMIZER_FILES:
                with suppress(FileNotFoundError):
                    file = file or reading.adopt(opened.folder.open(name))
        if file is None or opened.file is None:
            yield SavedRun(tree)
            return
        with errors_about(opened.name):
            step = (read_settings(opened.folder, "trainer_state.json") or {}).get("global_step")
        is_torch_file = opened.file.read(0, min(opened.file.size, len(SIGNATURE))) == SIGNATURE
        yield SavedRun({"optimizer": read_file(file, reading).tree, "global_step": step}, is_torch_file)
