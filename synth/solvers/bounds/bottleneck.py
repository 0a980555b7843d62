"""Explain a limit: which links set it, and what faster ones would gain.

The links that are full at the limit are sorted into the cuts that they form around groups of GPUs. `findings`
tells them in the user's own device names, as briefly for a thousand GPUs as for eight.

A gain is the limit of a topology that really has the faster links, with its routes found anew. While
the routes stay, the limit is concave in the speed-up and each certificate is a tangent to it, so Newton's
method finds in a few trials where it stops growing in proportion.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from synth.arrays import Bools, Floats, Ints, bucketed, frozen
from synth.topology.graph import Topology
from synth.topology.routes import MOST_RANKS_ROUTED_WHOLE, all_routes
from synth.units import format_bandwidth
from synth.words import counted

_MOST_NAMES = 4
_MOST_FINDINGS = 4
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)

Direction = Literal["into", "out of", "elsewhere"]

_TOLERANCE = 2e-3  # twice that of a certificate
_NOISE = 0.01
_TIE = 1.01  # links that give way before this speed-up belong to the bottleneck
_GENTLE = 1.04  # too small a speed-up to part routes of equal width
_FACTORS = 2.0, 8.0, 32.0
_MOST_TRIALS = 8
_MOST_TIES = 12


class Trial(NamedTuple):
    """A topology with its limit and the prices that prove it."""

    topology: Topology
    throughput: float
    prices: Floats


# The limit of the same collective on a changed topology, or None once the work allowed is spent.
Solve = Callable[[Topology], Trial | None]


class Crossing(NamedTuple):
    """One link, or several in series, as the devices that it passes. Bytes per second."""

    devices: tuple[str, ...]
    bandwidth: float


@dataclass(frozen=True)
class Cut:
    """The full links into or out of some GPUs. Those that enclose none are `elsewhere`."""

    direction: Direction
    gpus: tuple[str, ...]
    crossings: tuple[Crossing, ...]  # the slowest first
    bandwidth: float  # of all crossings together
    load: float  # the bytes that they carry at the limit, over the collective's size


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """The links that are full at the limit."""

    links: Ints = field(repr=False)  # rows of the topology's link columns
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, trial: Trial, tight: Bools) -> Bottleneck:
        """Devices that other links than the `tight` ones join are on the same side of every cut."""
        topology, throughput, _ = trial
        used = _used(topology)
        slack = used & ~_with_opposites(topology, tight)
        ends = topology.tail[slack], topology.head[slack]
        graph = sparse.csr_array((np.ones(slack.sum()), ends), (len(topology.devices),) * 2)
        sides, side = connected_components(graph, directed=False)
        tight = tight | _full_by_conservation(topology, tight, used, side)
        gpus: list[list[str]] = [[] for _ in range(sides)]
        for gpu, its_side in zip(topology.gpus, side.tolist(), strict=False):
            gpus[its_side].append(gpu)
        sizes = [(len(its) or np.inf, devices) for its, devices in zip(gpus, np.bincount(side), strict=True)]

        found: dict[tuple[int, Direction], list[Crossing]] = defaultdict(list)
        for chain in _chains(topology, np.flatnonzero(tight), side):
            passed = np.column_stack([topology.tail[chain], topology.head[chain]]).ravel().tolist()
            names = tuple(topology.devices[device] for device in dict.fromkeys(passed))
            crossing = Crossing(names, float(topology.bandwidth[chain].min()))
            found[_place(int(side[passed[0]]), int(side[passed[-1]]), sizes)].append(crossing)

        cuts = []
        for (inside, direction), crossings in sorted(found.items()):
            total = sum(crossing.bandwidth for crossing in crossings)
            enclosed = () if direction == "elsewhere" else tuple(gpus[inside])
            crossings.sort(key=lambda crossing: crossing.bandwidth)
            cuts.append(Cut(direction, enclosed, tuple(crossings), total, total / throughput))
        return cls(np.flatnonzero(tight), tuple(cuts))


def _with_opposites(topology: Topology, links: Bools) -> Bools:
    devices = len(topology.devices)
    cable = np.minimum(topology.tail, topology.head) * devices + np.maximum(topology.tail, topology.head)
    return np.isin(cable, cable[links])


def _used(topology: Topology) -> Bools:
    """A link that no route takes, such as PCIe beside NVLink, bridges no cut. Too dear to ask at scale."""
    if topology.ranks > MOST_RANKS_ROUTED_WHOLE:
        return np.ones(len(topology.tail), bool)
    return np.asarray(all_routes(topology).share.sum(axis=0) > 0)


def _full_by_conservation(topology: Topology, tight: Bools, used: Bools, side: Ints) -> Bools:
    """Switches pass on what they get: where the full links in match all links out, those are full too."""
    source, target = side[topology.tail], side[topology.head]
    crossing = used & (source != target)
    full = np.zeros_like(tight)
    for near, far in (source, target), (target, source):
        passed = np.bincount(near, topology.bandwidth * (crossing & tight), side.max() + 1)
        room = np.bincount(far, topology.bandwidth * crossing, side.max() + 1)
        filled = np.isclose(passed, room)
        filled[side[: topology.ranks]] = False
        full |= crossing & filled[far]
    return full


def _place(source: int, target: int, sizes: list[tuple[float, int]]) -> tuple[int, Direction]:
    """A crossing counts for the smaller side. A size is GPUs (infinite for none), then devices."""
    behind, ahead = sizes[source], sizes[target]
    if source == target or behind[0] == ahead[0] == np.inf:
        return len(sizes), "elsewhere"
    return (target, "into") if ahead <= behind else (source, "out of")


def _chains(topology: Topology, links: Ints, side: Ints) -> list[list[int]]:
    """The links, joined end to end wherever switches lie between exactly two cables."""
    tail, head = topology.tail.tolist(), topology.head.tolist()
    cables: dict[int, set[frozenset[int]]] = defaultdict(set)
    leaving: dict[int, list[int]] = defaultdict(list)
    for link in links.tolist():
        if side[tail[link]] != side[head[link]]:
            leaving[side[tail[link]]].append(link)
            for end in tail[link], head[link]:
                cables[side[end]].add(frozenset((tail[link], head[link])))
    passages = {one for one, its in cables.items() if len(its) == 2} - set(side[: topology.ranks].tolist())
    following = {
        link: onward
        for group in leaving.values()
        for link in group
        if side[head[link]] in passages
        for onward in leaving.get(side[head[link]], ())
        if (tail[onward], head[onward]) != (head[link], tail[link])
    }
    chains = [[link] for link in sorted(set(links.tolist()) - set(following.values()))]
    for chain in chains:
        while chain[-1] in following:
            chain.append(following[chain[-1]])
    return chains


class CutSummary(NamedTuple):
    """A sentence on cuts that are alike, and the links of the first."""

    sentence: str
    links: str


def findings(topology: Topology, bottleneck: Bottleneck) -> list[CutSummary]:
    """The narrowest cuts first, and beyond a few only their number."""
    by_side = bucketed(bottleneck.cuts, lambda cut: (cut.gpus, tuple(one.bandwidth for one in cut.crossings)))
    alike: dict[tuple[str, tuple[float, ...]], list[Cut]] = defaultdict(list)
    for (_, bandwidths), cuts in by_side.items():
        alike[" and ".join(cut.direction for cut in cuts), bandwidths].append(cuts[0])
    groups = sorted(alike.items(), key=lambda group: group[1][0].bandwidth)
    found = [_finding(topology, direction, cuts) for (direction, _), cuts in groups[:_MOST_FINDINGS]]
    if others := sum(len(cuts) for _, cuts in groups[_MOST_FINDINGS:]):
        found.append(CutSummary(f"and {counted(others, 'more cut')}", ""))
    return found


def abridged(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    """Names with their runs folded, as in `gpu0..3, gpu7`."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name == _successor(runs[-1][-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    shown = ", ".join(map(_run, runs[:most]))
    hidden = sum(map(len, runs[most:]))
    return f"{shown} and {hidden} more" if hidden else shown


def _successor(name: str) -> str | None:
    match = _NUMBERED.fullmatch(name)
    return match and match[1] + str(int(match[2]) + 1).zfill(len(match[2]))


def _run(names: list[str]) -> str:
    match = _NUMBERED.fullmatch(names[-1])
    return f"{names[0]}..{match[2]}" if match and len(names) > 1 else names[0]


def _finding(topology: Topology, direction: str, cuts: list[Cut]) -> CutSummary:
    cut, both_ways = cuts[0], " and " in direction
    if not cut.gpus and (forth := _one_direction(cut)):
        cut, both_ways = forth, True
    count = len(cut.crossings)
    noun = "path" if any(len(crossing.devices) > 2 for crossing in cut.crossings) else "link"
    subject = f"the {noun}" if count == 1 else f"the {count} {noun}s"
    if cut.gpus:
        subject += f" {direction} {_sides(topology, cuts)}"
    else:
        ends = {crossing.devices[end] for crossing in cut.crossings for end in (0, -1)}
        subject += f" between {abridged([device for device in topology.devices if device in ends])}"
    total = "together " * (count > 1) + format_bandwidth(cut.bandwidth) + " each way" * both_ways
    sentence = f"{subject}, {total}, must carry {_amount(cut.load, topology.ranks)}"

    arrow = " <-> " if both_ways else " -> "
    speeds = Counter(crossing.bandwidth for crossing in cut.crossings)
    examples = {crossing.bandwidth: arrow.join(crossing.devices) for crossing in reversed(cut.crossings)}
    kinds = [
        f"{examples[speed]} at {format_bandwidth(speed)}" + f" and {copies - 1} like it" * (copies > 1)
        for speed, copies in speeds.items()
    ]
    return CutSummary(sentence, "; ".join(kinds[:_MOST_NAMES] + ["..."] * (len(kinds) > _MOST_NAMES)))


def _one_direction(cut: Cut) -> Cut | None:
    """Half of a cut that holds each of its crossings both ways."""
    if {one._replace(devices=one.devices[::-1]) for one in cut.crossings} != set(cut.crossings):
        return None
    forth = tuple(one for one in cut.crossings if one.devices < one.devices[::-1])
    return replace(cut, crossings=forth, bandwidth=cut.bandwidth / 2, load=cut.load / 2)


def _sides(topology: Topology, cuts: list[Cut]) -> str:
    members = [_members(topology, cut.gpus) for cut in cuts]
    if len(cuts) == 1:
        return _side(members[0])
    if len(cuts) == topology.ranks:
        return f"each of the {topology.ranks} GPUs"
    if all(len(names) == 1 for names in members):
        return f"each of {abridged([names[0] for names in members])}"
    if len(cuts) == 2:
        return f"each of {_side(members[0])} and {_side(members[1])}"
    return f"each of {len(cuts)} groups such as {_side(members[0])}"


def _side(names: Sequence[str]) -> str:
    text = abridged(names)
    return f"({text})" if " " in text and len(names) > 1 else text


def _members(topology: Topology, gpus: tuple[str, ...]) -> Sequence[str]:
    """The names of the machines, if these GPUs are all of theirs."""
    inside, machines = set(gpus), list(topology.machines)
    machine_of = dict(zip(topology.gpus, topology.machine_of.tolist(), strict=False))
    touched = {machine_of[gpu] for gpu in gpus}
    if -1 in touched or any(machine in touched and gpu not in inside for gpu, machine in machine_of.items()):
        return gpus
    return [machines[machine] for machine in sorted(touched)]


def _amount(load: float, ranks: int) -> str:
    fraction = Fraction(load).limit_denominator(ranks)
    exact = abs(fraction - load) < 1e-6 * load
    if exact and fraction == 1:
        return "all of the data"
    if exact and fraction < 1:
        return f"{fraction} of the data"
    return f"{load:.4g} times the data" if load > 1 else f"{100 * load:.3g}% of the data"


@dataclass(frozen=True)
class Upgrade:
    """With all the bottleneck's links `factor` times as fast, both ways, the limit is `throughput`.

    Up to there the limit grows in proportion. Beyond, it is held back by `next_bottleneck` or, with
    `reroutes`, by routes that move onto the faster links. With neither, the search ended before the gain did.
    """

    factor: float
    throughput: float
    next_bottleneck: Bottleneck | None = None
    reroutes: bool = False


@dataclass(frozen=True)
class Explanation:
    bottleneck: Bottleneck
    upgrade: Upgrade | None  # None where it takes too long to find


def explain(present: Trial, solve: Solve) -> Explanation:
    tight = _priced(present)
    for _ in range(_MOST_TIES):
        upgrade, tied = _upgrade(present, _with_opposites(present.topology, tight), solve)
        # A link in series with an equally slow one has no price until the other is faster.
        if not tied.any():
            break
        tight = tight | tied
    return Explanation(Bottleneck.of(present, tight), upgrade)


def _upgrade(present: Trial, faster: Bools, solve: Solve) -> tuple[Upgrade | None, Bools]:
    """The gain from the `faster` links, and the other links that leave them none."""
    topology, none = present.topology, np.zeros_like(faster)
    if faster.all():  # no route changes, and nothing is left to come next
        return Upgrade(_FACTORS[0], _FACTORS[0] * present.throughput), none

    good, reached = 1.0, present  # the largest speed-up known to pay in full
    bad, blocked = np.inf, None  # the smallest known not to
    factor, at_knee = _FACTORS[0], False
    for _ in range(_MOST_TRIALS):
        bandwidth = frozen(np.where(faster, factor, 1) * topology.bandwidth, float)
        trial = solve(replace(topology, bandwidth=bandwidth))
        if trial is None:
            return Upgrade(float(good), reached.throughput) if good > 1 else None, none
        gain = trial.throughput / present.throughput
        if gain >= factor * (1 - _TOLERANCE):
            good, reached = factor, trial
            if at_knee or factor == _FACTORS[-1] or bad < good * _GENTLE:
                break
            factor = np.sqrt(good * bad) if blocked else _FACTORS[_FACTORS.index(factor) + 1]
            continue
        bad, blocked = factor, trial
        knee = _knee(factor, gain, float(trial.prices[faster].sum()))
        tied = _priced(trial) & ~faster
        if good == 1 and knee < _TIE and tied.any() and (factor <= _GENTLE or abs(gain - 1) < _TOLERANCE):
            return Upgrade(1.0, present.throughput, Bottleneck.of(present, tied)), tied
        at_knee = knee > max(_TIE, good * (1 - _TOLERANCE))
        if bad < good * _TIE or (at_knee and knee < good * (1 + _TOLERANCE)):
            break
        # A tangent that passes below a known point belongs to other routes, and only bisection is left.
        factor = knee if at_knee else _GENTLE if good == 1 and bad > _GENTLE else np.sqrt(good * bad)

    if blocked is None:
        return Upgrade(good, reached.throughput), none
    if not at_knee:
        return Upgrade(float(good), reached.throughput, reroutes=True), none
    return Upgrade(float(good), reached.throughput, Bottleneck.of(reached, _priced(blocked))), none


def _knee(factor: float, gain: float, share: float) -> float:
    """Where a trial's tangent, gain * (1 - share + share * x / factor), meets the proportional gain x."""
    return gain * (1 - share) / (1 - gain * share / factor)


def _priced(trial: Trial) -> Bools:
    """The links whose price is more than noise, be it per byte or as a part of the whole."""
    per_byte = trial.prices / trial.topology.bandwidth
    ascending = np.sort(trial.prices)
    least = ascending[np.searchsorted(np.cumsum(ascending), _NOISE * ascending.sum())]
    return np.asarray((per_byte >= _NOISE * per_byte.max()) | (trial.prices >= least))
