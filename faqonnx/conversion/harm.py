"""How much each layer harms the outputs on one chip, and which layers to keep in a small fault-free memory."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from faqonnx.base.errors import InputError, UnusableCellError
from faqonnx.base.progress import Progress, silent
from faqonnx.base.selection import literal_pattern
from faqonnx.base.weight import Array
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.plan import Plan
from faqonnx.conversion.original import Original
from faqonnx.conversion.widening import widened_for
from faqonnx.graph.weights.rewrite import write_codes

_BUDGET = re.compile(r"(\d+(?:\.\d+)?) *(%|b|bytes?|[kmg]i?b?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """The size of the fault-free memory: in bytes, or as a share of the bytes of all the weights."""

    amount: float
    is_share: bool

    @classmethod
    def parse(cls, text: str | int) -> "Budget":
        """kB counts in thousands, and KiB or K in units of 1,024."""
        match = _BUDGET.fullmatch(str(text).strip())
        unit = (match[2] or "b").lower() if match else ""
        if not match or (unit == "%" and float(match[1]) >= 100):
            raise InputError(
                f"--protect-budget {text} will not do. Give bytes, as in 4096 or 64KiB, or a share under 100%."
            )
        if unit == "%":
            return cls(float(match[1]) / 100, is_share=True)
        step = 1000 if unit[1:] == "b" else 1024
        return cls(float(match[1]) * step ** "bkmg".index(unit[0]), is_share=False)

    def of(self, weight_bytes: int) -> int:
        """Return the budget in bytes, for a model whose weights take so many."""
        return int(self.amount * (weight_bytes if self.is_share else 1))


def spend(budget: Budget | None, original: Original, chip: Chip, progress: Progress = silent) -> Chip:
    """Return the chip with further layers protected while they fit the budget, those with the most harm per byte first.

    Layers that are protected already are paid for first.
    """
    if budget is None:
        return chip
    weights = original.network.weights
    placed, room = PlacedModel.of(weights, chip), budget.of(original.source_bytes)
    left = room - placed.protected_bytes
    if left < 0:
        raise InputError(f"The protected layers take {room - left:,} bytes, more than --protect-budget's {room:,}.")
    sizes = {weight.name: weight.bytes for weight in weights if weight.name in placed and weight.bytes <= left}
    harms, names = measure_harm(original, chip, set(sizes), progress), []
    for name in sorted(harms, key=lambda name: -harms[name] / sizes[name]):
        if harms[name] and sizes[name] <= left:
            names.append(name)
            left -= sizes[name]
    return replace(chip, protect=(*chip.protect, *map(literal_pattern, names)))


def measure_harm(original: Original, chip: Chip, names: set[str], progress: Progress = silent) -> dict[str, float]:
    """Return, for each of these layers, the power of the outputs' error over that of the outputs if it alone is faulty.

    The layer is converted without data first, since that mends some layers far better than others. Such harms about add up.
    """
    from faqonnx.conversion.methods.rounding import choose
    from faqonnx.conversion.transforms import TRANSFORMS
    from faqonnx.evaluation.tasks.task import is_numeric
    from faqonnx.evaluation.variation import relative_error
    from faqonnx.runtime.stretches import run_model

    original = widened_for(original, PlacedModel.of(original.network.weights, chip), "balanced")
    if (reference := original.reference) is None:
        raise InputError(
            "The harm of each layer is measured by running the model, which fails on made-up inputs. Give data."
        )
    cells = dict(PlacedModel.of(original.network.weights, chip, original.options.unknown_rate).cells)
    harms = {name: 0.0 for name in cells if name in names}
    for name in list(cells):
        try:
            cells[name].require_usable()
        except UnusableCellError:
            del cells[name]
            harms |= {name: math.inf} if name in harms else {}
    draft = Draft(original, original.copy_network(), cells, Plan.of(original, "balanced"), fixed_scales=set(cells))
    for transform in TRANSFORMS:
        transform(draft)
    for layer in (layer for layer in draft.network.layers if layer.name in draft.pending):
        write_codes({layer: draft.codes(layer)})

    def outputs(changed: dict[str, Array]) -> list[tuple[Array, ...]]:
        """Each numeric output's batches, with these layers' codes changed."""
        batches = run_model(draft.network.model, reference.feeds, lambda layer: changed.get(layer.name), caches=False)
        return [output for output in zip(*batches, strict=True) if is_numeric(output[0])]

    expected, faulty = outputs({}), {name for name, each in cells.items() if name in harms and each.faulty}
    for done, layer in enumerate(layer for layer in draft.network.layers if layer.name in faulty):
        progress("Measuring each layer's harm", done, len(faulty))
        codes = choose(draft, layer, layer.codes(), cells[layer.name].for_rounding(layer.codes())).codes
        harms[layer.name] = float(np.mean(list(map(relative_error, outputs({layer.name: codes}), expected))))
    return harms
