"""The default networks for a folder of pictures, and the pretrained ResNet-18."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import require
from picture_samples import colour_folder, write

import gradloom as gl
from gradloom import nn
from gradloom.data.images.folder import pictures_to_evaluate
from gradloom.errors import DataError, UsageError
from gradloom.formats import pretrained
from gradloom.recipes.image import image_recipe


@pytest.fixture(scope="module")
def weights():
    try:
        return pretrained._download()
    except pretrained.DownloadError as error:
        pytest.skip(str(error))


def torch_resnet18(path, images):
    """The network of He et al. (2015), on the published tensors."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    F, state = torch.nn.functional, load_file(path)

    def unit(x, convolution, norm, stride):
        kernel = state[f"{convolution}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(state[f"{norm}.{name}"] for name in names))

    x = unit(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2)
    x = F.max_pool2d(x.relu(), 3, 2, 1)
    for layer, block in np.ndindex(4, 2):
        name, stride = f"layer{layer + 1}.{block}", 2 if layer and not block else 1
        y = unit(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        y = unit(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride == 2:
            x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def test_pretrained_logits_are_pytorchs(weights):
    require("cpu")
    images = np.random.default_rng(0).normal(size=(2, 28, 28, 3)).astype(np.float32)
    images = images.repeat(8, 1).repeat(8, 2)
    found = gl.predict(pretrained.pretrained_resnet18(), images)
    expected = torch_resnet18(weights, images)
    print(f"largest difference {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def test_photographs_fine_tune_the_later_layers(tmp_path, weights):
    gl.use_device("reference")
    gl.seed(0)
    recipe = image_recipe(gl.data.images(colour_folder(tmp_path, {"red": 2, "blue": 1}), size=64))
    assert "pretrained" in recipe.description
    before = {name: value.numpy() for name, value in recipe.model.state_dict().items()}
    recipe.fit(epochs=1, progress=False)
    gl.save(recipe.model, tmp_path / "m")
    after = gl.load(tmp_path / "m").state_dict()
    moved = {name.split(".")[0] for name in before if (before[name] != after[name].numpy()).any()}
    assert moved == {"layer3", "layer4", "fc"}


def test_resnet18_can_be_asked_for_on_grey_pictures(tmp_path, weights):
    gl.use_device("reference")
    for number in range(4):
        write(tmp_path / "ab"[number % 2] / f"{number}.png", np.full((4, 4), number * 60, np.uint8))
    recipe = image_recipe(gl.data.images(tmp_path), "resnet18")
    (images,), _ = next(recipe.dataset.train.batches(4))
    assert images.shape[1:] == (4, 4, 3)
    np.testing.assert_array_equal(
        images, recipe.model.preprocessing.inputs(recipe.dataset.train.files)
    )


def test_without_the_hub_it_says_that_it_starts_from_scratch(tmp_path, monkeypatch):
    import huggingface_hub

    def offline(*arguments, **options):
        raise ConnectionError

    gl.use_device("reference")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    data = gl.data.images(colour_folder(tmp_path), size=64)
    recipe = image_recipe(data)
    assert isinstance(recipe.model, gl.models.CNN)
    assert "from scratch" in recipe.description and "Cannot download" in recipe.description
    with pytest.raises(DataError, match="Cannot download"):
        image_recipe(data, "resnet18")
    with pytest.raises(DataError, match=r"is not the model\.safetensors"):
        pretrained.pretrained_resnet18(path=__file__)
    with pytest.raises(UsageError, match="resnet18, cnn"):
        image_recipe(data, "vgg")


@pytest.mark.parametrize("size", [(1, 9), (3, 3), (8, 8), (5, 90)])
def test_small_pictures_train_a_new_network(tmp_path, size):
    gl.use_device("reference")
    gl.seed(0)
    recipe = image_recipe(gl.data.images(colour_folder(tmp_path / "old"), size=size))
    assert "from scratch, since the pictures are small" in recipe.description
    history = recipe.fit(epochs=12, progress=False)
    gl.save(recipe.model, tmp_path / "m")
    model = gl.load(tmp_path / "m")
    kept = gl.evaluate(model, recipe.dataset.validation, loss=nn.functional.cross_entropy)
    assert kept["loss"] == pytest.approx(min(history["val_loss"]), rel=1e-4)
    new = colour_folder(tmp_path / "new", {"blue": 1, "red": 1}, seed=1)
    assert gl.predict(model, new).tolist() == ["blue", "red"]


def accuracy_after_training(recipe, test_folder):
    history = recipe.fit(progress=False)
    test, _, _ = pictures_to_evaluate(test_folder, recipe.model.preprocessing)
    accuracy = gl.evaluate(recipe.model, test, metrics=["accuracy"])["accuracy"]
    print(f"{recipe.description}: test accuracy {accuracy:.4f}", np.round(history["val_loss"], 2))
    return accuracy


@pytest.mark.long
def test_fashion_mnist_as_files(tmp_path):
    require("cpu")
    gl.seed(0)
    train, test = gl.data.fashion_mnist()
    for part, (images, labels), count in ("seen", train, 5000), ("unseen", test, 10_000):
        for number in range(count):
            pixels = np.rint(images[number, ..., 0] * 255).astype(np.uint8)
            write(tmp_path / part / str(labels[number]) / f"{number}.png", pixels)
    recipe = image_recipe(gl.data.images(tmp_path / "seen"))
    assert accuracy_after_training(recipe, tmp_path / "unseen") >= 0.85


@pytest.mark.long
def test_fine_tuning_beats_training_from_scratch(weights):
    if "GRADLOOM_TEST_PHOTOGRAPHS" not in os.environ:
        pytest.skip("Set GRADLOOM_TEST_PHOTOGRAPHS to a folder of photographs in train/ and val/.")
    require("cpu")
    folder = Path(os.environ["GRADLOOM_TEST_PHOTOGRAPHS"])
    data = gl.data.images(folder / "train")
    scores = []
    for network in None, "cnn":
        gl.seed(0)
        scores.append(accuracy_after_training(image_recipe(data, network), folder / "val"))
    assert scores[0] >= scores[1] + 0.1
