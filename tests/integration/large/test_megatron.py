"""The real megatron-core, against the same GPT in plain PyTorch on one process."""

import pytest

import paceline
from tests.conformance import CHECKS, Subject
from tests.harness import run
from tests.integration.large.megatron_on_cpu import laid_out, logits, megatron_gpt, plain_gpt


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
@pytest.mark.parametrize(("processes", "tensor"), [(2, 1), (2, 2), (4, 2)])
def test_conformance(processes, tensor, check, tmp_path):
    def on_each(world):
        with laid_out(world, tensor) as grid:
            check(GPT(grid), tmp_path)

    run(processes, on_each)
