"""The verifier: an exact check that a schedule implements its collective on its topology.

Only the stored chunks are followed. Renumbering the ranks turns a right chunk into a right chunk, as long as
it leaves the collective as it is, so the images under the symmetry need only their shares and routes checked.

The form of the table is checked first, and then whose contributions each slot holds as the sends run. By then
the sends are in range and sorted by (step, chunk, dst), and no slot takes a copy and another write in one
step. Slot `chunk * ranks + rank` is that rank's place for that chunk. `_check_copies` and `_check_sums` each
get the chunks `chosen` for them, and only their sends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from synth.arrays import Bools, Ints
from synth.collective import NAMES, Collective
from synth.errors import InputError, InvalidScheduleError, prefixed
from synth.schedule.sets import ScheduleSet, Tree, as_set
from synth.schedule.table import Op, Schedule, Sends
from synth.schedule.wire import WIRES
from synth.topology.graph import Topology
from synth.topology.routes import routable

_WORDS_PER_BATCH = 1 << 24
_NEVER = np.iinfo(np.int32).max
_EMPTY = -1
MOST_STEPS = 1 << 20
MOST_CHUNKS = 1 << 27
_SHARE_TOLERANCE = 1e-9
_PAIRS_PER_BATCH = 1 << 22


def verify(schedules: Schedule | ScheduleSet) -> None:
    """Raise `InvalidScheduleError`, naming the step, rank and chunk at fault, unless all is right."""
    schedules = as_set(schedules)
    _check_set(schedules)
    parent: dict[int, int] = {}
    for schedule, start in zip(schedules.schedules, schedules.starts, strict=True):
        with prefixed(f"the schedule for {start} bytes and more: " if len(schedules.starts) > 1 else ""):
            groupings = _check_schedule(schedule, one_tree=schedules.invariant)
            if schedules.invariant:
                _check_one_tree(schedule, groupings, parent)


def summation_tree(schedule: Schedule) -> Tree | None:
    """The one tree by which a valid schedule sums all its elements, if there is one."""
    parent: dict[int, int] = {}
    try:
        _check_one_tree(schedule, _check_schedule(schedule, one_tree=True), parent)
    except InvalidScheduleError:
        return None
    return _nested(parent, range(schedule.topology.ranks))


def _check_set(schedules: ScheduleSet) -> None:
    starts = schedules.starts
    if not schedules.schedules or len(starts) != len(schedules.schedules):
        raise InvalidScheduleError("a set needs at least one schedule, and one starting size for each")
    if starts[0] != 0 or any(low >= high for low, high in pairwise(starts)):
        raise InvalidScheduleError(f"the schedules' starting sizes must ascend from 0, but are {starts}")
    if schedules.invariant and (schedules.collective.custom or not schedules.collective.reduces):
        raise InvalidScheduleError("only an allreduce, a reducescatter or a reduce can be marked invariant")
    for schedule in schedules.schedules:
        if schedule.collective != schedules.collective or not _same(schedule.topology, schedules.topology):
            raise InvalidScheduleError("the schedules of a set must share one collective and one topology")


def _same(a: Topology, b: Topology) -> bool:
    def content(topology: Topology) -> tuple[object, ...]:
        return topology.gpus, topology.links(), topology.step_overhead, topology.machines, topology.traits

    return a is b or content(a) == content(b)


def _check_schedule(schedule: Schedule, *, one_tree: bool) -> list[Ints]:
    """With `one_tree`, it returns the groupings of all sums."""
    _check_collective(schedule.collective, schedule.topology)
    _check_symmetry(schedule)
    _check_chunks(schedule)
    _check_ranges(schedule)
    _check_routes(schedule)
    _check_wire(schedule, one_tree)
    sends = schedule.sends
    slot = sends.chunk.astype(np.int64) * schedule.topology.ranks + sends.dst
    write = sends.step.astype(np.int64) * (len(schedule.block) * schedule.topology.ranks) + slot
    order = np.argsort(write, kind="stable")
    sends = sends.take(order)
    _check_writes(sends, write[order])
    summed = schedule.collective.fans(schedule.block)[0]
    collective, block = schedule.collective, schedule.block

    def of(chosen: Bools) -> Sends:
        return sends if chosen.all() else sends.take(chosen[sends.chunk])

    if not summed.all():
        _check_copies(collective, block, ~summed, of(~summed))
    return _check_sums(collective, block, summed, of(summed), one_tree) if summed.any() else []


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


def _check_wire(schedule: Schedule, one_tree: bool) -> None:
    """The dataflow rounds a value wherever it is used, so any choice of sends keeps the ranks' bits equal."""
    if not (wire := schedule.wire):
        return
    if wire.name not in WIRES or len(wire.since) != len(schedule.block):
        raise InvalidScheduleError(f"a wire is one of {', '.join(WIRES)}, with a first step for each chunk")
    if one_tree or schedule.collective.custom or not schedule.collective.reduces:
        raise InvalidScheduleError(
            "only an allreduce, a reducescatter or a reduce that is not invariant can have narrow wires"
        )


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
    _refuse_first(sends, _outside(sends.step, MOST_STEPS), f"steps are 0 to {MOST_STEPS - 1}")
    _refuse_first(
        sends, _outside(sends.src, ranks) | _outside(sends.dst, ranks), f"ranks are 0 to {ranks - 1}"
    )
    _refuse_first(sends, _outside(sends.chunk, chunks), f"chunks are 0 to {chunks - 1}")
    _refuse_first(sends, _outside(sends.op, len(Op)), "its operation is neither a copy nor a reduction")
    _refuse_first(sends, sends.src == sends.dst, "a rank cannot send to itself")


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
            _refuse_first(image, np.ones(1, bool), reason)


def _check_writes(sends: Sends, write: Ints) -> None:
    """`write` numbers each send's step and destination slot, and ascends."""
    copies = sends.op == Op.COPY
    clash = np.append(False, (write[1:] == write[:-1]) & (copies[1:] | copies[:-1]))
    _refuse_first(
        sends, clash, "that slot is written twice in this step, and only reductions can be combined"
    )


def _outside(values: Ints, count: int) -> Bools:
    return (values < 0) | (values >= count)


def _refuse_first(sends: Sends, wrong: Bools, reason: str) -> None:
    """Raise for the first of the sends that are `wrong`, if there is one."""
    if wrong.any():
        _refuse(sends, int(wrong.argmax()), reason)


def _refuse(sends: Sends, row: int, reason: str) -> NoReturn:
    step, src, dst, chunk, op = (column[row] for column in sends)
    action = f"reduces chunk {chunk} into" if op == Op.REDUCE else f"sends chunk {chunk} to"
    raise InvalidScheduleError(f"step {step}: rank {src} {action} rank {dst}, but {reason}")


def _check_copies(collective: Collective, block: Ints, chosen: Bools, sends: Sends) -> None:
    """Where a chunk has one contributor, all that matters is the step in which it first reaches each slot."""
    ranks, chunks = collective.ranks, np.flatnonzero(chosen)
    base = sends.chunk.astype(np.int64) * ranks
    slots, first = np.unique(
        np.concatenate([chunks * ranks + collective.source(block[chunks]), base + sends.dst]),
        return_index=True,
    )
    steps = np.concatenate([np.full(len(chunks), -1), sends.step])[first]

    def arrival(slot: Ints) -> Ints:
        position = np.searchsorted(slots, slot).clip(max=len(slots) - 1)
        return np.where(slots[position] == slot, steps[position], _NEVER)

    ready = arrival(base + sends.src)
    for row in np.flatnonzero((ready >= sends.step) | (sends.op == Op.REDUCE))[:1].tolist():
        src, dst = sends.src[row], sends.dst[row]
        if ready[row] == _NEVER:
            _refuse(sends, row, f"rank {src} never receives that chunk: a send is missing")
        if ready[row] >= sends.step[row]:
            _refuse(sends, row, f"it is too early: rank {src} receives that chunk only in step {ready[row]}")
        if arrival(base[row] + dst) >= sends.step[row]:
            _refuse(sends, row, f"rank {dst} does not hold that chunk yet; a reduction needs a holder")
        copied = (
            "a block with one contributor is only copied"
            if collective.custom
            else f"{collective.name} only copies"
        )
        _refuse(sends, row, f"both hold the same contribution, which is doubled; {copied}")

    held, holder = np.divmod(slots, ranks)
    served = np.bincount(held, collective.needs(block[held], holder), len(block))
    for chunk in np.flatnonzero(chosen & (served < collective.receiver_count(block)))[:1]:
        everyone = np.arange(ranks)
        lacking = collective.needs(block[chunk], everyone) & (arrival(chunk * ranks + everyone) == _NEVER)
        raise InvalidScheduleError(
            f"after step {sends.step.max(initial=0)}, the last, rank {lacking.argmax()} lacks chunk {chunk} "
            f"(of block {block[chunk]}): a send is missing"
        )


def _check_sums(
    collective: Collective, block: Ints, chosen: Bools, sends: Sends, one_tree: bool
) -> list[Ints]:
    """Where several ranks contribute. Chunks are independent, so batches of them keep the memory bounded."""
    ranks = collective.ranks
    size = max(1, _WORDS_PER_BATCH // (ranks * (-(-ranks // 64) + 1)))
    batch = sends.chunk // size
    order = np.argsort(batch, kind="stable")
    ends = np.searchsorted(batch[order], np.arange(-(-len(block) // size) + 1))
    groupings = []
    for number, (start, end) in enumerate(pairwise(ends)):
        some = slice(number * size, (number + 1) * size)
        given = collective.contributes(block[some, None], np.arange(ranks))
        needed = collective.needs(block[some, None], np.arange(ranks)) & chosen[some, None]
        sums = _Contributions(sends.take(order[start:end]), some.start, given, needed)
        sums.run()
        sums.check_complete()
        if collective.fans(block[some])[1].any():
            sums.check_same_trees()
        if one_tree:
            groupings.append(sums.groupings())
    return groupings


def _check_one_tree(schedule: Schedule, groupings: list[Ints], parent: dict[int, int]) -> None:
    """As in `check_same_trees`, but across chunks and schedules. `parent` has what others have shown."""
    ranks, remedy = schedule.topology.ranks, "so the set is not invariant; solve it again with --invariant"
    for child, own, chunk in (row for rows in groupings for row in rows.tolist()):
        if parent.setdefault(child, own) != own:
            raise InvalidScheduleError(
                f"chunk {chunk} adds rank {child // ranks} in another way than the rest, {remedy}"
            )
    for number, generator in enumerate(schedule.symmetry.generators.tolist()):
        if _nested(parent, generator) != _nested(parent, range(ranks)):
            raise InvalidScheduleError(f"symmetry generator {number} changes how sums are grouped, {remedy}")


def _nested(parent: dict[int, int], renumbered: Sequence[int]) -> Tree:
    """The tree that the names describe, with rank r as `renumbered[r]`."""
    ranks = len(renumbered)
    # A name ends in the number of contributors, so each node comes after its children.
    parts: dict[int, list[tuple[int, Tree]]] = defaultdict(list)
    lowest, tree = 0, cast(Tree, 0)
    for name in sorted({*parent, *parent.values()}, key=lambda name: name % ranks):
        own = sorted(parts[name], key=lambda part: part[0])
        lowest = own[0][0] if own else renumbered[name // ranks]
        tree = tuple(part for _, part in own) if own else lowest
        if name in parent:
            parts[parent[name]].append((lowest, tree))
    return tree


class _Contributions:
    """The slots of the chunks from `first` on, each with one bit per rank that has contributed to it.

    The slot of a rank that does not contribute starts empty, and reductions into it start a sum.
    """

    def __init__(self, sends: Sends, first: int, given: Bools, needed: Bools) -> None:
        self.sends, self.first, self.given, self.needed = sends, first, given, needed.ravel()
        chunks, self.ranks = needed.shape
        base = (sends.chunk - first).astype(np.int64) * self.ranks
        self.read, self.written = base + sends.src, base + sends.dst
        self.reduces: Bools = sends.op == Op.REDUCE
        bounds = np.flatnonzero(np.diff(sends.step, prepend=-1, append=_NEVER))
        self.steps = [np.arange(start, end) for start, end in pairwise(bounds)]

        rank = np.arange(self.ranks)
        own = np.zeros((self.ranks, -(-self.ranks // 64)), np.uint64)
        own[rank, rank // 64] = np.uint64(1) << (rank % 64).astype(np.uint64)
        self.bits = np.tile(own, (chunks, 1))
        self.bits[~given.ravel()] = 0
        self.count = given.ravel().astype(np.int32)
        self.lowest = np.where(given, rank, self.ranks).ravel().astype(np.int32)
        # Per reduction, the names (see `_name`) of what it brings, what the slot held, and the result.
        self.brought, self.held, self.result = np.zeros((3, len(base)), np.int64)

    def run(self) -> None:
        for rows in self.steps:
            for row in rows[self.count[self.read[rows]] == 0][:1].tolist():
                _refuse(self.sends, row, f"rank {self.sends.src[row]} does not hold that chunk yet")
            copies, reductions = rows[~self.reduces[rows]], rows[self.reduces[rows]]
            states = self.bits, self.count, self.lowest
            copied = [state[self.read[copies]] for state in states]
            if len(reductions):
                self._reduce(reductions)
            for state, values in zip(states, copied, strict=True):
                state[self.written[copies]] = values

    def _reduce(self, rows: Ints) -> None:
        read, written = self.read[rows], self.written[rows]
        starts = np.flatnonzero(np.append(True, written[1:] != written[:-1]))
        slots, incoming = written[starts], self.bits[read]
        if len(starts) < len(rows):
            incoming = np.bitwise_or.reduceat(incoming, starts)
        bits = self.bits[slots] | incoming
        count = self.count[slots] + np.add.reduceat(self.count[read], starts)
        for slot in slots[np.bitwise_count(bits).sum(axis=1) != count][:1]:
            self._refuse_doubled(rows[written == slot])
        self.brought[rows], self.held[rows] = self._name(read), self._name(written)
        self.lowest[slots] = np.minimum(self.lowest[slots], np.minimum.reduceat(self.lowest[read], starts))
        self.bits[slots], self.count[slots] = bits, count
        self.result[rows] = self._name(written)

    def _name(self, slot: Ints) -> Ints:
        """A slot's chunk, lowest contributor and number of contributors: unique within one tree."""
        name = (slot - slot % self.ranks + self.lowest[slot]) * self.ranks + self.count[slot] - 1
        return np.where(self.count[slot] > 0, name, _EMPTY)

    def _refuse_doubled(self, rows: Ints) -> None:
        seen = self._contributors(self.bits[self.written[rows[0]]])
        for row in rows:
            brought = self._contributors(self.bits[self.read[row]])
            for rank in np.flatnonzero(seen & brought)[:1]:
                _refuse(self.sends, row, f"the contribution of rank {rank} is doubled by that")
            seen |= brought

    def _contributors(self, words: NDArray[np.uint64]) -> Bools:
        return np.unpackbits(words.astype("<u8").view(np.uint8), count=self.ranks, bitorder="little") > 0

    def _feeding(self, wanted: Bools) -> Bools:
        """The sends that the final values of the `wanted` slots depend on."""
        live, feeding = wanted.copy(), np.zeros_like(self.reduces)
        for rows in reversed(self.steps):
            rows = rows[live[self.written[rows]]]
            feeding[rows] = True
            live[self.written[rows[~self.reduces[rows]]]] = False
            live[self.read[rows]] = True
        return feeding

    def check_complete(self) -> None:
        whole = self.given.sum(axis=1).repeat(self.ranks)
        for slot in np.flatnonzero(self.needed & (self.count < whole))[:1].tolist():
            lost = self.given[slot // self.ranks] & ~self._contributors(self.bits[slot])
            self._refuse_incomplete(slot, int(lost.argmax()))

    def _refuse_incomplete(self, slot: int, lost: int) -> NoReturn:
        """Follow the contribution of rank `lost`, to tell a send that misses it from one that is missing."""
        chunk, rank = divmod(slot, self.ranks)
        arrival = np.full(len(self.count), _NEVER)
        arrival[chunk * self.ranks + lost] = -1
        holds = arrival < 0
        for rows in self.steps:
            carrying = rows[holds[self.read[rows]]]
            holds[self.written[rows[~self.reduces[rows]]]] = False
            holds[self.written[carrying]] = True
            np.minimum.at(arrival, self.written[carrying], self.sends.step[carrying])
        feeding = self._feeding(np.arange(len(self.count)) == slot)
        step, ready = self.sends.step, arrival[self.read]
        what = f"the contribution of rank {lost}"
        for row in np.flatnonzero(feeding & (step <= ready) & (ready < _NEVER))[:1].tolist():
            src = self.sends.src[row]
            _refuse(self.sends, row, f"it is too early: {what} reaches rank {src} only in step {ready[row]}")
        overwrites = feeding & ~self.reduces & (arrival[self.written] < step) & (ready == _NEVER)
        cause = "a send is missing"
        for row in np.flatnonzero(overwrites)[:1].tolist():
            cause += f", or the copy to rank {self.sends.dst[row]} in step {step[row]} should be a reduction"
        raise InvalidScheduleError(
            f"after step {step.max(initial=0)}, chunk {self.first + chunk} on rank {rank} "
            f"lacks {what}: {cause}"
        )

    def _links(self) -> tuple[Ints, Ints]:
        """The name of each operand that reaches a result, and the reduction that takes it."""
        rows = np.flatnonzero(self._feeding(self.needed) & self.reduces).repeat(2)
        child = np.where(np.arange(len(rows)) % 2, self.brought[rows], self.held[rows])
        # What is reduced alone into an empty slot stays the node that it was.
        real = (child != _EMPTY) & (child != self.result[rows])
        return child[real], rows[real]

    def groupings(self) -> Ints:
        """The distinct pairs of a node's name and its parent's, without their chunks; and a chunk of each."""
        (child, rows), names = self._links(), self.ranks**2
        pairs, first = np.unique(child % names * names + self.result[rows] % names, return_index=True)
        return np.column_stack([*np.divmod(pairs, names), self.sends.chunk[rows[first]]])

    def check_same_trees(self) -> None:
        """The ranks' trees are equal exactly if, across all of them, a node's name decides its parent's.

        For then each leaf has the same chain of names above it in every tree, and within one tree no two
        nodes share a name.
        """
        child, rows = self._links()
        order = np.argsort(child, kind="stable")
        child, rows = child[order], rows[order]
        forks = (child[1:] == child[:-1]) & (self.result[rows[1:]] != self.result[rows[:-1]])
        for fork in np.flatnonzero(forks)[:1]:
            other = rows[fork]
            _refuse(
                self.sends,
                rows[fork + 1],
                f"rank {self.sends.dst[other]} groups that sum differently in step {self.sends.step[other]}, "
                "so the ranks would end with different floating-point results",
            )
