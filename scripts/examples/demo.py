"""Import a small Brain-Harmony checkpoint, run it, and compare with the stored PyTorch outputs."""

import importlib.util
import sys
from pathlib import Path

import jax
import numpy as np

import brainharmony as bh
import fluximport as fx

REFERENCE = Path(__file__).resolve().parents[2] / "tests" / "brainharmony" / "reference"
TOLERANCE = 2e-5


def main() -> int:
    checkpoint = REFERENCE / "harmonix_f.pth"
    print(f"PyTorch is {'installed, but not used' if importlib.util.find_spec('torch') else 'not installed'}.")
    print(f"\nThe plan for the encoder in {checkpoint.name}:\n")
    print(fx.plan_import(checkpoint, bh.ENCODER_RULES, select="encoder"))

    geometry = bh.read_geometry(REFERENCE / "gradients.csv", REFERENCE / "eigenmodes.csv")
    encoder, encoder_variables = bh.load_encoder(checkpoint, geometry, part="online", heads=4)
    predictor, predictor_variables = bh.load_predictor(checkpoint, geometry, heads=4)
    encode = jax.jit(encoder.apply)
    predict = jax.jit(predictor.apply, static_argnames="time_patches")

    stored = fx.read_state_dict(REFERENCE / "harmonix_f.expected.safetensors")
    signal, context, target = stored["signal"], stored["context"], stored["target_a"]
    windows = signal.shape[-1] // encoder.patch_size
    # A GPU's default precision is too coarse for this comparison.
    with jax.default_matmul_precision("highest"):
        tokens = encode(encoder_variables, signal)
        seen = encode(encoder_variables, signal, keep=context)
        guess = predict(predictor_variables, seen, context, target, time_patches=windows)

    print(f"\nLargest distance from PyTorch's outputs (the limit is {TOLERANCE:g}):")
    distances = {
        "encoder": np.abs(tokens - stored["encoder"]).max(),
        "predictor": np.abs(guess - stored["predictor_a"]).max(),
    }
    for name, distance in distances.items():
        print(f"  {name:<10} {distance:.1e}")
    return 0 if all(distance <= TOLERANCE for distance in distances.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
