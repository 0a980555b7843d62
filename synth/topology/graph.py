"""A topology: a directed graph of GPUs and switches, and its subsets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy  # it loads its parts on first use, and reading a schedule uses none

from synth.arrays import Bools, Floats, Ints, frozen, numbered
from synth.documents import suggestion
from synth.errors import InputError
from synth.topology.kinds import KINDS, MODELS, NETWORK_KINDS, PEER_KINDS, STEP_OVERHEADS, efficiency_of

_KINDS = "", *KINDS
LINK_COLUMNS = "tail", "head", "bandwidth", "latency", "overhead", "kind", "efficiency"
_RANKS = re.compile(r"([0-9]{1,9})(?:(?:-|\.\.)([0-9]{1,9}))?")


class Link(NamedTuple):
    """A cable between two named devices, in bytes per second (each way) and seconds."""

    tail: str
    head: str
    bandwidth: float
    latency: float = 0.0
    overhead: float = 0.0
    one_way: bool = False
    kind: str = ""
    efficiency: float = 1.0  # the share of the bandwidth that is delivered

    @classmethod
    def of_kind(
        cls, tail: str, head: str, bandwidth: float, kind: str, gpu: str = "", switched: bool = False
    ) -> Link:
        """With the figures of that kind. An NVLink to a switch has half the latency of the way through it."""
        _, latency, overhead = KINDS[kind] if kind else (1, 0.0, 0.0)
        latency /= 2 if switched and kind in PEER_KINDS else 1
        return cls(tail, head, bandwidth, latency, overhead, False, kind, efficiency_of(kind, gpu))


class Traits(NamedTuple):
    """What a file says of its hardware beyond the links. An overhead below `step_overhead` has no effect."""

    gpu: str = ""
    peer_access: bool = True
    sharp: bool = False
    host_step_overhead: float = 0.0
    network_step_overhead: float = 0.0
    launch: float = 0.0

    @classmethod
    def common(cls, machines: Iterable[Traits]) -> Traits:
        """Of a cluster. Of unlike GPUs, one with NVLS counts, so that the limit holds."""
        gpus, peer_access, sharp, *times = zip(*set(machines), strict=True)
        return cls(
            max(gpus, key=lambda gpu: (MODELS[gpu].nvls_efficiency if gpu else -1, gpu)),
            all(peer_access),
            all(sharp),
            *map(max, times),
        )


@dataclass(frozen=True, eq=False)
class Topology:
    """GPUs, switches and the directed links between them.

    Devices are numbered with the GPUs first, in rank order. The link columns hold one row per direction,
    sorted by (tail, head), with parallel links merged. Units are bytes per second and seconds. Where a link
    has a kind, its `bandwidth` is the line rate, and the cost model uses what is `delivered`.
    """

    name: str
    gpus: tuple[str, ...]
    switches: tuple[str, ...]
    tail: Ints = field(repr=False)
    head: Ints = field(repr=False)
    bandwidth: Floats = field(repr=False)
    latency: Floats = field(repr=False)
    overhead: Floats = field(repr=False)
    kind: Ints = field(repr=False)
    efficiency: Floats = field(repr=False)
    step_overhead: float = 0.0
    machines: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    routing: Routing | None = field(default=None, repr=False)
    traits: Traits = field(default=Traits(), repr=False)

    @classmethod
    def from_links(
        cls,
        name: str,
        gpus: Sequence[str],
        switches: Sequence[str],
        links: Iterable[Link],
        step_overhead: float = 0.0,
        machines: Mapping[str, Sequence[str]] | None = None,
        traits: Traits | None = None,
    ) -> Topology:
        """Merge parallel links: bandwidths add, latency and overhead take the maximum."""
        number = {device: index for index, device in enumerate([*gpus, *switches])}
        merged: dict[tuple[int, int], tuple[float, ...]] = {}
        for link in links:
            forward = number[link.tail], number[link.head]
            for ends in [forward] if link.one_way else [forward, (forward[1], forward[0])]:
                bandwidth, latency, overhead, kind, efficiency = merged.get(
                    ends, (0, 0, 0, 0, link.efficiency)
                )
                merged[ends] = (
                    bandwidth + link.bandwidth,
                    max(latency, link.latency),
                    max(overhead, link.overhead),
                    _KINDS.index(link.kind) if link.bandwidth > bandwidth else kind,
                    efficiency
                    + (link.efficiency - efficiency) * link.bandwidth / (bandwidth + link.bandwidth),
                )
        rows = np.array([(*ends, *merged[ends]) for ends in sorted(merged)], float).reshape(-1, 7)
        return cls(
            name=name,
            gpus=tuple(gpus),
            switches=tuple(switches),
            tail=frozen(rows[:, 0], np.int64),
            head=frozen(rows[:, 1], np.int64),
            bandwidth=frozen(rows[:, 2], float),
            latency=frozen(rows[:, 3], float),
            overhead=frozen(rows[:, 4], float),
            kind=frozen(rows[:, 5], np.int64),
            efficiency=frozen(rows[:, 6], float),
            step_overhead=step_overhead,
            traits=traits or Traits(),
            machines={machine: tuple(devices) for machine, devices in (machines or {}).items()},
        )

    @property
    def ranks(self) -> int:
        return len(self.gpus)

    @cached_property
    def devices(self) -> tuple[str, ...]:
        return self.gpus + self.switches

    @cached_property
    def machine_of(self) -> Ints:
        """Per device, the number of its machine, or -1 where the file does not say."""
        number = {device: index for index, devices in enumerate(self.machines.values()) for device in devices}
        return frozen([number.get(device, -1) for device in self.devices], np.int64)

    @cached_property
    def machine_of_device(self) -> Ints:
        """Like `machine_of`; but if the file lists no machines, they are what no network link divides."""
        if self.machines:
            return self.machine_of
        if not (network := self.is_kind(*NETWORK_KINDS)).any():
            return frozen(np.zeros(len(self.devices)), np.int64)
        ends, shape = (self.tail[~network], self.head[~network]), (len(self.devices),) * 2
        part = scipy.sparse.csgraph.connected_components(
            scipy.sparse.csr_array((self.bandwidth[~network], ends), shape)
        )[1]
        return frozen(np.where(np.isin(part, part[: self.ranks]), part, -1), np.int64)

    @cached_property
    def machine_of_rank(self) -> Ints:
        """Per rank its machine, numbered from 0 in order of their lowest ranks."""
        machine = self.machine_of_device[: self.ranks]
        return frozen(numbered(np.where(machine < 0, -1 - np.arange(self.ranks), machine)), np.int64)

    @cached_property
    def delivered(self) -> Floats:
        return frozen(self.bandwidth * self.efficiency, float)

    @cached_property
    def kind_names(self) -> list[str]:
        return [_KINDS[kind] for kind in self.kind.tolist()]

    def is_kind(self, *kinds: str) -> Bools:
        return np.isin(self.kind, [_KINDS.index(kind) for kind in kinds])

    @cached_property
    def is_peer_link(self) -> Bools:
        """NVLink or xGMI. Without a kind, a link between two GPUs of a machine, or to an nvswitch."""
        machine, switch = self.machine_of_device, self._named("nvswitch")
        direct = (np.maximum(self.tail, self.head) < self.ranks) & (machine[self.tail] == machine[self.head])
        likely = direct | switch[self.tail] | switch[self.head]
        return np.asarray(self.is_kind(*PEER_KINDS) | self.is_kind("") & likely)

    @cached_property
    def is_cpu(self) -> Bools:
        """Per device: whether it has host memory. These are the switches that have cpu in their name."""
        return self._named("cpu")

    def _named(self, word: str) -> Bools:
        found = (word in name.rpartition("/")[2].lower() for name in self.switches)
        return np.array([*[False] * self.ranks, *found])

    def links(self) -> list[Link]:
        """The links by name, with equal opposite directions folded into one two-way link."""
        ends = zip(self.tail.tolist(), self.head.tolist(), strict=True)
        figures = zip(*(getattr(self, column).tolist() for column in LINK_COLUMNS[2:]), strict=True)
        directed = dict(zip(ends, figures, strict=True))
        links = []
        for (tail, head), (bandwidth, latency, overhead, kind, efficiency) in directed.items():
            one_way = directed.get((head, tail)) != directed[tail, head]
            if one_way or tail < head:
                names = self.devices[tail], self.devices[head]
                links.append(Link(*names, bandwidth, latency, overhead, one_way, _KINDS[kind], efficiency))
        return links

    def with_step_overhead(self, seconds: float) -> Topology:
        return replace(self, step_overhead=seconds)

    def with_overheads_of(self, other: Topology) -> Topology:
        return replace(self, step_overhead=other.step_overhead, traits=other.traits)

    def on_backend(self, backend: str) -> Topology:
        """With that backend's step overheads, where they exceed those of the hardware's own transports."""
        step, host, network = STEP_OVERHEADS[backend]
        traits = self.traits._replace(
            host_step_overhead=self.traits.host_step_overhead or host * (not self.traits.peer_access),
            network_step_overhead=self.traits.network_step_overhead or network,
        )
        return replace(self, step_overhead=step, traits=traits)

    def at_line_rate(self) -> Topology:
        return replace(self, efficiency=frozen(np.ones(len(self.tail)), float))

    @property
    def has_nvls(self) -> bool:
        """Whether the GPUs are on an NVSwitch that can multicast and reduce."""
        to_switch = self.is_kind("nvlink") & (self.head >= self.ranks) & ~self.is_cpu[self.head]
        return bool(self.traits.gpu and MODELS[self.traits.gpu].nvls_efficiency and to_switch.any())

    def with_links(self, kept: Bools) -> Topology:
        columns: dict[str, Any] = {column: getattr(self, column)[kept] for column in LINK_COLUMNS}
        columns = {column: frozen(rows, rows.dtype) for column, rows in columns.items()}
        return replace(self, **columns)


class Routing(Protocol):
    """What a send between two ranks puts on a topology's links, where that is not just their own route."""

    def routes(self, src: Ints, dst: Ints) -> Routes: ...

    def symmetries(self, fixed: int | None) -> Ints:
        """Generators of a group of rank permutations that changes no cost and leaves `fixed` in place."""


@dataclass(frozen=True, eq=False)
class Routes:
    """The routes of a list of GPU pairs, one row each."""

    share: scipy.sparse.csr_array  # (pairs, links): the fraction of the pair's traffic that takes the link
    latency: Floats  # seconds; infinite where the pair has no route
    width: Floats  # the widest bottleneck in bytes per second; 0 where the pair has no route

    def __getitem__(self, rows: Ints) -> Routes:
        return Routes(self.share[rows], self.latency[rows], self.width[rows])


def subset(topology: Topology, gpus: str | Sequence[int | str]) -> Topology:
    """Only these GPUs, ranked in the order given."""
    return keeping(topology, [*chosen(topology.gpus, gpus), *topology.switches])


def chosen(names: Sequence[str], gpus: str | Sequence[int | str]) -> list[str]:
    """Those of `names` that `gpus` lists: as ranks, ranges such as `4-7`, or names."""
    if not isinstance(gpus, Iterable):
        raise InputError(f"{gpus!r} is not a list of GPUs; list their ranks, as in [0, 1, 2, 7] or range(4)")
    items = gpus.split(",") if isinstance(gpus, str) else gpus
    kept: dict[str, None] = {}
    for gpu in (gpu for item in items for gpu in _named(names, str(item).strip())):
        if gpu in kept:
            raise InputError(f"GPU {gpu!r} is chosen twice; list it once")
        kept[gpu] = None
    if not kept:
        raise InputError("no GPUs are chosen; list their ranks, as in 0,1,2,7")
    return list(kept)


def keeping(topology: Topology, devices: Sequence[str]) -> Topology:
    """Only these devices, in this order, and the links among them."""
    present, gpus = set(devices), set(topology.gpus)
    machines = {
        machine: [device for device in own if device in present] for machine, own in topology.machines.items()
    }
    return Topology.from_links(
        topology.name,
        [device for device in devices if device in gpus],
        [device for device in devices if device not in gpus],
        [link for link in topology.links() if link.tail in present and link.head in present],
        topology.step_overhead,
        {machine: own for machine, own in machines.items() if own},
        topology.traits,
    )


def _named(names: Sequence[str], item: str) -> Iterator[str]:
    match = _RANKS.fullmatch(item)
    if match and (first := int(match[1])) <= (last := int(match[2] or first)) < len(names):
        yield from names[first : last + 1]
    elif not match and item in names:
        yield item
    elif item:
        hint = "." if match else suggestion(item, names)
        raise InputError(f"there is no GPU {item!r}{hint} Choose ranks from 0 to {len(names) - 1}")
