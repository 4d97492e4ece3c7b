import json
import os

import pytest

from paceline.cli.accelerate import main, read_plan
from paceline.compat import write_basic_config

FSDP_FILE = """\
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: false
  fsdp_reshard_after_forward: true
  fsdp_transformer_layer_cls_to_wrap: ''
  fsdp_version: 2
gpu_ids: all
machine_rank: 1
main_process_ip: 127.0.0.1
main_process_port: 1234
main_training_function: main
mixed_precision: bf16
num_machines: 2
num_processes: 8
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
use_cpu: false
"""
PDSH = """\
distributed_type: DEEPSPEED
deepspeed_config: {deepspeed_multinode_launcher: pdsh, deepspeed_hostfile: hosts}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    (tmp_path / "train.py").touch()


def plan(flags="", text=None, name="config.yaml"):
    if text is not None:
        with open(name, "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
        flags += f" --config_file {name}"
    return read_plan([*flags.split(), "train.py", "--num_processes", "9"])


def test_a_written_file():
    found = plan(text=FSDP_FILE)
    job = found.job
    assert (job.processes, job.machines, job.machine_rank) == (4, 2, 1)
    assert (job.address, job.port, job.arguments) == ("127.0.0.1", 1234, ("--num_processes", "9"))
    assert found.variables == {
        "ACCELERATE_DEBUG_MODE": "false",
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_USE_CPU": "false",
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_OFFLOAD_PARAMS": "false",
        "FSDP_RESHARD_AFTER_FORWARD": "true",
        "FSDP_VERSION": "2",
    }
    assert not found.notices


@pytest.mark.parametrize(
    "edited",
    [
        FSDP_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FSDP_FILE.encode("utf-16"),
        FSDP_FILE.replace("false", "no").replace("true", "Yes").replace("bf16\n", "BF16  # fast\n"),
        FSDP_FILE.replace(": 8", ": '8'").replace("FSDP\n", "fsdp\n").replace("''", "null"),
    ],
)
def test_an_edited_file_reads_like_a_written_one(edited):
    found, written = plan(text=edited), plan(text=FSDP_FILE)
    assert (found.variables, found.job.processes) == (written.variables, written.job.processes)


def test_flags_win_in_either_spelling():
    found = plan("--num-processes 2 --mixed_precision=no --fsdp-offload-params true", FSDP_FILE)
    assert found.job.processes == 1
    assert found.variables["ACCELERATE_MIXED_PRECISION"] == "no"
    assert found.variables["FSDP_OFFLOAD_PARAMS"] == "true"


def test_a_flag_changes_the_strategy():
    found = plan("--use_deepspeed --zero_stage 3", FSDP_FILE)
    assert not any("FSDP" in name for name in found.variables)
    assert found.variables["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
    assert "fsdp_config is not used" in found.notices[0]


def test_the_default_file_may_hold_json():
    os.makedirs("home/accelerate")
    with open("home/accelerate/default_config.yaml", "w") as file:
        json.dump({"distributed_type": "MULTI_CPU", "num_processes": 3, "gpu_ids": [0, 2]}, file)
    found = plan()
    assert found.job.processes == 3
    assert found.variables == {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "0,2"}


def test_a_basic_file_is_written_once():
    assert write_basic_config("bf16").name == "default_config.yaml"
    assert write_basic_config("fp16") is False
    assert plan().variables["ACCELERATE_MIXED_PRECISION"] == "bf16"


@pytest.mark.parametrize(
    ("flags", "rank"),
    [("", 2), ("--machine_rank 0 --rdzv_backend c10d", 2), ("--machine_rank 0", 0)],
)
def test_srun_numbers_machines_that_all_get_one_command(monkeypatch, flags, rank):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    monkeypatch.setenv("SLURM_PROCID", "2")
    assert plan(f"--num_machines 3 --main_process_ip 127.0.0.1 {flags}").job.machine_rank == rank
    with pytest.raises(ValueError, match="needs its own machine rank"):
        plan("--num_machines 4 --main_process_ip 127.0.0.1")


def test_cpu_processes_are_all_started():
    assert plan("--cpu --num_processes 2").job.processes == 2


@pytest.mark.parametrize(
    ("flags", "text", "processes", "words"),
    [
        ("", "num_processes: 8", 1, "one process starts. Unused: num_processes."),
        ("--cpu", "num_processes: 8", 1, "one process starts"),
        ("", "num_processes: 8\nnum_machines: 2\nmachine_rank: 1", 1, "num_machines"),
        ("", "parallelism_config: {parallelism_config_tp_size: 2}", 1, "parallelism_config"),
        ("", "gpu_ids: 0,1", 1, None),
        ("--multi_gpu", "num_processes: 8", 8, None),
        ("--use_fsdp", "num_processes: 8", 8, None),
        ("--num_processes 2", "num_processes: 8", 2, "Accelerate would start one"),
    ],
)
def test_an_undistributed_file_is_one_process(flags, text, processes, words):
    found = plan(flags, f"distributed_type: 'NO'\n{text}")
    assert (found.job.processes, found.job.machines) == (processes, None)
    assert not any("PARALLELISM" in name for name in found.variables)
    assert [words in notice for notice in found.notices] == [True] * bool(words)


@pytest.mark.parametrize(
    "lines",
    [
        "downcast_bf16: 'yes'\ntpu_name: a\ntpu_use_cluster: true\ncommands: [ls]",
        "fp8_config: {backend: TE, margin: 0, fp8_format: E4M3}",
        "mpirun_config: {mpirun_hostfile: hosts, mpirun_ccl: 1}",
        "rdzv_backend: etcd",
        "megatron_lm_config: {megatron_lm_tp_degree: 2}",
        "fsdp_config: {fsdp_activation_checkpointing_offload: true}",
        "deepspeed_config: {gradient_accumulation_steps: 4, deepspeed_config_file: gone.json}",
    ],
)
def test_keys_without_an_effect_change_nothing(lines):
    found = plan(text=f"distributed_type: MULTI_GPU\nnum_processes: 2\n{lines}")
    assert (found.job.processes, found.variables) == (2, {})


def test_deepspeeds_keys_without_an_effect():
    found = plan(text=PDSH.replace("}", ", steps_per_print: 5, gradient_accumulation_steps: 4}"))
    assert found.variables == {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
    }
    assert ["steps_per_print is 5, which has no effect" in one for one in found.notices] == [True]


def test_the_accumulation_flag_wins_over_deepspeeds_key():
    text = "distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_accumulation_steps: 4}"
    found = plan("--gradient_accumulation_steps 2", text)
    assert found.variables["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] == "2"


def test_parallel_sizes_are_passed_on():
    text = "parallelism_config: {parallelism_config_tp_size: 2, parallelism_config_cp_size: 3}"
    assert plan("--parallelism_config_sp_size 4", text).variables == {
        "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
        "PARALLELISM_CONFIG_TP_SIZE": "2",
        "PARALLELISM_CONFIG_CP_SIZE": "3",
        "PARALLELISM_CONFIG_SP_SIZE": "4",
    }
    text = "distributed_type: MEGATRON_LM\nmegatron_lm_config: {megatron_lm_tp_degree: 2}"
    assert plan("--megatron_lm_sequence_parallelism True", text).variables == {
        "ACCELERATE_USE_MEGATRON_LM": "true",
        "MEGATRON_LM_TP_DEGREE": "2",
        "MEGATRON_LM_SEQUENCE_PARALLELISM": "true",
    }


def test_the_scripts_arguments_are_left_alone():
    job = read_plan(["--", "train.py", "--", "-m", "--cpu"]).job
    assert (job.script, job.arguments) == ("train.py", ("--", "-m", "--cpu"))


@pytest.mark.parametrize(
    ("flags", "text", "words"),
    [
        ("", FSDP_FILE.replace("offload_", "ofload_"), "Did you mean fsdp_offload_params"),
        ("", FSDP_FILE.replace("  fsdp_version", "fsdp_version"), "belongs under fsdp_config"),
        ("", "num_procesess: 2", "Did you mean num_processes"),
        ("", "num_processes: two", "num_processes is 'two': give a number"),
        ("", "distributed_type: XLA", "does not support"),
        ("", "megatron_lm_config: {megatron_lm_tp_degre: 2}", "Did you mean megatron_lm_tp_degree"),
        ("", "deepspeed_config: {gradient_acumulation_steps: 2}", "mean gradient_accumulation_st"),
        ("--mixed_precision fp8", "fp8_config: {backend: TE}", "yaml: fp8_config.backend is 'TE'"),
        ("--num_machines 2", PDSH, "deepspeed_multinode_launcher is 'pdsh', which"),
        ("", "distributed_type: MULTI_CPU\nmpirun_config: {mpirun_hostfile: a}", "not support"),
        ("", "ipex_config: {ipex: true}", "does not support"),
        ("", "gpu_ids: 0;1", "write all, or the GPUs' numbers"),
        ("", "", "config.yaml is empty"),
        ("--tpu", None, "does not support"),
        ("--num_processes 3", FSDP_FILE, "each machine gets equally many"),
        ("--use_fsdp --use_deepspeed", None, "exclude each other"),
        ("--zero_stage 2", None, "no effect without --use_deepspeed"),
        ("--use_deepspeed --deepspeed_config_file gone.json", None, "no deepspeed_config_file"),
        ("--megatron_lm_tp_degree 2", None, "no effect without --use_megatron_lm"),
    ],
)
def test_bad_options(flags, text, words):
    with pytest.raises(ValueError, match=words):
        plan(flags, text)


def test_errors_end_the_command_without_a_traceback(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["launch", "--config_file", "gone.yaml", "train.py"])
    assert "gone.yaml" in capsys.readouterr().err
    assert main(["config"]) == 2
