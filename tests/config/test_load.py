import datetime
import subprocess
import sys
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
import torch
from hypothesis import given, settings, strategies as st
from pydantic import Field

from paceline import config
from tests.config.settings import Average, BigVendor, Norm, Optim, Settings, Sharded


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, cls=Settings, extension="yaml"):
        (path := tmp_path / f"a.{extension}").write_text(text)
        return config.load(cls, path)

    return write_and_load


def test_every_source_gives_the_same_settings(load):
    expected = Settings(epochs=3, optim=Optim(lr=1e-4), strategy=Sharded(sync_each_batch=True))
    mapping = {
        "epochs": 3,
        "optim": {"lr": 1e-4},
        "strategy": {"kind": "sharded", "sync_each_batch": True},
    }
    yaml = "epochs: 3\noptim: {lr: 1e-4}\nstrategy: {kind: SHARDED, sync_each_batch: True}"
    toml = "epochs = 3\noptim.lr = 1e-4\n[strategy]\nkind = 'Sharded'\nsync_each_batch = true"
    json = str(mapping).replace("'", '"').replace("True", "true")
    assert config.load(Settings, mapping) == load(yaml) == expected
    assert load(toml, extension="toml") == load(json, extension="JSON") == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(f"name: {text}", text) for text in ("no", "True", "007", "1.10", "1e5", "2024-01-01")],
        *[(f"shuffle: {text}", True) for text in ("True", "TRUE", "yes", "on", "'true'")],
        ("shuffle: no", False),
        *[(f"keep: {text}", None) for text in ("null", "~", "", "None", "none")],
        ("note: None", None),
        ("note: 'None'", "None"),
        ("note: none", "none"),
        ("note: 12", "12"),
        ("epochs: 1e3", 1000),
        ("epochs: 1_000", 1000),
        ("epochs: 010", 10),
        ("epochs: 1e23", 10**23),
        ("folder: 2024", Path("2024")),
        ("precision: BF16", "bf16"),
        ("norm: rms", Norm.RMS),
        ("norm: RMS", Norm.RMS),
        ("weights: {1: 2}", {1: 2.0}),
        ("optim:", Optim()),
        ("optim: {betas: [0, -.5e1]}", Optim(betas=(0.0, -5.0))),
        ("tuned: {betas: [0, 0]}", Optim(lr=0.5, betas=(0.0, 0.0))),
        ("average: {}", Average()),
        ("average:", None),
        ("strategy: sharded", Sharded()),
        ("strategy: {kind: sharded, wrap: [A], styles: auto}", Sharded(wrap=("A",), styles="auto")),
        ("strategy: {kind: sharded, styles: {0: no}}", Sharded(styles={"0": "no"})),
        ("strategy: {kind: big-vendor, config: a.json}", BigVendor("a.json")),
        ("strategy: {kind: BigVendor, config: {a: [1e-4]}}", BigVendor({"a": [1e-4]})),
    ],
)
def test_the_field_decides_what_a_value_means(load, text, value):
    found = getattr(load(text), text.partition(":")[0])
    assert repr(found) == repr(value)
    assert type(found) is type(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 1", r"epoch: .*Did you mean 'epochs'"),
        ("optim: {LR: 1}", r"optim\.LR: .*Did you mean 'lr'"),
        ("average: {decai: 1}", r"average\.decai: .*Did you mean 'decay'"),
        ("strategy: {kind: sharded, sise: 1}", r"strategy\.sise: .*Did you mean 'size'"),
        ("strategy: {size: 1}", r"strategy\.size: the kind is replicated.*kind to sharded"),
        ("strategy: {kind: shard}", r"strategy\.kind: there is no kind 'shard'. Did you mean"),
        ("strategy: shard", r"strategy: there is no kind 'shard'"),
        ("strategy: bigvendor", r"strategy\.config: missing"),
        ("strategy: {kind: sharded, size: 0}", r"strategy: size=0: must be at least 1"),
        ("strategy: {kind: sharded, styles: {a: []}}", r"strategy\.styles\.a: expected str"),
        ("epochs: many", r"epochs: expected int, got 'many'"),
        ("epochs: 2.5", r"epochs: expected int, got 2.5"),
        ("epochs: true", r"epochs: expected int, got True"),
        ("epochs: 1e999999999", r"epochs: expected int"),
        ("epochs:", r"epochs: expected int, got nothing"),
        ("name: null", r"name: expected str"),
        ("name: [a]", r"name: expected str, got \['a'\]"),
        ("shuffle: 2", r"shuffle: expected true\|false"),
        ("optim: 3", r"optim: expected \{Optim's keys\}, got 3"),
        ("optim: {lr: true}", r"optim\.lr: expected float"),
        ("optim: {lr: '0,5'}", r"optim\.lr: expected float, got '0,5'"),
        ("optim: {betas: [1]}", r"optim\.betas: .*takes 2 items, not 1"),
        ("widths: [1, x]", r"widths\[1\]: expected int"),
        ("widths: '12'", r"widths: expected \[int, \.\.\.\]"),
        ("weights: {1: 1, '01': 2}", r"weights\.01: .*twice"),
        ("precision: bfl6", r"precision: expected bf16\|fp16\|null.*Did you mean 'bf16'"),
    ],
)
def test_faults_name_the_file_and_the_key(load, text, message):
    with pytest.raises(ValueError, match=rf"a\.yaml: {message}"):
        load(text)


def test_a_number_from_json_is_not_text(load):
    with pytest.raises(ValueError, match=r"name: expected str, got 1.1. Put it in quotes"):
        load('{"name": 1.10}', extension="json")


def test_a_mapping_may_hold_finished_values():
    values = {"optim": Optim(lr=2.0), "strategy": {"kind": "sharded", "wrap": [int]}}
    expected = Settings(optim=Optim(lr=2.0), strategy=Sharded(wrap=(int,)))
    assert config.load(Settings, values) == expected


def test_a_mapping_that_holds_itself_is_refused():
    loop = {}
    loop["a"] = loop
    with pytest.raises(ValueError, match="more than 64 levels"):
        config.load(BigVendor, {"config": loop})


def test_wrong_arguments():
    with pytest.raises(TypeError, match="not an instance"):
        config.load(Settings(), {})
    with pytest.raises(TypeError, match="path or a mapping"):
        config.load(Settings, None)
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        config.load(Settings, "absent.yaml")


@dataclass
class Adam:
    kind: Literal["adamw"] = "adamw"


@dataclass
class Unusual:
    optim: Optim
    rate: Annotated[float, Field(gt=0)] = 1.0
    limit: Annotated[int | None, Field(lt=5)] = None
    stages: list[Adam | Average] = field(default_factory=list)
    tags: frozenset[str] = frozenset()
    either: int | str = 0
    extra: Any = None
    day: datetime.date | None = None
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    activation: Callable = abs
    inner: "Unusual | None" = None
    scale: InitVar[int] = 1
    total: int = field(init=False)

    def __post_init__(self, scale):
        self.total = 2 * scale


@pytest.mark.parametrize("extension", ["yaml", "json", "toml"])
def test_less_common_annotations(load, tmp_path, extension):
    found = load(
        "{stages: [adamw, {kind: average}], tags: [b, a], either: '1', extra: {a: [1, x]},"
        " day: 2024-02-03, dtype: bfloat16, device: 'cuda:1', inner: {either: 1}}",
        Unusual,
    )
    assert found == Unusual(
        Optim(),
        stages=[Adam(), Average()],
        tags=frozenset("ab"),
        either="1",
        extra={"a": [1, "x"]},
        day=datetime.date(2024, 2, 3),
        dtype=torch.bfloat16,
        device=torch.device("cuda:1"),
        inner=Unusual(Optim(), either=1),
    )
    config.save(found, path := tmp_path / f"b.{extension}")
    assert config.load(Unusual, path) == found


def test_constraints_and_init_vars(load):
    assert load("scale: 4", Unusual).total == 8
    assert config.parse(Unusual, ["--scale", "4", "--inner", "{scale: 3}"]).inner.total == 6
    with pytest.raises(ValueError, match=r"rate: .*greater than 0"):
        load("rate: 0", Unusual)
    with pytest.raises(ValueError, match=r"limit: .*less than 5"):
        load("limit: 5", Unusual)
    with pytest.raises(ValueError, match=r"stages\[0\]\.kind: missing. Give one of adamw, average"):
        load("stages: [{}]", Unusual)


TEXT = st.text(max_size=6) | st.sampled_from(["no", "None", "null", "1e3", "", "<<", "a\r\nb: #"])
STRATEGIES = st.builds(
    Sharded,
    wrap=st.lists(TEXT, max_size=2).map(tuple),
    styles=st.none() | st.just("auto") | st.dictionaries(TEXT, TEXT, max_size=2),
) | st.builds(BigVendor, TEXT | st.dictionaries(TEXT, st.integers(0, 9) | TEXT, max_size=2))


@pytest.mark.parametrize("extension", ["yaml", "json", "toml"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Settings,
        name=TEXT,
        note=st.none() | TEXT,
        norm=st.sampled_from(Norm),
        weights=st.dictionaries(st.integers(), st.floats(allow_nan=False), max_size=2),
        average=st.none() | st.builds(Average),
        strategy=STRATEGIES,
    )
)
def test_saved_settings_read_back_equal(tmp_path_factory, extension, value):
    path = tmp_path_factory.getbasetemp() / "saved" / f"settings.{extension}"
    config.save(value, path)
    assert config.load(Settings, path) == config.load(Settings, config.to_dict(value)) == value


def test_a_class_is_saved_by_name():
    assert config.to_dict(Settings(strategy=Sharded(wrap=(Optim,))))["strategy"]["wrap"] == [
        "Optim"
    ]


@pytest.mark.parametrize(
    ("value", "name", "message"),
    [
        (Settings(keep=None), "a.toml", "keep: would read back as another value. TOML has no null"),
        (Settings(epochs="x"), "a.yaml", "epochs: expected int"),
        (Unusual(Optim(), activation=round), "a.json", "activation: a file cannot hold"),
    ],
)
def test_what_would_not_read_back_is_not_saved(tmp_path, value, name, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(ValueError, match=f"{name} was not written: {message}"):
        config.save(value, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_config_imports_no_torch(tmp_path):
    script = (
        "import sys, paceline; from tests.config.settings import Settings\n"
        "paceline.config.save(paceline.config.parse(Settings), sys.stdin.read())\n"
        "assert 'torch' not in sys.modules"
    )
    path, root = tmp_path / "a.yaml", Path(__file__).parents[2]
    command = [sys.executable, "-c", script, "--epochs", "7"]
    subprocess.run(command, input=str(path), text=True, check=True, cwd=root)
    assert config.load(Settings, path).epochs == 7
