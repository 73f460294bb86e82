"""Which bits of one chip's weight memory are stuck, and at what."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.arrays import StoredArray, open_npz
from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike, check_output, written_whole
from faqonnx.base.results import Result
from faqonnx.base.weight import Array
from faqonnx.chip.written import MAX_WORD_BYTES, Written

FORMAT_VERSION = 1
MAX_BYTES = 1 << 28
MAX_NAME = 1024
MAX_VOLTS = 20


@dataclass(frozen=True, eq=False)
class FaultMap(Result):
    """The stuck bits of one chip's weight buffer, as two uint8 masks of the shape [rows, columns].

    If bit b is set in an entry of `stuck0`, then bit b of that byte always reads 0. `stuck1` says the same of 1.
    """

    stuck0: Array
    stuck1: Array
    chip_id: str | None = None
    path: Path | None = field(default=None, repr=False)
    voltage: float | None = None  # in volts, at which the chip was tested
    cell_bits: int | None = None  # set for a crossbar, where each byte is one cell and its low bits are the level
    joined: tuple[str, ...] = field(default=(), repr=False)  # the digests of maps of which this one has every fault
    written: Written | None = field(default=None, repr=False)  # what the test wrote, if the map was imported

    def __post_init__(self) -> None:
        source = str(self.path or "The fault map")
        _check_masks(source, self.stuck0, self.stuck1)
        if len(self.chip_id or "") > MAX_NAME:
            raise InputError(f"The chip's name has over {MAX_NAME} letters. Give a shorter one.")
        if self.voltage is not None and not 0 < self.voltage <= MAX_VOLTS:
            raise InputError(f"{source} has a voltage of {self.voltage:g}. Give it in volts, such as 0.75.")
        if self.cell_bits not in (None, 1, 2, 3, 4):
            raise InputError(f"{source} has cells of {self.cell_bits} bits. Give 1 to 4.")
        both = self.stuck0 & self.stuck1
        if both.any():
            row, column = np.unravel_index(np.argmax(both > 0), both.shape)
            raise InputError(
                f"{source} has bits stuck at both 0 and 1, the first being bit {int(both[row, column]).bit_length() - 1}"
                f" of row {row}, column {column}. No value is safe in such a bit: check the map, or retest the chip."
            )

    @staticmethod
    def healthy(shape: tuple[int, int]) -> "FaultMap":
        """Return the map of a buffer without faults."""
        return FaultMap(*np.zeros((2, *shape), np.uint8))

    @classmethod
    def load(cls, source: "FaultMap | PathLike") -> "FaultMap":
        """Read a fault map from an .npz file. A FaultMap is returned as it is."""
        if isinstance(source, FaultMap):
            return source
        path = Path(source)
        arrays = open_npz(path)
        if "version" in arrays and (version := _scalar(arrays["version"], "version")) != str(FORMAT_VERSION):
            raise InputError(f"{path} is a fault map of format version {version}. Upgrade faqonnx to read it.")
        if not {"stuck0", "stuck1"} <= arrays.keys():
            found = listing(list(arrays)) or "no arrays"
            raise InputError(f"{path} is not a fault map: it holds {found}. Save the masks as stuck0 and stuck1.")
        _check_masks(str(path), arrays["stuck0"], arrays["stuck1"])
        chip_id = _scalar(arrays["chip_id"], "chip_id") if "chip_id" in arrays else None
        with blame(f"Cannot read the voltage or cell_bits of {path}", "Save each as one number.", ValueError):
            voltage = round(float(_scalar(arrays["voltage"], "voltage")), 6) if "voltage" in arrays else None
            cell_bits = int(_scalar(arrays["cell_bits"], "cell_bits")) if "cell_bits" in arrays else None
        written = _written(arrays["written"]) if "written" in arrays else None
        return cls(arrays["stuck0"].read(), arrays["stuck1"].read(), chip_id, path, voltage, cell_bits, written=written)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the fault map as an .npz file. An existing file is replaced only with `force`."""
        check_output(path, force=force)
        arrays = {"stuck0": self.stuck0, "stuck1": self.stuck1, "version": np.array(FORMAT_VERSION)}
        optional = {"chip_id": self.chip_id, "voltage": self.voltage, "cell_bits": self.cell_bits}
        arrays |= {name: np.array(value) for name, value in optional.items() if value}
        if self.written:
            arrays["written"] = self.written.masks
        with written_whole(path) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @property
    def name(self) -> str:
        return self.chip_id or (self.path.stem if self.path else "chip")

    @property
    def imported(self) -> bool:
        """Whether the map is known to come from a tester's log, and so to be of real hardware."""
        return self.written is not None

    @property
    def untested(self) -> list[str]:
        """Which of "zeros" and "ones" an imported map's tests are not known to have written to every bit."""
        return self.written.missing(self.cell_bits or 8) if self.written else []

    @property
    def untested_problem(self) -> str:
        """A clause that says which faults the map may lack and what to do, or nothing if both values were tested."""
        if not self.untested:
            return ""
        stuck_at, tested = {"zeros": ("1", "zeros"), "ones": ("0", "ones")}.get(
            "".join(self.untested), ("0 or 1", "both")
        )
        return (
            f"the test of {self.name} is not known to have written {' and '.join(self.untested)} to every bit, so bits"
            f" stuck at {stuck_at} may be unseen. Join a retest with the opposite pattern by `faqonnx faultmap merge`. If"
            f" they were tested or cannot fail, state that with --tested {tested} on `faultmap import` or `faultmap merge`"
        )

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.stuck0.shape
        return rows, columns

    @property
    def stuck_bits(self) -> int:
        return int(np.bitwise_count(self.stuck0 | self.stuck1).sum())

    @property
    def stuck_by_bit(self) -> list[list[int]]:
        """The number of bytes in which each bit is stuck, indexed as [stuck value][bit]."""
        return [[int(np.count_nonzero(mask & 1 << bit)) for bit in range(8)] for mask in (self.stuck0, self.stuck1)]

    @property
    def rate(self) -> float:
        """The share of the buffer's bits that are stuck, or of a crossbar's cells."""
        if self.cell_bits:
            return int(np.count_nonzero(self.stuck0 | self.stuck1)) / self.stuck0.size
        return self.stuck_bits / (8 * self.stuck0.size)

    @property
    def digest(self) -> str:
        """The SHA-256 of the shape and the masks. It does not depend on the file's name or compression."""
        digest = hashlib.sha256("{}x{}".format(*self.shape).encode())
        digest.update(self.stuck0.tobytes())
        digest.update(self.stuck1.tobytes())
        return digest.hexdigest()

    def json_keys(self) -> dict[str, Any]:
        rows, columns = self.shape
        return {"chip": self.name, "rows": rows, "columns": columns, "sha256": self.digest} | self.named(
            "stuck_bits", "stuck_by_bit", "rate", "voltage", "cell_bits", "imported", "untested"
        )


def check_buffer(rows: int, columns: int) -> None:
    """Refuse a buffer that is empty or too large."""
    if rows < 1 or columns < 1 or rows * columns > MAX_BYTES:
        raise InputError(
            f"A buffer of {rows} x {columns} bytes is out of range. Give at least one row and one column,"
            f" and at most {MAX_BYTES >> 20} MiB in all."
        )


def _check_masks(source: str, stuck0: Array | StoredArray, stuck1: Array | StoredArray) -> None:
    for name, mask in (("stuck0", stuck0), ("stuck1", stuck1)):
        if mask.dtype != np.uint8 or len(mask.shape) != 2:
            raise InputError(
                f"{source}: {name} is {mask.dtype} {list(mask.shape)}. Save it as uint8 [rows, columns],"
                " one mask of eight bits for each byte of the buffer."
            )
    if stuck0.shape != stuck1.shape:
        shapes = f"stuck0 is {list(stuck0.shape)} but stuck1 is {list(stuck1.shape)}"
        raise InputError(f"{source}: {shapes}. Give both the shape of the buffer.")
    check_buffer(*stuck0.shape)


def _written(array: StoredArray) -> Written:
    if (
        array.dtype != np.uint8
        or len(array.shape) != 2
        or array.shape[0] != 2
        or not 0 < array.shape[1] <= MAX_WORD_BYTES
    ):
        raise InputError(f"{array.path}: `written` is not uint8 [2, bytes of a word]. Import the log again.")
    return Written(array.read())


def _scalar(array: StoredArray, name: str) -> str:
    if array.size != 1 or array.dtype.itemsize > 4 * MAX_NAME:
        raise InputError(f"{array.path}: {name} is not one short value. Save it as one string or number.")
    value = array.read().item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
