"""Brain-Harmony (Dong et al., NeurIPS 2025) in Flax. Training is in `brainharmony.training`."""

from brainharmony.checkpoints.loading import (
    load_classifier,
    load_encoder,
    load_harmonizer,
    load_jepa,
    load_predictor,
    load_t1_encoder,
)
from brainharmony.checkpoints.rules import (
    CLASSIFIER_RULES,
    ENCODER_RULES,
    HARMONIZER_RULES,
    JEPA_RULES,
    PREDICTOR_RULES,
    T1_ENCODER_RULES,
)
from brainharmony.checkpoints.saving import save_checkpoint
from brainharmony.data.geometry import Geometry, read_geometry
from brainharmony.data.scaling import scale_scan
from brainharmony.data.scans import pad_scan, read_scan
from brainharmony.errors import InputError
from brainharmony.nn.block import Block
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.predictor import Predictor
from brainharmony.nn.t1_encoder import T1Encoder
from brainharmony.study.embed import embed
from brainharmony.study.embedding import Embedding, embed_scan, read_embedding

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
    "scale_scan",
]
