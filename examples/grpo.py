"""Teach a language model to use a letter, by reinforcement learning: GRPO on LoRA adapters.

    paceline launch -n 2 examples/grpo.py --folder runs/grpo
    paceline export runs/grpo/checkpoints adapter

Each process samples answers to its own prompts and trains on them, so no rollout is ever sent.
Checkpoints hold the adapters alone, and the same command resumes the run.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import paceline
from paceline import tracking

PROMPTS = ["The weather", "My friend said", "Yesterday I", "In the city", "We will", "A good book"]


@dataclass
class Settings:
    """Train with GRPO."""

    folder: Path = Path("runs/grpo")
    model: str = "distilbert/distilgpt2"
    letter: str = "e"  # The reward is its share of an answer's characters.
    rounds: int = 20  # Of sampling. Each is followed by one update for each minibatch.
    answers: int = 8  # For each prompt.
    minibatches: int = 2
    tokens: int = 12
    lr: float = 1e-3
    strategy: paceline.Strategy = field(default_factory=paceline.FSDP)

    def __post_init__(self):
        if not 1 <= self.minibatches <= self.answers or self.answers < 2:
            raise ValueError("Give 2 or more answers, and from 1 to that many minibatches.")


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    with world.node.main_first():  # One download for each machine.
        base = settings.model
        base = (
            base
            if Path(base).exists()
            else snapshot_download(base, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
        )
    tokenizer = AutoTokenizer.from_pretrained(base)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    model.eval()  # With dropout, training would score answers otherwise than sampling did.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.lr)
    engine = paceline.Engine(world, model, optimizer, strategy=settings.strategy, clip_norm=1.0)
    engine.load_weights(base, strict=False)
    engine.init_weights()

    def log_chances(tokens):
        scores = model(input_ids=tokens).logits[:, -settings.tokens - 1 : -1].log_softmax(-1)
        return scores.gather(2, tokens[:, -settings.tokens :, None]).squeeze(2)

    def roll_out(prompt):
        tokens = tokenizer([prompt] * settings.answers, return_tensors="pt").to(world.device)
        sampling = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        tokens = model.generate(**tokens, max_new_tokens=settings.tokens, **sampling)
        answers = tokenizer.batch_decode(tokens[:, -settings.tokens :])
        old = log_chances(tokens)
        with model.disable_adapter():
            reference = log_chances(tokens)
        rewards = old.new_tensor([one.count(settings.letter) / max(len(one), 1) for one in answers])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        best = {"prompt": prompt, "answer": answers[rewards.argmax()], "reward": rewards.max()}
        return (tokens, old, reference, rewards, advantages), best

    def loss(minibatch):
        tokens, old, reference, rewards, advantages = minibatch
        new = log_chances(tokens)
        ratio, gap = (new - old).exp(), reference - new
        gain = torch.minimum(
            ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None]
        )
        kl = (gap.exp() - gap - 1).mean()
        return paceline.Loss(0.04 * kl - gain.mean(), metrics={"kl": kl, "reward": rewards.mean()})

    steps = paceline.Steps(world, PROMPTS, batches_per_step=4, max_steps=settings.rounds)
    state, folder = {"engine": engine, "steps": steps}, settings.folder / "checkpoints"
    checkpoints = paceline.Checkpoints(world, folder, state, keep=2, trainable_only=True)
    checkpoints.load()

    count = settings.minibatches
    sinks = tracking.JSONL(settings.folder / "log.jsonl"), tracking.Progress(len(steps) * count)
    with tracking.Tracker(world, *sinks) as tracker:
        for step in steps:
            rollouts = list(engine.predict(roll_out, step.batches, reading="own", seed=step.index))
            best = world.gather([one for _, one in rollouts], to="main")
            tracker.log({"best": tracking.Table(best)}, step.index * count)
            for part in range(count):  # Each takes some of the answers to every prompt.
                minibatch = [[one[part::count] for one in tensors] for tensors, _ in rollouts]
                result = engine.backward(loss, minibatch)
                engine.step()
                tracker.log({"loss": result.loss, **result.metrics}, step.index * count + part)
            checkpoints.save(step.index)
    checkpoints.wait()


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
