"""Brain-Harmony (Dong et al., NeurIPS 2025) in Flax. Training is in `brainharmony.training`."""

from brainharmony.batch import embed
from brainharmony.block import Block
from brainharmony.embedding import Embedding, embed_scan, read_embedding
from brainharmony.encoder import Encoder
from brainharmony.errors import InputError
from brainharmony.geometry import Geometry, read_geometry
from brainharmony.harmonizer import Classifier, Harmonizer
from brainharmony.jepa import Jepa
from brainharmony.loading import (
    load_classifier,
    load_encoder,
    load_harmonizer,
    load_jepa,
    load_predictor,
    load_t1_encoder,
)
from brainharmony.predictor import Predictor
from brainharmony.rules import (
    CLASSIFIER_RULES,
    ENCODER_RULES,
    HARMONIZER_RULES,
    JEPA_RULES,
    PREDICTOR_RULES,
    T1_ENCODER_RULES,
)
from brainharmony.saving import save_checkpoint
from brainharmony.scans import pad_scan, read_scan
from brainharmony.t1 import T1Encoder

__all__ = [
    "CLASSIFIER_RULES",
    "ENCODER_RULES",
    "HARMONIZER_RULES",
    "JEPA_RULES",
    "PREDICTOR_RULES",
    "T1_ENCODER_RULES",
    "Block",
    "Classifier",
    "Embedding",
    "Encoder",
    "Geometry",
    "Harmonizer",
    "InputError",
    "Jepa",
    "Predictor",
    "T1Encoder",
    "embed",
    "embed_scan",
    "load_classifier",
    "load_encoder",
    "load_harmonizer",
    "load_jepa",
    "load_predictor",
    "load_t1_encoder",
    "pad_scan",
    "read_embedding",
    "read_geometry",
    "read_scan",
    "save_checkpoint",
]
