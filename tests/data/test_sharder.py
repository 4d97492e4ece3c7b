from math import inf

import pytest

from paceline.data.sharder import deal_in_turn, holder


@pytest.mark.parametrize(
    ("per_hand", "size", "holders"),
    [
        (4, 2, [0, 1, 0, 1, 0, 1, 0]),
        (3, 2, [0, 1, 0, 0, 1, 0, 0]),
        (2, 3, [0, 1, 0, 1, 0, 1, 0]),
        (5, 3, [0, 1, 2, 0, 1, 0, 1]),
        (3, 1, [0] * 7),
    ],
)
def test_every_hand_starts_at_the_main_process(per_hand, size, holders):
    assert [holder(number, per_hand, size) for number in range(7)] == holders


@pytest.mark.parametrize(
    ("count", "limits", "first", "dealt", "after"),
    [
        (4, [inf, inf], 0, [2, 2], 0),
        (3, [inf, inf], 1, [1, 2], 0),
        (1, [inf, inf, inf], 2, [0, 0, 1], 0),
        (5, [1, inf, 0], 0, [1, 4, 0], 2),
        (5, [1, 2, 0], 0, [1, 2, 0], 2),
        (2, [0, 0], 1, [0, 0], 1),
    ],
)
def test_a_seat_that_runs_out_is_passed_over(count, limits, first, dealt, after):
    assert deal_in_turn(count, limits, first) == (dealt, after)
