"""Whether a fault map, with the mapping that goes with it, can bear a verdict."""

from faqonnx.chip.chip import Chip
from faqonnx.release.checks import Check


def check_faultmap(chip: Chip) -> list[Check]:
    """Return an undecided check for each thing that is not known of the chip."""
    faultmap, checks = chip.faultmap, []
    if faultmap.imported and chip.mapping.assumed:
        problem = (
            f"{faultmap.name} is a map of real hardware, and no mapping says where the weights lie in it. Give --mapping,"
            f" even if it is {chip.mapping.name}; `faqonnx mapping learn` finds a compiler's"
        )
        figure = f"{chip.mapping.name} is assumed"
        checks.append(Check("mapping stated", False, figure, "stated for a real chip", undecided=True, problem=problem))
    if problem := faultmap.untested_problem:
        figure = f"{' and '.join(faultmap.untested)} not shown"
        checks.append(
            Check("values tested", False, figure, "zeros and ones in every bit", undecided=True, problem=problem)
        )
    return checks
