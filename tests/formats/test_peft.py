"""Adapters alone, against the PEFT library."""

import json

import numpy as np
import pytest
from command_line import succeed
from oracle import integers
from published import their_logits, theirs, torch, write_tiny
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.errors import DataError, UsageError

peft = pytest.importorskip("peft")
IDS = integers(0, 283, 1, 12)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    families = "gpt2", "llama", "phi3"
    return {x: write_tiny(tmp_path_factory.mktemp(x), x) for x in families}


def with_adapters(folder):
    model, generator = gl.lora(gl.load(folder), 4, alpha=6), np.random.default_rng(0)
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.assign(generator.normal(0, 0.1, parameter.shape))
    return model


def by_peft(base, folder, **config):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **config)
    model = peft.get_peft_model(theirs(base), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama", "phi3"])
def test_peft_gives_our_logits_and_the_adapters_come_back(bases, tmp_path, family):
    model = with_adapters(bases[family])
    gl.save(model, tmp_path / "tuned")
    succeed(f"convert {tmp_path}/tuned {tmp_path}/out --to peft")
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").eval()
    np.testing.assert_allclose(their_logits(oracle, IDS), model(IDS), atol=2e-5)
    assert not np.allclose(model(IDS), gl.load(bases[family])(IDS), atol=0.1)
    again = gl.load(tmp_path / "out")
    assert (again.lora_rank, again.lora_alpha) == (4, 6)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(again.state_dict()[name], value)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {}),
        ("llama", {}),  # only the query and the value
        ("llama", {"target_modules": "all-linear", "r": 32, "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"0.self_attn.q_proj": 20}}),
        ("phi3", {"target_modules": ["gate_up_proj", "o_proj"], "layers_to_transform": [1]}),
    ],
)
def test_we_give_the_logits_of_pefts_adapters(bases, tmp_path, family, config):
    oracle = by_peft(bases[family], tmp_path / "adapters", **config)
    succeed(f"convert {tmp_path}/adapters {tmp_path}/own.safetensors")
    logits = gl.load(tmp_path / "own.safetensors")(IDS)
    np.testing.assert_allclose(logits, their_logits(oracle, IDS), atol=5e-5)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"alpha_pattern": {".*q_proj": 2}}, "alpha_pattern"),
    ],
)
def test_other_adapters_are_refused_by_name(bases, tmp_path, config, named):
    by_peft(bases["llama"], tmp_path, **config)
    with pytest.raises(DataError, match=f"{named}.*does not implement"):
        gl.load(tmp_path)


def test_the_base_is_named_only_while_it_has_its_weights(bases, tmp_path):
    model = gl.load(bases["llama"])
    with pytest.raises(UsageError, match="no adapters"):
        gl.export_peft(model, tmp_path)
    model.final_norm.weight.assign(model.final_norm.weight + 0.01)
    with pytest.warns(UserWarning, match="names no base model"):
        gl.export_peft(gl.lora(model, 2), tmp_path)
    with pytest.raises(DataError, match="--base"):
        gl.load(tmp_path)
    with pytest.raises(DataError, match=r"Check that .* is the model"):
        gl.load(tmp_path, base=write_tiny(tmp_path / "wider", "llama", hidden_size=80))
    assert gl.load(tmp_path, base=bases["llama"], weights="q4").lora_rank == 2
    gl.export_peft(model, tmp_path, base="owner/name")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "owner/name"
