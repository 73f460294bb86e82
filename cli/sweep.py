from typing import Any

import click

import faqonnx
from faqonnx.base.text import split_list

from . import options
from .output import call_and_present


def fault_rates(text: str) -> list[float]:
    return [float(rate[:-1]) / 100 if rate.endswith("%") else float(rate) for rate in split_list(text)]


@click.command()
@options.model
@options.judging()
@options.calibration_data
@click.option(
    "--rates",
    type=fault_rates,
    default="0.001,0.01,0.04,0.1,0.2",
    show_default=True,
    metavar="R,R",
    help="Fault rates.",
)
@click.option("--seeds", default=5, show_default=True, help="Random chips for each rate.")
@click.option(
    "--max-drop", default=1.0, show_default=True, help="Find the highest rate that loses at most so many points."
)
@options.hardware(protect="first,last")
@options.buffer(default=256)
@options.unknown_faults
@options.conversion
@options.workers
@options.reports
@options.as_json
def sweep(**settings: Any) -> None:
    """Measure accuracy against fault rate, for each method.

    Each runs with and without protected layers.
    """
    call_and_present(faqonnx.sweep, **settings)
