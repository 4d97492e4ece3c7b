"""`compile=True`, on a back end of torch's that traces as Inductor does but builds no kernels."""

import contextlib
import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import paceline
from paceline import DDP, FSDP
from tests.conformance import Run, Subject, batches_of, reference
from tests.harness import distributed
from tests.reference import Block, Tagger, assert_same, seeded, windows


@contextlib.contextmanager
def tracing(backend="aot_eager"):
    """Gives dynamo's counts, with nothing left from an earlier test."""
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance("default", force_backend=backend):
        yield counters["stats"]


def compiled(world, model, **options):
    engine = paceline.Engine(world, model, compile=True, **options)
    return lambda batch: engine.backward(lambda x: model(x).float().square().mean(), [batch])


@distributed(1)
def test_like_blocks_share_one_graph(world):
    model = nn.Sequential(nn.Linear(8, 8), *(Block() for _ in range(12)))
    with tracing("eager") as counts:
        compiled(world, model)(torch.ones(2, 8))
    assert dict(counts) == {"unique_graphs": 1, "calls_captured": 4}


@distributed(1)
def test_more_kinds_of_block_than_torchs_limit_are_all_compiled(world):
    widths = range(2, 11)  # The limit is eight.
    model = nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.Tanh()) for n in widths))
    with tracing("eager") as counts:
        compiled(world, model)(torch.ones(2, 2))
    assert counts["unique_graphs"] == len(widths)


class Numbered(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.mix = nn.Linear(2, 2)

    def forward(self, inputs):
        return self.mix(inputs[self.number])


@distributed(1)
def test_blocks_that_each_need_a_graph_are_all_compiled(world):
    model = nn.ModuleList(Numbered(number) for number in range(10))
    engine = paceline.Engine(world, model, compile=True)
    with tracing("eager") as counts:
        engine.backward(lambda x: sum(block(list(x)).sum() for block in model), [torch.ones(10, 2)])
    assert counts["unique_graphs"] == 10


class Recomputing(Block):
    def forward(self, hidden):
        return checkpoint(self.noting, hidden, use_reentrant=False)

    def noting(self, hidden):
        self.has_run = True
        return super().forward(hidden)


@distributed(1)
def test_a_block_that_recomputes_and_sets_a_variable_is_compiled(world):
    model = nn.Sequential(nn.Linear(8, 8), Recomputing(), Recomputing())
    with tracing("eager") as counts:
        compiled(world, model)(torch.ones(2, 8))
    assert (counts["unique_graphs"], model[2].has_run) == (1, True)


@pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])
@distributed(2)
def test_a_model_that_does_not_repeat_is_compiled_whole(world, strategy):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    with tracing("eager") as counts:
        compiled(world, model, strategy=strategy)(torch.ones(2, 4))
    assert dict(counts) == {"unique_graphs": 1, "calls_captured": 3}


@distributed(1)
def test_the_model_stays_the_users_own(world):
    model, tokens = seeded(Tagger), torch.ones(2, 3, dtype=torch.long, device=world.device)
    before = list(model.state_dict()), list(model.modules()), repr(model)
    calls = []
    hook = model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    with tracing("eager") as counts:
        compiled(world, model)(tokens)
        assert (list(model.state_dict()), list(model.modules()), repr(model)) == before
        assert list(inspect.signature(model.blocks[0].forward).parameters) == ["hidden"]
        assert (calls, counts["unique_graphs"]) == ([1], 1)
        hook.remove()

        file = io.BytesIO()
        torch.save(model, file)
        assert b"paceline" not in file.getvalue()
        want = model(tokens)
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        nn.init.zeros_(model.blocks[1].down.weight)
        assert not torch.equal(model(tokens), want)
        for duplicate in copies:  # Each runs on its own weights, and can be compiled in its turn.
            assert_same(duplicate(tokens), want, 0)
        paceline.Engine(world, copies[0], compile=True)
        assert_same(copies[0](tokens), want, 0)
        assert counts["unique_graphs"] == 2


class Dropping(Subject):
    def model(self, seed=0):
        model = super().model(seed)
        for block in model.blocks:
            block.up = nn.Sequential(block.up, nn.Dropout(0.5))
        return model


@distributed(2)
def test_dropout_follows_the_batchs_position(world):
    """The processes compile at different moments, which must draw nothing."""

    def weights(group, compile):
        training = Run(Dropping(group, DDP()), compile=compile)
        training.train(training.steps(batches_of(12), 3, seed=0))
        return training.model.state_dict()

    with tracing() as counts:
        assert_same(weights(world, True), weights(world.alone, False))
    assert counts["unique_graphs"] > 0


@pytest.mark.parametrize("first", [True, False])
@distributed(2)
def test_a_run_resumes_with_or_without_it(world, first, tmp_path):
    subject, batches = Subject(world, DDP()), batches_of(12)
    with tracing("eager") as counts:
        for index, (window, compile) in enumerate([(batches[:2], first), (batches[2:], not first)]):
            training = Run(subject, seed=index, compile=compile)
            checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": training.engine})
            checkpoints.load()
            training.train(training.steps(window, 2))
            checkpoints.save(index)
            checkpoints.wait()
            del checkpoints
    assert counts["unique_graphs"] == 1
    training.assert_weights(reference(subject, windows(batches, 2))[0].state_dict())


class InFullPrecision(nn.Linear):
    def forward(self, inputs):
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs)


@distributed(1)
def test_a_part_outside_autocast_keeps_its_precision_in_backward(world):
    model = seeded(lambda: InFullPrecision(8, 8), torch.float32).to(world.device)
    batch = torch.randn(4, 8, device=world.device)
    (want,) = torch.autograd.grad(model(batch).square().mean(), model.weight)
    with tracing() as counts:
        compiled(world, model, precision="bf16")(batch)
    assert counts["unique_graphs"] == 1
    assert_same(model.weight.grad, want, 1e-6)


@distributed(2)
def test_batch_norm_in_a_compiled_block_keeps_its_statistics(world):
    def buffers(group, compile):
        model = seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        batches = torch.randn(3, 4, 3, dtype=torch.float64).unbind()
        engine = paceline.Engine(group, model, compile=compile)
        engine.backward(lambda x: model(x).exp().mean(), list(group.split(batches)))
        return dict(model.named_buffers())

    with tracing() as counts:
        assert_same(buffers(world, True), buffers(world.alone, False))
    assert counts["unique_graphs"] == 1


@distributed(1)
def test_it_nests_in_a_function_that_the_user_compiles(world):
    model = seeded(Tagger)
    engine = paceline.Engine(world, model, compile=True)
    with tracing("eager") as counts:
        loss = torch.compile(lambda tokens: model(tokens).mean(), fullgraph=True)
        engine.backward(loss, [torch.ones(2, 3, dtype=torch.long)])
    assert counts["unique_graphs"] == 1


@distributed(1)
def test_what_cannot_be_compiled_is_refused(world):
    in_place = nn.Sequential(nn.Linear(2, 2))
    in_place[0].compile(backend="eager")
    for model, message in [
        (torch.compile(nn.Linear(2, 2), backend="eager"), "the model is compiled already"),
        (in_place, "0 is compiled already"),
        (nn.ModuleDict({"a": nn.Linear(2, 2)}), "no forward and no repeated blocks"),
    ]:
        with pytest.raises(ValueError, match=message):
            paceline.Engine(world, model, compile=True)
