"""The folder that `finetune` writes, which belongs to one study."""

import json
from typing import Any

from brainharmony.checkpoints.saving import CHECKPOINT
from brainharmony.errors import InputError
from brainharmony.messages import differences
from brainharmony.study.metrics import Scores
from brainharmony.study.predict import prediction_table
from fluximport.storage.output import Output, OutputKind

_FORMAT = {"format": "brainharmony-study", "format_version": 1}
_RECORD = OutputKind("the record of a study", lambda old: b'"brainharmony-study"' in old.read_bytes(64))


class StudyFolder:
    """The files of one study. Opening the folder checks that each can be written, before any training."""

    def __init__(self, folder: Output) -> None:
        self._folder, self._record_file = folder, folder / "study.json"
        self.classifier, self.state = folder / "classifier.safetensors", folder / "state"
        self.predictions = prediction_table(folder / "predictions.tsv")
        self.state.run_folder()
        self.classifier.check_file(CHECKPOINT)
        self.predictions.check()
        self._record_file.check_file(_RECORD)
        self._has_state = any(map(str.isdecimal, self.state.entries()))
        is_started = self._has_state or self.classifier.exists() or self.predictions.file.exists()
        self._earlier = self._read_record() if is_started else None

    @property
    def is_of_an_earlier_release(self) -> bool:
        """Whether the study was begun by a release that had no validation set and no regression."""
        return self._earlier is not None and "validation" not in self._earlier

    def begin(self, record: dict[str, Any]) -> None:
        """Write the record of a new study, or require that of the one which is there."""
        if self._earlier is None:
            self._write_record(record)
            return
        stated = {name: self._earlier.get(name) for name in _FORMAT} | self._earlier["settings"]
        if changes := differences(stated, _FORMAT | record["settings"]):
            raise self._another_run(changes)
        if self._earlier.get("classes") != record["classes"]:
            raise self._another_run("it had another --task")
        if any(self._earlier.get(name, []) != record[name] for name in ("trained", "validation", "held_out")):
            raise self._another_run("its subjects were split in another way")
        if self.is_of_an_earlier_release and not self._has_state:
            raise self._another_run("an earlier release finished it, and training again would give other weights")

    def finish(self, record: dict[str, Any], scores: Scores) -> None:
        kept = {
            name: part for name, part in record.items() if name != "validation" or not self.is_of_an_earlier_release
        }
        self._write_record(kept | {"scores": scores})

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_file.read_bytes())
            return {**record, "settings": dict(record["settings"])}
        except (OSError, ValueError, LookupError, TypeError):
            raise self._another_run("it has no readable study.json") from None

    def _write_record(self, record: dict[str, Any]) -> None:
        with self._record_file.write(_RECORD) as stream:
            stream.write(json.dumps(_FORMAT | record, indent=2).encode() + b"\n")

    def _another_run(self, changes: str) -> InputError:
        return InputError(
            f"{self._folder}: it holds another run: {changes}. Give each fold and each study its own --out"
        )
