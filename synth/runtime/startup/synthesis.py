"""`synthesize`: rank 0 gets the schedules, while the other ranks wait for as long as it shows life."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from synth.collective import Collective
from synth.documents import Document
from synth.errors import InputError
from synth.files import PathLike
from synth.runtime.backends import GPU_BACKENDS, best_gpu_backend, check_backend
from synth.runtime.bootstrap.group import (
    AUTO,
    DEFAULT_TIMEOUT,
    Group,
    agree,
    from_rank_zero,
)
from synth.runtime.bootstrap.launchers import join
from synth.runtime.startup.cache import Request, obtained
from synth.runtime.startup.location import Location, by_host, locations_of, own_machine
from synth.runtime.startup.placement import is_portable, marked, renumbered, reordered
from synth.schedule.file import schedule_text, schedules_in
from synth.schedule.sets import ScheduleSet
from synth.topology.graph import Topology
from synth.units import check_seconds, check_time_limit

if TYPE_CHECKING:
    from synth.runtime.startup.job import JobTopology


def synthesize(
    collectives: str | Collective | Iterable[str | Collective],
    topology: Topology | PathLike | None = None,
    group: Group | None = None,
    *,
    backend: str = AUTO,
    job_ranks: Sequence[int] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    time_limit: float | None = None,
    invariant: bool = False,
    one_owner: bool = False,
    wire: str | None = None,
) -> list[ScheduleSet]:
    """Schedules for the GPUs that the ranks sit on, one set per collective. All ranks call it together.

    Rank 0 takes them from the cache or solves, for `time_limit` seconds each. `topology` is that of the whole
    job or of one of its machines, and is detected if left out. `job_ranks` are the group's ranks in the job,
    for when the devices do not tell. `group`, `backend` and `timeout` are as for a `Communicator`; a long
    solve does not count against the timeout. `invariant`, `one_owner` and `wire` are as for `synth.solve`,
    and change only the collectives that they suit.

        with Communicator(synthesize(["allreduce", "allgather"])) as communicator:
            communicator.allreduce(gradients)
    """
    check_seconds("the timeout", timeout)
    check_time_limit("the time limit", time_limit)
    backend = (getattr(group, "backend", None) or AUTO) if backend == AUTO else backend
    check_backend(backend)
    group = group or join(timeout)
    listed = [collectives] if isinstance(collectives, str | Collective) else collectives
    wanted = [Collective.named(each, group.size) for each in listed]
    _check_job_ranks(job_ranks, group.size)
    mine = f"{wanted} on {backend}, for a {'given' if topology else 'detected'} topology"
    mine += ", invariant" * invariant + ", with one owner" * one_owner + f", on wires of {wire}" * bool(wire)
    complaint = "rank {rank} asks for {mine}, but rank {other} for {theirs}; all must ask for the same"
    agree(mine, group, "ask for schedules", timeout, complaint)
    backend = best_gpu_backend(group, timeout) if backend == AUTO else backend
    locations = locations_of(group, backend, timeout)
    find_topology = _topology_finder(topology, locations, job_ranks, backend, group, timeout)

    def make(beat: Callable[[], None]) -> list[ScheduleSet]:
        found = find_topology()
        requests = (
            Request(
                found.topology,
                each,
                backend,
                time_limit,
                invariant and each.reduces,
                one_owner and each.name == "allreduce",
                wire if each.reduces and not each.custom else None,
            )
            for each in wanted
        )
        sets = [_for_job(request, found.position, beat) for request in requests]
        return [marked(each, locations) for each in sets] if locations else sets

    return shared_schedules(make, group, timeout)


def _check_job_ranks(job_ranks: Sequence[int] | None, size: int) -> None:
    if job_ranks is not None and not (len(job_ranks) == len(set(job_ranks)) == size and min(job_ranks) >= 0):
        raise InputError(
            f"job_ranks is {list(job_ranks)}; list each of the group's {size} ranks in the job once"
        )


def _topology_finder(
    topology: Topology | PathLike | None,
    locations: list[Location] | None,
    job_ranks: Sequence[int] | None,
    backend: str,
    group: Group,
    timeout: float,
) -> Callable[[], JobTopology]:
    """All ranks take part in detecting, and rank 0 does the rest."""
    from synth.runtime.startup import job

    if topology is not None:
        return partial(job.given_topology, topology, group.size, locations, job_ranks)
    if locations is None or group.size == 1:
        return partial(job.plain_topology, group.size, on_gpus=backend in GPU_BACKENDS)
    report = own_machine() if any(ranks[0] == group.rank for ranks in by_host(locations)) else None
    return partial(job.detected_topology, locations, group.exchange(report, "describe its machine", timeout))


def _for_job(request: Request, position: list[int], beat: Callable[[], None]) -> ScheduleSet:
    """Solving in the topology's own order lets one cache entry serve every order of the ranks."""
    beat()
    if is_portable(request.collective, position):
        return renumbered(obtained(request, beat), position)
    return obtained(request._replace(topology=reordered(request.topology, position)), beat)


def shared_schedules(
    make: Callable[[Callable[[], None]], list[ScheduleSet]], group: Group, timeout: float
) -> list[ScheduleSet]:
    """Only rank 0 calls `make`: a search that a clock ends could give each rank another schedule.

    `make` gets a function to call often, which renews the other ranks' deadline.
    """
    made: list[ScheduleSet] = []

    def texts(beat: Callable[[], None]) -> list[str]:
        made.extend(make(beat))
        return list(map(schedule_text, made))

    files = from_rank_zero(texts, group, "share the schedules", timeout, "on rank 0: ")
    return made or [schedules_in(Document.parse("the schedules of rank 0", text)) for text in files]
