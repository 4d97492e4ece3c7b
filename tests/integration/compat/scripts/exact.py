"""Unchanged trainers on 21 samples, with dropout. Each process records its runs in OUT/<rank>.pt.

Usage: exact.py OUT SCENARIO... where a scenario is a function below, and after a colon may name a
strategy. A step has six batches of two on any number of processes.
"""

import os
import sys
from pathlib import Path

import accelerate
import datasets
import torch
import transformers
import trl
from transformers import Trainer, TrainingArguments, set_seed

OUT = Path(sys.argv[1])
ACCUMULATION = 6 // int(os.environ.get("WORLD_SIZE", 1))
ZERO = {"gradient_accumulation_steps": "auto", "train_micro_batch_size_per_gpu": "auto"}
STRATEGIES = {
    "": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero2": {"deepspeed": ZERO | {"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}},
}
UNTIMED = ("runtime", "per_second", "preparation_time", "epoch")
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "far", "home"]


def arguments(name, strategy, kind=TrainingArguments, **options):
    common = {
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # Or rounding in a gradient of zero becomes a whole step.
        "warmup_steps": 1,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "dataloader_pin_memory": False,
        "include_num_input_tokens_seen": "all",
        "report_to": "none",
    }
    return kind(str(OUT / f"{name}-{strategy}"), **common | STRATEGIES[strategy] | options)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: number for number, word in enumerate(["<pad>", "<eos>", *WORDS])}
    plain = Tokenizer(models.WordLevel(words, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)


def text(number):
    return " ".join(WORDS[(number * at + number // 3) % 8] for at in range(3 + number % 5))


def gpt2():
    set_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 10}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def outcome(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    logs = [
        {key: torch.tensor(float(value)) for key, value in log.items() if not key.endswith(UNTIMED)}
        for log in trainer.state.log_history
    ]
    return {"weights": dict(weights), "logs": logs}


def language_model(args, wrap=lambda rows: rows):
    words = tokenizer()
    rows = [dict(words(text(number))) for number in range(21)]
    collate = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    return Trainer(gpt2(), args, collate, wrap(rows), rows[:7])


def causal(strategy):
    return outcome(language_model(arguments("causal", strategy)))


def grouped(strategy):
    args = arguments("grouped", strategy, train_sampling_strategy="group_by_length")
    return outcome(language_model(args))


def stream(strategy):
    options = {"max_steps": 4, "accelerator_config": {"dispatch_batches": False}}
    args = arguments("stream", strategy, **options)
    return outcome(
        language_model(args, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset())
    )


def resumed(strategy):
    """From inside the second epoch of a run on one process."""
    first = Path(os.environ["FIRST_RUN"], "resumed-", "checkpoint-3")
    options = {"save_strategy": "steps", "save_steps": 3}
    trainer = language_model(arguments("resumed", strategy, **options))
    return outcome(trainer, str(first) if first.exists() else None)["weights"]


def classifier(strategy):
    set_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 10}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    model.accepts_loss_kwargs = False  # As for every model whose loss is a plain mean.
    words = tokenizer()
    rows = [dict(words(text(number))) | {"labels": number % 2} for number in range(21)]

    def score(found):
        return {"margin": (found.predictions[:, 0] * found.label_ids).sum(), "count": len(found[1])}

    args, collate = arguments("classifier", strategy), transformers.DataCollatorWithPadding(words)
    return outcome(Trainer(model, args, collate, rows, rows[:7], compute_metrics=score))


def from_trl(kind, args, rows, **models):
    data = datasets.Dataset.from_list(rows)
    parts = {"train_dataset": data, "eval_dataset": data.select(range(7))}
    return outcome(kind(model=gpt2(), **models, args=args, **parts, processing_class=tokenizer()))


def sft(strategy):
    rows = [{"text": text(number)} for number in range(21)]

    class Subclass(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return from_trl(
        Subclass if strategy else trl.SFTTrainer, arguments("sft", strategy, trl.SFTConfig), rows
    )


def dpo(strategy):
    rows = [
        {"prompt": text(n), "chosen": f" {text(n + 1)}", "rejected": f" {text(n + 2)}"}
        for n in range(21)
    ]
    args = arguments("dpo", strategy, trl.DPOConfig, disable_dropout=False)
    return from_trl(trl.DPOTrainer, args, rows, ref_model=gpt2())


transformers.logging.set_verbosity_error()
datasets.disable_progress_bars()
if __name__ == "__main__":
    records = {"served by Paceline": "paceline" in accelerate.__file__}
    for scenario in sys.argv[2:]:
        function, _, strategy = scenario.partition(":")
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        records[scenario] = globals()[function](strategy)
    torch.save(records, OUT / f"{os.environ.get('RANK', 0)}.pt")
