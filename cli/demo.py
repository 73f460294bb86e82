import click

import faqonnx
from faqonnx.report.document import percent

from . import options
from .output import say, table


@click.command()
@click.option("--rate", default=0.2, show_default=True, help="The share of bits that are stuck.")
@click.option("--seed", default=0, show_default=True, help="Which random chip.")
@options.as_json
def demo(rate: float, seed: int, as_json: bool) -> None:
    """See the main job on a bundled model, offline."""
    result = faqonnx.run_demo(rate, seed)
    if as_json:
        click.echo(result.to_json())
        return
    say(
        f"An int8 CNN of {result.weights:,} weights reads {result.samples} handwritten digits that it was not trained on."
    )
    say(f"The chip has {rate * 100:g}% of the bits in its weight memory stuck.")
    say()
    table(
        [
            ["", "Accuracy"],
            ["On a healthy chip", percent(result.fault_free)],
            ["On this chip, unconverted", percent(result.unconverted)],
            ["On this chip, with the paper's method (nearest)", percent(result.nearest)],
            ["On this chip, with faqonnx (balanced, no data)", percent(result.balanced)],
        ]
    )
    say()
    say("To do the same with your own model:")
    say("  faqonnx faultmap generate --rate 0.04 --seed 0 -o chip.npz")
    say("  faqonnx convert model.onnx --faultmap chip.npz -o model.chip.onnx")
    say("  faqonnx evaluate model.chip.onnx --faultmap chip.npz --data test.npz --reference model.onnx")
    say()
    say("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.")
