"""ResNets, with their layers named as timm and torchvision name them."""

import torch
from torch import Tensor, nn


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
    """`small` is for pictures of 32 x 32. With three stages it is ResNet-20's kind, whose shortcuts are padded with zeros."""

    def __init__(self, blocks: list[int], classes: int, small: bool, narrow: bool = False) -> None:
        super().__init__()
        padded = len(blocks) == 3
        channels = first = 16 if padded else 64
        self.conv1 = nn.Conv2d(3, first, 3, 1, 1, bias=False) if small else nn.Conv2d(3, first, 7, 2, 3, bias=False)
        self.bn1, self.pool = nn.BatchNorm2d(first), nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        self.stages = len(blocks)
        for stage, count in enumerate(blocks):
            layer = nn.Sequential()
            for place in range(count):
                block = Block(channels, first << stage, 2 if stage and not place else 1, narrow, padded)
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
