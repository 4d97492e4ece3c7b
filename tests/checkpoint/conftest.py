import pytest

import paceline


@pytest.fixture
def alone():
    """The world of the test's own process."""
    return paceline.init()
