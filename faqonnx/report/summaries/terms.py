"""What the words in a report mean, for a reader who has not seen the manual."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faqonnx.evaluation.figure import Figure

_MEANINGS = {
    "Stuck bit": "A bit of the chip's weight memory that always reads 0, or always 1, whatever was written to it.",
    "Fault rate": "The share of the bits in a chip's weight memory that are stuck.",
    "Buffer": "The chip's weight memory, as rows and columns of bytes.",
    "Mapping": "The rule by which the accelerator lays a model's weights out in its memory.",
    "Original": "The model before conversion, on a chip without faults. It is also called the reference.",
    "Protected": "A protected layer is kept in fault-free memory, where no stuck bit reaches it.",
    "Read back": "A weight reads back if the chip returns the value that was written, in spite of its stuck bits.",
    "Recorded": "A converted model records the chip, mapping, protected layers and contents that it was made with."
    " The gate compares them with those at hand. The codes in brackets are their fingerprints.",
    "Met a fault": "A weight meets a fault if any of the bits that hold it is stuck.",
    "Faulty": "The number of a layer's weights that are held in a stuck bit or more.",
    "Start": "The place in the buffer at which a layer's bytes begin.",
    "Changed": "The weights to which conversion gave a new value. Healthy ones change too, to make up for faulty ones.",
    "Error": "How far the weights that the chip reads are from the original ones, as a share of their size"
    " (root mean square, RMS).",
    "Harm": "The error of the outputs, in power over their own, if this layer alone is faulty and is converted without"
    " data. It is measured on made-up inputs.",
    "Probes": "Made-up inputs, used when there is no data. They are a guide, and no measure of accuracy.",
    "Held back": "Samples that were kept out of the calibration, so that they can judge it.",
    "Pinned": "A pinned layer's channels cannot be reordered to suit the stuck bits.",
    "95% interval": "The samples are only some of all possible inputs. The true figure lies in this range, with 95%"
    " confidence.",
    "Confidence": "A limit counts as met only if the figure meets it with this confidence, given the number of samples.",
    "Undecided": "Neither a pass nor a failure: the data does not show that the limits are met, most often because"
    " there are too few samples. Do not ship on it.",
    "Yield": "The share of all chips that were shown to meet every limit.",
    "Artifact": "The model as converted for one chip. It is written only for a chip that may ship.",
    "No conversion": "The original model, loaded on the faulty chip as it is.",
    "Nearest": "The method that rounds each weight alone to the nearest value that its stuck bits allow. It is that"
    " of the paper on fault-aware quantization (FAQ).",
    "Balanced": "The method that lets a layer's healthy weights make up for the errors of its faulty ones. It needs"
    " no data.",
    "Calibrated": "The method that does as balanced does, but fits each layer to the original's outputs on samples.",
    "Outcome": "What one injected fault did to one sample.",
    "Masked": "The outputs are the same as without the fault.",
    "SDC": "Silent data corruption: the outputs are wrong, and nothing signals it.",
    "SDC-safe": "The outputs differ from the fault-free ones, but not critically.",
    "NaN": "Not a number. An output with NaN always counts as critical.",
    "MRAD": "Mean relative accuracy degradation: how far a fault moves the accuracy, in percent of the fault-free"
    " accuracy, averaged over the faults. Without labels, the fault-free predictions count as right.",
    "95% range": "The faults are only some of all possible ones. The true figure lies in this range, with 95%"
    " confidence.",
    "Bit": "The place of a bit in its value. Bit 0 counts least.",
    "BER": "Block error rate: the share of a layer's tiles that run on the faulty part of the GPU.",
    "NER": "Neuron error rate: the share of the values in a faulty tile that have the bit flipped.",
    "Flip rate": "The share of a feature map's values that have the bit flipped.",
    "Group": "One [[faults]] table of the campaign's file, by its number and kind. A weight fault hits a stored weight,"
    " a feature fault a layer's output, and a tile fault blocks of that output.",
}
_TASKS = {
    "classify": "the model picks a class",
    "segment": "the model gives each pixel a class",
    "detect": "the model finds objects, as boxes",
    "language": "the model predicts a text's next token",
    "embed": "the model turns its input into a vector",
    "regress": "the model's outputs are plain numbers",
}
_CRITICAL = {
    "classify": "the class changes",
    "segment": "over 1% of the pixels change class",
    "detect": "a box is lost, is added or changes class",
    "language": "a next token changes",
    "embed": "the cosine with the fault-free embedding is under 0.99",
    "regress": "the error is over a tenth of the output",
}


def terms(*names: str) -> dict[str, str]:
    return {name: _MEANINGS[name] for name in names}


def method_terms(methods: Iterable[str | None]) -> dict[str, str]:
    """Return the meanings of those of these words that name a method."""
    names = ("No conversion" if method == "none" else (method or "").capitalize() for method in methods)
    return terms(*(name for name in names if name in _MEANINGS))


def figure_terms(figures: Iterable["Figure"]) -> dict[str, str]:
    """A figure is listed under both of its names, if it has two."""
    return {
        each.label + ("" if each.title.lower() == each.label.lower() else f" ({each.title})"): each.meaning
        for each in figures
    }


def task_in_words(task: str) -> str:
    return f"{task}: {_TASKS[task]}" if task in _TASKS else task


def critical_in_words(task: str, *, has_classes: bool) -> str:
    """Return the clause that says when a campaign calls an outcome critical."""
    return f"{_CRITICAL.get(task, 'the answer changes')}, or an output is NaN" if has_classes else "an output is NaN"
