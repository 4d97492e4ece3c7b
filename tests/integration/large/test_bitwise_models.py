"""`bitwise=True` with real architectures, compiled models and the Runner."""

import pytest
import torch

import paceline
from paceline import DDP, FSDP
from tests.bits import Trial, assert_as_alone, assert_same_bits, bits_of
from tests.harness import distributed, run
from tests.integration.large.test_fsdp_transformers import tiny
from tests.reference import VOCAB
from tests.test_runner import Regression, fitted, settings


class Llama(Trial):
    def build(self):
        return tiny("llama", attention_dropout=0.1, intermediate_size=23)

    def batches(self):
        generator = torch.Generator().manual_seed(1)
        shapes = [(1 + number % 3, 5 + number % 4) for number in range(self.count)]
        return [torch.randint(VOCAB, shape, generator=generator) for shape in shapes]

    def loss(self, tokens):
        value = self.model(input_ids=tokens, labels=tokens).loss
        return paceline.Loss(value, weight=tokens[:, 1:].numel())


class LlamaWithMuon(Llama):
    def optimize(self):
        inner = [one for one in self.model.model.layers.parameters() if one.dim() == 2]
        others = [one for one in self.model.parameters() if one not in set(inner)]
        return [torch.optim.Muon(inner, 0.02), torch.optim.AdamW(others, 0.01)]


class T5(Llama):
    """Every decoder block reads the encoder's output twice, and all blocks share a bias."""

    def build(self):
        import transformers

        sizes = {"d_model": 12, "d_kv": 3, "d_ff": 19, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)


class ResNet(Trial):
    def build(self):
        import transformers

        sizes = {"embedding_size": 5, "hidden_sizes": [5, 7], "depths": [2, 2]}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=3, **sizes)
        return transformers.ResNetForImageClassification(config)

    def optimize(self):
        return torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3)

    def batches(self):
        generator = torch.Generator().manual_seed(1)
        return [torch.randn(2 + n % 3, 3, 17, 17, generator=generator) for n in range(self.count)]

    def loss(self, images):
        return self.model(images, labels=images.mean((2, 3)).argmax(1)).loss


@pytest.mark.parametrize(
    ("trial", "precision"),
    [(Llama, None), (Llama, "fp16"), (LlamaWithMuon, "bf16"), (T5, None), (ResNet, "bf16")],
)
@distributed(2, 3, 4)
def test_a_model_of_transformers(world, trial, precision):
    assert_as_alone(world, trial, precision=precision)


@distributed(3)
def test_transformers_own_activation_checkpointing(world):
    assert_as_alone(world, Llama, {"recomputed": FSDP(activation_checkpointing=True)})


def test_inductor_compiles_alike_whichever_shapes_a_process_has_seen():
    class Ragged(Trial):
        """On two processes, one sees a single shape."""

        per_step, count = 2, 4

        def batches(self):
            pairs = zip(super().batches(), (3, 2, 3, 3), strict=True)
            return [batch[:size] for batch, size in pairs]

    def compare(world):
        from torch._dynamo.utils import counters

        counters.clear()
        assert_as_alone(world, Ragged, compile=True)
        assert counters["inductor"] and not counters["graph_break"]

    run(2, compare, timeout=280)


@distributed(1)
def test_no_size_turns_dynamic(world):
    """A kernel for any size may add in another order than that for the one size."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    with torch.compiler.set_stance("default", force_backend=backend):
        Trial(world, DDP(), compile=True).run()
    assert len(graphs) == 4  # The sizes of its batches.
    assert not any(isinstance(one, torch.SymInt) for inputs in graphs for one in inputs)


def test_the_runner_trains_and_evaluates_alike(tmp_path):
    found = []
    for processes, strategy in (1, DDP()), (3, FSDP()):
        chosen = settings(tmp_path / str(processes), epochs=2, bitwise=True, strategy=strategy)
        found.append(bits_of(run(processes, fitted, Regression, chosen, True)[0]))
    assert_same_bits(*found)
