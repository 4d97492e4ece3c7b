"""Unchanged trainers on a context axis. Each process records its runs in OUT/<rank>.pt.

Usage: context.py OUT SCENARIO... where a scenario is a function below, and after a colon may give
sizes in place of the launcher's, as in "causal:cp=2,dp_shard=2". The word "exact" turns that on.
"""

import os
import sys

import accelerate
import datasets
import exact
import safetensors.torch
import torch
import transformers
import trl

import paceline.compat

WORDS = exact.tokenizer()
TEXTS = [f"{exact.text(number)} {exact.text(number + 1)} {exact.text(3)}" for number in range(9)]
ROWS = [dict(WORDS(text)) for text in TEXTS]


def arguments(kind=transformers.TrainingArguments, **options):
    """A step has four batches on any data axis."""
    layout = accelerate.ParallelismConfig(**{"cp_size": 1} | sizes) if sizes else None
    options["gradient_accumulation_steps"] = 4 // (layout.data_parallel_size if layout else 1)
    strategy = "fsdp" if "dp_shard_size" in sizes else ""
    return exact.arguments(scenario, strategy, kind, parallelism_config=layout, **options)


def llama(kind=transformers.LlamaForCausalLM, **options):
    transformers.set_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 10}
    return kind(transformers.LlamaConfig(**shape, num_attention_heads=4, pad_token_id=0, **options))


def language_model(masks=False, **options):
    WORDS.mask_token = "<eos>"
    collate = transformers.DataCollatorForLanguageModeling(WORDS, masks, mlm_probability=0.5)
    return transformers.Trainer(llama(), arguments(**options), collate, ROWS, ROWS[:5])


def causal():
    """It resumes, and saves the model."""
    options = {"save_strategy": "steps", "save_steps": 3, "activation_checkpointing": True}
    language_model(**options).train()
    trainer = language_model(**options)
    found = exact.outcome(trainer, f"{trainer.args.output_dir}/checkpoint-3")
    trainer.save_model(folder := f"{trainer.args.output_dir}/final")
    trainer.accelerator.wait_for_everyone()
    if os.path.exists(file := f"{folder}/model.safetensors"):
        found["weights"] = safetensors.torch.load_file(file)
    return found


def unaveraged():
    trainer = language_model(average_tokens_across_devices=False)
    trainer.evaluate()
    return exact.outcome(trainer)


def workers():
    """The collator draws."""
    return exact.outcome(language_model(masks=True, dataloader_num_workers=1, eval_strategy="no"))


def classifier():
    model = llama(transformers.LlamaForSequenceClassification, attn_implementation="eager")
    model.accepts_loss_kwargs = False
    rows = [row | {"labels": number % 2} for number, row in enumerate(ROWS)]
    collate = transformers.DataCollatorWithPadding(WORDS)
    trainer = transformers.Trainer(model, arguments(), collate, rows, rows[:5])
    return exact.outcome(trainer) | {"logits": torch.tensor(trainer.predict(rows).predictions)}


def sft():
    data = datasets.Dataset.from_dict({"text": TEXTS})
    parts = {"train_dataset": data, "eval_dataset": data, "processing_class": WORDS}
    return exact.outcome(trl.SFTTrainer(llama(), arguments(trl.SFTConfig), **parts))


records, mode = {"served by Paceline": "paceline" in accelerate.__file__}, ""
for word in sys.argv[2:]:
    if word == "exact":
        paceline.compat.install(exact=True)
        mode = "exact "
        continue
    scenario, (function, _, given) = mode + word, word.partition(":")
    pairs = (pair.split("=") for pair in given.split(",") if pair)
    sizes = {f"{axis}_size": int(size) for axis, size in pairs}
    records[scenario] = globals()[function]()
torch.save(records, exact.OUT / f"{os.environ.get('RANK', 0)}.pt")
