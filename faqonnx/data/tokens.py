"""The inputs of a model that reads tokens, and filling in those that follow from the tokens alone.

An input is identified by its name, its type and its rank together. One that is not identified is never filled in.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import ValueInfoProto, helper

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.lookups import vocabulary_size
from faqonnx.graph.scope import Scope, attribute

Role = Literal["mask", "positions", "zeros", "cache", "has past"]

# Each kind of input: the pattern of its names, its ranks and its kinds of number.
_COMPANIONS: list[tuple[Role, str, tuple[int, ...], str]] = [
    ("mask", r"(attention|attn|input)_masks?|mask", (2,), "iubf"),
    ("positions", r"(position|pos)_ids|positions|cache_position|input_pos", (1, 2), "iu"),
    ("zeros", r"token_type_ids|segment_ids|type_ids", (2,), "iu"),
    ("has past", r"use_cache_branch", (0, 1), "b"),
    ("zeros", r"(num_)?logits_to_keep", (0, 1), "iu"),  # to transformers, 0 means all
]
_CACHE = re.compile(r"past|present|cache|(^|[._])kv([._\d]|$)", re.IGNORECASE)
_STATE = re.compile(r"conv|ssm|recurrent", re.IGNORECASE)  # a cache of a fixed size, which starts as zeros
_PAST_AXIS = re.compile(r"past|seq|len", re.IGNORECASE)
_IDS_NAMES = ("input_ids", "token_ids", "tokens", "input_tokens")


@dataclass(frozen=True)
class Companion:
    """An input that follows from the token ids. Its shape has "samples", "tokens" or "past" for those axes."""

    role: Role
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class TokenInputs:
    """Which input takes the token ids [samples, tokens], and which others can be made from them."""

    ids: str
    batch: int | None  # these two are None unless the model fixes them
    length: int | None
    vocabulary: int | None  # None if the embedding table was not found
    longest: int | None  # the rows of the table that the position ids look up
    scores_tokens: bool  # an output seems to have a score for every word at every position, and so is large
    companions: dict[str, Companion]
    cache_outputs: tuple[str, ...]
    folders: tuple[Path, ...]  # where the model's tokenizer may lie

    @classmethod
    def find(cls, scope: Scope) -> "TokenInputs | None":
        """None unless exactly one input is token ids."""
        candidates = [
            value
            for value in scope.input_values
            if _dtype(value).kind in "iu" and len(_dims(value)) == 2 and not _by_name(value)
        ]
        found = [value for value in candidates if _stem(value.name) in _IDS_NAMES] or [
            value for value in candidates if vocabulary_size(scope, value.name)
        ]
        if len(found) != 1:
            return None
        ids, path = found[0], scope.model.path
        batch, length = (size if isinstance(size, int) else None for size in _dims(ids))
        companions = {
            value.name: companion
            for value in scope.input_values
            if (companion := _by_name(value) or _cache(scope, value, ids))
        }
        vocabulary = vocabulary_size(scope, ids.name)
        tables = (vocabulary_size(scope, name) for name, each in companions.items() if each.role == "positions")
        has_cache = any(each.role == "cache" for each in companions.values())
        caches = [
            value.name
            for place, value in enumerate(scope.graph.output)
            if "logit" not in value.name.lower()
            and len(scope.graph.output) > 1
            and (_CACHE.search(value.name) or (place and has_cache and len(_dims(value)) >= 4))
        ]
        return cls(
            ids=ids.name,
            batch=batch,
            length=length,
            vocabulary=vocabulary,
            longest=next(filter(None, tables), None),
            scores_tokens=has_cache or any(_scores_tokens(value, vocabulary) for value in scope.graph.output),
            companions=companions,
            cache_outputs=tuple(caches if len(caches) < len(scope.graph.output) else ()),
            folders=(path.absolute().parent, path.absolute().parent.parent) if path else (),
        )

    @property
    def mask(self) -> str | None:
        return next((name for name, each in self.companions.items() if each.role == "mask"), None)

    @property
    def has_rows(self) -> bool:
        """Whether every input has the samples on its first axis, so that batches can be split and joined."""
        return all(each.shape[:1] == ("samples",) for each in self.companions.values())

    @property
    def carried(self) -> dict[str, str]:
        """For each cache among the outputs, the input that takes it in the next step. Empty unless they pair up."""
        pasts = [name for name, each in self.companions.items() if each.role == "cache"]
        if len(pasts) != len(self.cache_outputs):
            return {}
        return dict(zip(sorted(self.cache_outputs, key=_cache_key), sorted(pasts, key=_cache_key), strict=True))

    def can_switch_to_cache(self, inputs: Mapping[str, Array]) -> bool:
        """Whether this is a merged decoder whose branch with a cache can take over from these inputs' first tokens."""
        switches = [name for name, each in self.companions.items() if each.role == "has past"]
        return bool(switches and self.carried) and not self.length and not self._past(inputs)

    def step(self, inputs: Mapping[str, Array], start: int, end: int, caches: Mapping[str, Array]) -> dict[str, Array]:
        """Return the inputs for the tokens from `start` to `end`, given the `caches` of the tokens before them."""
        feeds = dict(inputs) | dict(caches) | {self.ids: inputs[self.ids][:, start:end]}
        for name, each in self.companions.items():
            if each.role == "has past":
                feeds[name] = np.full_like(inputs[name], start > 0)
            elif "tokens" in each.shape:
                feeds[name] = inputs[name][..., 0 if each.role == "mask" else start : end]
        return {name: np.asarray(array, order="C") for name, array in feeds.items()}

    def require_known(self, ids: Array, source: str) -> None:
        if self.vocabulary and ids.size and ids.max() >= self.vocabulary:
            raise InputError(
                f"{source} has the token id {ids.max()}, but the model's vocabulary ends at {self.vocabulary - 1}."
                " Use the model's own tokenizer."
            )

    def completed(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """Return the given inputs, and each companion that they lack."""
        samples, tokens = given[self.ids].shape
        past = self._past(given)
        mask = given.get(self.mask or "", np.ones((samples, past + tokens), bool))
        sizes: dict[int | str, int] = {"samples": samples, "tokens": tokens, "past": past}

        def made(each: Companion) -> Array:
            if each.role == "mask":
                return mask.astype(each.dtype)
            if each.role == "positions" and len(each.shape) == 1:
                return np.arange(past, past + tokens, dtype=each.dtype)
            if each.role == "positions":  # padding takes no position
                return np.asarray(np.maximum((mask != 0).cumsum(1) - 1, 0)[:, -tokens:], each.dtype, order="C")
            shape = [sizes[size] if isinstance(size, str) else size for size in each.shape]
            return np.full(shape, each.role == "has past" and past > 0, each.dtype)

        return dict(given) | {name: made(each) for name, each in self.companions.items() if name not in given}

    def _past(self, given: Mapping[str, Array]) -> int:
        """The number of tokens in the given caches."""
        lengths = (
            given[name].shape[each.shape.index("past")]
            for name, each in self.companions.items()
            if name in given and "past" in each.shape
        )
        return next(lengths, 0)


def _cache_key(name: str) -> list[str]:
    """What `past_key_values.3.key` and `present.3.key` have in common. Caches with equal keys keep the graph's order."""
    return re.findall(r"\d+|encoder|decoder|key|value", name.lower().replace("key_values", ""))


def _by_name(value: ValueInfoProto) -> Companion | None:
    dims, dtype = _dims(value), _dtype(value)
    for role, names, ranks, kinds in _COMPANIONS:
        if re.fullmatch(names, _stem(value.name)) and len(dims) in ranks and dtype.kind in kinds:
            per_token = len(dims) == 2 or role == "positions"
            return Companion(role, dtype, ("samples", "tokens")[-len(dims) :] if per_token else (1,) * len(dims))
    return None


def _cache(scope: Scope, value: ValueInfoProto, ids: ValueInfoProto) -> Companion | None:
    """A cache can be filled in only if its length is open, and all its other axes are known."""
    shape, batch = _dims(value), _dims(ids)[0]
    if not _CACHE.search(value.name) or len(shape) < 3 or _dtype(value).kind not in "fViu":
        return None
    is_pair = len(shape) == 5 and shape[0] == 2  # the keys and the values in one tensor
    if isinstance(shape[is_pair], str) or shape[is_pair] == batch:
        shape[is_pair] = "samples"
    open_axes = [axis for axis, size in enumerate(shape) if isinstance(size, str) and size != "samples"]
    named = [axis for axis in open_axes if _PAST_AXIS.search(str(shape[axis]))]
    past = named if len(named) == 1 else open_axes if len(open_axes) == 1 else [len(shape) - 2]
    if past[0] not in open_axes and (open_axes or not _STATE.search(value.name)):
        return None
    heads = _heads(scope, value.name) if len(open_axes) > 1 else {}
    for axis in open_axes:
        if (size := "past" if axis == past[0] else heads.get(axis - len(shape))) is None:
            return None
        shape[axis] = size
    return Companion("cache", _dtype(value), tuple(shape))


def _heads(scope: Scope, cache: str) -> dict[int, int]:
    """The number of heads and their size, by their axes from the end, as the attention that reads the cache has them."""
    for use in scope.users(cache):
        if (node := use.node) is None or not node.op_type.endswith("Attention"):
            continue
        queries = attribute(node, "num_heads") or attribute(node, "q_num_heads")
        keys = attribute(node, "kv_num_heads") or queries
        if queries and (width := _width(use.scope, node.input[0])):
            packed = not node.input[1]  # the queries, keys and values in one tensor
            per_element = 2 if attribute(node, "kv_cache_bit_width") == 4 else 1
            return {-3: keys, -1: width // (queries + 2 * keys * packed) // per_element}
    return {}


def _width(scope: Scope, name: str) -> int | None:
    """The last axis of a tensor, from its declaration or from the matrix product that it comes from."""
    declared = next((_dims(value) for value in scope.graph.value_info if value.name == name), [])
    if declared and isinstance(declared[-1], int):
        return declared[-1]
    if (node := scope.producer(name)) is None or not node.input:
        return None
    if node.op_type == "MatMulNBits":
        return int(attribute(node, "N"))
    if node.op_type == "MatMul":
        source = scope.producer(node.input[1])
        is_dequantized = source is not None and source.op_type == "DequantizeLinear"
        weights = scope.tensor(source.input[0] if source is not None and is_dequantized else node.input[1])
        return None if weights is None else int(weights.dims[-1])
    if node.op_type in ("Add", "RotaryEmbedding", "Cast", "QuantizeLinear", "DequantizeLinear"):
        return _width(scope, node.input[0])
    return None


def _scores_tokens(output: ValueInfoProto, vocabulary: int | None) -> bool:
    dims = _dims(output)
    if len(dims) == 3 and isinstance(dims[2], int):
        return vocabulary is not None and dims[2] >= 0.9 * vocabulary
    return len(dims) in (0, 3) and "logit" in output.name.lower()


def _stem(name: str) -> str:
    """Exporters add to the names: `serving_default_input_ids:0`, `input_ids.1`."""
    return re.sub(r"^serving_default_|[:.]\d+$", "", name.lower())


def _dims(value: ValueInfoProto) -> list[int | str]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _dtype(value: ValueInfoProto) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
