"""The real megatron-core, against the same GPT in plain PyTorch on one process."""

import gc
import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import paceline
from paceline import compat
from paceline._torch.distributed import backends
from paceline._torch.tensors import take_contents
from paceline.parallel.megatron.library import core
from tests.conformance import CHECKS, Run, Subject, batches_of, reference, uneven_data
from tests.harness import distributed, run
from tests.integration.large.megatron_on_cpu import laid_out, logits, megatron_gpt, plain_gpt
from tests.reference import LENGTH, VOCAB, Block, assert_same, seeded, windows

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_gpt.py"
RECOMPUTED = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


class GPT(Subject):
    def __init__(self, grid, **settings):
        super().__init__(grid, paceline.Megatron())
        self.settings = settings

    def model(self, seed=0):
        return megatron_gpt(self.layout.tensor.size, self.dtype, seed, **self.settings)

    def plain_model(self):
        return plain_gpt(self.dtype)

    def logits(self, model, tokens):
        return logits(model, tokens)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("processes", "tensor"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_conformance(processes, tensor, check, tmp_path):
    def on_each(world):
        with laid_out(world, tensor) as grid:
            check(GPT(grid), tmp_path)

    run(processes, on_each)


@distributed(2)
def test_its_groups_get_the_jobs_timeout(world):
    with laid_out(world, 2):
        group = core().parallel_state.get_tensor_model_parallel_group()
        (gloo,) = {one.backend for one in backends() if one.group is group}
        assert gloo.options._timeout.total_seconds() == 630


@distributed(4)
def test_a_run_resumes_on_other_layouts(world, tmp_path):
    batches = batches_of(18)
    for number, tensor in enumerate([2, 4, 1]):
        with laid_out(world, tensor) as grid:
            mine = Run(GPT(grid), seed=number)
            checkpoints = paceline.Checkpoints(world, tmp_path, {"engine": mine.engine})
            assert checkpoints.load() == (number - 1 if number else None)
            mine.train([grid.data.split(batches[2 * number : 2 * number + 2])])
            checkpoints.save(number)
            checkpoints.wait()
            model, _ = reference(mine.subject, windows(batches[: 2 * number + 2], 2))
            mine.assert_weights(model.state_dict())
        del checkpoints
        gc.collect()


@distributed(2)
def test_load_weights_takes_each_slice_from_the_whole(world, tmp_path):
    want = plain_gpt(seed=3).state_dict()
    if world.is_main:
        save_file(want, tmp_path / "model.safetensors")
    world.barrier()
    with laid_out(world, 2) as grid:
        mine = Run(GPT(grid))
        mine.engine.load_weights(tmp_path / "model.safetensors")
        assert_same(list(mine.model.parameters()), list(mine.subject.model(3).parameters()), 0)
        mine.assert_weights(want, limit=0)


@distributed(4)
def test_its_recomputation_reaches_no_other_model(world):
    with laid_out(world, 2) as grid:
        uneven_data(GPT(grid, **RECOMPUTED), None)
        mine, critic = Run(GPT(grid, **RECOMPUTED)), nn.Linear(16, 1).double()
        other = paceline.Engine(world, critic, torch.optim.SGD(critic.parameters()))
        batches = grid.data.split(batches_of(6))
        mine.engine.backward(lambda batch: critic(logits(mine.model, batch[0])).mean(), batches)
        assert mine.engine.step().grad_norm > 0
        assert critic.weight.grad is None
        assert critic.weight.requires_grad
        del other


@distributed(4)
def test_sequence_parallelism(world):
    """Its GPT needs Apex or Transformer Engine for that, so these are its bare layers."""
    plain = seeded(lambda: Block(8))
    batches = list(torch.randn(3, 4, 2, 8, dtype=torch.float64))
    with laid_out(world, 2) as grid:
        from megatron.core import ModelParallelConfig, tensor_parallel

        config = ModelParallelConfig(
            tensor_model_parallel_size=2,
            sequence_parallel=True,
            use_cpu_initialization=True,
            params_dtype=torch.float64,
        )
        usual = {"config": config, "init_method": nn.init.normal_, "skip_bias_add": False}
        up = tensor_parallel.ColumnParallelLinear(8, 16, **usual)
        down = tensor_parallel.RowParallelLinear(16, 8, bias=True, input_is_parallel=True, **usual)
        model = nn.ModuleDict({"up": up, "down": down})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine = paceline.Engine(grid, model, optimizer, strategy=paceline.Megatron())
        plain.load_state_dict(world.broadcast(engine.weights()))

        def loss(batch):
            part = tensor_parallel.scatter_to_sequence_parallel_region(batch)
            part = part + down(up(part)[0].tanh())[0]
            whole = tensor_parallel.gather_from_sequence_parallel_region(part, False)
            return whole.square().mean()

        engine.backward(loss, grid.data.split(batches))
        engine.step()
    plain(torch.stack(batches)).square().mean().backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same(engine.weights(), dict(plain.state_dict()) if world.is_main else {})


@distributed(4)
def test_bf16_is_close_to_float32(world):
    with laid_out(world, 2) as grid:
        subject, batches = GPT(grid), batches_of(18)
        subject.dtype = torch.float32
        mine = Run(subject, precision="bf16")
        norms = [update.grad_norm.item() for _, update in mine.train(mine.steps(batches, 3))]
    want = [norm for _, norm in reference(subject, windows(batches, 3))[1]]
    assert norms == pytest.approx(want, rel=0.03)
    assert norms != pytest.approx(want, rel=1e-5)


def test_dropout_does_not_depend_on_the_data_axis():
    def weights(world, rate):
        with laid_out(world, 2) as grid:
            mine = Run(GPT(grid, hidden_dropout=rate, attention_dropout=rate))
            mine.train(mine.steps(batches_of(15), 3))
            return mine.engine.weights()

    two, four, without = (
        run(*leg)[0] for leg in [(2, weights, 0.3), (4, weights, 0.3), (2, weights, 0)]
    )
    assert_same(four, two)
    with pytest.raises(AssertionError):
        assert_same(without, two, 1e-3)


@distributed(2)
def test_what_cannot_work_is_refused(world):
    def refused(match, layout, model, kind=torch.optim.SGD, **options):
        with pytest.raises(ValueError, match=match):
            optimizer = kind(model.parameters())
            paceline.Engine(layout, model, optimizer, strategy=paceline.Megatron(), **options)

    with laid_out(world, 2) as grid:
        refused("no megatron-core layer", grid, Block())
        refused(r"splits layers over processes \[0, 1\]", world, megatron_gpt(2))
        refused("Adafactor", grid, megatron_gpt(2), torch.optim.Adafactor)
        refused("compile=True", grid, megatron_gpt(2), compile=True)
        refused("perform_initialization=False", grid, megatron_gpt(2, perform_initialization=False))
        with pytest.raises(ValueError, match="destroy_model_parallel"):
            paceline.Megatron.initialize(world)
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="only on CUDA"):
            paceline.Megatron.initialize(grid)


def test_the_example_learns_alike_on_any_layout_and_resumes(tmp_path):
    (tmp_path / "text").write_text("Every process has a part to play. " * 30)

    def losses(world, tensor, epochs, out=None):
        with laid_out(world, tensor):
            example, lines = runpy.run_path(str(EXAMPLE)), []
            example["main"].__globals__["print"] = lines.append
            sizes = {"width": 16, "length": 16, "batch_size": 4, "epochs": epochs}
            example["main"](example["Settings"](tmp_path / "text", out, tensor, **sizes))
        gc.collect()
        return [float(re.search(r"loss (\S+)", line)[1]) for line in lines]

    whole = run(2, losses, 1, 2)[0]
    first, second = (
        run(n, losses, 2, epochs, tmp_path / "out")[0] for n, epochs in [(4, 1), (2, 2)]
    )
    assert first + second == pytest.approx(whole, abs=2e-3)
    assert whole[-1] < whole[0] - 0.2


@distributed(2)
def test_first_weights_and_a_loss_over_the_whole_step_on_either_axis(world):
    def whole(outputs):
        rows = torch.cat(outputs)
        return (rows @ rows.T).logsumexp(1).mean()

    def fill(module):
        for parameter in module.parameters(recurse=False):
            parameter.normal_(std=0.3)

    found = []
    for tensor in (1, 2):
        with laid_out(world, tensor) as grid:
            model = megatron_gpt(tensor)
            for parameter in model.parameters():
                take_contents(
                    parameter, torch.empty_like(parameter, device="meta").requires_grad_()
                )
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            engine = paceline.Engine(grid, model, optimizer, strategy=paceline.Megatron(), seed=1)
            engine.init_weights(fill)
            batches = grid.data.split([tokens for tokens, _ in batches_of(9)])
            engine.backward(
                lambda one, gpt=model: logits(gpt, one).mean(1), batches, step_loss=whole
            )
            found.append((engine.step().grad_norm, engine.weights()))
    assert found[0][0] > 0
    assert_same(*found)


@distributed(4)
def test_accelerates_plugin_trains_clips_and_resumes_on_another_layout(world, tmp_path):
    def loss(model, tokens):
        return subject.logits(model, tokens).logsumexp(-1).mean()

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    batches = list(torch.randint(VOCAB, (8, 2, LENGTH), generator=torch.Generator().manual_seed(0)))
    for number, tensor in enumerate([2, 4]):
        with laid_out(world, tensor) as grid:
            plugin = compat.MegatronLMPlugin(tp_degree=tensor, gradient_clipping=0.05)
            accelerator = compat.Accelerator(
                megatron_lm_plugin=plugin, gradient_accumulation_steps=tensor
            )
            with pytest.raises(NotImplementedError, match="Turning a Linear into"):
                accelerator.prepare(nn.Linear(1, 1))
            model = (subject := GPT(grid)).model()
            loader = torch.utils.data.DataLoader(batches[4 * number : 4 * number + 4], None)
            model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
            if number:
                accelerator.load_state(tmp_path)
                accelerator.step = 0
            for tokens in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss(model, tokens))
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.save_state(tmp_path)
            weights = accelerator.get_state_dict(model)
    optimizer = sgd(plain := plain_gpt())
    for step in windows(batches, 4):
        (sum(loss(plain, tokens) for tokens in step) / 4).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.05) > 0.05
        optimizer.step()
        optimizer.zero_grad()
    if world.is_main:
        assert_same(weights, dict(plain.state_dict()))
