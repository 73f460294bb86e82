"""The entry point, and the one place that turns errors into exit codes."""

import signal
import sys
import traceback
from importlib import import_module

import click

import faqonnx
from faqonnx.base.errors import InputError

from .gate_files import VerdictFiles
from .output import say

BAD_INPUT, BUG, INTERRUPTED = 2, 3, 130
# Each is the function of that name, in the file of that name.
COMMANDS = (
    *("demo", "convert", "evaluate", "faultmap", "mapping", "quantize", "retrain", "inspect", "gate", "sweep", "fleet"),
    *("campaign", "split", "bottleneck", "harden"),
)


@click.group(
    commands=[getattr(import_module(f".{name}", __package__), name) for name in COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(faqonnx.__version__, prog_name="faqonnx")
def cli() -> None:
    """Keep a quantized ONNX model accurate on a chip with stuck bits in its weight memory."""


def run(arguments: list[str] | None = None) -> int:
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        command = next((word for word in arguments if word in cli.commands), None)
        if command != "gate" or {"-h", "--help"} & set(arguments):
            return cli.main(arguments, "faqonnx", standalone_mode=False) or 0
        files = VerdictFiles.named_in(arguments)
        with files.kept_true():
            return cli.main(arguments, "faqonnx", standalone_mode=False, obj=files) or 0
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except (InputError, OSError, MemoryError) as error:
        say(f"Error: {str(error) or 'Out of memory.'}", error=True)
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        say("Interrupted. No file was left half written.", error=True)
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        say("This is a bug in faqonnx. Please report it, with the lines above.", error=True)
        return BUG


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts of outputs are removed
    sys.exit(run())
