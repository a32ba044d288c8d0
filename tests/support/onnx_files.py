"""Small ONNX files for tests, written in ONNX's text form or exported by PyTorch."""

import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parsed(text, opset=17, **initialisers):
    """A model of the graph in `text`, and of any functions after it."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 1, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    for name, values in initialisers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def written(folder, text, opset=17, **initialisers):
    onnx.save(parsed(text, opset, **initialisers), folder / "model.onnx")
    return folder / "model.onnx"


def exported(folder, module, *example, free=None, opset=17):
    """`free` names the free axes of every input."""
    import torch

    names = [f"x{number}" for number in range(len(example))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # This exporter is the older one, which needs no package.
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.as_tensor, example)),
            folder / "torch.onnx",
            input_names=names,
            dynamic_axes=dict.fromkeys(names, free) if free else None,
            opset_version=opset,
            dynamo=False,
        )
    return folder / "torch.onnx"


def runtime_outputs(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, dict(zip([x.name for x in session.get_inputs()], inputs, strict=True)))


def assert_matches_runtime(model, path, *inputs, tolerance=1e-5):
    results = model(*inputs)
    results = results if isinstance(results, tuple) else [results]
    for result, expected in zip(results, runtime_outputs(path, *inputs), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, atol=tolerance, rtol=tolerance)
