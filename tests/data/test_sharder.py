from math import inf

import pytest

from paceline.data.turns import ranks_of, round_robin


@pytest.mark.parametrize(
    ("per_step", "size", "holders"),
    [
        (4, 2, [0, 1, 0, 1, 0, 1, 0]),
        (3, 2, [0, 1, 0, 0, 1, 0, 0]),
        (2, 3, [0, 1, 0, 1, 0, 1, 0]),
        (5, 3, [0, 1, 2, 0, 1, 0, 1]),
        (3, 1, [0] * 7),
    ],
)
def test_every_global_batch_starts_at_the_main_process(per_step, size, holders):
    assert list(ranks_of([per_step] * 7, size))[:7] == holders


@pytest.mark.parametrize(
    ("count", "limits", "first", "given", "after"),
    [
        (4, [inf, inf], 0, [2, 2], 0),
        (3, [inf, inf], 1, [1, 2], 0),
        (1, [inf, inf, inf], 2, [0, 0, 1], 0),
        (5, [1, inf, 0], 0, [1, 4, 0], 2),
        (5, [1, 2, 0], 0, [1, 2, 0], 2),
        (2, [0, 0], 1, [0, 0], 1),
    ],
)
def test_a_seat_that_runs_out_is_passed_over(count, limits, first, given, after):
    assert round_robin(count, limits, first) == (given, after)
