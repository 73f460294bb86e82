"""The compilers here are a line of numpy each. They run in this process, but for the tests of running a command."""

import copy
import hashlib
import shlex
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import cnn
from compilers import COMMAND, install

import faqonnx
from faqonnx import FaultMap, InputError, Mapping, convert, gate, generate_faultmap, learn_mapping
from faqonnx.compiler.command import Compiler
from faqonnx.demo.run import MODEL

HEADER = bytes(7)
FOR_THE_REST = 9  # compilations with other metadata or constants


def tensors_of(model):
    arrays = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    return [each for each in arrays if each.dtype == np.int8 and each.ndim > 1]


def flat(tensors):
    return np.concatenate([each.T.ravel() for each in tensors])


def shuffled(values):
    return np.random.default_rng(0).permutation(values)


def sign_magnitude(codes):
    return abs(codes).view("u1") | codes.view("u1") & 128


def planes(codes):
    return np.packbits(np.unpackbits(codes.view("u1")[:, None], 1).T)


def nibbles(codes):
    return codes[::2] << 4 | codes[1::2] & 15


def sums(tensors):
    return np.concatenate([each.reshape(len(each), -1).sum(1, dtype="i4") for each in tensors]).view("i1")


def tiled(tensor):
    matrix = tensor.reshape(len(tensor), -1)
    padded = np.pad(matrix, [(0, -len(matrix) % 4), (0, -matrix.shape[1] % 8)])
    return padded.reshape(-1, 4, padded.shape[1] // 8, 8).transpose(2, 0, 3, 1).ravel()


@pytest.fixture
def compiler(monkeypatch):
    """Makes COMMAND write a header and then `layout(tensors)`, and returns that as a function of a model."""

    def use(layout, head=lambda model: HEADER):
        def image_of(model):
            return head(model) + bytes(layout(tensors_of(model)))

        install(monkeypatch, image_of)
        return image_of

    return use


def chip_for(base=0, only_zeros=False):
    """Faults everywhere but in the header."""
    faulty = generate_faultmap(0.04, 0, polarity=0 if only_zeros else None)
    stuck0, stuck1 = faulty.stuck0.copy(), faulty.stuck1.copy()
    stuck1.ravel()[base : base + len(HEADER)] = 0
    return FaultMap(stuck0, stuck1)


def on_chip(image, chip, base=0):
    content, place = np.frombuffer(image, "u1"), slice(base, base + len(image))
    return (content & ~chip.stuck0.ravel()[place] | chip.stuck1.ravel()[place]).tobytes()


def narrow_cnn():
    model = copy.deepcopy(cnn())
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype == np.int8 and values.ndim > 1:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values >> 4, tensor.name))
    return model


LAYOUTS = {  # each with the most compilations that it may take, and whether loops describe it
    "transposed": (flat, 8, True),
    "shuffled offset binary": (lambda t: shuffled(flat(t)).view("u1") ^ 128, 8, False),
    "inverted": (lambda t: ~flat(t), 8, True),
    "two copies": (lambda t: np.r_[flat(t), shuffled(flat(t))], 8, False),
    "bit planes": (lambda t: planes(flat(t)), 64, None),
    "nibbles apart": (lambda t: np.r_[nibbles(flat(t)), nibbles(flat(t) >> 4)], 64, None),
    "bits reversed": (lambda t: np.packbits(np.unpackbits(flat(t).view("u1")), bitorder="little"), 64, True),
    "scattered and masked": (lambda t: np.packbits(shuffled(np.unpackbits(flat(t).view("u1") ^ 0x5A))), 64, False),
    "two copies in planes": (lambda t: np.r_[planes(flat(t)), planes(shuffled(flat(t)))], 64, False),
    "in planes and whole": (lambda t: np.r_[planes(flat(t)), flat(t).view("u1")], 64, None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_model_converted_with_a_learned_mapping_compiles_to_an_image_that_the_chip_leaves_alone(
    compiler, tmp_path, name
):
    layout, most_compilations, regular = LAYOUTS[name]
    image_of = compiler(layout)
    learned = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml")
    assert learned.compilations <= most_compilations + FOR_THE_REST
    assert regular in (None, not learned.mapping.address_files)
    chip = chip_for(only_zeros="two" in name or " whole" in name)  # or copies could contradict
    assert on_chip(image_of(cnn()), chip) != image_of(cnn())
    model = convert(cnn(), chip, mapping=learned.output, fidelity=False).model
    image = image_of(model.proto)
    assert on_chip(image, chip) == image
    (tmp_path / "image").write_bytes(image)
    assert gate(model, chip, mapping=learned.output, image=tmp_path / "image").passed


@pytest.mark.parametrize("form", [np.asarray, planes])
def test_sign_and_magnitude_is_found(compiler, tmp_path, form):
    compiler(lambda tensors: form(sign_magnitude(flat(tensors))))
    assert learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml").forms[0].startswith("int8 sign_magnitude")


def test_narrow_weights_in_int8_tensors_need_their_width(compiler, tmp_path):
    image_of = compiler(lambda tensors: nibbles(flat(tensors)))
    with pytest.raises(InputError, match=r"fit into 4 bits.*--bits"):
        learn_mapping(narrow_cnn(), COMMAND, tmp_path / "npu.toml")
    with pytest.raises(InputError, match="needs 8 bits"):
        learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", bits=4)
    learned, chip = learn_mapping(narrow_cnn(), COMMAND, tmp_path / "npu.toml", bits=4), chip_for()
    image = image_of(convert(narrow_cnn(), chip, mapping=learned.output, fidelity=False).model.proto)
    assert on_chip(image, chip) == image


def test_padded_tiles_are_loops_and_unknown_sums_are_reported(compiler, tmp_path):
    compiler(lambda tensors: np.concatenate([*map(tiled, tensors), sums(tensors)]))
    learned = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml")
    assert [path.name for path in tmp_path.iterdir()] == ["npu.toml"]
    rows = len(tensors_of(cnn())[-1])  # of a matrix whose filters are its columns
    assert 2 * rows <= learned.derived_bytes <= 4 * rows
    assert learned.weight_bytes == len(flat(tensors_of(cnn())))
    with pytest.raises(InputError, match="other layers"):
        convert(MODEL, chip_for(), mapping=learned.output)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_image_lies_at_base_and_all_of_it_counts_unless_weights_only(compiler, tmp_path, weights_only):
    image_of = compiler(flat)
    mapping = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", base=1000, weights_only=weights_only).mapping
    chip = chip_for(base=1000)
    chip.stuck1.ravel()[1003] = ~chip.stuck0.ravel()[1003]
    model = convert(cnn(), chip, mapping=mapping, fidelity=False).model
    (tmp_path / "image").write_bytes(image := image_of(model.proto))
    assert on_chip(image, chip, 1000)[7:] == image[7:]
    verdict = gate(model, chip, mapping=mapping, image=tmp_path / "image")
    assert verdict.passed if weights_only else "the first being byte 1,003" in verdict.problems
    without_image = gate(model, chip, mapping=mapping)
    assert without_image.status == ("passed" if weights_only else "undecided")
    assert "image was not checked" in without_image.notes[0] if weights_only else "--image" in without_image.problems


def test_an_absent_layer_is_reported_and_left_alone(compiler, tmp_path):
    compiler(lambda tensors: np.r_[flat(tensors[1:]), sums(tensors[1:])])
    learned, first = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml"), faqonnx.inspect(cnn()).layers[0].name
    assert learned.absent_layers == [first]
    assert convert(cnn(), chip_for(), mapping=learned.output, fidelity=False).provenance.protected == [first]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_layer_that_is_stored_as_floats_never_passes_among_stuck_bits(compiler, tmp_path, dtype):
    image_of = compiler(lambda tensors: np.r_[flat(tensors[1:]), tensors[0].astype(dtype).ravel().view("i1")])
    learned, chip = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", weights_only=True), chip_for()
    assert (len(learned.stored_as_floats), learned.compilations, learned.derived_bytes) == (1, 17, 0)

    def verdicts(**options):
        model = convert(cnn(), chip, mapping=learned.output, fidelity=False, **options).model
        (tmp_path / "image").write_bytes(image_of(model.proto))
        return [
            gate(model, chip, mapping=learned.output, image=at, **options).status for at in (None, tmp_path / "image")
        ]

    assert verdicts() == ["undecided", "failed"]
    assert verdicts(protect="first") == ["passed", "passed"]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (lambda t: zlib.compress(flat(t)), "compresses"),
        (lambda t: np.sort(flat(t)), "no fixed bits|no layer"),
        (lambda t: flat([each[np.argsort(each.reshape(len(each), -1).sum(1))] for each in t]), "no fixed bits"),
        (lambda t: np.round(flat(t) / abs(flat(t)).max() * 127).astype("i1"), "requantizes"),
        (lambda t: flat(t) & -16, "no fixed bits"),
        (lambda t: np.r_[flat(t), np.cumsum(flat(t), dtype="i1")], "second copy"),
        (lambda t: np.r_[flat(t), -t[0].ravel()], "negated"),
        (lambda t: np.r_[flat(t), flat(t) * 3], "second copy"),
        (lambda t: flat(t).astype("f4"), "no layer as integers"),
        (lambda t: b"", "no layer as integers"),
    ],
)
def test_a_compiler_that_no_mapping_describes_is_refused(compiler, tmp_path, layout, cause):
    compiler(layout)
    with pytest.raises(InputError, match=cause):
        learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml")
    assert not list(tmp_path.iterdir())


def test_a_float_copy_of_a_small_layer_is_not_taken_for_sums(compiler, tmp_path):
    compiler(lambda tensors: np.r_[flat(tensors), tensors[0].astype("f2").ravel().view("i1")])
    learned = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", weights_only=True)
    conversion = convert(cnn(), chip_for(), mapping=learned.output, fidelity=False)
    assert (learned.derived_bytes, conversion.provenance.protected, "as floats" in conversion.notes[0]) == (0, [], True)
    assert gate(conversion.model, chip_for(), mapping=learned.output).status == "undecided"


def test_every_float_copy_of_a_layer_must_read_back(compiler, tmp_path):
    image_of = compiler(lambda t: np.r_[flat(t), *(t[0].astype(kind).ravel().view("i1") for kind in ("f4", "f2"))])
    mapping = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", weights_only=True).mapping
    (tmp_path / "image").write_bytes(image := image_of(cnn()))
    for at in (len(image) - 1, len(image) - 2 * tensors_of(cnn())[0].size - 1):
        chip = FaultMap.healthy((256, 256))
        chip.stuck0.ravel()[at], chip.stuck1.ravel()[at] = image[at], 255 - image[at]
        assert gate(cnn(), chip, mapping=mapping, image=tmp_path / "image").status == "failed"


def test_a_compiler_may_clip_the_lowest_code(compiler, tmp_path):
    image_of, chip = compiler(lambda tensors: flat(tensors).clip(-127)), chip_for()
    mapping = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml").mapping
    assert on_chip(image := image_of(convert(cnn(), chip, mapping=mapping).model.proto), chip) == image


def test_a_layout_that_the_record_of_a_conversion_would_shift_is_refused(compiler, tmp_path):
    compiler(flat, head=lambda model: HEADER + "".join(each.value for each in model.metadata_props).encode())
    with pytest.raises(InputError, match="drop metadata_props"):
        learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml")


def test_a_fleet_ships_only_images_that_pass(compiler, tmp_path):
    image_of, good, bad = compiler(lambda tensors: planes(flat(tensors))), chip_for(), chip_for()
    bad.stuck1.ravel()[2] = ~bad.stuck0.ravel()[2]
    chips = [FaultMap(good.stuck0, good.stuck1, "good"), FaultMap(bad.stuck0, bad.stuck1, "bad")]
    options = {"folder": tmp_path / "lot", "workers": 1, "compile": COMMAND}
    with pytest.raises(InputError, match="not this compiler's"):
        faqonnx.fleet(cnn(), chips, mapping="linear", **options)
    options["mapping"] = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml").mapping
    shipped, failed = faqonnx.fleet(cnn(), chips, **options).chips
    image = tmp_path / "lot" / shipped.image
    assert (
        image.read_bytes()
        == image_of(onnx.load(tmp_path / "lot" / shipped.artifact))
        == on_chip(image.read_bytes(), good)
    )
    assert hashlib.sha256(image.read_bytes()).hexdigest() in (tmp_path / "lot/manifest.csv").read_text()
    assert (failed.status, failed.artifact, "byte 2" in failed.reason) == ("failed", None, True)
    assert faqonnx.fleet(cnn(), chips, **options).resumed == 2
    image.write_bytes(b"damaged")
    assert faqonnx.fleet(cnn(), chips, **options).resumed == 1


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"width": 8, "start": -1}, "outside any memory"),
        ({"width": 8, "start": 0, "stride": 1}, "unknown"),
        ({"width": 7, "start": 0, "filters": [[999, 0]], "inputs": [[999, 8]]}, "not those of 8 bits"),
        ({"width": 8, "start": 0, "filters": [[2, 8]]}, "fewer than"),
        ({"width": 8, "start": 0, "filters": [[999, -8]], "inputs": [[999, 8]]}, "covers only"),
        ({"width": 8, "start": 0, "table": "gone"}, "lack its addresses"),
    ],
)
def test_damaged_fields_are_refused(field, cause):
    with pytest.raises(InputError, match=cause):
        convert(cnn(), chip_for(), mapping=Mapping.from_keys("npu", {"fields": [field]}))


def script(folder, text):
    (folder / "a compiler; $x.py").write_text(text)
    return shlex.join([sys.executable, "-S", str(folder / "a compiler; $x.py"), "{model}"])


def test_the_onnx_file_itself_is_an_image_and_the_command_may_name_its_suffix(cli, tmp_path):
    onnx.save(cnn(), "model.onnx")
    command = script(tmp_path, "import shutil, sys; assert sys.argv[2][-4:] == '.npu'; shutil.copy(*sys.argv[1:])")
    result = cli(
        "mapping", "learn", "model.onnx", "--compile", command + " {image}.npu", "-o", "npu.toml", "--base", "0x10"
    )
    assert (result.code, "compilations" in result.out, Mapping.load("npu.toml").image_base) == (0, True, 16)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise SystemExit('no licence')", "no licence"),
        ("import time; time.sleep(60)", "had not finished"),
        ("", "no file"),
    ],
)
def test_a_compiler_that_fails_or_hangs_is_reported(cli, tmp_path, text, cause):
    onnx.save(cnn(), "model.onnx")
    command, timeout = script(tmp_path, text) + " {image}", "0.2" if "sleep" in text else "60"
    result = cli("mapping", "learn", "model.onnx", "--compile", command, "-o", "npu.toml", "--timeout", timeout)
    assert (result.code, cause in result.err, Path("npu.toml").exists()) == (2, True, False)


def test_convert_and_gate_say_when_they_assume_the_mapping(cli):
    onnx.save(cnn(), "model.onnx")
    chip_for().save("chip.npz")
    for command in (["convert", "model.onnx", "-o", "out.onnx", "--force"], ["gate", "out.onnx"]):
        assert "mapping learn" in " ".join(cli(*command, "--faultmap", "chip.npz").out.split())
        assert "mapping learn" not in " ".join(cli(*command, "--faultmap", "chip.npz", "--mapping", "tpu").out.split())


def test_an_image_with_new_weights_but_old_scales_fails(compiler, tmp_path):
    def scales(model):
        arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
        return b"".join(each.tobytes() for each in arrays if each.dtype == np.float32)

    image_of, chip = compiler(flat, head=scales), chip_for()
    mapping = learn_mapping(cnn(), COMMAND, tmp_path / "npu.toml", weights_only=True).mapping
    model = convert(cnn(), chip, mapping=mapping).model
    for head, problem in ((scales(model.proto), ""), (scales(cnn()), "the image lacks")):
        (tmp_path / "image").write_bytes(head + image_of(model.proto)[len(head) :])
        assert gate(model, chip, mapping=mapping, image=tmp_path / "image").problems[:15] == problem


def test_onnxruntime_gets_the_same_outputs_from_its_own_format_with_the_stuck_bits_forced(monkeypatch, tmp_path):
    def to_ort(model, image):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(image)
        options.add_session_config_entry("session.save_model_format", "ORT")
        onnxruntime.InferenceSession(str(model), options)

    def outputs(content):
        session = onnxruntime.InferenceSession(content)
        return session.run(None, {session.get_inputs()[0].name: np.random.default_rng(0).random((4, 1, 8, 8), "f4")})[0]

    monkeypatch.setattr(Compiler, "_run", lambda self, arguments, log: to_ort(*arguments[1:]))
    mapping = learn_mapping(MODEL, COMMAND, tmp_path / "npu.toml", weights_only=True).mapping
    to_ort(MODEL, tmp_path / "original.ort")
    original = (tmp_path / "original.ort").read_bytes()
    faulty, in_memory = generate_faultmap(0.1, 0, rows=1024), np.zeros(1024 * 256, "u1")
    for tensor in tensors_of(onnx.load(MODEL)):
        start = original.index(tensor.tobytes())
        in_memory[start : start + tensor.size] = 255
    chip = FaultMap(*(mask & in_memory.reshape(1024, 256) for mask in (faulty.stuck0, faulty.stuck1)))
    convert(MODEL, chip, tmp_path / "fixed.onnx", mapping=mapping)
    to_ort(tmp_path / "fixed.onnx", tmp_path / "fixed.ort")
    fixed = (tmp_path / "fixed.ort").read_bytes()
    assert np.array_equal(outputs(on_chip(fixed, chip)), outputs(fixed))
    assert not np.allclose(outputs(on_chip(original, chip)), outputs(original), atol=1)
    verdict = gate(tmp_path / "fixed.onnx", chip, mapping=mapping, image=tmp_path / "fixed.ort")
    assert verdict.status == "undecided", verdict.problems
