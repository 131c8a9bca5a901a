"""Pretrained networks for the PyTorch suites. Each is loaded from a directory that `hub.download` gives."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shrinking = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shrinking * (stride > 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """The network of He, Zhang, Ren and Sun (2015), with the names that its published weights have."""

    def __init__(self, width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        widths = [width, width, 2 * width, 4 * width, 8 * width]
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(widths[n], widths[n + 1]), _Block(widths[n + 1], widths[n + 1])) for n in range(4)
        )
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet(directory: str) -> nn.Module:
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(Path(directory) / "model.safetensors"))
    return model.eval()


def minilm(directory: str) -> nn.Module:
    from transformers import AutoModel

    return _resident(AutoModel.from_pretrained(directory))


def gpt2(directory: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory)
    model.loss_type = "ForCausalLM"  # It is the default, but a warning that says so would end Dynamo's graph.
    return _resident(model)


def _resident(model: nn.Module) -> nn.Module:
    """Without dropout, and with weights in memory of their own: pages of a file would count as scratch once read."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model.eval()


def tokens(directory: str, batch: int, length: int) -> torch.Tensor:
    """English text, which is the project's licence, repeated as often as needed."""
    from transformers import AutoTokenizer

    text = (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(directory)(" ".join(text.split()), verbose=False)["input_ids"]
    return torch.tensor(ids * -(-batch * length // len(ids)))[: batch * length].reshape(batch, length).clone()
