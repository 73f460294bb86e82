"""Toy compilers, writers of image files, and ways to damage an image. None of them uses faqonnx's own readers."""

import struct
from pathlib import Path

import numpy as np
import onnx

from faqonnx.compiler.command import Compiler

COMMAND = "npu {model} {image}"
HEADER, FOOTER = b"TOY0" + bytes(12), b"END."
ADDRESS, SECTION = 0x90000000, ".qspi"
CODE = {0x08000000: bytes(range(40))}  # a region in another memory


def install(monkeypatch, compile):
    """Make COMMAND write `compile(model)`, in this process."""

    def run(self, arguments, log):
        Path(arguments[2]).write_bytes(compile(onnx.load(arguments[1])))
        return ""

    monkeypatch.setattr(Compiler, "_run", run)


def split_tensors(model):
    """Return the model's weights, and its other stored tensors, as two lists of arrays."""
    arrays = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    is_weight = [each.itemsize == 1 and each.ndim > 1 for each in arrays]
    return tuple([each for each, kind in zip(arrays, is_weight, strict=True) if kind == want] for want in (True, False))


def joined(arrays):
    return b"".join(each.tobytes() for each in arrays)


def plain(model):
    """A header, the weights, the other tensors, and a footer."""
    weights, constants = split_tensors(model)
    return HEADER + joined(weights) + joined(constants) + FOOTER


def decompiled(image, like):
    """Return the model that a device runs from a `plain` image: `like`, with each tensor read from its place."""
    model, at = onnx.ModelProto(), len(HEADER)
    model.CopyFrom(like)
    arrays = [(tensor, onnx.numpy_helper.to_array(tensor)) for tensor in model.graph.initializer]
    for tensor, old in sorted(arrays, key=lambda pair: not (pair[1].itemsize == 1 and pair[1].ndim > 1)):
        new = np.frombuffer(image[at : at + old.nbytes].ljust(old.nbytes, b"\xff"), old.dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(new.reshape(old.shape), tensor.name))
        at += old.nbytes
    return model


def raw(content, address=ADDRESS, others=None):
    return content


def _lines(content, address, others):
    for start, region in sorted(({address: content} | (others or {})).items()):
        yield from ((start + at, region[at : at + 16]) for at in range(0, len(region), 16))


def intel_hex(content, address=ADDRESS, others=None):
    def record(kind, low, data):
        body = struct.pack(">BHB", len(data), low, kind) + data
        return f":{body.hex().upper()}{-sum(body) & 255:02X}\r\n"

    text, page = "", 0
    for at, data in _lines(content, address, others):
        text += record(4, 0, struct.pack(">H", at >> 16)) if at >> 16 != page else ""
        text, page = text + record(0, at & 0xFFFF, data), at >> 16
    return (text + record(1, 0, b"")).encode()


def s_records(content, address=ADDRESS, others=None):
    def record(kind, at, data):
        body = struct.pack(">BI", len(data) + 5, at) + data
        return f"S{kind}{body.hex().upper()}{~sum(body) & 255:02X}\n"

    return ("".join(record(3, *line) for line in _lines(content, address, others)) + record(7, 0, b"")).encode()


def elf(content, address=ADDRESS, others=None):
    """A linked 32-bit file, with the content in SECTION and each other region in a section named .text."""
    regions, names = {address: content} | (others or {}), f"\0.shstrtab\0.text\0{SECTION}\0".encode()
    offset, segments, sections = 52 + 32 * len(regions), b"", bytes(40)
    for at, data in regions.items():
        segments += struct.pack("<8I", 1, offset, at, at, len(data), len(data), 4, 1)
        sections += struct.pack("<10I", 17 if at == address else 11, 1, 2, at, offset, len(data), 0, 0, 1, 0)
        offset += len(data)
    sections += struct.pack("<10I", 1, 3, 0, 0, offset, len(names), 0, 0, 1, 0)
    count = len(regions)
    header = struct.pack("<2H5I6H", 2, 40, 1, 0, 52, offset + len(names), 0, 52, 32, count, 40, count + 2, count + 1)
    return b"\x7fELF\1\1\1".ljust(16, b"\0") + header + segments + b"".join(regions.values()) + names + sections


WRITERS = {"raw": raw, "hex": intel_hex, "srec": s_records, "elf": elf}  # learn from `elf` with section=SECTION


def damaged_images(artifact, original):
    """Return damaged `plain` images of the artifact, by name. To relink one, give its writer another address."""
    image, (weights, constants) = plain(artifact), split_tensors(artifact)
    old_weights, old_constants = split_tensors(original)
    first, second = [at for at, each in enumerate(constants) if each.dtype == np.float32 and each.size > 1][:2]
    swapped = list(constants)
    swapped[first], swapped[second] = constants[second], constants[first]
    scalar = next(at for at, each in enumerate(constants) if each.dtype == np.float32 and each.size == 1)
    rescaled = [each * np.float32(64) if at == scalar else each for at, each in enumerate(constants)]

    def built(weights, constants):
        return HEADER + joined(weights) + joined(constants) + FOOTER

    damaged = {
        "stale first layer": built([old_weights[0], *weights[1:]], constants),
        "stale last layer": built([*weights[:-1], old_weights[-1]], constants),
        "stale constants": built(weights, old_constants),
        "swapped layers": built(weights[::-1], constants),
        "swapped constants": built(weights, swapped),
        "another scalar": built(weights, rescaled),
        "another header": b"TOY1" + image[4:],
        "another footer": image[:-1] + b"!",
        "shifted": b"\0" + image[:-1],
        "cut by a byte": image[:-1],
        "cut in the constants": image[:-40],
        "cut in half": image[: len(image) // 2],
        "padded": image + b"\xff" * 16,
    }
    return {name: content for name, content in damaged.items() if content != image}
