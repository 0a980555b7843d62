"""One rank's part in a benchmark: checking and then timing a collective, in the manner of nccl-tests."""

from __future__ import annotations

import os
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from synth.bench import table
from synth.bench.benchmark import Benchmark, BenchmarkJob, Environment
from synth.bench.emulation import Emulation, check_placement
from synth.bench.results import Figures, Measurement
from synth.collective import Collective
from synth.errors import InputError
from synth.runtime import Communicator, claim_gpu
from synth.runtime.backends import GPU_BACKENDS
from synth.runtime.bootstrap.gpus import Placement, machine
from synth.runtime.bootstrap.group import Group
from synth.runtime.buffers import dtype_named
from synth.runtime.reference import ReferenceData
from synth.schedule.dataflow import buffer_blocks
from synth.schedule.sets import ScheduleSet

_SHARE_ALIGNMENT = 16
_CHECKED_CALLS = 2  # a backend may take another path for a call that it has seen before
_UNPACED_CALLS, _UNPACED_SAMPLES = 5, 2


def benchmark_on(
    group: Group,
    progress: Callable[[str], None],
    schedules: ScheduleSet,
    job: BenchmarkJob,
    emulation: Emulation | None = None,
) -> Benchmark:
    """Check and time at every size. All ranks call it together, and `progress` gets the table as it grows."""
    if emulation and job.backend == "mixed":  # the topology's machines are really kept apart
        os.environ["NCCL_HOSTID"] = f"machine-{schedules.topology.machine_of_rank[group.rank]}"
    placement = claim_gpu(group, job.timeout) if job.backend in GPU_BACKENDS else None
    if emulation and placement:
        check_placement(placement)
    connect = partial(
        Communicator, group=group, backend=job.backend, timeout=job.timeout, max_blocks=job.max_blocks
    )
    with connect(schedules) as communicator, connect(emulation.rings) if emulation else nullcontext() as ring:
        found = Benchmark(schedules, job, environment_of(communicator, placement, job), emulation=emulation)
        progress(table.header(found))
        for measurement in measure(communicator, schedules.collective, job, emulation, ring):
            found.measurements.append(measurement)
            progress(table.row(measurement, emulation))
    progress(table.footer(found))
    return found


def environment_of(communicator: Communicator, placement: Placement | None, job: BenchmarkJob) -> Environment:
    """All ranks ask together."""
    used, machines = communicator.backend, count_machines(communicator.group, job.timeout)
    native = None if job.emulate else used.native  # the library's own sends cannot be paced
    return Environment(
        communicator.backend_name, native, used.versions(), placement, machines, job.emulate, used.transports
    )


def count_machines(group: Group, timeout: float) -> int:
    return len(set(group.exchange(machine(pretended=False), "name its machine", timeout)))


def sweep(first: int, last: int, factor: float) -> tuple[int, ...]:
    """The sizes that `-b first -e last -f factor` stand for in nccl-tests.

    >>> sweep(8, 100, 2)
    (8, 16, 32, 64)
    """
    if first > last:
        raise InputError(f"`size[0]` is {first} bytes, which is more than `size[1]`, {last}; swap them")
    if not isinstance(factor, int | float):
        raise InputError(f"`factor` is {factor!r}; give a number")
    if not factor > 1:
        raise InputError(f"`factor` is {factor:g}; the factor between sizes must be more than 1")
    sizes = [first]
    while (size := max(sizes[-1] * factor, sizes[-1] + 1)) <= last:
        sizes.append(int(size))
    return tuple(sizes)


def block_length(collective: Collective, size: int, itemsize: int) -> int:
    """The elements in a block. As in nccl-tests, a rank's share is rounded down to 16 bytes."""
    if collective.blocks == 1 or collective.custom:
        return size // collective.size_in_units // itemsize
    return size // collective.ranks // _SHARE_ALIGNMENT * _SHARE_ALIGNMENT // itemsize


def rounded_sizes(collective: Collective, job: BenchmarkJob) -> list[int]:
    """The bytes of the calls that stand for the job's sizes."""
    itemsize = dtype_named(job.dtype).itemsize
    return [
        collective.size_in_units * block_length(collective, size, itemsize) * itemsize for size in job.sizes
    ]


def measure(
    communicator: Communicator,
    collective: Collective,
    job: BenchmarkJob,
    emulation: Emulation | None = None,
    ring: Communicator | None = None,
) -> Iterator[Measurement]:
    """One measurement per size, the same on every rank. `ring` runs the rings of an `emulation`."""
    timer = _Timer(communicator, collective, job, emulation, ring)
    return map(timer.measure, rounded_sizes(collective, job))


class _Way(NamedTuple):
    """A way of calling. The arrays are None where the rank has none, and before they are made."""

    communicator: Communicator
    in_place: bool = False
    native: bool = False  # whether the library's own algorithm runs
    send: Any = None
    recv: Any = None


class _Timer:
    def __init__(
        self,
        communicator: Communicator,
        collective: Collective,
        job: BenchmarkJob,
        emulation: Emulation | None,
        ring: Communicator | None,
    ) -> None:
        self.communicator, self.backend = communicator, communicator.backend
        self.collective, self.job, self.emulation = collective, job, emulation
        self.inputs, self.outputs = buffer_blocks(collective, communicator.rank)
        dtype, op = dtype_named(job.dtype), job.op if collective.reduces else "sum"
        longest = block_length(collective, max(job.sizes), dtype.itemsize)
        self.data = ReferenceData(
            collective, communicator.rank, dtype, op, longest, communicator.schedules.get(collective)
        )
        self.ways = {"out_of_place": _Way(communicator)}
        if not collective.custom:
            self.ways["in_place"] = _Way(communicator, in_place=True)
        if ring:
            self.ways["ring"] = _Way(ring)
        elif self.backend.native and not collective.custom:
            self.ways["native"] = _Way(communicator, native=True)

    def measure(self, size: int) -> Measurement:
        """A sample is the mean over the ranks; under emulation, the slowest rank's time over the stretch."""
        collective, job = self.collective, self.job
        length = block_length(collective, size, self.data.dtype.itemsize)
        keys = self._start_pacing(self.emulation, size, length) if self.emulation else {}
        stretch, calls = keys.get("stretch"), job.iterations or keys["iterations"]
        ways, verdicts = zip(*(self._checked(way, length) for way in self.ways.values()), strict=True)
        for way in ways:
            self._call(way, job.warmup)
        # The ways take turns, so that a disturbance falls on all of them.
        turns = [[self._seconds(way, calls) for way in ways] for _ in range(job.samples)]
        for name, times, verdict in zip(self.ways, zip(*turns, strict=True), verdicts, strict=True):
            samples = [1e6 * (max(each) / stretch if stretch else statistics.fmean(each)) for each in times]
            keys[name] = Figures.of(samples, size, collective.bus_factor, *verdict)
        redop = job.op if collective.reduces else "none"
        root = -1 if collective.root is None else collective.root
        return Measurement(size=size, count=length, type=job.dtype, redop=redop, root=root, **keys)

    def _start_pacing(self, emulation: Emulation, size: int, length: int) -> dict[str, Any]:
        """Time the schedule and the ring unpaced, then hold both to the links. Returns the keys to add."""
        both = self.ways["out_of_place"], self.ways["ring"]

        def emulate(stretch: int) -> None:
            for way in both:
                way.communicator.backend.emulate(emulation.rings.topology, stretch)

        emulate(0)
        (send, recv), unpaced = self._arrays(self.data.input(length), length, False), []
        for way in (way._replace(send=send, recv=recv) for way in both):
            self._call(way, _CHECKED_CALLS)  # these plan, compile and capture
            unpaced.append(min(max(self._seconds(way, _UNPACED_CALLS)) for _ in range(_UNPACED_SAMPLES)))
        # Rank 0 decides, since under a launcher each rank has modelled the times for itself.
        stretch, calls = self._exchange(list(emulation.pace(size, unpaced)), "set a pace")[0]
        emulate(stretch)
        keys = emulation.expected[size]._asdict()
        del keys["modelled_us"]
        return keys | {"stretch": stretch, "iterations": self.job.iterations or calls}

    def _checked(self, way: _Way, length: int) -> tuple[_Way, tuple[int, bool]]:
        given, wrong, digest = self.data.input(length), 0, 0
        for _ in range(_CHECKED_CALLS):
            send, recv = self._arrays(given, length, way.in_place)
            self._call(way := way._replace(send=send, recv=recv), 1)
            if recv is not None:
                result = self.backend.download(recv)
                wrong = max(wrong, self.data.wrong(result))
                digest = zlib.crc32(result.view(np.uint8).data, digest)
            if len(given) and not way.in_place:
                wrong = max(wrong, int(np.count_nonzero(self.backend.download(send) != given)))
        counts, digests = zip(*self._exchange([wrong, digest], "report its check"), strict=True)
        return way, (sum(counts), not self.collective.spreads or len(set(digests)) == 1)

    def _arrays(self, given: Any, length: int, in_place: bool) -> tuple[Any, Any]:
        upload, inputs, outputs = self.backend.upload, len(self.inputs), len(self.outputs)
        if not (inputs or outputs):
            return upload(np.zeros(length, self.data.dtype)), None
        if not (in_place and inputs and outputs):
            return upload(given) if inputs else None, upload(self.data.poison(length)) if outputs else None
        if inputs == outputs:
            return (upload(given),) * 2
        own = slice(self.communicator.rank * length, (self.communicator.rank + 1) * length)
        if inputs > outputs:
            send = upload(given)
            return send, send[own]
        whole = self.data.poison(length)
        whole[own] = given
        recv = upload(whole)
        return recv[own], recv

    def _call(self, way: _Way, times: int) -> None:
        communicator, _, native, send, recv = way
        name, op, root = self.collective.name, self.data.op, self.collective.root
        for _ in range(times):
            communicator.run(name, send, recv, op=op, root=root, native=native)
        communicator.synchronize()

    def _seconds(self, way: _Way, calls: int) -> list[float]:
        """Per call, on each rank."""
        self._exchange(None, "start timing")
        start = time.perf_counter()
        self._call(way, calls)
        return self._exchange((time.perf_counter() - start) / calls, "report its time")

    def _exchange(self, value: Any, purpose: str) -> list[Any]:
        return self.communicator.group.exchange(value, purpose, self.communicator.timeout)
