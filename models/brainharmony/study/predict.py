"""Each subject's class or quantity, from a fine-tuned classifier."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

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
    with fx.open_checkpoint(classifier) as checkpoint:
        stored = stored_facts(checkpoint)
    model = _with_task(model, task, stored, classifier)
    cohort = Cohort(resolve_output(embeddings), assume_alike=assume_alike)
    _require_alike(cohort, stored, classifier)
    if not assume_alike:
        _require_same_conditions(cohort, stored, classifier)
    samples = cohort.samples()
    labels = {subject: listed[subject] for subject in samples if subject in listed}
    target = known_target(class_names(model), labels, participants or "")

    held_out = _held_out(cohort, samples, stored, classifier)
    if new_subjects:
        held_out = {subject: "no" if answer == "no" else "yes" for subject, answer in held_out.items()}
    if doubtful := cohort.names(subject for subject in samples if held_out[subject] == "unknown"):
        cause = "subjects of these names were trained on, with other scans"
        cause = cause if "trained_subjects" in stored else f"{classifier} does not record its training subjects"
        note(f"{listing(doubtful)}: {cause}, so they are not scored. If it never saw these people, pass --new-subjects")
    if participants is not None and not new_subjects:
        unseen = [subject for subject in samples if held_out[subject] == "yes"]
        held_out |= dict.fromkeys(_in_trained_groups(cohort, unseen, participants, stored, classifier), "unknown")
    if listed and (unlabelled := cohort.names(subject for subject in samples if subject not in labels)):
        note(f"{listing(unlabelled)}: these subjects have no {label} in {participants}, and are not scored")
    scored = [subject for subject in labels if held_out[subject] == "yes"]
    if listed and not scored:
        note(f"{participants} labels no subject that was held out, so there are no scores")

    outputs = predicted(model, variables, cohort, samples)
    write_predictions(table, model, cohort, outputs, labels, held_out)
    return scores_of({subject: outputs[subject] for subject in scored}, target) if scored else {}


def _with_task(model: Classifier, task: Task | None, stored: Mapping[str, str], file: Source) -> Classifier:
    """One output may be a quantity or the log odds of a class, and only a file of ours says which."""
    if model.classes == 1 and not model.class_names and "regression" not in stored:
        if task is None:
            raise InputError(f"{file}: it has one output; pass --task regression or --task classification")
        return model.clone(regression=task == "regression")
    if task is not None and model.regression != (task == "regression"):
        raise InputError(f"{file}: it was not trained for {task}; leave out --task")
    return model


def _require_alike(cohort: Cohort, stored: Mapping[str, str], classifier: Source) -> None:
    if trained_on := stored_json(stored, "embeddings", dict, classifier):
        if trained_on.keys() != cohort.settings.keys():
            changes = f"the modalities were {listing(trained_on)} and are now {listing(cohort.modalities)}"
        else:
            changes = "; ".join(filter(None, (differences(old, cohort.settings[m]) for m, old in trained_on.items())))
        if changes:
            raise InputError(
                f"{cohort.folder}: these are unlike the embeddings that {classifier} learnt from: {changes}. Embed "
                "with the same options and --orientation, and give --scale the training cohort's scaling.npz, if any"
            )
    learnt = tuple(stored_json(stored, "region_names", list, classifier))
    for problem in out_of_order({classifier: learnt, cohort.folder: cohort.region_order()}).values():
        raise InputError(f"{cohort.folder}: {problem}")


def _require_same_conditions(cohort: Cohort, stored: Mapping[str, str], classifier: Source) -> None:
    learnt = stored_json(stored, "conditions", dict, classifier)
    for key, values in cohort.conditions().items():
        if key in learnt and not set(values) <= set(learnt[key]):
            raise InputError(
                f"{cohort.folder}: its series have the {key} {listing(values)}, but {classifier} learnt from "
                f"{listing(learnt[key])}. Embed that kind with --filter, or pass --assume-alike"
            )


def _in_trained_groups(
    cohort: Cohort, subjects: list[str], participants: Source, stored: Mapping[str, str], classifier: Source
) -> list[str]:
    """The subjects who may share a family, or whatever `--group` kept together, with one that was trained on."""
    related = []
    for column, trained in stored_json(stored, "trained_groups", dict, classifier).items():
        try:
            groups = read_labels(participants, column)
        except InputError as error:
            raise InputError(
                f"{error}. {classifier} was trained with --group {column}; give that column, or pass --new-subjects"
            ) from None
        related += [subject for subject in subjects if subject not in groups or text_id(groups[subject]) in trained]
        if related:
            note(
                f"{listing(cohort.names(related))}: these subjects have no {column}, or one that was trained on, so "
                "they are not scored. If they are of another cohort, pass --new-subjects"
            )
    return related


def _held_out(cohort: Cohort, subjects: Iterable[str], stored: Mapping[str, str], classifier: Source) -> dict[str, str]:
    """For each subject: `yes`, `no`, or `unknown` where only its name matches, since every cohort has a sub-01."""
    keys = ("trained_scans", "trained_volumes", "trained_subjects")
    scans, volumes, names = (set(stored_json(stored, key, list, classifier)) for key in keys)
    answers = {}
    for subject in subjects:
        is_namesake = text_id(subject) in names
        if cohort.content_ids(subject) & scans or (is_namesake and cohort.content_ids(subject, "t1") & volumes):
            answers[subject] = "no"
        else:
            answers[subject] = "unknown" if is_namesake or not names else "yes"
    return answers


def class_names(model: Classifier) -> tuple[str, ...]:
    """Empty for a regression."""
    return () if model.regression else model.class_names or tuple(map(str, range(max(model.classes, 2))))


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
    classes, rows = class_names(model), []
    for subject, output in outputs.items():
        guess, chances = (classes[output.argmax()], list(output)) if classes else (output[0], [])
        rows.append([cohort.subjects[subject].name, guess, labels.get(subject, "n/a"), held_out[subject], *chances])
    table.write([f"p_{name}" for name in classes], rows)
