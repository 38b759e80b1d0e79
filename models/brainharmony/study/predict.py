"""Each subject's class, from a fine-tuned classifier."""

import warnings
from collections.abc import Mapping
from typing import Unpack

import jax
import numpy as np

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints.loading import load_classifier
from brainharmony.data.axes import out_of_order
from brainharmony.data.participants import read_labels
from brainharmony.errors import InputError
from brainharmony.files import TableFile, stored_json
from brainharmony.messages import differences, listing, note
from brainharmony.nn.harmonizer import Classifier
from brainharmony.nn.network import Options
from brainharmony.study.cohort import Cohort, Sample
from brainharmony.study.digests import text_id
from brainharmony.study.metrics import score
from fluximport.storage.output import Output, resolve_output

Scores = dict[str, float | None]


def predict(
    classifier: Source,
    embeddings: Source,
    *,
    out: Source,
    participants: Source | None = None,
    label: str | None = None,
    heads: int | None = None,
    **options: Unpack[Options],
) -> Scores:
    """Write each subject's prediction. With labels, score the subjects that the classifier was not trained on."""
    if (participants is None) != (label is None):
        raise InputError("give both --participants and --label, or neither")
    table = prediction_table(resolve_output(out))
    table.check()
    labels = {} if participants is None or label is None else read_labels(participants, label)
    model, variables = load_classifier(classifier, heads, **options)
    with fx.open_checkpoint(classifier) as checkpoint:
        stored = checkpoint.metadata
    cohort = Cohort(resolve_output(embeddings))
    if trained_on := stored_json(stored, "embeddings", dict, classifier):
        if trained_on.keys() != cohort.settings.keys():
            changes = f"the modalities were {listing(trained_on)} and are now {listing(cohort.modalities)}"
        else:
            changes = "; ".join(filter(None, (differences(old, cohort.settings[m]) for m, old in trained_on.items())))
        if changes:
            raise InputError(f"{embeddings}: these are unlike the embeddings that {classifier} learnt from: {changes}")
    elif labels:
        note(f"{classifier} does not record its training subjects, so the scores may include them")
    learnt = tuple(stored_json(stored, "region_names", list, classifier))
    for problem in out_of_order({classifier: learnt, embeddings: cohort.region_order()}).values():
        raise InputError(f"{embeddings}: {problem}")
    samples = cohort.samples()
    held_out = _held_out(cohort, list(samples), stored, classifier)
    if namesakes := cohort.names(subject for subject in samples if held_out[subject] == "unknown"):
        warnings.warn(
            f"{listing(namesakes)}: subjects of these names were trained on, with other scans. If they are the same "
            "people, their predictions and any scores are too good",
            stacklevel=2,
        )
    seen = {subject for subject in samples if held_out[subject] == "no"}
    if labels and (unlabelled := cohort.names(subject for subject in samples if subject not in labels)):
        note(f"{listing(unlabelled)}: these subjects have no {label} in {participants}, and are not scored")
    if labels and not labels.keys() & samples.keys() - seen:
        note(f"{participants} labels no subject that was held out, so there are no scores")
    return write_predictions(table, model, variables, cohort, samples, labels, held_out)


def _held_out(cohort: Cohort, subjects: list[str], stored: Mapping[str, str], classifier: Source) -> dict[str, str]:
    """For each subject: `yes`, `no`, or `unknown` where only its name matches, since every cohort has a sub-01."""
    keys = ("trained_scans", "trained_volumes", "trained_subjects")
    scans, volumes, names = (set(stored_json(stored, key, list, classifier)) for key in keys)
    answers = {}
    for subject in subjects:
        is_namesake = text_id(subject) in names
        is_seen = cohort.content_ids(subject) & scans or (is_namesake and cohort.content_ids(subject, "t1") & volumes)
        answers[subject] = "no" if is_seen else "unknown" if is_namesake else "yes"
    return answers


def prediction_table(file: Output) -> TableFile:
    return TableFile(file, "a table of predictions", ("predicted", "label", "held_out"), "p_.+")


def write_predictions(
    table: TableFile,
    model: Classifier,
    variables: Variables,
    cohort: Cohort,
    samples: Mapping[str, list[Sample]],
    labels: Mapping[str, str],
    held_out: Mapping[str, str],
) -> Scores:
    """A subject's probabilities are the mean over its scans."""
    classes = list(model.class_names or map(str, range(max(model.classes, 2))))
    if unknown := sorted({labels[subject] for subject in samples if subject in labels} - set(classes)):
        raise InputError(f"the labels {listing(map(repr, unknown))} are not among the classes {listing(classes, 20)}")

    @jax.jit
    def classify(variables: Variables, batch: dict[str, jax.Array]) -> jax.Array:
        logits = jax.numpy.asarray(model.apply(variables, batch["tokens"], batch["valid"]), np.float32)[0]
        # One logit is the log odds of the second class.
        return jax.nn.softmax(jax.numpy.pad(logits, (len(classes) - model.classes, 0)))

    chances, rows = {}, []
    for subject, inputs in samples.items():
        name = cohort.subjects[subject].name
        chances[subject] = mean = np.mean([classify(variables, cohort.read([one], model)) for one in inputs], axis=0)
        if not np.isfinite(mean).all():
            raise InputError(f"the prediction for {name} is not finite; the weights or its embeddings hold NaN")
        rows.append([name, classes[mean.argmax()], labels.get(subject, "n/a"), held_out.get(subject, "yes"), *mean])
    table.write([f"p_{name}" for name in classes], rows)
    if not (scored := [subject for subject in samples if subject in labels and held_out.get(subject) != "no"]):
        return {}
    truth = np.array([classes.index(labels[subject]) for subject in scored])
    return score(truth, np.array([chances[subject] for subject in scored]))
