"""A small language model with all that the axes must split, in plain PyTorch.

It has rotary positions, grouped heads, a padding mask, tied embeddings, and if asked for, dropout
and a mixture of experts whose blocks also return a balancing loss.
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, HEADS, HEAD, IGNORED = 16, 6, 4, -100
WIDTH = 8
EXPERTS = ("blocks.*.experts",)
# Lengths that no number of ranks divides, and one too short to split.
SHAPES = [(2, 13), (3, 7), (1, 2), (2, 16), (4, 9), (1, 11), (3, 8), (2, 10), (1, 19)]


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.empty(count, WIDTH, 12))
        self.down = nn.Parameter(torch.empty(count, 12, WIDTH))
        self.reset_parameters()

    def reset_parameters(self):
        for weight in self.up, self.down:
            nn.init.normal_(weight, std=0.3)

    def forward(self, tokens, chosen, weights):
        total = torch.zeros_like(tokens)
        for expert in range(self.num_experts):
            rows, slots = (chosen == expert).nonzero(as_tuple=True)
            output = (tokens[rows] @ self.up[expert]).tanh() @ self.down[expert]
            total = total.index_add(0, rows, (output * weights[rows, slots, None]).to(total.dtype))
        return total


class Block(nn.Module):
    def __init__(self, experts, dropout, key_heads):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.query, self.out = nn.Linear(WIDTH, HEADS * HEAD), nn.Linear(HEADS * HEAD, WIDTH)
        self.key, self.value = (nn.Linear(WIDTH, key_heads * HEAD, bias=False) for _ in range(2))
        self.router = nn.Linear(WIDTH, experts or WIDTH)
        self.experts = Experts(experts) if experts else None

    def forward(self, hidden, angles, mask):
        def heads(layer):
            return layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)

        def rotated(x):
            return x * angles.cos() + x.roll(1, -1) * angles.sin()

        normed = self.norm(hidden)
        query, key, value = rotated(heads(self.query)), rotated(heads(self.key)), heads(self.value)
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        hidden = hidden + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        scores = self.router(hidden).softmax(-1)
        if self.experts is None:
            return hidden + scores, None
        weights, chosen = scores.flatten(0, 1).topk(2)
        return hidden + self.experts(hidden.flatten(0, 1), chosen, weights).view_as(hidden), scores


class Decoder(nn.Module):
    def __init__(self, blocks=4, experts=0, dropout=0.0, key_heads=2):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.embed, self.dropout = nn.Embedding(VOCAB, WIDTH), nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(experts, dropout, key_heads) for _ in range(blocks))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def features(self, tokens, kept=None):
        hidden = self.dropout(self.embed(tokens) * self.scale)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        angles = places[:, None] * torch.linspace(
            0.1, 1, HEAD, dtype=hidden.dtype, device=places.device
        )
        mask = None if kept is None else (places[:, None] >= places) & kept[:, None, None]
        balance = 0
        for block in self.blocks:
            hidden, scores = block(hidden, angles, mask)
            if scores is not None:  # Of all tokens' mean, so that no part of them gives it.
                balance = balance + scores.mean((0, 1)).square().sum()
        return self.dropout(self.norm(hidden)) * self.scale, balance

    def forward(self, tokens, kept=None):
        hidden, balance = self.features(tokens, kept)
        return self.head(hidden), balance


def ragged_batches(shapes=SHAPES):
    """Every other one has padding."""
    generator, batches = torch.Generator().manual_seed(1), []
    for number, shape in enumerate(shapes):
        tokens, labels = torch.randint(VOCAB, (2, *shape), generator=generator)
        batches.append({"tokens": tokens, "labels": labels})
        if number % 2:
            batches[-1]["kept"] = kept = torch.ones(shape, dtype=torch.bool)
            kept[0, -3:], labels[0, -3:] = False, IGNORED
    return batches


def scored(model, batch):
    """The mean loss, and what it is the mean of."""
    logits, balance = model(batch["tokens"], batch.get("kept"))
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()) + balance
    return loss * batch.get("factor", 1), (batch["labels"] != IGNORED).sum()
