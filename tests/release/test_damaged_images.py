"""With a learned mapping, the gate passes the compiler's image of an artifact, and no other."""

import hashlib
import runpy
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import cnn
from compilers import (
    ADDRESS,
    CODE,
    COMMAND,
    FOOTER,
    HEADER,
    SECTION,
    WRITERS,
    damaged_images,
    elf,
    install,
    intel_hex,
    joined,
    plain,
    split_tensors,
)

from faqonnx import FaultMap, InputError, convert, gate, generate_faultmap, learn_mapping
from faqonnx.compiler.command import Compiler

CHIP = generate_faultmap(0.04, 0)


@pytest.fixture
def deploy(monkeypatch, tmp_path):
    """Learn a compiler and convert for it. Returns the artifact, and a function that gates the bytes of an image."""

    def deployed(compile, model=None, chip=CHIP, protect=(), method="balanced", weights_only=True, **options):
        install(monkeypatch, compile)
        model = model or cnn()
        mapping = learn_mapping(model, COMMAND, tmp_path / "npu.toml", weights_only=weights_only, **options).mapping
        artifact = convert(model, chip, mapping=mapping, protect=protect, method=method, fidelity=False).model

        def judge(file, **options):
            (tmp_path / "image").write_bytes(file)
            given = {"model": artifact, "faultmap": chip, "mapping": mapping, "protect": protect}
            return gate(**given | options, image=tmp_path / "image")

        return artifact.proto, judge

    return deployed


@pytest.mark.parametrize("form", WRITERS)
def test_every_damage_fails_in_every_format(deploy, form):
    write = WRITERS[form]
    artifact, judge = deploy(
        lambda model: write(plain(model)), protect="first", section=SECTION * (form == "elf") or None
    )
    damaged = damaged_images(artifact, cnn())
    assert len(damaged) == 13
    assert {name: judge(write(image)).status for name, image in damaged.items()} == dict.fromkeys(damaged, "failed")
    image = plain(artifact)
    assert f"{len(image) - 40:,} bytes, but the compiler's has {len(image):,}" in judge(write(image[:-40])).problems
    assert judge(image).passed
    for other in ("hex", "srec", form) if form != "raw" else ():
        assert judge(WRITERS[other](image)).passed
        moved = judge(WRITERS[other](image, ADDRESS + 0x1000))
        assert (moved.status, "0x90001000" in moved.problems, "0x90000000" in moved.problems) == ("failed", True, True)


def test_a_flip_of_any_byte_outside_the_weights_fails(deploy):
    artifact, judge = deploy(plain, method="nearest")
    image, weights = plain(artifact), len(joined(split_tensors(artifact)[0]))
    for place in [*range(0, len(HEADER), 5), *range(len(HEADER) + weights, len(image), 211)]:
        assert judge(image[:place] + bytes([image[place] ^ 1]) + image[place + 1 :]).status == "failed"


@pytest.mark.parametrize("form", ["hex", "elf"])
def test_other_memories_are_compared_too_and_may_hold_layers_and_constants(deploy, form):
    def compile(model, stale=None, code=b"code"):
        (first, *weights), constants = split_tensors(model)
        internal = code + first.tobytes() + joined(split_tensors(stale)[1] if stale else constants)
        return WRITERS[form](joined(weights), others={0x08000000: internal})

    artifact, judge = deploy(compile, section=SECTION * (form == "elf") or None)
    verdict = judge(compile(artifact))
    assert (verdict.passed, verdict.protected) == (True, ["stem"])
    only_weights = WRITERS[form](joined(split_tensors(artifact)[0][1:]))
    for damaged in (compile(artifact, stale=cnn()), compile(artifact, code=b"c0de"), only_weights):
        assert judge(damaged).status == "failed"


def test_a_raw_file_may_leave_out_another_memory_but_no_file_a_record_of_the_faulty_one(deploy):
    artifact, judge = deploy(lambda model: elf(plain(model), others=CODE), section=SECTION)
    assert judge(plain(artifact)).passed
    assert judge(intel_hex(plain(artifact), others=CODE)).passed
    lines = intel_hex(plain(artifact)).splitlines(keepends=True)
    assert judge(b"".join(lines[:-4] + lines[-3:])).status == "failed"


def with_extra(extra):
    return lambda model: plain(model) + bytes(extra(*split_tensors(model)))


def filter_sums(weights, constants):
    *filters_first, head = weights
    return joined(each.reshape(len(each), -1).sum(1).astype(">i4") for each in [*filters_first, head.T])


def folded_biases(model):
    """The first layer's bias, less its input's zero point times the sum of its weights."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    sources = {node.output[0]: node.input for node in model.graph.node}
    activation, weights, bias = (sources[name] for name in next(n for n in model.graph.node if n.name == "stem").input)
    return (stored[bias[0]] - int(stored[activation[2]]) * stored[weights[0]].sum((1, 2, 3))).astype("<i4").tobytes()


@pytest.mark.parametrize(
    "extra",
    [
        lambda model: filter_sums(*split_tensors(model)),
        folded_biases,
        lambda model: split_tensors(model)[0][0].T.astype("f2").tobytes(),
        lambda model: joined(each.ravel()[::-1].astype("f2") for each in split_tensors(model)[1] if each.dtype == "f4"),
        lambda model: struct.pack("<I", zlib.crc32(plain(model))),
    ],
)
def test_what_follows_from_the_model_in_a_known_form_is_compared(deploy, extra):
    artifact, judge = deploy(lambda model: plain(model) + extra(model), protect="first")
    assert judge(plain(artifact) + extra(artifact)).passed
    assert judge(plain(artifact) + extra(cnn())).status == "failed"


def test_bytes_that_follow_from_the_model_in_no_known_form_never_pass_unseen(deploy):
    def inverses(weights, constants):
        return joined(1 / each for each in constants if each.dtype == "f4" and each.size > 1)

    artifact, judge = deploy(with_extra(inverses))
    fresh, stale = with_extra(inverses)(artifact), plain(artifact) + inverses(*split_tensors(cnn()))
    assert [judge(image).status for image in (fresh, stale)] == ["undecided", "undecided"]
    assert "--compile" in judge(fresh).problems
    assert [judge(image, compile=COMMAND).status for image in (fresh, stale)] == ["passed", "failed"]


@pytest.mark.parametrize("footer", [b"", FOOTER])
def test_an_image_may_grow_by_the_record_of_the_conversion_but_not_be_cut_or_padded(deploy, footer):
    def compile(model):
        record = "".join(each.value for each in model.metadata_props).encode()
        return struct.pack("<I", len(record)) + plain(model) + record + footer

    artifact, judge = deploy(compile)
    image = compile(artifact)
    assert judge(image).status == "undecided"
    assert judge(image, compile=COMMAND).passed
    for damaged in (
        image[:-60] + b"\xff" + image[-59:],
        image[:-1],
        image[:-40],
        image + bytes(8),
        image[:-60] + image[-50:],
        image.replace(b"TOY", b"T0Y"),
    ):
        assert not judge(damaged).passed
        assert judge(damaged, compile=COMMAND).status == "failed"


def flipped(image, place):
    return image[:place] + bytes([image[place] ^ 1]) + image[place + 1 :]


def test_a_hash_of_the_file_is_derived_and_excuses_nothing_beside_it(deploy):
    def compile(model):
        return b"NPU1" + hashlib.sha512(model.SerializeToString()).digest() + plain(model)

    artifact, judge = deploy(compile)
    image = compile(artifact)
    assert [judge(image).status, judge(image, compile=COMMAND).status] == ["undecided", "passed"]
    assert {judge(flipped(image, place), compile=COMMAND).status for place in (0, 3, 30, 68)} == {"failed"}


@pytest.mark.parametrize("options", [{}, {"compile": COMMAND}])
def test_only_the_time_stamp_is_excused_and_not_its_neighbours_or_the_checksum_over_it(deploy, options):
    def compile(model, magic=b"NPU1", later=0):
        body = magic + struct.pack("<Q", time.time_ns() + later) + plain(model)
        return body + struct.pack("<I", zlib.crc32(body))

    artifact, judge = deploy(compile)
    assert judge(compile(artifact, later=10**17), **options).passed
    for damaged in (compile(artifact, b"NPU2"), compile(artifact)[:-4] + bytes(4)):
        assert judge(damaged, **options).status == "failed"


def test_a_table_in_a_random_order_is_not_excused(deploy):
    random = np.random.default_rng(0)
    artifact, judge = deploy(lambda model: plain(model) + random.permutation(200).astype("u1").tobytes())
    ruined = plain(artifact) + bytes(200)
    assert [judge(ruined).status, judge(ruined, compile=COMMAND).status] == ["undecided", "undecided"]


@pytest.mark.parametrize(("stuck_bit", "status"), [(1, "passed"), (2, "failed")])
def test_another_section_in_the_faulty_memory_must_read_back(deploy, stuck_bit, status):
    def compile(model):
        return elf(plain(model), others={ADDRESS + 0xF000: b"\1" * 8})

    stuck1 = np.zeros((256, 256), "u1")
    stuck1.ravel()[0xF003] = stuck_bit
    artifact, judge = deploy(compile, chip=FaultMap(stuck1 * 0, stuck1), section=SECTION, weights_only=False)
    assert judge(compile(artifact)).status == status
    assert judge(plain(artifact)).status == "undecided"


def test_regions_must_be_the_learned_ones(deploy):
    artifact, judge = deploy(lambda model: elf(plain(model), others=CODE), section=SECTION)
    image, moved = plain(artifact), {address + 0x4000: code for address, code in CODE.items()}
    for file in (elf(image), intel_hex(image), elf(image, others=moved)):
        assert [judge(file).status, judge(file, compile=COMMAND).status] == ["failed", "failed"]
    assert judge(elf(image, others=CODE | {0x20000000: b"more"})).passed
    assert judge(elf(image, others=CODE | {ADDRESS + 0xF000: b"more"})).status == "undecided"
    with pytest.raises(InputError, match="overlap at 0x90000100"):
        judge(elf(image, others=CODE | {ADDRESS + 0x100: b"more"}))


def test_records_in_utf_16_need_no_byte_order_mark(deploy):
    artifact, judge = deploy(lambda model: intel_hex(plain(model)))
    for form, encoding in (("srec", "utf-16-le"), ("hex", "utf-16-be")):
        assert judge(WRITERS[form](plain(artifact)).decode().encode(encoding)).passed


def test_a_compiler_that_merges_equal_constants_is_learned(deploy):
    def compile(model):
        weights, constants = split_tensors(model)
        return joined(weights) + b"".join(dict.fromkeys(each.tobytes() for each in constants))

    artifact, judge = deploy(compile)
    assert judge(compile(artifact)).passed
    assert judge(compile(artifact)[:-100] + compile(cnn())[-100:]).status == "failed"
    other = onnx.ModelProto.FromString(artifact.SerializeToString())
    del other.metadata_props[:]
    scalar = next(each for each in other.graph.initializer if each.data_type == 1 and not each.dims)
    scalar.CopyFrom(onnx.numpy_helper.from_array(np.float32(3), scalar.name))
    assert judge(compile(artifact), model=other).status == "undecided"


@pytest.mark.parametrize("signed", [True, False])
def test_the_high_bytes_of_a_widened_layer_must_read_back(deploy, signed):
    def compile(model):
        first, *weights = split_tensors(model)[0]
        return first.astype("<i2").tobytes() + joined(weights)

    stuck1 = np.zeros((256, 256), "u1")
    stuck1.ravel()[1:80:2] = 64
    chip = FaultMap(np.zeros_like(stuck1), stuck1)
    model = cnn() if signed else unsigned_cnn()
    artifact, judge = deploy(compile, model, chip, method="nearest")
    image = np.frombuffer(compile(artifact), "u1")
    reads_back = np.array_equal(image | stuck1.ravel()[: len(image)], image)
    assert judge(image.tobytes()).passed == reads_back == signed


def unsigned_cnn():
    model = onnx.ModelProto.FromString(cnn().SerializeToString())
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8 and tensor.dims:
            values = onnx.numpy_helper.to_array(tensor).view("u1") ^ 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


def test_a_small_layers_copy_in_an_unknown_form_is_not_taken_for_sums(deploy):
    with pytest.raises(InputError, match="second copy of stem"):
        deploy(with_extra(lambda weights, constants: weights[0].ravel() * 3))


def test_a_mapping_of_version_2_proves_no_image_and_its_artifacts_outlive_it(monkeypatch, tmp_path):
    stored = Path(__file__).parents[1] / "stored/c42f381"
    model, chip, image = stored / "learned.onnx", stored / "chips/b.npz", stored / "learned.bin"
    verdict = gate(model, chip, mapping=stored / "learned.toml", image=image)
    assert (verdict.status, "Learn it again" in verdict.problems) == ("undecided", True)

    def run(self, arguments, log):
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(stored / "compile.py")

    monkeypatch.setattr(Compiler, "_run", run)
    mapping = learn_mapping(stored / "model.onnx", COMMAND, tmp_path / "learned.toml", weights_only=True).mapping
    assert gate(model, chip, mapping=mapping, image=image).passed
