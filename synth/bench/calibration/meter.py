"""One rank's part in a calibration. Rank 0 orders each batch, and the others serve until it has done.

A batch is a schedule that delivers nothing: a reduce to no rank, in which only the probes' pairs send. A
`Communicator` rightly refuses that, so it goes to the backend itself, as a communicator's calls do.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from synth.arrays import places
from synth.bench.calibration.probes import MOST_PAIRS_PER_RANK, Probe, Reading
from synth.bench.calibration.procedure import Calibration, calibrate_with
from synth.collective import Collective
from synth.errors import InputError
from synth.runtime.backends import GPU_BACKENDS, backend_class, best_gpu_backend
from synth.runtime.backends.base import Backend, Call, Shape
from synth.runtime.bootstrap.gpus import claim_gpu
from synth.runtime.bootstrap.group import AUTO, Group
from synth.runtime.buffers import DTYPES, describe
from synth.runtime.lowering.compute import ALIGNMENT
from synth.schedule.dataflow import Dataflow
from synth.schedule.table import Op, Schedule, Sends
from synth.topology.graph import Link, Topology

_TYPE = DTYPES["float32"]
_ANY_RATE = 25e9
_TINY = ALIGNMENT
_SMALL_PART = 8
_ECHO_STEPS = 2, 18
_SAMPLE_SECONDS = 0.05  # long beside the skew with which the ranks leave a barrier
_MOST_CALLS = 200


class CalibrationJob(NamedTuple):
    """All the settings of a calibration, as every rank gets them."""

    backend: str
    size: int  # the bytes that a pair sends
    samples: int
    timeout: float


def calibrate_on(
    group: Group, progress: Callable[[str], None], topology: Topology, job: CalibrationJob
) -> Calibration | None:
    """All ranks call it together, and rank 0 gets the result. It has no `progress` to tell of."""
    backend, size, samples, timeout = job
    if group.size != topology.ranks:
        raise InputError(
            f"{topology.name} has {topology.ranks} GPUs, but the job has {group.size} ranks; "
            "start one for each GPU, or choose the job's GPUs with `gpus`"
        )
    where = "between threads of one process" if backend == "numpy" else "between host memories"
    if backend in GPU_BACKENDS:
        placement = claim_gpu(group, timeout)
        where = f"{'with ranks sharing' if placement.shared else 'on'} {placement.gpus} x {placement.card}"
    backend = best_gpu_backend(group, timeout) if backend == AUTO else backend
    # Only the fused kernel must know its peers. Other backends may meet theirs on every call, which would tie
    # the probes to each other.
    peers = set(range(group.size)) - {group.rank} if backend in ("fused", "mixed") else set()
    transport, finished = backend_class(backend)(group, peers, timeout), False
    try:
        meter, found = _BackendMeter(transport, group, size, samples, timeout), None
        if group.rank == 0:
            found = replace(calibrate_with(topology, meter), backend=transport.name or backend, where=where)
        while meter.obey(None):  # from rank 0, that is the order to stop
            pass
        finished = True
        return found
    finally:
        transport.close(abort=not finished)


def _transfer(topology: Topology, batch: Sequence[Probe], size: int) -> tuple[Schedule, int]:
    """Each pair sends `size` bytes and gets an answer, so that no buffer can hide the time. And its bytes."""
    src, dst = np.array([pair for probe in batch for pair in probe]).T
    # What arrives at one rank needs a chunk for each sender.
    payload, answer = places(dst), places(src)
    sizes = [size] * (max(payload) + 1) + [_TINY] * (max(answer) + 1)
    back = Sends.of(1, dst, src, np.add(answer, max(payload) + 1), Op.COPY)
    return _schedule(topology, sizes, Sends.joined(Sends.of(0, src, dst, payload, Op.COPY), back))


def _echo(topology: Topology, batch: Sequence[Probe], steps: int) -> tuple[Schedule, int]:
    """Each pair passes one tiny chunk back and forth. And its bytes."""
    pairs, step = np.array([probe[0] for probe in batch]), np.arange(steps)
    return _schedule(
        topology, [_TINY], Sends.of(step, pairs[:, step % 2], pairs[:, 1 - step % 2], 0, Op.COPY)
    )


def _schedule(topology: Topology, sizes: list[int], sends: Sends) -> tuple[Schedule, int]:
    to_nobody, share = Collective("reduce", topology.ranks, root=-1), np.divide(sizes, sum(sizes))
    return Schedule.build(topology, to_nobody, [0] * len(sizes), share, sends, method="probe"), sum(sizes)


class _BackendMeter:
    """All ranks make it together. Then rank 0 measures, while the others `obey`."""

    def __init__(self, backend: Backend, group: Group, size: int, samples: int, timeout: float) -> None:
        self._backend, self._group, self._samples, self._timeout = backend, group, samples, timeout
        self._sizes = [max(one // ALIGNMENT, 1) * ALIGNMENT for one in (size // _SMALL_PART, size)]
        # The probes go between any two ranks, and each is sent in the way of its size alone.
        names = [str(rank) for rank in range(group.size)]
        self._ranks = Topology.from_links(
            "ranks", names, ["switch"], [Link(name, "switch", _ANY_RATE, 0) for name in names]
        )
        # Not zeros: the system would back them all with one page, which is quicker to read than real data.
        length = MOST_PAIRS_PER_RANK * (self._sizes[1] + _TINY) // _TYPE.itemsize
        self._data = backend.upload(np.ones(length, _TYPE))

    def per_byte(self, batch: Sequence[Probe]) -> list[Reading]:
        return self._readings(batch, self.obey(["per byte", batch]), self._sizes)

    def per_step(self, batch: Sequence[Probe]) -> list[Reading]:
        return self._readings(batch, self.obey(["per step", batch]), _ECHO_STEPS)

    @staticmethod
    def _readings(batch: Sequence[Probe], times: list[Any], amounts: Sequence[int]) -> list[Reading]:
        """The difference between the two amounts leaves out what a call costs in any case."""
        readings = []
        for probe in batch:
            small, large = np.max([times[rank] for pair in probe for rank in pair], axis=0).T
            # A disturbance only ever adds time. Subtracted, it would make the link look fast.
            readings.append(Reading(probe, ((large - small.min()) / (amounts[1] - amounts[0])).tolist()))
        return readings

    def obey(self, order: Any) -> list[Any]:
        """Carry out rank 0's order. Returns seconds per call, by rank, sample and amount."""
        order = self._exchange(order, "name the next probes")[0]
        if order is None:
            return []
        make, amounts = (_transfer, self._sizes) if order[0] == "per byte" else (_echo, list(_ECHO_STEPS))
        handshake = self._runner(*_transfer(self._ranks, order[1], _TINY))
        runners = [self._runner(*make(self._ranks, order[1], amount)) for amount in amounts]
        # The first calls connect, plan and compile.
        for run in handshake, *runners, runners[0]:
            self._seconds(handshake, run, 1)
        slowest = max(self._exchange(self._seconds(handshake, runners[1], 1), "report its time"))
        calls = min(math.ceil(_SAMPLE_SECONDS / slowest), _MOST_CALLS)
        times = [[self._seconds(handshake, run, calls) for run in runners] for _ in range(self._samples)]
        return self._exchange(times, "report its times")

    def _runner(self, schedule: Schedule, size: int) -> Callable[[], None]:
        rank = self._group.rank
        shape = Shape(Dataflow.of(schedule, rank), rank, size // _TYPE.itemsize, _TYPE, False)
        call = Call(shape, "sum", size, describe(self._data, 0).address, size, 0, 0, 0, ())
        return partial(self._backend.run, call)

    def _seconds(self, handshake: Callable[[], None], run: Callable[[], None], calls: int) -> float:
        """Partners start together after the handshake, however far apart they left the barrier."""
        self._exchange(None, "start timing")
        handshake()
        self._backend.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        self._backend.synchronize()
        return (time.perf_counter() - start) / calls

    def _exchange(self, value: Any, purpose: str) -> list[Any]:
        return self._group.exchange(value, purpose, self._timeout)
