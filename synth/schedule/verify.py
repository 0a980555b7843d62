"""The verifier: an exact check that a schedule implements its collective on its topology.

Only the stored chunks are followed. Renumbering the ranks turns a right chunk into a right chunk, as long as
it leaves the collective as it is, so the images under the symmetry need only their shares and routes checked.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from synth.arrays import Bools, Ints
from synth.collective import NAMES, Collective
from synth.errors import InputError, InvalidScheduleError
from synth.schedule.contributions import check_copies, check_sums, refuse_first
from synth.schedule.sets import ScheduleSet, as_set
from synth.schedule.table import Op, Schedule, Sends
from synth.topology.graph import Topology
from synth.topology.routes import routable

MOST_STEPS = 1 << 20
MOST_CHUNKS = 1 << 27
_SHARE_TOLERANCE = 1e-9
_PAIRS_PER_BATCH = 1 << 22


def verify(schedules: Schedule | ScheduleSet) -> None:
    """Raise `InvalidScheduleError`, naming the step, rank and chunk at fault, unless all is right."""
    schedules = as_set(schedules)
    _check_set(schedules)
    for schedule, start in zip(schedules.schedules, schedules.starts, strict=True):
        try:
            _check_schedule(schedule)
        except InvalidScheduleError as error:
            if len(schedules.starts) == 1:
                raise
            raise InvalidScheduleError(f"the schedule for {start} bytes and more: {error}") from None


def _check_set(schedules: ScheduleSet) -> None:
    starts = schedules.starts
    if not schedules.schedules or len(starts) != len(schedules.schedules):
        raise InvalidScheduleError("a set needs at least one schedule, and one starting size for each")
    if starts[0] != 0 or any(low >= high for low, high in pairwise(starts)):
        raise InvalidScheduleError(f"the schedules' starting sizes must ascend from 0, but are {starts}")
    for schedule in schedules.schedules:
        if schedule.collective != schedules.collective or not _same(schedule.topology, schedules.topology):
            raise InvalidScheduleError("the schedules of a set must share one collective and one topology")


def _same(a: Topology, b: Topology) -> bool:
    def content(topology: Topology) -> tuple[object, ...]:
        return topology.gpus, topology.links(), topology.step_overhead, topology.machines

    return a is b or content(a) == content(b)


def _check_schedule(schedule: Schedule) -> None:
    _check_collective(schedule.collective, schedule.topology)
    _check_symmetry(schedule)
    _check_chunks(schedule)
    _check_ranges(schedule)
    _check_routes(schedule)
    sends = schedule.sends
    slot = sends.chunk.astype(np.int64) * schedule.topology.ranks + sends.dst
    write = sends.step.astype(np.int64) * (len(schedule.block) * schedule.topology.ranks) + slot
    order = np.argsort(write, kind="stable")
    sends = sends.take(order)
    _check_writes(sends, write[order])
    summed = schedule.collective.fans(schedule.block)[0]
    for check, chosen in (check_copies, ~summed), (check_sums, summed):
        if chosen.any():
            own = sends if chosen.all() else sends.take(chosen[sends.chunk])
            check(schedule.collective, schedule.block, chosen, own)


def _check_collective(collective: Collective, topology: Topology) -> None:
    if collective.ranks != topology.ranks:
        raise InvalidScheduleError(
            f"the collective has {collective.ranks} ranks, but {topology.name} has {topology.ranks} GPUs"
        )
    if collective.custom:
        return
    try:
        proper = Collective.named(collective.name, collective.ranks, collective.root)
    except InputError as error:
        raise InvalidScheduleError(str(error)) from None
    if proper != collective:
        raise InvalidScheduleError(f"{collective} must be one of {', '.join(NAMES)}, with its root if any")


def _check_symmetry(schedule: Schedule) -> None:
    collective = schedule.collective
    ranks, root = collective.ranks, collective.root
    for number, generator in enumerate(schedule.symmetry.generators):
        if not np.array_equal(np.sort(generator), np.arange(ranks)):
            raise InvalidScheduleError(f"symmetry generator {number} is not a permutation of {ranks} ranks")
        if not collective.is_preserved_by(generator):
            change = (
                f"changes the blocks of {collective.name}" if root is None else f"moves the root, rank {root}"
            )
            raise InvalidScheduleError(f"symmetry generator {number} {change}")
    if schedule.symmetry.ranks != ranks:
        raise InvalidScheduleError(f"the symmetry is for {schedule.symmetry.ranks} ranks, not {ranks}")


def _check_chunks(schedule: Schedule) -> None:
    block, share, blocks = schedule.block, schedule.share, schedule.collective.blocks
    if block.ndim != 1 or block.shape != share.shape:
        raise InvalidScheduleError("every chunk needs one block and one share")
    if schedule.chunks > MOST_CHUNKS:
        raise InvalidScheduleError(f"{schedule.chunks} chunks are more than the limit of {MOST_CHUNKS}")
    for chunk in np.flatnonzero(_outside(block, blocks))[:1]:
        raise InvalidScheduleError(f"chunk {chunk} is of block {block[chunk]}; blocks are 0 to {blocks - 1}")
    for chunk in np.flatnonzero(~(share > 0))[:1]:
        raise InvalidScheduleError(f"chunk {chunk} has a share of {share[chunk]}; shares must be positive")
    total = np.bincount(*schedule.all_chunks(), minlength=blocks)
    for wrong in np.flatnonzero(abs(total - 1) > _SHARE_TOLERANCE)[:1]:
        raise InvalidScheduleError(f"the shares of block {wrong} add up to {total[wrong]:.12g}, not to 1")


def _check_ranges(schedule: Schedule) -> None:
    sends, ranks, chunks = schedule.sends, schedule.topology.ranks, len(schedule.block)
    if any(column.shape != (sends.step.size,) for column in sends):
        raise InvalidScheduleError("the columns of the send table differ in length")
    if not 1 <= schedule.slices <= MOST_STEPS:
        raise InvalidScheduleError(f"there are {schedule.slices} slices; there must be 1 to {MOST_STEPS}")
    refuse_first(sends, _outside(sends.step, MOST_STEPS), f"steps are 0 to {MOST_STEPS - 1}")
    refuse_first(
        sends, _outside(sends.src, ranks) | _outside(sends.dst, ranks), f"ranks are 0 to {ranks - 1}"
    )
    refuse_first(sends, _outside(sends.chunk, chunks), f"chunks are 0 to {chunks - 1}")
    refuse_first(sends, _outside(sends.op, len(Op)), "its operation is neither a copy nor a reduction")
    refuse_first(sends, sends.src == sends.dst, "a rank cannot send to itself")


def _check_routes(schedule: Schedule) -> None:
    """Every image of every pair needs a route, since the symmetry need not be one of the topology."""
    topology, sends, elements = schedule.topology, schedule.sends, schedule.symmetry.elements
    has_route = routable(topology)
    if has_route.sum() == topology.ranks * (topology.ranks - 1):
        return
    _, rows = np.unique(sends.src.astype(np.int64) * topology.ranks + sends.dst, return_index=True)
    step, src, dst, chunk, op = sends.take(np.sort(rows))
    batch = max(1, _PAIRS_PER_BATCH // max(1, len(rows)))
    for first in range(0, len(elements), batch):
        moved = elements[first : first + batch]
        for element, row in np.argwhere(~has_route[moved[:, src], moved[:, dst]])[:1]:
            a, b = moved[element, src[row]], moved[element, dst[row]]
            image = Sends.of(step[row], a, b, (first + element) * len(schedule.block) + chunk[row], op[row])
            reason = f"{topology.name} has no route from {topology.gpus[a]} to {topology.gpus[b]}"
            refuse_first(image, np.ones(1, bool), reason)


def _check_writes(sends: Sends, write: Ints) -> None:
    """`write` numbers each send's step and destination slot, and ascends."""
    copies = sends.op == Op.COPY
    clash = np.append(False, (write[1:] == write[:-1]) & (copies[1:] | copies[:-1]))
    refuse_first(sends, clash, "that slot is written twice in this step, and only reductions can be combined")


def _outside(values: Ints, count: int) -> Bools:
    return (values < 0) | (values >= count)
