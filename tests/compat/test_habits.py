"""What scripts do to their models and gradients between Accelerate's calls."""

import pytest
import torch
from torch import nn

from paceline import compat
from paceline.compat import Accelerator
from tests.compat.support import assert_weights, loader, loss_of, network
from tests.harness import distributed


class Plain:
    """One process of plain PyTorch, with as much of an `Accelerator` as these loops use."""

    backward = staticmethod(torch.Tensor.backward)

    def prepare(self, *objects):
        return objects


def assert_as_plain(world, play, **options):
    accelerator = Accelerator(**options)
    found = play(accelerator, accelerator.prepare(loader(12)))
    for model, plain in zip(found, play(Plain(), loader(12, 2 * world.size)), strict=True):
        assert_weights(model, plain.state_dict())


@distributed(2)
def test_gradients_that_are_kept_outlive_the_next_backward(world):
    def play(accelerator, batches):
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for batch in batches:
            accelerator.backward(loss_of(model, batch))
            kept = [parameter.grad.detach() for parameter in model.parameters()]
            optimizer.zero_grad()
            accelerator.backward(model(batch[0]).square().mean())
            for parameter, gradient in zip(model.parameters(), kept, strict=True):
                parameter.grad.mul_(0.1).add_(gradient)
            optimizer.step()
            optimizer.zero_grad()
        return [model]

    assert_as_plain(world, play)


@pytest.mark.parametrize("as_view", [False, True])
@distributed(2)
def test_a_layer_that_is_frozen_with_its_gradient_in_place(world, as_view):
    def play(accelerator, batches):
        plain = network()
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.1))
        for number, batch in enumerate(batches):
            plain[0].requires_grad_(number != 1)
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
        return [model]

    handler = compat.DistributedDataParallelKwargs(gradient_as_bucket_view=as_view)
    assert_as_plain(world, play, kwargs_handlers=[handler])


@distributed(2)
def test_a_layer_that_is_frozen_inside_an_accumulation_is_still_averaged(world):
    accelerator = Accelerator()
    model = accelerator.prepare(nn.Linear(1, 1))
    inputs = torch.tensor([1.0 + 2 * world.rank], device=world.device)
    with accelerator.no_sync(model):
        accelerator.backward(model(inputs))
    model.weight.requires_grad_(False)
    accelerator.backward(model(inputs))
    assert (model.weight.grad, model.bias.grad, model.weight.requires_grad) == (2, 2, False)


@pytest.mark.parametrize("bare", [False, True])
@distributed(2)
def test_a_critic_with_a_gradient_penalty_that_is_frozen_for_the_generator(world, bare):
    def play(accelerator, batches):
        maker, critic = network(1)[:2], network(2)
        optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (maker, critic)]
        maker, critic, making, judging = accelerator.prepare(maker, critic, *optimizers)
        backward = torch.Tensor.backward if bare else accelerator.backward
        for real, _ in batches:
            critic.requires_grad_(True)
            judging.zero_grad()
            scores = critic(real.requires_grad_())
            [slope] = torch.autograd.grad(scores.sum(), real, create_graph=True)
            backward(scores.mean() + slope.square().mean())
            judging.step()
            critic.requires_grad_(False)
            making.zero_grad()
            backward(critic(maker(real.detach())).mean())
            making.step()
        return maker, critic

    assert_as_plain(world, play)


@distributed(2)
def test_one_process_may_ask_autograd_for_gradients_alone(world):
    accelerator = Accelerator()
    model = accelerator.prepare(nn.Linear(1, 1))
    inputs = torch.tensor([1.0 + 2 * world.rank], device=world.device, requires_grad=True)
    if world.is_main:
        assert torch.autograd.grad(model(inputs), inputs)[0] == model.weight
        assert torch.autograd.grad(model(inputs), model.weight)[0] == 1
    model(inputs).backward(inputs=[model.weight])
    assert model.weight.grad == 2


@distributed(1, 2)
def test_fused_adam_takes_gradients_and_weights_in_any_layout(world):
    def play(accelerator, batches):
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), network()
        model = nn.Sequential(*layers).double()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
        for batch in batches:
            accelerator.backward(loss_of(model, batch))
            for parameter in (one for one in model.parameters() if one.ndim == 2):
                parameter.grad = parameter.grad.T.contiguous().T
            optimizer.step()
            optimizer.zero_grad()
            model.to(memory_format=torch.channels_last)
        return [model]

    assert_as_plain(world, play)


@distributed(2)
def test_a_reduced_loss_can_be_differentiated(world):
    mine = torch.tensor(1.0 + 2 * world.rank, device=world.device, requires_grad=True)
    mean = Accelerator().reduce(mine, "mean")
    mean.backward()
    assert (mean, mine, mine.grad) == (2, 1 + 2 * world.rank, 0.5)


@distributed(2)
def test_a_broadcast_fills_tensors_where_they_are(world):
    sent = torch.arange(4.0).view(2, 2)
    mine = [(sent + world.rank).T, (sent + world.rank).to(world.device)]
    compat.broadcast(mine, from_process=1)
    assert [one.tolist() for one in mine] == [(sent + 1).T.tolist(), (sent + 1).tolist()]


@distributed(2)
def test_save_and_load_hooks_get_the_scripts_own_models(world, tmp_path):
    accelerator, model, seen = Accelerator(), network(), []
    accelerator.prepare(model)
    accelerator.register_save_state_pre_hook(lambda models, *_: seen.extend(models))
    accelerator.register_load_state_pre_hook(lambda models, *_: seen.extend(models))
    accelerator.load_state(accelerator.save_state(tmp_path))
    assert seen == [model, model]


@distributed(2)
def test_the_members_of_torchs_ddp_that_scripts_use(world):
    model = Accelerator().prepare(nn.Linear(1, 1))
    model._set_static_graph()
    inputs = torch.tensor([1.0 + 2 * world.rank], device=model.device)
    for syncs, total in ((False, inputs), (True, 4)):
        model.require_backward_grad_sync = syncs
        model(inputs).backward()
        assert model.weight.grad == total
    for use in (model.join, lambda: model.register_comm_hook(None, print)):
        with pytest.raises(NotImplementedError, match="not supported"):
            use()
