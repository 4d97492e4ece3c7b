"""What can be seen at the start to stand in the way of a save on failure."""

from collections import Counter
from itertools import chain

from paceline.checkpoint import replica_check
from paceline.checkpoint.planning import holdings
from paceline.checkpoint.staging import Survey
from paceline.group import Communicator
from paceline.tensors.nested import listed


def obstacles(comm: Communicator, survey: Survey, shared: list[str]) -> list[str]:
    """Every rank calls it, and rank 0 is told. `shared` names the user's own objects."""
    outlines = survey.common.outlines
    ours = holdings(outlines), replica_check.digests(survey, shared)
    held, digests = zip(*comm.all_gather("the start of save_on_failure", ours), strict=True)
    if comm.rank > 0 or comm.size == 1:
        return []
    found = []
    keys = (key for key, one in outlines.items() if one.held is not None)
    by_key = zip(keys, zip(*held, strict=False), strict=False)
    if alone := next((key for key, some in by_key if 1 in Counter(chain(*some)).values()), None):
        found.append(
            f"a part of {alone} is on one process alone, so losing that one costs every step since "
            "the last save. Save now and then, or keep replicas, as DDP() and "
            "FSDP(shard_over=...) do."
        )
    if places := [at for at in digests[0] if len({one.get(at) for one in digests}) > 1]:
        found.append(
            f"the processes differ in {listed(places, str)}, so the survivors will not save. Wrap "
            "what each process has for itself in paceline.PerProcess."
        )
    return found
