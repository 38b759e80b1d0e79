"""A network's lazy tensors: the sizes that their shapes give, and their import into a module."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints.rules import HEAD_COUNTS
from brainharmony.errors import InputError

HEAD_WIDTH = 64
_BOOKKEEPING = re.compile("optim|sched|scaler|rng|ema")
_WORDING = {
    "unused": "this model has no place for {source!r}",
    "missing": "nothing in the file gives {target}",
    "shape": "{source!r} gives {target} the shape {shape}, and it needs {wanted}",
}


@contextmanager
def open_weights(path: Source) -> Iterator[fx.Checkpoint]:
    """Open a checkpoint that has no other network's state dict beside its weights."""
    with fx.open_checkpoint(path) as checkpoint:
        unknown = [
            name
            for name, part in checkpoint.extras.items()
            if isinstance(part, dict) and any(getattr(value, "shape", ()) for value in part.values())
            if not _BOOKKEEPING.search(str(name))
        ]
        if unknown:
            raise fx.CheckpointError(f"{path}: unknown parts {unknown} beside {checkpoint.key or 'its weights'!r}")
        yield checkpoint


def stored_facts(checkpoint: fx.Checkpoint) -> dict[str, str]:
    """What `save_checkpoint` put beside the weights: metadata, text beside `["model"]`, or lone head counts."""
    facts = {name: text for name, text in checkpoint.extras.items() if isinstance(text, str)}
    for name in HEAD_COUNTS:
        if name in checkpoint and not checkpoint[name].shape:
            facts[name] = str(np.asarray(checkpoint[name]))
    return facts | checkpoint.metadata


@dataclass(frozen=True)
class StoredWeights:
    """Tensors under their PyTorch names. `origin` says where they are from, in messages."""

    origin: str
    tensors: Mapping[str, Any]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def has(self, layer: str) -> bool:
        return any(name == layer or name.startswith(f"{layer}.") for name in self.tensors)

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if name not in self.tensors:
            roots = sorted({key.partition(".")[0] for key in self.tensors})
            raise fx.CheckpointError(f"{self.origin}: there is no {name}; is it another model? It holds {roots}")
        shape = tuple(self.tensors[name].shape)
        if len(shape) != rank or 0 in shape:
            raise fx.CheckpointError(f"{self.origin}: {name} has shape {shape}, but must have {rank} non-empty axes")
        return shape

    def heads(self, given: int | None, key: str = "heads") -> int | None:
        """The head count that `save_checkpoint` stored, or else the one given."""
        text = self.metadata.get(key, "")
        stored = int(text) if re.fullmatch("[0-9]{1,6}", text) else None
        if stored and given not in (None, stored):
            raise InputError(f"{self.origin}: it has {stored} heads, not {given}; leave out heads= (--heads)")
        return stored or given

    def network_fields(self, heads: int | None, blocks: str = "blocks") -> dict[str, Any]:
        """The attributes of `Network` that the shapes settle."""
        mlp_width, width = self.shape(f"{blocks}.0.mlp.fc1.weight", 2)
        heads = self.default_heads(width) if heads is None else heads
        if heads < 1 or width % heads:
            raise InputError(f"{self.origin}: a width of {width} does not divide into {heads} heads")
        layers = [name.removesuffix(".weight") for name in self.tensors if name.endswith(".weight")]
        unbiased = (layer for layer in layers if f"{layer}.bias" not in self.tensors)
        return {
            "width": width,
            "depth": len({name.split(".")[1] for name in self.tensors if name.startswith(f"{blocks}.")}),
            "heads": heads,
            "mlp_width": mlp_width,
            "without_bias": frozenset(layer.replace("blocks.", "blocks_") for layer in unbiased),
        }

    def default_heads(self, width: int) -> int:
        if width % HEAD_WIDTH:
            raise InputError(
                f"{self.origin}: no shape gives the head count, and the width, {width}, is no multiple of "
                f"{HEAD_WIDTH}; pass heads= (--heads on the command line)"
            )
        return width // HEAD_WIDTH

    def refuse_unknown(self, rules: Sequence[fx.Rule]) -> None:
        with self._explaining("Brain-Harmony model"):
            fx.plan_import(self.tensors, rules)

    def load(
        self, model: nn.Module, rules: Sequence[fx.Rule], *example: jax.ShapeDtypeStruct, **static: Any
    ) -> Variables:
        """Import into float32 variables, checked against those that `model` makes for the example inputs."""
        like = jax.eval_shape(partial(model.init, **static), jax.random.key(0), *example)
        with self._explaining(type(model).__name__):
            plan = fx.plan_import(self.tensors, rules, like=like, dtype=np.float32)
        # fluximport casts whole numbers, but here they could only be quantized codes.
        for name in (row.sources[0] for row in plan.rows):
            if not jax.dtypes.issubdtype(dtype := self.tensors[name].dtype, np.floating):
                raise fx.RuleError(f"{self.origin}: {name!r} holds {dtype}, not floating-point weights")
        variables: Variables = plan.load()
        return variables

    @contextmanager
    def _explaining(self, model: str) -> Iterator[None]:
        """Word the problems again, since fluximport advises rules and options that a loader does not take."""
        try:
            yield
        except fx.RuleError as error:
            problems = [problem for problem in error.problems if problem.kind != "unmatched_rule"]
            known = [problem for problem in problems if problem.kind in _WORDING]
            lines = [_WORDING[p.kind].format(source=p.source, target=p.target, **p.facts) for p in known]
            lines += [str(error)] if not known or len(known) < len(problems) else []
            message = "\n  ".join([f"{self.origin}: it does not fit a {model}:", *lines])
            raise fx.RuleError(message, problems=error.problems) from None
