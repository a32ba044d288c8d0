"""ONNX's functions: operators that are defined by a graph of other operators."""

from collections.abc import Mapping, Sequence

import onnx


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """ONNX's own has two names, of which this gives the empty one."""
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def attributes_of(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> dict[str, onnx.AttributeProto]:
    """In a function, an attribute may refer to one of the call's, which may be left out."""
    return {
        x.name: arguments[x.ref_attr_name] if x.ref_attr_name else x
        for x in node.attribute
        if not x.ref_attr_name or x.ref_attr_name in arguments
    }


def standard_body(
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    opset: int,
    input_types: Sequence[onnx.TypeProto | None],
) -> onnx.FunctionProto | None:
    """The standard's own definition of a composite operator, such as CenterCropPad.

    Some definitions depend on the inputs' types, and so need a file that states them.
    """
    call = onnx.NodeProto()
    call.CopyFrom(node)
    call.ClearField("attribute")
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    context = onnx.checker.C.CheckerContext()
    try:
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        plain = [n for n in schema.function_opset_versions if n <= opset]
        dependent = [n for n in schema.context_dependent_function_opset_versions if n <= opset]
        if not plain and (not dependent or None in input_types):
            return None
        onnx.checker.check_node(call, context)  # The code that builds a body assumes a sound node.
        if plain:
            serialized = schema.get_function_with_opset_version(max(plain))
        else:
            types = [kind.SerializeToString() for kind in input_types if kind is not None]
            serialized = schema.get_context_dependent_function_with_opset_version(
                max(dependent), call.SerializeToString(), types
            )
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, TypeError, RuntimeError):
        return None
    function = onnx.FunctionProto.FromString(serialized)
    defaults = (x.default_value for x in schema.attributes.values() if x.default_value.name)
    function.attribute_proto.extend(defaults)
    return function if function.node else None
