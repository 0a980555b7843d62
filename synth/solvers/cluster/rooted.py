"""Broadcast and reduce: the root deals the data out to its machine's NICs, and each part has its own trees.

The root's own link is the scarcest, so it sends every chunk only once inside its machine.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from synth.arrays import Ints
from synth.collective import Collective
from synth.schedule.limits import most_chunks
from synth.schedule.table import Sends
from synth.solvers.baselines.network import Network
from synth.solvers.baselines.tables import Table, copies, from_trees, in_sequence, relayed
from synth.solvers.baselines.tree import two_trees_from
from synth.solvers.cluster.crossings import dealt
from synth.solvers.cluster.machines import Machines

_MOST_CHUNKS = 128


def tables(machines: Machines, collective: Collective, root: int) -> Iterator[Table]:
    """Over a double binary tree of the machines, and over a chain, which leaves each rack only once."""
    count, home = len(machines), int(machines.machine_of[root])
    fine = 2 * machines.rails * max(1, machines.rails - 1)
    chunks = min(fine, _MOST_CHUNKS, most_chunks(collective))
    machine = np.arange(count)
    chain = ((machine - 1) % count)[None], ((machine - home) % count)[None]
    for parent, depth in two_trees_from(home, count), chain:
        tree = np.arange(chunks) % len(parent)
        spread = partial(_spread, machines, root, parent[tree], depth[tree])
        yield from from_trees(machines.network, collective, np.full(chunks, root), spread)


def _spread(machines: Machines, root: int, parent: Ints, depth: Ints, network: Network) -> Sends:
    """`parent` and `depth` have the shape (chunks, machines)."""
    inside = machines.inside.reversed if network.backward else machines.inside
    machine, chunk = np.meshgrid(np.arange(len(machines)), np.arange(len(parent)))
    rate = np.minimum(machines.sending, machines.receiving)
    rate = np.where(rate.any(axis=1, keepdims=True), rate, machines.member >= 0)
    gate = machines.member[machine, dealt(machine.ravel(), 1.0 * chunk.ravel(), rate).reshape(parent.shape)]

    # What leaves by the root's own NIC is spread at home by the other ranks in turn.
    home, holder = machines.machine_of[root], gate.copy()
    others = np.setdiff1d(machines.member[home], [-1, root])
    if len(others):
        own = gate[:, home] == root
        holder[own, home] = np.resize(others, own.sum())
    dealing = copies(0, root, holder[:, home], chunk[:, 0])
    crossing = copies(depth - 1, gate[chunk, parent], np.where(depth > 0, gate, gate[chunk, parent]), chunk)
    everyone = np.arange(network.ranks)
    fanning = copies(0, holder[:, machines.machine_of], everyone, chunk[:, :1])
    return in_sequence(relayed(inside, dealing), relayed(network, crossing), relayed(inside, fanning))
