"""Where the tree of a sum that several ranks need can turn from reducing to spreading."""

from __future__ import annotations

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.solvers.flow.problem import Problem

_CORES_PER_STEP = 48


def cores(problem: Problem, allowed: Bools, blocks: Ints) -> tuple[Ints, Bools, Ints]:
    """Cores that a block's contributors can reach and its receivers be reached from: block, ranks and step.

    A core is any one rank, or a clique of ranks that both contribute and receive.
    """
    quotient, steps = problem.quotient, len(allowed)
    may_send = [quotient.by_pair(step, 0) > 0 for step in allowed]
    itself = np.eye(quotient.ranks, dtype=np.float32)
    hears, tells = [itself], [itself]  # row r: whom r has heard before a step, and can tell from a step on
    for early, late in zip(may_send, may_send[::-1], strict=True):
        hears.append(np.minimum(1, (itself + early.T) @ hears[-1]))
        tells.insert(0, np.minimum(1, (itself + late) @ tells[0]))
    problem.effort.spend(steps * (1e-4 + 1e-10 * quotient.ranks**3))

    gives, takes = problem.parties(blocks)
    wanted, both = np.hstack([gives, takes]).astype(np.float32), gives & takes
    # Only a block that the whole symmetry leaves in place has the same choices on all ranks of an orbit.
    leads = (quotient.symmetry.leader == np.arange(quotient.ranks)) | (
        problem.copies[np.isin(problem.blocks, blocks), None] > 1
    )
    founders = [np.flatnonzero(row) for row in both & leads]
    tries = [-(-min(_CORES_PER_STEP, 8 * len(ranks)) // len(blocks)) for ranks in founders]
    owner = np.arange(len(blocks)).repeat(tries)
    found = []
    for turn in range(steps):
        index, alone = np.nonzero(leads & (wanted @ (1 - np.hstack([hears[turn], tells[turn]])).T == 0))
        first = np.concatenate([problem.random.choice(*draw) for draw in zip(founders, tries, strict=True)])
        covers, adjacent = np.hstack([hears[turn], tells[turn + 1]]), may_send[turn] & may_send[turn].T
        row, cliques = _cliques(first, both[owner], wanted[owner], adjacent, covers, problem)
        distinct = sorted(
            {(owner[row[at]], clique.tobytes()): at for at, clique in enumerate(cliques)}.values()
        )
        block = blocks[np.append(index, owner[row[distinct]])]
        found.append((block, np.vstack([itself[alone] > 0, cliques[distinct]]), np.full(len(block), turn)))
    block, core, turns = map(np.concatenate, zip(*found, strict=True))
    return block, core, turns


def _cliques(
    first: Ints, eligible: Bools, wanted: Floats, adjacent: Bools, covers: Floats, problem: Problem
) -> tuple[Ints, Bools]:
    """Grow a clique from each first member, greedily, until its members' `covers` leave nothing wanted out.

    Returns those that get there, and the row of `first` that each began as.
    """
    origin, member = np.arange(len(first)), first[:, None] == np.arange(len(adjacent))
    candidate, missing = adjacent[first] & eligible, wanted * (1 - covers[first])
    origins, found = [origin[:0]], [member[:0]]
    while len(member):
        gain = missing @ covers.T
        newcomer = np.where(candidate, gain + problem.random.random(gain.shape), -1).argmax(axis=1)
        row = np.arange(len(member))
        helps = candidate[row, newcomer] & ((gain[row, newcomer] > 0) | (member.sum(axis=1) == 1))
        member[row, newcomer] = True
        candidate, missing = candidate & adjacent[newcomer], missing * (1 - covers[newcomer])
        done = ~missing.any(axis=1)
        origins.append(origin[helps & done])
        found.append(member[helps & done])
        origin, member, candidate, missing = (
            array[helps & ~done] for array in (origin, member, candidate, missing)
        )
        problem.effort.spend(1e-4)
    return np.concatenate(origins), np.vstack(found)
