import numpy as np
import pytest
from builders import FORMS, Graph, cnn, error, float_cnn, pictures, run

from faqonnx import InputError, Model
from faqonnx.graph.scope import Scope
from faqonnx.training.interpreter import Interpreter, as_tensor


def interpreted(model, inputs):
    return Interpreter(Scope(Model.load(model)))({"x": as_tensor(inputs)})[0].numpy()


@pytest.mark.parametrize("form", [None, *FORMS], ids=str)
def test_whole_models_give_onnxruntimes_outputs(form):
    model = cnn(*form) if form else float_cnn()
    portable = form is None or form[0] == "qdq" or not form[1]  # other kernels saturate on some hosts
    expected = run(model, pictures()) if portable else run(cnn("qdq", *form[1:]), pictures())
    assert error(interpreted(model, pictures()), expected) < (1e-5 if form is None else 0.01 if portable else 0.05)


NODES = {
    **{
        name: (name, [], {})
        for name in [
            "HardSwish",
            "HardSigmoid",
            "LeakyRelu",
            "Elu",
            "Gelu",
            "Erf",
            "Tanh",
            "Mish",
            "Softmax",
            "LogSoftmax",
            "GlobalMaxPool",
            "Round",
            "Transpose",
            "Flatten",
        ]
    },
    "uneven conv": ("Conv", [Graph().floats(4, 3, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "transposed": (
        "ConvTranspose",
        [Graph().floats(3, 2, 3, 3), Graph().floats(2)],
        {"strides": [2, 2], "pads": [1, 0, 1, 2], "output_padding": [1, 0]},
    ),
    "max": ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}),
    "average": ("AveragePool", [], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    "backwards": ("Slice", [[6, 1], [-99, 99], [2, -1], [-2, 3]], {}),
    "reflect": ("Pad", [[0, 0, 1, 2, 0, 0, 2, 0]], {"mode": "reflect"}),
    "gather": ("Gather", [[[0, -1], [2, 2]]], {"axis": 2}),
    "mean": ("ReduceMean", [[1, -1]], {"keepdims": 0}),
    "unsqueeze": ("Unsqueeze", [[-1, 1]], {}),
    "clip": ("Clip", ["", np.float32(0.5)], {}),
    "nearest": ("Resize", ["", np.float32([1, 1, 2, 3])], {}),
    "linear": ("Resize", ["", np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    "layer norm": ("LayerNormalization", list(Graph().floats(2, 8)), {}),
    "batch norm": ("BatchNormalization", list(np.abs(Graph().floats(4, 3))), {}),
    "instance norm": ("InstanceNormalization", list(Graph().floats(2, 3)), {}),
}


@pytest.mark.parametrize("case", NODES)
def test_each_operator_gives_onnxruntimes_output(case):
    operator, inputs, attributes = NODES[case]
    graph = Graph()
    model, x = (
        graph.model(getattr(graph, operator)(graph.input(2, 3, 8, 8), *inputs, **attributes)),
        graph.floats(2, 3, 8, 8, fan_in=1),
    )
    np.testing.assert_allclose(interpreted(model, x), run(model, x), atol=1e-4)


def test_every_lacking_operator_is_named_before_anything_runs():
    graph = Graph()
    with pytest.raises(InputError, match="lacks the operators Hardmax, LRN"):
        Interpreter(Scope(Model.load(graph.model(graph.Hardmax(graph.LRN(graph.input(1, 3, 8, 8), size=3))))))
