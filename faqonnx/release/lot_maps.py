"""Finding a lot's chips among its fault maps. A chip may have several: at different voltages, or from retests."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.generate import merge_faultmaps
from faqonnx.release.identity import identity
from faqonnx.release.lot import ChipResult, file_stem

Source = FaultMap | PathLike


class _Test(NamedTuple):
    """What is kept of one fault map while the lot is sorted. Its masks are read again when the chip's turn comes."""

    source: Source
    row: ChipResult
    has_id: bool = False
    is_joined: bool = False
    identity: str = ""


@dataclass(frozen=True)
class TestedChip:
    """A chip's row as far as it is known before converting, and its maps."""

    row: ChipResult
    sources: list[Source]
    voltages: list[float]
    is_joined: bool = False  # whether its artifact is made for a map that joins several
    identity: str = ""  # of all that its maps record, and not only of their faults

    @property
    def files(self) -> list[Path]:
        paths = (source.path if isinstance(source, FaultMap) else Path(source) for source in self.sources)
        return [path for path in paths if path]

    def maps(self) -> list[FaultMap]:
        return [FaultMap.load(source) for source in self.sources]


def find_chips(faultmaps: Sequence[Source]) -> list[TestedChip]:
    """A folder stands for the .npz files in it and in its folders, in the same order on every system."""
    groups: dict[object, list[_Test]] = defaultdict(list)
    for place, source in enumerate(_expand(faultmaps)):
        try:
            faultmap = FaultMap.load(source)
        except InputError as error:
            groups[place].append(_Test(source, ChipResult(Path(str(source)).stem, str(source), error=str(error))))
            continue
        row = ChipResult(
            faultmap.name, str(faultmap.path or ""), faultmap.digest, faultmap.rate, voltage=faultmap.voltage
        )
        recorded = identity(faultmap.name, replace(faultmap, path=None))
        test = _Test(source, row, bool(faultmap.chip_id), bool(faultmap.joined), recorded)
        groups[file_stem(row.chip).casefold()].append(test)
    # An unreadable map that is named after a chip may be that chip's, with faults that its artifact would then miss.
    for key, (broken, *_) in list(groups.items()):
        if not broken.row.error:
            continue
        owners = [name for name in groups if isinstance(name, str) and _is_named_after(broken.row.chip, name)]
        if owner := max(owners, key=len, default=""):
            groups[owner] += groups.pop(key)
    return [_as_chip(tests) for tests in groups.values()]


def cumulative(maps: Sequence[FaultMap]) -> list[FaultMap]:
    """Return a map for each of a chip's voltages, the highest first, with the faults of all higher voltages as well.

    A bit that fails one way at one voltage and the other way at a higher one rules the lower voltage out, and all below.
    """
    if len(maps) == 1:
        return list(maps)
    joined: list[FaultMap] = []
    for voltage in sorted({each.voltage or 0 for each in maps}, reverse=True):
        try:
            found = merge_faultmaps([*joined[-1:], *(each for each in maps if (each.voltage or 0) == voltage)])
        except InputError:
            if not joined or len({(each.shape, each.cell_bits) for each in maps}) > 1:
                raise
            break
        joined.append(replace(found, chip_id=maps[0].name))
    return joined


def _is_named_after(stem: str, chip: str) -> bool:
    """Whether a file's name is the chip's, perhaps followed by a voltage or the number of a retest."""
    return bool(re.fullmatch(rf"{re.escape(chip)}([._-]\d+([.p]\d+)?m?v?)?", file_stem(stem).casefold()))


def _as_chip(tests: list[_Test]) -> TestedChip:
    """Names that only some file systems tell apart count as the same."""
    (first, *others), rows = tests, [test.row for test in tests]
    voltages = sorted({row.voltage for row in rows if row.voltage})
    if not others:
        return TestedChip(replace(first.row, voltage=None), [first.source], voltages, first.is_joined, first.identity)
    if error := next((row.error for row in rows if row.error), None):
        row = ChipResult(first.row.chip, "; ".join(row.faultmap for row in rows), error=error)
        return TestedChip(row, [test.source for test in tests], voltages)
    # Maps of one name and one voltage are retests only if they lie side by side: each wafer's folder may have its die1.
    places = {(row.voltage, Path(row.faultmap).parent) for row in rows}
    are_retests = all(test.has_id for test in tests) and len(places) == len({row.voltage for row in rows})
    both = f"{first.row.faultmap or first.row.chip} and {others[0].row.faultmap or others[0].row.chip}"
    if len({row.chip for row in rows}) > 1 or not (are_retests or len(voltages) == len(tests)):
        raise InputError(
            f"Two chips are named {first.row.chip}: {both}. Give each a name of its own: `faultmap merge MAP --chip-id NAME"
            " -o NEW` renames a map. If they are retests of one chip, join them in the same way."
        )
    if voltages and not all(row.voltage for row in rows):
        unmarked = next(row for row in rows if not row.voltage)
        raise InputError(
            f"{unmarked.faultmap or 'A map'} has no voltage, though other maps of {first.row.chip} do. Import it with --voltage."
        )
    digest = settings_digest(sorted([row.voltage or 0, row.faultmap_sha256] for row in rows))
    row = ChipResult(
        first.row.chip, "; ".join(row.faultmap for row in rows), digest, max(row.rate or 0 for row in rows)
    )
    recorded = settings_digest([test.identity for test in tests])
    return TestedChip(row, [test.source for test in tests], voltages, is_joined=True, identity=recorded)


def _expand(faultmaps: Sequence[Source]) -> list[Source]:
    sources: list[Source] = []
    for source in [faultmaps] if isinstance(faultmaps, str | Path) else faultmaps:
        if isinstance(source, FaultMap):
            sources.append(source)
        elif Path(source).is_dir():
            found = {path.relative_to(source).parts: path for path in Path(source).rglob("*.[nN][pP][zZ]")}
            sources += [found[parts] for parts in sorted(found) if not any(part.startswith(".") for part in parts)]
        elif not Path(source).name.startswith("._"):  # macOS puts one beside each file on a foreign disk
            sources.append(source)
    if not sources:
        raise InputError("There are no chips. Give fault maps, or a folder of them.")
    return sources
