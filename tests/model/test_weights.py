"""`load_weights`, and models built on the meta device."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from paceline import DDP, FSDP, Checkpoints, Engine
from tests.conformance import Run, Subject, batches_of, reference
from tests.harness import distributed
from tests.reference import Tagger, assert_same, seeded, windows

STRATEGIES = pytest.mark.parametrize("strategy", [DDP(), FSDP()], ids=["ddp", "fsdp"])


class Awkward(Tagger):
    """Ties, a scalar, fewer rows than processes, and buffers of both kinds."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()) + 1)
        self.shift = nn.Parameter(torch.rand(1, 16))
        self.register_buffer("offset", torch.rand(16))
        self.register_buffer("ramp", torch.arange(16.0), persistent=False)

    def reset_parameters(self):
        self.ramp = torch.arange(16).to(self.ramp)

    def forward(self, tokens):
        return super().forward(tokens) * self.scale + self.shift + self.offset + self.ramp / 16


class OnMeta(Subject):
    def model(self, seed=0):
        with torch.device("meta"):
            return Awkward().to(self.dtype)

    def plain_model(self):
        return seeded(Awkward, self.dtype)


def write(world, path, weights):
    if world.is_main:
        save_file({key: value.clone() for key, value in weights.items()}, path)
    world.barrier()
    return path


def write_sharded(world, folder, weights, encoding="utf-8"):
    places = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(weights)}
    if world.is_main:
        index = json.dumps({"weight_map": places}, indent=2).replace("\n", "\r\n")
        (folder / "model.safetensors.index.json").write_bytes(index.encode(encoding))
    for name in sorted(set(places.values())):
        write(world, folder / name, {key: weights[key] for key in places if places[key] == name})
    return folder


def assert_trains_as_plain(run):
    batches = batches_of(14)
    run.train(run.steps(batches, 3))
    run.assert_weights(reference(run.subject, windows(batches, 3))[0].state_dict())


@STRATEGIES
@distributed(1, 3)
def test_a_meta_model_is_filled_from_a_sharded_folder(world, strategy, tmp_path):
    subject = OnMeta(world, strategy)
    weights = subject.plain_model().state_dict()
    del weights["embed.weight"]  # A file holds one key of a tie, and it may be either.
    run = Run(subject)
    assert run.engine.load_weights(write_sharded(world, tmp_path, weights, "utf-8-sig")) == ([], [])
    assert run.model.head.weight is run.model.embed.weight
    assert_trains_as_plain(run)


@STRATEGIES
@distributed(1, 2)
def test_a_meta_model_is_filled_from_a_checkpoint(world, strategy, tmp_path):
    subject, batches = OnMeta(world, strategy), batches_of(12)
    first, second = Run(subject), Run(subject)
    first.engine.load_weights(write(world, tmp_path / "w", subject.plain_model().state_dict()))
    first.train([world.split(batches[:2])])
    saving = Checkpoints(world, tmp_path / "run", {"engine": first.engine})
    saving.save(0)
    saving.wait()
    assert Checkpoints(world, tmp_path / "run", {"engine": second.engine}).load() == 0
    second.train([world.split(batches[2:])])
    second.assert_weights(reference(subject, windows(batches, 2))[0].state_dict())


@STRATEGIES
@distributed(2)
def test_a_trained_model_takes_new_weights_of_another_dtype(world, strategy, tmp_path):
    run = Run(Subject(world, strategy))
    run.train(run.steps(batches_of(6), 2))
    other = seeded(Tagger, torch.bfloat16, seed=5)
    write(world, tmp_path / "any name.safetensors", other.state_dict())
    run.engine.load_weights(str(tmp_path))
    run.assert_weights(other.double().state_dict(), limit=0)
    tokens = batches_of(3)[0][0]
    assert_same(world.gather(run.engine.predict(run.model, [tokens])), [other(tokens)])


@STRATEGIES
@distributed(1, 2)
def test_an_unfilled_model_neither_runs_nor_saves(world, strategy, tmp_path):
    subject = OnMeta(world, strategy)
    run, batch = Run(subject), batches_of(3)[0]
    other = Run(Subject(world, DDP()))
    calls = [
        lambda: run.engine.backward(run.loss, [batch]),
        lambda: other.engine.backward(run.loss, [batch]),
        lambda: run.engine.predict(run.loss, [batch]),
        lambda: run.model.blocks[0](torch.ones(8).double()),
        run.engine.weights,
        run.engine.state_dict,
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="nothing has filled scale, shift"):
            call()
    weights = subject.plain_model().state_dict()
    rest = {"shift": weights.pop("shift"), "stray": torch.ones(1)}
    unmatched = run.engine.load_weights(write(world, tmp_path / "a", weights), strict=False)
    assert unmatched.missing_keys == ["shift"]
    with pytest.raises(RuntimeError, match=r"nothing has filled shift\."):
        run.model(batch[0])
    unmatched = run.engine.load_weights(write(world, tmp_path / "b", rest), strict=False)
    assert unmatched.unexpected_keys == ["stray"]
    assert_trains_as_plain(run)


@STRATEGIES
@distributed(2)
def test_real_parts_of_a_meta_model_keep_their_values(world, strategy, tmp_path):
    want = seeded(lambda: nn.ModuleList([nn.LSTM(3, 3), nn.Linear(3, 3)]))
    model = nn.ModuleList([nn.LSTM(3, 3, device="meta"), nn.Linear(3, 3)]).double()
    model[1].load_state_dict(want[1].state_dict())
    engine = Engine(world, model, strategy=strategy)
    weights = want[0].state_dict(prefix="0.")
    engine.load_weights(write(world, tmp_path / "w", weights), strict=False)
    x = torch.ones(2, 3).double()
    got = world.gather(engine.predict(lambda x: model[1](model[0](x)[0]), [x]))
    assert_same(got, [want[1](want[0](x)[0])])


@distributed(1)
def test_what_no_file_can_fill_is_refused(world):
    class HalfReset(Awkward):
        def reset_parameters(self):
            self.ramp[:8] = 1.0

    with torch.device("meta"):
        half, no_reset, attribute, summed = HalfReset(), nn.Sequential(Tagger()), Tagger(), Tagger()
        no_reset[0].register_buffer("mask", torch.ones(2), persistent=False)
        attribute.blocks[1].mask = torch.ones(2)
    for model, name in ((half, "ramp"), (no_reset, "0.mask"), (attribute, "blocks.1.mask")):
        with pytest.raises(ValueError, match=f"^{name}: on the meta device but not in the state"):
            Engine(world, model)
    with pytest.raises(ValueError, match="Adagrad has made its 'sum' on the meta"):
        Engine(world, summed, torch.optim.Adagrad(summed.parameters()))


@distributed(2)
def test_a_model_that_is_on_meta_on_one_process_only_is_refused(world):
    with pytest.raises(ValueError, match="on the meta device"):
        Engine(world, nn.Linear(2, 2, device="cpu" if world.is_main else "meta"), strategy=FSDP())


@distributed(2)
def test_files_that_do_not_fit_change_nothing(world, tmp_path):
    run = Run(Subject(world, FSDP()))
    good = seeded(Tagger, seed=1).state_dict()
    bias = "blocks.1.down.bias"
    cases = {
        rf"{bias} is \(9,\) there and \(8,\) here": good | {bias: torch.ones(9)},
        f"{bias} is torch.int8 there": good | {bias: torch.ones(8, dtype=torch.int8)},
        "float8_e4m3fn there": good | {bias: torch.ones(8).to(torch.float8_e4m3fn)},
        f"missing there: {bias}\n": {key: good[key] for key in good if key != bias},
        "not in the model: extra\n": good | {"extra": torch.ones(1)},
        "none of this model's weights": {f"module.{key}": good[key] for key in good},
        # They differ only in a row that the last process holds.
        "are one tensor in this model": good
        | {"head.weight": good["head.weight"].index_fill(0, torch.tensor(15), 0.0)},
    }
    for number, (message, weights) in enumerate(cases.items()):
        with pytest.raises(ValueError, match=message):
            run.engine.load_weights(write(world, tmp_path / str(number), weights))
    path = write(world, tmp_path / "good", good)
    with pytest.raises(FileNotFoundError, match="elsewhere does not exist"):
        run.engine.load_weights(path if world.is_main else tmp_path / "elsewhere")
    run.assert_weights(seeded(Tagger).state_dict(), limit=0)


@distributed(1)
def test_paths_that_hold_no_weights_are_explained(world, tmp_path):
    engine, weights = Engine(world, Tagger()), Tagger().state_dict()

    def refused(message, path=tmp_path):
        with pytest.raises((ValueError, FileNotFoundError, TypeError), match=message):
            engine.load_weights(path)

    refused("takes a path, not a OrderedDict", weights)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    refused("holds no safetensors file")
    refused("not a whole safetensors file", tmp_path / "pytorch_model.bin")
    index = write_sharded(world, tmp_path, weights) / "model.safetensors.index.json"
    part = tmp_path / "part-1.safetensors"
    part.write_bytes(part.read_bytes()[:-1])
    refused("part-1.safetensors is not a whole")
    for message, text in {
        "not valid JSON": "{",
        'no "weight_map"': "[]",
        "only files in its own folder": '{"weight_map": {"a": "../b"}}',
        "names b, which is not there": '{"weight_map": {"a": "b"}}',
        "which lacks it": '{"weight_map": {"a": "part-0.safetensors"}}',
    }.items():
        index.write_text(text)
        refused(message)
    index.unlink()
    refused("Pass the one file or index")
