"""What scripts do to parameters and gradients by hand, whether or not those are sharded."""

import copy
import gc
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from paceline import DDP, FSDP, Engine, OutOfStepError
from paceline.metrics import Mean, compute
from paceline.tracking import JSONL, Tracker
from tests.harness import attempt, distributed
from tests.reference import WIDTH, seeded
from tests.scripts import STRATEGIES, Script, Stack, assert_as_plain

SPLIT = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


def mask_like(weight):
    return (torch.arange(weight.numel()) % 3 > 0).view(weight.shape).to(weight.device)


class EarlyReferences(Script):
    def before_engine(self):
        self.everything = list(self.model.parameters())
        self.backbone = list(self.model.blocks[0].requires_grad_(False).parameters())
        self.model.head.weight.lr_scale = 0.1

    def before_step(self, index):
        self.everything[-1].lr_scale = 0.5
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(getattr(parameter, "lr_scale", 1))
        self.log.append(nn.utils.clip_grad_norm_(self.everything, 0.1).item())

    def after_step(self, index):
        for parameter in self.backbone:
            parameter.requires_grad = True
        self.everything[4].data = self.everything[4].data * 0.9
        self.log.append([tuple(parameter.shape) for parameter in self.everything])


class GradientHooks(Script):
    def before_engine(self):
        weight = self.model.blocks[0].up.weight
        self.handle = weight.register_hook(lambda gradient: gradient * mask_like(gradient))

    def after_engine(self):
        for weight in (self.model.blocks[1].down.weight, self.model.head.weight):
            weight.register_hook(lambda gradient: gradient - gradient.mean(0))

    def after_step(self, index):
        self.handle.remove()


class Penalties(Script):
    def before_engine(self):
        self.decayed = [p for p in self.model.parameters() if p.dim() > 1]

    def after_engine(self):
        self.anchors = [p.detach().clone() + 0.1 for p in self.model.parameters()]

    def loss(self, batch):
        penalty = sum(weight.abs().sum() for weight in self.decayed) * batch.mean()
        value = super().loss(batch)
        pairs = zip(self.model.parameters(), self.anchors, strict=True)
        penalty += sum((p - anchor).square().sum() for p, anchor in pairs)
        weight = self.model.blocks[0].up.weight
        penalty += (weight.T @ weight).norm() + (batch @ weight[:3].T).mean()
        return value + 0.01 * penalty


class Statistics(Script):
    def before_step(self, index):
        for parameter in (self.model.head.weight, self.model.blocks[1].up.weight):
            for tensor in (parameter, parameter.grad):
                found = [tensor.norm(), tensor.norm(1), tensor.norm(float("inf")), tensor.sum()]
                found += [tensor.mean(), tensor.std(), tensor.abs().max(), tensor.median()]
                found += [(tensor > 0).sum(), torch.linalg.matrix_norm(tensor, 2), tensor[1, 1]]
                self.log += [[one.item() for one in found], float(f"{tensor.norm():.3f}")]
                self.log += [tensor.norm(dim=0).tolist(), tensor.detach().cpu().numpy().copy()]
                self.log.append(torch.tensor([tensor.norm(), tensor.quantile(0.3)]).tolist())
                self.log.append(bool(tensor.isfinite().all()))


class EditsInTheLoop(Script):
    def before_step(self, index):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        parts = (flat - flat.mean()).split([gradient.numel() for gradient in gradients])
        for parameter, part in zip(self.model.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self.model.head.weight.grad[0] = 0
        self.model.head.bias.grad = torch.ones(2, dtype=torch.float64, device=flat.device)

    @torch.no_grad()
    def after_step(self, index):
        first, second = self.model.blocks
        self.row = getattr(self, "row", second.down.weight[1])  # A view stays live.
        self.log.append(self.row.tolist())
        first.up.weight.mul_(mask_like(first.up.weight))
        first.up.bias.data.clamp_(-0.1, 0.1)
        first.down.weight.data[5].zero_()
        first.down.weight[first.down.weight.abs() < 0.05] = 0
        second.up.weight.view(-1)[3::50] += 1
        second.down.weight.data = nn.functional.normalize(second.down.weight.data, dim=0)
        torch.manual_seed(index)
        nn.init.orthogonal_(self.model.head.weight)
        second.up.bias.add_(torch.randn_like(second.up.bias), alpha=0.01)


class SwappedForAnAverage(Script):
    def before_engine(self):
        self.average = copy.deepcopy(self.model)

    @torch.no_grad()
    def after_step(self, index):
        live, mean = list(self.model.parameters()), list(self.average.to(self.device).parameters())
        torch._foreach_lerp_(mean, live, 0.5)
        for parameter, values in zip(live, mean, strict=True):
            values.data = 0.9 * values.data + 0.1 * parameter.data
        kept = [parameter.data for parameter in live]
        for parameter, values in zip(live, mean, strict=True):
            parameter.data = values.data
        self.log.append(self.predict(self.model, self.batches()[:2]))
        for parameter, values in zip(live, kept, strict=True):
            parameter.data = values


class ModuleCalls(Script):
    def before_engine(self):
        self.everything = list(self.model.parameters())
        self.everything[0].tag = 3

    def before_step(self, index):
        nn.utils.clip_grad_value_(self.everything, 0.1)
        nn.utils.clip_grad_norm_(self.everything, 0.1, norm_type="inf", error_if_nonfinite=True)

    def after_step(self, index):
        model = self.model.to(self.everything[0].device)
        model.zero_grad(set_to_none=False)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(vector * 0.9, model.parameters())
        with torch.inference_mode():
            self.log.append([p.reshape(-1).norm().item() for p in self.everything])
        self.log += [self.everything[0].tag, torch.allclose(*self.everything[0:5:4])]

    def run(self, *arguments, **options):
        """`model.to` refuses parameters that a reference cycle holds, unless it is collected."""
        gc.disable()
        try:
            return super().run(*arguments, **options)
        finally:
            gc.enable()


class Pruned(Script):
    def after_step(self, index):
        if index == 0:
            prune.l1_unstructured(self.model.blocks[0].up, "weight", 0.3)


class Functional(Script):
    def loss(self, batch):
        doubled = {name: 2 * weight for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, doubled, batch).square().mean()


class Reassigned(Script):
    def after_step(self, index):
        head = self.model.head
        head.weight = nn.Parameter(
            torch.ones(2, WIDTH, dtype=torch.float64, device=head.bias.device), requires_grad=False
        )


class EarlyKeys(Script):
    def optimize(self):
        self.backbone = list(self.model.blocks.requires_grad_(False).parameters())
        self.masks = {weight: mask_like(weight) for weight in self.model.head.parameters()}
        return torch.optim.AdamW(self.model.head.parameters(), 0.01, eps=1e-3)

    def after_step(self, index):
        for weight in self.model.parameters():
            if weight in self.masks:
                weight.data *= self.masks[weight].to(weight.device)
            weight.requires_grad = True
        if index == 0:
            self.optimizer.add_param_group({"params": self.backbone, "lr": 0.003})


class StraightThrough(Script):
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: (4 * weight).round() / 4)
        backward = staticmethod(lambda _, gradient: gradient)

    def before_engine(self):
        self.early = [self.model.head.weight, self.model.blocks[0].up.weight]

    def loss(self, batch):
        penalty = sum(self.Rounded.apply(weight).exp().sum() for weight in self.early)
        return super().loss(batch) + penalty * batch.mean() / 100


class MadeFromWeights(Script):
    def build(self):
        model = Stack()
        model.register_buffer("mask", torch.ones(2, WIDTH))
        return model

    def after_engine(self):
        weight = self.model.blocks[0].up.weight
        large = weight.abs() > 0.1
        weight.register_hook(lambda gradient: gradient * large)

    def loss(self, batch):
        return super().loss(batch) * self.model.mask.mean()

    def after_step(self, index):
        self.model.mask = (self.model.head.weight.abs() > 0.1).double()
        self.log.append(self.predict(lambda _: self.model.head.bias.detach(), [0])[0].tolist())


class FrozenMeanwhile(Script):
    """As peft's `disable_adapter` does, for DPO's reference."""

    def loss(self, batch):
        output = self.model(batch)
        reference = self.model.requires_grad_(False)(2 * batch)
        self.model.requires_grad_(True)
        return (output - reference - 1).square().mean()


LOOP_SCRIPTS = [
    EarlyKeys,
    EarlyReferences,
    ModuleCalls,
    Statistics,
    EditsInTheLoop,
    SwappedForAnAverage,
]


@pytest.mark.parametrize(
    "script",
    [
        *LOOP_SCRIPTS,
        GradientHooks,
        Penalties,
        Pruned,
        Functional,
        Reassigned,
        StraightThrough,
        MadeFromWeights,
        FrozenMeanwhile,
    ],
)
@distributed(3)
def test_sharded_parameters_act_as_whole_ones(world, script):
    for name in ("ddp", "fsdp", "fsdp kept"):
        assert_as_plain(world, STRATEGIES[name], script)


@pytest.mark.parametrize("script", [*LOOP_SCRIPTS, GradientHooks, Penalties])
@distributed(2)
def test_split_parameters_act_as_whole_ones(world, script):
    assert_as_plain(world.grid(tensor=2), DDP(tensor_plan=SPLIT), script)


@distributed(2)
def test_an_early_reference_holds_no_memory_and_survives_the_meta_device(world):
    for strategy, device in ((FSDP(), "cpu"), (FSDP(), "meta"), (DDP(), "meta")):
        with torch.device(device):
            model = Stack()
        early = model.head.weight
        engine = Engine(world, model, strategy=strategy)
        with torch.no_grad():
            early.fill_(2)
        assert model.head.weight.sum().item() == 2 * early.numel() == 4 * WIDTH
        with torch._C.DisableTorchFunction():
            held = torch.Tensor.untyped_storage(early).nbytes()
        assert early is model.head.weight if strategy == DDP() else held == 4
        assert isinstance(early, nn.Parameter) and repr(early) == repr(model.head.weight)
        assert copy.deepcopy(early).shape == (2, WIDTH)
        del engine


@distributed(2)
def test_a_norm_reaches_metrics_the_group_and_the_main_process_whole(world, tmp_path):
    model, plain = seeded(Stack), seeded(Stack)
    Engine(world, model, strategy=FSDP())
    norm, want = model.head.weight.detach().norm(), plain.head.weight.norm().item()
    mean = Mean()
    mean.update(norm)
    found = [
        compute(world, {"mean": mean})["mean"],
        world.reduce(norm, "max").item(),
        *world.gather([norm]),
    ]
    found.append(norm.full_tensor().item())
    if world.is_main:
        found.append(norm.item())
    assert found == pytest.approx([want] * len(found), rel=1e-12)
    with Tracker(world, JSONL(tmp_path / "log.jsonl")) as tracker:
        tracker.log({"norm": norm}, 0)
    if world.is_main:
        assert f"{want:.10f}"[:-1] in next(tmp_path.rglob("*.jsonl")).read_text()


@distributed(2)
def test_shards_are_saved_as_torchs_own_and_keep_their_shape(world):
    Engine(world, model := Stack(), strategy=FSDP())
    torch.save(model.state_dict(), file := io.BytesIO())
    assert b"paceline" not in file.getvalue()
    with pytest.raises(ValueError, match=r"cannot take torch\.float64 data of shape"):
        model.head.weight.data = torch.ones(2, WIDTH, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="Use t and keep its result"):
        model.head.weight.detach().t_()
    with pytest.raises(ValueError, match="read-only"):
        model.head.weight.detach().cpu().numpy()[0] = 0
    with pytest.warns(UserWarning, match="Do not sum it"):
        model.head.weight.square().sum().to_local()


@distributed(2)
def test_a_weight_that_another_module_holds_is_left_to_it(world):
    for trains in (False, True):
        model, other = Stack(), nn.Linear(WIDTH, 2)
        other.weight = shared = model.head.weight.requires_grad_(trains)
        with warnings.catch_warnings(record=True, action="always") as caught:
            Engine(world, model, strategy=FSDP())
        told = [one.filename for one in caught if "shares head.weight" in str(one.message)]
        assert told == [__file__] * trains
        assert other.weight is shared and type(shared) is nn.Parameter


@distributed(2)
def test_compiled_code_runs_split_layers(world):
    class Compiled(Script):
        def after_engine(self):
            self.compiled = torch.compile(self.model, backend="eager")

        def loss(self, batch):
            return self.compiled(batch).square().mean()

    assert_as_plain(world.grid(tensor=2), DDP(tensor_plan=SPLIT), Compiled)


@distributed(2)
def test_a_functional_sparse_gradient_is_refused(world):
    engine = Engine(world, model := Stack(), strategy=FSDP())
    with pytest.raises(ValueError, match="Sparse gradients cannot be sharded"):
        engine.backward(
            lambda rows: nn.functional.embedding(rows, model.head.weight, sparse=True).sum(),
            [torch.arange(2)],
        )


def test_a_norm_on_one_process_alone_is_an_error():
    def script(world):
        Engine(world, model := Stack(), strategy=FSDP())
        if world.is_main:
            model.head.weight.norm()
        world.barrier()

    for error in attempt(2, script, fresh=True, timeout=30):
        assert isinstance(error, OutOfStepError) and "needs every process" in str(error)
