"""Mistakes that a user can mend. Any other exception is a bug of ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(Exception):
    """Bad input or usage. The message names the cause and the remedy."""


class UnusableCellError(InputError):
    """A cell of this chip can hold no value of the allowed range."""


@contextmanager
def blame(problem: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn exceptions of these kinds, which a library raises on a user's input, into an InputError.

    Its message is `problem`, the library's own words in brackets, and `remedy`.
    """
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise InputError(f"{problem} ({' '.join(cause.split()).rstrip('.')}). {remedy}") from error


def listing(names: Sequence[object], most: int = 6) -> str:
    """Join names for a message, and count those beyond the first `most`."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def require_extra(module: str, extra: str) -> None:
    """Tell the user which extra of faqonnx to install, if this optional module is missing."""
    if find_spec(module) is None:
        raise InputError(f'This needs {module}, which is not installed. Run: pip install "faqonnx[{extra}]"')
