"""What each method stands for: where statistics come from, which layers are refitted, and how scales are searched."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from faqonnx.conversion.options import Method
from faqonnx.conversion.original import Original

if TYPE_CHECKING:
    from faqonnx.conversion.statistics.sources import Statistics

ScaleSearch = Literal["none", "quick", "thorough"]


@dataclass(frozen=True)
class Plan:
    """A method's choices for one model. Without `statistics`, each weight goes to its nearest code, as in the FAQ paper."""

    method: Method
    statistics: "Statistics | None" = None
    refits_on_tokens: bool = False  # a transformer's matrix products, on every position
    refits_on_windows: bool = False  # any other layer, on a sample of its output positions
    scale_search: ScaleSearch = "none"  # for layers that are not refitted

    @classmethod
    def of(cls, original: Original, method: Method) -> "Plan":
        if method == "nearest":
            return cls(method)
        statistics = original.data_statistics if method == "calibrated" else original.made_up_statistics
        # --no-reorder promises that a conversion without data changes nothing but the weights, so it also turns the
        # search off. Unknown faults still need one, since only smaller scales allow for them.
        search: ScaleSearch = "quick" if original.options.unknown_rate else "none"
        return cls(
            method,
            statistics,
            refits_on_tokens=original.is_transformer and statistics.prior.runs,
            refits_on_windows=method == "calibrated",
            scale_search="thorough" if original.options.reorder and not original.is_transformer else search,
        )

    @property
    def refits(self) -> bool:
        return self.refits_on_tokens or self.refits_on_windows

    def has_measured(self, layer: str) -> bool:
        """Whether the statistics cover the layer's input."""
        return self.statistics is not None and layer in self.statistics.prior.measured
