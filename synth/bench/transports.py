"""Trying a transport on this job's GPUs, in processes of its own, so that its failure spares the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from synth.bench.benchmark import Benchmark, BenchmarkJob
from synth.bench.measure import environment_of, measure
from synth.bench.ranks import Listener, Ranks
from synth.bench.results import Run
from synth.errors import SynthError, diverting_guesses
from synth.nccl.nodes import completed
from synth.runtime import Communicator, claim_gpu, synthesize
from synth.runtime.backends import GPU_BACKENDS
from synth.runtime.bootstrap.group import AUTO, Group
from synth.units import format_size

_CALLS, _CALLS_WHEN_SHARING = 20, 4
_SOLVING_PER_RANK, _MOST_SOLVING = 0.25, 10.0  # seconds for each collective
_GRACE = 60.0  # seconds beyond a wait's deadline, for solving, compiling and closing


class TransportSetting(NamedTuple):
    """The backend and the variables with which the ranks prefer it."""

    name: str
    backend: str
    variables: Mapping[str, str]


TRANSPORTS = (
    TransportSetting("peer memory", AUTO, {}),
    TransportSetting("host memory", AUTO, {"NCCL_P2P_DISABLE": "1"}),
    TransportSetting("NCCL send/receive", "nccl", {}),
)


@dataclass
class TransportTrial:
    """What is known of one transport. After a failure, that is what was measured before."""

    transport: TransportSetting
    benchmarks: dict[str, Benchmark] = field(default_factory=dict, repr=False)
    guesses: list[str] = field(default_factory=list)
    failure: str | None = None

    @cached_property
    def runs(self) -> list[Run]:
        return [_on_its_links(found).run for found in self.benchmarks.values() if found.measurements]

    @property
    def pairs(self) -> str:
        """Which transport the pairs of ranks have got, and why."""
        used = next((found.environment for found in self.benchmarks.values()), None)
        if used is None or used.transports:
            return used.transports if used else ""
        why = " (the fused kernel cannot run on these GPUs)" * (self.transport.backend == AUTO)
        return f"all pairs of ranks through {used.native}{why}"

    @property
    def status(self) -> Literal["right results", "wrong results", "failed", "not available"]:
        """Wrong results of NCCL's own collective count too, since it has used the same hardware."""
        rows = [row for found in self.benchmarks.values() for row in found.measurements]
        if not all(row.right and not (row.native and row.native.nwrong) for row in rows):
            return "wrong results"
        return "failed" if self.failure else "right results" if rows else "not available"


def try_transport(
    transport: TransportSetting,
    ranks: Ranks,
    count: int,
    collectives: Sequence[str],
    sizes: tuple[int, ...],
    progress: Callable[[str], None],
) -> TransportTrial:
    """On `count` ranks, or on those of the launcher. Only rank 0 gets the measurements."""
    trial, stages = TransportTrial(transport), ["starting the ranks"]

    def hear(news: str | Benchmark) -> None:
        if isinstance(news, Benchmark):
            trial.benchmarks[news.schedules.collective.name] = news
        else:
            stages.append(news)
            progress(f"{transport.name}: {news}")

    job = BenchmarkJob(sizes, backend=transport.backend, timeout=ranks.timeout)
    work = partial(_try_on, transport=transport, collectives=collectives, job=job)
    variables = {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"), **transport.variables}
    try:
        with diverting_guesses(lambda guess: trial.guesses.append(str(guess))):
            ranks.run_apart(count, work, hear, variables, ranks.timeout + _GRACE)
    except SynthError as error:
        trial.failure = f"While {stages[-1]}, {error}"
    return trial


def _try_on(
    group: Group, tell: Listener, transport: TransportSetting, collectives: Sequence[str], job: BenchmarkJob
) -> None:
    placement = claim_gpu(group, job.timeout) if job.backend in GPU_BACKENDS else None
    job = replace(job, iterations=_CALLS if placement and not placement.shared else _CALLS_WHEN_SHARING)
    seconds, sets = min(_SOLVING_PER_RANK * group.size, _MOST_SOLVING), []
    for name in collectives:
        tell(f"synthesizing {name}")
        sets += synthesize(name, group=group, backend=job.backend, timeout=job.timeout, time_limit=seconds)
    tell("connecting")
    with Communicator(sets, group, backend=job.backend, timeout=job.timeout) as communicator:
        environment = environment_of(communicator, placement, job)
        benchmarks = [Benchmark(schedules, job, environment) for schedules in sets]
        tell(benchmarks[0])
        is_had = job.backend != AUTO or f"through {transport.name}" in environment.transports
        for found in benchmarks if is_had else ():
            collective = found.schedules.collective
            measurements = measure(communicator, collective, job)
            for size in job.sizes:
                tell(f"running {collective.name} at {format_size(size)}")
                found.measurements.append(next(measurements))
                tell(found)
        tell("closing")


def _on_its_links(found: Benchmark) -> Benchmark:
    """With peer access turned off, the model must not count on it, nor on the NVLinks."""
    schedules, environment = found.schedules, found.environment
    if environment.variables.get("NCCL_P2P_DISABLE") != "1" or not schedules.topology.kind.any():
        return found
    whole = completed(schedules.topology)
    hosted = replace(whole.with_links(~whole.is_peer_link), traits=whole.traits._replace(peer_access=False))
    hosted = hosted.on_backend(environment.backend)
    moved = tuple(replace(schedule, topology=hosted) for schedule in schedules.schedules)
    return replace(found, schedules=replace(schedules, schedules=moved, predictions=()))
