"""Keeping a run's state in an Orbax folder."""

from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp

from brainharmony.aliases import Source
from brainharmony.errors import InputError


class Snapshots:
    """The two latest states of a run, and the settings that it began with. With no directory, none are kept."""

    def __init__(self, directory: Source | None, settings: dict[str, Any]) -> None:
        self._directory, self._settings = directory, settings
        self._manager = None
        if directory is not None:
            options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
            self._manager = ocp.CheckpointManager(Path(directory).resolve(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._manager is not None:
            self._manager.close()

    def resume(self, state: Any) -> tuple[int, Any]:
        """Return the number of steps done and the state after them, placed as `state` is."""
        if self._manager is None or (step := self._manager.latest_step()) is None:
            return 0, state
        saved = self._manager.restore(step, args=ocp.args.Composite(settings=ocp.args.JsonRestore()))["settings"]
        changes = [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in self._settings.items()
            if saved.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self._directory}: it holds another run: {'; '.join(changes)}. "
                "Resume with the same settings, or use another directory"
            )
        restore = ocp.args.Composite(state=ocp.args.StandardRestore(state))
        return step, self._manager.restore(step, args=restore)["state"]

    def save(self, step: int, state: Any) -> None:
        if self._manager is not None:
            items = {"state": ocp.args.StandardSave(state), "settings": ocp.args.JsonSave(self._settings)}
            self._manager.save(step, args=ocp.args.Composite(**items))
