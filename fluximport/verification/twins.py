"""Which of the checkpoint's tensors each tensor of the recorded model is.

The trace has the live model's names, and the rules have the checkpoint's, which a loader may have changed.
`RecordedNames` pairs the two by their values.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fluximport.checkpoint import Checkpoint, lora_factors_of
from fluximport.parity.recorded_names import RecordedNames
from fluximport.parity.recording import Sample
from fluximport.tensors import is_floating


class Twins:
    """The links between a checkpoint and a recorded model.

    Attributes:
        unlinked: The checkpoint's tensors that the recorded model does not have in that form.
        altered: The checkpoint's tensors whose values are not quite those that PyTorch computed with.
        held_as: For each one that PyTorch held in 16 bits though the file has more, that dtype.
    """

    def __init__(self, checkpoint: Checkpoint, samples: Mapping[str, Sample]) -> None:
        identified = RecordedNames(checkpoint, samples)
        self.unlinked = [name for name in checkpoint if name not in identified.names]
        self.altered, self.held_as = identified.altered, identified.held_as
        self.samples = samples
        self._checkpoint = checkpoint
        self._in_file: dict[str, list[str]] = defaultdict(list)
        for name, recorded in identified.names.items():
            self._in_file[samples[recorded].same_as or recorded].append(name)

    def of(self, recorded: str) -> list[str]:
        """The checkpoint's names for a recorded tensor. A tied one may have several."""
        if recorded not in self.samples and recorded in self._checkpoint:
            return [recorded]
        return self._in_file.get(recorded, [])

    def may_store(self, recorded: Sequence[str]) -> bool:
        """Whether the `unlinked` tensors are large enough together to hold these, in another form."""
        needed = sum(math.prod(self.samples[name].shape) for name in recorded if name in self.samples)
        return bool(self.unlinked) and sum(map(self._capacity, self.unlinked)) >= needed

    def _capacity(self, name: str) -> int:
        """How many of the recorded model's numbers one of the checkpoint's tensors can stand for."""
        tensor = self._checkpoint[name]
        if factors := lora_factors_of(self._checkpoint).get(name):
            return tensor.size + factors.a.size + factors.b.size + max(tensor.shape)
        return tensor.size if is_floating(tensor.dtype) else tensor.nbytes * 4  # Codes have 2 bits or more.
