import os

import pytest
from hypothesis import settings

from tests import harness

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    # torch's store looks up the name of each connection. A lost answer would stop it for 5 s,
    # which is longer than the timeouts that many tests set.
    RES_OPTIONS="timeout:1 attempts:5",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--share-gpu", action="store_true", help="put all processes on the first GPU")
    parser.addoption("--processes", help="such as 1,2: skip tests of other counts, or of the CPU")
    parser.addoption("--scripts", type=int, default=15, help="how many random scripts to draw")


def pytest_configure(config):
    harness.share_gpu = config.getoption("--share-gpu")
    if counts := config.getoption("--processes"):
        harness.only_counts = set(map(int, counts.split(",")))


@pytest.fixture(scope="session", autouse=True)
def warm_processes():
    yield
    harness.close_pools()


@pytest.fixture(autouse=True)
def unchanged_launcher_variables():
    """One that leaked would make every later `init` look for a job that is not there."""
    yield
    assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} & set(os.environ)
