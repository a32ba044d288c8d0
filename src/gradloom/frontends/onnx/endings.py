"""A classifier's graph may end in a softmax, which losses and predictions must know of."""

import numpy as np

from gradloom import nn
from gradloom.frontends.onnx.graph import Graph, Node
from gradloom.frontends.onnx.model import OnnxModel


def with_softmax_apart(model: OnnxModel) -> nn.Module:
    """Sequential(the rest, Softmax()) for a graph of one input that ends so, or else `model`."""
    logits = _logits(model._onnx) if len(model.inputs) == len(model.outputs) == 1 else None
    if logits is None:
        return model
    whole = nn.Sequential(model.with_outputs(logits), nn.Softmax())
    whole.metadata = model.metadata
    return whole.train(model.training)


def _logits(graph: Graph) -> str | None:
    makers = {name: node for node in graph.body.nodes for name in node.outputs if name}

    def maker(name: str, *passing: str) -> Node | None:
        while name in makers and makers[name].operator in passing:
            name = makers[name].inputs[0]
        return makers.get(name)

    def operands(name: str, operator: str) -> tuple[str, ...]:
        node = maker(name, "Reshape")
        return node.inputs if node and node.operator == operator else ()

    (output,) = graph.body.outputs
    declared = graph.declared.get(output)
    rank = len(declared.shape or ()) if declared else 0
    match maker(output, "Identity"):
        case Node("Softmax", opset, (logits,), _, attributes) if logits in makers:
            axis = attributes.get("axis", -1 if opset >= 13 else 1)
            return logits if axis in (-1, rank - 1) else None
        # Our exporter spells it out, as exp(x) * (1 / sum(exp(x))).
        case Node("Mul", _, (powers, factor)) if rank == 2:
            exp, ratio = makers.get(powers), operands(factor, "Div")
            summed = operands(ratio[1], "ReduceSum") if ratio else ()
            if not exp or exp.operator != "Exp" or len(summed) != 2:
                return None
            one, axes = (graph.constants.get(name, np.empty(0)) for name in (ratio[0], summed[1]))
            is_softmax = one.tolist() == 1 and axes.tolist() == [1]
            is_whole = is_softmax and maker(summed[0], "Reshape") is exp
            return exp.inputs[0] if is_whole and exp.inputs[0] in makers else None
    return None
