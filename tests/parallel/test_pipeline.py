import copy
import itertools

import pytest
import torch
from torch import nn

import paceline
from paceline.parallel.pipeline.schedule import one_f_one_b
from paceline.tensors.device import to_device
from tests.decoder import Decoder, ragged_batches, scored
from tests.harness import attempt, distributed
from tests.layouts import OnGrid, held_elements, optimizer_of, plainly, saved_bytes
from tests.reference import assert_same


def runs_to_its_end(schedules):
    """As under NCCL: a transfer ends only when it is next in line at both of its ends."""
    queues = [[one for one in schedule if " " in one[0]] for schedule in schedules]
    pairs = [("send activations", "receive activations"), ("receive gradients", "send gradients")]
    while any(queues):
        for earlier, later in itertools.pairwise(queues):
            if earlier and later and (earlier[0][0], later[0][0]) in pairs:
                assert earlier.pop(0)[1] == later.pop(0)[1]
                break
        else:
            return False
    return True


def test_no_schedule_deadlocks_or_holds_more_than_it_must():
    for stages, count in itertools.product(range(2, 10), range(1, 20)):
        schedules = [list(one_f_one_b(stage, stages, count)) for stage in range(stages)]
        assert runs_to_its_end(schedules)
        for stage, schedule in enumerate(schedules):
            for name in "forward", "backward":
                assert [index for one, index in schedule if one == name] == list(range(count))
            held = itertools.accumulate((n == "forward") - (n == "backward") for n, _ in schedule)
            assert max(held) == min(stages - stage, count)


def test_returning_a_gradient_first_would_deadlock():
    first, last = (list(one_f_one_b(stage, 2, 2)) for stage in range(2))
    last.remove(("receive activations", 1))
    last.insert(last.index(("send gradients", 0)) + 1, ("receive activations", 1))
    assert not runs_to_its_end([first, last])


@distributed(3)
def test_a_middle_stage_passes_on_the_balancing_losses_and_holds_no_embedding(world):
    run = OnGrid(world, "pipeline=3", build=lambda: Decoder(3, experts=4))
    plain = run.assert_trains_plainly()
    own = [plain.scale, *plain.norm.parameters(), *plain.blocks[world.rank].parameters()]
    own += [plain.embed.weight] * (world.rank != 1)
    moments = [state["exp_avg"] for state in run.optimizer.state.values()]
    assert held_elements(run.model.parameters()) == held_elements(moments) == held_elements(own)
    assert run.model.head.weight is run.model.embed.weight


@distributed(2)
def test_two_stages_hold_activations_for_at_most_two_of_eight_batches(world):
    def kept(count):
        with saved_bytes(run.model) as found:
            run.train(run.steps(ragged_batches([(2, 16)]) * count, count))
        return found["most"]

    run = OnGrid(world, "pipeline=2")
    assert kept(8) == pytest.approx((2 - world.rank) * kept(1), rel=0.05)


@pytest.mark.parametrize("kind", ["Adagrad", "Adafactor", "SGD"])
@distributed(2)
def test_optimizers_with_other_kinds_of_state(world, kind, tmp_path):
    def optimizer(model):
        return getattr(torch.optim, kind)(model.parameters(), lr=0.01)

    first, second = (OnGrid(world, "pipeline=2", optimizer=optimizer, seed=n) for n in (0, 1))
    first.train(first.steps(ragged_batches()[:4]))
    checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": first.engine})
    checkpoints.save(0)
    checkpoints.wait()
    paceline.Checkpoints(world, tmp_path, {"engine": second.engine}).load()
    second.train(second.steps(ragged_batches()[4:]))
    plainly(plain := first.plain(), ragged_batches(), optimizer(plain))
    second.assert_weights(plain.state_dict(), 1e-8)


@distributed(2)
def test_a_gradient_that_awaits_its_update_is_saved(world, tmp_path):
    first, second = (OnGrid(world, "pipeline=2", seed=seed) for seed in (0, 1))
    first.engine.backward(first.loss, ragged_batches()[:4])
    checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": first.engine})
    checkpoints.save(0)
    checkpoints.wait()
    paceline.Checkpoints(world, tmp_path, {"engine": second.engine}).load()
    second.engine.step()
    plainly(plain := first.plain(), ragged_batches()[:4])
    second.assert_weights(plain.state_dict())


@distributed(2)
def test_a_write_reaches_its_stage_and_a_sum_over_the_stages_is_refused(world):
    run = OnGrid(world, "pipeline=2")
    plain = run.plain()
    for model in run.model, plain.to(world.device):
        torch.manual_seed(0)
        for parameter in model.parameters():
            nn.init.normal_(parameter).data.clamp_(-0.2, 0.2)
    run.assert_weights(plain.state_dict(), 0)
    run.engine.backward(run.loss, ragged_batches()[:2])
    for use in (
        lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 1),
        lambda: sum(parameter.grad.norm() for parameter in run.model.parameters()).item(),
        lambda: torch.save(run.model.state_dict(), "/dev/null"),
    ):
        with pytest.raises(RuntimeError, match="another stage of the pipeline holds"):
            use()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(run.model)
    with pytest.raises(RuntimeError, match=r"Run it in engine\.predict, or under torch\.no_grad"):
        scored(run.model, to_device(ragged_batches()[0], world.device))
    with pytest.raises(ValueError, match="step_loss needs all of a step's outputs"):
        run.engine.backward(run.loss, ragged_batches()[:2], step_loss=sum)
    with pytest.raises(ValueError, match="is sharded already"):
        paceline.Engine(world, run.model)


class Residual(Decoder):
    """Its blocks' results are added outside them, and a layer before them feeds each."""

    def __init__(self):
        super().__init__()
        self.timing = nn.Linear(1, 4)
        self._modules = {"timing": self.timing} | self._modules

    def features(self, tokens, kept=None):
        hidden = self.embed(tokens)
        angles = self.timing(torch.arange(tokens.shape[1])[:, None].to(hidden))
        for block in self.blocks:
            hidden = hidden + block(hidden, angles, None)[0].tanh()
        return hidden, 0


@distributed(2, 3)
def test_code_between_the_blocks_works(world):
    OnGrid(world, f"pipeline={world.size}", build=Residual).assert_trains_plainly()


@distributed(2)
def test_a_batch_may_leave_the_model_out(world):
    run, batches = OnGrid(world, "pipeline=2"), ragged_batches()[:4]

    def loss(batch):
        is_short = batch["tokens"].shape[1] < 3
        return paceline.Loss(batch["tokens"].new_zeros(()), 0) if is_short else run.loss(batch)

    assert_same(
        run.train(run.steps(batches), loss), plainly(run.plain(), batches[:2] + batches[3:])
    )


class Centring(Decoder):
    """Only the last stage comes to its buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))
        self.statistics = nn.BatchNorm1d(16, affine=False)

    def forward(self, tokens, kept=None):
        logits, balance = super().forward(tokens, kept)
        self.centre.lerp_(logits.detach().mean(), 0.1)
        return self.statistics(logits.mT).mT, balance


@distributed(2)
def test_buffers_outside_the_blocks_are_the_last_stages(world):
    OnGrid(world, "pipeline=2", build=Centring).assert_trains_plainly()


class Summing(torch.optim.SGD):
    def step(self):
        found = (p.grad for p in self.param_groups[0]["params"] if p.grad is not None)
        self.param_groups[0]["total"] = sum(gradient.sum().item() for gradient in found)


@distributed(2)
def test_what_is_refused_on_every_stage(world):
    grid, model = world.grid(pipeline=2), Decoder(2)
    model.first = nn.Linear(2, 2)
    model._modules = {"first": model.first, "blocks": model.blocks, "last": model.first}
    with pytest.raises(ValueError, match="are one module, which two stages would have to run"):
        paceline.Engine(grid, model, optimizer_of(model))
    run = OnGrid(world, "pipeline=2", optimizer=lambda model: Summing(model.parameters()))
    with pytest.raises(ValueError, match="Summing optimizers differ in 'total'"):
        run.train()


def twice(run, batch):
    return scored(run.model, batch)[0] + scored(run.model, batch)[0]


def penalised(run, batch):
    return scored(run.model, batch)[0] + sum(p.square().sum() for p in run.model.parameters())


@pytest.mark.parametrize(
    ("loss", "reason"), [(twice, "once for each batch"), (penalised, "cannot compute the loss")]
)
def test_a_loss_that_the_last_stage_refuses_ends_the_first_too(loss, reason):
    def train(world):
        run = OnGrid(world, "pipeline=2")
        try:
            run.train(loss=lambda batch: loss(run, batch))
        except (ValueError, RuntimeError) as error:
            if world.rank == 1:
                world.barrier()
            return error

    first, last = attempt(2, train, fresh=True, timeout=30)
    assert isinstance(first, paceline.OutOfStepError)
    assert reason in str(last) + str(last.__notes__)
