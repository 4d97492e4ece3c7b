"""Offloaded models of transformers, peft and diffusers, each beside the same model in memory.

Each case gives pairs of a result and what it should be. It runs on the accelerator if there is one.
"""

import copy
import os
import sys
import tempfile
import traceback
import warnings

import accelerate
import diffusers
import peft
import torch
import transformers
from torchao import quantization

DEVICE = torch.accelerator.current_accelerator(True)
MAIN = "cpu" if DEVICE is None else 0
TOKENS = torch.arange(3, 15).view(2, 6)
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
CausalLM = transformers.AutoModelForCausalLM


def new_folder():
    return tempfile.mkdtemp(dir=".")


def saved(config, kind=CausalLM, **options):
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    model.save_pretrained(folder := new_folder(), **options)
    return model, folder


def limited(folder, size, kind=CausalLM, **options):
    """`size` bytes on each device, and the rest on disk."""
    memory = {MAIN: size, "cpu": size}
    model = kind.from_pretrained(
        folder, device_map="auto", max_memory=memory, offload_folder=new_folder(), **options
    )
    assert {MAIN, "disk"} <= set(model.hf_device_map.values()), model.hf_device_map
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def generated(model):
    mask = torch.ones_like(TOKENS)
    return model.generate(TOKENS, attention_mask=mask, max_new_tokens=4, pad_token_id=0)


def round_trip(model, plain, kind=CausalLM):
    pairs = [(generated(model), generated(plain))]
    if kind is CausalLM:
        pairs.append((logits(model), logits(plain)))
    model.save_pretrained(folder := new_folder())
    pairs.append((dict(kind.from_pretrained(folder).state_dict()), dict(plain.state_dict())))
    return [*pairs, (sum(one.is_meta for one in model.parameters()) > 0, True)]


def llama_in_shards():
    plain, folder = saved(transformers.LlamaConfig(**SMALL), max_shard_size="30KB")
    return round_trip(limited(folder, "46KB"), plain)


def another_dtype():
    _, folder = saved(transformers.LlamaConfig(**SMALL))
    plain = CausalLM.from_pretrained(folder, dtype=torch.float64)
    return [(logits(limited(folder, 92_000, dtype=torch.float64)), logits(plain))]


def experts():
    plain, folder = saved(transformers.MixtralConfig(**SMALL, num_local_experts=3))
    return round_trip(limited(folder, 90_000, experts_implementation="eager"), plain)


def tied():
    plain, folder = saved(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True))
    pairs = []
    for table, head in (("disk", "disk"), (MAIN, "disk"), ("disk", MAIN), ("cpu", MAIN)):
        places = {"model.embed_tokens": table, "lm_head": head, "model.layers": "disk"}
        places |= {"model.norm": MAIN, "model.rotary_emb": MAIN}
        model = CausalLM.from_pretrained(folder, device_map=places, offload_folder=new_folder())
        pairs += round_trip(model, plain)
    return pairs


def encoder_and_decoder():
    kind = transformers.AutoModelForSeq2SeqLM
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    plain, folder = saved(config, kind)
    return round_trip(limited(folder, 45_000, kind), plain, kind)


def loaded_by_hand():
    plain, folder = saved(transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=3, n_head=2))
    with accelerate.init_empty_weights():
        model = CausalLM.from_config(plain.config).eval()
    model.tie_weights()
    memory = {MAIN: 200_000, "cpu": 200_000 if DEVICE is None else 0}
    accelerate.load_checkpoint_and_dispatch(
        model, folder, "auto", memory, ["GPT2Block"], offload_folder=new_folder()
    )
    return round_trip(model, plain)


def quantized():
    plain, _ = saved(transformers.LlamaConfig(**SMALL))
    quantization.quantize_(plain, quantization.Int8WeightOnlyConfig())
    model = accelerate.cpu_offload(copy.deepcopy(plain), MAIN)
    return [(logits(model), logits(plain)), (model.lm_head.weight.is_meta, True)]


@torch.no_grad()
def compiled():
    plain = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    model = accelerate.disk_offload(copy.deepcopy(plain), new_folder(), MAIN)
    fast, inputs = torch.compile(model, backend="eager"), torch.randn(2, 4)
    pairs = [(fast(inputs), plain(inputs)) for _ in range(2)]
    return [*pairs, (model[0].weight.is_meta, True)]


def with_adapter(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


def adapter_loaded_and_merged():
    plain, folder = saved(transformers.LlamaConfig(**SMALL))
    (adapted := with_adapter(plain)).save_pretrained(adapter := new_folder())
    expected, pairs = logits(adapted), []
    for memory in (None, {MAIN: 50_000, "cpu": 50_000}):
        # peft writes a renamed checkpoint beside one whose folder has "--" in its name.
        os.symlink(folder, link := f"models--{len(pairs)}")
        options = {"max_memory": memory, "offload_folder": new_folder(), "torch_device": "cpu"}
        model = peft.PeftModel.from_pretrained(limited(link, 46_000), adapter, **options)
        pairs.append((logits(model), expected))
        whole = accelerate.utils.modeling.get_state_dict_offloaded_model(model)
        model.save_pretrained(again := new_folder(), state_dict=whole)
        base = CausalLM.from_pretrained(folder)
        reloaded = peft.PeftModel.from_pretrained(base, again, torch_device="cpu")
        pairs.append((logits(reloaded), expected))
        pairs.append((logits(merged := model.merge_and_unload()), expected))
        merged.save_pretrained(again := new_folder())
        pairs.append((logits(CausalLM.from_pretrained(again)), expected))
    return pairs


def adapter_trained():
    plain, _ = saved(transformers.LlamaConfig(**SMALL))
    model = with_adapter(accelerate.cpu_offload(copy.deepcopy(plain), MAIN))
    plain, gradients = with_adapter(plain), []
    for (name, own), given in zip(model.named_parameters(), plain.parameters(), strict=True):
        if own.requires_grad:
            accelerate.utils.set_module_tensor_to_device(model, name, MAIN, given)
    for one in (model, plain):
        one(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([each.grad.cpu() for each in one.parameters() if each.requires_grad])
    return [tuple(gradients)]


def pipeline():
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **blocks,
    )
    vqvae = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4, num_vq_embeddings=16)
    made = diffusers.LDMPipeline(vqvae.eval(), unet.eval(), diffusers.DDIMScheduler())
    made.model_cpu_offload_seq = "unet->vqvae"
    return made


@torch.no_grad()
def image(made, device="cpu"):
    noise = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)
    return made.vqvae.decode(made.unet(noise, 5).sample).sample.cpu()


def pipeline_offloaded():
    device, expected = DEVICE or torch.device("cpu"), image(pipeline())
    (whole := pipeline()).enable_model_cpu_offload(device=device)
    pairs = [(image(whole), expected), (image(whole), expected)]
    pairs.append(((whole.unet.device.type, whole.vqvae.device.type), ("cpu", device.type)))
    (layered := pipeline()).enable_sequential_cpu_offload(device=device)
    pairs += [(image(layered, device), expected), (layered.unet.device.type, "meta")]
    layered.enable_model_cpu_offload(device=device)  # It takes the other hooks off first.
    return [*pairs, (image(layered), expected)]


@torch.no_grad()
def diffusion_model_by_device_map():
    expected = image(made := pipeline())
    made.save_pretrained(folder := new_folder())
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
    vae.save_pretrained(vae_folder := new_folder())
    pixels = torch.rand(1, 3, 4, 4)
    pairs = [(limited(vae_folder, 20_000, type(vae))(pixels).sample, vae(pixels).sample)]
    if DEVICE is not None:
        memory = {0: made.vqvae.get_memory_footprint(), "cpu": "1GB"}
        made = type(made).from_pretrained(folder, device_map="balanced", max_memory=memory)
        pairs.append((image(made, DEVICE), expected))
    return pairs


CASES = (
    *(llama_in_shards, another_dtype, experts, tied, encoder_and_decoder, loaded_by_hand),
    *(quantized, compiled, adapter_loaded_and_merged, adapter_trained),
    *(pipeline_offloaded, diffusion_model_by_device_map),
)

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("ignore")
    found = {"served by Paceline": accelerate.dispatch_model.__module__.startswith("paceline")}
    found["device"] = str(DEVICE or "cpu")
    for case in CASES:
        try:
            found[case.__name__] = case()
        except Exception:  # noqa: BLE001 (the test shows it, and the other cases still run)
            found[case.__name__] = traceback.format_exc()
    torch.save(found, "0.pt")
