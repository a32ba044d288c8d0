"""Padded graphs compute what their traces do, on random programs with poison in the padding.

GRADLOOM_TEST_SEEDS raises the number of programs. A failure prints its program.
"""

import math
import os
import random

import hardware
import numpy as np
from oracle import difference, normal
from varying_programs import SHAPES, program_of

import gradloom as gl
from gradloom.backends.reference import HOST
from gradloom.compiler.dynamic.factors import CannotPad
from gradloom.compiler.dynamic.padding import padded_graph
from gradloom.compiler.dynamic.positions import tables_of
from gradloom.compiler.dynamic.template import Template, have_same_operations
from gradloom.compiler.passes.mixed_precision import insert_casts
from gradloom.compiler.rewriting import Target
from gradloom.graph.node import capture
from gradloom.graph.ops import Op
from gradloom.tensors.eager import download
from gradloom.tensors.tracing.recording import record_function

SEEDS = int(os.environ.get("GRADLOOM_TEST_SEEDS", "4"))
TOLERANCE = 1e-4


def interpreted(graph, arrays):
    outputs = HOST.prepare(graph, replayed=True).run([HOST.upload(x) for x in arrays])
    return [HOST.download(x) for x in outputs]


def with_poison(array, size):
    room = np.full(size, math.nan if array.dtype.kind == "f" else 2**30).astype(array.dtype)
    room[: array.size] = array.flatten()
    return room


def is_padded_and_right(seed):
    """False if the program has no padded graph."""
    lines, choices = [], random.Random(seed)
    function = program_of(seed, lines)
    inputs = [normal(*shape, seed=seed) for shape in choices.choice(SHAPES)]
    traces = [record_function(lambda x: function(*x), [gl.tensor(x)], "f32") for x in inputs]
    if not have_same_operations(traces[0].graph, traces[1].graph):
        return False
    try:
        template = Template(traces[0].graph, traces[1].graph)
        for trace, x in zip(traces, inputs, strict=True):
            if (values := template.match(trace.graph)) is None:
                assert trace is traces[2], "\n".join(lines)
                continue
            bounds = {own: n + choices.choice([0, 1, 2, 5]) for own, n in values.extents.items()}
            graph = padded_graph(template, {own: max(n, 2) for own, n in bounds.items()})
            arrays = [x if isinstance(own, int) else download(own._node) for own in trace.sources]
            sizes = [math.prod(node.shape) for node in graph.flat_nodes if node.op is Op.INPUT]
            padded = [*map(with_poison, arrays, sizes), *tables_of(template, values)]
            pairs = zip(interpreted(graph, padded), interpreted(trace.graph, arrays), strict=True)
            for got, expected in pairs:
                problem = difference(got[: expected.size], expected, TOLERANCE)
                assert not problem, "\n".join([f"seed {seed}: {problem}", *lines])
    except CannotPad:
        return False
    return True


def test_padding_never_reaches_a_result():
    gl.use_device("reference")
    count = 15 * SEEDS
    assert sum(map(is_padded_and_right, range(count))) > count // 2


def test_a_number_that_varies_may_be_beyond_float16():
    """Fusion may store any value, so the graph is interpreted, which stores them all."""

    def function(x):
        shifted = x @ gl.eye(2) + len(x) * 1e4
        return [(shifted - gl.flip(shifted, 1)) @ gl.eye(2)]

    x = np.tile(np.float32([1, 4]), (9, 1))
    template = Template(*(hardware.graph_of(function, x[:n]) for n in (9, 5)))
    graph = padded_graph(template, dict.fromkeys(template.variables, 9))
    nodes = graph.nodes()
    results = insert_casts([nodes[at] for at in graph.outputs], Target(hardware.LARGE_CARD, "f16"))
    inputs = [node for node in nodes if node.op is Op.INPUT]
    tables = tables_of(template, template.match(template.graph))
    *_, got = interpreted(capture([*inputs, *results])[0], [x, *tables])
    assert got.tolist() == [-3, 3] * 9
