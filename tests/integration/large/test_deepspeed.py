"""The real DeepSpeed, in float32, against plain PyTorch on one process."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from tests.conformance import CHECKS, Run, batches_of, reference, uneven_data
from tests.harness import attempt, distributed
from tests.integration.large.deepspeed_cases import LIMIT, OFFLOAD, subject, zero
from tests.reference import Block, Tagger, assert_same, seeded, token_loss, windows

STRATEGIES = {
    "1": zero(1),
    "2": zero(2, overlap_comm=True),
    "3": zero(3),
    "2-offload": zero(2, round_robin_gradients=True, **OFFLOAD),
    "3-offload": zero(3, offload_param={"device": "cpu"}, **OFFLOAD),
}
every = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
stages = pytest.mark.parametrize("stage", [1, 2, 3])


def rows(count, width=8):
    return list(torch.randn(count, 4, width, generator=torch.Generator().manual_seed(count)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def trained_alike(world, strategy, build, loss, steps, optimizers=lambda model: [sgd(model)]):
    """Every batch weighs the same."""
    plain, model = seeded(build, torch.float32), seeded(build, torch.float32)
    theirs = optimizers(plain)
    engine = paceline.Engine(world, model, optimizers(model), strategy=strategy)
    for step in steps:
        engine.backward(lambda batch: paceline.Loss(loss(model, batch), 1), world.split(step))
        engine.step()
        plain.zero_grad()
        sum(loss(plain, batch) / len(step) for batch in step).backward()
        for optimizer in theirs:
            optimizer.step()
    assert_weights(world, engine, plain)
    return engine, model, plain


def assert_weights(world, engine, plain):
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {}, LIMIT)


@pytest.mark.parametrize("check", CHECKS)
@every
@distributed(2)
def test_conformance(world, strategy, check, tmp_path):
    check(subject(world, strategy), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        {"stage": 1, **OFFLOAD},
        {"stage": 2, "contiguous_gradients": False, "reduce_scatter": False},
        {"stage": 2, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "none"}},
        {"stage": 3},
    ],
    ids=str,
)
@distributed(2, 3)
def test_other_configs_and_three_processes(world, settings):
    uneven_data(subject(world, paceline.DeepSpeed({"zero_optimization": settings})), None)


@stages
@distributed(2)
def test_each_process_holds_its_share(world, stage):
    run = Run(subject(world, zero(stage)))
    run.train(run.steps(batches_of(6), 2))
    whole = sum(parameter.numel() for parameter in Tagger().parameters())
    assert sum(state["exp_avg"].numel() for state in run.optimizer.state.values()) == whole / 2
    large = run.model.blocks[0].up.weight
    assert large.numel() == (0 if stage == 3 else 128)


@distributed(2)
def test_stage_3_keeps_no_gathered_weight_for_the_backward_pass(world):
    run, kept = Run(subject(world, zero(3))), []

    def loss(batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            value = run.loss(batch)
        assert kept
        assert not [t for t in kept if t.shape in [(8, 16), (16, 8)]]
        return value

    run.engine.backward(loss, batches_of(3))
    assert F.linear is torch._C._nn.linear  # Other models keep torch's.


@every
@distributed(2)
def test_each_backward_adds_its_own_mean_and_one_that_fails_adds_nothing(world, strategy):
    batches, run = batches_of(18), Run(subject(world, strategy))

    def fails_second(batch):
        loss = run.loss(batch)
        if next(calls):
            loss.value.register_hook(lambda _: 1 / 0)
        return loss

    calls = iter([0, 1])
    run.engine.backward(run.loss, world.split(batches[:3]))
    with pytest.raises(ZeroDivisionError):
        run.engine.backward(fails_second, world.split(batches[:4]))
    run.engine.backward(run.loss, world.split(batches[3:4]))
    run.engine.step()
    plain = run.subject.plain_model()
    for step in (batches[:3], batches[3:4]):
        tokens, labels = (torch.cat(column) for column in zip(*step, strict=True))
        token_loss(plain(tokens), labels).backward()
    run.subject.optimizer(plain).step()
    run.assert_weights(plain.state_dict())


@pytest.mark.parametrize("strategy", [zero(1), zero(2), zero(2, **OFFLOAD)], ids=["1", "2", "cpu"])
@distributed(2)
def test_batches_may_reach_different_parameters(world, strategy):
    """And a head that no batch of a step reaches gets neither momentum nor decay."""

    def loss(heads, batch):
        return heads[len(batch) - 1](batch).square().mean()

    def step(*lengths):
        return [batch[:length] for batch, length in zip(rows(3), lengths, strict=False)]

    steps = [step(1, 2, 3), step(2, 1), step(3)]
    trained_alike(world, strategy, lambda: nn.ModuleList(Block() for _ in range(3)), loss, steps)


class Awkward(nn.Module):
    """Its method reads weights outside their modules, as attention does, and recomputes."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.shift = nn.Parameter(torch.randn(4, 8))
        self.attention = nn.MultiheadAttention(8, 2)
        self.frozen = Block().requires_grad_(False)
        self.block = Block()
        self.norm = nn.BatchNorm1d(8)
        self.unused = nn.Linear(8, 8)

    def score(self, batch):
        hidden = self.norm(batch * self.shift)
        hidden = self.frozen(self.attention(hidden, hidden, hidden)[0])
        hidden = checkpoint(self.block, hidden, use_reentrant=False)
        return (self.scale * hidden @ self.block.down.weight).square().mean()


@stages
@distributed(2)
def test_any_method_frozen_parts_and_several_optimizers(world, stage):
    def optimizers(model):
        groups = [{"params": model.block.parameters(), "lr": 0.01}, {"params": [model.scale]}]
        rest = nn.ModuleList([model.attention, model.frozen, model.norm, model.unused])
        adagrad = torch.optim.Adagrad([model.shift], initial_accumulator_value=0.1)
        return [torch.optim.NAdam(groups, eps=1e-2), sgd(rest), adagrad]

    trained_alike(world, zero(stage), Awkward, Awkward.score, windows(rows(8), 3), optimizers)


@pytest.mark.parametrize(
    ("first", "second"),
    [(zero(2), zero(2)), (zero(3), zero(3)), (zero(2), paceline.FSDP()), (paceline.DDP(), zero(3))],
    ids=["2-2", "3-3", "2-fsdp", "ddp-3"],
)
@distributed(2)
def test_each_loss_of_a_gan_passes_through_the_other_model(world, first, second):
    def build():
        return nn.ModuleList(nn.Sequential(Block(), Block()) for _ in range(2))

    def loss(pair, sign):
        return lambda batch: sign * pair[1](pair[0](batch)).tanh().mean()

    plain, pair = seeded(build, torch.float32), seeded(build, torch.float32)
    engines = [
        paceline.Engine(world, model, sgd(model), strategy=strategy)
        for model, strategy in zip(pair, (first, second), strict=True)
    ]
    optimizers = [sgd(model) for model in plain]
    for step in windows(rows(6), 3):
        for engine, optimizer, sign in zip(engines, optimizers, (1, -1), strict=True):
            engine.backward(loss(pair, sign), world.split(step))
            engine.step()
            plain.zero_grad()
            loss(plain, sign)(torch.cat(step)).backward()
            optimizer.step()
    for engine, model in zip(engines, plain, strict=True):
        assert_weights(world, engine, model)


@pytest.mark.parametrize("stage", [2, 3])
@distributed(2)
def test_a_teacher_needs_no_optimizer(world, stage):
    def build():
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    teacher, plain_teacher = seeded(build, torch.float32, 1), seeded(build, torch.float32, 1)
    engine = paceline.Engine(world, teacher, strategy=zero(stage))

    def loss(student, batch, teacher):
        with torch.no_grad():
            target = teacher(batch)
        return F.mse_loss(student(batch), target)

    student, plain = seeded(Block, torch.float32), seeded(Block, torch.float32)
    learning = paceline.Engine(world, student, sgd(student))
    learning.backward(lambda batch: loss(student, batch, teacher), world.split(rows(3)))
    learning.step()
    sum(loss(plain, batch, plain_teacher) / 3 for batch in rows(3)).backward()
    sgd(plain).step()
    assert_weights(world, learning, plain)
    with torch.no_grad():
        assert_same(
            world.gather(engine.predict(teacher, rows(3))), list(map(plain_teacher, rows(3))), LIMIT
        )
    assert_weights(world, engine, plain_teacher)


@stages
@distributed(2)
def test_a_group_may_be_added_and_a_parameter_frozen_later(world, stage):
    plain, model = seeded(Block, torch.float32), seeded(Block, torch.float32)
    theirs, optimizer = sgd(plain.up), sgd(model.up)
    engine = paceline.Engine(world, model, optimizer, strategy=zero(stage))
    for one, its in [(plain, theirs), (model, optimizer)]:
        its.add_param_group({"params": one.down.parameters(), "lr": 0.5})
        one.up.bias.requires_grad_(False)
    engine.backward(lambda batch: model(batch).square().mean(), world.split(rows(2)))
    engine.step()
    plain(torch.cat(rows(2))).square().mean().backward()
    theirs.step()
    assert_weights(world, engine, plain)


@distributed(2)
def test_dropout_draws_as_under_ddp(world):
    def weights(strategy):
        model = seeded(lambda: nn.Sequential(Block(), nn.Dropout(), Block()), torch.float32)
        engine = paceline.Engine(world, model, sgd(model), strategy=strategy)
        engine.backward(lambda batch: model(batch).square().mean(), world.split(rows(3)))
        engine.step()
        return engine.weights()

    assert_same(weights(zero(3)), weights(paceline.DDP()), LIMIT)


@pytest.mark.parametrize("config", [{}, {"bf16": {"enabled": "auto"}}], ids=["float32", "bf16"])
@every
@distributed(2)
def test_bf16_keeps_small_updates(world, strategy, config):
    model = nn.Linear(16, 1, bias=False)
    nn.init.constant_(model.weight, 1.001)  # bfloat16 has no such number.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    strategy = paceline.DeepSpeed(strategy.config | config)
    engine = paceline.Engine(world, model, optimizer, strategy=strategy, precision="bf16")
    for _ in range(10):
        engine.backward(lambda batch: model(batch).mean(), [torch.ones(2, 16)])
        engine.step()
    assert model.weight.dtype == (torch.bfloat16 if config else torch.float32)
    assert_same(engine.weights(), {"weight": torch.ones(1, 16)} if world.is_main else {}, LIMIT)


@pytest.mark.parametrize(
    "strategy",
    [
        zero(2, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
        zero(2, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, **OFFLOAD),
        zero(3, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    ],
    ids=["2", "2-offload", "3"],
)
@distributed(2)
def test_bf16_weights_with_float32_sums(world, strategy):
    batches, run = batches_of(21), Run(subject(world, strategy, precision="bf16"))
    norms = [update.grad_norm.item() for _, update in run.train(run.steps(batches, 3))]
    _, history = reference(run.subject, windows(batches, 3))
    assert norms == pytest.approx([norm for _, norm in history], rel=0.02)


@stages
@distributed(2)
def test_fp16_skips_an_overflow_and_lowers_its_scale(world, stage):
    def outcome(strategy):
        batches, run = batches_of(18), Run(subject(world, strategy, precision="fp16"), clip_norm=1)
        for batch in batches:
            batch.append(math.inf if batch is batches[3] else 0.01)
        with pytest.warns(RuntimeWarning, match="skipped"):
            skips = [update.skipped for _, update in run.train(run.steps(batches, 2))]
        assert skips == [False, True, False]
        assert run.engine.state_dict()["loss_scale"]["scale"] == 2**15
        return run.engine.weights()

    assert_same(outcome(zero(stage)), outcome(paceline.DDP()), 1e-4)


@distributed(2)
def test_compile_under_stage_2(world):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        uneven_data(subject(world, zero(2), compile=True), None)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@distributed(2)
def test_what_cannot_work_is_refused(world):
    def refused(match, layout, strategy, kind=torch.optim.SGD, dtype=torch.float32, **options):
        model = seeded(Block, dtype)
        with pytest.raises(ValueError, match=match):
            paceline.Engine(layout, model, kind(model.parameters()), strategy=strategy, **options)
        assert_same(model.state_dict(), seeded(Block, dtype).state_dict(), 0)

    refused("all 2 processes", world.alone, zero(2))
    refused("does not split layers", world.grid(tensor=2), zero(2))
    refused("Adafactor", world, zero(2), torch.optim.Adafactor)
    refused("float64", world, zero(3), dtype=torch.float64)
    refused("compile=True", world, zero(3), compile=True)
    refused("differs between processes", world, zero(1 + world.rank))
    refused("reduce_bucket_sise", world, zero(3, reduce_bucket_sise=5))
    refused("clip_norm=None", world, zero(2, {"gradient_clipping": 1.0}))
    with pytest.raises(ValueError, match="statistics"):
        strategy = zero(3, {"bf16": {"enabled": "auto"}})
        paceline.Engine(world, nn.BatchNorm1d(8), strategy=strategy, precision="bf16")
    model = Block()
    model.up.requires_grad_(False)
    strategy = zero(3, {"gradient_clipping": 1.0})
    engine = paceline.Engine(world, model, sgd(model), strategy=strategy, clip_norm=1)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(ValueError, match="sharded already"):
        paceline.Engine(world, model, strategy=zero(3))
    model.up.requires_grad_(True)
    with pytest.raises(RuntimeError, match="was frozen"):
        engine.backward(lambda batch: model(batch).sum(), rows(1))


@distributed(2)
def test_a_transformers_model_trains_and_generates_under_stage_3(world):
    from transformers import LlamaConfig, LlamaForCausalLM

    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = LlamaConfig(
            vocab_size=16, num_hidden_layers=2, eos_token_id=None, tie_word_embeddings=True, **sizes
        )
        model = LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def generated(model, **options):
        # One process makes 2 tokens while the other makes 5.
        return lambda tokens: model.generate(tokens, max_new_tokens=3 * len(tokens) - 1, **options)

    def loss(model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    batches = [tokens for tokens, _ in batches_of(9)]
    engine, model, plain = trained_alike(world, zero(3), build, loss, [batches])
    prompts = [batches[0][:1], batches[1][:2], batches[2][:1]]
    got = world.gather(engine.predict(generated(model, synced_gpus=True), prompts))
    assert_same(got, list(map(generated(plain.eval()), prompts)), 0)


def test_batches_that_run_different_modules_raise_under_stage_3():
    def diverge(world):
        heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        engine = paceline.Engine(world, heads, sgd(heads), strategy=zero(3))
        engine.backward(lambda batch: heads[world.rank](batch).sum(), rows(1))

    assert [type(outcome) for outcome in attempt(2, diverge)] == [paceline.OutOfStepError] * 2


ALONE = """
import os, paceline
from tests.conformance import uneven_data
from tests.integration.large.deepspeed_cases import subject, zero
world = paceline.init()
for stage in (1, 2, 3):
    uneven_data(subject(world, zero(stage)), None)
assert not {"LOCAL_RANK", "DS_ACCELERATOR"} & set(os.environ)
"""


def test_plain_python_prints_nothing_and_compiles_nothing(tmp_path, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", ALONE],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
