"""What the context, expert and pipeline axes must all keep."""

import math

import pytest
import torch

import paceline
from paceline import DDP, FSDP
from tests.decoder import IGNORED, Decoder, ragged_batches
from tests.harness import distributed
from tests.layouts import OnGrid, optimizer_of, plainly
from tests.reference import assert_same

# On two ranks. The integration tests have these checks on four and eight.
LAYOUTS = [
    ("context=2", DDP),
    ("context=2", FSDP),
    ("expert=2", DDP),
    ("expert=2", FSDP),
    ("pipeline=2", DDP),
]


def ragged_steps_with_checkpointed_activations(world, layout, kind, folder):
    OnGrid(world, layout, kind, activation_checkpointing=True).assert_trains_plainly()


def batches_that_do_not_count(world, layout, kind, folder):
    """Their mean and their gradient are NaN, and the experts of their rank still serve others."""
    batches = ragged_batches()
    for batch in batches[1], batches[6]:
        batch["labels"].fill_(IGNORED)
        batch["factor"] = math.nan
    OnGrid(world, layout, kind).assert_trains_plainly(batches)


def a_constant_for_a_batch_that_does_not_count(world, layout, kind, folder):
    def loss(batch):
        found = run.loss(batch)
        return found if found.weight else paceline.Loss(torch.zeros(()), 0)

    run, batches = OnGrid(world, layout, kind), ragged_batches()[:5]
    batches[1]["labels"].fill_(IGNORED)
    run.assert_trains_plainly(batches, loss)


def a_step_without_weight(world, layout, kind, folder):
    run, batches = OnGrid(world, layout, kind), ragged_batches()[:3]
    for batch in batches:
        batch["labels"].fill_(IGNORED)
    run.train(run.steps(batches))
    run.assert_weights(run.plain().state_dict(), 0)


def a_skipped_update(world, layout, kind, folder):
    run, batches = OnGrid(world, layout, kind), ragged_batches()
    batches[5]["factor"] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        run.train(run.steps(batches))
    plainly(plain := run.plain(), batches, skip={1})
    run.assert_weights(plain.state_dict())


def outputs_and_metrics_and_two_calls_for_an_update(world, layout, kind, folder):
    run, batches = OnGrid(world, layout, kind), ragged_batches()[:4]

    def loss(batch):
        value = run.loss(batch)
        return paceline.Loss(value.value, value.weight, batch["tokens"], {"twice": 2 * value.value})

    results = [run.engine.backward(loss, step) for step in run.steps(batches * 2)]
    ((want, norm),) = plainly(run.plain(), batches)
    assert run.engine.step().grad_norm.item() == pytest.approx(2 * norm, rel=1e-10)
    assert results[1].metrics["twice"].item() == pytest.approx(2 * want, rel=1e-10)
    assert results[1].weight == sum((batch["labels"] != IGNORED).sum() for batch in batches)
    assert_same(run.grid.data.gather(results[1].outputs), [batch["tokens"] for batch in batches])


def generation_of_unequal_lengths(world, layout, kind, folder):
    def generate(model, batch):
        tokens = batch["tokens"]
        for _ in range(len(tokens) - 1):
            tokens = torch.cat([tokens, model(tokens)[0][:, -1:].argmax(-1)], 1)
        return tokens

    run, batches = OnGrid(world, layout, kind), ragged_batches()[:5]
    got = run.grid.data.gather(run.engine.predict(lambda one: generate(run.model, one), batches))
    assert_same(got, [generate(run.plain(), batch) for batch in batches])
    run.assert_trains_plainly(batches)


def first_weights_and_loaded_ones(world, layout, kind, folder):
    run = OnGrid(world, layout, kind, device="meta")
    run.engine.init_weights()
    lone = OnGrid(world.alone, "tensor=1", build=run.build, device="meta")
    lone.engine.init_weights()
    run.assert_weights(lone.engine.weights(), 0)
    if world.is_main:
        pytest.importorskip("safetensors.torch").save_model(run.plain(), folder / "w.safetensors")
    world.barrier()
    run.engine.load_weights(folder / "w.safetensors")
    run.assert_trains_plainly(ragged_batches()[:4])


def a_checkpoint_that_other_layouts_continue(world, layout, kind, folder):
    """One step on the grid, one under plain FSDP, and the last on the grid again."""
    first = OnGrid(world, layout, kind)
    runs = [first, OnGrid(world, "tensor=1", FSDP, build=first.build, seed=1)]
    for run in [*runs, OnGrid(world, layout, kind, seed=2)]:
        steps = run.steps()
        checkpoints = paceline.Checkpoints(world, folder, {"engine": run.engine, "steps": steps})
        checkpoints.load()
        for step in steps:
            run.train([step])
            checkpoints.save(step.index)
            break
        checkpoints.wait()
    plainly(plain := run.plain(), ragged_batches())
    run.assert_weights(plain.state_dict())


def frozen_layers(world, layout, kind, folder):
    """As under LoRA, and with nothing to train on a pipeline's first stage."""

    def build():
        model = Decoder(experts=4 * ("expert" in layout)).requires_grad_(False)
        for block in model.blocks[2:]:
            block.query.requires_grad_(True)
        return model

    OnGrid(world, layout, kind, build=build).assert_trains_plainly()


def bf16(world, layout, kind, folder):
    options = {"dtype": torch.float32, "precision": "bf16"}
    run, batches = OnGrid(world, layout, kind, **options), ragged_batches()[:4]
    lone = OnGrid(world.alone, "tensor=1", build=run.build, **options)
    got, want = run.train(run.steps(batches)), lone.train(lone.steps(batches))
    assert got[0] == pytest.approx(want[0], rel=0.01)
    dtypes = run.engine.predict(lambda batch: run.model(batch["tokens"])[0].dtype, batches[:3])
    assert set(run.grid.data.gather(dtypes)) == {torch.bfloat16}


CHECKS = [
    ragged_steps_with_checkpointed_activations,
    batches_that_do_not_count,
    a_constant_for_a_batch_that_does_not_count,
    a_step_without_weight,
    a_skipped_update,
    outputs_and_metrics_and_two_calls_for_an_update,
    generation_of_unequal_lengths,
    first_weights_and_loaded_ones,
    a_checkpoint_that_other_layouts_continue,
    frozen_layers,
    bf16,
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("layout", "kind"), LAYOUTS)
@distributed(2)
def test_an_axis_keeps(world, layout, kind, check, tmp_path):
    check(world, layout, kind, tmp_path)


@pytest.mark.parametrize("layout", ["expert=2", "pipeline=2"])
@distributed(2)
def test_dropout_is_that_of_one_process(world, layout):
    def build():
        return Decoder(experts=4, dropout=0.3)

    options = {"build": build, "activation_checkpointing": True}
    run, lone = OnGrid(world, layout, **options), OnGrid(world.alone, "tensor=1", **options)
    assert_same(run.train(), lone.train(), 1e-9)
    run.assert_weights(lone.engine.weights())


@pytest.mark.parametrize("layout", ["context=2", "expert=2"])
@distributed(2)
def test_a_loss_over_the_whole_step(world, layout):
    def trained(run):
        def pooled(batch):
            return run.model.features(batch["tokens"])[0].mean(1)

        def whole(outputs):
            return (torch.cat(outputs) @ torch.cat(outputs).T).logsumexp(1).mean()

        run.engine.backward(pooled, next(iter(run.steps(per_step=3))), step_loss=whole)
        run.engine.step()
        return run.engine.weights()

    run = OnGrid(world, layout)
    want = trained(OnGrid(world.alone, "tensor=1", build=run.build))
    assert_same(trained(run), want if world.is_main else {})


@pytest.mark.parametrize("layout", ["context=2", "pipeline=2"])
@distributed(2)
def test_ranks_that_split_a_model_need_the_same_step(world, layout):
    run = OnGrid(world, layout)
    with pytest.raises(ValueError, match="split one model, but got different batches"):
        run.engine.backward(run.loss, ragged_batches()[world.rank :][:1])
    steps = list(run.steps())
    with pytest.raises(paceline.OutOfStepError, match=r"step 0[\s\S]*step 1"):
        run.engine.backward(run.loss, steps[world.rank])


@pytest.mark.parametrize("axis", ["context", "expert", "pipeline"])
@distributed(2)
def test_what_no_axis_serves_is_refused(world, axis):
    grid, model = world.grid(**{axis: 2}), Decoder(experts=4)
    zero = paceline.DeepSpeed({"zero_optimization": {"stage": 1}})
    with pytest.raises(ValueError, match=f"a grid with {axis}=2 adds up"):
        paceline.Engine(grid, model, bitwise=True)
    with pytest.raises(ValueError, match=f"DeepSpeed does not run on a grid with {axis}=2"):
        paceline.Engine(grid, model, optimizer_of(model), strategy=zero)
    with pytest.raises(ValueError, match="has none"):
        paceline.Engine(grid, torch.nn.Linear(2, 2))
