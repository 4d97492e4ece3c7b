"""Whatever is saved comes back as it was, or is refused at the save."""

import enum
import json
import pickle
import random
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file

from paceline import Checkpoints, init
from paceline.cli.export import main as export
from paceline.group import PerProcess
from tests.checkpoint.states import Holder, assert_same, load, save, visible
from tests.harness import distributed, run


def round_trip(world, folder, value):
    save(world, folder, it=Holder(value))
    holder = Holder()
    assert load(world, folder, it=holder) == (0, [])
    return holder.state


def test_values_that_json_lacks(alone, tmp_path, monkeypatch):
    values = [
        (1, (2.0, [3])),
        {1: "int", "1": "text", (1, None): "tuple", 2.5: "float"},
        {"$tensor": "only looks like a tag"},
        [float("inf"), float("-inf"), float("nan"), -0.0, 2**200, 1 + 2j, b"\0\xff", "é\ud800\n"],
        [OrderedDict(b=1, a=2), Counter({30: 2}), {1, "a"}, frozenset(), range(1, 9, 2)],
        [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), Path("runs/a b")],
        [np.float64(0.1), np.float16("nan"), np.int8(-3), np.bool_(True), np.datetime64("2020-01")],
        [np.str_("é"), np.str_(""), np.array(5), np.zeros((0, 3)), np.array(["a", "bcd"])],
        [np.arange(6, dtype=">u2").reshape(2, 3).T, np.arange(9.0)[::2], np.broadcast_to(1.5, 4)],
        np.array([(1, [2.0, 3.0])], dtype=[("id", "i4"), ("at", "f8", (2,))]),
        {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: torch.ones(2), "1": torch.ones(3)},
        [deque([torch.ones(1)], maxlen=3), defaultdict(list, a=[1])],
    ]
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    loaded = round_trip(alone, tmp_path, values)
    assert_same(loaded, values)
    assert (loaded[-1][0].maxlen, loaded[-1][1].default_factory) == (3, list)
    for path in tmp_path.glob("*/*.json"):
        json.loads(path.read_text(), parse_constant=pytest.fail)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.text(max_size=2) | st.just("$tuple") | st.integers() | st.tuples(st.booleans())
trees = st.recursive(
    leaves | st.integers(0, 3).map(torch.arange),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(max_examples=30)
@given(tree=trees)
def test_any_tree(tmp_path_factory, tree):
    assert_same(round_trip(init(), tmp_path_factory.mktemp("tree"), tree), tree)


def test_tensors_of_every_dtype_and_layout(alone, tmp_path):
    names = "bool uint8 uint16 int8 int64 float8_e4m3fn float8_e5m2fnuz bfloat16 complex128"
    grid = torch.arange(24.0).view(2, 3, 4)
    tensors = [grid.to(getattr(torch, name)) for name in names.split()]
    tensors += [
        grid.permute(2, 0, 1),
        grid[:, 1],
        grid[0, 0, 0],
        grid[:0],
        grid[:1].expand(5, 3, 4),
    ]
    tensors += [(turned := grid * 1j), turned.conj(), turned.conj().imag]
    assert_same(round_trip(alone, tmp_path, tensors), tensors)
    stored = load_file(tmp_path / "step-00000000" / "tensors-00000.safetensors")
    assert torch.equal(stored["state/it/7[0:2,0:3,0:4]"], grid.bfloat16())


class Phase(enum.Enum):
    WARM = object()
    COOL = 2


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


Pair = namedtuple("Pair", "a b")


def test_enums_and_named_tuples(alone, tmp_path):
    values = [Phase.WARM, {Phase.COOL: Access.READ | Access.WRITE}, {Access(0)}]
    values += [Pair(torch.ones(2), Pair(Phase.COOL, [torch.zeros(1)]))]
    assert_same(round_trip(alone, tmp_path, values), values)
    load(alone, tmp_path, it=(used := Holder([0, 0, 0, Pair(torch.zeros(3), None)])))
    assert_same(used.state, values)


@pytest.mark.parametrize(
    ("name", "now", "words"),
    [
        ("Phase", None, r"it\[0\] needs the enum .*test_values:Phase"),
        ("Phase", enum.Enum("Phase", "HOT"), r"'WARM' of .* now has \['HOT'\]"),
        ("Pair", dict, r"it\[1\] needs the named tuple"),
        ("Pair", namedtuple("Pair", "b a"), r"\('a', 'b'\), which now has \('b', 'a'\)"),
    ],
)
def test_a_class_that_is_gone_stops_only_its_holder(alone, tmp_path, monkeypatch, name, now, words):
    model = torch.nn.Linear(1, 1)
    save(alone, tmp_path, model=model, it=Holder([{Phase.WARM: 1}, Pair(1, 2)]))
    monkeypatch.setitem(globals(), name, now)
    with pytest.raises(ValueError, match=f"does not fit.*{words}"):
        load(alone, tmp_path, it=Holder())
    assert load(alone, tmp_path, model=model) == (0, [])
    assert export([str(tmp_path), str(tmp_path / "out")]) == 0


def endless():
    inner = []
    inner.append(inner)
    return inner


@pytest.mark.parametrize(
    "make",
    [
        object,
        endless,
        lambda: len,
        lambda: enum.IntEnum("Colour", "RED").RED,
        lambda: namedtuple("Local", "a b")(1, 2),
        lambda: defaultdict(lambda: 1),
        lambda: np.array([None]),
        lambda: np.ma.array([1], mask=[True]),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(1, device="meta"),
        torch.nn.UninitializedParameter,
        lambda: {torch.ones(1): 1},
        lambda: PerProcess(PerProcess(1)),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_path(alone, tmp_path, make):
    with pytest.raises((TypeError, ValueError), match=r"^it\['deep'\]\[1\]"):
        Checkpoints(alone, tmp_path, {"it": Holder({"deep": [0, make()]})}).save(0)
    assert visible(tmp_path) == []


def test_one_process_s_bad_value_raises_on_all(tmp_path):
    def saving(world):
        with pytest.raises(TypeError, match=r"it\[0\] is a object"):
            save(world, tmp_path, it=Holder(PerProcess([object() if world.rank else 1])))
        save(world, tmp_path, it=Holder(1))

    run(2, saving)


def draws():
    return random.gauss(0, 1), np.random.normal(), torch.rand(()).item()


def test_each_process_s_random_generators_resume(tmp_path):
    class Drawing(Holder):
        def load_state_dict(self, state):
            draws()

    def saving(world):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(world.rank)
        draws()  # Leaves each generator's spare normal value waiting.
        save(world, tmp_path, it=Holder())
        return draws()

    def loading(world):
        load(world, tmp_path, it=Drawing())
        return draws()

    first, second = run(2, saving)
    assert first != second
    assert run(3, loading) == [first, second, first]


def test_the_user_s_own_generators_resume(alone, tmp_path):
    def build(seed):
        kinds = (torch.Generator().manual_seed, np.random.default_rng, np.random.RandomState)
        return dict(zip("abcd", (make(seed) for make in (*kinds, random.Random)), strict=True))

    def draw(a, b, c, d):
        return torch.rand((), generator=a).item(), b.normal(), c.normal(), d.gauss(0, 1)

    def saving(world):
        draw(**(generators := build(world.rank)))
        save(world, tmp_path, **generators)
        return draw(**generators)

    def loading(world):
        load(world, tmp_path, **(generators := build(9)))
        return draw(**generators)

    first, second = run(2, saving)
    assert run(3, loading) == [first, second, first] != [first] * 3
    with pytest.raises(ValueError, match="kind 'python', but was saved as 'torch cpu'"):
        load(alone, tmp_path, a=random.Random())


@distributed(2)
def test_state_that_differs_between_processes_warns_once(world, tmp_path):
    def notices(folder, *states):
        checkpoints = Checkpoints(world, tmp_path / folder, {"it": (holder := Holder())})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step, holder.state in enumerate(states):
                checkpoints.save(step)
            checkpoints.wait()
        return [str(each.message).partition(", but")[0] for each in caught]

    rank = world.rank
    alike = {"own": PerProcess(rank), "set": {8 * rank, 8 - 8 * rank}, "nan": torch.tensor(np.nan)}
    assert notices("alike", alike | {"norm.running_mean": torch.tensor(rank)}) == []
    values = rank, [torch.full((300, 300), rank).T], np.array([rank]), torch.tensor(bool(rank))
    for number, value in enumerate(values):
        found = notices(str(number), alike, *[alike | {"seen": value}] * 3)
        assert found == ["Processes 0 and 1 differ in it['seen']"] * world.is_main
