"""A context axis beside the others, and under unchanged trainers."""

import pytest

from tests.compat.test_context_axis import assert_trains_saves_and_gathers
from tests.integration.compat.launching import differences, on_paceline

pytestmark = pytest.mark.timeout(600)

LAYOUTS = {
    "with replicas": {"sp_size": 2, "dp_replicate_size": 2},
    "with shards": {"cp_size": 2, "dp_shard_size": 2},
    "with a tensor axis": {"cp_size": 2, "tp_size": 2},
}
SCENARIOS = ["causal:sp=2,dp_shard=1", "unaveraged", "workers", "classifier", "exact", "sft"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hand_written_loop_on_four_processes(tmp_path, layout):
    assert_trains_saves_and_gathers(LAYOUTS[layout], tmp_path)


def test_trainers_get_the_weights_logs_and_evaluation_of_one_process(tmp_path_factory):
    plain = [scenario.partition(":")[0] for scenario in SCENARIOS]
    (expected,) = on_paceline(1, "context.py", tmp_path_factory.mktemp("out"), *plain)
    settings = "parallelism_config: {parallelism_config_cp_size: 2}"
    out = tmp_path_factory.mktemp("out")
    found, _ = on_paceline(2, "context.py", out, *SCENARIOS, settings=settings)
    found = {scenario.partition(":")[0]: record for scenario, record in found.items()}
    assert not (lines := differences(found, expected)), "\n".join(lines)
