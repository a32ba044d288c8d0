"""The list of passes, its verifier, and what GRADLOOM_VERBOSE=2 shows of it."""

import hardware
import pytest
from oracle import normal

import gradloom as gl
from gradloom.compiler import pipeline
from gradloom.compiler.pipeline import PASSES, make_plan
from gradloom.compiler.rewriting import rewrite
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.nn import functional as F


def layers(images, weight, query):
    hidden = F.conv2d(images, weight).reshape(1, 2, -1, 8)
    return F.scaled_dot_product_attention(query, hidden, hidden)


ARRAYS = normal(2, 6, 6, 3), normal(8, 3, 3, 3), normal(1, 2, 5, 8)


def test_what_a_pass_needs_is_left_by_an_earlier_one():
    left = set()
    for own in PASSES:
        assert left >= set(own.needs), own.name
        left.update(own.ensures)


def test_the_verifier_names_a_pass_that_comes_too_early(monkeypatch):
    names = [own.name for own in PASSES]
    swapped = list(PASSES)
    swapped.insert(1, swapped.pop(names.index("matrix units")))
    monkeypatch.setattr(pipeline, "PASSES", swapped)
    with pytest.raises(AssertionError, match=r"Before matrix units: attention .*ATTENTION_LOWERED"):
        make_plan(hardware.graph_of(layers, *ARRAYS), hardware.LARGE_CARD)


def test_the_verifier_names_a_pass_that_breaks_a_node(monkeypatch):
    def drop_an_axis(results, target):
        def rule(x):
            return Node(x.op, x.operands, x.shape[1:], x.dtype) if x.op is Op.EXP else x

        return rewrite(results, rule)

    monkeypatch.setattr(pipeline, "PASSES", [pipeline.Pass("faulty", drop_an_axis, None)])
    with pytest.raises(AssertionError, match=r"After faulty: exp float32\[3\] does not follow"):
        make_plan(hardware.graph_of(gl.exp, normal(2, 3)), hardware.AVX2)


def test_verbose_2_prints_the_graph_after_each_pass(monkeypatch, capsys):
    graph = hardware.graph_of(layers, *ARRAYS)
    monkeypatch.setenv("GRADLOOM_VERBOSE", "2")
    make_plan(graph, hardware.LARGE_CARD, "bf16")
    parts = capsys.readouterr().err.split("gradloom: ")[1:]
    dumps = dict(part.split(":", 1) for part in parts)
    assert "convolution float32[2, 4, 4, 8]" in dumps["as traced"]
    assert "convolution bfloat16[2, 4, 4, 8]" in dumps["after mixed precision"]
    assert "flash_attention" in dumps["after attention"]
    assert dumps["after Winograd"].strip() == "unchanged"
