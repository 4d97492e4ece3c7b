"""What elastic jobs rely on in the state machine of torch's dynamic rendezvous."""

from paceline._torch.rendezvous import Roster, join, leave


def joined(roster, *nodes, is_last_call=False):
    for node in nodes:
        roster = join(roster, node, 2, 3, is_last_call=is_last_call)
    return roster


def test_a_round_begins_when_it_is_full_or_at_the_last_call():
    assert joined(Roster(), 7, is_last_call=True) == Roster(0, False, [7])
    assert joined(Roster(), 7, 10, 7) == Roster(0, False, [7, 10])
    assert joined(Roster(), 7, 10, is_last_call=True) == Roster(0, True, [7, 10])
    assert joined(Roster(), 10, 9, 7) == Roster(0, True, [7, 9, 10])


def test_latecomers_wait_and_may_give_up():
    short, full = Roster(4, True, [1, 2]), Roster(4, True, [1, 2, 3])
    assert joined(short, 5, 5) == Roster(4, True, [1, 2], waiting=[5])
    assert joined(full, 5, 5) == Roster(4, True, [1, 2, 3], spare=[5])
    assert joined(leave(joined(full, 5), 3), 5) == Roster(4, True, [1, 2], waiting=[5])
    assert [leave(joined(one, 5), 5) for one in (short, full)] == [short, full]


def test_the_next_round_forms_only_when_all_have_left():
    roster = joined(leave(Roster(4, True, [1, 2]), 1), 1, is_last_call=True)
    assert roster == Roster(4, True, [2], waiting=[1])
    assert joined(leave(roster, 2), 1) == Roster(5, False, [1])
