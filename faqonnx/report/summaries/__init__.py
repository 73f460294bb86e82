"""What each result says, as a `Document`. The terminal, Markdown and HTML all show that."""

from importlib import import_module

from faqonnx.base.results import Result
from faqonnx.report.document import Document

# A Sweep is described by describe_sweep in sweep.py, and so on; these kinds of result share a file. Summaries are found
# by name, so that no command imports another's libraries.
_SHARED_FILES = {
    **dict.fromkeys(("campaigns", "estimate", "replay"), "campaign"),
    **dict.fromkeys(("quantization", "retraining"), "conversion"),
    **dict.fromkeys(("bottleneck", "cuts", "hardening"), "splitting"),
}


def describe(result: Result) -> Document:
    """A subclass of a result, such as an imported fault map, has that result's summary."""
    kind = next(each for each in type(result).__mro__ if Result in each.__bases__).__name__.lower()
    module = import_module(f"{__name__}.{_SHARED_FILES.get(kind, kind)}")
    document: Document = getattr(module, f"describe_{kind}")(result)
    return document
