"""An open checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

from fluximport.checkpoint import names, weights
from fluximport.checkpoint.choices import Choices, Chosen, narrowed
from fluximport.checkpoint.precision import DENSE_DTYPES
from fluximport.checkpoint.source import Opened
from fluximport.errors import CheckpointError
from fluximport.formats.dtypes import name_of
from fluximport.formats.reading import Refusal, errors_about
from fluximport.storage.messages import about
from fluximport.tensors import LazyTensor, Storage
from fluximport.text import listing

# Adapters and quantization are many modules, which are imported only for a checkpoint that has them.
if TYPE_CHECKING:
    from fluximport.checkpoint.adapters.merged import AdaptedWeight
    from fluximport.checkpoint.quantized.kept import KeptWeight


class Checkpoint(Mapping[str, LazyTensor]):
    """A checkpoint's tensors by name, in the file's order. `open_checkpoint` makes one.

    Each tensor has `.shape` and `.dtype`, and is read on `np.asarray(tensor)`. `tensor[index]` reads only the bytes
    that it needs. Leaving a `with` block closes the files.

    Some tensors are listed but cannot be read, such as meta tensors, one rank's shard of a DTensor, and the
    placeholders of ZeRO stage 3. Reading one is an error, whose message is in `tensor.problem` beforehand. The other
    tensors stay usable.

    Attributes:
        source: The path or URL, for messages.
        key: The dotted path of the dict that the tensors come from. It is empty for the top level.
        extras: Everything else in the file, as dicts, lists, tuples and plain values. Tensors in it, such as an
            optimizer's, are lazy. A `Namespace` or an OmegaConf config is a dict, and a path is text. An object of an
            unknown class is a dict of its attributes, with the class's name under `"__class__"`.
        metadata: The text metadata of a safetensors file, which is in `extras` too.
        ties: For each tied name that safetensors' `save_model` dropped, the name that it kept.
        original_names: Each tensor's name in its dict, before wrapper segments and prefixes were dropped.
        remarks: Sentences about the file that are worth showing, such as which other weights it holds.

    Examples:
        >>> with fx.open_checkpoint({"module.fc.weight": np.arange(6.0).reshape(2, 3)}) as checkpoint:
        ...     weight = checkpoint["fc.weight"]
        ...     weight.shape, weight[1], checkpoint.original_names
        ((2, 3), array([3., 4., 5.]), {'fc.weight': 'module.fc.weight'})
    """

    def __init__(self, opened: Opened, choices: Choices, chosen: Chosen, release: Callable[[], None]) -> None:
        self._opened, self._choices, self._chosen, self._release = opened, choices, chosen, release
        path, entries = chosen.path, narrowed(chosen.entries, choices)
        self.source = opened.name
        self.key = weights.dotted(path)
        self.extras = chosen.extras
        self.metadata = dict(opened.contents.metadata)
        named = names.by_name(entries)
        self._tensors = {name: entry.tensor for name, entry in named.items() if entry.kept is None}
        self.original_names = {name: entry.original for name, entry in named.items() if entry.kept is None}
        self.ties: dict[str, str] = {}
        if len(self._tensors) < len(named):
            current = {original: name for name, original in self.original_names.items()}
            self.ties = {name: current[entry.kept] for name, entry in named.items() if entry.kept in current}
        self.remarks = list(opened.reading.remarks)
        if opened.reading.verify:
            self.remarks.append(opened.reading.verdict())
        if others := weights.other_weights(opened.contents.tree, path):
            self.remarks.append(f"it also holds weights under {listing(others)}; choose those with key=")
        if opened.axes is not None:
            self.remarks.append(f"it is joined from {len(opened.parts)} parts, and its extras are those of the first")

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {about(self.source, '; '.join([f'{len(self)} tensors', *self.remarks]))}>"

    def note(self, name: str) -> str | None:
        """Say how a tensor is stored, where that differs from how it reads.

        Args:
            name: The name of one of the checkpoint's tensors.

        Returns:
            A few words if the tensor is sparse, quantized, packed or merged with a LoRA, and otherwise None.
        """
        notes = self._opened.reading.notes
        stored = notes.get(self[name].identity) if notes else None
        original = self.original_names[name]
        if weight := self._chosen.dequantized.get(original):
            stored = f"dequantized from {weight.scheme}"
        factors = self._chosen.factors.get(original)
        merged = None if factors is None else f"merged with LoRA of rank {factors.a.shape[1]}"
        return "; ".join(filter(None, [stored, merged])) or None

    def close(self) -> None:
        """Close the files. Arrays that were read stay valid."""
        self._release()

    @cached_property
    def _factors(self) -> dict[str, AdaptedWeight]:
        factors = self._chosen.factors
        return {name: factors[original] for name, original in self.original_names.items() if original in factors}

    @cached_property
    def _packed(self) -> dict[str, tuple[str, ...]]:
        # Every scheme stores something in another type, and most files have nothing else.
        dtypes = {tensor.dtype for tensor in self._tensors.values()}
        if self._choices.dequantize or all(name_of(dtype) in (*DENSE_DTYPES, "int64") for dtype in dtypes):
            return {}
        from fluximport.checkpoint.quantized.stored import stored_weights

        packed = {stored.name: tuple(stored.weight_names) for stored in stored_weights(self._tensors) if stored.codes}
        return packed if packed and self._described_scheme() else {}

    @cached_property
    def _kept_weights(self) -> dict[str, KeptWeight]:
        from fluximport.checkpoint.quantized.config import QuantizationConfig
        from fluximport.checkpoint.quantized.kept import KeptWeight, kept_weights

        if self._choices.dequantize:
            weights = {name: self._chosen.dequantized.get(original) for name, original in self.original_names.items()}
            return {name: KeptWeight(w.scheme, w.apart(name), (name,)) for name, w in weights.items() if w is not None}
        names = {original: name for name, original in self.original_names.items()}
        current = {entry.name: names[entry.original] for entry in self._chosen.entries if entry.original in names}
        with errors_about(self.source):
            tensors = {entry.name: entry.tensor for entry in self._chosen.entries}
            return kept_weights(QuantizationConfig(self._opened.config), tensors, current)

    @cached_property
    def _scheme(self) -> str | None:
        return self._described_scheme() if self._packed or self._chosen.dequantized else None

    def _described_scheme(self) -> str | None:
        from fluximport.checkpoint.quantized.config import QuantizationConfig

        try:
            return QuantizationConfig(self._opened.config).describe()
        except (CheckpointError, Refusal):
            # Without dequantize=, a damaged config must not stop a read. Nor may it let codes pass for weights.
            return "a scheme that is unknown, as config.json cannot be read"


# What the other packages need of a checkpoint, and users do not.


def tensors_of(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """The same as `dict(checkpoint)`, but faster."""
    return dict(checkpoint._tensors)


def opened_of(checkpoint: Checkpoint) -> Opened:
    """The source's folder, files, config and whole contents."""
    return checkpoint._opened


def choices_of(checkpoint: Checkpoint) -> Choices:
    """The reading options, with those of any checkpoint that this one was opened from."""
    return checkpoint._choices


def lora_factors_of(checkpoint: Checkpoint) -> Mapping[str, AdaptedWeight]:
    """For each weight that an adapter was merged into, the base and the factors apart."""
    return checkpoint._factors


def packed_weights_of(checkpoint: Checkpoint) -> Mapping[str, tuple[str, ...]]:
    """For each weight that `dequantize=` would decode, its stored tensors, with the codes first."""
    return checkpoint._packed


def kept_weights_of(checkpoint: Checkpoint) -> Mapping[str, KeptWeight]:
    """The quantized weights as codes and scales, whether or not they also read as dense ones."""
    return checkpoint._kept_weights


def scheme_of(checkpoint: Checkpoint) -> str | None:
    """How the weights are stored, in a few words, if any is quantized."""
    return checkpoint._scheme


def require_whole_model(checkpoint: Checkpoint) -> None:
    """Refuse one tensor-parallel part of several. Its tensors read well enough, but make a wrong model."""
    opened = checkpoint._opened
    if opened.axes is not None or opened.address is None or opened.folder is None or opened.file is None:
        return
    if "consolidated." in opened.file.name or "mp_rank_" in opened.file.name:
        from fluximport.checkpoint.parts import refuse_lone_part

        source, storage_options = opened.address
        with errors_about(opened.name):
            path = opened.file.name if opened.is_folder else source
            refuse_lone_part(path, storage_options, opened.folder, opened.contents.tree)


def files_of(checkpoint: Checkpoint) -> list[Storage]:
    """Every file that the tensors come from: shards, their index, parts and adapters."""
    sources = [checkpoint._opened, *(adapter.opened for adapter in checkpoint._choices.adapters)]
    return [file for opened in sources for file in opened.reading.files]
