"""Imports architectures that a seed draws, and compares each with PyTorch.

    python -m benchmarks.architectures transformers --count 60 --seed 0 --devices cpu
    python -m benchmarks.architectures timm torchvision --count 20 --devices cuda vulkan

An architecture passes if its outputs are within 1e-4 of PyTorch's, for a batch with other sizes
than the example's, and if its state is within 1e-3 after three steps of SGD. Both are shares of the
largest element, or of 1. Randomness is switched off. An architecture is left out of the count only
if PyTorch itself cannot run it in a small configuration.
"""

import argparse
import copy
import functools
import inspect
import multiprocessing
import random
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch

import gradloom as gl

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from torch_twins import call, difference, output_difference, train_in_pytorch, training_difference

VOCABULARY = 99
# What a configuration's field becomes, by its name.
SMALL = {
    "vocab_size|vocab_size_per_layer_input|(src|tgt|decoder|entity)_vocab_size": VOCABULARY,
    "hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim"
    "|projection_dim|(pooler|attention|output)_hidden_size|(in|out)put_embedding_size|d_embed": 32,
    "(moe_|shared_|shared_expert_|dense_)?intermediate_size(_mlp)?|ffn_dim|d_ff|dff|d_inner|n_inner"
    "|(en|de)coder_ffn_dim|ffn_hidden_size|mlp_dim|hidden_dim": 48,
    "num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth": 2,
    "num_attention_heads|n_heads?|num_heads|(num_)?(en|de)coder_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim|d_kv|d_head|v_head_dim|kv_channels|qk_nope_head_dim|qk_rope_head_dim": 8,
    "rotary_dim|num_(local_)?experts|n_routed_experts|num_conv_pos_embedding_groups": 4,
    "num_experts_per_tok|moe_k|moe_topk": 2,
    "n_group|topk_group|first_k_dense_replace": 1,
    "(q|kv)_lora_rank|num_conv_pos_embeddings|max_source_positions|mamba_chunk_size": 16,
    "mamba_n_heads|mamba_d_head|mamba_d_state|mamba_num_heads|mamba_head_dim": 8,
}
RANDOMNESS = re.compile("drop(?!_last)|jitter|mask_(time|feature)_prob|stochastic_depth")
HEADS = ("MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
HEADS += ("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")


def small_fields(config):
    """Keyword arguments for a small configuration of the same class."""
    import transformers

    fields = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            fields[name] = {"model_type": value.model_type, **small_fields(value)}
        elif type(value) is float and RANDOMNESS.search(name):
            fields[name] = 0.0
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            fields[name] = value if value < VOCABULARY else 3 + value % 5
        elif name == "image_size" and type(value) is int:
            patch = getattr(config, "patch_size", None)
            fields[name] = min(value, 8 * patch if type(patch) is int and patch > 7 else 224)
        elif type(value) is int:
            fields.update((name, n) for names, n in SMALL.items() if re.fullmatch(names, name))
        elif isinstance(value, list | tuple) and value and type(value[0]) is int:
            if name in ("depths", "num_hidden_layers"):
                fields[name] = [min(depth, 2) for depth in value]
            elif name in ("hidden_sizes", "conv_dim") and max(value) > 256:
                fields[name] = [max(width // 64, 1) * 8 for width in value]
    if "num_heads" in vars(config) and "num_heads" not in fields:  # one count for each stage
        fields |= {"embed_dim": 24} if "embed_dim" in fields else {}
    if "head_dim" in fields and "kv_lora_rank" not in fields and config.head_dim:
        fields |= {"num_key_value_heads": 2} if "num_key_value_heads" in fields else {}
    return fields


def transformers_inputs(module, head, batch, length):
    config, names = module.config, inspect.signature(module.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    inputs = {}
    main = [module.main_input_name] if isinstance(module.main_input_name, str) else []
    if hasattr(config, "vision_config") and head is None and "logit_scale" in dir(module):
        main = ["input_ids", "pixel_values"]
    if "input_ids" in main:
        inputs["input_ids"] = torch.randint(10, VOCABULARY, (batch, length))
        if "attention_mask" in names:
            inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
            inputs["attention_mask"][0, -2:] = 0
    if "pixel_values" in main:
        size = getattr(vision, "image_size", None) or 64
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        sides = [size] * 2 if isinstance(size, int) else size[-2:]
        inputs["pixel_values"] = torch.randn(
            batch, *frames, getattr(vision, "num_channels", 3), *sides
        )
    if "input_values" in main:
        is_spectrum = hasattr(config, "num_mel_bins")
        shape = (config.max_length, config.num_mel_bins) if is_spectrum else (400 * length,)
        inputs["input_values"] = torch.randn(batch, *shape)
    if "input_features" in main:
        if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
            shape = config.num_mel_bins, 2 * config.max_source_positions
        else:
            sizes = "input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins"
            shape = 4 * length, next(getattr(config, x) for x in sizes if hasattr(config, x))
        inputs["input_features"] = torch.randn(batch, *shape)
    if head is not None and head.endswith("CLASSIFICATION"):
        inputs["labels"] = torch.randint(2, (batch,))
    elif head is not None:
        inputs["labels"] = torch.randint(10, VOCABULARY, (batch, length))
    elif "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(10, VOCABULARY, (batch, length - 2))
    return inputs


def from_transformers(name):
    import transformers
    from transformers.models.auto import modeling_auto as auto

    tables = {head: getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS}
    head = next((head for head, table in tables.items() if name in table), None)
    if head == "MASKED_LM" and name in tables["SEQ_TO_SEQ_CAUSAL_LM"]:
        head = "SEQ_TO_SEQ_CAUSAL_LM"
    listed = (tables[head] if head else auto.MODEL_MAPPING_NAMES)[name]
    kind = getattr(transformers, listed if isinstance(listed, str) else listed[0])
    fields = small_fields(kind.config_class())
    if kind.config_class().is_encoder_decoder:
        fields.setdefault("decoder_start_token_id", 2)
    config = kind.config_class(**fields)
    return lambda: kind(config), lambda module, *sizes: transformers_inputs(module, head, *sizes)


def pictures(batch, shape):
    """Small ones come in larger batches.

    BatchNorm over only eight values a channel lets one rounding change three steps by a hundredth.
    """
    return torch.randn(batch * (4 if shape[-1] <= 64 else 1), *shape)


def from_timm(name):
    import timm

    def inputs(module, batch, _):
        settings = module.pretrained_cfg
        is_free = not settings.get("fixed_input_size") and "min_input_size" not in settings
        return pictures(batch, (3, 64, 64) if is_free else settings["input_size"])

    def make():
        module = timm.create_model(name, num_classes=10)
        for weight in module.parameters():
            if weight.ndim == 2 and not weight.is_meta and not weight.any():
                torch.nn.init.normal_(weight, std=0.02)  # A head of zeros would hide any mistake.
        return module

    return make, inputs


def from_torchvision(name):
    import torchvision

    side = 299 if "inception" in name else 224 if "vit" in name else 64
    return (
        lambda: torchvision.models.get_model(name, num_classes=10),
        lambda _, batch, length: pictures(batch, (3, side, side)),
    )


def names_in(library):
    if library == "transformers":
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        return sorted(MODEL_MAPPING_NAMES)
    if library == "timm":
        import timm

        # The shortest name of each family is usually one of its small members.
        families = (timm.list_models(module=family) for family in timm.list_modules())
        small = re.compile("atto|femto|pico|nano|tiny|xxs|_xs|_ti|small|_s$|_[a-z]0|18|050|_s[0-9]")
        return [min(x, key=lambda n: (not small.search(n), len(n), n)) for x in families if x]
    import torchvision

    return torchvision.models.list_models(torchvision.models)


def without_randomness(module):
    for part in module.modules():
        for name, value in vars(part).items():
            is_rate = name == "p" and re.search("Drop|Stochastic", type(part).__name__)
            if type(value) is float and (is_rate or RANDOMNESS.search(name)):
                setattr(part, name, 0.0)
    return module


def build(library, name, most_parameters):
    """The module, an example, and inputs of other sizes. PyTorch has run it on both."""
    torch.manual_seed(0)
    make, inputs = globals()[f"from_{library}"](name)
    try:
        with torch.device("meta"):
            count = sum(x.numel() for x in make().parameters())
    except (NotImplementedError, RuntimeError):  # Its constructor computes with tensors.
        count = sum(x.numel() for x in make().parameters())
    if count > most_parameters:
        raise ValueError(f"it has {count:,} parameters")
    module = without_randomness(make())
    example, other = inputs(module, 2, 8), inputs(module, 3, 11)
    with torch.no_grad():
        # BatchNorm gets a batch's statistics. With its first ones, a deep net's outputs vanish.
        norms = {
            x: x.momentum
            for x in module.modules()
            if hasattr(x, "running_mean") and hasattr(x, "momentum")
        }
        for norm in norms:
            norm.momentum = 1.0
        call(module.train(), other)
        for norm, momentum in norms.items():
            norm.momentum = momentum
        call(module.eval(), example)
    return module, example, other


def own_difference(module, example):
    """How far three steps end apart in PyTorch, when each weight starts one rounding away."""
    twins = copy.deepcopy(module).train(), copy.deepcopy(module).train()
    with torch.no_grad():
        for weight in twins[1].parameters():
            weight.copy_(weight.nextafter(torch.randn_like(weight)))
    for twin in twins:
        train_in_pytorch(twin, example)
    first, second = (twin.state_dict() for twin in twins)
    return max(difference(first[name].numpy(), second[name]) for name in first)


def compare(options, job):
    """A verdict, and a line of details."""
    try:
        original, example, other = build(*job, options.most_parameters)
    except Exception as error:
        return "left out", f"{type(error).__name__}: {error}"
    details, passes = [], True
    try:
        gl.use_device(options.devices[0])
        began = time.process_time()
        imported = gl.import_torch(original, example)
        details.append(f"import {time.process_time() - began:.1f} s")
        for device in options.devices:
            gl.use_device(device)
            model, module = copy.deepcopy(imported), copy.deepcopy(original)
            outputs = output_difference(model, module, other)
            state, moved = training_difference(model.train(), module.train(), example)
            details.append(f"{device}: outputs {outputs:.0e}, state {state:.0e} of {moved:.0e}")
            passes &= outputs < 1e-4 and state < 1e-3
        if not passes:
            details.append(f"PyTorch against itself: {own_difference(original, example):.0e}")
    except gl.GradloomError as error:
        return "refused", re.sub(r"/\S*/", "", str(error))
    except Exception as error:
        return "FAILED", "".join(traceback.format_exception(error, limit=-2))
    return "passed" if passes else "DIFFERS", "; ".join(details)


def _report(options, job):
    verdict, details = compare(options, job)
    print(f"{verdict:8} {' '.join(job)}: {' '.join(details.split())[:400]}", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libraries", nargs="+", choices=["timm", "torchvision", "transformers"])
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="start this far into the draw")
    parser.add_argument("--names", nargs="*", help="these of one library, in place of a draw")
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--most-parameters", type=float, default=8e6)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    jobs = [(x, name) for x in options.libraries for name in options.names or names_in(x)]
    if not options.names:
        random.Random(options.seed).shuffle(jobs)
    verdicts = []
    with multiprocessing.get_context("fork").Pool(options.processes, maxtasksperchild=20) as pool:
        for verdict in pool.imap(functools.partial(_report, options), jobs[options.skip :]):
            verdicts += [verdict] * (verdict != "left out")
            if len(verdicts) == options.count:
                break
    print(f"{verdicts.count('passed')} of {len(verdicts)} passed.")


if __name__ == "__main__":
    main()
