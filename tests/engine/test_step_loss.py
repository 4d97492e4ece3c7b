"""A loss over the whole step, and side metrics, against a plain loop that holds every batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import paceline
from paceline import DDP, FSDP, Engine, Loss, OutOfStepError
from tests.bits import Trial, assert_as_alone
from tests.harness import attempt, distributed
from tests.reference import WIDTH, Block, assert_same, seeded, windows
from tests.scripts import STRATEGIES, moved


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.offset = nn.Parameter(torch.randn(WIDTH))

    def embed(self, batch):
        """Two views of each row, with a part that has no gradient and one that is no tensor."""
        views = [self.blocks[1](self.blocks[0](self.norm(one))) for one in (batch, batch.flip(1))]
        return {"views": views, "signs": batch[:, 0] > 0, "name": f"{len(batch)} rows"}

    def contrast(self, outputs, with_head):
        first, second = (torch.cat([one["views"][side] for one in outputs]) for side in (0, 1))
        if with_head:  # A unit of FSDP's that only this runs, and a layer that both run.
            first = self.blocks[2](self.norm(first))
        signs = torch.cat([one["signs"] for one in outputs])
        scores = (first + self.offset) @ second.T * self.temperature.exp() + signs
        # The order counts, through this weighting.
        weights = torch.arange(1, len(scores) + 1, device=scores.device)
        return (F.cross_entropy(scores, weights - 1, reduction="none") * weights).mean() / 50


def ragged(count=9, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(2 + n % 3, WIDTH, generator=generator).to(dtype) for n in range(count)]


def start(dtype):
    model = seeded(Encoder, dtype)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def plainly(with_head, device, dtype):
    model, optimizer = start(dtype)
    model.to(device)
    losses = []
    for window in windows(ragged(9, dtype), 4):
        loss = model.contrast([model.embed(moved(one, device)) for one in window], with_head)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return dict(model.state_dict()), losses


def assert_as_plain(world, strategy, with_head, dtype=torch.float64):
    (model, optimizer), limit = start(dtype), 1e-10 if dtype == torch.float64 else 1e-4
    engine, losses = Engine(world, model, optimizer, strategy=strategy), []
    for window in windows(ragged(9, dtype), 4):
        result = engine.backward(
            model.embed, world.split(window), step_loss=lambda all: model.contrast(all, with_head)
        )
        engine.step()
        losses.append(result.loss.item())
    want, want_losses = plainly(with_head, world.device, dtype)
    assert losses == pytest.approx(want_losses, abs=limit)
    got = engine.weights()
    if world.is_main:
        assert_same(got, want, limit)


@pytest.mark.parametrize("with_head", [False, True])
@distributed(1, 2, 3)
def test_the_gradient_and_batch_norm_are_the_plain_loops(world, with_head):
    for strategy in STRATEGIES.values():
        assert_as_plain(world, strategy, with_head)


@distributed(3)
def test_another_models_sharded_buffer_is_set_aside_without_a_message(world):
    Engine(world, other := seeded(Encoder), strategy=FSDP())
    prune.l1_unstructured(other.blocks[0].up, "weight", 0.5)  # Its mask is sharded as the weight.
    mask = other.blocks[0].up.weight_mask.tolist()
    assert_as_plain(world, FSDP(), with_head=False)
    assert other.blocks[0].up.weight_mask.tolist() == mask


@distributed(1, 3)
def test_both_passes_draw_alike(world):
    """A sum of the batches' own losses has the gradient of an ordinary step."""
    found = []
    for whole in (None, lambda outputs: sum(one.square().mean() for one in outputs) / 4):
        model = seeded(lambda: nn.Sequential(Block(), nn.Dropout(0.5), Block()))
        engine = Engine(world, model)

        def loss(batch, model=model):
            return Loss(model(batch).square().mean(), weight=1)

        engine.backward(model if whole else loss, world.split(ragged(4)), step_loss=whole)
        found.append([parameter.grad for parameter in model.parameters()])
    assert_same(*found)


class Contrastive(Trial):
    def train(self, step):
        def whole(outputs):
            both = F.dropout(torch.cat(outputs).float(), 0.2) * self.model.scale
            return F.cross_entropy(both @ both.T.flip(1), torch.arange(len(both)).to(both.device))

        self.log.append(self.engine.backward(self.model, step, step_loss=whole).loss)
        self.log.append(self.engine.step().grad_norm)


@pytest.mark.filterwarnings("ignore:An update was skipped")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@distributed(3)
def test_it_keeps_the_bits(world, precision):
    assert_as_alone(world, Contrastive, precision=precision)


@distributed(1)
def test_it_holds_one_batchs_activations(world):
    class Counted:
        alive = most = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Counted.alive += 1
            Counted.most = max(Counted.most, Counted.alive)

        def __del__(self):
            Counted.alive -= 1

    def most_saved(count):
        def embed(batch):
            with torch.autograd.graph.saved_tensors_hooks(Counted, lambda one: one.tensor):
                return model(batch)

        Counted.most = 0
        Engine(world, model).backward(
            embed, ragged(count), step_loss=lambda all: torch.cat(all).std()
        )
        return Counted.most

    model = seeded(Block)
    assert most_saved(6) == most_saved(1) > 0


@distributed(2)
def test_the_step_loss_may_give_metrics_and_an_output(world):
    def whole(outputs):
        both = torch.cat(outputs)
        return Loss(both.std(), len(both), output="once", metrics={"rows": len(both)})

    model = seeded(Block)
    result = Engine(world, model).backward(model, world.split(ragged(3)), step_loss=whole)
    assert (result.weight, result.metrics, world.gather(result.outputs)) == (
        9,
        {"rows": 9},
        ["once"],
    )


@distributed(1)
def test_what_cannot_work_is_refused_and_leaves_no_gradient(world):
    model = seeded(Block)
    engine, own = Engine(world, model), torch.Generator()

    def noisy(batch):
        return model(batch + torch.randn(batch.shape, generator=own).to(batch))

    def spread(outputs):
        return torch.cat(outputs).std()

    for fn, whole, error, words in [
        (model, 3, TypeError, "step_loss is a int"),
        (lambda batch: Loss(model(batch).sum()), spread, TypeError, "returns tensors, not a Loss"),
        (lambda batch: None, spread, TypeError, "returns tensors, not a NoneType"),
        (model, torch.cat, ValueError, "must be one number"),
        (lambda batch: model(batch).detach(), spread, ValueError, "does not depend on any"),
    ]:
        with pytest.raises(error, match=words):
            engine.backward(fn, ragged(2), step_loss=whole)
        assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(RuntimeError, match="gave other outputs the second time"):
        engine.backward(noisy, ragged(2), step_loss=spread)
        engine.weights()


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("bitwise", [False, True])
@distributed(1, 3)
def test_metrics_are_means_by_the_losses_weights(world, count, bitwise):
    """With one batch, the idle processes learn the names."""
    batches = ragged(count)
    for strategy in (DDP(), FSDP()):
        model = seeded(lambda: nn.Sequential(Block(), Block()))

        def loss(batch, model=model):
            weight = batch.new_tensor(len(batch) * (len(batch) != 3))
            metrics = {"mean": batch.mean() * weight / weight, "rows": len(batch)}
            return Loss(model(batch).mean(), weight, metrics=metrics)

        engine = Engine(world, model, strategy=strategy, bitwise=bitwise)
        found = engine.backward(loss, world.split(batches)).metrics
        counted = [batch for batch in batches if len(batch) != 3]
        rows = sum(len(one) ** 2 for one in counted) / sum(map(len, counted))
        assert found.keys() == {"mean", "rows"} and found["rows"].item() == pytest.approx(rows)
        assert math.isclose(found["mean"], torch.cat(counted).mean(), abs_tol=1e-12)


@pytest.mark.parametrize(
    ("metrics", "error", "words"),
    [
        (lambda batch: [1], TypeError, "metrics is a list"),
        (lambda batch: {"a": batch}, TypeError, r"'a' is a Tensor of shape \(2, 8\)"),
        (lambda batch: dict.fromkeys(map(str, range(65)), 0), ValueError, "may have 64"),
        (lambda batch: {str(len(batch)): 0}, ValueError, r"metrics \['2'\], and one \['3'\]"),
    ],
)
def test_bad_metrics(metrics, error, words):
    model = seeded(Block)
    engine = Engine(paceline.init().alone, model)
    with pytest.raises(error, match=words):
        engine.backward(lambda one: Loss(model(one).sum(), metrics=metrics(one)), ragged(2))


def test_processes_with_other_metrics_all_raise():
    def train(world):
        model = seeded(Block)
        engine, metrics = Engine(world, model), dict.fromkeys("abc"[: 1 + world.rank], 1)
        with pytest.raises(OutOfStepError, match="with the metrics a, b"):
            engine.backward(lambda one: Loss(model(one).sum(), metrics=metrics), ragged(1))
            engine.weights()
        return "raised"

    assert attempt(2, train, fresh=True) == ["raised"] * 2
