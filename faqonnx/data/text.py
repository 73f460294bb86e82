"""Text files and streams of token ids, cut into samples of one length as they are read."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError, blame, listing, require_extra
from faqonnx.base.weight import Array
from faqonnx.data.options import DataOptions
from faqonnx.data.source import Chunk, Notes, Request, Source
from faqonnx.data.tokens import TokenInputs

Special = tuple[list[int], list[int]]  # the ids before and after a text
TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
_CONTEXT = 256
_PIECE = 1 << 15  # the characters that are tokenized at a time
_OVERLAP = 64  # characters
# Where a piece may end, the best first. No usual tokenizer joins a word to the space after it.
_ENDS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\w(?=\W)", re.DOTALL), re.compile(r".*", re.DOTALL))


class Tokenizer:
    """A tokenizer.json, without the padding and truncation that it may ask for."""

    def __init__(self, path: Path) -> None:
        require_extra("tokenizers", "text")
        import tokenizers

        with blame(f"Cannot read the tokenizer {path}", "Give the model's tokenizer.json.", Exception):
            settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            self._encoder: Any = getattr(loaded, "compile", lambda: loaded)()  # a step that came with tokenizers 1.0
        self.path = path

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        with blame(f"{self.path} cannot tokenize the text", "Give the model's tokenizer.json.", Exception):
            return list(self._encoder.encode(text, add_special_tokens=special).ids)

    def special_tokens(self, text: str) -> Special:
        """The ids that it puts before and after a text, such as [CLS] and [SEP]."""
        plain, whole = self.encode(text), self.encode(text, special=True)
        start = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), 0)
        return whole[:start], whole[start + len(plain) :]

    def stream(self, pieces: Iterable[str]) -> Iterator[Array]:
        """Each piece is tokenized after the end of the one before it, since some tokenizers mark a text's start."""
        before = ""
        for piece in pieces:
            known, ids = self.encode(before), self.encode(before + piece)
            yield np.array(ids[len(known) :] if ids[: len(known)] == known else self.encode(piece), np.int64)
            before = piece[-_OVERLAP:]


def sample_length(tokens: TokenInputs, context: int | None) -> int:
    """Return the number of tokens in a sample. `context` is the one that the user gave, if any."""
    fixed, longest = tokens.length, tokens.longest
    if context and fixed not in (None, context):
        raise InputError(f"The model takes exactly {fixed} tokens, not {context}. Leave out --context.")
    if context and longest and context > longest:
        raise InputError(f"The model has {longest} positions, fewer than --context {context}. Give fewer.")
    return fixed or context or min(_CONTEXT, longest or _CONTEXT)


def cut(
    stream: Iterable[Array], request: Request, length: int, source: str, notes: Notes, special: Special = ([], [])
) -> Iterator[Chunk]:
    """Cut a stream of ids into samples that do not overlap. Each has the `special` ids around its part of the stream."""
    tokens, (before, after) = request.signature.tokens, special
    assert tokens
    step, rest, count = length - len(before) - len(after), np.zeros(0, np.int64), 0
    if step < 1:
        raise InputError(f"{length} tokens leave no room beside the special ones. Give a larger --context.")

    def framed(rows: Array) -> Chunk:
        start, end = (np.tile(np.array(ids, np.int64), (len(rows), 1)) for ids in (before, after))
        return Chunk({tokens.ids: np.hstack([start, rows, end])})

    for ids in stream:
        rest = np.concatenate([rest, ids.astype(np.int64)])
        while len(rest) >= request.size * step:
            yield framed(rest[: request.size * step].reshape(request.size, step))
            rest, count = rest[request.size * step :], count + request.size
    whole, left = divmod(len(rest), step)
    if whole:
        yield framed(rest[: whole * step].reshape(whole, step))
    if left and count + whole:
        notes.add(f"The last {left:,} tokens of {source} fill no sample of {length}, and are left out.")
    elif left and tokens.length:
        raise InputError(f"{source} has {left} tokens, and the model takes {length}. Give more text.")
    elif left:
        yield framed(rest[None])


def open_text(path: Path, options: DataOptions) -> Source:
    notes, load = Notes(), cache(Tokenizer)

    def chunks(request: Request) -> Iterator[Chunk]:
        if (tokens := request.signature.tokens) is None:
            raise InputError(
                f"{path} is text, but the model takes {listing(request.signature.inputs)}, and no one of those is token"
                " ids [samples, tokens]. Give the inputs as arrays, or from a script."
            )
        tokenizer, length = load(_find_tokenizer(options, tokens)), sample_length(tokens, options.context)
        notes.add(f"{path} is cut into samples of {length} tokens, with {tokenizer.path}.")
        if (start := next((piece for piece in _pieces(path) if piece.strip()), None)) is not None:
            special = tokenizer.special_tokens(start.strip()[:_OVERLAP])
            yield from cut(tokenizer.stream(_pieces(path)), request, length, str(path), notes, special)

    return Source(str(path), chunks, files=[path], notes=notes, is_text=True)


def _find_tokenizer(options: DataOptions, tokens: TokenInputs) -> Path:
    places = [Path(options.tokenizer)] if options.tokenizer else list(dict.fromkeys(tokens.folders))
    files = [place / "tokenizer.json" if place.is_dir() else place for place in places]
    if (found := next((file for file in files if file.is_file()), None)) is None:
        missing = f"there is no {' or '.join(map(str, files))}" if files else "the model is in no folder"
        raise InputError(f"Text needs the model's tokenizer, but {missing}. Give its tokenizer.json as --tokenizer.")
    return found


def _pieces(path: Path) -> Iterator[str]:
    rest = ""
    with (
        blame(f"Cannot read {path}", "Give plain text, saved as UTF-8.", OSError, UnicodeError),
        path.open(encoding="utf-8-sig") as file,
    ):
        while more := file.read(_PIECE):
            if "\0" in more:
                raise UnicodeError("it has zero bytes")
            text = rest + more
            end = next(found.end() for pattern in _ENDS if (found := pattern.match(text)))
            yield text[:end]
            rest = text[end:]
    yield rest
