"""Hub names with a cache of the test's own, and a hub that cannot be reached."""

import functools
import json
import shutil

import huggingface_hub
import pytest
from published import write_tiny
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.errors import DataError
from gradloom.formats.huggingface.adapters import export_peft
from gradloom.formats.huggingface.sources import is_hub_name

NEW, OLD = "a" * 40, "b" * 40
IDS = [[5, 6, 7]]

pytestmark = pytest.mark.filterwarnings("ignore:The Hugging Face hub cannot be reached")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The files of two commits. Only the newer has its weights in shards."""
    new = write_tiny(tmp_path_factory.mktemp("new"), "llama", "bfloat16", "40KB")
    return {NEW: new, OLD: write_tiny(tmp_path_factory.mktemp("old"), "gpt2")}


@pytest.fixture
def snapshot(folders, tmp_path, monkeypatch):
    """The newer commit in a cache like that of `hf download`, which notes no absent files."""
    repository = tmp_path / "hub" / "models--owner--model"
    for reference, commit in {"main": NEW, "v1.0": OLD, "refs/pr/3": OLD}.items():
        (repository / "refs" / reference).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / reference).write_text(commit)
    for commit, folder in folders.items():
        shutil.copytree(folder, repository / "snapshots" / commit)
    for name, more in {
        "try_to_load_from_cache": {},
        "hf_hub_download": {"local_files_only": True},
    }.items():
        own = functools.partial(getattr(huggingface_hub, name), cache_dir=repository.parent, **more)
        monkeypatch.setattr(huggingface_hub, name, own)
    return repository / "snapshots" / NEW


@pytest.mark.parametrize(
    "lacking", ["tokenizer.json", "tokenizer_config.json", "model-00001-*", "config.json"]
)
def test_a_partial_cache_says_that_the_hub_is_unreachable(snapshot, lacking):
    (file,) = snapshot.glob(lacking)
    file.unlink()
    with pytest.raises(DataError, match=f"hub cannot be reached.*has no {file.name}.*connection"):
        gl.load("owner/model")


def test_a_whole_cache_needs_no_hub_and_names_what_it_assumes(snapshot, folders):
    (snapshot / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="cannot be reached.*no generation_config.json"):
        model = gl.load("owner/model")
    assert model.preprocessing is not None
    assert model(IDS).tolist() == gl.load(folders[NEW])(IDS).tolist()


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", OLD])
def test_a_name_may_have_a_revision(snapshot, folders, revision):
    assert gl.load(f"owner/model@{revision}")(IDS).tolist() == gl.load(folders[OLD])(IDS).tolist()


def test_a_revision_is_no_way_out_of_the_cache():
    assert not any(map(is_hub_name, ["a/b@", "a/b@../c", "a/b@c/../../d", "a@b/c", "a/b@c@d"]))


def test_adapters_keep_their_models_revision_where_peft_does(snapshot, tmp_path):
    model = gl.lora(gl.load("owner/model@v1.0"), 2)
    export_peft(model, tmp_path / "adapters")
    config = json.loads((tmp_path / "adapters" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "v1.0")
    assert gl.load(tmp_path / "adapters")(IDS).tolist() == model.eval()(IDS).tolist()
