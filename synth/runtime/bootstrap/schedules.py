"""Before anything runs, all ranks make sure that they hold the same schedules, and that those are valid."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from synth.errors import InputError
from synth.runtime.bootstrap.group import Group, agree, from_rank_zero
from synth.schedule.sets import ScheduleSet
from synth.schedule.verify import verify


def fingerprint(sets: Sequence[ScheduleSet]) -> str:
    """A digest of all that decides the messages and the results, whatever the order of the sets."""
    digest = hashlib.sha256()
    for schedules in sorted(sets, key=lambda each: repr(each.collective)):
        digest.update(b"invariant" * schedules.invariant)
        for start, schedule in zip(schedules.starts, schedules.schedules, strict=True):
            columns = schedule.block, schedule.symmetry.generators, *schedule.sends
            shapes = [column.shape for column in columns]
            digest.update(f"{schedule.collective} {start} {schedule.slices} {shapes}".encode())
            if schedule.wire:
                digest.update(f"{schedule.wire.name} {schedule.wire.since.tolist()}".encode())
            digest.update(schedule.share.astype("<f8").tobytes())
            for column in columns:
                digest.update(np.asarray(column, "<i8").tobytes())
    return digest.hexdigest()[:16]


def check_schedules(sets: Sequence[ScheduleSet], backend: str, group: Group, timeout: float) -> None:
    """Raise on every rank, or on none."""
    mine = f"schedules {fingerprint(sets)} on {backend}"
    complaint = (
        "rank {rank} differs from {others}: it has {mine}, and rank {other} has {theirs}. "
        "Solve once, and give every rank the same file"
    )
    agree(mine, group, "compare its schedules", timeout, complaint)
    for schedules in sets:
        if schedules.collective.ranks != group.size:
            raise InputError(
                f"the {schedules.collective.name} schedule is for {schedules.collective.ranks} ranks, "
                f"but the job has {group.size}; start that many, or solve for the GPUs that the job has"
            )

    def verify_all(_: object) -> None:
        for schedules in sets:
            verify(schedules)

    # The schedules are the same everywhere, so one verdict serves all.
    from_rank_zero(verify_all, group, "verify the schedules", timeout)
