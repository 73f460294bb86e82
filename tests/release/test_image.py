"""Images with a mapping that was not learned, and so only says where the weights lie."""

import shutil
import subprocess

import numpy as np
import pytest
from builders import cnn, codes_of
from compilers import ADDRESS, CODE, COMMAND, SECTION, elf, install, intel_hex, s_records

from faqonnx import FaultMap, InputError, Mapping, convert, gate, generate_faultmap

WEIGHTS = sum(codes.size for codes in codes_of(cnn()).values())
TRAILER = bytes(16)  # stands for the biases


def chip(stuck_at=None):
    """Faults among the weights, and perhaps one bit stuck at 1 after them."""
    faulty = generate_faultmap(0.05, 0)
    stuck0, stuck1 = faulty.stuck0.copy(), faulty.stuck1.copy()
    stuck0.ravel()[WEIGHTS:] = stuck1.ravel()[WEIGHTS:] = 0
    if stuck_at:
        stuck1.ravel()[stuck_at] = 4
    return FaultMap(stuck0, stuck1)


def compiled(model):
    return b"".join(np.ascontiguousarray(codes).tobytes() for codes in codes_of(model).values())


@pytest.fixture
def judge(tmp_path):
    def verdict(edit=bytes, stuck_at=None, **options):
        model = convert(cnn(), chip(stuck_at), mapping="linear", method="nearest", fidelity=False).model
        (tmp_path / "image").write_bytes(edit(compiled(model)))
        return gate(model, chip(stuck_at), **{"mapping": "linear", "image": tmp_path / "image"} | options)

    return verdict


@pytest.mark.parametrize("form", [bytes, lambda image: intel_hex(image, 0), lambda image: s_records(image, 0)])
def test_an_image_of_only_weights_passes_and_other_bytes_are_never_taken_on_trust(judge, form):
    def with_trailer(image):
        return form(image + TRAILER)

    assert judge(form).passed
    verdict = judge(with_trailer)
    assert (verdict.status, "what 16 bytes of the image are" in verdict.problems) == ("undecided", True)
    problem = f"1 bytes of the image outside the weights, the first being byte {WEIGHTS + 3:,}"
    assert problem in judge(with_trailer, WEIGHTS + 3).problems


def test_other_bytes_are_proved_by_compiling_again(judge, monkeypatch):
    install(monkeypatch, lambda model: compiled(model) + TRAILER)
    trailers = [TRAILER, TRAILER[:-1], b"\1" + TRAILER[1:]]
    statuses = [judge(lambda image, end=end: image + end, compile=COMMAND).status for end in trailers]
    assert statuses == ["passed", "failed", "failed"]


def test_a_load_address_must_be_the_one_that_the_mapping_gives(judge):
    keys = Mapping.load("linear").keys
    stated = Mapping.from_keys("linear", keys | {"image": {"address": 0x100}})
    assert judge(lambda image: intel_hex(image, 0x100)).status == "undecided"
    assert judge(lambda image: intel_hex(image, 0x100), mapping=stated).passed
    assert (
        "0x110, but the mapping is for one that loads at 0x100"
        in judge(lambda image: intel_hex(image, 0x110), mapping=stated).problems
    )


@pytest.mark.parametrize(
    "edit", [lambda _: compiled(cnn()), lambda image: image[: WEIGHTS - 1], lambda image: b"\0" + image]
)
def test_an_image_of_another_model_or_layout_or_one_that_is_cut_short_fails(judge, edit):
    verdict = judge(edit)
    assert (verdict.status, "weights are not in the image" in verdict.problems) == ("failed", True)


@pytest.mark.parametrize(
    ("edit", "options", "cause"),
    [
        (bytes, {"mapping": "tpu"}, "take turns"),
        (bytes, {"section": ".rodata"}, "no ELF file"),
        (bytes, {"timeout": 5}, "no effect"),
        (bytes, {"image": None, "compile": COMMAND}, "no effect"),
        (lambda image: image + bytes(1 << 16), {}, "covers only"),
        (lambda _: b"", {}, "spans 0 bytes"),
        (lambda image: intel_hex(image)[:-13], {}, "cut short"),
        (lambda image: intel_hex(image).replace(b":100010", b":100011", 1), {}, "Cannot read the Intel HEX"),
        (lambda image: intel_hex(image[:32]) + intel_hex(image[32:], ADDRESS + 32), {}, "after its end record"),
        (lambda image: intel_hex(image[:16], 32)[:-13] + intel_hex(image, 0), {}, "overlap|Cannot read"),
        (lambda image: intel_hex(image, others=CODE), {}, "several memories, at 0x8000000, 0x90000000"),
        (lambda image: s_records(image)[:-15], {}, "cut short"),
        (lambda image: s_records(image).replace(b"S31590000010", b"S31590000011"), {}, "Cannot read the S-record"),
        (lambda image: image.hex(" ").encode(), {}, "is text"),
        (lambda image: image.hex(" ").encode("utf-16"), {}, "is text"),
        (lambda image: f"/* \xa9 */ char w[] = {list(image)};".encode("latin-1"), {}, "is text"),
        (lambda image: elf(image)[:-30], {"section": SECTION}, "Cannot read the ELF"),
        (
            lambda image: elf(image).replace(b"\x54\0\0\0\x14\x10", b"\x54\0\0\xf0\x14\x10"),
            {"section": SECTION},
            "beyond its end",
        ),
        (lambda _: b"\x7fELF broken", {}, "Cannot read the ELF"),
    ],
)
def test_an_image_that_cannot_be_judged_is_refused(judge, edit, options, cause):
    with pytest.raises(InputError, match=cause):
        judge(edit, **options)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_section_of_an_elf_file_is_an_image(judge, tmp_path):
    def object_file(image):
        (tmp_path / "weights.c").write_text(f"const unsigned char weights[] = {{{','.join(map(str, image))}}};")
        subprocess.run(["gcc", "-c", "weights.c"], cwd=tmp_path, check=True)
        return (tmp_path / "weights.o").read_bytes()

    assert judge(object_file, section=".rodata").passed
    with pytest.raises(InputError, match=r"--section: it has \.rodata"):
        judge(object_file)
