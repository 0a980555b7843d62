"""Find symmetry in the graph itself, whatever the names and the rank order.

Solvers repeat one rank's work under a group, so they want a group that moves every GPU and is no larger than
it must be, not the whole automorphism group. Identical parts (machines, racks, the GPUs on one switch) are
rotated among themselves; what remains (a torus, a cube mesh) is found by sampling automorphisms with colour
refinement and individualisation (McKay and Piperno, "Practical graph isomorphism, II", 2014).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy  # it loads its parts on first use, and reading a schedule uses none
from numpy.typing import NDArray

from synth.arrays import Bools, Ints, places
from synth.topology.graph import Topology
from synth.topology.symmetry import Symmetry

Colours = NDArray[np.uint64]

_MOST_WASTE = 1.6  # group order x GPU orbits / GPUs: each rank that an element fixes wastes chunks
_SAMPLES = 48
_LABELLINGS = 8
_ATTEMPTS = 8
_MOST_INDIVIDUALISED = 24


@lru_cache(maxsize=2)
def automorphisms(topology: Topology, fixed: int | None = None, /) -> Ints:
    """Generators, as permutations of the devices, of a group that acts almost freely on the GPUs.

    Every one maps links to equal links and machines to machines, and leaves the rank `fixed` in place. A
    topology with a routing of its own gets that routing's permutations, of the ranks alone.
    """
    if topology.routing:
        return topology.routing.symmetries(fixed)
    graph = _Graph.of(topology, fixed)
    ranks = topology.ranks
    rotations = [one for one in _rotations(graph) if graph.is_preserved_by(one)]
    powers = [power for rotation in rotations for power in _powers(rotation, ranks)]
    # A rotation that leaves some GPUs in place may be all there is, or may block a better group.
    starts = [
        _Subgroup(ranks, fixed is not None, (), ranks).extended(powers, waste) for waste in (1.0, _MOST_WASTE)
    ]
    group = _completed(graph, starts[0])
    if group.orbits > 1 and starts[1].orbits < starts[0].orbits:
        group = min(_completed(graph, starts[1]), group, key=lambda option: option.orbits)
    return np.array(group.generators, np.int64).reshape(-1, len(graph.colour))[:, : len(topology.devices)]


def symmetry_of(topology: Topology, fixed: int | None = None) -> Symmetry:
    """What `automorphisms` do to the ranks."""
    return Symmetry.of(topology.ranks, automorphisms(topology, fixed)[:, : topology.ranks])


def on_all_devices(topology: Topology, generators: Ints) -> Ints | None:
    """Permutations of the GPUs, extended to automorphisms of the topology; None if one could not be."""
    moves = np.zeros((len(generators), len(topology.devices)), np.int64)
    if not len(generators):
        return moves
    if topology.routing:
        return None
    graph = _Graph.of(topology, None)
    others = np.full(len(graph.colour) - topology.ranks, -1)
    named = graph.refined(_mix(graph.colour, np.append(np.arange(topology.ranks), others)))
    for move, generator in zip(moves, generators, strict=True):
        extended = _matching(graph.refined(_mix(graph.colour, np.append(generator, others))), named)
        if not graph.is_preserved_by(extended) or (extended[: topology.ranks] != generator).any():
            return None
        move[:] = extended[: len(move)]
    return moves


def _completed(graph: _Graph, start: _Subgroup) -> _Subgroup:
    """Extend a group by sampled automorphisms, as freely as possible."""
    fewest = len(np.unique(graph.refined(graph.colour)[: start.ranks]))
    if start.orbits == fewest:
        return start
    random = np.random.default_rng(0)
    samples = _samples(graph.commuting_with(start.generators), random)
    powers = list({one.tobytes(): one for sample in samples for one in _powers(sample, start.ranks)}.values())
    even = [power for power in powers if len(_cycle_lengths(power[: start.ranks])) == 1]
    best = start
    # A free group can be a dead end, such as a torus's glide reflections, so grow several.
    for _ in range(_ATTEMPTS):
        grown = start.extended([even[index] for index in random.permutation(len(even))], 1.0)
        best = min(best, grown, key=lambda option: option.orbits)
        if best.orbits == fewest:
            return best
    return best.extended(powers[:_SAMPLES], _MOST_WASTE)


def orbits(permutations: Ints) -> Ints:
    """A label from 0 for each point, equal where the permutations connect points."""
    lowest, jumps = np.arange(permutations.shape[1]), permutations
    while True:
        # Jumps that double in length cross a long cycle in few rounds.
        lower = lowest[np.vstack([permutations, jumps])].min(axis=0, initial=len(lowest))
        if (lower >= lowest).all():
            return np.asarray(np.cumsum(lowest == np.arange(len(lowest)))[lowest] - 1)
        lowest, jumps = np.minimum(lowest, lower), np.take_along_axis(jumps, jumps, axis=1)


def _mix(*parts: Colours | Ints | Bools | int) -> Colours:
    """Hash arrays together. Wrapping around is intended."""
    mixed = np.zeros(1, np.uint64)
    for part in parts:
        mixed = (mixed + np.asarray(part).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> np.uint64(29)
    return mixed


def _first_of(label: Ints | Colours, *order: Ints | Colours) -> Ints:
    """Per distinct label, the position that comes first by the keys in `order`."""
    ranked = np.lexsort((*order[::-1], label))
    return ranked[np.unique(label[ranked], return_index=True)[1]]


def _multiplicity(values: Colours) -> Ints:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


@dataclass(frozen=True)
class _Graph:
    """Coloured vertices and coloured directed edges. Machines are vertices too, after the devices."""

    colour: Colours
    tail: Ints
    head: Ints
    kind: Colours

    @classmethod
    def of(cls, topology: Topology, fixed: int | None) -> _Graph:
        devices = len(topology.devices)
        vertex = np.arange(devices + len(topology.machines))
        housed = np.flatnonzero(topology.machine_of >= 0)
        figures = [topology.bandwidth, topology.latency, topology.overhead]
        roles = [vertex < topology.ranks, vertex < devices, vertex == fixed]
        if topology.kind.any() or (topology.efficiency < 1).any() or not topology.traits.peer_access:
            figures += [topology.efficiency, topology.kind + 0.5 * topology.is_peer_link]
            roles.append(np.pad(topology.is_cpu, (0, len(topology.machines))))
        return cls(
            _mix(*roles),
            np.concatenate([topology.tail, housed]),
            np.concatenate([topology.head, devices + topology.machine_of[housed]]),
            np.concatenate([_mix(*(figure.view(np.uint64) for figure in figures)), _mix(0 * housed)]),
        )

    def commuting_with(self, generators: Sequence[Ints]) -> _Graph:
        """The graph whose automorphisms are those of this one that commute with the generators."""
        vertex = np.arange(len(self.colour))
        return _Graph(
            self.colour,
            np.concatenate([self.tail, *(vertex for _ in generators)]),
            np.concatenate([self.head, *generators]),
            np.concatenate([self.kind, *(_mix(0 * vertex, index) for index in range(len(generators)))]),
        )

    def refined(self, colour: Colours) -> Colours:
        """Split colours by the colours of the neighbours until nothing splits."""
        classes = 0
        while classes < (classes := len(np.unique(colour))):
            around, mixed = np.zeros_like(colour), _mix(colour)
            np.add.at(around, self.head, _mix(mixed[self.tail] + self.kind))
            np.add.at(around, self.tail, _mix(mixed[self.head] - self.kind))
            colour = _mix(mixed + around)
        return colour

    def is_preserved_by(self, permutation: Ints) -> bool:
        def edges(tail: Ints, head: Ints) -> Colours:
            return np.sort(_mix(tail, head, self.kind))

        moved = edges(permutation[self.tail], permutation[self.head])
        same_colours = np.array_equal(self.colour[permutation], self.colour)
        return same_colours and np.array_equal(moved, edges(self.tail, self.head))


def _rotations(graph: _Graph) -> Iterator[Ints]:
    """Per level of the hierarchy, a permutation that shifts its identical parts cyclically.

    Vertices that are one of a kind in their part leave it, and the rest falls into smaller parts. A vertex's
    address is its colour and the position of each of its parts among identical siblings.
    """
    vertices = len(graph.colour)
    colour, inside = graph.colour, np.ones(vertices, bool)
    part: Ints = np.zeros(vertices, np.int64)
    levels: list[tuple[Colours, Ints, Ints]] = []
    for _ in range(_MOST_INDIVIDUALISED):
        colour = graph.refined(colour)
        alike = _multiplicity(_mix(part, colour))
        inside &= alike > 1
        if not inside.any():
            break
        kept = inside[graph.tail] & inside[graph.head]
        edges = np.ones(kept.sum(), bool), (graph.tail[kept], graph.head[kept])
        piece = scipy.sparse.csgraph.connected_components(
            scipy.sparse.csr_array(edges, (vertices, vertices)), directed=False
        )[1]
        signature = np.zeros(piece.max() + 1, np.uint64)
        np.add.at(signature, piece, _mix(colour))
        family = _mix(part[_first_of(piece)], signature)
        position = places(family)
        siblings = np.where(inside, _multiplicity(family)[piece], 1)
        if siblings.max() > 1:
            levels.append((signature[piece] * inside, position[piece] * inside, siblings))
        # A part with no identical sibling only falls apart once one of its vertices is singled out.
        stuck = np.flatnonzero(inside & (siblings == 1))
        chosen = stuck[_first_of(piece[stuck], alike[stuck], colour[stuck])]
        colour, part = _mix(colour, np.isin(np.arange(vertices), chosen)), piece
    if inside.any():
        return

    def addresses(shifted: int) -> Colours:
        path = (
            _mix(signature, (position + (depth == shifted)) % siblings)
            for depth, (signature, position, siblings) in enumerate(levels)
        )
        return _mix(colour, *path)

    for depth in range(len(levels)):
        yield _matching(addresses(depth), addresses(-1))


def _matching(left: Colours, right: Colours) -> Ints:
    """Take each vertex to the one whose colour ranks in `right` as its own does in `left`."""
    permutation = np.empty(len(left), np.int64)
    permutation[np.argsort(left, kind="stable")] = np.argsort(right, kind="stable")
    return permutation


def _samples(graph: _Graph, random: np.random.Generator) -> list[Ints]:
    """Random automorphisms: a few from matching random labellings, the rest their products."""
    start = graph.refined(graph.colour)

    def labelling() -> Colours | None:
        colour = start
        for _ in range(_MOST_INDIVIDUALISED):
            alike = _multiplicity(colour)
            if alike.max() == 1:
                return colour
            cell = colour[alike > 1].min()
            chosen = random.choice(np.flatnonzero(colour == cell))
            colour = graph.refined(_mix(colour, np.arange(len(colour)) == chosen))
        return None

    if (first := labelling()) is None:
        return []
    labellings = (labelling() for _ in range(_LABELLINGS))
    matchings = (_matching(first, other) for other in labellings if other is not None)
    found = [sample for sample in matchings if graph.is_preserved_by(sample)]
    while 0 < len(found) < _SAMPLES:
        found.append(found[-1][found[random.integers(len(found))]])
    return found


@dataclass(frozen=True)
class _Subgroup:
    ranks: int
    rooted: bool  # the root is an orbit of its own, and wastes nothing
    generators: tuple[Ints, ...]
    orbits: int

    def extended(self, candidates: Sequence[Ints], most_waste: float) -> _Subgroup:
        """Take in each candidate that joins GPU orbits without making the group too large for them."""
        group = self
        for candidate in candidates:
            if group.orbits == 1:
                break
            on_gpus = np.array([*group.generators, candidate])[:, : self.ranks]
            count = int(orbits(on_gpus).max()) + 1
            most = int(most_waste * (self.ranks - self.rooted) / max(1, count - self.rooted))
            if count < group.orbits and Symmetry.of(self.ranks, on_gpus).has_order_at_most(most):
                group = _Subgroup(self.ranks, self.rooted, (*group.generators, candidate), count)
        return group


def _cycle_lengths(permutation: Ints) -> list[int]:
    return [int(length) for length in np.unique(np.bincount(orbits(permutation[None])))]


def _powers(permutation: Ints, ranks: int) -> list[Ints]:
    """The permutation, and those of its powers whose cycles on the GPUs may be more even."""
    lengths = _cycle_lengths(permutation[:ranks])
    order = math.lcm(*lengths)
    powers = []
    for exponent in sorted({1, 2, *(order // length for length in lengths)} - {order}):
        power: Ints = np.arange(len(permutation))
        for bit in bin(exponent)[2:]:
            power = permutation[power[power]] if bit == "1" else power[power]
        powers.append(power)
    return powers
