"""Fault-injection campaigns beside PyTorchFI and MRFI, on the same network, pictures and faults.

pip install huggingface_hub safetensors pyyaml && pip install --no-deps pytorchfi==0.6.0 mrfi==2.1.0
python benchmarks/campaigns.py

Our time is that of the whole `run_campaign`. The peers run a sample of its faults, with batch normalisation folded and
the pictures in memory; their time for a fault does not depend on which one it is.
"""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from common import CASES, SHARED, heading, row
from mrfi import MRFI, EasyConfig, add_function
from pytorchfi.core import fault_injection
from torch import nn

import faqonnx
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.store import Store
from faqonnx.data.signature import Signature

sys.path.append(str(Path(__file__).parents[1] / "models"))
from build import RECIPES, load_weights
from export import as_onnx
from resnet import ResNet

SAMPLES = {"ResNet-20": 256, "ResNet-18": 16}
PEER_FAULTS = 8
FAULTS = {
    "weights": {"kind": "weight", "layers": "*Conv", "count": 1000},  # PyTorchFI cannot index a Linear's weights
    "tiles": {"kind": "tile", "layers": "first:5", "bits": list(range(19, 32)), "ber": [0.2, 1.0], "ner": [0.02, 0.1]},
}


def folded(name: str) -> nn.Module:
    network = (RECIPES["resnet18"].network(1000) if name == "ResNet-18" else ResNet([3, 3, 3], 10, small=True)).eval()
    if name == "ResNet-18":
        load_weights(network, RECIPES["resnet18"].weights, will_train=False)
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (first, convolution), (second, norm) in pairwise(children):
            if isinstance(norm, nn.BatchNorm2d):
                parent.add_module(first, nn.utils.fuse_conv_bn_eval(convolution, norm))
                parent.add_module(second, nn.Identity())
    if name == "ResNet-20":
        graph = onnx.load(SHARED / "models/resnet20_cifar10.fp32.onnx").graph
        stored = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
        layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        for node, layer in zip(nodes, layers, strict=True):
            layer.weight.data, layer.bias.data = stored[node.input[1]], stored[node.input[2]]
    return network


def convolutions(network: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in network.named_modules() if isinstance(module, nn.Conv2d)}


def with_pytorchfi(network: nn.Module, pictures: torch.Tensor) -> Callable[[Fault], nn.Module]:
    injector = fault_injection(network, len(pictures), list(pictures.shape[1:]), use_cuda=False)
    weights = [f"{name}.weight" for name in convolutions(network)]

    def inject(fault: Fault) -> nn.Module:
        if fault.kind == "weight":
            place = np.unravel_index(fault.index, network.get_parameter(fault.tensor).shape)
            where = {key: [int(at)] for key, at in zip(("k", "dim1", "dim2", "dim3"), place, strict=True)}
            return injector.declare_weight_fi(
                layer_num=[weights.index(fault.tensor)], value=[float(fault.value_after)], **where
            )
        masks = [torch.from_numpy(flips.mask().astype(np.int32) << fault.bit) for flips in fault.flips]
        calls = []

        def flip(_module: nn.Module, _inputs: object, output: torch.Tensor) -> None:
            """One XOR a layer, which is far quicker than PyTorchFI's own loop over positions."""
            if (layer := len(calls) % len(weights)) < len(masks):
                output.view(torch.int32).bitwise_xor_(masks[layer])
            calls.append(layer)

        return injector.declare_neuron_fi(function=flip)

    return inject


def with_mrfi(network: nn.Module, _pictures: torch.Tensor) -> Callable[[Fault], nn.Module]:
    def recorded(shape: torch.Size, flat: torch.Tensor, each: int) -> torch.Tensor:
        return (torch.arange(0, shape.numel(), each)[:, None] + flat).ravel()

    add_function("Recorded", recorded)

    def inject(fault: Fault) -> nn.Module:
        if fault.kind == "weight":
            size = network.get_parameter(fault.tensor).numel()
            targets = {
                fault.tensor.removesuffix(".weight"): ({"type": "weight", "name": "weight"}, [fault.index], size)
            }
        else:
            masks = zip(convolutions(network), (flips.mask() for flips in fault.flips), strict=False)
            targets = {name: ({"type": "activation_out"}, np.flatnonzero(mask), mask.size) for name, mask in masks}
        mode = {"method": "FloatFixedBitFlip", "bit": fault.bit}
        entries = [
            kind
            | {
                "module_fullname": [name],
                "error_mode": dict(mode),
                "selector": {"method": "Recorded", "flat": torch.tensor(flat), "each": each},
            }
            for name, (kind, flat, each) in targets.items()
        ]
        return MRFI(copy.deepcopy(network), EasyConfig({"faultinject": entries}))

    return inject


def prepared(name: str, folder: Path) -> tuple[nn.Module, torch.Tensor, dict[str, object]]:
    """Return the network and the pictures for the peers, and the keys that give a campaign the same."""
    network, path, test = folded(name), folder / f"{name}.onnx", CASES[name].test
    side = 32 if name == "ResNet-20" else 224
    onnx.save(as_onnx(network, 3, side, side), path)
    signature = Signature.of(faqonnx.Model.load(path))
    dataset = faqonnx.Dataset.load(test, "imagenet")
    batches = dataset.spread_batches(signature, dataset.measure(signature), SAMPLES[name], None)
    pictures = torch.from_numpy(np.concatenate([batch.inputs["input"][: batch.samples] for batch in batches]))
    return (
        network,
        pictures,
        {"model": str(path), "data": str(test), "preprocess": "imagenet", "samples": SAMPLES[name]},
    )


@torch.no_grad()
def peer_run(peer: Callable, network: nn.Module, pictures: torch.Tensor, results: Path) -> tuple[float, float]:
    """Run some of a campaign's faults, and return the seconds for each and the share of equal predictions."""
    with Store.open(results) as store:
        numbers = np.linspace(0, store.settings.faults - 1, PEER_FAULTS).astype(int).tolist()
        recorded = [(store.fault(number), store.outcomes(number).predictions) for number in numbers]
    inject, same, start = peer(network, pictures), [], time.perf_counter()
    for fault, expected in recorded:
        faulty = inject(fault)
        logits = torch.cat([faulty(part) for part in pictures.split(64 if pictures.shape[-1] == 32 else 8)])
        same.append((np.where(logits.isnan().any(1), -1, logits.argmax(1)) == expected).mean())
    return (time.perf_counter() - start) / PEER_FAULTS, float(np.mean(same))


def seconds_a_fault(config: dict[str, object], folder: Path) -> float:
    start = time.perf_counter()
    faults = faqonnx.run_campaign(config, folder).planned
    return (time.perf_counter() - start) / faults


def main(folder: Path) -> None:
    heading(
        "Model", "Faults", "faqonnx, ms a fault", "int8", "PyTorchFI", "MRFI", "Times the faster", "Same predictions"
    )
    for name in SAMPLES:
        case, (network, pictures, inputs) = CASES[name], prepared(name, folder)
        for kind, faults in FAULTS.items():
            config = inputs | {"faults": [faults]}
            ours = seconds_a_fault(config, results := folder / f"{name} {kind}")
            narrow = faults | ({"bits": list(range(8))} if kind == "tiles" else {})
            int8 = seconds_a_fault(
                config | {"model": str(case.model), "faults": [narrow]}, folder / f"{name} {kind} int8"
            )
            runs = [peer_run(peer, network, pictures, results) for peer in (with_pytorchfi, with_mrfi)]
            theirs, same = zip(*runs, strict=True)
            row(
                name,
                kind,
                *(f"{1e3 * seconds:.1f}" for seconds in (ours, int8, *theirs)),
                f"{min(theirs) / ours:.1f}",
                f"{np.mean(same):.1%}",
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
