"""`compile=True` with batches of many shapes, and on Inductor, which needs a C++ compiler."""

import pytest
import torch
from torch import nn

import paceline
from tests.conformance import CHECKS, Subject
from tests.harness import distributed, run
from tests.reference import assert_same, seeded


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.dropout = nn.Dropout(0.5)

    def forward(self, hidden):
        return hidden + self.dropout(self.mix(hidden).tanh())


def compare(world):
    """Inductor draws dropout's masks in its own way, which must still follow the position."""
    from torch._dynamo.utils import counters

    def train(group, strategy, seed=0):
        model = seeded(lambda: nn.Sequential(nn.Linear(4, 8), Block(), Block()))
        batches = torch.randn(5, 6, 4, dtype=torch.float64).unbind()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine = paceline.Engine(group, model, optimizer, strategy=strategy, compile=True)
        for step in paceline.Steps(group, batches, batches_per_step=2, seed=seed):
            engine.backward(lambda batch: model(batch).square().mean(), step)
            engine.step()
        return engine.weights()

    counters.clear()
    alone = train(world.alone, paceline.DDP())
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]
    for strategy in (paceline.DDP(), paceline.FSDP()):
        spread = train(world, strategy)
        if world.is_main:
            assert_same(spread, alone)
    assert counters["stats"]["unique_graphs"] == 3
    assert not counters["graph_break"]
    reseeded = train(world.alone, paceline.DDP(), seed=1)
    assert (reseeded["1.mix.weight"] - alone["1.mix.weight"]).abs().max() > 1e-3


def test_inductor_gives_one_result_on_any_number_of_processes():
    run(2, compare, timeout=280)


@pytest.mark.parametrize(
    "strategy", [paceline.DDP(), paceline.FSDP(activation_checkpointing=True)], ids=["ddp", "fsdp"]
)
@distributed(2)
def test_a_compiled_model_conforms(world, strategy, tmp_path):
    from torch._dynamo.utils import counters

    subject = Subject(world, strategy, options={"compile": True})
    counters.clear()
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        for check in CHECKS:
            check(subject, tmp_path)
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
