"""JEPA pretraining and classifier fine-tuning: data-parallel, saved with Orbax, and resumable."""

from brainharmony.training.finetuning import finetune_classifier, start_classifier
from brainharmony.training.loop import Run
from brainharmony.training.pretraining import random_masks, train_jepa

__all__ = ["Run", "finetune_classifier", "random_masks", "start_classifier", "train_jepa"]
