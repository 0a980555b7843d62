"""The designs worth costing at a size, the likeliest first, and the schedule of each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain, zip_longest

import numpy as np

from synth.arrays import Floats, Ints, places
from synth.collective import Collective
from synth.schedule.limits import most_chunks
from synth.schedule.table import Schedule, Sends
from synth.solvers.baselines.tables import Table, in_sequence, mirrored
from synth.solvers.cluster import rooted
from synth.solvers.cluster.crossings import apportioned
from synth.solvers.cluster.machines import Machines
from synth.solvers.cluster.tables import Design, UnroutableError, exchanging, spreading
from synth.topology.graph import Topology

_MOST_SENDS = 2_200_000
_MOST_PIECES = 8
_MOST_WAVES = 16


def schedules(topology: Topology, collective: Collective, seconds: float) -> Iterator[Schedule]:
    """Candidates for a call whose bytes alone take `seconds`. Scatter and gather get none."""
    root = collective.root
    machines = None if root is not None and collective.on_paths else Machines.of(topology)
    if machines is None:
        return
    if root is not None:
        for table in rooted.tables(machines, collective, root):
            yield table.schedule(topology, collective, "cluster")
        return
    for design, uneven in dict.fromkeys(_designs(topology, machines, collective, seconds)):
        try:
            yield _table(machines, collective, design, uneven).schedule(topology, collective, "cluster")
        except UnroutableError:
            continue


def _designs(
    topology: Topology, machines: Machines, collective: Collective, seconds: float
) -> Iterator[tuple[Design, bool]]:
    """Each design, and whether slower machines should own less of an allreduce."""
    count, ranks = len(machines), topology.ranks
    halves = collective.reduces + collective.spreads
    affordable = _MOST_SENDS // (len(machines.stored) * ranks * (halves or 3))
    pieces = int(
        np.clip(affordable, 1, min(_MOST_PIECES, most_chunks(collective) // max(ranks, collective.blocks)))
    )
    if machines.symmetry and count > 4 * _MOST_WAVES and not np.ptp(machines.sending):
        pieces = 1  # whole machines are fine enough for the waves
    step = topology.step_overhead + float(
        np.median(machines.network.latency[machines.network.routed][:: ranks + 1])
    )
    steps_worth = seconds / (halves or 2) / max(step, 1e-12)
    waves = _waves(machines, steps_worth, (count - 1) * pieces * (1 if halves else machines.rails))
    if not halves:
        waves = (*waves[:0:-1], *waves)

    both_ways, grouped = (False, True), bool(machines.group.max() and halves)
    lean = [Design(1, on_rails=rails) for rails in both_ways]
    lean += [Design(1, on_rails=rails, by_group=True) for rails in both_ways if grouped]
    lean += [
        Design(1, on_rails=rails, radix=math.isqrt(count - 1) + 1)
        for rails in both_ways
        if halves and count > 4
    ]
    sliced = [
        Design(pieces, on_rails=rails, by_group=by_group)
        for by_group in (grouped, False)
        for rails in both_ways
    ]
    staggered = [Design(pieces, waves, rails, by_machine=count >= _MOST_WAVES) for rails in both_ways]
    if steps_worth < 10:
        yield from ((design, False) for design in (*lean, *staggered))
        return
    if halves == 2 and count > 2 and np.ptp(machines.sending.sum(axis=1)):
        yield from ((design, True) for design in sliced[:2])
    in_turns = chain.from_iterable(zip_longest(sliced, staggered, lean))
    yield from ((design, False) for design in in_turns if design)


def _waves(machines: Machines, steps_worth: float, crossings_per_nic: int) -> tuple[float, ...]:
    """Waves that shrink so that each hides the spreading of the one before.

    They end where one more would not save a step's cost, or could not be shared out evenly.
    """
    inside = machines.inside.width[machines.stored].max(axis=1)
    ratio = float(np.clip(machines.receiving.sum(axis=1).max() / max(np.median(inside), 1), 0.15, 0.8))
    shrinkage = min(steps_worth * (1 - ratio), crossings_per_nic / (1 if machines.symmetry else 3)) * (
        1 - ratio
    )
    count = 1 + round(math.log(max(1, shrinkage)) / math.log(1 / ratio))
    return tuple(ratio**wave for wave in range(min(_MOST_WAVES, count)))


def _table(machines: Machines, collective: Collective, design: Design, uneven: bool) -> Table:
    ranks, stored = collective.ranks, machines.stored
    if not (collective.reduces or collective.spreads):
        block = np.tile(
            (stored[:, None] * ranks + machines.member[machines.member >= 0]).ravel(), design.pieces
        )
        source, target = collective.source(block), collective.target(block)
        position = _lined_up(machines.machine_of[source] * len(machines) + machines.machine_of[target])
        return Table(block, exchanging(machines, design, source, target, position), machines.symmetry)

    owner = _uneven_owners(machines, design.pieces) if uneven else np.tile(stored, design.pieces)
    position = _lined_up(machines.machine_of[owner])
    phases: list[Sends] = []
    if collective.reduces:
        phases.append(mirrored(spreading(machines.reversed, design, owner, position)))
    if collective.spreads:
        phases.append(spreading(machines, design, owner, position))
    return Table(owner % collective.blocks, in_sequence(*phases), machines.symmetry)


def _lined_up(label: Ints) -> Floats:
    """Each item's position between 0 and 1 among those with its label."""
    return np.asarray((places(label) + 0.5) / np.bincount(label)[label])


def _uneven_owners(machines: Machines, pieces: int) -> Ints:
    """A machine that owns the part x of an allreduce sends and receives 1 + x (M - 2) times the size."""
    speed = np.minimum(machines.sending.sum(axis=1), machines.receiving.sum(axis=1))
    lengths = np.geomspace(1 / speed.max(), 2 * len(machines) / speed.max(), 4000)
    parts = np.maximum(0, lengths[:, None] * speed - 1) / (len(machines) - 2)
    part = parts[
        np.argmax((parts.sum(axis=1) >= 1) & (lengths * speed.min() >= 1) | (lengths == lengths[-1]))
    ]
    total = np.array([pieces * machines.network.ranks])
    per_rank = apportioned(apportioned(total, part[None])[0], machines.sending)
    return np.asarray(machines.member.ravel().repeat(per_rank.ravel()))
