"""The options of a conversion. `convert`, `retrain`, `sweep` and `fleet` all take them, and pass them on whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from faqonnx.base.errors import InputError, listing
from faqonnx.base.options import Options
from faqonnx.base.text import split_list

Method = Literal["nearest", "balanced", "calibrated"]
KEEPABLE = ("bias", "scales")


@dataclass(frozen=True)
class ConversionOptions(Options):
    """`reorder` lets channels move. `keep` names what may be neither refitted nor moved: `bias`, `scales`, or both.

    `unknown_rate` is the share of further bits that may be stuck, for which the scales allow.
    """

    reorder: bool = True
    keep: str | Sequence[str] = ()
    unknown_rate: float = 0.0

    def __post_init__(self) -> None:
        # Equal options are to be equal however they were written.
        object.__setattr__(self, "keep", tuple(sorted({part.lower() for part in split_list(self.keep)})))
        if not 0 <= self.unknown_rate <= 1:
            raise InputError("Give --unknown-rate as a share from 0 to 1: 0.001 is 0.1%.")
        if unknown := set(self.keep) - set(KEEPABLE):
            raise InputError(f"--keep {unknown.pop()} is unknown. Give {' or '.join(KEEPABLE)}, or both with a comma.")

    def require_effect(self, method: Method, chosen_by: str = "--method nearest") -> None:
        """Raise InputError if the method would ignore one of these options. `chosen_by` is what the user gave for it."""
        if method == "nearest" and self.given:
            ignored = [f"--{'no-' * (value is False)}{name.replace('_', '-')}" for name, value in self.given.items()]
            raise InputError(
                f"{listing(ignored)} would have no effect with {chosen_by}, which moves no channel and changes no bias or"
                " scale. Leave out one or the other."
            )


def choose_method(method: Method | None, *, has_data: bool, option: str) -> Method:
    """The method that was asked for, or else the best that the data allows. `option` is the one that gives that data."""
    method = method or ("calibrated" if has_data else "balanced")
    if method not in get_args(Method):
        raise InputError(f"There is no method {method}. Choose from {', '.join(get_args(Method))}.")
    if method != "calibrated" and has_data:
        raise InputError(f"The method {method} uses no data. Leave out {option}, or choose calibrated.")
    if method == "calibrated" and not has_data:
        raise InputError(f"The method calibrated needs samples. Give {option}, or choose balanced, which needs none.")
    return method
