"""A language model of a published shape on a GPU, beside transformers and PEFT in bf16.

Decoding is greedy, after a prompt of one token. Its share is the bytes of the matrices that a token
reads, a second, over the card's bandwidth on paper. A prompt is timed up to the first new token. A
LoRA step has adapters of rank 16 on every matrix of the blocks, AdamW, and clipping. The weights
are seeded, and the median of the rounds counts.
"""

import argparse

import numpy as np

import gradloom as gl
from benchmarks.language import median_seconds
from benchmarks.language_shapes import SHAPES, seeded_model, seeded_peer
from benchmarks.options import positive
from gradloom.models.decoding import continuation
from gradloom.models.sampling import Sampling
from gradloom.nn import functional as F

NEW_TOKENS, PROMPT_TOKENS, CONTEXT, RANK = 128, 2048, 1024, 16


def token_ids(*shape):
    return np.random.default_rng(0).integers(49152, size=shape)


def bytes_for_a_token(model):
    read = [*model.blocks.buffers(), *model.head.buffers()]
    return sum(buffer.size * buffer.dtype.itemsize for buffer in read)


def our_writer(model, prompt_tokens, count):
    prompt = token_ids(prompt_tokens).tolist()
    return lambda: list(continuation(model, prompt, count, Sampling(0), model.vocab_size))


def our_step(model, batch_size):
    trained = [x for x in gl.lora(model, RANK).train().parameters() if x.requires_grad]
    optimizer = gl.optim.AdamW(trained, 3e-4, max_grad_norm=1.0)

    @gl.compile(precision="mixed")
    def step(ids):
        loss = F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        optimizer.minimize(loss)
        return loss

    ids = token_ids(batch_size, CONTEXT + 1)
    return lambda: step(ids).item()


def their_reader(model):
    import torch

    ids = torch.tensor(token_ids(1, PROMPT_TOKENS), device=model.device)

    @torch.inference_mode()
    def read():
        return model(ids, use_cache=True, logits_to_keep=1).logits.argmax().item()

    return read


def their_step(model, batch_size):
    import peft
    import torch

    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config).train()
    trained = [x for x in adapted.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-4, fused=True)
    ids = torch.tensor(token_ids(batch_size, CONTEXT), device=model.device)

    def step():
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = adapted(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.large_language", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--peer-device", default="cuda", help="PyTorch's name for it; empty for no peer")
    add("--shape", choices=SHAPES, default="llama-3.2-1b", help="default: %(default)s")
    add("--weights", default="bf16", help="default: %(default)s")
    add("--bandwidth", type=positive(float), default=4800, help="GB/s; default: an H200's")
    add("--batch-size", type=positive(int), default=4, help="default: %(default)s")
    add("--rounds", type=positive(int), default=7, help="default: %(default)s")
    arguments = parser.parse_args()
    info, rounds = gl.use_device(arguments.device), arguments.rounds
    print(f"{arguments.shape} in {arguments.weights} on {info.name} ({info.description})")
    model = seeded_model(arguments.shape, arguments.weights)
    rate = NEW_TOKENS / median_seconds(our_writer(model, 1, NEW_TOKENS), rounds)
    share = rate * bytes_for_a_token(model) / (arguments.bandwidth * 1e9)
    print(f"Decoding: {rate:,.0f} tokens/s, {share:.0%} of {arguments.bandwidth:,g} GB/s")
    ours = [median_seconds(our_writer(model, PROMPT_TOKENS, 1), rounds)]
    ours.append(median_seconds(our_step(model, arguments.batch_size), rounds))
    peers = [None, None]
    if arguments.peer_device:
        peer = seeded_peer(arguments.shape, arguments.peer_device)
        peers[0] = median_seconds(their_reader(peer), rounds)
        peers[1] = median_seconds(their_step(peer, arguments.batch_size), rounds)
    for name, own, theirs in zip(("Prompt", "LoRA step"), ours, peers, strict=True):
        ratio = f", {theirs / own:.2f} times as fast as {theirs * 1e3:.1f} ms" if theirs else ""
        print(f"{name}: {own * 1e3:.1f} ms{ratio}")


if __name__ == "__main__":
    main()
