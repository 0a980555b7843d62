"""Enqueueing a plan's steps on NCCL, and replaying the small calls as graphs."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import nccl, runtime
from numpy.typing import NDArray

from synth.runtime.backends.base import CACHED_PLANS, Call, Shape
from synth.runtime.backends.cuda import NAP_SECONDS, SPIN_SECONDS, CallOrder, GpuBackend, Stream
from synth.runtime.backends.kernels import SPOILING, epilogue_arguments
from synth.runtime.backends.nccl.launch import (
    LARGEST_REPLAYED,
    THREADS,
    CombineRows,
    Staging,
    combine_kernel,
    guard_kernel,
)
from synth.runtime.backends.nccl.watchdog import IDLE, Watchdog, within
from synth.runtime.bootstrap.gpus import count_gpus
from synth.runtime.bootstrap.group import CommunicationError, Group, name_ranks
from synth.runtime.lowering.plan import Message, PlannedStep

Transfers = Iterable[tuple[int, int, int]]
"""Peer, address and bytes."""


_TYPES = {
    "float16": nccl.NCCL_FLOAT16,
    "bfloat16": nccl.NCCL_BFLOAT16,
    "float32": nccl.NCCL_FLOAT32,
    "float64": nccl.NCCL_FLOAT64,
    "int8": nccl.NCCL_INT8,
    "uint8": nccl.NCCL_UINT8,
    "int32": nccl.NCCL_INT32,
    "int64": nccl.NCCL_INT64,
}
_STEP_BITS = 32
_ABORT_SECONDS = 5.0


@dataclass(eq=False)
class Waits:
    """A call's groups for the watchdog to name: each a step's number, its sends and its receives."""

    collective: str
    steps: Sequence[tuple[Any, ...]]
    number: int

    def marker(self, step: int) -> int:
        """What a kernel tells the watchdog when that group is the next to end."""
        return self.number << _STEP_BITS | step if step < len(self.steps) else IDLE


class _Uploaded:
    """A plan with its table on the GPU, and per step the rest of its kernel's launch."""

    def __init__(
        self, shape: Shape, watched: Callable[..., Waits], upload: Callable[[NDArray[Any]], Any]
    ) -> None:
        plan = shape.plan()
        self.scratch_bytes = plan.scratch * shape.dtype.itemsize
        table = CombineRows.of(plan.combines, shape.dtype.itemsize, shape.compute)
        self._table = upload(table.words)
        rows = self._table.data.ptr
        # The watchdog must hear of a wait before it begins, so a kernel always comes first.
        waits_at_once = plan.steps and (plan.steps[0].sends or plan.steps[0].receives)
        steps = [PlannedStep(-1, [], [], range(0)), *plan.steps] if waits_at_once else plan.steps
        self._waits = watched(plan.collective, steps)
        self.launches = []
        for after, step in enumerate(steps, 1):
            first, last = step.combines.start, step.combines.stop
            grid = (max(int(table.first_tile[last] - table.first_tile[first]), 1),)
            marker = self._waits.marker(after)
            self.launches.append((step, grid, (rows, rows + table.addresses_at, first, last), marker))


class _Replay(NamedTuple):
    """A graph of ours, with all that it points to."""

    graph: Any
    program: _Uploaded
    scratch: Any


class NcclBackend(GpuBackend):
    over_nccl = True

    def __init__(
        self,
        group: Group,
        peers: set[int],
        timeout: float,
        max_blocks: int | None = None,
        *,
        order: CallOrder | None = None,
    ) -> None:
        """NCCL chooses its own blocks; `NCCL_MAX_CTAS` caps them."""
        count_gpus()
        super().__init__(group, peers, timeout, order or CallOrder())
        self._own_stream = self._order.own_stream
        self._programs: dict[Shape, _Uploaded] = {}
        self._numbers = itertools.count(1)
        self._numbered: weakref.WeakValueDictionary[int, Waits] = weakref.WeakValueDictionary()
        self._replays: dict[Hashable, _Replay | None] = {}
        self._retired: list[object] = []  # replaced, but perhaps still in use by enqueued calls
        self._captured: set[object] = set()  # in use by the caller's graphs, for as long as we live
        self._scratch = cupy.cuda.Memory(0)
        self._staging, self._ended_blocks = Staging(self._order), self._order.table(np.zeros(1, np.uint32))
        self.progress = cupy.cuda.alloc_pinned_memory(24)
        progress, self._is_aborted = np.split(np.frombuffer(self.progress, np.int64, 3), [2])
        progress[:], self._is_aborted[:] = IDLE, 0

        token = group.exchange(nccl.get_unique_id().hex() if group.rank == 0 else None, "start NCCL", timeout)
        self._comm = self._starting(
            lambda: nccl.NcclCommunicator(group.size, bytes.fromhex(token[0]), group.rank), peers
        )
        self._connected: set[int] = set()
        self.connect(peers)
        self.watchdog = Watchdog(
            group.rank, progress, timeout, place=self._place, trouble=self._trouble, abort=self._abort
        )

    def run(self, call: Call) -> None:
        self._on_stream(call, self._run)

    def run_native(self, call: Call) -> None:
        self._on_stream(call, self._run_native)

    def run_guarded(self, call: Call) -> None:
        def enqueue(call: Call, capturing: bool) -> None:
            guard = guard_kernel()  # loading it later would wait for NCCL's kernel, and so for the peers
            self._run_native(call, capturing)
            kept = call.own if call.shape.in_place else (0, 0)
            arguments = self.progress.ptr + 16, call.output, call.output_bytes, *kept
            guard((1,), (THREADS,), arguments, stream=Stream(call.stream))

        self._on_stream(call, enqueue)

    def connect(self, peers: set[int]) -> None:
        """The first transfer with a peer blocks the host until that arrives, so it is made beforehand."""
        new, at = sorted(peers - self._connected), self._staging.memory.ptr

        def greet() -> None:
            sends, receives = [(peer, at, 1) for peer in new], [(peer, at + 1 + peer, 1) for peer in new]
            exchange(self._comm, sends, receives, self._own_stream.ptr)
            self._own_stream.synchronize()

        if new:
            self._starting(greet, peers)
            self._connected |= peers

    def watched(self, collective: str, steps: Sequence[tuple[Any, ...]]) -> Waits:
        """The watchdog knows it for as long as the caller keeps it."""
        waits = Waits(collective, steps, next(self._numbers))
        self._numbered[waits.number] = waits
        return waits

    def exchange(self, sends: Transfers, receives: Transfers, stream: int) -> None:
        with self._calling("a send or a receive"):
            exchange(self._comm, sends, receives, stream)

    def check(self) -> None:
        self.watchdog.check()

    def halt_on_failure(self, end: Callable[[str], None]) -> None:
        self.watchdog.end = end

    def synchronize(self) -> None:
        start, watchdog = time.monotonic(), self.watchdog
        # The watchdog covers the steps. This covers the rest: native calls, and the caller's own kernels.
        while not watchdog.failure and not self._order.idle:
            now = time.monotonic()
            if now - max(start, watchdog.last_progress) > watchdog.timeout + 1:
                watchdog.fail(
                    f"rank {self._group.rank} waited {self._timeout:g} s outside any schedule, for one of "
                    "NCCL's own collectives or for earlier work on the stream"
                )
            if now - start > SPIN_SECONDS:
                time.sleep(NAP_SECONDS)
        watchdog.check()
        self._retired.clear()

    def close(self, *, abort: bool) -> None:
        try:
            if not abort and not self.watchdog.failure:
                self.synchronize()
                # A rank that left early would look like a failure to those that still receive from it.
                self._group.exchange(None, "close its communicator", self._timeout)
                self._leave_links()
                self.watchdog.stop(_ABORT_SECONDS)
                self._replays.clear()
                complaint = f"rank {self._group.rank} cannot close NCCL; delete graphs that hold calls first"
                within(self._timeout, self._comm.destroy, complaint)
                self._programs.clear()
                self._captured.clear()
                del self._scratch, self._staging
        finally:
            if not self.watchdog.failure:
                self.watchdog.end = lambda reason: None
            self.watchdog.fail("the communicator is closed")
            self.watchdog.stop(_ABORT_SECONDS)

    def _starting(self, work: Callable[[], Any], peers: set[int]) -> Any:
        rank = self._group.rank

        def on_the_gpu() -> Any:
            runtime.setDevice(self.device)
            try:
                return work()
            except (nccl.NcclError, KeyError) as error:
                raise CommunicationError(
                    f"rank {rank} cannot start NCCL on GPU {self.device} ({error}). Give each rank its own "
                    "current GPU, or call synth.runtime.claim_gpu first; NCCL_DEBUG=WARN says more"
                ) from None

        complaint = (
            f"rank {rank} waited {self._timeout:g} s for NCCL to connect it to {name_ranks(sorted(peers))}"
        )
        return within(self._timeout, on_the_gpu, complaint)

    @contextmanager
    def _calling(self, what: str) -> Iterator[None]:
        try:
            with self.watchdog:
                yield
        except (nccl.NcclError, KeyError) as error:  # CuPy has no names for NCCL's newer codes
            self.watchdog.fail(f"NCCL failed on rank {self._group.rank} in {what} ({error})")
            raise CommunicationError(self.watchdog.failure) from None

    def _on_stream(self, call: Call, enqueue: Callable[[Call, bool], None]) -> None:
        self.watchdog.check()
        capturing = self._order.enter(call)
        enqueue(call, capturing)
        if not capturing:
            self._order.leave(call)

    def _run_native(self, call: Call, capturing: bool) -> None:
        with self._calling(call.shape.flow.collective.name):
            run_native(self._comm, call)

    def _run(self, call: Call, capturing: bool) -> None:
        replays = (
            not capturing and self._routes is None and not call.arguments and call.size <= LARGEST_REPLAYED
        )
        if replays and (replay := self._replay(call)):
            if self._staging.is_full:
                self.synchronize()
            self._staging.post(call)
            runtime.graphLaunch(replay.graph.graphExec, call.stream)
            return
        program = self._program(call.shape, capturing)
        if capturing:
            self._captured |= {program, self._scratch}
        self._enqueue(program, call)

    def _replay(self, call: Call) -> _Replay | None:
        """Our graph for a call that has been seen before.

        All ranks must replay the same capture, so this depends only on what they have in common: never on
        addresses, nor on whether the call is in place.
        """
        key = call.shape._replace(in_place=False), call.op
        if replay := self._replays.get(key):
            return replay
        if key not in self._replays:
            if len(self._replays) < CACHED_PLANS:
                self._replays[key] = None
            return None
        program, stream = self._program(call.shape._replace(in_place=False), False), self._own_stream
        stream.begin_capture()
        try:
            self._staging.around(call._replace(stream=stream.ptr), partial(self._enqueue, program))
        finally:
            graph = stream.end_capture()
        self._replays[key] = _Replay(graph, program, self._scratch)
        return self._replays[key]

    def _program(self, shape: Shape, capturing: bool) -> _Uploaded:
        if program := self._programs.get(shape):
            return program
        # Freeing GPU memory blocks the host, so it is left to `synchronize` until much has piled up.
        if len(self._retired) > CACHED_PLANS and not capturing and self._order.idle:
            self._retired.clear()
        if len(self._programs) >= CACHED_PLANS:
            self._retired.append(self._programs.pop(next(iter(self._programs))))
        program = _Uploaded(shape, self.watched, self._order.table)
        if program.scratch_bytes > self._scratch.size:
            self._retired.append(self._scratch)
            self._scratch = cupy.cuda.Memory(max(program.scratch_bytes, self._scratch.size * 3 // 2))
        self._programs[shape] = program
        return program

    def _enqueue(self, program: _Uploaded, call: Call) -> None:
        kernel, stream = combine_kernel(call.shape.dtype, call.op, call.shape.compute), Stream(call.stream)
        areas, itemsize = (call.input, call.output, self._scratch.ptr), call.shape.dtype.itemsize
        spoiling, given = np.array([(call.output_bytes, *call.own)], SPOILING), epilogue_arguments(call)
        common = (
            *areas,
            program.scratch_bytes,
            self.progress.ptr,
            self._ended_blocks.data.ptr,
            spoiling,
            given,
        )

        def transfers(messages: list[Message]) -> list[tuple[int, int, int]]:
            return [(peer, areas[area] + at * itemsize, size * itemsize) for peer, area, at, size in messages]

        for step, grid, rows, marker in program.launches:
            if step.sends or step.receives:
                self.pace(transfers(step.sends), call.stream)
                self.exchange(transfers(step.sends), transfers(step.receives), call.stream)
            kernel(grid, (THREADS,), (*rows, marker, *common), stream=stream)

    def _place(self, marker: int) -> str:
        number, step = divmod(marker, 1 << _STEP_BITS)
        waits = self._numbered.get(number)
        return _waiting(waits.collective, waits.steps[step]) if waits else "in an earlier call"

    def _trouble(self) -> str | None:
        try:
            self._comm.check_async_error()
        except (nccl.NcclError, KeyError) as error:  # CuPy has no names for NCCL's newer codes
            return str(error)
        return None

    def _abort(self) -> None:
        """NCCL ends its kernels at once, but returns only when the graphs that hold them are gone."""
        self._retired += [(replay.program, replay.scratch) for replay in self._replays.values() if replay]
        self._replays, self._is_aborted[:] = {}, 1
        self._comm.abort()


def _waiting(collective: str, step: tuple[Any, ...]) -> str:
    """Where the rank is stuck if `step` does not end."""
    number, sends, receives = step[:3]
    duties = [
        f"{action} {name_ranks([message[0] for message in messages])}"
        for action, messages in (("to receive from", receives), ("to send to", sends))
        if messages
    ]
    return f"in step {number} of {collective} {' and '.join(duties)}".rstrip()


def exchange(comm: Any, sends: Transfers, receives: Transfers, stream: int) -> None:
    """One group of sends and receives. Bytes serve for every type."""
    nccl.groupStart()
    try:
        for peer, address, size in sends:
            comm.send(address, size, nccl.NCCL_UINT8, peer, stream)
        for peer, address, size in receives:
            comm.recv(address, size, nccl.NCCL_UINT8, peer, stream)
    finally:
        nccl.groupEnd()


def run_native(comm: Any, call: Call) -> None:
    """NCCL's own collective, called as nccl-tests calls it."""
    flow, _, length, dtype, in_place, _ = call.shape
    collective, stream = flow.collective, call.stream
    data = call.input, call.output, length, _TYPES[dtype.name]
    op = getattr(nccl, f"NCCL_{call.op.upper()}")
    match collective.name:
        case "allreduce":
            comm.allReduce(*data, op, stream)
        case "reducescatter":
            comm.reduceScatter(*data, op, stream)
        case "allgather":
            comm.allGather(*data, stream)
        case "reduce":
            comm.reduce(*data, op, collective.root, stream)
        case "broadcast":
            comm.broadcast(*data, collective.root, stream)
        case "alltoall" if in_place:
            # NCCL has none. A copy of the input keeps the messages those of the ranks that are not in place.
            copy = runtime.mallocAsync(call.input_bytes, stream)
            runtime.memcpyAsync(copy, call.input, call.input_bytes, runtime.memcpyDeviceToDevice, stream)
            run_native(comm, call._replace(shape=call.shape._replace(in_place=False), input=copy))
            runtime.freeAsync(copy, stream)
        case _:
            size = length * dtype.itemsize

            def blocks(address: int, total: int) -> Transfers:
                peers = [collective.root or 0] if total == size else range(total // size)
                return [(peer, address + block * size, size) for block, peer in enumerate(peers)]

            exchange(
                comm, blocks(call.input, call.input_bytes), blocks(call.output, call.output_bytes), stream
            )
