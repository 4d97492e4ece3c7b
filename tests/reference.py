"""Plain one-process PyTorch, with no Paceline in it, and the small models that tests train."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, LENGTH, IGNORED = 16, 8, 6, -100


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Tagger(nn.Module):
    """Two repeated blocks, between an embedding and a head that share their weight."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def sentences(count):
    """Pairs of tokens and labels, with from 1 to LENGTH labels scored."""
    generator = torch.Generator().manual_seed(count)
    tokens, labels = torch.randint(VOCAB, (2, count, LENGTH), generator=generator)
    for row in range(count):
        labels[row, 1 + row * 5 % LENGTH :] = IGNORED
    return list(zip(tokens, labels, strict=True))


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def windows(batches, size):
    batches = iter(batches)
    while window := list(itertools.islice(batches, size)):
        yield window


def joined(window):
    """A step's batches as one."""
    return [torch.cat(column) for column in zip(*window, strict=True)]


def seeded(build, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return build().to(dtype)


def assert_same(got, want, limit=1e-10):
    torch.testing.assert_close(got, want, rtol=0, atol=limit, check_device=False)
