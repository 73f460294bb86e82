"""Text files, streams of token ids, and the inputs that are filled in."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from builders import Graph
from decoders import WORDS, decoder, export, text, token_ids, tokenizer

import faqonnx
from faqonnx import Dataset, InputError
from faqonnx.data import text as text_module
from faqonnx.data.digest import data_digest
from faqonnx.data.signature import Signature
from faqonnx.graph.model import Model


def read(model, data, **options):
    batches = list(Dataset.load(data, **options).batches(Signature.of(Model.load(model))))
    return {name: np.concatenate([batch.inputs[name] for batch in batches]) for name in batches[0].inputs}


def test_every_form_of_the_same_tokens_gives_the_same_samples(tmp_path):
    ids = token_ids(1000)
    model, path = export(tmp_path, ids=ids)
    windows, signature = ids[:992].reshape(-1, 32), Signature.of(Model.load(model))
    np.save(tmp_path / "flat.npy", ids.astype(np.uint16))
    np.savez(tmp_path / "rows.npz", input_ids=windows)
    complete = {
        "input_ids": windows,
        "attention_mask": np.ones_like(windows),
        "position_ids": np.tile(np.arange(32), (31, 1)),
        "past_key_values.0.key": np.zeros((31, 4, 0, 16), np.float32),
    }
    expected = Dataset.load(complete)
    streams = [Dataset.load(data, context=32) for data in (path, tmp_path / "flat.npy", lambda: np.array_split(ids, 7))]
    for dataset in (*streams, Dataset.load(tmp_path / "rows.npz"), Dataset.load(windows)):
        assert data_digest(dataset.batches(signature)) == data_digest(expected.batches(signature))
        drawn = [each.sample(signature, 20, 1 << 20, 4) for each in (dataset, expected)]
        assert data_digest(drawn[0]) == data_digest(drawn[1])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, encoding, newline):
    """This tokenizer marks the start of a text, as Llama's does."""
    letters = "▁w\n0123456789"
    settings = json.loads(tokenizer()) | {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "pre_tokenizer": None,
        "model": {"type": "BPE", "vocab": {each: at for at, each in enumerate([*letters, "▁w"])}, "merges": ["▁ w"]},
    }
    model, path = export(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    content = text(token_ids(300))
    path.write_text(content, encoding, newline=newline)
    monkeypatch.setattr(text_module, "_PIECE", 100)
    expected = [(letters + "+").index(each) for each in (" " + content).replace(" w", "+").replace(" ", "▁")]
    found = read(model, path, context=10)["input_ids"].ravel()
    assert found.tolist() == expected[: len(expected) // 10 * 10]


def test_memory_does_not_grow_with_the_text(tmp_path):
    model, path = export(tmp_path)
    signature, peaks = Signature.of(Model.load(model)), []
    for repeats in (30, 300):
        path.write_text(text(token_ids(1024)) * repeats)
        tracemalloc.start()
        assert Dataset.load(path).measure(signature).samples == 4 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_encoder_gets_special_tokens_around_each_sample(tmp_path):
    graph = Graph()
    ids, types, _ = (
        graph.input("n", 6, dtype=np.int32, name=name) for name in ("words", "token_type_ids", "attention_mask")
    )
    summed = graph.Add(graph.Gather(graph.floats(WORDS, 8), ids), graph.Gather(graph.floats(2, 8), types))
    encoder = graph.model(graph.LayerNormalization(summed, np.ones(8, np.float32)))
    model, path = export(tmp_path, encoder, ids=range(10, 19), special=True)
    inputs = read(model, path)
    assert inputs["words"].tolist() == [[1, 10, 11, 12, 13, 2], [1, 14, 15, 16, 17, 2]]
    assert inputs["attention_mask"].all() and not inputs["token_type_ids"].any()
    result = faqonnx.evaluate(model, path, reference=model)
    assert result.task == "embed" and any("last 1 token" in note for note in result.notes)


def test_positions_skip_padding_and_follow_a_given_cache():
    ids = np.array([[0, 0, 5, 6]])
    assert read(decoder(), {"input_ids": ids, "attention_mask": ids > 0})["position_ids"].tolist() == [[0, 0, 0, 1]]
    inputs = read(decoder(), {"input_ids": ids, "past_key_values.0.key": np.ones((1, 4, 3, 16), np.float32)})
    assert inputs["position_ids"].tolist() == [[3, 4, 5, 6]] and inputs["attention_mask"].shape == (1, 7)


def test_the_tokenizer_is_found_above_the_model_or_where_it_is_given(tmp_path):
    model, path = export(tmp_path / "export", ids=[4, 5, 6])
    for folder in ("export/onnx", "far/away"):
        (tmp_path / folder).mkdir(parents=True)
        onnx.save(decoder(), tmp_path / folder / "model.onnx")
    assert read(tmp_path / "export/onnx/model.onnx", path)["input_ids"].tolist() == [[4, 5, 6]]
    assert read(tmp_path / "far/away/model.onnx", path, tokenizer=model.parent)["input_ids"].tolist() == [[4, 5, 6]]
    with pytest.raises(InputError, match="--tokenizer"):
        read(tmp_path / "far/away/model.onnx", path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("language", ["batch", 3]), ("past_key", ["batch", 4, 128, 16]), ("past_key", [1, "a", "b", "c"])],
)
def test_an_input_that_is_not_identified_is_named(name, shape):
    model = decoder()
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    with pytest.raises(InputError, match=f"{name} .*cannot be filled in"):
        read(model, token_ids(600))


def test_bad_text_and_ids_are_refused(tmp_path):
    model, path = export(tmp_path, order=range(100, 100 + WORDS))
    with pytest.raises(InputError, match=r"vocabulary ends at 47.*own tokenizer"):
        read(model, path)
    with pytest.raises(InputError, match="model's mask is attention_mask"):
        read(model, {"input_ids": np.ones((2, 4), int), "mask": np.ones((2, 4), int)})
    with pytest.raises(InputError, match="exactly 16 tokens"):
        read(decoder(length=16), token_ids(99), context=32)
    with pytest.raises(InputError, match="300 positions"):
        read(model, path, context=301)
    for content, problem in ((b"", "no samples"), ("w1 w2".encode("utf-16-le"), "UTF-8"), (b"w1 \xe9", "UTF-8")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=problem):
            read(model, path)
    (tmp_path / "tokenizer.json").write_text("[]")
    with pytest.raises(InputError, match="Cannot read the tokenizer"):
        read(model, path)
