"""The helpers that need DeepSpeed or torchao."""

from tests.integration.compat.launching import on_paceline


def test_gathering_zero_3_parameters_and_converting_to_float8(tmp_path):
    expected = {"gathered": [16, 0, 16, 16.0], "float8": [False, False, True, False, False]}
    assert on_paceline(2, "helpers.py", tmp_path) == [expected] * 2
