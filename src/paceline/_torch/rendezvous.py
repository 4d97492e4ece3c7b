"""The state machine of torch's dynamic rendezvous, as functions on plain data.

`DynamicRendezvousHandler` wraps the same machine in what a job here cannot use. It pickles the
state, compares different machines' clocks to find a dead one, sleeps a second between two looks,
and serves a store on every interface.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic

_Action = dynamic._Action
_Operation = Callable[[Any, float], Any]
_NEVER = timedelta(days=3650)


@dataclass(frozen=True)
class Roster:
    """Who is in a round and who waits. Nodes are numbers, and the lowest gets rank 0.

    Attributes:
        round: it grows when the last participant has left a complete round.
        is_complete: whether the round has begun, so that no participant can be added.
        waiting: nodes for which the next round has room.
        spare: nodes for which it has none.
    """

    round: int = 0
    is_complete: bool = False
    participants: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    spare: list[int] = field(default_factory=list)


def join(roster: Roster, node: int, least: int, most: int, *, is_last_call: bool) -> Roster:
    """A round begins with `most` participants, or at the last call with `least`."""

    def operation(context: Any, deadline: float) -> Any:
        context.state.deadline = datetime.min.replace(tzinfo=UTC) if is_last_call else None
        action = dynamic._RendezvousJoinOp()(context, deadline)
        return _Action.FINISH if action is _Action.SYNC else action

    return _run(operation, roster, node, least, most)


def leave(roster: Roster, node: int) -> Roster:
    def operation(context: Any, deadline: float) -> Any:
        if context.node in context.state.wait_list:
            return _Action.REMOVE_FROM_WAIT_LIST
        if context.node in context.state.redundancy_list:
            return _Action.REMOVE_FROM_REDUNDANCY_LIST
        return dynamic._RendezvousExitOp()(context, deadline)

    return _run(operation, roster, node, 1, 1)


def _run(operation: _Operation, roster: Roster, node: int, least: int, most: int) -> Roster:
    state = dynamic._RendezvousState()
    state.round, state.complete = roster.round, roster.is_complete
    state.participants = dict.fromkeys(map(_node, roster.participants), 0)
    state.wait_list = set(map(_node, roster.waiting))
    state.redundancy_list = set(map(_node, roster.spare))
    state.last_heartbeats = {_node(node): datetime.now(UTC)}
    timeout = dynamic.RendezvousTimeout()
    settings = dynamic.RendezvousSettings("paceline", least, most, timeout, _NEVER, 1)
    _QuietExecutor(_node(node), _LocalState(state), settings).run(operation, math.inf)
    lists = state.participants, state.wait_list, state.redundancy_list
    return Roster(state.round, state.complete, *(sorted(one.pid for one in each) for each in lists))


def _node(number: int) -> Any:
    return dynamic._NodeDesc("", number, 0)


class _LocalState(dynamic._RendezvousStateHolder):
    def __init__(self, state: Any) -> None:
        self._state = state

    @property
    def state(self) -> Any:
        return self._state

    def sync(self) -> None:
        """The caller stores the result."""

    def mark_dirty(self) -> None:
        pass


class _QuietExecutor(dynamic._DistributedRendezvousOpExecutor):
    def _record(self, *args: Any, **kwargs: Any) -> None:
        """torch's own reads the source of the whole stack, twice, for each event."""
