"""ResNet-18 from timm, in NNX. The model mirrors PyTorch's names, so it needs no rules.

python scripts/examples/port_resnet18.py
"""

from functools import partial

import jax
import numpy as np
from flax import nnx

import fluximport as fx

SOURCE = "hf://timm/resnet18.a1_in1k"
RULES: list[fx.Rule] = []

BatchNorm = partial(nnx.BatchNorm, momentum=0.9, use_running_average=True)


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # Flax's default, SAME, pads unevenly under a stride. PyTorch pads both sides alike.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), BatchNorm(outputs, rngs=rngs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), BatchNorm(outputs, rngs=rngs)
        self.downsample = (
            nnx.Sequential(conv(inputs, outputs, 1, stride, rngs), BatchNorm(outputs, rngs=rngs))
            if stride > 1
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (x if self.downsample is None else self.downsample(x)))


def stage(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(Block(inputs, outputs, stride, rngs), Block(outputs, outputs, 1, rngs))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, classes: int = 1000) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), BatchNorm(64, rngs=rngs)
        self.layer1 = stage(64, 64, 1, rngs)
        self.layer2 = stage(64, 128, 2, rngs)
        self.layer3 = stage(128, 256, 2, rngs)
        self.layer4 = stage(256, 512, 2, rngs)
        self.fc = nnx.Linear(512, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Normalised images [batch, height, width, 3] to logits [batch, classes]."""
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((1, 2)))


def like() -> ResNet18:
    return ResNet18(nnx.Rngs(0))


def main() -> None:
    model = fx.import_torch_ckpt(SOURCE, RULES, like=like)
    bars = np.arange(224) % 28 < 6
    grid = np.where(bars[:, None] | bars, 0.0, 1.0)[None, :, :, None]
    probabilities = nnx.softmax(model((grid - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)))[0]
    print("The likeliest ImageNet classes for a black grid on white:")
    for index in np.argsort(-probabilities)[:3]:
        print(f"  class {index}: {probabilities[index]:.1%}")


if __name__ == "__main__":
    main()
