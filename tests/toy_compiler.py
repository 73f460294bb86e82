"""A compiler that starts at once, since it imports nothing: the image is the raw data of the model's initializers."""

import sys


def number(data, at):
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def fields(message, wanted):
    """Yield a protobuf message's fields of this number. ONNX has only varints and lengths at the levels that are read."""
    at = 0
    while at < len(message):
        key, at = number(message, at)
        value, at = number(message, at)
        if key & 7 == 2:
            yield from [message[at : at + value]] * (key >> 3 == wanted)
            at += value


with open(sys.argv[1], "rb") as model, open(sys.argv[-1], "wb") as image:  # noqa: PTH123
    (graph,) = fields(model.read(), 7)
    image.writelines(data for tensor in fields(graph, 5) for data in fields(tensor, 9))
