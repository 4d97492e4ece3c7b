"""Offloaded models of other libraries give what the same models give in memory.

With `PYTHONPATH` at tests/simulated, the simulated device is the accelerator.
"""

import pytest
import torch

from tests.integration.compat.launching import SCRIPTS, differences, records, start

CASES = """
    llama_in_shards another_dtype experts tied encoder_and_decoder loaded_by_hand quantized compiled
    adapter_loaded_and_merged adapter_trained pipeline_offloaded diffusion_model_by_device_map
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    start(SCRIPTS / "served.py", SCRIPTS / "big_models.py", out, USE_HUB_KERNELS="0")
    return records(out, 1, served=True)[0]


@pytest.mark.parametrize("case", CASES.split())
def test_offloading_keeps_the_result(found, case):
    assert found["device"] == str(torch.accelerator.current_accelerator(True) or "cpu")
    assert isinstance(found[case], list), found[case]
    assert found[case]
    assert [line for pair in found[case] for line in differences(*pair, tolerance=1e-4)] == []
