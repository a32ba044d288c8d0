"""PyTorch's own operator samples (OpInfo), through gl.import_torch: values and gradients."""

import random

import pytest
from conftest import require
from opinfo_imports import operators, verdict_on

FEWEST_PASSING = 480
# In CI: those that have a rule of ours beyond a renaming, and a seeded draw from all.
CHOSEN = """
    cummax erfinv fft.irfft2 histc index_reduce.mean kthvalue lgamma logcumsumexp nanquantile
    nn.functional.ctc_loss nn.functional.embedding_bag nn.functional.interpolate.bicubic
    nn.functional.max_unpool2d nn.functional.pad.circular scatter_reduce.amax stft
""".split()  # noqa: SIM905
DRAWN = 24


@pytest.mark.parametrize("name", CHOSEN)
def test_chosen_operators_pass(name):
    require("reference")
    verdict = verdict_on(name, most_samples=2)
    assert verdict.passes, verdict


def test_a_seeded_draw_has_no_wrong_answer():
    require("reference")
    names = random.Random(0).sample(sorted(operators()), DRAWN)
    verdicts = {name: verdict_on(name, most_samples=1) for name in names}
    assert not {name: verdict.wrong for name, verdict in verdicts.items() if verdict.wrong}
    assert sum(verdict.passes for verdict in verdicts.values()) >= DRAWN // 2


@pytest.mark.long
def test_every_sample_of_every_operator(capsys):
    require("reference")
    verdicts = {name: verdict_on(name) for name in operators()}
    passing = sum(verdict.passes for verdict in verdicts.values())
    right = sum(verdict.right for verdict in verdicts.values())
    wrong = {name: verdict.wrong for name, verdict in verdicts.items() if verdict.wrong}
    with capsys.disabled():
        print(
            f"\n{passing} of {len(verdicts)} operators pass on every sample. {right:,} samples are "
            f"right, and {sum(map(len, wrong.values()))} are wrong."
        )
    assert not wrong
    assert passing >= FEWEST_PASSING
