"""megatron-core on the CPU, for tests, and the same GPT in plain PyTorch.

Its layers ask CUDA for a device, for generators and for autocast's state. The shims answer with the
CPU's, and leave its arithmetic and communication as they are.
"""

import contextlib
import logging
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from tests.reference import LENGTH, VOCAB

WIDTH, HEADS = 16, 4


@contextlib.contextmanager
def shims():
    def on_cpu(decorator):
        return lambda function=None, **_: decorator(function, device_type="cpu")

    casts = {name: on_cpu(getattr(torch.amp, name)) for name in ("custom_fwd", "custom_bwd")}
    # It warns that Transformer Engine and Apex are missing.
    with warnings.catch_warnings(action="ignore"), mock.patch.multiple(torch.amp, **casts):
        import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401
        from megatron.core.tensor_parallel import random

    def get_state(*_, **__):
        return torch.get_rng_state()

    def set_state(state, *_, **__):
        torch.set_rng_state(state)

    def seed(value):
        torch.default_generator.manual_seed(value)

    cuda = {"current_device": lambda: "cpu", "get_rng_state": get_state, "manual_seed": seed}
    states = {"_get_cuda_rng_state": get_state, "_set_cuda_rng_state": set_state}
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.multiple(random, **states):
        # It warns where the CPU's generator moves inside a region that is meant for the GPU's.
        logging.getLogger(random.__name__).setLevel("ERROR")
        yield


@contextlib.contextmanager
def laid_out(world, tensor):
    """A grid that megatron-core has been given."""
    with shims() if world.device.type == "cpu" else contextlib.nullcontext():
        from megatron.core import parallel_state

        begun = parallel_state.is_initialized()
        if begun and parallel_state.get_tensor_model_parallel_world_size() != tensor:
            parallel_state.destroy_model_parallel()
        grid = world.grid(tensor=tensor)
        paceline.Megatron.initialize(grid)
        yield grid


def megatron_gpt(tensor, dtype=torch.float64, seed=0, **settings):
    """It has the weights of `plain_gpt`."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.parallel_state import get_tensor_model_parallel_rank
    from megatron.core.transformer import TransformerConfig

    usual = {
        "num_layers": 2,
        "hidden_size": WIDTH,
        "ffn_hidden_size": 2 * WIDTH,
        "num_attention_heads": HEADS,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "qk_layernorm": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "tensor_model_parallel_size": tensor,
    }
    model = GPTModel(
        TransformerConfig(**usual | settings),
        get_gpt_layer_local_spec(qk_layernorm=True),
        VOCAB,
        LENGTH,
        parallel_output=False,
        share_embeddings_and_output_weights=True,
    ).to(dtype)
    whole, rank = plain_gpt(dtype, seed).state_dict(), get_tensor_model_parallel_rank()
    for name, parameter in model.named_parameters():
        values = whole[name]
        if values.shape != parameter.shape:
            dim = 0 if len(values) != len(parameter) else 1
            halves = values.chunk(2) if "linear_fc1" in name else [values]
            values = torch.cat([half.chunk(tensor, dim)[rank] for half in halves])
        parameter.data.copy_(values)
    return model


def logits(model, tokens):
    positions = torch.arange(LENGTH, device=tokens.device).expand_as(tokens)
    hidden = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    return model(tokens, positions, hidden)


def plain_gpt(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return PlainGPT().to(dtype)


class PlainLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.self_attention = nn.ModuleDict(
            {
                "linear_proj": nn.Linear(WIDTH, WIDTH),
                "linear_qkv": nn.Linear(WIDTH, 3 * WIDTH),
                "q_layernorm": nn.LayerNorm(WIDTH // HEADS),
                "k_layernorm": nn.LayerNorm(WIDTH // HEADS),
            }
        )
        self.pre_mlp_layernorm = nn.LayerNorm(WIDTH)
        self.mlp = nn.ModuleDict(
            {"linear_fc1": nn.Linear(WIDTH, 4 * WIDTH), "linear_fc2": nn.Linear(2 * WIDTH, WIDTH)}
        )

    def forward(self, hidden):
        attention = self.self_attention
        mixed = attention.linear_qkv(self.input_layernorm(hidden))
        query, key, value = mixed.unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        query, key = attention.q_layernorm(query), attention.k_layernorm(key)
        seen = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + attention.linear_proj(seen.transpose(1, 2).flatten(2))
        gate, up = self.mlp.linear_fc1(self.pre_mlp_layernorm(hidden)).chunk(2, -1)
        return hidden + self.mlp.linear_fc2(F.silu(gate) * up)


class PlainGPT(nn.Module):
    def __init__(self):
        super().__init__()
        tables = {"word_embeddings": VOCAB, "position_embeddings": LENGTH}
        self.embedding = nn.ModuleDict({n: nn.Embedding(rows, WIDTH) for n, rows in tables.items()})
        layers = nn.Sequential(PlainLayer(), PlainLayer())
        self.decoder = nn.ModuleDict({"layers": layers, "final_layernorm": nn.LayerNorm(WIDTH)})

    def forward(self, tokens, positions, mask):
        words = self.embedding.word_embeddings
        hidden = self.decoder.layers(words(tokens) + self.embedding.position_embeddings(positions))
        return self.decoder.final_layernorm(hidden) @ words.weight.T
