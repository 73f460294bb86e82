"""Running a model under onnxruntime."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from faqonnx.base.errors import InputError, blame
from faqonnx.base.machine import cores
from faqonnx.base.weight import Array
from faqonnx.data.signature import Signature
from faqonnx.graph.builder import name_nodes
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import fitted_samples
from faqonnx.graph.scope import Scope
from faqonnx.runtime.exact import Change, exact_copy
from faqonnx.runtime.fusion import without_wrong_fusions
from faqonnx.runtime.outputs import LEFT_OUT, RealValues

CPU = "CPUExecutionProvider"
_DISABLED_OPTIMIZERS = [
    "DoubleQDQPairsRemover",  # it merges two roundings into one, with a scale of its own
    "WeightBiasQuantization",  # it rounds, or saturates, weights and biases that the file keeps in float
    "QDQPropagationTransformer",  # it adds pairs that the file lacks, and gives int8 ones a type that does not load
    "Pad_Fusion",  # in onnxruntime 1.29, a MaxPool then no longer sees the zeros that a Pad put in
]


class Session:
    """A model as it is, ready to run. `Session.exact` is the way to get results that hold on every host."""

    def __init__(self, model: Model, *, provider: str = CPU, threads: int = 0, lean: bool = False) -> None:
        """External data is read where it lies. A `lean` session keeps no faster copy of it either."""
        self.name = model.name
        self.source: Model | None = None  # the model that an exact session without faults was made from
        self._real_values = RealValues(model)
        self.signature, self.fitted = Signature.of(model), fitted_samples(model)
        provider = find_provider(provider)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = threads or int(cores() == 1)  # 0: one for each physical core
        # Otherwise DequantizeLinear + MatMul becomes a kernel that quantizes float activations as well.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        # Otherwise idle threads spin on, and take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        model = without_wrong_fusions(model)
        if model.has_external_data:
            model = self._keeps_files = Model.load(model)
            folder = model.external_data.relocate(list(model.external_tensors()))
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if lean:
            options.add_session_config_entry("session.disable_prepacking", "1")
        source = model.proto.SerializeToString()
        with blame(f"onnxruntime cannot load {model.name}", "Check that the model runs there.", Exception):
            self._session = onnxruntime.InferenceSession(
                source, options, [provider], disabled_optimizers=_DISABLED_OPTIMIZERS, enable_fallback=False
            )
        if provider not in self._session.get_providers():
            raise InputError(f"The provider {provider} is installed but did not start. Check its device and libraries.")

    @classmethod
    def exact(
        cls, model: Model, change: Change | None = None, *, provider: str = CPU, threads: int = 0, lean: bool = False
    ) -> "Session":
        """Make a session that gives the same results on every host. `change` may give layers other codes."""
        if find_provider(provider) == CPU or not host_saturates():
            copy = exact_copy(model, change, unsigned=host_saturates())
        else:  # some providers take only int8 weights, so only the nodes that fall back to the CPU get unsigned ones
            copy = exact_copy(model, change, unsigned=False)
            scope = Scope(copy)
            name_nodes(scope, scope.nodes)
            copy = exact_copy(copy, signed=cls(copy, provider=provider)._nodes_off_the_cpu())
        session = cls(copy, provider=provider, threads=threads, lean=lean)
        session.source = None if change else model
        return session

    def _nodes_off_the_cpu(self) -> set[str]:
        parts = self._session.get_provider_graph_assignment_info()
        return {node.name for part in parts if part.ep_name != CPU for node in part.get_nodes() if node.name}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker makes its own, to suit its processor."""
        assert self.source, "only an exact session without faults can travel"
        return Session.exact, (self.source,)

    @cached_property
    def output_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The outputs' shapes, as far as onnxruntime infers them. An unknown rank gives no axes."""
        outputs = self._session.get_outputs()
        return {each.name: tuple(size if isinstance(size, int) else None for size in each.shape) for each in outputs}

    def run(self, inputs: Mapping[str, Array], outputs: list[str] | None = None) -> list[Array]:
        with blame(f"{self.name} does not run on this data", "Check the data's shapes and values.", Exception):
            return list(self._session.run(outputs, inputs))

    def run_without_caches(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Run as `run` does, but fetch none of a decoder's caches: `LEFT_OUT` stands in their places."""
        if not self.signature.tokens or not (caches := self.signature.tokens.cache_outputs):
            return self.run(inputs)
        wanted = [name for name in self.output_shapes if name not in caches]
        fetched = dict(zip(wanted, self.run(inputs, wanted), strict=True))
        return [fetched.get(name, LEFT_OUT) for name in self.output_shapes]

    def real(self, outputs: list[Array]) -> list[Array]:
        """Return the real values that the outputs of `run` stand for. Every figure is taken of these."""
        return self._real_values(outputs)


def find_provider(name: str) -> str:
    """Return the full name of an installed provider: `cuda` stands for CUDAExecutionProvider.

    A missing one is an error, where onnxruntime itself would fall back to the CPU with only a warning.
    """
    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError(
        f"The provider {name} is missing from this onnxruntime, which has {', '.join(available)}."
        " Choose one of those, or install the build of onnxruntime that has it."
    )


@cache
def host_saturates() -> bool:
    """Tell whether uint8 x int8 sums overflow 16 bits on this processor. Where they do not, they are twice as fast."""
    channels = 32
    stored = {"scale": np.float32(1), "wide": np.float32(255 * 127), "zero": np.uint8(0), "signed_zero": np.int8(0)}
    weights = {"conv": (channels, channels, 1, 1), "matmul": (channels, channels)}
    arrays = stored | {name: np.full(shape, 127, np.int8) for name, shape in weights.items()}
    nodes = [
        helper.make_node(kind, ["x", "scale", "zero", name, "scale", "signed_zero", "wide", "zero"], [f"{name}_sum"])
        for kind, name in (("QLinearConv", "conv"), ("QLinearMatMul", "matmul"))
    ]
    values = [helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in ("x", "conv_sum", "matmul_sum")]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "probe", values[:1], values[1:], tensors)
    model = Model.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8))
    sums = Session(model, threads=1).run({"x": np.full((1, channels, 4, channels), 255, np.uint8)})
    return any((result != channels).any() for result in sums)
