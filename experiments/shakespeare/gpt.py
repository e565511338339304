"""A small GPT with rotary positions, made to learn quickly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Causal self-attention and then an MLP, each after a norm and added to its input. See `GPT` for the arguments."""

    turns: Tensor  # the cosine and the sine of each position's rotary angles

    def __init__(self, width: int, heads: int, context: int, dropout: float):
        super().__init__()
        self.head_width = width // heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        # Each block starts as the identity.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)
        frequencies = 1000 ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.arange(context)[:, None, None, None] * frequencies
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Transform a tensor of shape (batch, length, width)."""
        batch, length, _ = x.shape
        # Heads come first in qkv, so that tensor parallel gives each rank whole ones.
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, -1, 3, self.head_width)
        cos, sin = self.turns[:, :length].to(qkv.dtype)
        first, second = qkv[:, :, :, :2].chunk(2, -1)  # the two halves of each query and key, which turn together
        rotated = torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
        query, key = rotated.transpose(1, 2).unbind(3)
        value = qkv[:, :, :, 2].transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.relu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """A language model from (batch, length) tokens to (batch, length, vocabulary) logits.

    Args:
        vocabulary: The number of different tokens.
        context: The greatest length of an input.
        width: The size of each position's vector. It must be a multiple of twice the heads.
        layers: The number of blocks.
        heads: The number of attention heads.
        dropout: The probability of dropping an output of attention or of the MLP.
        recent: How many of the latest tokens a position's vector starts from, each with an embedding table of its
            own. Attention would take hundreds of steps to learn to look at them.
    """

    tables: Tensor  # the row of `embedding` at which token 0 of each table lies

    def __init__(
        self,
        vocabulary: int,
        context: int = 64,
        width: int = 128,
        layers: int = 4,
        heads: int = 4,
        dropout: float = 0.0,
        recent: int = 4,
    ):
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width must be a multiple of twice the heads, but {width} is not one of {2 * heads}")
        self.recent = recent
        rows = vocabulary + 1  # One more row, that of token -1, stands for the time before the first token.
        self.embedding = nn.Embedding(recent * rows, width)
        # The further back a token lies, the less it counts at the start.
        self.embedding.weight.data.view(recent, -1).mul_(0.7 ** torch.arange(recent).flip(0)[:, None])
        self.register_buffer("tables", torch.arange(recent) * rows + 1, persistent=False)
        self.blocks = nn.ModuleList(Block(width, heads, context, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits of the next token at each position."""
        windows = F.pad(tokens, (self.recent - 1, 0), value=-1).unfold(1, self.recent, 1)
        x = self.embedding(windows + self.tables).sum(2)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
