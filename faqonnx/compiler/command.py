"""Running the user's compiler."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from faqonnx.base.errors import InputError, blame
from faqonnx.chip.compiled import CompiledImage
from faqonnx.graph.model import Model

DEFAULT_TIMEOUT = 600  # seconds
_SHOWN_BYTES = 2000  # of the end of a failed compiler's output
_REMEDY = "Give a command such as 'compiler {model} -o {image}'."

_LEAST_SECRET = 6  # characters; to hide shorter words would garble a compiler's output


class CompilerError(InputError):
    """The compiler made no image of a model."""


def split_command(command: str) -> list[str]:
    """Split a command as a shell does, but keep the backslashes of a Windows path.

    Outside Windows, one before a space or a quote still escapes it.
    """
    literal = r"\\" if os.name == "nt" else r"\\(?![\s'\"])"
    with blame("Cannot read --compile", _REMEDY, ValueError):
        return [word.replace("\0", "\\") for word in shlex.split(re.sub(literal, "\0", command))]


@dataclass(frozen=True)
class Compiler:
    """A command line in which {model} and {image} stand for files. No shell runs it.

    It may hold a licence key or a token, so no message or file repeats it.
    """

    command: str = field(repr=False)
    section: str | None
    timeout: float  # seconds

    def __post_init__(self) -> None:
        if not 0 < self.timeout < 1e9:
            raise InputError(f"--timeout {self.timeout:g} is no time. Give the seconds that one compilation may take.")
        if "{model}" not in self.command or "{image}" not in self.command:
            raise InputError(f"--compile needs both {{model}} and {{image}}. {_REMEDY}")
        if re.match(r"\w+=", split_command(self.command)[0]):
            raise InputError("--compile begins by setting a variable, but no shell runs it. Set it for faqonnx itself.")

    def compile(self, model: Model) -> CompiledImage:
        """The image's name ends in .bin, unless the command gives it a suffix of its own, as in {image}.hex."""
        with tempfile.TemporaryDirectory(prefix="faqonnx-") as folder:
            source, image, log = (Path(folder, name) for name in ("model.onnx", f"image{self.suffix}", "output.txt"))
            files = {"{model}": source, "{image}": image}
            Model.load(model).save(source)  # a copy, since a saved model reads its data from the new file
            words = split_command(self.command.replace("{image}" + self.suffix, "{image}"))
            problem = self._run([re.sub("{model}|{image}", lambda at: str(files[at[0]]), word) for word in words], log)
            if problem or not image.is_file():
                output = _without_arguments(log.read_bytes().decode(errors="replace"), words)[-_SHOWN_BYTES:].strip()
                raise CompilerError(
                    f"The compiler {problem or 'wrote no file at {image}'}. Its output: {output or 'none'}"
                )
            compiled = CompiledImage.load(image, self.section)
        compiled.require_section(self.section)
        return replace(compiled, rebuilt=compiled)

    @property
    def suffix(self) -> str:
        given = re.search(r"{image}(\.\w+)", self.command)
        return given[1] if given else ".bin"

    def _run(self, arguments: list[str], log: Path) -> str:
        """Return what went wrong, if anything. No process that the compiler started outlives this."""
        with log.open("wb") as output, blame(f"Cannot start the compiler {arguments[0]}", _REMEDY, OSError):
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            return f"failed with exit code {process.returncode}" if process.wait(self.timeout) else ""
        except subprocess.TimeoutExpired:
            return f"had not finished after {self.timeout:g} seconds (--timeout)"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
            process.wait()


def _without_arguments(output: str, words: list[str]) -> str:
    """Hide the command's arguments in what the compiler printed, but for the names of options and of files."""
    parts = {part for word in words[1:] for part in (word, *re.split(r"[=\s]", word))}
    for part in sorted(parts, key=len, reverse=True):
        if (
            len(part) >= _LEAST_SECRET
            and not re.fullmatch(r"--[a-z-]+|.*{(model|image)}", part)
            and not os.access(part, os.F_OK)
        ):
            output = output.replace(part, "***")
    return output
