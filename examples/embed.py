"""Batch inference: embed each line of a file, in order.

    paceline launch -n 2 examples/embed.py --text lines.txt --out embeddings.npy

Row i of the result belongs to line i, whatever the number of processes. Rows are written as they
come, and after an interruption the same command goes on where it stopped.
"""

import hashlib
import itertools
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
    write_every: int = 50  # In batches for each process.


def read_lines(path):
    try:  # JSON's rule tells UTF-8 from UTF-16, with or without a byte-order mark.
        with path.open(encoding=json.detect_encoding(path.read_bytes())) as file:
            lines = [line.rstrip("\n") for line in file]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 or UTF-16 text: {error}") from None
    if not lines:
        raise SystemExit(f"{path} has no text.")
    return lines


class Output:
    """The rows so far, and a note of their number of batches. Only the main process has one."""

    def __init__(self, settings, lines, width):
        job = hashlib.sha256(json.dumps([lines, settings.model, settings.batch_size]).encode())
        # Named by the job, so that another text or model never continues this one.
        self.path = settings.out.with_suffix(f".{job.hexdigest()[:12]}.partial")
        self.note, self.batch_size = self.path.with_suffix(".done"), settings.batch_size
        self.done = int(self.note.read_text()) if self.note.exists() and self.path.exists() else 0
        self.path.parent.mkdir(parents=True, exist_ok=True)
        mode = "r+" if self.done else "w+"
        self.rows = np.lib.format.open_memmap(self.path, mode, np.float32, (len(lines), width))

    def add(self, batches):
        for rows in batches:
            self.rows[self.done * self.batch_size :][: len(rows)] = rows.float().numpy()
            self.done += 1
        self.rows.flush()
        (draft := self.note.with_suffix(".draft")).write_text(str(self.done))
        draft.replace(self.note)


def main(settings):
    world = paceline.init()
    lines = read_lines(settings.text)
    with world.node.main_first():  # One download for each machine.
        tokenizer = AutoTokenizer.from_pretrained(settings.model)
        model = AutoModel.from_pretrained(settings.model)

    def tokenize(texts):
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def embed(batch):  # The mean over the tokens, at length 1.
        tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize(tokens.sum(1))

    loader = DataLoader(lines, settings.batch_size, collate_fn=tokenize)
    output = Output(settings, lines, model.config.hidden_size) if world.is_main else None
    start = world.broadcast(output and output.done)
    mine = paceline.Engine(world, model).predict(embed, loader, start=start)
    for _ in range(start, len(loader), settings.write_every * world.size):
        batches = world.gather(itertools.islice(mine, settings.write_every), to="main")
        if world.is_main:
            output.add(batches)
    if world.is_main:
        output.path.replace(settings.out)
        output.note.unlink()
        print(f"Embedded {len(lines)} lines, from batch {start} on.")


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
