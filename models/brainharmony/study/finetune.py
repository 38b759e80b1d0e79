"""Fine-tuning a classifier on a cohort's embeddings, and scoring it on held-out subjects."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import numpy as np
from jax.sharding import Mesh

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.checkpoints.loading import load_harmonizer
from brainharmony.checkpoints.saving import CHECKPOINT, write_checkpoint
from brainharmony.data.participants import read_labels
from brainharmony.errors import InputError
from brainharmony.messages import differences, listing, note
from brainharmony.nn.network import Options
from brainharmony.study.cohort import Cohort
from brainharmony.study.digests import arrays_id, text_id
from brainharmony.study.predict import Scores, prediction_table, write_predictions
from brainharmony.training import Run, finetune_classifier, start_classifier
from fluximport.storage.output import Kind, Output, resolve_output

_FORMAT = {"format": "brainharmony-study", "format_version": 1}
_RECORD = Kind("the record of a study", lambda old: b'"brainharmony-study"' in old.read_bytes(64))
# The authors' value.
_LABEL_SMOOTHING = 0.1


def finetune(
    harmonizer: Source,
    embeddings: Source,
    *,
    participants: Source,
    label: str,
    out: Source,
    folds: int,
    fold: int,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    save_every: int,
    stop_after: int | None,
    heads: int | None,
    report: Callable[[int, float], object],
    **options: Unpack[Options],
) -> Scores:
    """Train on all subjects but those of one fold, and return the scores on those. A paused run has none."""
    folder = resolve_output(out)
    saved, predictions = folder / "classifier.safetensors", prediction_table(folder / "predictions.tsv")
    state, record_file = folder / "state", folder / "study.json"
    state.run_folder()
    saved.check_file(CHECKPOINT)
    predictions.check()
    record_file.check_file(_RECORD)

    cohort = Cohort(resolve_output(embeddings))
    samples = cohort.samples()
    labels = _labels_of(cohort, list(samples), participants, label)
    classes = sorted(set(labels.values()))
    held_out = held_out_subjects(labels, folds, fold, seed)
    trained = [subject for subject in labels if subject not in held_out]
    scans = {content for subject in trained for content in cohort.content_ids(subject)}
    if copies := cohort.names(subject for subject in held_out if cohort.content_ids(subject) & scans):
        raise InputError(f"{embeddings}: {listing(copies)} would be held out, but a training subject has the same scan")

    model, variables = start_classifier(*load_harmonizer(harmonizer, heads, **options), classes=len(classes), seed=seed)
    model = model.clone(class_names=tuple(classes))
    inputs = [(sample, classes.index(labels[subject])) for subject in trained for sample in samples[subject]]
    # A harmonizer that does not fit the embeddings is refused before anything is written.
    cohort.read([inputs[0][0]], model)
    settings = {
        "label": label,
        "fold": f"{fold} of {folds}",
        "seed": seed,
        "harmonizer": arrays_id({**variables["params"], "head": None}),
        "embeddings": text_id(json.dumps([cohort.settings, *map(cohort.contents, labels)])),
        "labels": text_id(json.dumps(labels)),
    }
    if is_started := saved.exists() or predictions.file.exists() or any(map(str.isdecimal, state.entries())):
        _require_the_same_study(folder, settings)
    record = {**_FORMAT, "settings": settings, "classes": classes, "embeddings": cohort.settings}
    record |= {"trained": cohort.names(trained), "held_out": cohort.names(held_out)}
    if not is_started:
        _write_record(record_file, record)

    def batches(step: int) -> dict[str, Any]:
        # Each pass over the data has its own order, which only the seed decides.
        places = (divmod(at, len(inputs)) for at in range(step * batch_size, (step + 1) * batch_size))
        picked = [inputs[np.random.default_rng([seed, turn]).permutation(len(inputs))[at]] for turn, at in places]
        return {**cohort.read([sample for sample, _ in picked], model), "labels": np.array([y for _, y in picked])}

    devices = jax.local_devices()[: math.gcd(jax.local_device_count(), batch_size)]
    run = Run(
        steps=steps,
        directory=state,
        save_every=save_every,
        stop_after=stop_after,
        seed=seed,
        mesh=Mesh(np.array(devices), ("data",)),
        report=report,
    )
    variables = finetune_classifier(
        model, variables, batches, run, learning_rate=learning_rate, label_smoothing=_LABEL_SMOOTHING
    )
    if (stop_after or steps) < steps:
        return {}
    origin = {
        "embeddings": cohort.settings,
        "trained_scans": sorted(scans),
        "trained_volumes": sorted({content for subject in trained for content in cohort.content_ids(subject, "t1")}),
        "region_names": cohort.region_order(),
        "trained_subjects": sorted(map(text_id, trained)),
    }
    write_checkpoint(model, variables, saved, origin)
    scores = write_predictions(predictions, model, variables, cohort, {s: samples[s] for s in held_out}, labels, {})
    _write_record(record_file, record | {"scores": scores})
    return scores


def held_out_subjects(labels: Mapping[str, str], folds: int, fold: int, seed: int) -> list[str]:
    """Deal the shuffled subjects out class by class, so that each fold has its share of every class."""
    if not 2 <= folds <= len(labels) or not 1 <= fold <= folds:
        raise InputError(f"there is no fold {fold} of {folds}: use 2 to {len(labels)} folds, counted from 1")
    shuffled = sorted(labels, key=lambda subject: (labels[subject], text_id(f"{seed} {subject}")))
    return sorted(shuffled[fold - 1 :: folds])


def _labels_of(cohort: Cohort, subjects: list[str], participants: Source, column: str) -> dict[str, str]:
    listed = read_labels(participants, column)
    labels = {subject: listed[subject] for subject in subjects if subject in listed}
    unlabelled = listing(cohort.names(subject for subject in subjects if subject not in listed))
    if not labels:
        raise InputError(
            f"{participants}: it labels {listing(listed) or 'nobody'}, but the embeddings are of {unlabelled}"
        )
    if unlabelled:
        note(f"{unlabelled}: these subjects have no {column} in {participants}, and are left out")
    if absent := [subject for subject in listed if subject not in cohort.subjects]:
        note(f"{listing(absent)}: these subjects of {participants} have no embeddings, and are left out")
    counts = Counter(labels.values())
    if len(counts) < 2 or min(counts.values()) < 2:
        raise InputError(
            f"{participants}: {column} needs at least two classes with two subjects each, but has "
            + listing(f"{count} of {name!r}" for name, count in reversed(counts.most_common()))
        )
    return labels


def _require_the_same_study(folder: Output, settings: dict[str, Any]) -> None:
    try:
        record = json.loads((folder / "study.json").read_bytes())
        changes = differences({name: record[name] for name in _FORMAT} | record["settings"], _FORMAT | settings)
    except (OSError, ValueError, LookupError, TypeError, fx.CheckpointError):
        changes = "it has no readable study.json"
    if changes:
        raise InputError(f"{folder}: it holds another run: {changes}. Give each fold and each study its own --out")


def _write_record(file: Output, record: dict[str, Any]) -> None:
    with file.write(_RECORD) as stream:
        stream.write(json.dumps(record, indent=2).encode() + b"\n")
