"""A small GPT with rotary positions, made to learn quickly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    turns: Tensor

    def __init__(self, width: int, heads: int, context: int, dropout: float):
        super().__init__()
        self.head_width = width // heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        # Each block starts as the identity.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)
        frequencies = 1000 ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.arange(context)[:, None, None, None] * frequencies
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        # Heads come first in qkv, so that tensor parallel gives each rank whole ones.
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, -1, 3, self.head_width)
        cos, sin = self.turns[:, :length].to(qkv.dtype)
        first, second = qkv[:, :, :, :2].chunk(2, -1)
        query, key = torch.cat([first * cos - second * sin, first * sin + second * cos], -1).transpose(1, 2).unbind(3)
        mixed = F.scaled_dot_product_attention(query, key, qkv[:, :, :, 2].transpose(1, 2), is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.relu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """A position starts from the `recent` last tokens, each with a table of its own. Attention would take
    hundreds of steps to learn to look there.
    """

    tables: Tensor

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
        self.recent, rows = recent, vocabulary + 1  # one more row stands for the time before the first token
        self.embedding = nn.Embedding(recent * rows, width)
        self.embedding.weight.data.view(recent, -1).mul_(0.7 ** torch.arange(recent).flip(0)[:, None])
        self.register_buffer("tables", torch.arange(recent) * rows + 1, persistent=False)
        self.blocks = nn.ModuleList(Block(width, heads, context, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        windows = F.pad(tokens, (self.recent - 1, 0), value=-1).unfold(1, self.recent, 1)
        x = self.embedding(windows + self.tables).sum(2)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
