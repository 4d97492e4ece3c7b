"""The same hand-written script on Accelerate and on Paceline."""

import pytest

from tests.integration.compat.launching import differences, on_accelerate, on_paceline


@pytest.fixture(scope="module", params=[1, 2])
def both(request, tmp_path_factory):
    theirs, ours = tmp_path_factory.mktemp("accelerate"), tmp_path_factory.mktemp("paceline")
    expected = on_accelerate(request.param, "loops.py", theirs)
    # Paceline loads the states that Accelerate saved.
    return on_paceline(request.param, "loops.py", ours, theirs), expected


@pytest.mark.parametrize("subject", ["loaders", "collectives", "trainings", "states"])
def test_the_same_results(both, subject):
    for found, expected in zip(*both, strict=True):
        assert expected[subject]
        assert not (lines := differences(found[subject], expected[subject])), "\n".join(lines)
