"""A port of the body of a PyTorch model, without its head."""

from collections.abc import Callable
from typing import Any

from fluximport.parity.containers import leaves_in
from fluximport.parity.recording import ROOT, RecordedOutput, Recording, TorchRun
from fluximport.verification.outputs import Pair, Unpaired, goes_on_from, pair_outputs


def pair_with_backbone(
    ours: Any, recording: Recording, run: TorchRun, is_wanted: Callable[[RecordedOutput], bool], imported: int
) -> tuple[str, list[Pair]] | None:
    """The one block that the JAX model can stand for, and the pairs with its output.

    That block starts from the model's input, gives outputs of these shapes, and reads all that was imported of what
    the model's output depends on. `imported` is a mask of the tensors that reach a leaf.
    """
    imported_and_read = imported & reads_of(run.output)
    found: dict[str, list[Pair]] = {}
    for block, output in run.backbones.items():
        is_inside_another = any(block.startswith(f"{other}.") for other in found)
        if is_inside_another or imported_and_read & ~reads_of(output):
            continue
        try:
            found[block] = pair_outputs(ours, output, is_wanted)
        except Unpaired:
            continue  # Another block may fit, and if none does, the caller refuses.
    if len(found) != 1:
        return None
    ((block, pairs),) = found.items()
    return None if _goes_on_in_that_shape(block, pairs, recording) else (block, pairs)


def reads_of(output: Any) -> int:
    """The tensors upstream of any array in these containers."""
    mask = 0
    for _, leaf in leaves_in(output):
        mask |= leaf.reads
    return mask


def _goes_on_in_that_shape(block: str, pairs: list[Pair], recording: Recording) -> bool:
    """Whether a later block beside this one gives the same shape, so that the JAX model may just lack that block."""
    parent = block.rpartition(".")[0]
    for call in recording.calls:
        if call.module in (block, ROOT) or call.module.rpartition(".")[0] != parent:
            continue
        for key, array in call.outputs.items():
            reads = call.reads.get(key, 0)
            for pair in pairs:
                if goes_on_from(reads, pair.output.reads) and array.shape == pair.output.array.shape:
                    return True
    return False
