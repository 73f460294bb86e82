"""A model's graph and the values of its tensors. External data is read and written one tensor at a time."""

import math
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Self

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array
from faqonnx.graph.external_data import ExternalData
from faqonnx.graph.protos import SUB_BYTE_BITS, stored_tensors, type_name

MAX_ELEMENTS = 1 << 33
_VALUE_FIELDS = ("raw_data", "int32_data", "int64_data", "uint64_data", "float_data", "double_data")


class RawModel:
    """As much of a `Model` as it takes to find its weights, which loading a `Model` has to do.

    `proto` never holds the external data. `read` and `write` reach a tensor's values wherever they lie.
    """

    def __init__(self, proto: ModelProto, path: Path | None) -> None:
        self.proto = proto
        self.path = path
        self.external_data = ExternalData()

    @classmethod
    def over(cls, source: "RawModel", proto: ModelProto | None = None) -> Self:
        """Return a model with this graph, or else a copy of the source's, over the source's external data."""
        model = cls(deepcopy(source.proto) if proto is None else proto, source.path)
        model.external_data = source.external_data.copy()
        return model

    @property
    def name(self) -> str:
        return str(self.path or "The model")

    def external_tensors(self) -> Iterator[TensorProto]:
        """Yield the tensors whose values lie in data files. On the way, every tensor's declared shape is checked."""
        for tensor in stored_tensors(self.proto):
            if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > MAX_ELEMENTS:
                raise InputError(
                    f"{self.name}: the tensor {tensor.name} declares the shape {list(tensor.dims)}."
                    f" At most {MAX_ELEMENTS:,} values are read from one tensor: check the file."
                )
            if tensor.data_location == TensorProto.EXTERNAL:
                yield tensor

    def opset(self) -> int:
        """Return the version of the standard operators that the model uses."""
        return max((entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), default=1)

    def read(self, tensor: TensorProto) -> Array:
        """Return the tensor's values, which must not be changed in place. Two- and four-bit integers come as bytes."""
        problem = f"{self.name}: the tensor {tensor.name} is damaged"
        with blame(problem, "Export the model again.", ValueError, TypeError, KeyError, OSError):
            kind = type_name(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self.external_data.read(tensor)
                if kind not in SUB_BYTE_BITS:
                    return raw.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
                tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
            values = numpy_helper.to_array(tensor)
            if kind in SUB_BYTE_BITS and "INT" in kind:
                return values.astype(np.uint8 if kind.startswith("U") else np.int8)
            return values

    def write(self, tensor: TensorProto, values: Array) -> None:
        """Give the tensor new values of its own shape and type."""
        values = values.astype(helper.tensor_dtype_to_np_dtype(tensor.data_type), order="C", copy=False)
        packed = type_name(tensor.data_type) in SUB_BYTE_BITS
        raw = memoryview(numpy_helper.from_array(values).raw_data) if packed else values.reshape(-1).view(np.uint8).data
        if tensor.data_location == TensorProto.EXTERNAL:
            self.external_data.write(tensor, iter([raw]))
            return
        if tensor.float_data and tensor.data_type == TensorProto.FLOAT:  # so each value keeps its place in the file
            tensor.float_data[:] = values.ravel().tolist()
            return
        for field in _VALUE_FIELDS:
            tensor.ClearField(field)
        tensor.raw_data = bytes(raw)
