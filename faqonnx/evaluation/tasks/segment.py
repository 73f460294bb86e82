"""Segmentation: the first output gives a class for each pixel."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.labels import are_whole_numbers
from faqonnx.evaluation import estimates
from faqonnx.evaluation.class_means import ClassMeans
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure, against_original
from faqonnx.evaluation.tasks.numeric import NumericTask
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs

_WHITE = 255  # in a label: void in VOC and Cityscapes, but the object in a mask that was saved in black and white
_MOST_CLASSES = 1024  # of a model that gives each pixel's class itself
_KEEP_RANGE = ("Resize", "Upsample")  # operators that leave a probability one
_CRITICAL_SHARE = 0.01  # of a picture's pixels
_NEAR_CONSTANT = 0.05
_FAR_MIOU = 0.6  # with the original's masks


class Masks(NamedTuple):
    """Each pixel's class, as [samples, height, width], and the outputs that gave it."""

    masks: Array
    outputs: list[Array]


class Segmentation(NumericTask):
    """A label is a mask [height, width] of class numbers. Pixels below 0 are not judged, nor are those of 255 if void."""

    name = "segment"
    headlines = ("miou",)

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        first = example.first_output
        if first.ndim not in (3, 4):
            raise InputError(
                f"The model's first output is {list(first.shape[1:])} a sample. --task segment needs a class, or scores"
                " for the classes, for each pixel. Give another --task, or your own --metric."
            )
        if first.ndim == 3 and example.options.channels:
            raise InputError(
                "--channels has no effect, since the model's first output has no axis of classes. Leave it out."
            )
        self._axis = None if first.ndim == 3 else _class_axis(example)
        scores = 1 if self._axis is None else first.shape[self._axis]
        self._names_classes = scores == 1 and (first.dtype.kind != "f" or _last_operator(example) == "ArgMax")
        self._classes = _MOST_CLASSES if self._names_classes and first.dtype != np.bool_ else max(scores, 2)
        self._mask_255 = example.options.mask_255
        self._threshold: float | None
        self._threshold, self._guess = (None, "") if scores > 1 or self._names_classes else _threshold(example)
        if self._threshold is not None:
            self.notes.append(f"A pixel is foreground where the model's one score is above {self._threshold:g}.")
        # The class that 255 stands for if it is not void. A model of 3 to 255 classes has none.
        self._white_class = 1 if self._classes == 2 or self._names_classes else _WHITE if scores > _WHITE else None
        if self._mask_255 == "object" and self._white_class is None:
            raise InputError(
                f"--mask-255 object is for a model of two classes, and this one has {scores}. Number the masks as it does."
            )
        if self._mask_255 and example.dataset and example.dataset.labelled and example.batch.labels is None:
            raise InputError(
                f"--mask-255 has no effect, since {self.data_name} has no masks. Add them, or leave it out."
            )

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """The output is a map that ends in a choice of class, or has masks for labels, or has the picture's size and
        more channels than a picture or a flow field has."""
        first, size, labels = example.first_output, example.picture_size, example.batch.labels
        if size is None or first.ndim not in (3, 4) or not _layouts(first.shape[1:], size):
            return False
        if labels is not None:
            return np.ndim(labels[0]) in (2, 3) and np.asarray(labels[0]).dtype.kind in "iub"
        if example.last_operators[:1] in (["Softmax"], ["LogSoftmax"], ["ArgMax"]):
            return True
        return first.ndim == 4 and size in (first.shape[1:3], first.shape[2:]) and first[0].size > 4 * size[0] * size[1]

    def read(self, batch: Batch, outputs: Outputs) -> Masks:
        return Masks(self._masks(outputs), list(outputs.values()))

    def measure(self, batch: Batch, ours: Masks, reference: Masks | None) -> dict[str, Array]:
        measured: dict[str, Array] = {}
        if reference is not None:
            measured |= super().measure(batch, ours.outputs, reference.outputs)
            measured["agreement"] = ((ours.masks == reference.masks) & (ours.masks >= 0)).mean((1, 2))
            measured["against reference"] = self._overlaps(ours.masks, list(reference.masks))
        if batch.labels is not None:
            labels = [self._label_mask(label) for label in batch.labels]
            measured |= self._against_labels("against labels", ours.masks, labels)
            if reference is not None:
                measured |= self._against_labels("reference against labels", reference.masks, labels)
        return measured

    def figures(self, measurements: Measurements) -> list[Figure]:
        figures, by_reference = [], measurements.get("against reference")
        by_labels, guess = self._by_labels(measurements)
        if sides := by_labels or ([] if by_reference is None else [by_reference]):
            truth, label = ("the labelled", "mIoU") if by_labels else ("the original's", "mIoU with the original")
            meaning = (
                f"The overlap of each class's pixels with {truth} ones, over their union, averaged over the classes."
            )
            means, constant = _mean_ious(*sides, all_known=not self._names_classes), _constant_miou(sides[0])
            figures.append(Figure("miou", label, "mIoU", meaning, means.mean(0), constant=constant, guess=guess))
            if len(sides) > 1:
                figures += against_original(figures[0], means.mean(1), means.points_lost(before=1, after=0))
        if by_reference is not None:
            meaning = "The share of pixels that get the same class as from the original."
            agreement, areas = estimates.mean(measurements["agreement"], ends=(0, 1)), by_reference[:, 2].sum(0)
            commonest = areas.max() / max(areas.sum(), 1)
            figures.append(Figure("agreement", "Pixel agreement", "agreement", meaning, agreement, constant=commonest))
        of_masks = [
            replace(each, outputs=(self.judged_outputs[0],), guess=self._guess or each.guess) for each in figures
        ]
        return of_masks + super().figures(measurements)

    def compare(self, measurements: Measurements) -> Comparison:
        overlaps = measurements["against reference"]
        if _is_one_class(overlaps):  # the original finds nothing, so only the scores can be compared
            return replace(super().compare(measurements), is_conclusive=False)
        miou = _mean_iou(overlaps)
        return Comparison(score=miou, is_far=miou < _FAR_MIOU, is_conclusive=True)

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        return np.asarray((self._masks(outputs) != self._masks(fault_free)).mean((1, 2)) > _CRITICAL_SHARE)

    def require_something_to_lose(self, measurements: Measurements) -> None:
        if (overlaps := measurements.get("against reference")) is not None and _is_one_class(overlaps):
            raise InputError(
                f"The original gives every pixel of {self.data_name} the same class, so there is nothing to lose. Check"
                " the preprocessing, and give pictures that show several of its classes."
            )
        for theirs in self._by_labels(measurements)[0][1:]:
            if not _mean_iou(theirs) > _constant_miou(theirs) + _NEAR_CONSTANT:
                raise InputError(
                    f"The original scores an mIoU of {_mean_iou(theirs):.1%} on {self.data_name}, about as much as one"
                    " class everywhere would, so there is nothing to lose. Check the masks' class numbers, --mask-255,"
                    " and the preprocessing with its do_reduce_labels."
                )

    def _against_labels(self, name: str, masks: Array, labels: list[Array]) -> dict[str, Array]:
        """The pixels labelled 255 are counted apart, so that they get one meaning in all of the data."""
        measured = {name: self._overlaps(masks, [np.where(label == _WHITE, -1, label) for label in labels])}
        if self._white_class is not None and self._mask_255 != "void":
            white = [np.where(label == _WHITE, self._white_class, -1) for label in labels]
            measured[f"white {name}"] = self._overlaps(masks, white)
        return measured

    def _by_labels(self, measurements: Measurements) -> tuple[list[Array], str]:
        """The overlaps of the model and then of the original with the labels, as far as there are any, and any guess."""
        names = [name for name in ("against labels", "reference against labels") if name in measurements]
        white = measurements.get("white against labels")
        if white is None or not white.any():
            return [measurements[name] for name in names], ""
        labelled = measurements["against labels"][:, 2].sum(0)
        meaning, guess = self._mask_255 or ("void" if labelled[1:].any() else "object"), ""
        if not self._mask_255 and not (self._names_classes and labelled[2:].any()):  # then it has over two classes
            guess = (
                f"255 in the masks may mark pixels that are not to be judged, or the class {self._white_class}, and was"
                f" guessed to mean {meaning}. Give --mask-255 void or --mask-255 object"
            )
            if (note := f"{guess}.") not in self.notes:
                self.notes.append(note)
        return [measurements[name] + (meaning == "object") * measurements[f"white {name}"] for name in names], guess

    def _masks(self, outputs: Outputs) -> Array:
        """A pixel whose scores hold NaN, or whose class is out of range, gets the class -1, which agrees with none."""
        first = next(iter(outputs.values()))
        scores = first[..., None] if self._axis is None else np.moveaxis(first, self._axis, -1)
        if self._names_classes:
            return np.asarray(np.where((scores >= 0) & (scores < _MOST_CLASSES), scores, -1)[..., 0], np.int16)
        classes = scores.argmax(-1) if self._threshold is None else scores[..., 0] > self._threshold
        return np.asarray(np.where(np.isnan(scores.max(-1)), -1, classes), np.int16)

    def _label_mask(self, label: object) -> Array:
        mask = np.asarray(label)
        mask = mask.squeeze() if mask.ndim == 3 else mask
        if mask.ndim != 2 or not are_whole_numbers(mask):
            raise InputError(
                f"{self.data_name} has labels of {mask.dtype} {list(mask.shape)} a sample. For --task segment, give each"
                " picture a mask [height, width] of class numbers."
            )
        mask = mask.astype(np.int64)
        if (outside := mask[(mask >= self._classes) & (mask != _WHITE)]).size:
            raise InputError(
                f"{self.data_name} has a pixel labelled {outside[0]}, but the model's classes are 0 to {self._classes - 1}."
                f" Number the masks as the model does, and mark pixels that are not to be judged with {_WHITE}."
            )
        return mask

    def _overlaps(self, masks: Array, truths: list[Array]) -> Array:
        """[samples, 3, classes]: the pixels of each class in both masks, in the model's, and in the true one."""
        counts = []
        for mask, truth in zip(masks, truths, strict=True):
            if mask.shape != truth.shape:  # each true pixel is compared with the model's pixel that covers its centre
                sizes = zip(mask.shape, truth.shape, strict=True)
                mask = mask[np.ix_(*((2 * np.arange(true) + 1) * own // (2 * true) for own, true in sizes))]
            judged = truth >= 0
            parts = truth[judged & (mask == truth)], mask[judged & (mask >= 0)], truth[judged]
            counts.append([np.bincount(part, minlength=self._classes) for part in parts])
        return np.array(counts, np.int32)


def _last_operator(example: Example) -> str | None:
    return next((kind for kind in example.last_operators if kind not in _KEEP_RANGE), None)


def _threshold(example: Example) -> tuple[float, str]:
    """Above what a pixel's one score means foreground, and a clause that says so if that is only guessed."""
    if _last_operator(example) in ("Sigmoid", "HardSigmoid"):
        return 0.5, ""
    if example.first_output.min() < 0 or "logit" in next(iter(example.outputs)).lower():
        return 0.0, ""
    return 0.5, (
        "the model's one score for each pixel was only guessed to be a probability. Limit its sqnr_db, give your own"
        " --metric, or export it with a Sigmoid at its end or with its output named logits"
    )


def _layouts(shape: tuple[int, ...], picture: tuple[int, int]) -> list[int]:
    """The axes of a batch on which the classes could be: the others must be the picture, or else a smaller copy of it."""
    maps = {1: shape[-2:], 3: shape[:2]} if len(shape) == 3 else {1: shape}
    exact = [axis for axis, size in maps.items() if size == picture]
    return exact or [
        axis
        for axis, (height, width) in maps.items()
        if min(height, width) > 1 and abs(height * picture[1] - width * picture[0]) <= max(picture)
    ]


def _class_axis(example: Example) -> int:
    if example.options.channels:
        return 1 if example.options.channels == "first" else 3
    shape, size = example.first_output.shape[1:], example.picture_size
    axes = (
        _layouts(shape, size)
        if size
        else [axis for axis, pair in ((1, shape[1:]), (3, shape[:2])) if pair[0] == pair[1]]
    )
    if len(axes) != 1:
        raise InputError(
            f"The model's first output is {list(shape)} a sample, which does not tell where its classes are."
            " Give --channels first or --channels last."
        )
    return axes[0]


def _is_one_class(overlaps: Array) -> bool:
    return bool(np.count_nonzero(overlaps[:, 2].sum(0)) < 2)


def _mean_iou(overlaps: Array) -> float:
    """Over the classes that are in either mask of any sample."""
    both, ours, true = overlaps.sum(0)
    union = ours + true - both
    return float(np.mean(both[union > 0] / union[union > 0])) if union.any() else float("nan")


def _mean_ious(*sides: Array, all_known: bool = True) -> ClassMeans:
    """The mIoU of each of these overlaps with the same true masks. Unless `all_known`, the classes end at the last seen."""
    occurs = np.any([side.any((0, 1)) for side in sides], 0)
    present = [side[:, :, occurs].astype(np.float64) for side in sides]
    classes = len(occurs) if all_known else np.flatnonzero(occurs).max(initial=0) + 1
    return ClassMeans(
        lambda weights: np.array([_mean_iou(np.tensordot(weights, side, 1)[None]) for side in present]),
        sides[0][:, 2, :classes],
    )


def _constant_miou(overlaps: Array) -> float:
    """What the commonest class everywhere would score."""
    areas = overlaps[:, 2].sum(0)
    return float(areas.max() / areas.sum() / np.count_nonzero(areas)) if areas.any() else 0.0
