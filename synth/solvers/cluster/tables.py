"""The send tables of one design."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints
from synth.schedule.table import Sends
from synth.solvers.baselines.tables import copies, relayed
from synth.solvers.cluster.crossings import along_rails, dealt, in_runs
from synth.solvers.cluster.machines import Machines


@dataclass(frozen=True)
class Design:
    """How chunks cross.

    The crossings are staggered over `waves`, each a fraction of them in a step of its own, so that the work
    inside the machines hides behind the next wave.
    """

    pieces: int  # chunks per block
    waves: tuple[float, ...] = (1.0,)
    on_rails: bool = False
    by_machine: bool = True  # a wave serves some machines whole, and not all machines in part
    radix: int = 0  # if not 0, one machine in this many passes each chunk on to the others
    by_group: bool = False  # one machine of each group passes each chunk on to the others


class UnroutableError(Exception):
    """The design needs a pair of GPUs that has no route."""


def spreading(machines: Machines, design: Design, owner: Ints, position: Floats) -> Sends:
    """Take chunk c from `owner[c]` to all ranks. `position` lines up each machine's chunks from 0 to 1."""
    home, count = machines.machine_of[owner], len(machines)
    chunk, target = np.nonzero(home[:, None] != np.arange(count))
    relay, place, places = _relays(machines, design, home[chunk], target, position[chunk])

    # Per chunk and machine: the rank that gets it first, and the step from which that rank can send it.
    entry, ready = np.zeros((2, len(owner), count), np.int64)
    entry[np.arange(len(owner)), home] = owner
    parts = []
    for crossing, waves in (relay == target, (1.0,)), (relay != target, design.waves):
        if not crossing.any():
            continue
        c, to = chunk[crossing], target[crossing]
        origin = np.where(relay[crossing] == to, home[c], relay[crossing])
        along = (place[crossing] + position[c]) / places[crossing]
        wave = _wave(waves, along if design.by_machine else position[c])
        holder = entry[c, origin]
        src, dst = _nics(machines, design, wave, origin, to, machines.rail_of[holder], along)
        start = ready[c, origin] + machines.inside.hops[holder, src]
        step = wave + (start - wave).max()
        entry[c, to], ready[c, to] = dst, step + 1
        parts.append(copies(step, src, dst, c))

    first, everyone = entry[:, machines.machine_of], np.arange(machines.network.ranks)
    step = ready[:, machines.machine_of] + machines.inside.hops[first, everyone] - 1
    inner = copies(step, machines.inside.previous[first, everyone], everyone, np.arange(len(owner))[:, None])
    return Sends.joined(*parts, inner)


def _relays(
    machines: Machines, design: Design, home: Ints, target: Ints, position: Floats
) -> tuple[Ints, Ints, Ints]:
    """Per crossing: its relay, its place among its sender's crossings, and the number of places.

    The relay is the machine that passes the chunk on to the target, or the target if it is a relay itself.
    """
    count = len(machines)
    offset = (target - home) % count
    if not design.by_group:
        radix = design.radix or count
        is_relay = offset % radix == 0
        place = np.where(is_relay, offset // radix, offset % radix) - 1
        places = np.where(is_relay, (count - 1) // radix, radix - 1)
        return (target - offset % radix) % count, place, places

    sizes, group = np.bincount(machines.group), machines.group
    first = np.cumsum(sizes) - sizes
    seat, size = home - first[group[home]], sizes[group[target]]
    relay = np.where(group[target] == group[home], home, first[group[target]] + seat % size)
    if np.ptp(sizes) or not machines.symmetry:
        # A machine passes on as much as its NICs can carry.
        speed = np.zeros((len(sizes), sizes.max()))
        speed[group, np.arange(count) - first[group]] = machines.sending.sum(axis=1)
        abroad = np.flatnonzero(group[target] != group[home])
        _, one, which = np.unique(
            np.column_stack([home, position, group[target]])[abroad],
            axis=0,
            return_index=True,
            return_inverse=True,
        )
        lead = abroad[one]
        order = (seat[lead] + (home[lead] + position[lead]) / count) / sizes[group[home[lead]]]
        relay[abroad] = first[group[target[abroad]]] + dealt(group[target[lead]], order, speed)[which]
    is_relay = relay == target
    place = np.where(is_relay, (group[target] - group[home]) % len(sizes), (target - relay) % size) - 1
    return relay, place, np.where(is_relay, len(sizes), size) - 1


def exchanging(machines: Machines, design: Design, source: Ints, target: Ints, position: Floats) -> Sends:
    """Take chunk c from `source[c]` to `target[c]`: to a NIC, across, and on to its rank."""
    origin, goal = machines.machine_of[source], machines.machine_of[target]
    c = np.flatnonzero(origin != goal)
    along = ((goal[c] - origin[c]) % len(machines) - 1 + position[c]) / (len(machines) - 1)
    wave = _wave(design.waves, along if design.by_machine else position[c])
    src, dst = _nics(machines, design, wave, origin[c], goal[c], machines.rail_of[source[c]], along)

    step, landed = np.zeros(len(source), np.int64), source.copy()
    to_nic = relayed(machines.inside, copies(0, source[c], src, c))
    step[c], landed[c] = wave, dst
    lead = to_nic.depth
    onward = relayed(machines.inside, copies(0, landed, target, np.arange(len(source))))
    return Sends.joined(
        to_nic._replace(step=to_nic.step + step[to_nic.chunk]),
        copies(lead + wave, src, dst, c),
        onward._replace(step=onward.step + (lead + step + (origin != goal))[onward.chunk]),
    )


def _wave(waves: tuple[float, ...], along: Floats) -> Ints:
    return np.searchsorted(np.cumsum(waves[:-1]) / sum(waves), along)


def _nics(
    machines: Machines, design: Design, wave: Ints, origin: Ints, target: Ints, rail: Ints, along: Floats
) -> tuple[Ints, Ints]:
    if design.on_rails:
        src, dst = along_rails(machines, wave, origin, target, rail)
    else:
        src, dst = in_runs(machines, wave, origin, target, along)
    if min(src.min(), dst.min()) < 0 or not machines.network.routed[src, dst].all():
        raise UnroutableError
    return src, dst
