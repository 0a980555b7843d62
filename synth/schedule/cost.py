"""The cost model: how long a schedule takes on its topology.

`CostModel` is the formula, and `traffic` says what the pairs put on the links. `Timing` applies both to a
schedule, and the timeline, the solvers and the bound take their figures from them too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import scipy  # it loads its parts on first use

from synth.arrays import Bools, Floats, Ints
from synth.errors import InvalidScheduleError
from synth.schedule.sets import ScheduleSet, as_set
from synth.schedule.table import MOST_SLICES, Schedule
from synth.topology.automorphisms import on_all_devices, orbits
from synth.topology.graph import Topology
from synth.topology.groups import in_every_group, physical
from synth.topology.routes import routes, unrestricted
from synth.topology.symmetry import Symmetry
from synth.topology.transports import step_overheads
from synth.units import size_in_bytes

_SLICE_COUNTS = np.unique(np.geomspace(1, MOST_SLICES, 64).round().astype(int)).tolist()
_WORTH_MORE_SLICES = 1e-3
_PATIENCE = 3
_CHEAP = 20_000
_CELLS_PER_STRIDE, _LONGEST_STRIDE = 40_000, 8
_MOST_CELLS_KEPT = 1 << 20

T = TypeVar("T", bound=Any)  # a number, a dense or sparse array, or a linear expression


def cost(schedules: Schedule | ScheduleSet, size: float | str) -> float:
    """Modelled seconds for a call of `size` bytes.

    >>> import synth
    >>> round(synth.cost(synth.load_schedule("dgx1-allgather"), "1GiB") * 1e3, 1)
    7.0
    """
    return Timing(as_set(schedules).pick(size)).seconds(size_in_bytes(size))


@dataclass(frozen=True, eq=False)
class CostModel:
    """The seconds that links, messages, steps and calls take, for some pairs of GPUs.

    All that one rank sends to another in one step is one message, and a link counts the fraction of it that
    takes this link.

        a link is busy for       bytes / bandwidth + messages * overhead
        a message finishes after its route's latency + the busy time of its busiest link
        a step lasts             its transports' highest overhead + its slowest message; 0 if it is empty
        a call takes             the launch + its steps

    Apart from the choice of the busiest and the slowest, which is the caller's, all of this is linear. So
    the methods serve numbers, arrays and a solver's expressions alike, and terms may be added in any order.
    """

    bandwidth: Floats  # per link, the bytes per second that it delivers
    overhead: Floats  # per link and message
    step_overhead: Floats  # per pair: of a step in which it sends
    launch: float = 0.0

    @classmethod
    def of(cls, topology: Topology, src: Ints, dst: Ints) -> CostModel:
        """For all links, and for the pairs of ranks (src, dst)."""
        return cls(
            topology.delivered, topology.overhead, step_overheads(topology, src, dst), topology.traits.launch
        )

    def on(self, links: Ints) -> CostModel:
        """For these links only, in this order."""
        return replace(self, bandwidth=self.bandwidth[links], overhead=self.overhead[links])

    def transfer(self, sent: T) -> T:
        """What the bytes `sent` add to each link's busy time. The links are the last axis."""
        return cast(T, sent / self.bandwidth)

    def overheads(self, messages: T) -> T:
        """What so many `messages` add to each link's busy time."""
        return cast(T, messages * self.overhead)

    def busy(self, transfer: T, overheads: Any) -> T:
        return cast(T, transfer + overheads)

    def finish(self, latency: Any, busy: T) -> T:
        return cast(T, busy + latency)

    def step_overheads(self, sending: Bools | scipy.sparse.csr_array) -> Floats:
        """Per step, given `sending[step, pair]`: the highest of its pairs', and 0 if it is empty."""
        overheads, (step, pair) = np.zeros(sending.shape[0]), sending.nonzero()
        np.maximum.at(overheads, step, self.step_overhead[pair])
        return overheads

    def step(self, step_overhead: Any, finish: T) -> T:
        return cast(T, finish + step_overhead)

    def call(self, steps: float) -> float:
        return float(steps + self.launch)


def windows(depth: int, slices: int) -> tuple[Ints, Ints, Ints]:
    """The distinct ranges `first..last` of table steps that run together, and how often each does."""
    now = np.arange(depth + slices - 1 if depth else 0)
    ranges = np.maximum(0, now - slices + 1) * depth + np.minimum(now, depth - 1)
    distinct, repeats = np.unique(ranges, return_counts=True)
    first, last = np.divmod(distinct, max(depth, 1))
    return first, last, repeats


class Timing:
    """A schedule's traffic on its links, prepared once to be costed at many sizes and slice counts.

    All pairs of an orbit carry the same bytes, so traffic is kept per orbit. `orbits` has the first pair of
    each as `src * ranks + dst`, and `sent[step, orbit]` the fraction of the size that each pair sends.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        topology, sends, symmetry = schedule.topology, schedule.sends, schedule.symmetry
        ranks = topology.ranks

        orbits, orbit_of = np.unique(symmetry.first_pair(sends.src, sends.dst), return_inverse=True)
        self.orbits, pairs = orbits, np.divmod(orbits, ranks)
        found = traffic(topology, symmetry, *pairs)
        model = found.model
        if np.isinf(found.latency).any():
            a, b = divmod(int(orbits[found.orbit[found.latency.argmax()]]), ranks)
            raise InvalidScheduleError(f"rank {a} sends to rank {b}, but {topology.name} has no such route")

        fraction = (schedule.share * schedule.collective.fraction(schedule.block))[sends.chunk]
        self._pairs = found.pairs
        per_pair = fraction * schedule.sent_ratio * (symmetry.order / self._pairs)[orbit_of]
        self.sent = scipy.sparse.csr_array((per_pair, (sends.step, orbit_of)), (schedule.depth, len(orbits)))

        # One link stands for all that have its figures and carry its traffic.
        link = np.unique(found.kind, return_index=True)[1]
        probe = np.random.default_rng(0).uniform(1, 2, len(orbits))[found.orbit]
        carried = probe @ found.load, (probe * found.latency) @ found.load
        traits = np.column_stack([model.bandwidth[link], model.overhead[link], *carried])
        kept = np.unique(traits, axis=0, return_index=True)[1]
        load = found.load[:, kept]
        self._model = model.on(link[kept])
        self._load = found.per_orbit(load)
        # Per latency, which orbits cross which links: a link's slowest user decides when it is done.
        self._crossings = [
            (latency, found.per_orbit(scipy.sparse.diags_array(1.0 * (found.latency == latency)) @ load))
            for latency in np.unique(found.latency)
        ]
        self._prepared: dict[int, tuple[Floats, Floats, Floats, Ints]] = {}

    @cached_property
    def messages(self) -> int:
        """How many messages one slice sends."""
        return int(self._pairs[self.sent.indices].sum())

    def floor(self, size: float) -> float:
        """A quick lower limit on the seconds at any slice count: the busiest link, or the latencies alone."""
        per_byte, fixed = self._extremes
        return max(per_byte * size, fixed)

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        busy = self._model.transfer(self.sent.sum(axis=0) @ self._load)
        return float(busy.max(initial=0)), self.seconds(0, 1)

    def seconds(self, size: float, slices: int | None = None) -> float:
        """Modelled seconds at `size` bytes, with the schedule's own slice count unless one is given."""
        slices = slices or self.schedule.slices
        depth = self.schedule.depth
        lengths, repeats = self.lengths(size, slices)
        extra = (slices - depth) * lengths[depth - 1] if slices > depth > 0 else 0
        return self._model.call(float(lengths @ repeats + extra)) if depth else 0.0

    def best_slices(self, size: float) -> tuple[int, float]:
        """The slice count that is fastest at `size`, fewer where it hardly matters, and its seconds."""
        best, fastest = 1, self.seconds(size, 1)
        lowest, rises = fastest, 0
        # Each count below the depth needs windows of its own, so a large table tries fewer of those.
        depth = self.schedule.depth
        stride = 1 + min(depth * len(self._model.bandwidth) // _CELLS_PER_STRIDE, _LONGEST_STRIDE - 1)
        for slices in (one for at, one in enumerate(_SLICE_COUNTS[1:]) if one >= depth or not at % stride):
            seconds = self.seconds(size, slices)
            if seconds < fastest * (1 - _WORTH_MORE_SLICES):
                best, fastest = slices, seconds
            lowest, rises = (seconds, 0) if seconds < lowest * (1 - 1e-9) else (lowest, rises + 1)
            # Slices only begin to overlap well once they span a table's phases.
            costly = self.sent.nnz * slices > _CHEAP
            if rises >= _PATIENCE and (slices > depth or costly or seconds > 1.25 * lowest):
                break
        return best, fastest

    def lengths(self, size: float, slices: int) -> tuple[Floats, Ints]:
        """Per window: its seconds, and how often it runs with no more slices than the table has steps."""
        # Beyond the depth, more slices only repeat the window that holds the whole table.
        per_byte, fixed, step_overhead, repeats = self._windows(min(slices, self.schedule.depth) or 1)
        finish = self._model.finish(fixed, per_byte * (size / slices)).max(axis=1, initial=-np.inf)
        return np.where(np.isfinite(finish), self._model.step(step_overhead, finish), 0), repeats

    def _windows(self, slices: int) -> tuple[Floats, Floats, Floats, Ints]:
        """Per window: the terms of its length, and how often it runs.

        The terms are each link's seconds per byte of one slice, when it would finish if the messages were
        empty (-inf if it is idle), and the step overhead.
        """
        if slices in self._prepared:
            return self._prepared[slices]
        first, last, repeats = windows(self.schedule.depth, slices)
        ends = np.append(0, np.cumsum(last - first + 1))
        step = np.arange(ends[-1]) - (ends[:-1] - first).repeat(np.diff(ends))
        sent = (
            scipy.sparse.csr_array((np.ones(len(step)), step, ends), (len(first), self.schedule.depth))
            @ self.sent
        )
        model, active = self._model, (sent > 0).astype(float)
        slowest = np.full((len(first), len(model.bandwidth)), -np.inf)
        for latency, crossing in self._crossings:
            slowest[(active @ crossing).nonzero()] = latency
        fixed = model.finish(slowest, model.overheads((active @ self._load).toarray()))
        if fixed.size * len(self._prepared) > _MOST_CELLS_KEPT:
            self._prepared.clear()
        per_byte = model.transfer((sent @ self._load).toarray())
        self._prepared[slices] = per_byte, fixed, model.step_overheads(active), repeats
        return self._prepared[slices]


class LinkLoads(NamedTuple):
    """One row per route that was followed, one column per kind of link. Links of a kind carry the same."""

    orbit: Ints  # per row
    latency: Floats  # per row; infinite without a route
    load: scipy.sparse.csr_array  # how many of the row's messages each link of the kind carries
    kind: Ints  # per link
    pairs: Ints  # per orbit: how many pairs it has
    model: CostModel  # its pairs are the orbits

    def per_orbit(self, per_row: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        entries = per_row.tocoo()
        shape = len(self.pairs), per_row.shape[1]
        return scipy.sparse.csr_array((entries.data, (self.orbit[entries.row], entries.col)), shape)


def traffic(topology: Topology, symmetry: Symmetry, src: Ints, dst: Ints) -> LinkLoads:
    """What the links carry when all pairs in the orbit of each (src, dst) send the same. The orbits differ.

    If the topology has the symmetry too, one route stands for its whole orbit. Otherwise all are followed.
    """
    ranks, devices, elements = topology.ranks, len(topology.devices), symmetry.elements
    whole, model = unrestricted(topology), CostModel.of(topology, src, dst)
    moves = on_all_devices(physical(whole), in_every_group(whole, symmetry.generators))
    if moves is None:
        images = elements[:, src].astype(np.int64) * ranks + elements[:, dst]
        pairs, position = np.unique(images, return_index=True)
        orbit, found = position % max(len(src), 1), routes(topology, *np.divmod(pairs, ranks))
        np.maximum.at(model.step_overhead, orbit, step_overheads(topology, *np.divmod(pairs, ranks)))
        return LinkLoads(
            orbit, found.latency, found.share, np.arange(len(topology.tail)), np.bincount(orbit), model
        )

    fixed = elements == np.arange(ranks)
    fixing = sum((row[src] & row[dst] for row in fixed[fixed.any(axis=1)]), np.zeros(len(src), np.int64))
    pairs, found = symmetry.order // fixing, routes(topology, src, dst)
    ends = topology.tail * devices + topology.head
    kind = orbits(np.searchsorted(ends, moves[:, topology.tail] * devices + moves[:, topology.head]))
    copies, uses = np.bincount(kind), found.share.tocoo()
    entries = uses.data * pairs[uses.row] / copies[kind[uses.col]], (uses.row, kind[uses.col])
    return LinkLoads(
        np.arange(len(src)),
        found.latency,
        scipy.sparse.csr_array(entries, (len(src), len(copies))),
        kind,
        pairs,
        model,
    )
