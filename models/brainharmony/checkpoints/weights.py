"""A network's lazy tensors: the sizes that their shapes give, and their import into a module."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.errors import InputError

_HEAD_WIDTH = 64
_BOOKKEEPING = re.compile("optim|sched|scaler|rng|ema")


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


@dataclass(frozen=True)
class Weights:
    """Tensors under their PyTorch names. `origin` says where they are from, in messages."""

    origin: str
    tensors: Mapping[str, Any]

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
        if width % _HEAD_WIDTH:
            raise InputError(
                f"{self.origin}: no shape gives the head count, and the width, {width}, is no multiple of "
                f"{_HEAD_WIDTH}; pass heads= (--heads on the command line)"
            )
        return width // _HEAD_WIDTH

    def refuse_unknown(self, rules: Sequence[fx.Rule]) -> None:
        with self._naming_the_origin():
            unknown = fx.plan_import(self.tensors, rules, unused="ignore").unused
        if unknown:
            raise fx.RuleError(f"{self.origin}: this model has no place for {sorted(unknown)}")

    def load(
        self, model: nn.Module, rules: Sequence[fx.Rule], *example: jax.ShapeDtypeStruct, **static: Any
    ) -> Variables:
        """Import into float32 variables, checked against those that `model` makes for the example inputs."""
        like = jax.eval_shape(partial(model.init, **static), jax.random.key(0), *example)
        wanted = {path: leaf.shape for path, leaf in flatten_dict(like, sep="/").items()}
        with self._naming_the_origin():
            plan = fx.plan_import(self.tensors, rules, dtype=np.float32, unused="ignore")
        # fluximport would make these checks too, but advise rules and options that a loader does not take.
        problems = [f"this model has no place for {name!r}" for name in plan.unused]
        for row in plan.rows:
            if (shape := wanted.pop(row.target, None)) is None:
                problems.append(f"this model has no place for {row.sources[0]!r}")
            elif shape != row.shape:
                problems.append(f"{row.sources[0]!r} gives {row.target} the shape {row.shape}, and it needs {shape}")
            elif row.dtype != np.float32:
                problems.append(f"{row.sources[0]!r} holds {row.dtype}, not floating-point weights")
        problems += [f"nothing in the file gives {path}" for path in wanted]
        if problems:
            raise fx.RuleError("\n  ".join([f"{self.origin}: it does not fit a {type(model).__name__}:", *problems]))
        with self._naming_the_origin():
            variables: Variables = plan.load()
        return variables

    @contextmanager
    def _naming_the_origin(self) -> Iterator[None]:
        try:
            yield
        except fx.RuleError as error:
            raise fx.RuleError(f"{self.origin}: {error}") from None
