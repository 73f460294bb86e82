"""Training a classifier of small pictures."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH = 128
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
_MARGIN = 2  # pixels that a picture may move; short schedules gain nothing from more


def augmented(pictures: Tensor) -> Tensor:
    """uint8 pictures with their channels last, moved, mirrored and normalised as `--preprocess imagenet` does."""
    padded = functional.pad(pictures.permute(0, 3, 1, 2) / 255, [_MARGIN] * 4, "reflect")
    top, left = torch.randint(2 * _MARGIN + 1, (2,)).tolist()
    moved = padded[..., top : top + pictures.shape[1], left : left + pictures.shape[2]]
    mirrored = torch.where(torch.rand(len(moved), 1, 1, 1) < 0.5, moved.flip(3), moved)
    return ((mirrored - _MEAN) / _DEVIATION).contiguous(memory_format=torch.channels_last)


def train(network: nn.Module, pictures: Tensor, labels: Tensor, epochs: int, rate: float) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bfloat16 = torch.cuda.is_bf16_supported() if device == "cuda" else torch.ops.mkldnn._is_mkldnn_bf16_supported()
    network.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    steps = -(-len(labels) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs * steps, pct_start=0.15, anneal_strategy="linear"
    )
    for epoch in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(labels)).tensor_split(steps):
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                loss = functional.cross_entropy(
                    network(augmented(pictures[batch]).to(device)), labels[batch].to(device)
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"Epoch {epoch + 1} of {epochs}: loss {total / steps:.3f}", flush=True)
    network.to("cpu", memory_format=torch.contiguous_format).eval()
