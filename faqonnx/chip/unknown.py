"""Faults that a conversion did not know of: those that the tester missed, and those that come with age."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from faqonnx.base.errors import InputError
from faqonnx.base.options import Options
from faqonnx.chip.chip import Chip
from faqonnx.chip.generate import generate_faultmap

_USUAL_DRAWS, _MOST_DRAWS = 5, 1000


@dataclass(frozen=True)
class UnknownFaults(Options):
    """`unknown_rate` is the share of the bits, or of a crossbar's cells, that are stuck besides those of the fault map.

    They are drawn `draws` times. The draws depend on `unknown_seed` and on the map, so each chip has its own.
    """

    unknown_rate: float = 0.0
    draws: int | None = None
    unknown_seed: int = 0

    def __post_init__(self) -> None:
        if (
            not 0 <= self.unknown_rate <= 1
            or not (self.draws is None or 0 < self.draws <= _MOST_DRAWS)
            or self.unknown_seed < 0
        ):
            raise InputError(
                f"Give --unknown-rate as a share from 0 to 1 (0.001 is 0.1%), 1 to {_MOST_DRAWS} draws, and a seed from 0 up."
            )
        if (self.draws or self.unknown_seed) and not self.unknown_rate:
            raise InputError(
                "--draws and --unknown-seed are for unknown faults, but there are none. Add --unknown-rate."
            )

    @property
    def count(self) -> int:
        return (self.draws or _USUAL_DRAWS) if self.unknown_rate else 0

    @property
    def notes(self) -> list[str]:
        note = (
            f"Besides the known faults, a further {self.unknown_rate * 100:g}% are stuck. The figures are those of the worst"
            f" of {self.count} draws of them."
        )
        return [note] if self.count else []

    def chips(self, chip: Chip) -> Iterator[Chip]:
        """Yield the chip as it may really be, or just the chip itself if nothing is unknown."""
        known, (rows, columns) = chip.faultmap, chip.faultmap.shape
        if not self.count:
            yield chip
        for draw in range(self.count):
            seed = (self.unknown_seed * _MOST_DRAWS + draw) << 64 | int(known.digest[:16], 16)
            more = generate_faultmap(
                self.unknown_rate, seed, rows=rows, columns=columns, cell_bits=chip.mapping.cell_bits
            )
            healthy = ~(known.stuck0 | known.stuck1)
            masks = {"stuck0": known.stuck0 | more.stuck0 & healthy, "stuck1": known.stuck1 | more.stuck1 & healthy}
            yield replace(chip, actual=replace(known, **masks))  # type: ignore[arg-type]
