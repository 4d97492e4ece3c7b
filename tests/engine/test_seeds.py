"""The seeds that a script gives to an engine, or to one `predict`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline import DDP, FSDP, Engine, Loss
from tests.harness import distributed
from tests.reference import WIDTH, Block, assert_same, seeded


class Noisy(Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.randn(WIDTH, dtype=torch.float64) + index


def sampled(group, strategy, calls_before=0, **options):
    model = seeded(lambda: nn.Sequential(Block(), Block()))
    torch.manual_seed(calls_before)
    engine, loader = Engine(group, model, strategy=strategy), DataLoader(Noisy(), 2)
    for _ in range(calls_before):
        group.gather(engine.predict(model, loader))
    return group.gather(engine.predict(lambda x: model(x) + torch.randn_like(x), loader, **options))


@pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])
@distributed(1, 3)
def test_a_seeded_predict_depends_on_the_seed_and_the_position_alone(world, strategy):
    want = sampled(world.alone, DDP(), seed=5)
    assert_same(sampled(world, strategy, calls_before=1, seed=5), want, 0)
    for start in (2, 6, 7, 99):
        assert_same(sampled(world, strategy, seed=5, start=start), want[start:], 0)
    assert not torch.equal(sampled(world, strategy, seed=6)[0], want[0])


@pytest.mark.parametrize("wrong", [{"seed": -1}, {"seed": "a"}, {"start": -1}, {"start": 1.0}])
def test_a_wrong_argument_to_predict_changes_no_later_draw(wrong):
    engine = Engine(paceline.init().alone, Block())
    before = engine.state_dict()["draws"]
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}="):
        engine.predict(print, [], **wrong)
    assert engine.state_dict()["draws"] == before


@distributed(1, 2)
def test_twins_with_seeds_draw_apart_also_after_a_restart(world):
    def draws(seed, state=None):
        model = seeded(Block)
        engine = Engine(world, model, seed=seed)
        if state is not None:
            engine.load_state_dict(state)
        step = next(
            iter(
                paceline.Steps(
                    world, [torch.ones(1, WIDTH).double()] * 2, batches_per_step=2, seed=0
                )
            )
        )
        result = engine.backward(lambda x: Loss(model(x).sum(), output=torch.rand(())), step)
        return [float(one) for one in world.gather(result.outputs)], engine

    assert draws(None)[0] == draws(None)[0] != draws(1)[0] != draws(2)[0] == draws(2)[0]
    state = draws(1)[1].state_dict()
    assert (
        draws(None, state)[0] == draws(1, state)[0] != draws(None, draws(None)[1].state_dict())[0]
    )
    with pytest.raises(ValueError, match="seed=-1"):
        draws(-1)
