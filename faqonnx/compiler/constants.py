"""The scales, biases and other constants that a compiler copies into the image as they are.

A conversion moves and refits them with the weights, so an image that has only the new weights is ruined.
"""

from collections.abc import Iterable, Iterator

from faqonnx.graph.weights.network import Network

_LEAST_BYTES = 16  # fewer could be found by chance


def constants_in(image: bytes, network: Network) -> list[str]:
    """Name the constants, other than weights, whose bytes are in the image. One that is the same throughout is left out."""
    weights = {id(layer.storage.tensor) for layer in network.layers}
    others = [name for name, tensor in network.scope.tensors.items() if id(tensor) not in weights and tensor.dims]
    return [
        name
        for name, content, item in _contents(network, others)
        if len(content) >= _LEAST_BYTES and content[item:] != content[:-item] and content in image
    ]


def missing_constants(image: bytes, network: Network, names: list[str]) -> list[str]:
    """Return those of these constants that the model lacks, or whose bytes are not in the image."""
    found = {name for name, content, _ in _contents(network, names) if content in image}
    return [name for name in names if name not in found]


def _contents(network: Network, names: Iterable[str]) -> Iterator[tuple[str, bytes, int]]:
    for name in names:
        if (tensor := network.scope.tensors.get(name)) is not None:
            values = network.model.read(tensor)
            if not values.dtype.hasobject:
                yield name, values.tobytes(), values.itemsize
