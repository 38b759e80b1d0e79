"""The PyTorch originals of the worked ports, in float32 and eval mode. Each call builds a new one."""

import functools
import pickle
import types

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import nn

TOKENS = np.array([[464, 412, 733, 417, 8765, 6296, 287, 262, 1748], [15, 9001, 3, 77, 40000, 286, 13, 198, 5]])


@functools.cache
def hub_file(repository, name="model.safetensors"):
    """The local path of a file of the Hub. Skips the test only if the Hub does not answer."""
    try:
        return hf_hub_download(repository, name)
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):
            raise
        pytest.skip(f"the Hugging Face Hub is unreachable, and {repository} is not cached")


def assert_close_to_scale(actual, expected, tolerance=1e-4):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, outputs, outputs // inputs), BasicBlock(outputs, outputs, 1))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 1000)

    def forward(self, x):
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(self.avgpool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1))


class Segmenter(nn.Module):
    """pyannote's segmentation model after its SincNet front end."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(60, 128, 4, batch_first=True, bidirectional=True)
        self.linear = nn.ModuleList([nn.Linear(256, 128), nn.Linear(128, 128)])
        self.classifier = nn.Linear(128, 3)

    def forward(self, x):
        x, _ = self.lstm(x)
        for layer in self.linear:
            x = nn.functional.leaky_relu(layer(x))
        return self.classifier(x).sigmoid()


def resnet18():
    model = ResNet18()
    model.load_state_dict(load_file(hub_file("timm/resnet18.a1_in1k")))
    return model.eval()


def _language_model(repository):
    from transformers import AutoModelForCausalLM

    hub_file(repository), hub_file(repository, "config.json")
    return AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()


def gpt2():
    return _language_model("openai-community/gpt2")


def pyannote_path(shared):
    return shared / "checkpoints/public/pyannote/pytorch_model.bin"


class _Ignored:
    """Stands in for the pyannote and OmegaConf objects that the checkpoint holds beside its weights."""

    def __init__(self, *args):
        pass

    def __setstate__(self, state):
        pass


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module, name):
        is_needed = (module, name) in {("collections", "OrderedDict"), ("torch._utils", "_rebuild_tensor_v2")}
        return super().find_class(module, name) if is_needed else _Ignored


def pyannote(shared):
    loader = types.SimpleNamespace(__name__="tensors_only", Unpickler=_TensorsOnly)
    state = torch.load(pyannote_path(shared), "cpu", loader, weights_only=False)["state_dict"]
    model = Segmenter()
    model.load_state_dict({name: tensor for name, tensor in state.items() if not name.startswith("sincnet.")})
    return model.eval()
