"""Train the demo's network on scikit-learn's handwritten digits, and write it and its data into the package.

python models/digits.py
"""

import numpy as np
import torch
from export import as_onnx
from sklearn.datasets import load_digits
from torch import nn

import faqonnx
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

TEST_SAMPLES = 600
EPOCHS = 30
BATCH = 64


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, filters, stride in [(1, 16, 1), (16, 32, 1), (32, 32, 1), (32, 48, 2), (48, 48, 1), (48, 64, 1)]:
        layers += [nn.Conv2d(inputs, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model: nn.Module, pictures: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=EPOCHS * -(-len(labels) // BATCH))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(pictures[batch]), labels[batch]))
            optimizer.step()
            schedule.step()
    model.eval()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    pictures = (digits.images[:, None] / 16).astype(np.float32)
    test, training = np.split(np.random.default_rng(0).permutation(len(pictures)), [TEST_SAMPLES])
    for path, part in ((TEST_DATA, test), (TRAINING_DATA, training)):
        np.savez_compressed(path, input=pictures[part], labels=digits.target[part].astype(np.uint8))
    model = network()
    train(model, torch.from_numpy(pictures[training]), torch.from_numpy(digits.target[training]))
    faqonnx.quantize(as_onnx(model, 1, 8, 8), TRAINING_DATA, MODEL, force=True)
    print(f"Test accuracy: {faqonnx.evaluate(MODEL, TEST_DATA).accuracy:.2%}")


if __name__ == "__main__":
    main()
