"""`gradloom chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from gradloom.cli import generate as shared
from gradloom.cli.options import DeviceOption, Precision, PrecisionOption
from gradloom.cli.output import tell
from gradloom.data.decoding import normalized
from gradloom.models.generation import DEFAULT_REPLY_TOKENS, chat_tokenizer_of, reply
from gradloom.models.sampling import Sampling
from gradloom.nn import Module

_Message = dict[str, str]


def chat(
    model: shared.LanguageModelArgument,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="How the assistant is to behave.")
    ] = None,
    max_tokens: shared.MaxTokensOption = DEFAULT_REPLY_TOKENS,
    temperature: shared.TemperatureOption = 0.7,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = 0.9,
    repetition_penalty: shared.PenaltyOption = 1.0,
    seed: shared.SeedOption = None,
    weights: shared.WeightsOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = Precision.F32,
) -> None:
    """Talk to a chat model. Each line of standard input is a message."""
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    network = shared.open_model(model, weights, device, precision, seed)
    chat_tokenizer_of(network)
    opening = [] if system is None else [{"role": "system", "content": normalized(system)}]
    turns: list[_Message] = []
    for line in _lines():
        turns.append({"role": "user", "content": normalized(line)})
        while len(turns) > 1 and not _leaves_room(network, opening + turns, max_tokens):
            del turns[:2]
            tell("(The model's context is full, so it forgets the oldest exchange.)")
        answer = ""
        try:
            for piece in reply(network, opening + turns, max_tokens, sampling, is_unchanged=True):
                answer += piece
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        turns.append({"role": "assistant", "content": answer})


def _leaves_room(model: Module, messages: list[_Message], max_tokens: int) -> bool:
    tokenizer = chat_tokenizer_of(model)
    context: int = model.context  # type: ignore[attr-defined]
    length = len(tokenizer.encode(tokenizer.chat_text(messages, opens_reply=True)))
    return length + min(max_tokens, context // 4) <= context


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        tell("Type a message and press Enter. Ctrl-C stops an answer, and /exit ends the chat.")
    while True:
        if is_typed:
            print("\n> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line := line.lstrip("\ufeff").strip():
            yield line
