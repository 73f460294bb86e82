"""An accelerator's memory layout: a default layout, and rules for the layers that differ."""

import hashlib
import json
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from faqonnx.base.arrays import StoredArray, open_npz
from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike, temporary_file
from faqonnx.base.selection import select_layers
from faqonnx.base.settings import read_toml
from faqonnx.base.weight import Weight, structure_digest
from faqonnx.chip.faultmap import MAX_BYTES
from faqonnx.chip.mapping.crossbar import CrossbarPlacement
from faqonnx.chip.mapping.image_keys import ImageKeys
from faqonnx.chip.mapping.layout import Layout
from faqonnx.chip.mapping.loops import LoopPlacement
from faqonnx.chip.mapping.placement import Placement
from faqonnx.chip.mapping.secded import SecdedPlacement
from faqonnx.chip.mapping.tables import TablePlacement, read_addresses

FORMAT_VERSION = 3  # each only adds keys to the one before
_LAYOUT_KEYS = {each.name for each in fields(Layout)}
_BESIDE_ADDRESSES = {"code", "bits", "symmetric", "protected"}  # the keys that say nothing of where a weight lies
PRESETS = Path(__file__).with_name("presets")


@dataclass(frozen=True)
class Mapping:
    """Where an accelerator puts each weight of a model. `keys` is a mapping file, but for its `image` table.

    Build one with `load` or `from_keys`, which check the keys. In a worker process, `received_files` holds temporary
    copies of the address files.
    """

    name: str
    keys: dict[str, Any]
    path: Path | None = field(default=None, compare=False)
    received_files: dict[str, Path] = field(default_factory=dict, compare=False)
    assumed: bool = field(default=False, compare=False)  # nobody chose it
    image: ImageKeys | None = field(default=None, repr=False)  # no conversion depends on it, so no digest does

    @classmethod
    def load(cls, source: "Mapping | PathLike | None") -> "Mapping":
        """Load a preset by its name, or a TOML file by its path. A Mapping is returned as it is, and None assumes tpu."""
        if source is None:
            return replace(cls.load("tpu"), assumed=True)
        if isinstance(source, Mapping):
            return source
        presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
        if isinstance(source, str) and (name := source.lower()) in presets:
            return cls(name, tomllib.loads(presets[name].read_text()))
        path = Path(source)
        remedy = f"Give a TOML file or one of the presets {', '.join(presets)}."
        mapping = cls.from_keys(path.stem, read_toml(path, "mapping", remedy), path)
        # These two are not checks of `from_keys`, since converted models may record such keys.
        tables = [{"order": Layout().order} | mapping.keys, *mapping.rules]
        if not mapping.rules and not mapping.keys.keys() & _LAYOUT_KEYS:
            raise InputError(f"The mapping {path} is empty. Give at least its `order`, or name a preset.")
        if any(table.get("inputs") == "channels_last" for table in tables) and not any(
            "input" in table.get("order", ()) for table in tables
        ):
            raise InputError(f"Mapping {path}: `inputs` has no effect, since no order names input. Remove it.")
        return mapping

    @classmethod
    def from_keys(cls, name: str, keys: dict[str, Any], path: Path | None = None) -> "Mapping":
        """Check the keys and make a mapping of them. Address files are looked for beside `path`."""
        from faqonnx.chip.mapping.schema import check_keys  # pydantic is slow to import, and presets need no check

        try:
            if isinstance(version := keys.get("version", 1), int) and not 1 <= version <= FORMAT_VERSION:
                raise InputError(f"it has format version {keys['version']}. Upgrade faqonnx to read it.")
            image = check_keys(keys)
            mapping = cls(name, {key: value for key, value in keys.items() if key != "image"}, path, image=image)
            for rule in [{}, *mapping.rules]:
                mapping._layout([rule])
        except InputError as error:
            raise InputError(f"Mapping {path or name}: {error}") from error
        return mapping

    @property
    def rules(self) -> list[dict[str, Any]]:
        return list(self.keys.get("layers", []))

    @property
    def address_files(self) -> list[Path]:
        return [self._address_file(name) for name in self._address_names]

    @property
    def notes(self) -> list[str]:
        """What a result that rests on this mapping must say of it."""
        notes = []
        if self.assumed:
            notes.append(
                "No mapping was given, so the FAQ paper's array (tpu) is assumed. If your compiler lays the weights out"
                " otherwise, this result does not hold on the chip: `faqonnx mapping learn` finds its layout."
            )
        if self.cell_bits:
            notes.append(
                "Program the levels that `faqonnx inspect --faultmap --export` gives: they make up for the stuck cells."
            )
        if self.keys.get("secded_bytes") and not self.keys.get("parity"):
            notes.append(
                "The mapping gives no `parity`, so the Hsiao code of the manual is assumed. Stuck check bits depend on it."
            )
        return notes

    @property
    def cell_bits(self) -> int | None:
        """The bits of one cell, if the memory is a crossbar."""
        return next((table["cell_bits"] for table in [self.keys, *self.rules] if table.get("cell_bits")), None)

    @property
    def is_learned(self) -> bool:
        return "structure" in self.keys

    @property
    def image_base(self) -> int:
        """The address in the fault map of a compiled image's first byte."""
        return int(self.keys.get("base", 0))

    @property
    def weights_only(self) -> bool:
        """Whether only the weights of a compiled image lie in the faulty memory."""
        return bool(self.keys.get("weights_only"))

    @property
    def is_whole_image(self) -> bool:
        """Whether it was learned for a compiled image of which all lies in the faulty memory, and not only the weights."""
        return self.is_learned and not self.weights_only

    @property
    def section(self) -> str | None:
        """The section of an ELF image that the mapping was learned from."""
        return self.keys.get("section")

    @property
    def digest(self) -> str:
        """The SHA-256 of the keys and of any address files. It does not depend on comments or on the file's name."""
        digest = hashlib.sha256(json.dumps(self.keys | {"version": 1}, sort_keys=True).encode())
        for path in self.address_files:
            for name, array in sorted(open_npz(path).items()):
                digest.update(name.encode())
                for chunk in array.chunks(64):
                    digest.update(chunk.astype("<i8").tobytes())
        return digest.hexdigest()

    def is_recorded_as(self, digest: str, recorded_keys: dict[str, Any]) -> bool:
        """Whether a model was converted with this mapping, or with the same one before it was learned again."""
        retired = {key: recorded_keys[key] for key in ("derived_bytes", "constants") if key in recorded_keys}
        return digest == replace(self, keys=self.keys | retired).digest

    def place(
        self, weights: Sequence[Weight], buffer: tuple[int, int], protect: Sequence[str] = ()
    ) -> dict[str, Placement]:
        """Place the layers in graph order. This is the one place that chooses the kind of placement.

        Protected layers lie in another memory, so they take no room and are left out of the result.
        """
        placements: dict[str, Placement] = {}
        tables = self._tables()
        ends: dict[object, int] = {}  # where the last layer ended, for each choice of banks and base
        for weight, layout in self._layouts(weights, protect):
            if layout.protected:
                continue
            if layout.fields:
                placements[weight.name] = TablePlacement.from_fields(layout, tables, weight, buffer)
            elif layout.addresses:
                _require_plain_bytes(layout, weight)
                addresses, format = (
                    read_addresses(self._address_file(layout.addresses), weight),
                    layout.number_format(weight),
                )
                placements[weight.name] = TablePlacement.from_addresses(addresses, weight, format, buffer)
            elif self.is_learned:
                raise InputError(f"The mapping {self.name} has no fields for layer {weight.name}. Learn it again.")
            else:
                region = layout.banks, layout.base
                kind = CrossbarPlacement if layout.crossbar else SecdedPlacement if layout.secded else LoopPlacement
                placed = kind.of(weight, layout, buffer, free_from=ends.get(region, layout.base))
                placements[weight.name], ends[region] = placed, placed.extent.stop
        return placements

    def place_in_image(self, weights: Sequence[Weight]) -> dict[str, Placement]:
        """Return where a learned image holds each layer, protected or not. Addresses count from its first byte."""
        tables = self._tables()
        return {
            weight.name: TablePlacement.from_fields(replace(layout, base=0), tables, weight, (1, MAX_BYTES))
            for weight, layout in self._layouts(weights, ())
            if layout.fields
        }

    def _tables(self) -> dict[str, StoredArray]:
        return open_npz(self._address_file(self.keys["tables"])) if "tables" in self.keys else {}

    def float_spans(self, weights: Sequence[Weight], protect: Sequence[str]) -> dict[str, slice]:
        """Return the bytes of the buffer among which the compiler stores a layer as floats, by the layer's name."""
        return {
            weight.name: slice(layout.base + layout.floats[0], layout.base + layout.floats[1])
            for weight, layout in self._layouts(weights, protect)
            if layout.floats
        }

    def _layouts(self, weights: Sequence[Weight], protect: Sequence[str]) -> list[tuple[Weight, Layout]]:
        """Return each layer that `protect` does not pick, with its layout."""
        if self.is_learned and self.keys["structure"] != structure_digest(weights):
            raise InputError(
                f"The mapping {self.name} was learned for a model with other layers. Learn one for this model."
            )
        protected = {weight.name for weight in select_layers(weights, protect, option="--protect")}
        rules: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for rule in self.rules:
            for name in self._selected(rule, weights):
                rules[name].append(rule)
        return [(weight, self._layout(rules[weight.name])) for weight in weights if weight.name not in protected]

    def _layout(self, rules: list[dict[str, Any]]) -> Layout:
        """Return the layout that results when these rules are applied, in order, to the file's own keys."""
        keys = _layout_keys([self.keys, *rules])
        layout = msgspec.convert(keys, Layout)
        if layout.fields:
            _require_only_fields(keys)
        elif layout.addresses:
            _require_nothing_ignored([self.keys, *rules], layout)
        return layout

    def _selected(self, rule: dict[str, Any], weights: Sequence[Weight]) -> set[str]:
        """Return the names of the layers that a rule applies to.

        A rule by kind alone describes the hardware and may go unused. One with `match` must find a layer.
        """
        names = {weight.name for weight in weights if rule.get("kind", weight.kind) == weight.kind}
        if "match" in rule:
            matched = select_layers(weights, [rule["match"]], option=f"In mapping {self.name}, match =")
            names &= {weight.name for weight in matched}
            if not names:
                raise InputError(
                    f"In mapping {self.name}, no {rule['kind']} layer matches {rule['match']}. Mend the rule."
                )
        return names

    @property
    def _address_names(self) -> list[str]:
        return [table[key] for table in [self.keys, *self.rules] for key in ("addresses", "tables") if key in table]

    def _address_file(self, name: str) -> Path:
        return self.received_files.get(name) or (self.path.parent if self.path else Path()) / name

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the address files' content too, since a worker may share no file system with this process."""
        contents = {name: self._address_file(name).read_bytes() for name in set(self._address_names)}
        return vars(self) | {"path": None, "received_files": contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = {name: temporary_file(self, content) for name, content in state["received_files"].items()}
        vars(self).update(state, received_files=files)


def _layout_keys(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the keys of a Layout that these tables give. A later table wins."""
    return {key: value for table in tables for key, value in table.items() if key in _LAYOUT_KEYS}


def _require_only_fields(keys: dict[str, Any]) -> None:
    if ignored := keys.keys() - _BESIDE_ADDRESSES - {"fields", "floats", "base"}:
        raise InputError(f"`{min(ignored)}` has no effect beside `fields`, which say where each bit lies. Remove it.")


def _require_nothing_ignored(tables: list[dict[str, Any]], layout: Layout) -> None:
    """Refuse layout keys beside `addresses` or in a later rule, since the addresses would silently override them."""
    last = max(place for place, table in enumerate(tables) if "addresses" in table)
    given = [key for key in _layout_keys(tables[last:]) if key not in {"addresses", *_BESIDE_ADDRESSES}]
    if ignored := [key for key in given if layout.sets(key)]:
        raise InputError(
            f"`{ignored[0]}` has no effect beside `addresses`, which give each weight whole bytes of its own."
            " Remove it, or describe the layout by `order`."
        )
    if _layout_keys(tables).get("protected") and "protected" not in _layout_keys(tables[last + 1 :]):
        raise InputError("`addresses` has no effect on protected layers. Remove it, or set protected = false there.")


def _require_plain_bytes(layout: Layout, weight: Weight) -> None:
    """Refuse the inherited keys that say what addresses cannot: a place within a byte, byte order, and copies."""
    bits = layout.number_format(weight).bits
    for key, matters, plain in (("pack", bits % 8, '"none"'), ("lanes", bits > 8, "[0]"), ("copies", True, "[0]")):
        if matters and layout.sets(key):
            raise InputError(
                f"Layer {weight.name}: the mapping's `{key}` has no effect beside `addresses`. Set {key} = {plain}"
                " in their rule if the addresses say it all, or describe the layout by `order`."
            )
