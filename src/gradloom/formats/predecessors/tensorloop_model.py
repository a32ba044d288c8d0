"""tensorloop's language model, in each of the forms that its releases gave it."""

from collections.abc import Callable
from typing import NamedTuple

from gradloom import nn
from gradloom.errors import ShapeError
from gradloom.formats.predecessors.layers import as_ids
from gradloom.nn import functional as F
from gradloom.nn.checks import check_choice, checked_size
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class Design(NamedTuple):
    has_residuals: bool
    norm: Callable[[int, float], nn.Module] | None
    eps: float = 0.0


# By the first release that had them. Model files store these names.
DESIGNS = {
    "1.4": Design(True, nn.LayerNorm, 1e-5),
    "1.5": Design(False, None),
    "2.1.68": Design(True, None),
    "2.1.69": Design(True, nn.RMSNorm, 1e-6),
    "2.1.78": Design(True, nn.RMSNorm, 1e-6),  # which also saves the gains
}


class Block(nn.Module):
    """Attention with one head and no output projection, and then a feed-forward network."""

    def __init__(self, width: int, version: str) -> None:
        self.has_residuals, norm, eps = DESIGNS[version]
        self.attention_norm = nn.Identity() if norm is None else norm(width, eps)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.mlp_norm = nn.Identity() if norm is None else norm(width, eps)
        self.up = nn.Linear(width, 4 * width)
        self.activation = nn.GELU("tanh") if version.startswith("1.") else nn.ReLU()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        seen = self.attention_norm(x)[:, None]  # [batch, one head, time, width]
        mixed = F.scaled_dot_product_attention(
            self.query(seen), self.key(seen), self.value(seen), is_causal=True
        ).reshape(x.shape)
        x = x + mixed if self.has_residuals else mixed
        fed: Tensor = self.down(self.activation(self.up(self.mlp_norm(x))))
        return x + fed if self.has_residuals else fed


class TensorloopTransformer(nn.Module):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size].

    Without a table of positions any time will do, and `context` is only what gl.generate keeps.
    """

    _argument_names = ("vocab_size", "context", "layers", "width", "version", "has_positions")

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        width: int,
        version: str,
        has_positions: bool,
    ) -> None:
        check_choice(self, "version", version, *DESIGNS)
        self.vocab_size = checked_size(self, "vocab_size", vocab_size)
        self.context = checked_size(self, "context", context)
        self.layers = 0 if layers == 0 else checked_size(self, "layers", layers)
        self.width = checked_size(self, "width", width)
        self.version, self.has_positions = version, bool(has_positions)
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(context, width) if has_positions else None
        self.blocks = nn.ModuleList(Block(width, version) for _ in range(self.layers))
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: TensorLike) -> Tensor:
        ids = as_ids(tokens)
        if ids.ndim != 2:
            raise ShapeError(
                f"{type(self).__name__} expects token ids [batch, time], but got shape "
                f"{ids.shape}. Add a batch axis with ids[None]."
            )
        x = self.token_embedding(ids)
        if self.position_embedding is not None:
            if ids.shape[1] > self.context:
                raise ShapeError(
                    f"{type(self).__name__} expects at most {self.context} tokens, but got shape "
                    f"{ids.shape}. Keep the last ones with ids[:, -{self.context}:]."
                )
            x = x + self.position_embedding.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(x)
        return logits
