import json
import shutil
import sqlite3
import subprocess
import sys
import time
import zlib
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import Graph, cnn, float_cnn, pictures, quantized, run
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType

from faqonnx import Campaign, FaultMap, InputError, evaluate, quantize, replay_fault, run_campaign
from faqonnx.campaign.engine import stages
from faqonnx.campaign.injectors.faults import tile_mask
from faqonnx.campaign.injectors.patch import CodePatch
from faqonnx.campaign.injectors.sites import Site
from faqonnx.campaign.sampling import sample_size

INPUTS = pictures(12, seed=3)
WEIGHTS = {"kind": "weight", "count": 120}
TILES = {"kind": "tile", "layers": "first:3", "bits": [2, 6, 7], "ber": [0.3, 1], "ner": 0.05}
SINGLES = {"kind": "feature", "count": 40}


def half_cnn():
    graph = Graph()
    x = graph.Cast(graph.input("n", 3, 8, 8), to=onnx.TensorProto.FLOAT16)
    x = graph.MatMul(graph.Flatten(x), graph.floats(192, 5, fan_in=192).astype(np.float16))
    return graph.model(graph.Cast(x, to=onnx.TensorProto.FLOAT))


def mlp(kind):
    """Its last layer's output is the model's."""
    graph = Graph()
    x = graph.Reshape(graph.input("n", 3, 8, 8), [-1, 48] if kind == "mixed rows" else [0, 4, 48])
    tied = graph.stored(graph.floats(48, 48))
    x = graph.MatMul(graph.Relu(graph.MatMul(x, tied)), tied if kind == "tied" else graph.floats(48, 48))
    x = graph.MatMul(graph.Reshape(x, [-1, 192]), graph.floats(192, 5, fan_in=192))
    return graph.model(graph.Add(x, np.float32([0, 0, 0, 0, -1e9])) if kind == "masked logit" else x)


def pooled_int8():
    """onnxruntime's default form, whose averages are rounded otherwise if they run in float."""
    graph = Graph()
    x = graph.input("n", 3, 8, 8)
    for channels in (3, 8):
        x = graph.Relu(graph.Conv(x, graph.floats(8, channels, 3, 3), graph.floats(8), pads=[1] * 4))
        x = graph.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    model = graph.model(graph.Gemm(graph.Flatten(x), graph.floats(5, 32), graph.floats(5), transB=1), opset=17)
    # Weights of seven bits keep the plain rerun from saturating on any host.
    return quantized(model, {"x": INPUTS}, activation_type=QuantType.QInt8, reduce_range=True)


MODELS = {
    **{f"float, {kind}": partial(mlp, kind) for kind in ("plain", "mixed rows", "tied", "masked logit")},
    "float": float_cnn,
    "float16": half_cnn,
    "qdq": lambda: cnn("qdq", False, False),
    "qdq, per channel": lambda: cnn("qdq", False, True),
    "qdq, int8 activations": pooled_int8,
    "qoperator": lambda: cnn("qoperator", False, False),
    "dynamic": lambda: cnn("dynamic", False, False),
}


def whole(model):
    """A plain run of the whole model, a sample at a time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.concatenate([session.run(None, {"x": sample[None]})[0] for sample in INPUTS])


@pytest.fixture
def config(cli):
    def make(model, *faults, **keys):
        onnx.save(model, "model.onnx")
        np.savez("data.npz", x=INPUTS, labels=(run(model, INPUTS).argmax(1) + (np.arange(12) < 2)) % 5)
        return {"model": "model.onnx", "data": "data.npz", "faults": list(faults), **keys}

    return make


def query(folder, statement, *values):
    with closing(sqlite3.connect(Path(folder, "campaign.sqlite"))) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(statement, values)]


def recorded(folder, fault):
    parts = query(folder, "SELECT * FROM results WHERE fault = ? ORDER BY first_sample", fault["id"])
    return [
        np.frombuffer(b"".join(part[name] for part in parts), kind)
        for name, kind in (("outcomes", "u1"), ("predictions", "<i4"))
    ]


def with_weight_fault(model, fault):
    model = onnx.load_from_string(model.SerializeToString())
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == fault["tensor"])
    values = numpy_helper.to_array(tensor).copy()
    bits = values.reshape(-1).view(f"u{values.itemsize}")
    assert bits[fault["index"]] == fault["before"] == fault["after"] ^ 1 << fault["bit"]
    bits[fault["index"]] = fault["after"]
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def with_flips(model, fault, flips):
    """The flips as nodes of the graph itself."""
    model = onnx.load_from_string(model.SerializeToString())
    for each in flips:
        name, shape = each["tensor"], json.loads(each["shape"])
        node = next(node for node in model.graph.node if name in node.output)
        mask = np.unpackbits(np.frombuffer(zlib.decompress(each["mask"]), np.uint8))[: np.prod(shape)].reshape(shape)
        kind = np.int32 if node.op_type.endswith("Integer") else np.uint8
        node.output[0] = f"{name}_clean"
        model.graph.initializer.append(numpy_helper.from_array(mask.astype(kind) << fault["bit"], f"{name}_mask"))
        model.graph.node.append(helper.make_node("BitwiseXor", [f"{name}_clean", f"{name}_mask"], [name]))
    next(entry for entry in model.opset_import if not entry.domain).version = 18
    return model


def outcomes_of(outputs, expected):
    critical = np.where(np.isnan(outputs).any(1), 3, 2)
    return np.where(
        (outputs == expected).all(1),
        0,
        np.where((outputs.argmax(1) == expected.argmax(1)) & (critical == 2), 1, critical),
    )


@pytest.mark.parametrize("form", MODELS)
def test_weight_faults_give_what_a_plain_rerun_gives(config, form):
    model = MODELS[form]()
    result = run_campaign(config(model, WEIGHTS), "out", workers=1)
    expected, labels, degradations = whole(model), np.load("data.npz")["labels"], []
    for fault in query("out", "SELECT * FROM faults"):
        outputs, (codes, classes) = whole(with_weight_fault(model, fault)), recorded("out", fault)
        plain = outcomes_of(outputs, expected)
        if form.startswith("float"):
            change = np.abs(outputs - expected).max(1) / np.sqrt((expected[:, :4] ** 2).mean(1))
            assert (change[codes == 0] < (5e-4 if form != "float16" else 5e-3)).all() and not (
                change[codes > 0] < 5e-6
            ).any()
            plain = np.where((plain == 1) & (codes == 0), 0, plain)
        assert codes.tolist() == plain.tolist()
        assert classes.tolist() == np.where(plain == 3, -1, outputs.argmax(1)).tolist()
        degradations.append(abs((classes == labels).sum() / (expected.argmax(1) == labels).sum() - 1))
    assert result.total.mrad == pytest.approx(100 * np.mean(degradations))
    assert min(result.total.masked, result.total.sdc_safe) > 0


@pytest.mark.parametrize("form", ["qdq, per channel", "qoperator"])
def test_a_quantized_layer_is_patched_unless_the_patch_fails_on_the_fault_free_channel(config, monkeypatch, form):
    keys, fed, with_weight = config(MODELS[form](), WEIGHTS), [], Site.with_weight
    monkeypatch.setattr(Site, "with_weight", lambda *given: fed.append(1) or with_weight(*given))
    run_campaign(keys, "patched", workers=1)
    assert not fed
    requantized = CodePatch._requantized
    monkeypatch.setattr(CodePatch, "_requantized", lambda *given: requantized(*given) ^ 1)
    run_campaign(keys, "run", workers=1)
    assert len(fed) == WEIGHTS["count"]
    assert query("patched", "SELECT * FROM results") == query("run", "SELECT * FROM results")


@pytest.mark.parametrize("form", ["float", "qdq"])
def test_another_provider_runs_every_stage_and_is_never_mixed_with_the_cpu(config, monkeypatch, form):
    if (other := "AzureExecutionProvider") not in onnxruntime.get_available_providers():
        pytest.skip(f"needs {other}, which leaves every node to the CPU")
    keys, asked, make = config(MODELS[form](), WEIGHTS, SINGLES), set(), stages.Session
    on_cpu = run_campaign(keys, "cpu", workers=1).total
    monkeypatch.setattr(
        stages, "Session", lambda *given, provider: asked.add(provider) or make(*given, provider=provider)
    )
    elsewhere = run_campaign(keys | {"provider": other}, "other", workers=1).total
    assert asked == {"azure"} and "provider azure" in Campaign.load("other").notes[-1]
    assert (elsewhere.sdc_critical, elsewhere.masked) == (on_cpu.sdc_critical, pytest.approx(on_cpu.masked, rel=0.02))
    assert replay_fault("other", 7).as_recorded
    with pytest.raises(InputError, match="another config"):
        run_campaign(keys, "other")
    with pytest.raises(InputError, match="provider abacus is missing"):
        run_campaign(keys | {"provider": "Abacus"}, "missing")


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_feature_faults_give_what_the_same_flips_inside_the_graph_give(config, form):
    model = MODELS[form]()
    result = run_campaign(config(model, TILES, SINGLES, {"kind": "feature", "rate": 0.02, "bits": 7}), "out", workers=1)
    expected = whole(model)
    for fault in query("out", "SELECT * FROM faults"):
        outputs = whole(with_flips(model, fault, query("out", "SELECT * FROM flips WHERE fault = ?", fault["id"])))
        assert recorded("out", fault)[0].tolist() == outcomes_of(outputs, expected).tolist()
    assert (result.total.faults, result.total.sdc_safe > 0) == (47, True)


def test_faults_land_in_four_bit_weights(config):
    model = quantize(float_cnn(), INPUTS, bits=4).model.proto
    result = run_campaign(config(model, WEIGHTS | {"layers": "last", "bits": [3], "count": 30}), "out")
    assert all(abs(int(row["value_after"]) - int(row["value_before"])) == 8 for row in result.rows)
    assert result.total.sdc_safe > 0


def test_a_flipped_sign_bit_negates_a_float_feature():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 2), np.eye(2, dtype=np.float32)))
    data = {"x": np.float32([[2, 1]]), "labels": [0]}
    assert [evaluate(model, data, feature_faults=f"kind=feature,position={at},bit=31").accuracy for at in (0, 1)] == [
        0,
        1,
    ]


@pytest.mark.parametrize("saturates", [False, True])
@pytest.mark.parametrize(
    ("effect", "values", "critical"), [("stuck1", ["-28", "-3"], 1), ("stuck0", ["100", "125"], 1)]
)
def test_stuck_sign_bits_have_the_right_polarity(cli, monkeypatch, saturates, effect, values, critical):
    monkeypatch.setattr("faqonnx.campaign.injectors.sites.host_saturates", lambda: saturates)
    graph = Graph()
    onnx.save(
        graph.model(graph.MatMul(graph.input("n", 1), graph.DequantizeLinear(np.int8([[100, -3]]), np.float32(1)))),
        "m.onnx",
    )
    np.save("x.npy", np.float32([[1]]))
    faults = [{"kind": "weight", "effect": effect, "bits": [7], "count": 2}]
    result = run_campaign({"model": "m.onnx", "data": "x.npy", "faults": faults}, "out")
    assert [row["value_after"] for row in result.rows] == values
    assert (result.total.masked, result.total.sdc_critical) == (1, critical)


def test_a_bit_that_the_chip_holds_fast_cannot_flip(config):
    FaultMap(np.full((1, 1), 0x01, np.uint8), np.zeros((1, 1), np.uint8)).save("chip.npz")
    result = run_campaign(config(cnn(), WEIGHTS | {"bits": [0, 7]}, faultmap="chip.npz"), "out", workers=1)
    assert all(row["before"] % 2 == 0 and (row["before"] == row["after"]) == (row["bit"] == 0) for row in result.rows)


@pytest.mark.parametrize("form", ["float", "float, mixed rows", "dynamic"])
def test_results_depend_neither_on_workers_nor_on_the_batch_size(config, form):
    faults = WEIGHTS, SINGLES, TILES | {"bits": [7, 23]}
    one = run_campaign(config(MODELS[form](), *faults, batch_size=1), "one", workers=1)
    assert run_campaign(config(MODELS[form](), *faults, batch_size=5), "two", workers=2).rows == one.rows
    assert all(replay_fault("two", fault).as_recorded for fault in (7, 130, 163))


def test_a_dask_cluster_gives_the_same_results(config, dask_cluster):
    keys = config(cnn(), WEIGHTS, TILES)
    assert run_campaign(keys, "remote", scheduler=dask_cluster[0]).rows == run_campaign(keys, "local", workers=1).rows


def test_after_a_kill_a_rerun_resumes_and_changes_are_refused(cli, config):
    config(float_cnn())
    text = 'model = "model.onnx"\ndata = "data.npz"\n[[faults]]\nkind = "weight"\ncount = 3000\n'
    Path("c.toml").write_text(text)
    assert cli("campaign", "run", "c.toml", "--dry-run", "--json").json["faults"] == 3000
    process = subprocess.Popen(
        [sys.executable, "-m", "faqonnx_cli", "campaign", "run", "c.toml", "-o", "out", "--workers", "1"]
    )
    done = 0
    while not done and process.poll() is None:
        time.sleep(0.02)
        with suppress(InputError):
            done = len(Campaign.load("out").rows)
    process.kill()
    assert process.wait() == -9
    assert done <= len(Campaign.load("out").rows) < 3000
    resumed, fresh = (
        cli("campaign", "run", "c.toml", "-o", folder, "--workers", 1, "--json").json for folder in ("out", "fresh")
    )
    assert resumed | {"folder": ""} == fresh | {"folder": ""}
    assert resumed["masked"] + resumed["sdc_safe"] + resumed["sdc_critical"] == 3000 * 12
    assert cli("campaign", "report", "out", "fresh", "--report", "r.html", "--csv", "r.csv").code == 0
    assert (Path("r.html").read_text().count("<img"), Path("r.csv").read_text().count("\n")) == (2, 6001)
    Path("c.toml").write_text("seed = 1\n" + text)
    np.savez("data.npz", x=INPUTS[:5])
    assert "another data and config" in cli("campaign", "run", "c.toml", "-o", "out").err


@pytest.mark.parametrize("data", ["data.npz", "data.py:rows"])
def test_samples_come_from_every_class_whatever_the_batch_size(cli, data):
    graph = Graph()
    onnx.save(graph.model(graph.MatMul(graph.input("n", 5), np.eye(5, dtype=np.float32))), "model.onnx")
    np.savez("data.npz", x=np.eye(5, dtype=np.float32).repeat(20, 0))
    Path("data.py").write_text("import numpy as np\ndef rows():\n    yield from np.split(np.load('data.npz')['x'], 25)")
    keys = {"model": "model.onnx", "data": data, "samples": 10, "faults": [WEIGHTS | {"count": 1, "bits": 0}]}
    for size in (1, 3):
        run_campaign(keys | {"batch_size": size}, f"out{size}", workers=1)
        assert recorded(f"out{size}", {"id": 0})[1].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_a_folder_moves_with_its_inputs(cli, config, monkeypatch):
    config(cnn())
    for folder in ("project", "bulk"):
        Path(folder).mkdir()
    Path("model.onnx").rename("project/model.onnx")
    Path("data.npz").rename("bulk/data.npz")
    Path("project/data").symlink_to(Path("bulk").resolve())
    Path("alias").symlink_to("project")
    text = 'model = "model.onnx"\ndata = "data/data.npz"\nsamples = 5\n[[faults]]\nkind = "weight"\ncount = 3\n'
    Path("project/c.toml").write_text(text)
    run_campaign("alias/c.toml", "project/runs/out", workers=1)
    assert Path.cwd().name.encode() not in Path("project/runs/out/campaign.sqlite").read_bytes()
    shutil.move("project", "bulk/moved")
    assert replay_fault("bulk/moved/runs/out", 2).as_recorded

    shutil.move("bulk/moved/runs/out", "apart")
    assert "--config" in cli("campaign", "replay", "apart", 2).err
    assert replay_fault("apart", 2, "bulk/moved/c.toml").as_recorded
    run_campaign("bulk/moved/c.toml", "apart")
    monkeypatch.chdir("apart")
    assert replay_fault(".", 2).as_recorded


def test_a_campaign_of_version_1_ends_on_its_first_samples_and_can_then_be_moved(cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/08decc0", "old")
    result = run_campaign("old/campaign.toml", "old/interrupted", workers=1)
    assert result.rows == Campaign.load("old/finished").rows
    Path("old").rename("new")
    assert query("new/interrupted", "PRAGMA user_version") == [{"user_version": 3}]
    assert replay_fault("new/interrupted", 13).as_recorded
    assert "uses the first 20 samples" in cli("campaign", "report", "new/interrupted").out


@pytest.mark.parametrize("opens", ["before", "during"])
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_reader_neither_stops_a_run_nor_costs_it_results(config, opens, in_transaction):
    keys = config(cnn(), WEIGHTS | {"count": 600})
    Path("out").mkdir()
    with closing(sqlite3.connect("out/campaign.sqlite")) as reader:

        def read(stage="Injecting", *_):
            if stage == "Injecting" and not reader.in_transaction:
                reader.execute("BEGIN" if in_transaction else "SELECT 1")
                reader.execute("SELECT * FROM sqlite_master").fetchall()

        if opens == "before":
            reader.execute("SELECT * FROM sqlite_master").fetchall()
        rows = run_campaign(keys, "out", workers=1, progress=read).rows
        assert run_campaign(keys, "out", workers=1).rows == rows
    assert (len(rows), Campaign.load("out").rows) == (600, rows)


def test_a_lock_stops_only_a_run_that_has_something_to_write(cli, config, monkeypatch):
    monkeypatch.setattr("faqonnx.campaign.store._LOCK_SECONDS", 0.05)
    keys = config(cnn(), WEIGHTS)
    rows = run_campaign(keys, "out", workers=1).rows
    with closing(sqlite3.connect("out/campaign.sqlite", isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM results")
        assert run_campaign(keys, "out", workers=1).rows == rows
        reader.executescript("DELETE FROM results WHERE fault > 99; BEGIN; SELECT * FROM results")
        with pytest.raises(InputError, match=r"locked.*close any other program"):
            run_campaign(keys, "out", workers=1)
    assert run_campaign(keys, "out", workers=1).rows == rows


@pytest.mark.parametrize("number", [120, 1 << 63, 10**30, -(10**30)])
def test_a_fault_that_does_not_exist_is_refused(cli, config, number):
    run_campaign(config(cnn(), WEIGHTS), "out", workers=1)
    result = cli("campaign", "replay", "out", "--", number)
    assert (result.code, "from 0 to 119" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        (WEIGHTS | {"cuont": 3}, "faults.1.cuont is unknown"),
        (WEIGHTS | {"layers": "fc*"}, "faults.1.layers"),
        (WEIGHTS | {"head": "nothing"}, "faults.1.head"),
        (WEIGHTS | {"bits": [8]}, "faults.1.bits"),
        (WEIGHTS | {"confidence": 0.9}, "count; precision; or confidence and margin"),
        (TILES | {"ber": [20]}, "faults.1.ber"),
        (TILES | {"device": "agx-orin"}, "one of ber, device"),
        ({"kind": "feature", "position": [0, 99, 0]}, "faults.1.position"),
        ({"kind": "cosmic"}, "faults.1.kind"),
    ],
)
def test_a_wrong_config_is_refused_before_any_work(config, faults, cause):
    with pytest.raises(InputError, match=cause):
        run_campaign(config(cnn(), faults), "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("key", ["metric", "label_numbering", "mask_255"])
def test_an_option_that_no_figure_of_a_campaign_depends_on_is_no_key(config, key):
    with pytest.raises(InputError, match=f"{key} is unknown.*tokenizer.*nms_iou"):
        run_campaign(config(cnn(), WEIGHTS, **{key: "void"}), "out")


def test_the_head_is_the_layers_that_a_tensor_depends_on(config):
    assert {row["layer"] for row in run_campaign(config(float_cnn(), WEIGHTS | {"head": "Relu1_out"}), "out").rows} == {
        "stem"
    }


def test_the_papers_sample_size():
    assert (sample_size(10**9, 0.98, 0.05), sample_size(1000, 0.95, 0.05)) == (542, 278)


@pytest.mark.parametrize(("shape", "rows"), [((64, 16, 10), 64), ((16, 32, 20), 32)])
def test_a_share_of_the_tiles_is_hit_in_the_same_places(shape, rows):
    random = np.random.default_rng(0)
    mask = tile_mask(shape, 0, random.permutation(1024).reshape(32, 32), 0.4, 0.1, random)
    tiles = mask.reshape(rows // 32, 32, -1, 32).transpose(0, 2, 1, 3).reshape(-1, 1024)
    hit = tiles[tiles.any(1)]
    assert (len(tiles), len(hit), hit[0].sum()) == (10, 4, 102)
    assert (hit == hit[0]).all()
