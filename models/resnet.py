"""ResNets in PyTorch and as ONNX.

pip install huggingface_hub safetensors && python models/resnet.py resnet50 -o resnet50.onnx
"""

import argparse
import io
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

PRETRAINED = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet50": ([3, 4, 6, 3], True),
}  # blocks a stage, and if they are narrow


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, narrow: bool, padded: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if narrow else width
        shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        shapes = shapes if narrow else [(inputs, width, 3, stride), (width, width, 3, 1)]
        for number, (reads, filters, size, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(reads, filters, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(filters))
        self.depth, self.extra = len(shapes), (self.outputs - inputs) // 2 if padded else 0
        projects = not padded and (stride > 1 or inputs != self.outputs)
        self.downsample = (
            nn.Sequential(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False), nn.BatchNorm2d(self.outputs))
            if projects
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
            y = y.relu() if number < self.depth else y
        if self.extra:
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra))
        return torch.relu(y + (self.downsample(x) if self.downsample else x))


class ResNet(nn.Module):
    """With three stages it is the CIFAR network, whose shortcuts are padded with zeros."""

    def __init__(self, blocks: list[int], narrow: bool = False, classes: int = 1000) -> None:
        super().__init__()
        small = len(blocks) == 3
        channels = first = 16 if small else 64
        self.conv1 = nn.Conv2d(3, first, 3, 1, 1, bias=False) if small else nn.Conv2d(3, first, 7, 2, 3, bias=False)
        self.bn1, self.pool = nn.BatchNorm2d(first), nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        self.stages = len(blocks)
        for stage, count in enumerate(blocks):
            layer = nn.Sequential()
            for place in range(count):
                block = Block(channels, first << stage, 2 if stage and not place else 1, narrow, small)
                channels = block.outputs
                layer.append(block)
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.bn1(self.conv1(x)).relu())
        for stage in range(self.stages):
            x = self.get_submodule(f"layer{stage + 1}")(x)
        logits: Tensor = self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def pretrained(name: str) -> nn.Module:
    """With timm's a1_in1k weights, from Hugging Face."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = ResNet(*PRETRAINED[name])
    network.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return network.eval()


def as_onnx(network: nn.Module, *sample: int) -> onnx.ModelProto:
    """With batch normalisation folded in, and any batch size."""
    exported, batch = io.BytesIO(), {"input": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["input"], "output_names": ["logits"]}
        torch.onnx.export(
            network, (torch.zeros(1, *sample),), exported, dynamic_axes=batch, opset_version=17, dynamo=False, **names
        )
    return onnx.load_from_string(exported.getvalue())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a pretrained ImageNet ResNet as a float ONNX model.")
    parser.add_argument("name", choices=PRETRAINED)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    with arguments.output.open("xb") as file:
        onnx.save(as_onnx(pretrained(arguments.name), 3, 224, 224), file)
