"""Making a model that draws random numbers give the same outputs in every session."""

from onnx import NodeProto, helper

from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope, attribute, operator

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def seeded(model: Model) -> Model:
    """Return the model, or if it draws random numbers, a copy whose nodes have seeds."""
    if not _unseeded(model):
        return model
    copy = Model.load(model)
    for seed, node in enumerate(_unseeded(copy), 1):
        if node.op_type != "Dropout":
            node.attribute.append(helper.make_attribute("seed", float(seed)))
        elif len(node.input) > 2:  # without `training_mode` it does nothing, and older opsets take no seed
            node.attribute.append(helper.make_attribute("seed", seed))
    return copy


def _unseeded(model: Model) -> list[NodeProto]:
    nodes = [node for _, node in Scope(model).walk()] + [node for each in model.proto.functions for node in each.node]
    return [node for node in nodes if operator(node).startswith(_RANDOM) and attribute(node, "seed") is None]
