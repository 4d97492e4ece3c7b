"""`--exact`: unchanged trainers give one result on 1, 2 and 3 processes."""

import pytest

from tests.integration.compat.launching import SCRIPTS, differences, records, start

pytestmark = pytest.mark.timeout(600)

PLAIN = ["causal", "classifier", "sft", "dpo", "grouped", "stream", "resumed"]
SHARDED = ["causal:fsdp", "classifier:fsdp", "sft:fsdp", "causal:zero2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    found, first = {}, tmp_path_factory.mktemp("out")
    for count, scenarios in {1: PLAIN, 2: PLAIN + SHARDED, 3: PLAIN}.items():
        out = first if count == 1 else tmp_path_factory.mktemp("out")
        launcher = ("-m", "paceline", "accelerate", "launch", "--exact", "--cpu")
        command = (*launcher, "--num_processes", count, SCRIPTS / "exact.py", out, *scenarios)
        assert "exact=True" not in start(*command, FIRST_RUN=str(first)).stderr
        found[count] = records(out, count, served=True)[0]
    return found


@pytest.mark.parametrize(
    ("count", "scenario"), [*((2, one) for one in PLAIN + SHARDED), *((3, one) for one in PLAIN)]
)
def test_weights_logs_and_evaluation_are_those_of_one_process(runs, count, scenario):
    found, expected = runs[count][scenario], runs[1][scenario.partition(":")[0]]
    assert not (lines := differences(found, expected, 1e-5, scenario)), "\n".join(lines)


def test_every_sample_is_evaluated_once_and_the_models_learn(runs):
    assert runs[3]["classifier"]["logs"][-2]["eval_count"] == 7
    for scenario in ("causal", "sft", "dpo"):
        losses = [log["eval_loss"] for log in runs[3][scenario]["logs"] if "eval_loss" in log]
        assert losses[1] < losses[0] - 1e-3
