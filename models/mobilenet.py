"""MobileNetV2 for pictures of 32 x 32, with its layers named as timm names them."""

from collections import OrderedDict

from torch import Tensor, nn

# Expansion, filters, blocks and stride. The stem and the second stage do not halve the picture, as they do for ImageNet.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs: int, expansion: int, filters: int, stride: int) -> None:
        super().__init__()
        wide, self.skips = inputs * expansion, stride == 1 and inputs == filters
        convolutions = {"conv_pw": nn.Conv2d(inputs, wide, 1, bias=False)} if expansion > 1 else {}
        convolutions["conv_dw"] = nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False)
        convolutions["conv_pwl" if expansion > 1 else "conv_pw"] = nn.Conv2d(wide, filters, 1, bias=False)
        for number, (name, convolution) in enumerate(convolutions.items(), 1):
            self.add_module(name, convolution)
            self.add_module(f"bn{number}", nn.BatchNorm2d(convolution.out_channels))
            if number < len(convolutions):
                self.add_module(f"act{number}", nn.ReLU6())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x if self.skips else super().forward(x)


def mobilenetv2(classes: int) -> nn.Module:
    blocks, channels = nn.Sequential(), 32
    for expansion, filters, count, stride in STAGES:
        first = InvertedResidual(channels, expansion, filters, stride)
        blocks.append(
            nn.Sequential(first, *(InvertedResidual(filters, expansion, filters, 1) for _ in range(count - 1)))
        )
        channels = filters
    stem = {"conv_stem": nn.Conv2d(3, 32, 3, 1, 1, bias=False), "bn1": nn.BatchNorm2d(32), "act1": nn.ReLU6()}
    head = {"conv_head": nn.Conv2d(channels, 1280, 1, bias=False), "bn2": nn.BatchNorm2d(1280), "act2": nn.ReLU6()}
    end = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "classifier": nn.Linear(1280, classes)}
    return nn.Sequential(OrderedDict(**stem, blocks=blocks, **head, **end))
