"""What a step costs, in counts. Times belong to the benchmarks."""

import pytest
import torch

import paceline
from tests.engine.test_calls import trained
from tests.engine.test_exactness import energy, features, steps_of
from tests.harness import distributed
from tests.reference import WIDTH, Block, assert_same, seeded


def collectives(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events() if event.name.startswith("gloo:")]


@distributed(3, machines=2, init={"device": "cpu"}, fresh=True)  # An earlier BatchNorm would count.
def test_a_step_sums_its_gradients_with_its_totals_and_then_its_norm(world):
    def of_second_step(layer, per_step):
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), layer(WIDTH)).double()
        engine = paceline.Engine(world, model, torch.optim.AdamW(model.parameters()), clip_norm=1.0)
        steps = iter(steps_of(world, features(*[2] * 3 * per_step), per_step))

        def one_step():
            engine.backward(lambda batch: energy(model, batch), next(steps))
            engine.step()

        one_step()
        return collectives(one_step)

    hop = ["gloo:all_to_all"]  # Small sums take one each.
    assert of_second_step(torch.nn.LayerNorm, 3) == 2 * hop
    assert of_second_step(torch.nn.LayerNorm, 12) == 2 * hop
    assert of_second_step(torch.nn.BatchNorm1d, 12) == 3 * hop


@distributed(3, machines=2, fresh=True)  # After a sharded model, predictions go in lockstep.
def test_evaluating_more_batches_takes_no_more_messages(world):
    model, engine = trained(world)

    def evaluate(count):
        return len(collectives(lambda: world.gather(engine.predict(model, features(*[2] * count)))))

    assert 0 < evaluate(4) == evaluate(40)


@pytest.mark.parametrize(("reshards", "more"), [(True, 4), (False, 0)])
@distributed(2, init={"device": "cpu"})
def test_fsdp_gathers_again_only_the_units_that_it_frees(world, reshards, more):
    """Each of two units is gathered for a forward and for a backward pass. The rest stays."""
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), Block(), Block())
    engine = paceline.Engine(world, model, strategy=paceline.FSDP(reshard_after_forward=reshards))

    def gathers(count):
        batches = list(torch.randn(count, 2, WIDTH) + world.rank)
        found = collectives(lambda: engine.backward(lambda batch: model(batch).sum(), batches))
        return found.count("gloo:all_gather")

    for _ in range(3):  # Past the calls that compare the ranks' batches and weights.
        gathers(1)
    counts = [gathers(count) for count in (1, 1, 3)]
    assert counts[2] - counts[1] == 2 * more


@pytest.mark.parametrize("has_hook", [False, True])
@distributed(1, 2)
def test_clipping_inside_adams_kernel_is_torchs_own(world, has_hook):
    """A hook before the step must see the gradient clipped."""
    model, plain = (seeded(Block, torch.float32) for _ in range(2))
    optimizers = [torch.optim.AdamW(one.parameters(), 0.1, eps=1e-2) for one in (model, plain)]
    engine, norms = paceline.Engine(world, model, optimizers[0], clip_norm=0.01), []
    if has_hook:
        gradients = (parameter.grad for parameter in model.parameters())
        optimizers[0].register_step_pre_hook(
            lambda *_: norms.append(torch.nn.utils.get_total_norm(list(gradients)).item())
        )
    batches = list(torch.randn(2, 3, WIDTH))
    engine.backward(lambda batch: model(batch).square().mean(), world.split(batches))
    engine.step()
    plain(torch.cat(batches)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
    optimizers[1].step()
    assert_same(model.state_dict(), plain.state_dict(), 1e-6)
    assert norms == [pytest.approx(0.01, rel=1e-4)] * has_hook
