"""Finding a lot's chips among its fault maps. A chip may have several: at different voltages, or from retests."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.generate import merge_faultmaps
from faqonnx.release.lot_records import ChipResult, file_stem

Source = FaultMap | PathLike


@dataclass(frozen=True)
class TestedChip:
    """A chip's row as far as it is known before converting, and its maps. Their masks are read when its turn comes."""

    row: ChipResult
    sources: list[Source]
    voltages: tuple[float, ...] = ()
    digest: str = ""  # of all that its maps record, and not only of their faults
    is_joined: bool = False  # whether its artifact is made for a map that joins several
    has_id: bool = False  # whether its maps name it, and not only their files

    @property
    def files(self) -> list[Path]:
        paths = (source.path if isinstance(source, FaultMap) else Path(source) for source in self.sources)
        return [path for path in paths if path]

    def maps(self) -> list[FaultMap]:
        return [FaultMap.load(source) for source in self.sources]


def find_chips(faultmaps: Sequence[Source]) -> list[TestedChip]:
    """A folder stands for the .npz files in it and in its folders, in the same order on every system."""
    groups: dict[int | str, list[TestedChip]] = defaultdict(list)
    for place, test in enumerate(map(_read, _expand(faultmaps))):
        groups[place if test.row.error else file_stem(test.row.chip).casefold()].append(test)
    # An unreadable map that is named after a chip may be that chip's, with faults that its artifact would then miss.
    for key, (broken, *_) in list(groups.items()):
        owners = (name for name in groups if isinstance(name, str) and _is_named_after(broken.row.chip, name))
        if broken.row.error and (owner := max(owners, key=len, default="")):
            groups[owner] += groups.pop(key)
    return [_join(tests) for tests in groups.values()]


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


def _read(source: Source) -> TestedChip:
    """Take one map for a chip of its own."""
    try:
        faultmap = FaultMap.load(source)
    except InputError as error:
        return TestedChip(ChipResult(Path(str(source)).stem, str(source), error=str(error)), [source])
    row = ChipResult(faultmap.name, str(faultmap.path or ""), faultmap.digest, faultmap.rate)
    others = [
        getattr(faultmap, each.name) for each in fields(FaultMap) if each.name not in ("stuck0", "stuck1", "path")
    ]
    digest = settings_digest([faultmap.name, faultmap.digest, others])
    voltages = (faultmap.voltage,) if faultmap.voltage else ()
    return TestedChip(row, [source], voltages, digest, bool(faultmap.joined), bool(faultmap.chip_id))


def _join(tests: list[TestedChip]) -> TestedChip:
    """Make one chip of the maps of one name. Names that only some file systems tell apart count as the same."""
    (first, *others), rows = tests, [test.row for test in tests]
    if not others:
        return first
    sources, names = [test.sources[0] for test in tests], "; ".join(row.faultmap for row in rows)
    voltages = tuple(sorted({voltage for test in tests for voltage in test.voltages}))
    if error := next((row.error for row in rows if row.error), None):
        return TestedChip(ChipResult(first.row.chip, names, error=error), sources, voltages)
    # Maps of one name and one voltage are retests only if they lie side by side: each wafer's folder may have its die1.
    places = {(test.voltages, Path(test.row.faultmap).parent) for test in tests}
    are_retests = all(test.has_id for test in tests) and len(places) == len({test.voltages for test in tests})
    both = f"{first.row.faultmap or first.row.chip} and {others[0].row.faultmap or others[0].row.chip}"
    if len({row.chip for row in rows}) > 1 or not (are_retests or len(voltages) == len(tests)):
        raise InputError(
            f"Two chips are named {first.row.chip}: {both}. Give each a name of its own: `faultmap merge MAP --chip-id NAME"
            " -o NEW` renames a map. If they are retests of one chip, join them in the same way."
        )
    if voltages and (unmarked := next((test.row for test in tests if not test.voltages), None)):
        raise InputError(
            f"{unmarked.faultmap or 'A map'} has no voltage, though other maps of {first.row.chip} do. Import it with --voltage."
        )
    faults = settings_digest(sorted([max(test.voltages, default=0), test.row.faultmap_sha256] for test in tests))
    row = ChipResult(first.row.chip, names, faults, max(row.rate or 0 for row in rows))
    return TestedChip(row, sources, voltages, settings_digest([test.digest for test in tests]), is_joined=True)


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
