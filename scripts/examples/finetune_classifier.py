"""Fine-tune a classifier from the Brain-Harmony harmonizer, on your tokens or on made-up ones."""

import argparse

import numpy as np
from training_options import REFERENCE, REFERENCE_HEADS, make_parser, pick_samples, train

import brainharmony as bh
import fluximport as fx
from brainharmony.training import Run, finetune_classifier, start_classifier


def made_up_subjects(harmonizer: bh.Harmonizer, classes: int, count: int = 32) -> dict:
    """Noise, shifted in a direction of each class's own."""
    random = np.random.default_rng(0)
    width = harmonizer.input_width or harmonizer.width
    labels = np.arange(count) % max(classes, 2)
    tokens = random.standard_normal((count, harmonizer.tokens, width), np.float32)
    tokens += random.standard_normal((max(classes, 2), 1, width), np.float32)[labels]
    return {"tokens": tokens, "labels": labels}


def read_subjects(path: str) -> dict:
    data = fx.read_state_dict(path)
    lengths = {array.shape[:1] for array in data.values()}
    if set(data) - {"valid"} != {"tokens", "labels"} or len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = {name: array.shape for name, array in data.items()}
        raise bh.InputError(f"{path}: it needs tokens, labels and maybe valid, a row per subject; it has {shapes}")
    return data


def fit(options: argparse.Namespace, run: Run) -> tuple[bh.Classifier, dict]:
    checkpoint = options.checkpoint or REFERENCE / "harmonizer.pth"
    heads = options.heads if options.checkpoint else REFERENCE_HEADS
    harmonizer, weights = bh.load_harmonizer(checkpoint, heads, dtype=options.dtype, remat=options.remat)
    model, variables = start_classifier(harmonizer, weights, classes=options.classes, seed=options.seed)
    data = read_subjects(options.data) if options.data else made_up_subjects(harmonizer, options.classes)

    def batches(step: int) -> dict:
        picked = pick_samples(options, step, len(data["labels"]))
        return {name: array[picked] for name, array in data.items()}

    return model, finetune_classifier(model, variables, batches, run, learning_rate=options.learning_rate)


if __name__ == "__main__":
    parser = make_parser(__doc__, learning_rate=5e-4)
    parser.add_argument("--data", help="a safetensors file of tokens, labels and maybe valid (default: made up)")
    parser.add_argument("--classes", type=int, default=2, help="default: %(default)s")
    train(parser, fit)
