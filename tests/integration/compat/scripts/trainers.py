"""transformers' Trainer and what is built on it. Each process records its runs in OUT/<rank>.pt.

Usage: trainers.py OUT SCENARIO... where a scenario is a function below, and after a colon may name
a strategy.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import accelerate
import datasets
import peft
import safetensors.torch
import torch
import transformers
from transformers import Trainer, TrainingArguments, set_seed

OUT = Path(sys.argv[1])
ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
SMALL = {"reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
STRATEGIES = {
    "": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1}},
    "zero2": {"deepspeed": ZERO | {"zero_optimization": SMALL | {"stage": 2}}},
    "zero3": {"deepspeed": ZERO | {"zero_optimization": SMALL | {"stage": 3}}},
}


def arguments(name, strategy, kind=TrainingArguments, **options):
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    common = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # Or rounding in a gradient of zero becomes a whole step.
        "warmup_steps": 1,
        "max_steps": 5,
        "logging_steps": 1,
        "save_steps": 4,
        "dataloader_pin_memory": False,
        "report_to": "none",
    }
    chosen = json.loads(json.dumps(STRATEGIES[strategy]))
    return kind(str(OUT / f"{name}-{strategy}"), **common | chosen | options)


def gpt2(width=16, layers=2, vocabulary=50):
    """Built before a strategy is chosen, so that ZeRO-3 starts from the same weights."""
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    set_seed(0)
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 2, "n_positions": 32}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))


def sentences(count):
    ids = torch.randint(1, 50, (count, 8), generator=torch.Generator().manual_seed(count))
    labels = ids.masked_fill(torch.arange(8) > 2 + torch.arange(count)[:, None] % 5, -100)
    return [{"input_ids": one, "labels": label} for one, label in zip(ids, labels, strict=True)]


def history(trainer):
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {
        key: [float(log[key]) for log in logs] for key in ("loss", "learning_rate", "grad_norm")
    }


def life_cycle(name, strategy, build):
    """Train, evaluate, predict and save; then resume inside the second epoch."""

    def trainer():
        model = build()
        return Trainer(model, arguments(name, strategy), None, sentences(22), sentences(7))

    first = trainer()
    first.train()
    record = history(first) | {"evaluation": first.evaluate()["eval_loss"]}
    predicted = first.predict(sentences(7))
    record["logits"] = torch.from_numpy(predicted.predictions)
    record["labels"] = torch.from_numpy(predicted.label_ids)
    first.save_model(folder := f"{first.args.output_dir}/final")
    first.accelerator.wait_for_everyone()
    [weights] = Path(folder).glob("*.safetensors")
    record["saved"] = safetensors.torch.load_file(weights)
    second = trainer()
    second.train(resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-4")
    return record | {"resumed": history(second)}


def plain(strategy):
    return life_cycle("plain", strategy, gpt2)


def lora(strategy):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return life_cycle("lora", strategy, lambda: peft.get_peft_model(gpt2(), config))


def habits(strategy):
    """A loaded model with unsaved buffers, a stream, recomputing, the best model, a second run."""
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 4}
    options |= {"load_best_model_at_end": True, "gradient_checkpointing": True}
    args = arguments("habits", strategy, **options)
    transformers.LlamaForCausalLM(config).save_pretrained(OUT / "llama")
    args.distributed_state.wait_for_everyone()
    model = transformers.AutoModelForCausalLM.from_pretrained(OUT / "llama")
    rows = [{key: value.tolist() for key, value in row.items()} for row in sentences(14)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    trainer = Trainer(model, args, None, stream, sentences(5))
    trainer.train()
    trainer.train()
    return history(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}


def translation(strategy):
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = {"Good morning.": "Guten Morgen.", "Thanks.": "Danke.", "The house is red.": "Rot."}
    rows = [
        dict(tokenizer(f"translate English to German: {source}", text_target=target))
        for source, target in pairs.items()
    ]

    def trainer(**options):
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(key.startswith("decoder.block.5"))
        options |= {"predict_with_generate": True, "generation_max_length": 7}
        options |= {"learning_rate": 1e-4, "warmup_steps": 0, "per_device_eval_batch_size": 1}
        options |= {"gradient_accumulation_steps": 1, "lr_scheduler_type": "constant"}
        args = arguments("t5", strategy, transformers.Seq2SeqTrainingArguments, **options)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Seq2SeqTrainer(model, args, collate, rows * 3)

    trainer(max_steps=1).train()
    resumed = trainer(max_steps=2, save_strategy="no")
    resumed.train(resume_from_checkpoint=True)
    predicted = resumed.predict(rows)
    if resumed.is_world_process_zero():
        shutil.rmtree(resumed.args.output_dir)
    texts = tokenizer.batch_decode(predicted.predictions.clip(min=0), skip_special_tokens=True)
    return history(resumed) | {"texts": texts, "evaluation": predicted.metrics["test_loss"]}


def sft(strategy):
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = gpt2(vocabulary=len(tokenizer))
    texts = datasets.Dataset.from_dict({"text": [f"{'very ' * n}long" for n in range(9)]})
    args = arguments("sft", strategy, trl.SFTConfig, bf16=False, max_steps=3, save_strategy="no")
    trainer = trl.SFTTrainer(model, args, train_dataset=texts, processing_class=tokenizer)
    trainer.train()
    return history(trainer)


def uneven(strategy):
    options = {"accelerator_config": {"even_batches": False}, "gradient_accumulation_steps": 1}
    model = gpt2()
    trainer = Trainer(model, arguments("uneven", strategy, **options), None, sentences(10))
    trainer.train()
    labels = torch.from_numpy(trainer.predict(sentences(5)).label_ids)
    whole = torch.equal(labels, torch.stack([row["labels"] for row in sentences(5)]))
    return history(trainer) | {"predicted each once": whole}


def short_step(strategy):
    """Eleven batches, so that one of two processes lacks the last."""
    options = {"accelerator_config": {"even_batches": False}, "max_steps": 4, "save_strategy": "no"}
    trainer = Trainer(gpt2(), arguments("short", strategy, **options), None, sentences(22))
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer.train()
    return history(trainer)


def grouped(strategy):
    options = {"train_sampling_strategy": "group_by_length", "save_strategy": "no"}
    trainer = Trainer(gpt2(), arguments("grouped", strategy, **options), None, sentences(22))
    trainer.train()
    return history(trainer)


def split_layers(strategy):
    """On two processes, which get the same batches. `strategy` says who splits the model."""

    def trainer():
        set_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(**sizes, vocab_size=50, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(config)
        layout = {"parallelism_config": accelerate.ParallelismConfig(tp_size=2)} if strategy else {}
        args = arguments(f"split{strategy}", "", save_steps=3, **layout)
        if strategy == "transformers":  # Trainer cannot resume such a model.
            args.save_strategy = "no"
            model.save_pretrained(OUT / "unsplit")
            args.distributed_state.wait_for_everyone()
            split = transformers.distributed.DistributedConfig(tp_size=2)
            model = type(model).from_pretrained(OUT / "unsplit", distributed_config=split)
        return Trainer(model, args, None, sentences(22), sentences(7))

    (last := trainer()).train()
    if strategy != "transformers":
        (last := trainer()).train(resume_from_checkpoint=f"{last.args.output_dir}/checkpoint-3")
    last.save_model(folder := f"{last.args.output_dir}/final")
    last.accelerator.wait_for_everyone()
    saved = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return history(last) | {"saved": saved, "evaluation": last.evaluate()["eval_loss"]}


def embeddings(strategy):
    """sentence-transformers, with a cached loss that reads DDP's attributes."""
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    del model[0].auto_model.encoder.layer[1:]
    model[0].auto_model.embeddings.requires_grad_(False)
    things = ["cat", "dog", "boat", "house", "tree", "road", "cloud", "stone", "river"]
    pairs = {"question": [f"Which {one}?" for one in things], "answer": things}
    options = {"max_steps": 3, "save_strategy": "no", "learning_rate": 1e-4}
    args = arguments("embeddings", strategy, SentenceTransformerTrainingArguments, **options)
    loss = losses.CachedMultipleNegativesRankingLoss(model, scale=2, mini_batch_size=1)
    trainer = SentenceTransformerTrainer(model, args, datasets.Dataset.from_dict(pairs), loss=loss)
    trainer.train()
    return history(trainer)


def gradient_memory(strategy):
    """The most bytes of gradient that a process holds between two batches of a step."""
    setting = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    (path := OUT / f"setting-{os.environ['RANK']}.json").write_text(json.dumps(setting))
    found = {}
    for name, config in {"usual": None, "dict": setting, "file": str(path)}.items():
        model, seen, held = gpt2(), {}, []

        def note(module, inputs, seen=seen):
            seen.update({id(p): p for p in module.parameters(recurse=False)})

        class Measure(transformers.TrainerCallback):
            def on_substep_end(self, *_, model, seen=seen, held=held, **__):
                every = seen | {id(p): p for p in model.parameters()}
                gradients = [p.grad for p in every.values() if p.grad is not None]
                held.append(sum(getattr(g, "_local_tensor", g).nbytes for g in gradients))

        for module in model.modules():
            module.register_forward_pre_hook(note)
        options = {"accelerator_config": config, "max_steps": 2, "save_strategy": "no"}
        args = arguments("memory", strategy, **options)
        trainer = Trainer(model, args, None, sentences(22), callbacks=[Measure()])
        trainer.train()
        found[name] = {"bytes": max(held), "loss": history(trainer)["loss"]}
    return found | {"model bytes": sum(p.numel() * 4 for p in model.parameters())}


transformers.logging.set_verbosity_error()
records = {"served by Paceline": "paceline" in accelerate.__file__, "strategies": {}}
for scenario in sys.argv[2:]:
    function, _, strategy = scenario.partition(":")
    records[scenario] = globals()[function](strategy)
    records["strategies"][scenario] = accelerate.state.AcceleratorState().distributed_type.value
torch.save(records, OUT / f"{os.environ.get('RANK', 0)}.pt")
