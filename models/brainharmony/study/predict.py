"""Each subject's class or quantity, from a fine-tuned classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, Unpack

import jax
import numpy as np
from numpy.typing import NDArray

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints.loading import load_classifier
from brainharmony.checkpoints.weights import stored_facts
from brainharmony.data.axes import out_of_order
from brainharmony.data.participants import read_labels
from brainharmony.errors import InputError
from brainharmony.files import TableFile, stored_json
from brainharmony.messages import differences, listing, note
from brainharmony.nn.harmonizer import Classifier
from brainharmony.nn.network import ComputeOptions
from brainharmony.study.cohort import Cohort, Sample
from brainharmony.study.digests import text_id
from brainharmony.study.metrics import Scores, score, score_quantities
from brainharmony.study.targets import PredictionTarget, Task, known_target
from fluximport.storage.output import Output, resolve_output

Outputs = dict[str, NDArray[np.floating]]
"""For each subject, the probability of each class, or the one predicted quantity."""


def predict(
    classifier: Source,
    embeddings: Source,
    *,
    out: Source,
    participants: Source | None = None,
    label: str | None = None,
    task: Task | None = None,
    new_subjects: bool = False,
    assume_alike: bool = False,
    heads: int | None = None,
    **options: Unpack[ComputeOptions],
) -> Scores:
    """Write each subject's prediction. With labels, score the subjects that are known to be held out."""
    if (participants is None) != (label is None):
        raise InputError("give both --participants and --label, or neither")
    table = prediction_table(resolve_output(out))
    table.check()
    listed = {} if participants is None or label is None else read_labels(participants, label)
    model, variables = load_classifier(classifier, heads, **options)
    training = _TrainingRecord.read(classifier)
    model = _with_task(model, task, training)

    cohort = Cohort(resolve_output(embeddings), assume_alike=assume_alike)
    _require_alike(cohort, training)
    if not assume_alike:
        _require_same_conditions(cohort, training)
    samples = cohort.samples()
    labels = {subject: listed[subject] for subject in samples if subject in listed}
    target = known_target(class_names(model), labels, participants or "")
    held_out = _held_out(cohort, list(samples), training, participants, new_subjects=new_subjects)
    scored = _subjects_to_score(cohort, held_out, labels, participants, label) if listed else []

    outputs = predicted(model, variables, cohort, samples)
    write_predictions(table, model, cohort, outputs, labels, held_out)
    if not scored:
        return {}
    return scores_of({subject: outputs[subject] for subject in scored}, target)


@dataclass(frozen=True)
class _TrainingRecord:
    """What a classifier's file says of the embeddings and the subjects that it learnt from. It may say nothing."""

    file: Source
    facts: Mapping[str, str]

    @classmethod
    def read(cls, file: Source) -> Self:
        with fx.open_checkpoint(file) as checkpoint:
            return cls(file, stored_facts(checkpoint))

    def list_of(self, key: str) -> list[Any]:
        return stored_json(self.facts, key, list, self.file)

    def dict_of(self, key: str) -> dict[str, Any]:
        return stored_json(self.facts, key, dict, self.file)


def _with_task(model: Classifier, task: Task | None, training: _TrainingRecord) -> Classifier:
    """One output may be a quantity or the log odds of a class, and only a file of ours says which."""
    if model.classes == 1 and not model.class_names and "regression" not in training.facts:
        if task is None:
            raise InputError(f"{training.file}: it has one output; pass --task regression or --task classification")
        return model.clone(regression=task == "regression")
    if task is not None and model.regression != (task == "regression"):
        raise InputError(f"{training.file}: it was not trained for {task}; leave out --task")
    return model


def _require_alike(cohort: Cohort, training: _TrainingRecord) -> None:
    """Refuse embeddings of other modalities, settings or order of regions than the classifier learnt from."""
    if trained_on := training.dict_of("embeddings"):
        if trained_on.keys() != cohort.settings.keys():
            changes = f"the modalities were {listing(trained_on)} and are now {listing(cohort.modalities)}"
        else:
            changes = "; ".join(filter(None, (differences(old, cohort.settings[m]) for m, old in trained_on.items())))
        if changes:
            raise InputError(
                f"{cohort.folder}: these are unlike the embeddings that {training.file} learnt from: {changes}. Embed "
                "with the same options and --orientation, and give --scale the training cohort's scaling.npz, if any"
            )
    learnt = tuple(training.list_of("region_names"))
    if problems := out_of_order({training.file: learnt, cohort.folder: cohort.region_order()}):
        raise InputError(f"{cohort.folder}: {next(iter(problems.values()))}")


def _require_same_conditions(cohort: Cohort, training: _TrainingRecord) -> None:
    """Refuse series of a task or a denoising that the classifier did not learn from."""
    learnt = training.dict_of("conditions")
    for key, values in cohort.conditions().items():
        if key in learnt and not set(values) <= set(learnt[key]):
            raise InputError(
                f"{cohort.folder}: its series have the {key} {listing(values)}, but {training.file} learnt from "
                f"{listing(learnt[key])}. Embed that kind with --filter, or pass --assume-alike"
            )


def _in_trained_groups(
    cohort: Cohort, subjects: list[str], participants: Source, training: _TrainingRecord
) -> list[str]:
    """The subjects who may share a family, or whatever `--group` kept together, with one that was trained on."""
    related = []
    for column, trained in training.dict_of("trained_groups").items():
        try:
            groups = read_labels(participants, column)
        except InputError as error:
            raise InputError(
                f"{error}. {training.file} was trained with --group {column}; give that column, or pass --new-subjects"
            ) from None
        related += [subject for subject in subjects if subject not in groups or text_id(groups[subject]) in trained]
        if related:
            note(
                f"{listing(cohort.names(related))}: these subjects have no {column}, or one that was trained on, so "
                "they are not scored. If they are of another cohort, pass --new-subjects"
            )
    return related


def _held_out(
    cohort: Cohort, subjects: list[str], training: _TrainingRecord, participants: Source | None, *, new_subjects: bool
) -> dict[str, str]:
    """For each subject, whether it was held out from training: `yes`, `no` or `unknown`.

    `new_subjects` is the user's word that the classifier never saw these people. A scan that it did see overrules that.
    """
    seen = _trained_on(cohort, subjects, training)
    answers = {subject: "no" if subject in seen else "yes" for subject in subjects}
    if new_subjects:
        return answers
    unseen = [subject for subject in subjects if subject not in seen]
    answers |= dict.fromkeys(_with_trained_names(cohort, unseen, training), "unknown")
    if participants is not None:
        unseen = [subject for subject in unseen if answers[subject] == "yes"]
        answers |= dict.fromkeys(_in_trained_groups(cohort, unseen, participants, training), "unknown")
    return answers


def _trained_on(cohort: Cohort, subjects: list[str], training: _TrainingRecord) -> set[str]:
    """The subjects that have a scan which was trained on, or both the name and the T1 volume of a training subject."""
    scans = set(training.list_of("trained_scans"))
    volumes = set(training.list_of("trained_volumes"))
    names = set(training.list_of("trained_subjects"))
    seen = set()
    for subject in subjects:
        has_trained_scan = cohort.content_ids(subject) & scans
        has_trained_volume = text_id(subject) in names and cohort.content_ids(subject, "t1") & volumes
        if has_trained_scan or has_trained_volume:
            seen.add(subject)
    return seen


def _with_trained_names(cohort: Cohort, subjects: list[str], training: _TrainingRecord) -> list[str]:
    """The subjects whose names may have been trained on. A name proves nothing, since every cohort has a sub-01."""
    names = set(training.list_of("trained_subjects"))
    doubtful = [subject for subject in subjects if not names or text_id(subject) in names]
    if doubtful:
        cause = "subjects of these names were trained on, with other scans"
        if "trained_subjects" not in training.facts:
            cause = f"{training.file} does not record its training subjects"
        note(
            f"{listing(cohort.names(doubtful))}: {cause}, so they are not scored. "
            "If it never saw these people, pass --new-subjects"
        )
    return doubtful


def _subjects_to_score(
    cohort: Cohort,
    held_out: Mapping[str, str],
    labels: Mapping[str, str],
    participants: Source | None,
    column: str | None,
) -> list[str]:
    """The subjects that have a label and were held out. A note names those that have no label."""
    if unlabelled := cohort.names(subject for subject in held_out if subject not in labels):
        note(f"{listing(unlabelled)}: these subjects have no {column} in {participants}, and are not scored")
    scored = [subject for subject in labels if held_out[subject] == "yes"]
    if not scored:
        note(f"{participants} labels no subject that was held out, so there are no scores")
    return scored


def class_names(model: Classifier) -> tuple[str, ...]:
    """The names of the model's classes, or else their numbers. A regression has none."""
    if model.regression:
        return ()
    return model.class_names or tuple(str(number) for number in range(max(model.classes, 2)))


@partial(jax.jit, static_argnames="model")
def _output(model: Classifier, variables: Variables, batch: dict[str, Any]) -> jax.Array:
    logits = jax.numpy.asarray(model.apply(variables, batch["tokens"], batch["valid"]), np.float32)[0]
    if model.regression:
        return logits
    # One logit is the log odds of the second class.
    return jax.nn.softmax(jax.numpy.pad(logits, (int(model.classes == 1), 0)))


def predicted(model: Classifier, variables: Variables, cohort: Cohort, samples: Mapping[str, list[Sample]]) -> Outputs:
    """A subject's output is the mean over its scans."""
    outputs = {}
    for subject, inputs in samples.items():
        outputs[subject] = np.mean([_output(model, variables, cohort.read([one], model)) for one in inputs], axis=0)
        if not np.isfinite(outputs[subject]).all():
            name = cohort.subjects[subject].name
            raise InputError(f"the prediction for {name} is not finite; the weights or its embeddings hold NaN")
    return outputs


def scores_of(outputs: Outputs, target: PredictionTarget) -> Scores:
    truth, values = np.array([target.truth[subject] for subject in outputs]), np.array(list(outputs.values()))
    if not target.classes:
        return score_quantities(truth, values[:, 0])
    return score(truth, values) | ({"positive_class": target.classes[1]} if len(target.classes) == 2 else {})


def prediction_table(file: Output) -> TableFile:
    return TableFile(file, "a table of predictions", ("predicted", "label", "held_out"), "p_.+")


def write_predictions(
    table: TableFile,
    model: Classifier,
    cohort: Cohort,
    outputs: Outputs,
    labels: Mapping[str, str],
    held_out: Mapping[str, str],
) -> None:
    classes = class_names(model)
    rows = []
    for subject, output in outputs.items():
        guess = classes[output.argmax()] if classes else output[0]
        chances = list(output) if classes else []
        rows.append([cohort.subjects[subject].name, guess, labels.get(subject, "n/a"), held_out[subject], *chances])
    table.write([f"p_{name}" for name in classes], rows)
