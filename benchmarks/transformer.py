"""The cosine of all-MiniLM-L6-v2's sentence embeddings to the fault-free ones, with its embedding tables protected.

pip install huggingface_hub && python benchmarks/transformer.py
"""

import re
from pathlib import Path
from statistics import mean

import numpy as np
from common import english, heading, row
from huggingface_hub import hf_hub_download

import faqonnx
from faqonnx.runtime.session import Session

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CALIBRATION, TEST, SEEDS = 256, 100, range(2)


def sentences() -> list[dict[str, np.ndarray]]:
    vocabulary = Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").splitlines()
    numbers = {piece: number for number, piece in enumerate(vocabulary)}

    def pieces(word: str, mark: str = "") -> list[int]:
        """WordPiece: the longest known start of the word, then the rest."""
        end = next(end for end in range(len(word), 0, -1) if mark + word[:end] in numbers)
        return [numbers[mark + word[:end]], *(pieces(word[end:], "##") if word[end:] else [])]

    words = (["[CLS]", *re.findall(r"\w+|[,.]", sentence.lower()), "[SEP]"] for sentence in english())
    tokens = [np.array([[number for word in sentence for number in pieces(word)]]) for sentence in words]
    return [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in tokens]


def embed(model: faqonnx.Model, batches: list[dict[str, np.ndarray]]) -> np.ndarray:
    session = Session.exact(model)
    pooled = np.concatenate([session.run(batch)[0].mean(1) for batch in batches])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main() -> None:
    model, batches = faqonnx.Model.load(hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")), sentences()
    test, calibration = batches[:TEST], batches[TEST : TEST + CALIBRATION]
    methods = {"nearest": {"method": "nearest"}, "balanced": {}, "calibrated": {"data": lambda: calibration}}
    expected = embed(model, test)
    heading("Rate", *methods)
    for rate in (0.01, 0.04):
        chips = [faqonnx.generate_faultmap(rate, seed) for seed in SEEDS]
        converted = (
            [faqonnx.convert(model, chip, protect="*embeddings*", **options).model for chip in chips]
            for options in methods.values()
        )
        row(
            f"{rate:.0%}",
            *(
                f"{mean(float((embed(each, test) * expected).sum(1).mean()) for each in models):.4f}"
                for models in converted
            ),
        )


if __name__ == "__main__":
    main()
