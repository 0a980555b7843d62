"""`predict`: what stock NCCL will take, without solving or running anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from synth.arrays import Floats
from synth.collective import Collective
from synth.errors import InputError
from synth.files import PathLike
from synth.nccl.algorithms import Job, Variant, choices
from synth.nccl.channels import Channels, NoRingError, alltoall_load, ring_load
from synth.nccl.environment import Variables
from synth.nccl.nodes import Site, completed, nic_name
from synth.solvers.bounds import bound
from synth.solvers.bounds.parts import part_limit
from synth.topology.graph import Topology
from synth.topology.groups import physical
from synth.topology.load import as_topology
from synth.units import size_in_bytes

VERSION = "2.30.7"
SIZES = tuple(1 << power for power in range(10, 31, 2))


class Error(NamedTuple):
    """By how much the larger of a measured and a predicted time exceeds the other, on unseen sources."""

    median: float
    nine_in_ten: float


# From benchmarks/prediction.py, for calls that spend most of their time on the wire, and for the others.
LARGE_CALLS, SMALL_CALLS = Error(0.08, 0.28), Error(0.27, 0.99)
_MOSTLY = 0.8


class Estimate(NamedTuple):
    """Predicted for NCCL, at one size in bytes."""

    size: int
    seconds: float
    algorithm: str
    protocol: str
    error: Error

    def as_json(self) -> dict[str, Any]:
        return {
            "nccl_us": self.seconds * 1e6,
            "nccl_algorithm": self.algorithm,
            "nccl_protocol": self.protocol,
            "nccl_error": self.error._asdict(),
        }


@dataclass(frozen=True, eq=False)
class NcclPrediction:
    """Stock NCCL on one topology and collective: the `rows` that were asked for, and any other size `at`."""

    topology: Topology = field(repr=False)
    collective: Collective
    sizes: tuple[int, ...]
    channels: Channels | None = field(repr=False)  # None for one GPU
    choices: list[Variant] = field(repr=False)
    ignored: tuple[str, ...]  # the variables that had no part in it

    @property
    def rows(self) -> list[Estimate]:
        return [self.at(size) for size in self.sizes]

    def at(self, size: float | str) -> Estimate:
        count = size_in_bytes(size)
        best = min(self.choices, key=lambda choice: choice.seconds(count))
        return estimate(best, count, best.seconds(count))

    @property
    def throughput(self) -> float:
        """The bytes of the size per second, as the size grows."""
        per_byte = min(choice.per_byte for choice in self.choices)
        return 1 / per_byte if per_byte else np.inf

    @cached_property
    def limit(self) -> float:
        """The bytes of the size per second that no library can beat."""
        return bound(self.topology, self.collective).throughput

    def as_json(self) -> dict[str, Any]:
        channels = self.channels
        return {
            "nccl_version": VERSION,
            "channels": channels.count if channels else 0,
            "channel_gb_per_s": channels.speed / 1e9 if channels else None,
            "ignored": list(self.ignored),
            "rows": [
                {"bytes": row.size, **row.as_json(), "limit_us": row.size / self.limit * 1e6}
                for row in self.rows
            ],
        }


def estimate(choice: Variant, size: int, seconds: float) -> Estimate:
    is_large = size * choice.per_byte >= _MOSTLY * seconds
    return Estimate(
        size, seconds, choice.algorithm, choice.protocol, LARGE_CALLS if is_large else SMALL_CALLS
    )


def predict(
    topology: Topology | PathLike,
    collective: str | Collective,
    size: float | str | Iterable[float | str] = SIZES,
    *,
    root: int | None = None,
    env: Mapping[str, object] | None = None,
) -> NcclPrediction:
    """Stock NCCL's time, algorithm and protocol at one size or several, with the error to expect.

    `env` holds NCCL's variables; those of this process are not read. With process groups, all run at once.

    >>> import synth
    >>> (row,) = synth.predict("dgx-h100", "allreduce", "1GiB").rows
    >>> row.algorithm, round(row.seconds * 1e3)
    ('NVLS', 4)
    """
    topology = as_topology(topology)
    wanted = Collective.named(collective, topology.ranks, root)
    if wanted.custom:
        raise InputError(f"NCCL has no collective like {wanted.name}; name a standard one, such as alltoall")
    several = isinstance(size, Iterable) and not isinstance(size, str)
    sizes = tuple(map(size_in_bytes, size if several else [size]))  # type: ignore[arg-type]
    environment = Variables.of(env or {}, wanted.name)
    if not wanted.moves:
        return NcclPrediction(
            topology, wanted, sizes, None, [Variant("none", "none", 0, 0)], environment.ignored
        )
    channels, job = job_of(topology, wanted, environment)
    allowed = allowed_choices(job, topology)
    nics = (nic_name(channels.cluster, device) for device in range(len(channels.cluster.devices)))
    unmatched = ["NCCL_IB_HCA"] * bool(environment.nics and not any(map(environment.names_nic, nics)))
    return NcclPrediction(topology, wanted, sizes, channels, allowed, (*environment.ignored, *unmatched))


def allowed_choices(job: Job, topology: Topology) -> list[Variant]:
    if not (allowed := choices(job)):
        raise InputError(
            f"NCCL_ALGO and NCCL_PROTO leave NCCL no way to run {job.collective.name} on {topology.name}; "
            "allow Ring too. NVLS needs an NVSwitch of Hopper or later, and Collnet needs sharp=on and "
            "NCCL_COLLNET_ENABLE=1"
        )
    return allowed


def stock_nccl(
    topology: Topology, collective: Collective, env: Mapping[str, str] | None = None
) -> NcclPrediction | None:
    """To put beside our own figures. None where NCCL cannot run, or the file says nothing of its hardware."""
    if not topology.kind.any() or collective.custom or not collective.moves:
        return None
    try:
        return predict(topology, collective, env=env)
    except (NoRingError, InputError):  # the variables may leave it no way to run
        return None


def job_of(topology: Topology, collective: Collective, environment: Variables) -> tuple[Channels, Job]:
    """The channels of the process group with the most nodes, and its job under the load of them all."""
    groups = groups_on(topology, environment)
    job, _ = job_on(groups, collective, environment, *sends_of(topology, groups, collective))
    return widest(groups), job


def groups_on(topology: Topology, environment: Variables) -> list[Channels]:
    site = Site(completed(physical(topology)), environment)
    return [Channels.of(site, ranks) for ranks in np.arange(site.cluster.ranks).reshape(-1, topology.ranks)]


def widest(groups: Sequence[Channels]) -> Channels:
    return max(groups, key=lambda group: len(group.nodes))


def sends_of(
    topology: Topology, groups: Sequence[Channels], collective: Collective
) -> tuple[Floats | None, float]:
    """For `job_on`. The cuts know what the switches between nodes and a root's own links allow."""
    if not collective.on_paths:
        return None, 0.0
    return alltoall_load(groups) * (collective.root is None), part_limit(topology, collective).per_byte


def job_on(
    groups: Sequence[Channels],
    collective: Collective,
    environment: Variables,
    sends: Floats | None = None,
    cut: float = 0.0,
) -> tuple[Job, Floats]:
    """With the load on each link: that of the rings, or else `sends`. `cut` is a least time per byte."""
    channels = widest(groups)
    cluster = channels.cluster
    links = np.concatenate([node.links for node in channels.nodes])
    cables = links[np.concatenate([node.wiring.is_cable for node in channels.nodes])]
    inside, across = ring_load(groups)
    load = inside + across if sends is None else sends
    to_switch = cluster.is_kind("nvlink") & (cluster.tail < cluster.ranks) & (cluster.head >= cluster.ranks)
    to_switch &= inside > 0
    uses_nvls = cluster.has_nvls and not channels.hosted
    most_local = max(len(node.ranks) for node in channels.nodes)
    return Job(
        collective=collective,
        environment=environment,
        gpu=cluster.traits.gpu,
        nodes=len(channels.nodes),
        most_local=most_local,
        far_peers=collective.ranks - most_local,
        channels=channels.count,
        speed=channels.speed,
        distance=channels.distance,
        hosted=channels.hosted,
        strain=_strain(cluster, load) | {"cut": cut},
        inside=_strain(cluster, inside),
        across=_strain(cluster, across),
        wire=2 * float(cluster.latency[cables].max(initial=0)),
        nvls=1 / float(cluster.delivered[to_switch].min(initial=np.inf)) if uses_nvls else 0.0,
        sharp=cluster.traits.sharp,
    ), load


def _strain(cluster: Topology, load: Floats) -> dict[str, float]:
    seconds, firsts = load / cluster.delivered, np.unique(cluster.kind, return_index=True)[1]
    return {
        cluster.kind_names[link]: float(seconds[cluster.kind == cluster.kind[link]].max()) for link in firsts
    }
