"""What each function of `paceline._torch` relies on. A failure here means that torch changed."""

import gc
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paceline._torch import (
    autograd,
    compile,
    distributed as groups,
    first_use,
    modules,
    optim,
    reentrant,
    tensors,
)
from tests.harness import distributed, run


def adam(model, **options):
    model(torch.ones(2)).sum().backward()
    return torch.optim.Adam(model.parameters(), **options)


def test_the_state_of_a_backward_pass():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)

    def seen_by_a_hook(differentiate):
        seen = []

        def look(_):
            autograd.after_backward(lambda: seen.append("ended"))
            reached = [autograd.will_get_gradient(leaf) for leaf in (first, second)]
            seen.append((autograd.in_backward(), autograd.in_full_backward(), reached))

        (product := first * second).register_hook(look)
        differentiate(product.sum())
        return seen

    assert not autograd.in_backward()
    assert seen_by_a_hook(lambda loss: loss.backward()) == [(True, True, [True, True]), "ended"]
    assert seen_by_a_hook(lambda loss: loss.backward(inputs=[first]))[0][1:] == (False, [1, 0])
    assert seen_by_a_hook(lambda loss: torch.autograd.grad(loss, first))[0][1:] == (False, [0, 0])


def test_versions_views_and_storage():
    whole = torch.zeros(4)
    before = autograd.version(whole)
    whole.data.add_(1)
    assert autograd.version(whole) == before
    assert autograd.version(whole.add_(1)) > before
    assert autograd.is_view(whole[1:]) and not autograd.is_view(whole)
    assert tensors.storage_id(whole[1:]) == tensors.storage_id(whole)
    empty, other = torch.empty(0), torch.empty(0)
    assert tensors.storage_id(empty) != tensors.storage_id(other)


@distributed(2)
def test_a_dtensors_own_shard_is_live(world):
    spread = distribute_tensor(torch.arange(4.0), world.grid().mesh["data"], [Shard(0)])
    tensors.local(spread).mul_(10)
    assert type(tensors.local(spread)) is torch.Tensor
    assert spread.full_tensor().tolist() == [0, 10, 20, 30]


def test_a_parameter_keeps_its_class_and_attributes():
    class Quantized(nn.Parameter):
        def __new__(cls, data, bits):
            (made := super().__new__(cls, data, False)).bits = bits
            return made

    made = tensors.parameter_like(Quantized(torch.ones(1), 4), torch.zeros(2))
    assert (type(made), made.bits, made.shape, made.requires_grad) == (Quantized, 4, (2,), False)


def test_a_fork_knows_whether_a_gpu_was_started():
    # In a new interpreter: a CUDA build counts the question for a GPU as a start.
    script = """
import os, torch
from paceline.tensors.device import inherited_a_device

def in_a_fork():
    if (pid := os.fork()) == 0:
        os._exit(10 + inherited_a_device())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) - 10

assert in_a_fork() == 0
if torch.cuda.is_available():
    torch.ones(1, device="cuda")
    assert in_a_fork() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_every_process_group_is_found_and_counts_its_collectives():
    ones = torch.ones(1)

    def check(world):
        before = len(groups.backends())
        group = dist.new_group([0, 1], backend="gloo")
        found = groups.backends()[before:]
        assert {(one.group, type(one.backend)) for one in found} == {(group, dist.ProcessGroupGloo)}
        counts = [found[0].issued()]
        work = dist.all_reduce(ones, group=group, async_op=True)
        counts.append(found[0].issued())
        work.wait()
        return counts

    assert run(2, check, fresh=True) == [[0, 1]] * 2


def test_a_modules_insides():
    model = nn.BatchNorm1d(2)
    model.register_buffer("cache", torch.ones(1), persistent=False)
    assert modules.is_persistent(model, "running_mean")
    assert not modules.is_persistent(model, "cache")
    modules.convert_tensors(model, torch.Tensor.double)
    assert model.weight.dtype == model.cache.dtype == torch.float64
    assert isinstance(model, modules.BatchNorm)
    assert isinstance(nn.InstanceNorm1d(2), modules.NormWithStatistics)
    assert type(model.load_state_dict(model.state_dict())) is modules.IncompatibleKeys


def test_hooks_run_as_in_a_call():
    model, seen = nn.Module(), []
    model.register_forward_pre_hook(lambda *given: seen.append(given))
    model.register_forward_pre_hook(lambda *given: seen.append(given), with_kwargs=True)
    model.register_forward_hook(lambda _, args, output: output + 1)
    model.register_forward_hook(lambda _, args, output: seen.append(output))
    modules.run_pre_hooks(model)
    assert modules.run_post_hooks(model, 1) == 2
    assert seen == [(model, ()), (model, (), {}), 2]


def test_a_loader_iterates_through_these_methods():
    class Other(DataLoader):
        def _get_iterator(self):
            return iter("ab")

    assert list(Other([])) == ["a", "b"]
    assert Other._get_iterator in modules.iterator_methods(Other([]))


def test_compiling_a_call_in_place():
    graphs, model = [], nn.Linear(2, 2)
    assert not compile.is_compiled(model) and compile.is_compiled(torch.compile(model))
    compile.compile_call(model, backend=lambda graph, _: graphs.append(graph) or graph)
    model(torch.ones(2))
    assert len(graphs) == 1 and compile.is_compiled(model)


def test_an_eager_function_is_not_traced():
    is_traced = compile.eager(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: (x + 1, is_traced()), backend="eager")
    assert compiled(torch.ones(1))[1] is False


def test_the_compilers_settings_change_and_come_back():
    def settings():
        dynamo = torch._dynamo.config
        return (
            dynamo.recompile_limit,
            dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint,
            torch._functorch.config.backward_pass_autocast,
        )

    before = settings()
    reverts = [patch() for patch in compile.block_patches(3)]
    during = settings()
    for revert in reverts:
        revert()
    assert (during, settings()) == ((3 * before[0], True, "off"), before)


@pytest.mark.parametrize("skip", [False, True])
@distributed(1)
def test_a_fused_kernel_skips_on_a_flag(world, skip):
    weight = nn.Parameter(torch.ones(2, device=world.device))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], fused=True)
    optim.fused_step(optimizer, None, torch.tensor(float(skip), device=world.device))
    assert bool((weight == 1).all()) == skip
    assert optimizer.state[weight]["step"] == (not skip)
    assert not hasattr(optimizer, "found_inf")


@pytest.mark.parametrize("marked", [False, True])
def test_a_scheduler_takes_the_mark_for_a_step(marked):
    optimizer = adam(nn.Linear(2, 2))
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    if marked:
        optim.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scheduler.step()
    assert len(caught) == (not marked)


def test_a_prepended_hook_runs_first():
    optimizer, seen = adam(nn.Linear(2, 2)), []
    optimizer.register_step_post_hook(lambda *_: seen.append("user"))
    optim.prepend_step_post_hook(optimizer, lambda *_: seen.append("ours"))
    optimizer.step()
    assert seen == ["ours", "user"]


def test_the_scale_halves_and_doubles():
    scale, calm, scales = torch.tensor(8.0), torch.zeros((), dtype=torch.int32), []
    for overflowed in (0.0, 1.0, 0.0, 0.0):
        optim.update_scale(scale, calm, torch.tensor(overflowed), interval=2)
        scales.append(scale.item())
    assert scales == [8, 4, 4, 8]


def test_what_a_grad_scaler_knows():
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    scaler.scale(model(torch.ones(2)).sum() * torch.inf).backward()
    assert optim.is_scaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert not optim.is_scaled(scaler, optimizer)
    scaler.step(optimizer)
    assert [flag.item() for flag in optim.overflow_flags(scaler, optimizer)] == [1]


def test_a_reentrant_checkpoint_is_found_and_costs_no_search_once_gone():
    leaf = torch.ones(2, requires_grad=True)
    plain, loss = leaf.sum(), checkpoint(torch.sin, leaf, use_reentrant=True).sum()
    assert reentrant.is_reentrant(loss) and not reentrant.is_reentrant(plain)
    del loss
    gc.collect()
    assert not reentrant._any_alive()


@pytest.mark.parametrize(
    ("use", "reads"),
    [
        (lambda t: t.add_(1), True),
        (lambda t: t.data.mul_(2), True),
        (lambda t: torch.cat([t, t]), True),
        (lambda t: t.copy_(t), True),
        (lambda t: t.data.copy_(torch.ones(t.shape, dtype=t.dtype)).add_(1), False),
        (lambda t: torch.sin(torch.ones(2), out=t), False),
        (lambda t: t.__setitem__(..., 1), False),
        (lambda t: t.__setitem__(torch.tensor([0, 0]), 1), True),
        (lambda t: setattr(t, "data", torch.zeros_like(t)), False),
        (lambda t: (t.shape, len(t), t.new_ones(1)), None),
    ],
)
def test_a_tensors_first_use_is_seen(use, reads):
    probe = first_use.FirstUse(tensor := torch.ones(2))
    use(tensor)
    probe.close()
    assert (probe.reads, type(tensor), vars(tensor)) == (reads, torch.Tensor, {})


def test_a_hook_comes_and_goes_under_one_key():
    layer, calls = nn.Identity(), []
    for present in (True, True, False):
        modules.set_pre_hook(layer, lambda *_: calls.append(1), present)
        layer(1)
    assert len(calls) == 2


def test_spectral_norms_vectors_are_named():
    old = nn.utils.spectral_norm(nn.Linear(2, 2))
    new = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)).parametrizations.weight[0]
    for module in (old, new, nn.Linear(2, 2)):
        assert modules.power_iteration_vectors(module) == list(module._buffers)


def test_the_start_of_compiling_is_announced():
    events = []
    with compile.before_compiling(lambda: events.append("start")):
        torch.compile(lambda x: x + 1, backend=lambda graph, _: events.append("graph") or graph)(
            torch.ones(1)
        )
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert events == ["start", "graph"]


@pytest.mark.parametrize(("device", "has"), [("cpu", True), ("meta", True), ("xla", False)])
def test_which_devices_have_fused_adam(device, has):
    assert optim.has_fused_adam(torch.device(device)) is has
