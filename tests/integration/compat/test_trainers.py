"""Unmodified Trainer, Seq2SeqTrainer and TRL's SFTTrainer, on Accelerate and on Paceline.

On a CPU, Accelerate runs DDP whatever it is asked for, so every strategy is compared with that.
"""

import math
import pickletools
import zipfile

import pytest

from tests.integration.compat.launching import (
    SCRIPTS,
    differences,
    on_accelerate,
    on_paceline,
    records,
    start,
)

pytestmark = pytest.mark.timeout(600)

PLAIN = ["plain", "lora", "sft", "habits"]
ON_TWO = ["short_step", "grouped", "embeddings"]
SPLIT = ["split_layers:prepare", "split_layers:transformers"]
CONNECTED = ["plain", "plain:fsdp", "plain:zero2"]
SEVERAL = [
    *PLAIN,
    *ON_TWO,
    "short_step:fsdp",
    *("plain:fsdp", "lora:fsdp", "lora:fsdp1", "sft:fsdp"),
    *("plain:zero2", "plain:zero3", "lora:zero3"),
    *("translation", "translation:fsdp", "translation:zero2"),
]


@pytest.fixture(scope="module")
def accelerate_alone(tmp_path_factory):
    return on_accelerate(
        1, "trainers.py", tmp_path_factory.mktemp("out"), *PLAIN, "translation", "split_layers"
    )


@pytest.fixture(scope="module")
def accelerate_on_two(tmp_path_factory):
    return on_accelerate(
        2, "trainers.py", tmp_path_factory.mktemp("out"), *PLAIN, *ON_TWO, "translation"
    )


@pytest.fixture(scope="module")
def folder_of_two(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def paceline_on_two(folder_of_two):
    extra = ("uneven", "uneven:fsdp", "gradient_memory:fsdp", *SPLIT)
    return on_paceline(2, "trainers.py", folder_of_two, *SEVERAL, *extra)


def assert_alike(found, expected, scenario):
    if strategy := scenario.partition(":")[2]:
        assert found[0]["strategies"][scenario] == ("FSDP" if "fsdp" in strategy else "DEEPSPEED")
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours[scenario], theirs[scenario.partition(":")[0]]
        assert len(theirs["loss"]) > 1
        if "saved" in theirs:  # ZeRO-3 also writes the tied output layer.
            ours = ours | {"saved": {key: ours["saved"][key] for key in theirs["saved"]}}
        assert not (lines := differences(ours, theirs, 1e-4, scenario)), "\n".join(lines)


def test_alone(accelerate_alone, tmp_path):
    scenarios = [*PLAIN, "translation"]
    start(SCRIPTS / "served.py", SCRIPTS / "trainers.py", tmp_path, *scenarios)
    found = records(tmp_path, 1, served=True)
    for scenario in scenarios:
        assert_alike(found, accelerate_alone, scenario)
    assert found[0]["translation"]["texts"][0] == "Guten Morgen."


def test_launched_with_one_process(accelerate_alone, tmp_path):
    launcher = ("-m", "paceline", "launch", "-n", 1, SCRIPTS / "served.py")
    start(*launcher, SCRIPTS / "trainers.py", tmp_path, *CONNECTED)
    for scenario in CONNECTED:
        assert_alike(records(tmp_path, 1, served=True), accelerate_alone, scenario)


@pytest.mark.parametrize("scenario", SEVERAL)
def test_two_processes(paceline_on_two, accelerate_on_two, scenario):
    assert_alike(paceline_on_two, accelerate_on_two, scenario)


@pytest.mark.parametrize("scenario", SPLIT)
def test_split_layers_train_as_one_process_does(paceline_on_two, accelerate_alone, scenario):
    for found in paceline_on_two:
        lines = differences(found[scenario], accelerate_alone[0]["split_layers"], 1e-4)
        assert not lines, "\n".join(lines)


FSDP_FILE = """\
distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true
  fsdp_reshard_after_forward: FULL_SHARD
  fsdp_state_dict_type: FULL_STATE_DICT
"""
DEEPSPEED_FILE = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 1}\n"


@pytest.mark.parametrize("settings", [FSDP_FILE, DEEPSPEED_FILE], ids=["FSDP", "DEEPSPEED"])
def test_the_config_file_chooses_the_strategy(accelerate_on_two, tmp_path, settings):
    scenario = "habits" if settings is FSDP_FILE else "plain"
    found = on_paceline(2, "trainers.py", tmp_path, scenario, settings=settings)
    assert f"distributed_type: {found[0]['strategies'][scenario]}\n" in settings
    assert_alike(found, accelerate_on_two, scenario)


def test_uneven_batches(paceline_on_two):
    first, second = paceline_on_two
    assert first["uneven"] == second["uneven"]
    assert first["uneven"]["predicted each once"]
    assert all(map(math.isfinite, first["uneven"]["loss"]))
    assert not differences(first["uneven:fsdp"], first["uneven"], 1e-4)


def test_sync_each_batch_halves_the_gradient_memory(paceline_on_two):
    for process in paceline_on_two:
        found = process["gradient_memory:fsdp"]
        assert found["usual"]["bytes"] == found["model bytes"]
        for way in ("dict", "file"):
            assert found[way]["bytes"] == found["model bytes"] / 2
            assert found[way]["loss"] == pytest.approx(found["usual"]["loss"], rel=1e-5)


@pytest.mark.usefixtures("paceline_on_two")
@pytest.mark.parametrize("run", ["plain-", "plain-fsdp", "plain-zero2"])
def test_saved_arguments_open_without_paceline(folder_of_two, run):
    with zipfile.ZipFile(folder_of_two / run / "final/training_args.bin") as archive:
        [name] = [name for name in archive.namelist() if name.endswith("data.pkl")]
        operations = pickletools.genops(archive.read(name))
        classes = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    assert "accelerate.state PartialState" in classes
    assert not [name for name in classes if "paceline" in name]
