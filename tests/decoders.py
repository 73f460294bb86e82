"""A tiny causal decoder that knows a tiny language, in the forms that exporters give."""

import json

import numpy as np
import onnx
import onnxruntime
from builders import Graph
from onnx import TensorProto, helper
from scipy.special import log_softmax

WORDS, WIDTH = 48, 64


def token_ids(count, seed=0):
    """Each word is mostly followed by the one that is seven further on."""
    random, ids = np.random.default_rng(seed), [3]
    while len(ids) < count:
        ids.append((ids[-1] + 7) % WORDS if random.random() < 0.8 else int(random.integers(WORDS)))
    return np.array(ids)


def text(ids):
    return "".join(f"w{word}" + (" " if place % 9 else "\n") for place, word in enumerate(ids))


def tokenizer(order=range(WORDS), special=False):
    """With `special`, words 1 and 2 are put before and after a text."""
    template = [{"SpecialToken": {"id": "w1", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template.append({"SpecialToken": {"id": "w2", "type_id": 0}})
    tokens = {f"w{word}": {"id": f"w{word}", "ids": [word], "tokens": [f"w{word}"]} for word in (1, 2)}
    pair = [*template, {"Sequence": {"id": "B", "type_id": 1}}]
    framing = {"type": "TemplateProcessing", "single": template, "pair": pair, "special_tokens": tokens}
    vocabulary = {f"w{word}": int(number) for word, number in enumerate(order)}
    return json.dumps(
        {
            "version": "1.0",
            "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": framing if special else None,
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        }
    )


def decoder(form="optimum", causal=True, noise=0.0, classes=WORDS, length="tokens", quantized=True):
    """`form` is "plain" (ids alone), "optimum", "merged", "paired" (keys and values in one tensor) or "genai"."""
    if form == "merged":
        return merged_decoder(causal=causal, noise=noise, classes=classes)
    graph, outputs = Graph(), {}
    ids = graph.input("batch", length, dtype=np.int64, name="input_ids")
    table = graph.random.normal(size=(WORDS, WIDTH))

    def times(x, weights):
        if not quantized:
            return graph.MatMul(x, weights.astype(np.float32))
        scale = np.abs(weights).max() / 127
        return graph.MatMul(x, graph.DequantizeLinear(np.rint(weights / scale).astype(np.int8), np.float32(scale)))

    x = graph.Gather(table.astype(np.float32), ids)
    if form == "optimum":
        positions = graph.input("batch", length, dtype=np.int64, name="position_ids")
        x = graph.Add(x, graph.Gather(graph.floats(300, WIDTH), positions))
    if form != "plain":
        mask = graph.input("batch", "total", dtype=np.int64, name="attention_mask")
    if form == "genai":
        past = [graph.input("batch", 2, "past_length", "kv_dim", name=f"past_key_values.0.{each}") for each in "kv"]
        last = graph.Cast(graph.Sub(graph.ReduceSum(mask, [1], keepdims=0), np.int64(1)), to=TensorProto.INT32)
        total = graph.Cast(graph.Gather(graph.Shape(mask), np.int64(1)), to=TensorProto.INT32)
        packed = times(x, graph.floats(WIDTH, 2 * WIDTH) / 2)
        mixed, *present = graph.GroupQueryAttention(
            packed, "", "", *past, last, total, num_heads=4, kv_num_heads=2, domain="com.microsoft", outputs=3
        )
        outputs = dict(zip(["present.0.key", "present.0.value"], present, strict=True))
    else:
        scores = graph.MatMul(times(x, graph.floats(WIDTH, WIDTH) / 16), graph.Transpose(x, perm=[0, 2, 1]))
        weights = graph.Exp(scores)
        weights = graph.Trilu(weights, upper=0) if causal else weights
        if form != "plain":
            weights = graph.Mul(weights, graph.Unsqueeze(graph.Cast(mask, to=TensorProto.FLOAT), [1]))
            shape = (2, "batch", 4, "seq", 16) if form == "paired" else ("batch", 4, "past_sequence_length", 16)
            cache = graph.input(*shape, name="past_0" if form == "paired" else "past_key_values.0.key")
            spoiled = graph.Add(graph.ReduceSum(cache, keepdims=0), graph.Mul(x, np.float32("nan")))
            outputs = {"present.0.key": spoiled}  # so that a test fails if a cache is ever judged
        mixed = graph.MatMul(graph.Div(weights, graph.ReduceSum(weights, [2])), x)
    head = table[(np.arange(classes) - 7) % WORDS].T / 13 + noise * graph.random.normal(size=(WIDTH, classes))
    outputs = {"logits": times(graph.Add(x, times(mixed, graph.floats(WIDTH, WIDTH) / 4)), head)} | outputs
    graph.nodes += [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
    return graph.model(*outputs)


def merged_decoder(causal=True, noise=0.0, classes=WORDS, ruined="", traced_with_one_token=False):
    """An If chooses between the branches "first" and "cached", whose layers are named as in "cached/head".

    The layer named `ruined` has its weights shuffled. A cached branch that was traced with one token has no causal mask.
    """
    outer = Graph()
    ids = outer.input("batch", "tokens", dtype=np.int64, name="input_ids")
    past = outer.input("batch", 4, "past_sequence_length", 16, name="past_key_values.0.key")
    switch = outer.input(1, dtype=np.bool_, name="use_cache_branch")
    table = outer.random.normal(size=(WORDS, WIDTH))
    x = outer.Gather(table.astype(np.float32), ids, name="embedding")
    head = table[(np.arange(classes) - 7) % WORDS].T / 13
    weights = {"key": outer.floats(WIDTH, WIDTH), "mix": outer.floats(WIDTH, WIDTH) / 4}
    weights["head"] = head + noise * outer.random.normal(size=head.shape)

    def branch(side):
        graph = Graph()

        def layer(name, source):
            values, scale = weights[name], np.abs(weights[name]).max() / 127
            values = graph.random.permutation(values) if f"{side}/{name}" == ruined else values
            codes = graph.DequantizeLinear(np.rint(values / scale).astype(np.int8), np.float32(scale))
            return graph.MatMul(source, codes, name=name)

        cache = graph.Transpose(graph.Reshape(layer("key", x), [0, 0, 4, 16]), perm=[0, 2, 1, 3])
        cache = graph.Concat(past, cache, axis=2) if side == "cached" else cache
        keys = graph.Reshape(graph.Transpose(cache, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        attention = graph.Exp(graph.Div(graph.MatMul(x, graph.Transpose(keys, perm=[0, 2, 1])), np.float32(32)))
        if causal and not (traced_with_one_token and side == "cached"):
            attention = graph.Trilu(attention, graph.Gather(graph.Shape(past), np.int64(2)), upper=0)
        mixed = graph.MatMul(graph.Div(attention, graph.ReduceSum(attention, [2])), keys)
        body = graph.graph(layer("head", graph.Add(x, layer("mix", mixed))), cache)
        return onnx.compose.add_prefix_graph(body, f"{side}/")

    bodies = {"then_branch": branch("cached"), "else_branch": branch("first")}
    outer.nodes.append(helper.make_node("If", [switch], ["logits", "present.0.key"], **bodies))
    return outer.model("logits", "present.0.key")


def export(folder, model=None, ids=None, **settings):
    """Write model.onnx, tokenizer.json and text.txt."""
    folder.mkdir(exist_ok=True, parents=True)
    onnx.save(model or decoder(), folder / "model.onnx")
    (folder / "tokenizer.json").write_text(tokenizer(**settings))
    (folder / "text.txt").write_text(text(token_ids(1000) if ids is None else ids))
    return folder / "model.onnx", folder / "text.txt"


def log_probabilities(model, window):
    """Of each next token but the last, by plain onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {
        "input_ids": window[None],
        "attention_mask": np.ones_like(window)[None],
        "position_ids": np.arange(len(window))[None],
        "use_cache_branch": np.array([False]),
        "past_0": np.zeros((2, 1, 4, 0, 16), np.float32),
        "past_key_values.0.key": np.zeros((1, 4, 0, 16), np.float32),
        "past_key_values.0.k": np.zeros((1, 2, 0, 16), np.float32),
        "past_key_values.0.v": np.zeros((1, 2, 0, 16), np.float32),
    }
    (logits,) = session.run(["logits"], {each.name: feeds[each.name] for each in session.get_inputs()})
    return log_softmax(logits[0, :-1].astype(np.float64), 1)


def perplexity(model, windows):
    losses = [-log_probabilities(model, window)[np.arange(len(window) - 1), window[1:]] for window in windows]
    return np.exp(np.concatenate(losses).mean())
