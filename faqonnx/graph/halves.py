"""A model in two files: a head for the device, and a tail for the server."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike, make_folder
from faqonnx.base.records import RecordFormat
from faqonnx.graph.builder import with_opset
from faqonnx.graph.cut import part
from faqonnx.graph.model import HEAD_FILE, TAIL_FILE, Model, ModelSource, saved_together
from faqonnx.graph.protos import rename
from faqonnx.graph.records.metadata import REMEDY, read_names, read_record, write_names, write_record
from faqonnx.graph.records.provenance import fitted_samples, record_fitted
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.network import Network, find_network

# A bottleneck that quantizes each sample over its own range has that range in these tensors of its head.
LOWEST, HIGHEST = "link/lowest", "link/highest"
_LINK_KEY, _JOINED_KEY = "faqonnx.link", "faqonnx.joined"


@dataclass(frozen=True)
class LinkTensor:
    """One tensor that crosses the link. A size of None is left open, and each message gives it."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    def __post_init__(self) -> None:
        np.dtype(self.dtype)  # refuses a stored name that is no type

    @property
    def value_info(self) -> ValueInfoProto:
        return helper.make_tensor_value_info(
            self.name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), self.shape
        )


@dataclass(frozen=True)
class LinkFormat:
    """What a head sends to its tail. Both record it."""

    pair: str  # the same in a head and a tail that were made together
    tensors: list[LinkTensor]
    frequencies: list[list[int]] | None = None  # for an entropy coder: of each byte value, in each channel

    @classmethod
    def read(cls, model: Model) -> "LinkFormat | None":
        """Return the record of a head or a tail, or None for any other model."""
        return read_record(model, _LINK_KEY, _LINK_RECORD)

    def write(self, *models: Model) -> None:
        for model in models:
            write_record(model, _LINK_KEY, _LINK_RECORD, self)


_LINK_RECORD = RecordFormat(LinkFormat, remedy=REMEDY)


@dataclass(frozen=True)
class SplitModel:
    """A head, which runs on the device, and the tail that takes its outputs on the server."""

    head: Model
    tail: Model

    @classmethod
    def load(cls, source: "SplitSource", tail: ModelSource | None = None) -> "SplitModel":
        """Load from a folder that holds head.onnx and tail.onnx, or from a head and a tail."""
        if tail is not None and is_split(source):
            raise InputError("The model has a tail already. Leave out --tail, or give a head's file.")
        if isinstance(source, SplitModel):
            return cls.load(source.head, source.tail)
        if tail is None:
            if not isinstance(source, str | os.PathLike) or not is_split(source):
                raise InputError("A split model is a folder, or a head and a tail. Give the folder, or both files.")
            source, tail = Path(source, HEAD_FILE), Path(source, TAIL_FILE)
        split = cls(Model.load(source), Model.load(tail))
        split._require_fit()
        return split

    @classmethod
    def at(cls, model: Model, link: LinkFormat) -> "SplitModel":
        """Cut a model at the link's tensors, and record the link in both halves."""
        scope, cut = Scope(model), [tensor.value_info for tensor in link.tensors]
        split = cls(part(scope, scope.input_values, cut), part(scope, cut, scope.graph.output))
        for half in (split.head, split.tail):
            half.proto.metadata_props.extend(model.proto.metadata_props)
        link.write(split.head, split.tail)
        return split

    @property
    def link(self) -> list[str]:
        """The names of the tensors that the head sends to the tail."""
        return [output.name for output in self.head.proto.graph.output]

    def joined(self) -> Model:
        """Return both as one graph, which remembers where the head ends. The head keeps its names and its records."""
        opset = max(self.head.opset(), self.tail.opset())
        whole, tail = with_opset(self.head, opset), with_opset(self.tail, opset)
        _rename_apart(Scope(tail), Scope(whole), self.link)
        whole.external_data.adopt(tail.external_data, tail.external_tensors())
        proto, rest = whole.proto, tail.proto
        proto.ir_version = max(proto.ir_version, rest.ir_version)
        domains, functions = {entry.domain for entry in proto.opset_import}, list(proto.functions)
        proto.opset_import.extend(entry for entry in rest.opset_import if entry.domain not in {*domains, "", "ai.onnx"})
        proto.functions.extend(function for function in rest.functions if function not in functions)
        proto.graph.node.extend(rest.graph.node)
        proto.graph.initializer.extend(rest.graph.initializer)
        del proto.graph.output[:]
        proto.graph.output.extend(rest.graph.output)
        record_fitted(whole, sorted(fitted_samples(tail)))
        write_names(whole, _JOINED_KEY, self.link)
        return whole

    def check_output(self, folder: PathLike, *, force: bool, inputs: list[Path | None]) -> None:
        if Path(folder).is_dir():
            for half, name in ((self.head, HEAD_FILE), (self.tail, TAIL_FILE)):
                half.check_output(Path(folder, name), force=force, inputs=inputs)
        elif Path(folder).exists():
            raise InputError(f"The output {folder} is a file, and a split model is a folder. Choose another output.")

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        self.check_output(folder, force=force, inputs=[])
        make_folder(Path(folder))
        with saved_together({Path(folder, HEAD_FILE): self.head, Path(folder, TAIL_FILE): self.tail}):
            pass

    def _require_fit(self) -> None:
        taken, records = Scope(self.tail).inputs, [LinkFormat.read(half) for half in (self.head, self.tail)]
        if sorted(taken) != sorted(self.link):
            raise InputError(
                f"The head {self.head.name} gives {listing(self.link)}, but the tail {self.tail.name} takes"
                f" {listing(taken)}. Give a head and its own tail."
            )
        if records[0] and records[1] and records[0].pair != records[1].pair:
            raise InputError(
                f"{self.head.name} and {self.tail.name} were not made together. Give a head and its own tail."
            )


SplitSource = SplitModel | ModelSource


def is_split(source: SplitSource) -> bool:
    return isinstance(source, SplitModel) or (isinstance(source, str | os.PathLike) and Path(source).is_dir())


def load_parts(source: SplitSource, tail: ModelSource | None = None) -> Model | SplitModel:
    """Load a split model as its two halves, and any other as it is."""
    if isinstance(source, SplitModel) or is_split(source) or tail is not None:
        return SplitModel.load(source, tail)
    return Model.load(source)


def as_whole(model: Model | SplitModel) -> Model:
    return model.joined() if isinstance(model, SplitModel) else model


def load_whole(source: SplitSource, tail: ModelSource | None = None) -> Model:
    """Load a model, split or not, as one graph."""
    return as_whole(load_parts(source, tail))


def on_device(model: Model) -> Network:
    """Return the layers that faults can reach. Of a split model, those are the head's."""
    network, link = find_network(model), read_names(model, _JOINED_KEY)
    if link is None:
        return network
    head = find_network(part(network.scope, [], [ValueInfoProto(name=name) for name in link]))
    names = {layer.name for layer in head.layers}
    return replace(
        head, model=model, scope=network.scope, layers=[layer for layer in network.layers if layer.name in names]
    )


def _rename_apart(tail: Scope, head: Scope, link: Sequence[str]) -> None:
    """Rename the tail's tensors whose names the head has too, since converting the head changes only its own."""
    new = {name: head.unused_name(f"tail/{name}") for name in sorted(head.names & tail.names - {*link, ""})}
    rename(
        tail.graph,
        tensors=lambda name: new.get(name, name),
        nodes=lambda name: "" if name in link else new.get(name, name),
    )
