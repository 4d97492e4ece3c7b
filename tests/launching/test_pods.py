"""torchrun's `PET_*` variables, as both launch commands read them."""

import pytest

from paceline.cli import accelerate, launch
from paceline.environment import patched
from paceline.launching.cores import usable_cores

POD = {
    "PET_NNODES": "3",
    "PET_NODE_RANK": "2",
    "PET_NPROC_PER_NODE": "4",
    "PET_MASTER_ADDR": "job-0",
    "PET_MASTER_PORT": "23456",
}
FIELDS = ("machines", "machine_rank", "processes", "address", "port", "restarts")


@pytest.fixture
def job_of(monkeypatch, tmp_path):
    """The job's fields, from a command that stops short of running it."""

    def job_of(command, flags, variables):
        jobs = []
        for home in ("paceline.cli.launch", "paceline.compat.commands.launch"):
            monkeypatch.setattr(f"{home}.run_job", jobs.append)
        words = ["launch"] if command is accelerate else []
        with patched(HF_HOME=str(tmp_path), **variables):
            command.main([*words, *flags.split(), "-m", "train"])
        return tuple(getattr(jobs[0], name) for name in FIELDS)

    return job_of


@pytest.mark.parametrize("command", [launch, accelerate])
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (3, 2, 4, "job-0", 23456, 0)),
        ({"PET_NNODES": "3:3", "PET_MAX_RESTARTS": "5"}, (3, 2, 4, "job-0", 23456, 5)),
        ({"PET_NPROC_PER_NODE": "auto"}, (3, 2, None, "job-0", 23456, 0)),
        ({"PET_NPROC_PER_NODE": "cpu"}, (3, 2, usable_cores(), "job-0", 23456, 0)),
        ({"PET_RDZV_ENDPOINT": "[fd00::1]:77"}, (3, 2, 4, "fd00::1", 77, 0)),
        (
            {"PET_RDZV_ENDPOINT": "db:2379", "PET_RDZV_BACKEND": "etcd"},
            (3, 2, 4, "job-0", 23456, 0),
        ),
        ({"TORCHELASTIC_RUN_ID": "outer"}, (None, None, None, None, None, 0)),
    ],
)
def test_a_pod_takes_its_place(job_of, command, more, expected):
    assert job_of(command, "", POD | more) == expected


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        (launch, "-n 1 --restarts 0 --address head", (3, 2, 1, "head", 23456, 0)),
        (launch, "--machines 4 --machine-rank 0 --port 9", (4, 0, 4, "job-0", 9, 5)),
        (launch, "--machines 1", (1, None, 4, None, None, 5)),
        (accelerate, "--num_processes 6 --machine_rank 0", (3, 0, 2, "job-0", 23456, 5)),
        (accelerate, "--num_machines 1", (None, None, 4, None, None, 5)),
    ],
)
def test_flags_win(job_of, command, flags, expected):
    assert job_of(command, flags, POD | {"PET_MAX_RESTARTS": "5"}) == expected


def test_with_a_rendezvous_a_pod_takes_only_the_range(job_of):
    found = job_of(launch, "--rendezvous meet", POD | {"PET_NNODES": "2:5"})
    assert found == (5, None, 4, None, None, 0)


def test_the_pod_wins_over_accelerates_file(job_of, tmp_path):
    (path := tmp_path / "one.yaml").write_text(
        "{num_machines: 1, machine_rank: 0, num_processes: 8}"
    )
    found = job_of(accelerate, f"--config_file {path}", POD | {"PET_NPROC_PER_NODE": "auto"})
    assert found == (3, 2, None, "job-0", 23456, 0)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"PET_NNODES": "1:4"}, "PET_NNODES='1:4': the launcher needs a fixed number"),
        ({"PET_NODE_RANK": ""}, "PET_NNODES=3, but PET_NODE_RANK is not set"),
        ({"PET_MASTER_ADDR": ""}, "PET_NNODES=3, but PET_MASTER_ADDR is not set"),
        ({"PET_NODE_RANK": "$(INDEX)"}, "PET_NODE_RANK='$(INDEX)'"),
        ({"PET_NPROC_PER_NODE": "all"}, "PET_NPROC_PER_NODE='all'"),
        ({"PET_RDZV_ENDPOINT": "a:b"}, "PET_RDZV_ENDPOINT='a:b'"),
    ],
)
def test_bad_variables_are_named(job_of, capsys, more, words):
    with pytest.raises(SystemExit):
        job_of(launch, "", POD | more)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "alone"), [(launch, "--machines"), (accelerate, "--num_machines")]
)
def test_a_pod_with_only_a_rank_is_told_that_it_trains_alone(job_of, capsys, command, alone):
    job_of(command, f"{alone} 1", variables := {"RANK": "1", "WORLD_SIZE": "2"})
    assert not capsys.readouterr().err
    job_of(command, "", variables)
    assert "RANK=1 and WORLD_SIZE=2 are set, but this machine will" in capsys.readouterr().err
