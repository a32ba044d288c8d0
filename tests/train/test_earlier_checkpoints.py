import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.train.checkpoints import file as checkpoint_file


def test_a_table_s_checkpoint_of_the_first_release_says_how_to_resume(tmp_path):
    days = np.arange("2020-01-01", 120, dtype="datetime64[D]").astype(str)
    table = {"date": days, "y": np.random.default_rng(0).normal(size=120).cumsum()}
    path = tmp_path / "run"

    def fit(**options):
        gl.seed(0)
        recipe = gl.table_recipe(gl.data.table(table, "y", **options))
        return recipe.fit(epochs=2, checkpoint=path, progress=False)

    first = fit(split="as in 0.1.0")
    with pytest.raises(gl.GradloomError, match=r"start afresh\.$"):
        fit()
    state = checkpoint_file.read(path)
    del state["readers"]
    checkpoint_file.write(path, checkpoint_file.take_snapshot(state))
    with pytest.raises(gl.GradloomError, match=r"gl\.data\.table, pass that split='as in 0\.1\.0'"):
        fit()
    assert fit(split="as in 0.1.0") == first
