"""Checkpoints without their frozen weights, and `load_weights` from a checkpoint."""

import json
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import paceline
from paceline.checkpoint import fingerprints, frozen
from paceline.checkpoint.format.reader import Reader
from paceline.tensors.sharded import ShardedValue
from tests.checkpoint.states import load, save
from tests.checkpoint.test_unfinished_steps import STRATEGIES
from tests.harness import distributed, run
from tests.reference import Tagger, assert_same, joined, seeded, sentences, token_loss

BATCHES = [(tokens[None], labels[None]) for tokens, labels in sentences(12)]


class Tuning:
    """Only the last block trains."""

    def __init__(self, seed=0, device="cpu"):
        with torch.device(device):
            self.model = seeded(Tagger, seed=seed).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.blocks[1].requires_grad_().parameters(), 0.1)

    def loss(self, batch):
        return token_loss(self.model(batch[0]), batch[1].clamp(min=0))

    def plain(self, stop):
        for index in range(stop):
            self.loss(joined(BATCHES[6 * index % 12 :][:6])).backward()
            self.optimizer.step(), self.optimizer.zero_grad()
        return self.model.state_dict()

    def start(self, world, folder, strategy="DDP", only=True):
        self.engine = paceline.Engine(
            world, self.model, self.optimizer, strategy=STRATEGIES[strategy]
        )
        self.steps = paceline.Steps(world, BATCHES, batches_per_step=6, epochs=3)
        state = {"engine": self.engine, "steps": self.steps}
        self.checkpoints = paceline.Checkpoints(world, folder, state, trainable_only=only)
        return self

    def train(self, stop):
        for step in self.steps:
            self.engine.backward(self.loss, step)
            self.engine.step()
            if step.index + 1 == stop:
                self.checkpoints.save(stop)
                self.checkpoints.wait()
                return self.engine.weights()
        return None


def stored_keys(folder, name="engine"):
    state = json.loads((max(folder.glob("step-*")) / "state.json").read_text())["state"][name]
    return set(state.get("model", state))


TRAINED = {f"blocks.1.{layer}.{kind}" for layer in ("up", "down") for kind in ("weight", "bias")}


def test_it_resumes_on_any_count_and_refuses_another_base(tmp_path):
    def resume(world, strategy, stop):
        if stop > 1:
            other = Tuning()
            other.model.blocks[0].up.weight[[-1, -2]] = other.model.blocks[0].up.weight[[-2, -1]]
            before = other.start(world, tmp_path, strategy).engine.weights()
            with pytest.raises(
                ValueError, match=r"1 of those 6 are other ones here: blocks.0.up.w"
            ):
                other.checkpoints.load()
            assert_same(other.engine.weights(), before, 0)
        with warnings.catch_warnings(action="error"):
            tuning = Tuning().start(world, tmp_path, strategy)
            tuning.checkpoints.load()
            return tuning.train(stop)

    layouts = [(2, "FSDP"), (1, "DDP"), (3, "FSDP"), (2, "shard_optimizer")]
    for stop, (processes, strategy) in enumerate(layouts, 1):
        weights, *_ = run(processes, resume, strategy, stop)
        assert stored_keys(tmp_path) == TRAINED
    assert_same(weights, Tuning().plain(4))


@pytest.mark.parametrize("strategy", ["DDP", "FSDP"])
@distributed(2)
def test_a_frozen_weight_that_changes_is_saved(world, tmp_path, strategy):
    tuning = Tuning().start(world, tmp_path, strategy)
    tuning.train(1)
    bias = tuning.model.blocks[0].up.bias
    for offsets, part in ShardedValue.of(bias.data).shards:  # Under FSDP, on one process only.
        if offsets[0] + len(part) == len(bias):
            part[-1] += 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuning.train(2)
        expected = tuning.train(3)
    assert ["blocks.0.up.bias are frozen but" in str(w.message) for w in caught] == [
        True
    ] * world.is_main
    for stop in (4, 5):
        resumed = Tuning().start(world, tmp_path, strategy)
        with warnings.catch_warnings(action="error"):
            resumed.checkpoints.load()
            assert_same(resumed.engine.weights(), expected, 0)
            expected = resumed.train(stop)
        assert stored_keys(tmp_path) == TRAINED | {"blocks.0.up.bias"}


def test_later_saves_compute_no_fingerprints(alone, tmp_path, monkeypatch):
    tuning = Tuning().start(alone, tmp_path)
    tuning.train(1)
    monkeypatch.delattr(frozen, "partial_fingerprint")
    tuning.train(2)
    assert stored_keys(tmp_path) == TRAINED


def test_a_plain_module_may_be_rounded_but_not_replaced(alone, tmp_path):
    checkpoints = paceline.Checkpoints(
        alone, tmp_path, {"model": (tuned := Tuning()).model}, trainable_only=True
    )
    expected = tuned.plain(1)
    checkpoints.save(0), checkpoints.wait()
    assert stored_keys(tmp_path, "model") == TRAINED
    model = Tuning().model.bfloat16()
    assert load(alone, tmp_path, model=model) == (0, [])
    assert_same(model.state_dict(), {key: one.bfloat16() for key, one in expected.items()}, 0)
    with pytest.raises(ValueError, match="6 of those 6 are other ones"):
        load(alone, tmp_path, model=Tuning(seed=1).model)


def test_a_fingerprint_is_the_same_however_a_tensor_is_cut():
    whole = torch.arange(700 * 400.0).view(700, 20, 20)

    def of(*values):
        partials = [fingerprints.partial_fingerprint(one, torch.float32) for one in values]
        return fingerprints.fingerprint(partials)

    flat = [
        ShardedValue.flat(whole.shape, a, whole.view(-1)[a:b]) for a, b in ((0, 77), (77, None))
    ]
    halves = [((0, 0, start), whole[..., start : start + 10]) for start in (0, 10)]
    columns = ShardedValue(whole.shape, whole.dtype, halves)
    assert (
        of(*flat) == of(columns, columns) == of(ShardedValue.of(whole)) == "c3d9bbc292369940"
    )  # Stored.
    assert of(ShardedValue.of(whole.transpose(1, 2))) != of(*flat)


@distributed(2)
def test_a_meta_base_comes_from_its_file_and_the_rest_from_the_checkpoint(world, tmp_path):
    if world.is_main:
        base = {k: v.clone() for k, v in Tuning().model.state_dict().items() if k not in TRAINED}
        save_file(base, tmp_path / "base.safetensors")
    expected = Tuning().start(world, tmp_path / "run").train(2)
    for weights_only in (False, True):
        tuning = Tuning(device="meta").start(world, tmp_path / "run", "FSDP")
        load_weights = partial(tuning.engine.load_weights, tmp_path / "run")
        restore = load_weights if weights_only else tuning.checkpoints.load
        with pytest.raises(ValueError, match=r"nothing has filled embed\.weight"):
            restore()
        tuning.engine.load_weights(tmp_path / "base.safetensors", strict=False)
        restore()
        assert_same(tuning.engine.weights(), expected, 0)


@pytest.mark.parametrize("strategy", ["DDP", "FSDP"])
@distributed(2)
def test_load_weights_reads_a_ranks_part_of_a_checkpoint(world, tmp_path, strategy):
    tuning = Tuning().start(world, tmp_path, only=False)
    expected = {tmp_path / "step-00000001": tuning.train(1), tmp_path: tuning.train(2)}
    for path, weights in expected.items():
        fresh, read, read_into = Tuning(device="meta"), [], Reader._read_into
        fresh.start(world, tmp_path, strategy)
        with pytest.MonkeyPatch.context() as patch:
            count = lambda r, t, *at, a=read, f=read_into: (a.append(t.numel()), f(r, t, *at))  # noqa: E731
            patch.setattr(Reader, "_read_into", count)
            assert fresh.engine.load_weights(path) == ([], [])
        assert_same(fresh.engine.weights(), weights, 0)
        size = sum(parameter.numel() for parameter in fresh.model.parameters())
        assert sum(read) == size // (2 if strategy == "FSDP" else 1)
        assert not fresh.optimizer.state


def test_load_weights_explains_what_it_cannot_choose(alone, tmp_path):
    models = {name: seeded(Tagger, seed=seed) for seed, name in enumerate(("student", "teacher"))}
    save(alone, tmp_path / "run", **models)
    engine = paceline.Engine(alone, seeded(Tagger, seed=5))
    with pytest.raises(ValueError, match=r"Choose one of 'student', 'teacher' with name="):
        engine.load_weights(tmp_path / "run")
    with pytest.raises(ValueError, match=r"Give one of '.*/run'"):
        engine.load_weights(tmp_path)
    engine.load_weights(tmp_path / "run", name="teacher")
    assert_same(engine.weights(), dict(models["teacher"].state_dict()), 0)
    with open(next(tmp_path.glob("run/*/tensors-*")), "r+b") as file:
        file.seek(-3, 2), file.write(b"bad")
    with pytest.raises(ValueError, match="does not match its checksum"):
        engine.load_weights(tmp_path / "run", name="student")
