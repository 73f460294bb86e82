"""VGG and AlexNet, with their layers named as torchvision names them."""

from collections import OrderedDict

from torch import nn


def vgg(depths: list[int], classes: int, small: bool) -> nn.Module:
    """`depths` counts the convolutions before each pooling. The small kind has batch normalisation and one dense layer."""
    features, channels = nn.Sequential(), 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            features.append(nn.Conv2d(channels, width, 3, padding=1, bias=not small))
            features.extend([nn.BatchNorm2d(width), nn.ReLU()] if small else [nn.ReLU()])
            channels = width
        features.append(nn.MaxPool2d(2))
    dense = (
        [nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()]
        if not small
        else []
    )
    return _joined(features, [*dense, nn.Linear(512 if small else 4096, classes)])


def alexnet(classes: int) -> nn.Module:
    features, channels = nn.Sequential(), 3
    for width, size, stride, pooled in ((64, 11, 4, 1), (192, 5, 1, 1), (384, 3, 1, 0), (256, 3, 1, 0), (256, 3, 1, 1)):
        features.extend([nn.Conv2d(channels, width, size, stride, min(size // 2, 2)), nn.ReLU()])
        features.extend([nn.MaxPool2d(3, 2)] * pooled)
        channels = width
    dense = [nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(), nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU()]
    return _joined(features, [*dense, nn.Linear(4096, classes)])


def _joined(features: nn.Module, dense: list[nn.Module]) -> nn.Module:
    return nn.Sequential(OrderedDict(features=features, flatten=nn.Flatten(), classifier=nn.Sequential(*dense)))
