"""Finding the two encoders and the predictor in an fMRI checkpoint, whatever its layout."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.checkpoints.rules import ENCODER_RULES, POSITION_LAYERS, PREDICTOR_RULES
from brainharmony.checkpoints.weights import StoredWeights, stored_facts

Part = Literal["online", "predictor", "target"]

_PART_AT: dict[str, Part] = {
    "encoder": "online",
    "decoder": "predictor",
    "predictor": "predictor",
    "encoder_ema": "target",
    "target_encoder": "target",
}
_DESCRIPTIONS = {"online": "online encoder", "predictor": "predictor", "target": "target encoder"}
# The online encoder and the predictor share one position module, which is stored twice.
_SHARED = [f"{layer}.{leaf}" for layer in POSITION_LAYERS for leaf in ("weight", "bias")]


class JepaParts:
    """The networks in an open checkpoint. Anything unknown in it is an error, whichever part is wanted."""

    def __init__(self, path: Source, checkpoint: fx.Checkpoint) -> None:
        self._path, self._metadata = path, stored_facts(checkpoint)
        self._tensors: dict[Part, dict[str, Any]] = {}
        self._prefixes: dict[Part, str] = {}
        unknown = set()
        for name, tensor in checkpoint.items():
            prefix, _, rest = name.partition(".")
            if prefix in _PART_AT and rest:
                part = _PART_AT[prefix]
                if (first := self._prefixes.setdefault(part, prefix)) != prefix:
                    raise fx.CheckpointError(f"{path}: both {first} and {prefix} hold a {_DESCRIPTIONS[part]}")
                self._tensors.setdefault(part, {})[rest] = tensor
            # A lone number, such as the loss, is bookkeeping.
            elif name != "cls_token" and (rest or tensor.shape):
                unknown.add(prefix)
        if unknown:
            raise fx.CheckpointError(
                f"{path}: unknown parts {sorted(unknown)}; an fMRI checkpoint has only {', '.join(_PART_AT)}"
            )
        for part in self._tensors:
            self[part].refuse_unknown(PREDICTOR_RULES if part == "predictor" else ENCODER_RULES)
        self._restore_shared(checkpoint)

    def __getitem__(self, part: Part) -> StoredWeights:
        if part not in self._tensors:
            present = " and ".join(f"the {_DESCRIPTIONS[other]}" for other in self._tensors) or "no weights"
            other = {"online": "target", "target": "online"}.get(part)
            hint = f"; part={other!r} (--part {other}) loads that encoder alone" if other in self._tensors else ""
            raise fx.CheckpointError(f"{self._path}: there is no {_DESCRIPTIONS[part]}; it holds {present}{hint}")
        return StoredWeights(f"{self._path} ({self._prefixes[part]})", self._tensors[part], self._metadata)

    def require_shared_positions(self) -> None:
        for name in _SHARED:
            if (first := self["online"].tensors.get(f"pos_embed.{name}")) is not None:
                second = self["predictor"].tensors[f"predictor_pos_embed.{name}"]
                self._require_equal(f"the position module's {name}", [first, second])

    def _restore_shared(self, checkpoint: Mapping[str, Any]) -> None:
        """Fill in the copies of shared tensors, which a safetensors writer may have dropped."""
        online, predictor = self._tensors.get("online"), self._tensors.get("predictor")
        holders = [holder for holder in (online, predictor, checkpoint) if holder and "cls_token" in holder]
        self._require_equal("cls_token", [holder["cls_token"] for holder in holders])
        if online and holders:
            online["cls_token"] = holders[0]["cls_token"]
        if online and predictor:
            for name in _SHARED:
                ours, theirs = f"pos_embed.{name}", f"predictor_pos_embed.{name}"
                if ours in online:
                    predictor.setdefault(theirs, online[ours])
                elif theirs in predictor:
                    online[ours] = predictor[theirs]

    def _require_equal(self, what: str, copies: list[Any]) -> None:
        if not all(np.array_equal(np.asarray(copies[0]), np.asarray(copy)) for copy in copies[1:]):
            raise fx.CheckpointError(
                f"{self._path}: the online encoder and the predictor share {what}, but its stored copies differ"
            )
