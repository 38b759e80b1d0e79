"""The recurrent half of pyannote's voice segmentation model, in linen, from its Lightning checkpoint.

python scripts/examples/port_pyannote.py pytorch_model.bin
"""

import argparse

import jax
import numpy as np
from flax import linen as nn

import fluximport as fx

RULES = [
    fx.skip("sincnet"),  # the front end, which turns a waveform into 60 features a frame
    fx.lstm("lstm", to="lstm_{layer}.{direction}_rnn.cell"),
]


class Segmenter(nn.Module):
    width: int = 128
    depth: int = 4
    speakers: int = 3

    def setup(self) -> None:
        def rnn() -> nn.RNN:
            return nn.RNN(nn.OptimizedLSTMCell(self.width))

        self.lstm = [nn.Bidirectional(rnn(), rnn()) for _ in range(self.depth)]
        self.linear = [nn.Dense(self.width) for _ in range(2)]
        self.classifier = nn.Dense(self.speakers)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Features [batch, frames, 60] to the probability that each speaker talks, [batch, frames, speakers]."""
        for layer in self.lstm:
            x = layer(x)
        for layer in self.linear:
            x = nn.leaky_relu(layer(x))
        return nn.sigmoid(self.classifier(x))


LIKE = fx.blueprint(Segmenter(), np.zeros((1, 1, 60), np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="pyannote's pytorch_model.bin")
    variables = fx.import_torch_ckpt(parser.parse_args().checkpoint, RULES, like=LIKE)
    features = np.random.default_rng(0).standard_normal((1, 293, 60), np.float32)
    activity = jax.jit(Segmenter().apply)(variables, features)
    print("Mean activity of each speaker over 293 frames of noise:", activity.mean((0, 1)))


if __name__ == "__main__":
    main()
