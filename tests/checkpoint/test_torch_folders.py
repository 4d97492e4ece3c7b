"""Into and out of torch.distributed.checkpoint's folders, with torch itself on the other side."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import paceline
from tests.checkpoint.states import Tied, assert_same, save, training_state, whole
from tests.checkpoint.test_export import assert_weights, export
from tests.harness import distributed, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def engine_of(world, strategy):
    paceline.seed(world, 5)
    model = Tied().double().eval()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return model, paceline.Engine(world, model, optimizer, scheduler, strategy=strategy)


def test_torch_trains_on_from_an_export(tmp_path, capsys):
    def saving(world):
        model, engine = engine_of(world, paceline.FSDP())
        for step in range(2):
            engine.backward(lambda tokens: model(tokens).square().mean(), [torch.arange(6)])
            engine.step()
            if step == 0:
                save(world, tmp_path / "run", engine=engine)
        return engine.weights()

    def going_on(world):
        state = training_state(world, 2, sharded=True)
        model, optimizer = state["model"].eval(), state["optimizer"]
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(found := {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "out")
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
        model(torch.arange(6).to(world.device)).square().mean().backward()
        optimizer.step()
        return whole(state)["model"]

    expected = run(3, saving)[0]
    assert export(tmp_path / "run", tmp_path / "out", "--format=dcp", "--dtype=float16") == 0
    stored = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    assert stored["model.gate.bias"].properties.dtype == torch.float16
    assert all(key.startswith("model.") for key in stored)
    flags = tmp_path / "run", tmp_path / "out", "--format=dcp", "--with-optimizer"
    assert export(*flags) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    assert export(*flags, "--overwrite") == 0
    torch.testing.assert_close(run(2, going_on)[0], expected, rtol=0, atol=1e-12)


LAYOUTS = {
    "flat": lambda weights, moments: weights,
    "flat, with more": lambda weights, moments: {**weights, "optimizer": moments, "step": 3},
    "named": lambda weights, moments: {"model": weights, "optim": moments, "at": torch.ones(())},
    "nested": lambda weights, moments: {"app": {"model": weights, "optim": moments}},
}


@distributed(2)
def test_load_weights_reads_what_torch_saved(world, tmp_path):
    state = training_state(world, 1, sharded=True, updates=1)
    expected = whole(state)["model"]
    for name, arranged in LAYOUTS.items():
        tree = arranged(*get_state_dict(state["model"], state["optimizer"]))
        dcp.save(tree, checkpoint_id=tmp_path / name)
        for strategy in (paceline.DDP(), paceline.FSDP()):
            _, engine = engine_of(world, strategy)
            assert engine.load_weights(tmp_path / name) == ([], [])
            assert_weights(engine.weights(), expected if world.is_main else {})


def test_several_models_need_a_name(alone, tmp_path):
    models = {"student": Tied().double(), "teacher": Tied().double()}
    dcp.save(models, checkpoint_id=tmp_path, no_dist=True)
    model, engine = engine_of(alone, paceline.DDP())
    with pytest.raises(ValueError, match=r"Choose one of 'student'.*'teacher' with name="):
        engine.load_weights(tmp_path)
    engine.load_weights(tmp_path, name="teacher")
    assert_same(model.gate.bias.data.cpu(), models["teacher"].gate.bias.data)


@pytest.mark.parametrize(
    ("out", "flags", "words"),
    [
        ("out", ["--with-optimizer"], "is for --format dcp"),
        ("out", ["--format=dcp", "--with-optimizer"], "not an Engine with an optimizer"),
        ("out", ["--format=dcp", "--merge"], "--merge is for safetensors"),
        ("out.safetensors", ["--format=dcp"], "give a folder"),
    ],
)
def test_flags_that_do_not_go_together(alone, tmp_path, capsys, out, flags, words):
    save(alone, tmp_path / "run", model=Tied())
    assert export(tmp_path / "run", tmp_path / out, *flags) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / out).exists()
