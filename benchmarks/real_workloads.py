"""Nine models of the kinds that people train, as data. `real_models` builds them in PyTorch.

Both sides run that same module, ours through gl.import_torch. A step is forward, the loss,
backward, clipping to a joint norm of 1, and AdamW.
"""

from dataclasses import dataclass

import numpy as np

MAX_GRADIENT_NORM = 1.0
_CPU_SHARE = 16  # a CPU's batch is so many times smaller


@dataclass(frozen=True)
class RealModel:
    source: str  # where `real_models` finds it: a library, a colon, and that library's name for it
    batch: int
    runs_on_cpu: bool = True
    has_dropout: bool = False

    @property
    def cpu_batch(self):
        return max(1, self.batch // _CPU_SHARE)

    def sizes(self):
        return self.source

    def data(self, batch):
        """The model's arguments, and last the targets."""
        return self._draw(np.random.default_rng(0), batch)


@dataclass(frozen=True)
class ImageClassifier(RealModel):
    side: int = 224
    classes: int = 1000

    def _draw(self, generator, batch):
        images = generator.standard_normal((batch, 3, self.side, self.side), np.float32)
        return images, generator.integers(0, self.classes, batch, np.int32)


@dataclass(frozen=True)
class Denoiser(RealModel):
    side: int = 64

    def _draw(self, generator, batch):
        return tuple(generator.standard_normal((2, batch, 3, self.side, self.side), np.float32))


@dataclass(frozen=True)
class TextClassifier(RealModel):
    """Each text has at least half of the tokens, and padding after them."""

    tokens: int = 128
    vocab_size: int = 30_522
    classes: int = 2

    def _draw(self, generator, batch):
        lengths = generator.integers(self.tokens // 2, self.tokens, (batch, 1), endpoint=True)
        mask = (np.arange(self.tokens) < lengths).astype(np.int32)
        ids = generator.integers(1, self.vocab_size, mask.shape, np.int32) * mask
        return ids, mask, generator.integers(0, self.classes, batch, np.int32)


@dataclass(frozen=True)
class Decoder(RealModel):
    tokens: int = 1024
    vocab_size: int = 32_000
    settings: tuple = ()  # (name, value) for transformers' configuration

    def _draw(self, generator, batch):
        return tuple(generator.integers(0, self.vocab_size, (2, batch, self.tokens), np.int32))


@dataclass(frozen=True)
class Recommender(RealModel):
    fields: int = 26
    rows: int = 500_000
    width: int = 32

    def _draw(self, generator, batch):
        ids = generator.zipf(1.1, (batch, self.fields)) % self.rows
        return ids.astype(np.int32), generator.integers(0, 2, batch, np.int32)


def _llama(batch, tokens, vocab_size, layers, width, heads, key_heads, hidden, is_tied):
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": hidden,
        "tie_word_embeddings": is_tied,
    }
    sizes = {"tokens": tokens, "vocab_size": vocab_size, "settings": tuple(settings.items())}
    return Decoder("transformers:llama", batch, runs_on_cpu=False, **sizes)


REAL_MODELS = {
    "resnet-50": ImageClassifier("torchvision:resnet50", 64),
    "mobilenet": ImageClassifier("torchvision:mobilenet_v2", 64, has_dropout=True),
    "convnext": ImageClassifier("timm:convnext_tiny", 32),
    "vit": ImageClassifier("timm:vit_small_patch16_224", 64),
    "bert": TextClassifier("transformers:bert", 32, has_dropout=True),
    "llama-135m": _llama(4, 1024, 49_152, 30, 576, 9, 3, 1536, is_tied=True),
    "llama-wide": _llama(1, 4096, 32_000, 4, 2048, 16, 8, 6144, is_tied=False),
    "unet": Denoiser("benchmarks:unet", 32),
    "recommender": Recommender("benchmarks:recommender", 4096),
}
