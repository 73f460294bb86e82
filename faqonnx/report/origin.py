"""Where a report comes from: what it is about, which command made it, and when."""

import re
import shlex
import sys
from datetime import datetime
from pathlib import Path

from faqonnx.report.document import Document, Fact


def report_facts(document: Document) -> list[Fact]:
    """Return the facts of a report that leaves the terminal. The subject replaces any fact of the same name."""
    replaced = {name for name, _ in document.subject}
    facts = [*document.subject, *(fact for fact in document.facts if fact[0] not in replaced)]
    return [(name, value) for name, value in (*facts, ("Command", command()), ("Date", date())) if value]


def command() -> str:
    """Return the command line, quoted for a shell. Another program's arguments are its own, and may hold secrets."""
    is_script = bool(sys.argv) and Path(sys.argv[0]).name in ("faqonnx", "faqonnx.exe")
    if is_script or getattr(sys.modules.get("__main__"), "__package__", None) == "faqonnx_cli":
        return shlex.join(["faqonnx", *_without_compiler(sys.argv[1:])])
    return "none: this report came from the Python API"


def _without_compiler(arguments: list[str]) -> list[str]:
    """Leave out the command that --compile gives, which may hold a licence key or a token."""
    return [
        "..." if before == "--compile" else re.sub(r"(?s)^--compile=.*", "--compile=...", word)
        for before, word in zip(["", *arguments], arguments, strict=False)
    ]


def date() -> str:
    return f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
