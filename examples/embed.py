"""Batch inference: embed each line of a file, in order.

    paceline launch -n 2 examples/embed.py --text lines.txt --out embeddings.npy

Row i of the result belongs to line i, whatever the number of processes.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import paceline


@dataclass
class Settings:
    """Embed the lines of a file."""

    text: Path  # UTF-8 or UTF-16.
    out: Path = Path("embeddings.npy")
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = 64


def read_lines(path):
    try:  # JSON's rule tells UTF-8 from UTF-16, with or without a byte-order mark.
        with path.open(encoding=json.detect_encoding(path.read_bytes())) as file:
            lines = [line.rstrip("\n") for line in file]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 or UTF-16 text: {error}") from None
    if not lines:
        raise SystemExit(f"{path} has no text.")
    return lines


def main(settings):
    world = paceline.init()
    lines = read_lines(settings.text)
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    with world.node.main_first():  # One download for each machine.
        tokenizer = AutoTokenizer.from_pretrained(settings.model)
        model = AutoModel.from_pretrained(settings.model)

    def tokenize(texts):
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def embed(batch):  # The mean over the tokens, at length 1.
        tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize(tokens.sum(1))

    loader = DataLoader(lines, settings.batch_size, collate_fn=tokenize)
    embeddings = torch.cat(world.gather(paceline.Engine(world, model).predict(embed, loader)))
    if world.is_main:
        np.save(settings.out, embeddings.numpy())
        print(f"Embedded {len(embeddings)} lines.")


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
