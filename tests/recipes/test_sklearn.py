import subprocess
import sys

import numpy as np
import pytest

import gradloom as gl

pytest.importorskip("sklearn")
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gradloom.sklearn import Classifier, Regressor

BRIEF = {"network": "mlp", "hidden": (16,), "epochs": 10, "lr": 0.03, "batch_size": 64}


@pytest.fixture(autouse=True)
def without_compiling():
    gl.use_device("reference")


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_the_estimator_checks(kind):
    check_estimator(kind(**BRIEF), on_skip=None)


@pytest.mark.long
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_the_estimator_checks_with_the_defaults_on_the_cpu(kind):
    gl.use_device("cpu")
    check_estimator(kind(), on_skip=None)


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), Classifier(**BRIEF | {"batch_size": 8}, random_state=0)
    )
    search = GridSearchCV(pipeline, {"classifier__lr": [1e-6, 0.03]}, cv=2, error_score="raise")
    search.fit(*load_iris(return_X_y=True))
    assert search.best_params_ == {"classifier__lr": 0.03} and search.best_score_ > 0.85


def test_a_frame_may_hold_words_and_gaps_and_its_model_can_be_saved(tmp_path):
    pd = pytest.importorskip("pandas")
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=200), "town": random.choice(["a", "b"], 200)})
    y = 50 * frame.x + 100 * (frame.town == "a")
    frame.loc[3, "x"] = np.nan
    regressor = Regressor(**BRIEF | {"network": None}, random_state=0).fit(frame, y)
    assert regressor.score(frame, y) > 0.95
    gl.save(regressor.model_, tmp_path / "model.safetensors")
    loaded = gl.predict(gl.load(tmp_path / "model.safetensors"), frame)
    np.testing.assert_allclose(loaded, regressor.predict(frame), atol=1e-3)


def test_fitting_leaves_the_random_numbers_of_the_program_alone():
    gl.seed(5)
    expected = gl.random.uniform(size=3).numpy()
    gl.seed(5)
    Classifier(**BRIEF).fit(*load_iris(return_X_y=True))
    np.testing.assert_array_equal(gl.random.uniform(size=3).numpy(), expected)


def test_importing_gradloom_imports_no_library_for_tables():
    libraries = {"sklearn", "pandas", "polars", "python_calamine", "xlsxwriter"}
    code = f"import sys, gradloom; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
