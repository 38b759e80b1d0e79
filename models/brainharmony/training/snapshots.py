"""Keeping a run's state in an Orbax folder, and refusing to resume another run from it."""

from collections.abc import Callable
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from brainharmony.aliases import Source
from brainharmony.errors import InputError
from brainharmony.messages import differences
from brainharmony.training.fingerprints import Fingerprint, agree, fingerprint
from fluximport.storage.output import resolve_output

_FIRST_BATCHES = 16


class Snapshots:
    """The two latest states of a run, with what it began with and was fed. With no directory, none are kept.

    Attributes:
        saved_settings: Those of the run that the directory holds, or None if it holds none.
        best: The `step` and the validation `score` of the best weights so far, if any were validated.
    """

    def __init__(self, directory: Source | None) -> None:
        self._directory = directory
        self._manager = None
        self.saved_settings: dict[str, Any] | None = None
        if directory is not None:
            policy = ocp.checkpoint_managers.LatestN(2)
            options = ocp.CheckpointManagerOptions(preservation_policy=policy, enable_async_checkpointing=False)
            self._manager = ocp.CheckpointManager(resolve_output(directory).run_folder(), options=options)
            if (step := self._manager.latest_step()) is not None:
                wanted = ocp.args.Composite(settings=ocp.args.JsonRestore())
                self.saved_settings = self._manager.restore(step, args=wanted)["settings"]
        # These are stored beside the settings. A run from the first release has none of them.
        saved = self.saved_settings or {}
        self._start: Fingerprint | None = saved.pop("starting weights", None)
        self._batches: dict[str, Fingerprint] = saved.pop("batches", {})
        self.best: dict[str, Any] | None = saved.pop("best", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._manager is not None:
            self._manager.close()

    def resume(
        self, state: Any, settings: dict[str, Any], batches: Callable[[int], Any], *, check_data: bool
    ) -> tuple[int, Any]:
        """Return the number of steps done and the state after them, placed as `state` is."""
        if self._manager is None:
            return 0, state
        given = _weights(state)
        if self.saved_settings is None:
            self._start = given
            return 0, state
        step = self._manager.latest_step()
        if changes := differences(self.saved_settings, settings):
            raise self._another_run(changes)
        if check_data:
            self._require_the_same_data(batches, is_finished=step == settings["steps"])
        state = self._manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))["state"]
        # The weights that a paused run returned are as good as those that it began with.
        if self._start is not None and not agree(given, self._start) and not agree(given, _weights(state)):
            raise self._another_run("it began with other weights")
        return step, state

    def forget_starting_layer(self, state: Any, layer: str) -> None:
        """Accept this layer of `state` as the one that the saved run began with."""
        paths = [path for path, _ in jax.tree.leaves_with_path(_trained(state))]
        if self._start is not None and len(self._start) == len(paths):
            for at, (path, row) in enumerate(zip(paths, _weights(state), strict=True)):
                if jax.tree_util.DictKey(layer) in path:
                    self._start[at] = row

    def record(self, step: int, batch: Any) -> None:
        """Remember the first batches and ever fewer of the later ones, so that resuming reads only a few again."""
        if self._manager is not None and (step < _FIRST_BATCHES or step.bit_count() == 1):
            self._batches[str(step)] = fingerprint(batch)

    def save(self, step: int, state: Any, settings: dict[str, Any]) -> None:
        if self._manager is not None:
            history = {"starting weights": self._start, "batches": self._batches, "best": self.best}
            items = {"state": ocp.args.StandardSave(state), "settings": ocp.args.JsonSave(settings | history)}
            self._manager.save(step, args=ocp.args.Composite(**items))

    def _require_the_same_data(self, batches: Callable[[int], Any], *, is_finished: bool) -> None:
        if is_finished and not self._batches:
            raise self._unchecked("it has finished, and does not record its data")
        for step, earlier in self._batches.items():
            now = fingerprint(dict(batches(int(step))))
            if agree(earlier, now):
                continue
            if not agree(now, fingerprint(dict(batches(int(step))))):
                raise self._unchecked("`batches` gives other data each time for one step")
            raise self._another_run(f"step {int(step) + 1} had other data, as in another fold")

    def _another_run(self, changes: str) -> InputError:
        return InputError(
            f"{self._directory}: it holds another run: {changes}. "
            "Resume with the same settings, weights and data, or use another directory"
        )

    def _unchecked(self, cause: str) -> InputError:
        return InputError(
            f"{self._directory}: it holds a run whose data cannot be compared with this one's: {cause}. "
            "If it is the same run, pass Run(check_data=False); otherwise use another directory"
        )


def _trained(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in state.items() if name not in ("optimizer", "best")}


def _weights(state: dict[str, Any]) -> Fingerprint:
    return fingerprint(_trained(state))
