"""Metrics and reports, against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from small_runs import fit, network, on_reference, problem  # noqa: F401

import gradloom as gl
from gradloom import nn
from gradloom.metrics import classification_report, regression_report, targets_and_outputs
from gradloom.nn import functional as F

oracle = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.filterwarnings("ignore:.*(ill-defined|y_pred contains)")

SCORES = "precision", "recall", "f1"
CLASS_METRICS = ["accuracy", *SCORES, *(f"weighted_{name}" for name in SCORES)]


def identity(x):
    return x


def classified(rows=100):
    """Of six classes, 3 is never true, 4 is never chosen and 5 is neither. Many logits tie."""
    random = np.random.default_rng(0)
    labels = random.choice([0, 1, 2, 4], rows, p=[0.5, 0.3, 0.1, 0.1])
    logits = random.integers(3, size=(rows, 6)) + np.eye(6)[labels] - [0, 0, 0, 0, 9, 9]
    return logits.astype(np.float32), labels


def expected_scores(true, predicted):
    scores = {"accuracy": oracle.accuracy_score(true, predicted)}
    for prefix, average in ("", "macro"), ("weighted_", "weighted"):
        values = oracle.precision_recall_fscore_support(true, predicted, average=average)
        scores |= {prefix + name: value for name, value in zip(SCORES, values, strict=False)}
    return scores


def expected_errors(true, predicted):
    true, predicted = np.float64(true), np.float64(predicted)
    return {
        "mae": oracle.mean_absolute_error(true, predicted),
        "rmse": oracle.mean_squared_error(true, predicted) ** 0.5,
        "r2": oracle.r2_score(true, predicted),
    }


def test_metrics_on_the_device(device):
    logits, labels = classified(96)
    results = gl.evaluate(
        identity, (logits, labels), metrics=[*CLASS_METRICS, "top_2_accuracy"], batch_size=32
    )
    top_2 = oracle.top_k_accuracy_score(labels, logits, k=2, labels=range(6))
    assert results == pytest.approx(
        {**expected_scores(labels, logits.argmax(1)), "top_2_accuracy": top_2}, rel=1e-12
    )
    true = np.sort(logits[:, :2], axis=0) + np.float32(1e5)  # batches with unlike means
    predicted = true + logits[:, 2:4] / 8
    results = gl.evaluate(identity, (predicted, true), metrics=["mae", "rmse", "r2"], batch_size=32)
    assert results == pytest.approx(expected_errors(true, predicted), rel=1e-5)


@pytest.mark.parametrize("batch_size", [7, 200])
def test_class_metrics_take_every_form_of_target_in_any_batches(batch_size):
    logits, labels = classified()
    padded = np.where(np.arange(100) % 3, labels, -100)
    for data, true, predicted in [
        ((logits, labels), labels, logits.argmax(1)),
        ((logits, labels.astype(np.uint8)), labels, logits.argmax(1)),
        ((logits, np.eye(6)[labels]), labels, logits.argmax(1)),
        (
            (logits.reshape(25, 4, 6), padded.reshape(25, 4)),
            labels[padded >= 0],
            logits.argmax(1)[padded >= 0],
        ),
        (
            (logits, np.eye(6)[labels] * (padded >= 0)[:, None]),
            labels[padded >= 0],
            logits.argmax(1)[padded >= 0],
        ),
        ((logits[:, :1] - 1, labels == 0), labels == 0, logits[:, 0] > 1),
        ((logits[:, 0] - 1, 1.0 * (labels == 0)), labels == 0, logits[:, 0] > 1),
        ((logits[:, :1] - 1, 1.0 * (labels[:, None] == 0)), labels == 0, logits[:, 0] > 1),
    ]:
        expected = expected_scores(true, predicted)
        results = gl.evaluate(identity, data, metrics=CLASS_METRICS, batch_size=batch_size)
        assert results == pytest.approx(expected, rel=1e-12)
        report = classification_report(*targets_and_outputs(identity, data, batch_size=batch_size))
        reported = [report.accuracy, *report.macro, *report.weighted]
        assert reported == pytest.approx(list(expected.values()), rel=1e-12)


def test_a_single_output_after_a_sigmoid_is_a_probability():
    x, y = np.float32([[-2], [-1], [1], [2]]), np.array([0, 0, 1, 0])
    model = nn.Sequential(nn.Sigmoid())
    assert gl.evaluate(model, (x, y), metrics="accuracy") == {"accuracy": 0.75}
    report = classification_report(y, model(x), threshold=0.5)
    assert report.misclassified.tolist() == [3]
    np.testing.assert_allclose(report.confidence, classification_report(y, x).confidence, 1e-6)


def test_the_loss_says_how_to_read_outputs_and_labels():
    data = np.float32([0.1, 0.2, 0.8, 0.9]), np.float32([0, 0, 1, 0])
    for loss in F.mse_loss, nn.L1Loss(), partial(F.binary_cross_entropy, reduction="mean"):
        assert gl.evaluate(identity, data, loss=loss, metrics="accuracy")["accuracy"] == 0.75
    logits, labels = classified()
    expected = expected_scores(labels[labels != 1], logits.argmax(1)[labels != 1])
    for loss in nn.CrossEntropyLoss(ignore_index=1), partial(F.cross_entropy, ignore_index=1):
        results = gl.evaluate(identity, (logits, labels), loss=loss, metrics=CLASS_METRICS)
        assert {name: results[name] for name in expected} == pytest.approx(expected)


def test_targets_that_mark_several_classes_are_refused():
    marks = np.float32([[1, 0, 0], [0, 1, 1]])
    with pytest.raises(gl.GradloomError, match="mark several"):
        gl.evaluate(identity, (marks, marks), metrics="accuracy")
    with pytest.raises(gl.GradloomError, match="mark several"):
        classification_report(marks, marks)


@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_errors_of_regression(batch_size):
    random = np.random.default_rng(0)
    true = np.float32(random.normal([0, 1e4, 0.1], [1, 1, 0], (100, 3)))
    predicted = np.float32(true + random.normal(0, 0.5, true.shape))
    for outputs, targets in [
        (predicted, true),
        (predicted[:, 1:2], true[:, 1]),
        (predicted[:, 0], true[:, :1]),
        (true[:, 2], true[:, 2]),  # a constant
    ]:
        expected = pytest.approx(expected_errors(targets, outputs), rel=1e-5)
        names = ["mae", "rmse", "r2"]
        assert (
            gl.evaluate(identity, (outputs, targets), metrics=names, batch_size=batch_size)
            == expected
        )
        assert vars(regression_report(targets, outputs)) == expected


def test_many_classes_shorten_the_log_and_lose_no_step():
    random = np.random.default_rng(0)
    labels = random.integers(40, size=50)
    logits = random.normal(size=(50, 3000)) + 4 * (np.arange(3000) == labels[:, None])
    f1 = gl.evaluate(identity, (logits, labels), metrics="f1", batch_size=1)["f1"]
    assert f1 == pytest.approx(oracle.f1_score(labels, logits.argmax(1), average="macro"))


def test_fit_records_metrics_of_the_whole_validation_data():
    model, (x, y) = network(), problem(50, seed=1)
    history = fit(model, problem(), validation=(x, y), metrics=CLASS_METRICS)
    expected = expected_scores(y, gl.predict(model, x).argmax(1))
    assert {name: history[f"val_{name}"][0] for name in expected} == pytest.approx(expected)


def test_a_report_by_class_and_by_row():
    logits, labels = classified()
    predicted, names = logits.argmax(1), np.array(["cat", "dog", "owl", "eel", "ant", "\x1b[2J"])
    report = classification_report(labels, logits, names.tolist())
    by_class = oracle.precision_recall_fscore_support(labels, predicted, labels=range(6))
    np.testing.assert_allclose(
        [report.precision, report.recall, report.f1, report.support], by_class
    )
    matrix = oracle.confusion_matrix(labels, predicted, labels=range(6))
    np.testing.assert_array_equal(report.confusion_matrix, matrix)
    assert sorted(report.misclassified) == np.flatnonzero(predicted != labels).tolist()
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(report.confidence, probabilities.max(1), rtol=1e-6)
    assert (np.diff(report.confidence[report.misclassified]) <= 0).all()
    cat = ["cat", *(f"{values[0]:.4f}" for values in by_class[:3]), str((labels == 0).sum())]
    assert str(report).splitlines()[1].split() == cat and "\x1b" not in str(report)
    for outputs in names[predicted], predicted, probabilities:
        again = classification_report(names[labels], outputs, names.tolist())
        np.testing.assert_array_equal(again.confusion_matrix, matrix)
    by_name = classification_report(names[labels], names[predicted])
    assert by_name.labels == ["ant", "cat", "dog", "eel", "owl"]
    assert by_name.macro == pytest.approx(report.macro)


def test_mistakes():
    logits, labels = classified()
    for call, message in [
        (lambda: gl.evaluate(identity, (logits, labels + 2), metrics="f1"), r"6.*6"),
        (lambda: gl.evaluate(identity, (logits, labels), metrics="mae"), r"\(100, 6\).*\(100,\)"),
        (lambda: gl.evaluate(identity, (logits, labels), metrics="top_0_accuracy"), "top_5"),
        (lambda: gl.evaluate(lambda x: (x, x), (logits, labels), metrics="f1"), "tuple"),
        (lambda: classification_report(labels[1:], logits), "one answer for each"),
        (lambda: classification_report(labels + 2, logits), "no class 6 among 6"),
        (lambda: classification_report(labels, logits, "ab"), "6 classes, but got 2"),
        (lambda: classification_report(["a"], [0]), "labels="),
        (lambda: classification_report(["a"], ["b"], ["a"]), "'b'"),
        (lambda: classification_report([], []), "no rows"),
        (lambda: regression_report(labels, logits), r"\(100,\), not \(100, 6\)"),
        (lambda: targets_and_outputs(identity, (logits, None)), "targets"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            call()
