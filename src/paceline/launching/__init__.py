"""Start and watch processes.

A job on one machine is this tree of processes:

    launcher       launcher.py    passes signals on and reports; it imports no torch
    └ forkserver   forkserver.py  imports torch once, forks the others, and ends them all
      ├ agent      agent.py       torch's elastic agent: meets other machines, decides on restarts
      └ ranks      process.py     the user's script or function

The forkserver is a process of its own because it must outlive a killed launcher, and because
only a process with no thread and no device can fork safely, at the start and at every restart.
"""

from typing import TYPE_CHECKING

from paceline.launching.launcher import launch

if TYPE_CHECKING:
    from paceline.launching.stop import Stop
else:

    def __getattr__(name: str) -> object:
        if name != "Stop":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from paceline.launching.stop import Stop  # It imports torch, which a launcher must not.

        return Stop


__all__ = ["Stop", "launch"]
