"""Fine-tuning a classifier on a cohort's embeddings, and scoring it on held-out subjects."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.sharding import Mesh

from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints.loading import load_harmonizer
from brainharmony.checkpoints.saving import write_checkpoint
from brainharmony.data.participants import read_labels
from brainharmony.errors import InputError
from brainharmony.messages import listing, note
from brainharmony.nn.network import ComputeOptions
from brainharmony.study.cohort import Cohort
from brainharmony.study.digests import arrays_id, text_id
from brainharmony.study.metrics import Scores
from brainharmony.study.predict import predicted, scores_of, write_predictions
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
        # Such a study ends as it began.
        task, no_validation = task or "classification", True
    cohort = Cohort(resolve_output(embeddings), assume_alike=assume_alike)
    samples = cohort.samples()
    labels = _labels_of(cohort, list(samples), participants, label)
    sets = None if split is None else _labels_of(cohort, list(labels), participants, split, note_absent=False)
    labels = {subject: value for subject, value in labels.items() if sets is None or subject in sets}
    target = study_target(labels, task, participants, label)
    groups = None if group is None else _groups_of(cohort, list(labels), participants, group)
    if sets is not None and fold != 1:
        raise InputError("--split leaves no folds to choose among; leave out --fold")
    subjects = dealt_split(target.strata(), groups, folds, fold, seed) if sets is None else given_split(sets, groups)
    subjects = _checked_split(subjects, target, cohort, validates=not no_validation, is_given=sets is not None)

    classes = len(target.classes) or 1
    model, variables = start_classifier(*load_harmonizer(harmonizer, heads, **options), classes=classes, seed=seed)
    model = model.clone(class_names=target.classes, regression=not target.classes)
    # A quantity is learnt in standard units, which suit the head's small start and the learning rate.
    known = [target.truth[subject] for subject in subjects.trained]
    mean, deviation = (0.0, 1.0) if target.classes else (float(np.mean(known)), float(np.std(known)))
    inputs = [(one, (target.truth[name] - mean) / deviation) for name in subjects.trained for one in samples[name]]
    # A harmonizer that does not fit the embeddings is refused before anything is written.
    cohort.read([inputs[0][0]], model)
    settings = {
        "label": label,
        "fold": f"{fold} of {folds}" if split is None else f"the column {split}",
        "seed": seed,
        "harmonizer": arrays_id({**variables["params"], "head": None}),
        "embeddings": text_id(json.dumps([cohort.settings, *map(cohort.contents, labels)])),
        "labels": text_id(json.dumps(labels)),
    }
    record = {"settings": settings, "classes": list(target.classes), "embeddings": cohort.settings}
    record |= {name: cohort.names(members) for name, members in subjects._asdict().items()}
    folder.begin(record)

    def batches(step: int) -> dict[str, Any]:
        # Each pass over the data has its own order, which only the seed decides.
        places = (divmod(at, len(inputs)) for at in range(step * batch_size, (step + 1) * batch_size))
        picked = [inputs[np.random.default_rng([seed, turn]).permutation(len(inputs))[at]] for turn, at in places]
        return {**cohort.read([sample for sample, _ in picked], model), "labels": np.array([y for _, y in picked])}

    def validate(variables: Variables) -> float:
        chosen = {subject: samples[subject] for subject in subjects.validation}
        scores = scores_of(predicted(model, _in_label_units(variables, mean, deviation), cohort, chosen), target)
        return float(scores["f1"] if target.classes else -scores["mae"])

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
        batches,
        run,
        learning_rate=learning_rate,
        label_smoothing=_LABEL_SMOOTHING,
        validate=validate if subjects.validation else None,
        validate_every=math.ceil(len(inputs) / batch_size),
    )
    if (stop_after or steps) < steps:
        return {}

    variables = _in_label_units(variables, mean, deviation)
    seen = [*subjects.trained, *subjects.validation]
    origin = _origin(cohort, seen)
    if groups is not None:
        origin["trained_groups"] = {group: sorted({text_id(groups[subject]) for subject in seen})}
    write_checkpoint(model, variables, folder.classifier, origin)
    outputs = predicted(model, variables, cohort, {subject: samples[subject] for subject in subjects.held_out})
    write_predictions(folder.predictions, model, cohort, outputs, labels, dict.fromkeys(outputs, "yes"))
    scores = scores_of(outputs, target)
    with Snapshots(folder.state) as snapshots:
        if snapshots.best is not None:
            measure = "validation_f1" if target.classes else "validation_mae"
            scores |= {"best_step": snapshots.best["step"], measure: abs(snapshots.best["score"])}
    folder.finish(record, scores)
    return scores


def _in_label_units(variables: Variables, mean: float, deviation: float) -> Variables:
    """Fold the labels' mean and deviation into the head, so that the saved model needs neither."""
    head = variables["params"]["head"]
    rescaled = {"kernel": head["kernel"] * deviation, "bias": head["bias"] * deviation + mean}
    return {"params": {**variables["params"], "head": rescaled}}


def _origin(cohort: Cohort, seen: Sequence[str]) -> dict[str, Any]:
    """What `predict` needs to tell unlike embeddings, and subjects that were not held out."""
    return {
        "embeddings": cohort.settings,
        "conditions": cohort.conditions(),
        "trained_scans": sorted({content for subject in seen for content in cohort.content_ids(subject)}),
        "trained_volumes": sorted({content for subject in seen for content in cohort.content_ids(subject, "t1")}),
        "region_names": cohort.region_order(),
        "trained_subjects": sorted(map(text_id, seen)),
    }


def _checked_split(
    subjects: SubjectSplit, target: PredictionTarget, cohort: Cohort, *, validates: bool, is_given: bool
) -> SubjectSplit:
    trained, validation, held_out = subjects
    is_enough = target.can_learn_from(trained) and len({target.truth[subject] for subject in validation}) > 1
    if not validates or not (is_given or is_enough):
        trained, validation = sorted(trained + validation), []
    if validates and not validation:
        note("there are no subjects to spare for a validation set, so the last step is kept")
    if not target.can_learn_from(trained):
        lacking = "some class" if target.classes else "a second value of the label"
        raise InputError(f"the training subjects, {listing(cohort.names(trained))}, lack {lacking}; use another split")
    scans = {content for subject in trained for content in cohort.content_ids(subject)}
    for members in (validation, held_out):
        if copies := cohort.names(subject for subject in members if cohort.content_ids(subject) & scans):
            raise InputError(
                f"{cohort.folder}: {listing(copies)} would be held out, but a training subject has the same scan"
            )
        scans |= {content for subject in members for content in cohort.content_ids(subject)}
    return SubjectSplit(trained, validation, held_out)


def _labels_of(
    cohort: Cohort, subjects: list[str], participants: Source, column: str, *, note_absent: bool = True
) -> dict[str, str]:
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
