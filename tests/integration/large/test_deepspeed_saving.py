"""DeepSpeed's state is by parameter name, so it moves between process counts and strategies."""

import functools
import gc

import pytest
import torch
from safetensors.torch import load_file, save_model

import paceline
from paceline.cli import export
from paceline.group.group import comm_of
from paceline.parallel.deepspeed.library import connect
from tests.conformance import Run, batches_of, reference, resuming
from tests.harness import distributed, run
from tests.integration.large.deepspeed_cases import LIMIT, OFFLOAD, subject, zero
from tests.reference import Tagger, assert_same, seeded, token_loss, windows


def test_a_run_passes_through_every_strategy(tmp_path):
    legs = [
        (2, zero(2)),
        (3, zero(3, **OFFLOAD)),
        (2, paceline.FSDP()),
        (3, zero(1)),
        (2, paceline.DDP()),
        (2, zero(3)),
    ]
    batches = batches_of(6 * len(legs))

    def leg(world, number, strategy):
        mine = Run(subject(world, strategy), seed=number)
        checkpoints = paceline.Checkpoints(world, tmp_path / "run", {"engine": mine.engine})
        assert checkpoints.load() == (number - 1 if number else None)
        mine.train([world.split(batches[2 * number : 2 * number + 2])])
        checkpoints.save(number)
        checkpoints.wait()
        model, _ = reference(mine.subject, windows(batches[: 2 * number + 2], 2))
        mine.assert_weights(model.state_dict())
        del checkpoints
        gc.collect()
        return model.state_dict()

    for number, (processes, strategy) in enumerate(legs):
        want = run(processes, leg, number, strategy)[0]
    assert export.main([str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert_same(exported, {key: want[key] for key in exported}, LIMIT)
    assert len(exported) >= len(want) - 1  # Two are tied.


@pytest.mark.parametrize("stage", [2, 3])
@distributed(2)
def test_an_optimizer_may_have_state_already(world, stage):
    batches, mine = batches_of(9), subject(world, zero(stage))
    plain, model = mine.model(), mine.model()
    theirs, optimizer = mine.optimizer(plain), mine.optimizer(model)

    def plain_step(model, optimizer, batch):
        token_loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    plain_step(model, optimizer, batches[0])
    engine = paceline.Engine(world, model, optimizer, strategy=mine.strategy)
    engine.backward(lambda batch: token_loss(model(batch[0]), batch[1]), world.split(batches[1:2]))
    engine.step()
    for batch in batches[:2]:
        plain_step(plain, theirs, batch)
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {}, LIMIT)


@pytest.mark.parametrize(
    ("stage", "built"), [(2, "cpu"), (2, "meta"), (3, "cpu"), (3, "meta"), (3, "zero.Init")]
)
@distributed(2)
def test_load_weights(world, stage, built, tmp_path):
    plain, path = seeded(Tagger, torch.float32, seed=5), str(tmp_path / "model.safetensors")
    if world.is_main:
        save_model(plain, path)
    world.barrier()
    partitioning = functools.partial(
        connect(comm_of(world)).zero.Init, dtype=torch.float32, mem_efficient_linear=False
    )
    with partitioning() if built == "zero.Init" else torch.device(built):
        model = Tagger()
    for one in (model, plain):
        one.blocks[0].requires_grad_(False)
    engine = paceline.Engine(
        world, model, torch.optim.SGD(model.parameters(), 0.1), strategy=zero(stage)
    )
    engine.load_weights(path)
    (tokens, labels), *_ = batches = batches_of(3)
    engine.backward(lambda batch: token_loss(model(batch[0]), batch[1]), world.split(batches))
    engine.step()
    token_loss(plain(tokens), labels).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {}, LIMIT)


@pytest.mark.parametrize("stage", [2, 3])
@distributed(2)
def test_bf16_weights_resume_bit_for_bit(world, stage, tmp_path):
    resuming(subject(world, zero(stage, {"bf16": {"enabled": True}}), precision="bf16"), tmp_path)
