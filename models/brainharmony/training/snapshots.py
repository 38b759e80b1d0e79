"""Keeping a run's state in an Orbax folder, and refusing to resume another run from it."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import orbax.checkpoint as ocp

from brainharmony.aliases import Source
from brainharmony.errors import InputError
from brainharmony.messages import differences
from brainharmony.training.fingerprints import Fingerprint, agree, fingerprint
from fluximport.storage.output import resolve_output

_FIRST_BATCHES = 16


class Snapshots:
    """The two latest states of a run, with what it began with and was fed. With no directory, none are kept."""

    def __init__(self, directory: Source | None, settings: dict[str, Any]) -> None:
        self._directory, self._settings = directory, settings
        self._start: Fingerprint | None = None
        self._batches: dict[str, Fingerprint] = {}
        self._manager = None
        if directory is not None:
            policy = ocp.checkpoint_managers.LatestN(2)
            options = ocp.CheckpointManagerOptions(preservation_policy=policy, enable_async_checkpointing=False)
            self._manager = ocp.CheckpointManager(resolve_output(directory).run_folder(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._manager is not None:
            self._manager.close()

    def resume(self, state: Any, batches: Callable[[int], Any]) -> tuple[int, Any]:
        """Return the number of steps done and the state after them, placed as `state` is."""
        if self._manager is None:
            return 0, state
        given = _weights(state)
        if (step := self._manager.latest_step()) is None:
            self._start = given
            return 0, state
        saved = self._manager.restore(step, args=ocp.args.Composite(settings=ocp.args.JsonRestore()))["settings"]
        # A run from the first release has neither of these keys.
        self._start, self._batches = saved.pop("starting weights", None), saved.pop("batches", {})
        if changes := differences(saved, self._settings) or self._other_data(batches):
            raise InputError(
                f"{self._directory}: it holds another run: {changes}. "
                "Resume with the same settings and data, or use another directory"
            )
        state = self._manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))["state"]
        if self._start is not None and not agree(given, self._start) and not agree(given, _weights(state)):
            self._warn("it began with other weights, so the ones given are not used")
        if not self._batches and step == self._settings["steps"]:
            self._warn("it has finished and does not record its data, so its weights are returned as they are")
        return step, state

    def record(self, step: int, batch: Any) -> None:
        """Remember the first batches and ever fewer of the later ones, so that resuming reads only a few again."""
        if self._manager is not None and (step < _FIRST_BATCHES or step.bit_count() == 1):
            self._batches[str(step)] = fingerprint(batch)

    def save(self, step: int, state: Any) -> None:
        if self._manager is not None:
            settings = {**self._settings, "starting weights": self._start, "batches": self._batches}
            items = {"state": ocp.args.StandardSave(state), "settings": ocp.args.JsonSave(settings)}
            self._manager.save(step, args=ocp.args.Composite(**items))

    def _other_data(self, batches: Callable[[int], Any]) -> str:
        if self._batches and not agree(fingerprint(dict(batches(0))), fingerprint(dict(batches(0)))):
            self._warn("`batches` gives other data each time for one step, so it cannot be compared with that run's")
            return ""
        for step, earlier in self._batches.items():
            if not agree(earlier, fingerprint(dict(batches(int(step))))):
                return f"step {int(step) + 1} had other data, as in another fold"
        return ""

    def _warn(self, doubt: str) -> None:
        warnings.warn(f"{self._directory} holds a run, and {doubt}. A new run needs its own directory", stacklevel=5)


def _weights(state: dict[str, Any]) -> Fingerprint:
    return fingerprint({name: part for name, part in state.items() if name != "optimizer"})
