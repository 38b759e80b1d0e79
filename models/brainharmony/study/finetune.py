"""Fine-tuning a classifier on a cohort's embeddings, and scoring it on held-out subjects.

1. The subjects' labels are read, and the subjects are split into training, validation and held-out sets.
2. `study.json` records the study, or shows that the folder holds this same study, which then resumes.
3. The classifier is trained, and the step that validates best is kept.
4. The classifier, and its predictions and scores for the held-out subjects, are written.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from jax.sharding import Mesh

from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints.loading import load_harmonizer
from brainharmony.checkpoints.saving import write_checkpoint
from brainharmony.data.participants import read_labels
from brainharmony.errors import InputError
from brainharmony.messages import listing, note
from brainharmony.nn.harmonizer import Classifier
from brainharmony.nn.network import ComputeOptions
from brainharmony.study.cohort import Cohort, Sample
from brainharmony.study.digests import arrays_id, text_id
from brainharmony.study.metrics import Scores
from brainharmony.study.predict import Outputs, predicted, scores_of, write_predictions
from brainharmony.study.splits import SubjectSplit, dealt_split, given_split
from brainharmony.study.study_folder import StudyFolder
from brainharmony.study.targets import PredictionTarget, Task, study_target
from brainharmony.training import Run, finetune_classifier, start_classifier
from brainharmony.training.snapshots import Snapshots
from fluximport.storage.output import resolve_output

# The authors' value.
_LABEL_SMOOTHING = 0.1


def finetune(
    harmonizer: Source,
    embeddings: Source,
    *,
    participants: Source,
    label: str,
    out: Source,
    task: Task | None,
    split: str | None,
    group: str | None,
    folds: int,
    fold: int,
    no_validation: bool,
    assume_alike: bool,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    save_every: int,
    stop_after: int | None,
    heads: int | None,
    report: Callable[[int, float], object],
    **options: Unpack[ComputeOptions],
) -> Scores:
    """Train, keep the step that validates best, and return its scores on the held-out subjects. A pause has none."""
    folder = StudyFolder(resolve_output(out))
    if folder.is_of_an_earlier_release:
        # Those releases had no regression and no validation set, and a study resumes as it began.
        task, no_validation = task or "classification", True
    cohort = Cohort(resolve_output(embeddings), assume_alike=assume_alike)
    samples = cohort.samples()
    labels, sets = _labels_and_sets(cohort, list(samples), participants, label, split)
    target = study_target(labels, task, participants, label)
    groups = None if group is None else _groups_of(cohort, list(labels), participants, group)
    if sets is None:
        subjects = dealt_split(target.strata(), groups, folds, fold, seed)
    elif fold == 1:
        subjects = given_split(sets, groups)
    else:
        raise InputError("--split leaves no folds to choose among; leave out --fold")
    subjects = _checked_split(subjects, target, cohort, validates=not no_validation, is_given=sets is not None)

    classes = len(target.classes) or 1
    model, variables = start_classifier(*load_harmonizer(harmonizer, heads, **options), classes=classes, seed=seed)
    model = model.clone(class_names=target.classes, regression=not target.classes)
    study = _Study(model, cohort, samples, labels, target, subjects)
    # A harmonizer that does not fit the embeddings is refused before anything is written.
    cohort.read([study.examples[0].sample], model)
    settings = {
        "label": label,
        "fold": f"{fold} of {folds}" if split is None else f"the column {split}",
        "seed": seed,
        "harmonizer": arrays_id({**variables["params"], "head": None}),
    }
    record = study.record(settings)
    folder.begin(record)

    devices = jax.local_devices()[: math.gcd(jax.local_device_count(), batch_size)]
    run = Run(
        steps=steps,
        directory=folder.state,
        save_every=save_every,
        stop_after=stop_after,
        seed=seed,
        mesh=Mesh(np.array(devices), ("data",)),
        report=report,
    )
    variables = finetune_classifier(
        model,
        variables,
        lambda step: study.batch(step, batch_size, seed),
        run,
        learning_rate=learning_rate,
        label_smoothing=_LABEL_SMOOTHING,
        validate=study.validation_score if subjects.validation else None,
        validate_every=math.ceil(len(study.examples) / batch_size),
    )
    if (stop_after or steps) < steps:
        return {}

    variables = study.in_label_units(variables)
    write_checkpoint(model, variables, folder.classifier, _training_record(cohort, subjects, group, groups))
    outputs = study.outputs(variables, subjects.held_out)
    write_predictions(folder.predictions, model, cohort, outputs, labels, dict.fromkeys(outputs, "yes"))
    scores = scores_of(outputs, target) | _best_validation(folder, target)
    folder.finish(record, scores)
    return scores


class _Example(NamedTuple):
    sample: Sample
    label: float
    """The number of a class, or a quantity in standard units."""


class _Study:
    """A classifier and the subjects that it learns from: their batches, and its outputs for them."""

    def __init__(
        self,
        model: Classifier,
        cohort: Cohort,
        samples: Mapping[str, list[Sample]],
        labels: Mapping[str, str],
        target: PredictionTarget,
        subjects: SubjectSplit,
    ) -> None:
        self._model, self._cohort, self._samples = model, cohort, samples
        self._labels, self._target, self._subjects = labels, target, subjects
        self._mean, self._deviation = 0.0, 1.0
        if not target.classes:
            # A quantity is learnt in standard units, which suit the head's small start and the learning rate.
            known = [target.truth[subject] for subject in subjects.trained]
            self._mean, self._deviation = float(np.mean(known)), float(np.std(known))
        self.examples = [
            _Example(sample, (target.truth[subject] - self._mean) / self._deviation)
            for subject in subjects.trained
            for sample in samples[subject]
        ]

    def record(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The contents of `study.json`, by which a later call tells whether it resumes this study."""
        cohort = self._cohort
        digests = {
            "embeddings": text_id(json.dumps([cohort.settings, *map(cohort.contents, self._labels)])),
            "labels": text_id(json.dumps(self._labels)),
        }
        return {
            "settings": {**settings, **digests},
            "classes": list(self._target.classes),
            "embeddings": cohort.settings,
            "trained": cohort.names(self._subjects.trained),
            "validation": cohort.names(self._subjects.validation),
            "held_out": cohort.names(self._subjects.held_out),
        }

    def batch(self, step: int, size: int, seed: int) -> dict[str, Any]:
        """A step's batch. Each epoch has its own order, which only the seed decides, so a resumed run repeats it."""
        picked = []
        for position in range(step * size, (step + 1) * size):
            epoch, place = divmod(position, len(self.examples))
            order = np.random.default_rng([seed, epoch]).permutation(len(self.examples))
            picked.append(self.examples[order[place]])
        inputs = self._cohort.read([example.sample for example in picked], self._model)
        return {**inputs, "labels": np.array([example.label for example in picked])}

    def validation_score(self, variables: Variables) -> float:
        """The F1 score on the validation set, or minus the mean absolute error, so that higher is better."""
        outputs = self.outputs(self.in_label_units(variables), self._subjects.validation)
        scores = scores_of(outputs, self._target)
        return float(scores["f1"] if self._target.classes else -scores["mae"])

    def outputs(self, variables: Variables, subjects: Sequence[str]) -> Outputs:
        samples = {subject: self._samples[subject] for subject in subjects}
        return predicted(self._model, variables, self._cohort, samples)

    def in_label_units(self, variables: Variables) -> Variables:
        """Fold the labels' mean and deviation into the head, so that the saved model needs neither."""
        head = variables["params"]["head"]
        rescaled = {"kernel": head["kernel"] * self._deviation, "bias": head["bias"] * self._deviation + self._mean}
        return {"params": {**variables["params"], "head": rescaled}}


def _best_validation(folder: StudyFolder, target: PredictionTarget) -> Scores:
    """The step that validated best, and its score. A study with no validation set has neither."""
    with Snapshots(folder.state) as snapshots:
        best = snapshots.best
    if best is None:
        return {}
    measure = "validation_f1" if target.classes else "validation_mae"
    return {"best_step": best["step"], measure: abs(best["score"])}


def _training_record(
    cohort: Cohort, subjects: SubjectSplit, group_column: str | None, groups: Mapping[str, str] | None
) -> dict[str, Any]:
    """What `predict` needs to tell unlike embeddings, and subjects that were not held out."""
    seen = [*subjects.trained, *subjects.validation]
    record: dict[str, Any] = {
        "embeddings": cohort.settings,
        "conditions": cohort.conditions(),
        "trained_scans": sorted(_scans_of(cohort, seen)),
        "trained_volumes": sorted(_scans_of(cohort, seen, "t1")),
        "region_names": cohort.region_order(),
        "trained_subjects": sorted(map(text_id, seen)),
    }
    if groups is not None:
        record["trained_groups"] = {group_column: sorted({text_id(groups[subject]) for subject in seen})}
    return record


def _scans_of(cohort: Cohort, subjects: Sequence[str], modality: str | None = None) -> set[str]:
    """The digests of these subjects' scans."""
    return {content for subject in subjects for content in cohort.content_ids(subject, modality)}


def _checked_split(
    subjects: SubjectSplit, target: PredictionTarget, cohort: Cohort, *, validates: bool, is_given: bool
) -> SubjectSplit:
    """The split, once it is known to be fit for training. A validation set that cannot be spared is trained on."""
    trained, validation, held_out = subjects
    is_enough = target.can_learn_from(trained) and len({target.truth[subject] for subject in validation}) > 1
    if not validates or not (is_given or is_enough):
        trained, validation = sorted(trained + validation), []
    if validates and not validation:
        note("there are no subjects to spare for a validation set, so the last step is kept")
    if not target.can_learn_from(trained):
        lacking = "some class" if target.classes else "a second value of the label"
        raise InputError(f"the training subjects, {listing(cohort.names(trained))}, lack {lacking}; use another split")
    _refuse_shared_scans(cohort, seen=trained, unseen=validation)
    _refuse_shared_scans(cohort, seen=[*trained, *validation], unseen=held_out)
    return SubjectSplit(trained, validation, held_out)


def _refuse_shared_scans(cohort: Cohort, seen: Sequence[str], unseen: Sequence[str]) -> None:
    """Refuse one scan under two subjects' names, if that would let it be scored after it was learnt."""
    scans = _scans_of(cohort, seen)
    if copies := cohort.names(subject for subject in unseen if cohort.content_ids(subject) & scans):
        raise InputError(
            f"{cohort.folder}: {listing(copies)} would be held out, but a training subject has the same scan"
        )


def _labels_and_sets(
    cohort: Cohort, subjects: list[str], participants: Source, label: str, split: str | None
) -> tuple[dict[str, str], dict[str, str] | None]:
    """Each subject's label, and its set if the column `split` gives sets. A subject that lacks either is left out."""
    labels = _labels_of(cohort, subjects, participants, label)
    if split is None:
        return labels, None
    sets = _labels_of(cohort, list(labels), participants, split, note_absent=False)
    return {subject: labels[subject] for subject in sets}, sets


def _labels_of(
    cohort: Cohort, subjects: list[str], participants: Source, column: str, *, note_absent: bool = True
) -> dict[str, str]:
    """The subjects' values in one column. Notes name the subjects that have no value, or no embeddings."""
    listed = read_labels(participants, column)
    labels = {subject: listed[subject] for subject in subjects if subject in listed}
    unlabelled = listing(cohort.names(subject for subject in subjects if subject not in listed))
    if not labels:
        raise InputError(
            f"{participants}: it labels {listing(listed) or 'nobody'}, but the embeddings are of {unlabelled}"
        )
    if unlabelled:
        note(f"{unlabelled}: these subjects have no {column} in {participants}, and are left out")
    if note_absent and (absent := [subject for subject in listed if subject not in cohort.subjects]):
        note(f"{listing(absent)}: these subjects of {participants} have no embeddings, and are left out")
    return labels


def _groups_of(cohort: Cohort, subjects: list[str], participants: Source, column: str) -> Mapping[str, str]:
    groups = read_labels(participants, column)
    if lacking := cohort.names(subject for subject in subjects if subject not in groups):
        raise InputError(f"{participants}: {listing(lacking)} have no {column}; give each one, of its own if need be")
    return groups
