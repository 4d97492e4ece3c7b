import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from paceline import config
from tests.config.settings import Average, BigVendor, Optim, Replicated, Settings, Sharded


@pytest.fixture
def parse(tmp_path):
    def run(line, file=None):
        argv = shlex.split(line)
        if file is not None:
            (path := tmp_path / "a.yaml").write_text(file)
            argv += ["--config", str(path)]
        return config.parse(Settings, argv)

    return run


def test_a_flag_beats_the_file(parse):
    file = "epochs: 4\nname: kept\nshuffle: true\noptim: {lr: 1, betas: [0, 0]}"
    found = parse("--epochs 2 --optim.lr 3e-4 --shuffle false", file)
    assert found == Settings(epochs=2, name="kept", optim=Optim(lr=3e-4, betas=(0, 0)))


def test_a_flag_at_the_default_value_still_beats_the_file(parse):
    assert parse("--epochs 1 --keep 2", "epochs: 4\nkeep: 9") == Settings()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--optim.lr -1e-4", {"optim": Optim(lr=-1e-4)}),
        ("--optim.betas 0.1 0.2", {"optim": Optim(betas=(0.1, 0.2))}),
        ("--tuned.betas '[0.1, 0.2]'", {"tuned": Optim(lr=0.5, betas=(0.1, 0.2))}),
        ("--shuffle --epochs=1e2", {"shuffle": True, "epochs": 100}),
        ("--name 007 --note ''", {"name": "007", "note": ""}),
        ("--name null --note null --keep none", {"name": "null", "keep": None}),
        ("--name '[a]: #b' --folder '{x}'", {"name": "[a]: #b", "folder": Path("{x}")}),
        ("--widths 8", {"widths": [8]}),
        ("--widths 8 -1 --weights '{0: 2}'", {"widths": [8, -1], "weights": {0: 2.0}}),
        ("--average.decay 0.5", {"average": Average(0.5)}),
        ("--strategy.sync-each-batch", {"strategy": Replicated(sync_each_batch=True)}),
        ("--strategy SHARDED --strategy.wrap A", {"strategy": Sharded(wrap=("A",))}),
        ("--strategy.kind sharded --strategy.styles auto", {"strategy": Sharded(styles="auto")}),
        ("--strategy '{kind: sharded}' --strategy.size 2", {"strategy": Sharded(size=2)}),
        ("--strategy bigvendor --strategy.config a.json", {"strategy": BigVendor("a.json")}),
        (
            """--strategy bigvendor --strategy.config '{"a": 1}'""",
            {"strategy": BigVendor({"a": 1})},
        ),
    ],
)
def test_flags(parse, line, expected):
    assert parse(line) == Settings(**expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--strategy.size 4", Sharded(size=4, sync_each_batch=True, wrap=("A",))),
        ("--strategy.size null --strategy.wrap", Sharded(sync_each_batch=True)),
        ("--strategy.kind replicated", Replicated(sync_each_batch=True)),
        ("--strategy bigvendor --strategy.config b", BigVendor("b")),
    ],
)
def test_flags_over_the_strategy_of_a_file(parse, line, expected):
    file = "strategy: {kind: sharded, size: 2, sync_each_batch: true, wrap: [A]}"
    assert parse(line, file).strategy == expected


def test_flags_over_short_forms_in_a_file(parse):
    found = parse("--strategy.size 2 --optim.lr 1", "strategy: sharded\noptim:")
    assert found == Settings(strategy=Sharded(size=2), optim=Optim(lr=1))
    assert parse("--average null", "average: {decay: 0.1}").average is None


@pytest.mark.parametrize(
    ("line", "file", "message"),
    [
        ("--optim.lrr 1", None, "--optim.lr float"),
        ("--epochs x", "epochs: 1", "--epochs: expected int, got 'x'"),
        ("--widths 1 x", "", "--widths[1]: expected int"),
        ("--weights '{1'", None, "--weights: not valid YAML"),
        ("--strategy.size 2", None, "--strategy.size: the kind is replicated"),
        ("--strategy.kind shard", "", "--strategy.kind: there is no kind 'shard'"),
        ("--strategy bigvendor", None, "--strategy.config: missing"),
        ("--optim.lr 1", "optim: {beta: 1}", "a.yaml: optim.beta: Optim has no such key"),
        ("--optim.lr 1", "optim: 3", "optim is '3', so flags cannot set its keys"),
        ("--strategy replicated", "strategy: {kind: sharded, sise: 1}", "a.yaml: strategy.sise"),
        ("--strategy.size 0", "strategy: sharded", "strategy (with --strategy.size): size=0"),
        ("--config absent.yaml", None, "absent.yaml"),
        ("optim.lr=x", None, "--optim.lr: expected float, got 'x'"),
        ("optim.lrr=1", None, "--optim.lr float"),
    ],
)
def test_faults_exit_with_a_message(parse, capsys, line, file, message):
    with pytest.raises(SystemExit) as stop:
        parse(line, file)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_overrides_are_flags_unless_a_flag_takes_them(parse):
    line = "optim.lr=3e-4 --shuffle epochs=2 --name a=b widths=[1,2] note=x=1 strategy=sharded"
    found = parse(f"{line} strategy.sync-each-batch=true epochs=3", "epochs: 9\nkeep: 5")
    assert found == Settings(
        name="a=b",
        epochs=3,
        shuffle=True,
        note="x=1",
        keep=5,
        widths=[1, 2],
        optim=Optim(lr=3e-4),
        strategy=Sharded(sync_each_batch=True),
    )
    assert parse("name= keep=null") == Settings(name="", keep=None)


def test_later_files_win_key_by_key(tmp_path, capsys):
    def parsed(*texts, flags=()):
        argv = list(flags)
        for name, text in zip(("a.yaml", "b.toml", "c.yaml"), texts, strict=False):
            (tmp_path / name).write_text(text)
            argv += (
                ["--config", tmp_path / name] if name != "b.toml" else [f"config={tmp_path / name}"]
            )
        return config.parse(Settings, argv)

    first = """
        epochs: 4
        weights: {1: 1, 2: 2}
        optim: {lr: 1, betas: [0, 0]}
        average: {decay: 0.5}
        strategy: {kind: sharded, size: 2, sync_each_batch: true}
    """
    second = 'strategy = "replicated"\nweights = {3 = 3}\noptim.lr = 2'
    assert parsed(first, second, "optim:\naverage: null", flags=["epochs=5"]) == Settings(
        epochs=5, weights={3: 3}, optim=Optim(2, (0, 0)), strategy=Replicated(sync_each_batch=True)
    )
    assert parsed(first, "strategy.size = 3").strategy == Sharded(size=3, sync_each_batch=True)
    for texts, place in [
        (("optim: {lr: x}", "optim.betas = [0, 0]"), "a.yaml"),
        ((first, "optim.lr = 'x'"), "b.toml"),
    ]:
        with pytest.raises(SystemExit):
            parsed(*texts)
        assert f"{place}: optim.lr: expected float" in capsys.readouterr().err


def test_help_lists_every_setting_with_its_text_and_default(parse, capsys):
    with pytest.raises(SystemExit) as stop:
        parse("--help")
    assert stop.value.code == 0
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    for expected in [
        "Train a small model.",
        "--config FILE",
        "--name str What to call the run. (default: run)",
        "--epochs int Passes over the data. (default: 1)",
        "--shuffle true|false Draw a new order each epoch. (default: false)",
        "--optim.lr float The peak learning rate. (default: 0.001)",
        "--tuned.lr float The peak learning rate. (default: 0.5)",
        "--optim.betas [float, float] Decay of 100% of the moments.",
        "--strategy.kind replicated|sharded|bigvendor (default: replicated)",
        "--strategy.sync_each_batch true|false [replicated, sharded] (default: false)",
        "[bigvendor] (required)",
    ]:
        assert expected in text


def test_a_field_named_config_is_refused():
    @dataclass
    class Clash:
        config: str = ""

    with pytest.raises(TypeError, match="clashes with the flag --config"):
        config.parse(Clash, [])
