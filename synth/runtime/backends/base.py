"""What a communicator asks of a transport."""

from __future__ import annotations

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from synth.collective import Collective
from synth.errors import InputError
from synth.runtime.bootstrap.group import Group
from synth.runtime.buffers import Buffer, DType
from synth.runtime.lowering.compute import PLAIN, Compute
from synth.runtime.lowering.plan import Plan, make_plan
from synth.schedule.dataflow import Dataflow
from synth.schedule.table import Schedule
from synth.topology.graph import Topology

CACHED_PLANS = 256
CACHED_CALLS = 16 * CACHED_PLANS  # a plan serves many addresses


class Shape(NamedTuple):
    """All that decides a call's plan, and so the key of whatever a backend prepares for it."""

    flow: Dataflow
    rank: int
    block_length: int
    dtype: DType
    in_place: bool
    compute: Compute = PLAIN

    def plan(self) -> Plan:
        return make_plan(
            self.flow, self.rank, self.block_length, self.dtype.itemsize, self.in_place, self.compute
        )


class Arguments(NamedTuple):
    """Of an epilogue. For shards, `owned` lists two numbers of bytes for each range that the rank finishes:
    where it starts, and how many before it are other ranks'."""

    function: Callable[..., Any]
    arrays: tuple[Buffer, ...]
    numbers: dict[str, float]
    owned: Buffer | None


class Call(NamedTuple):
    """One checked call. A buffer that the rank does not have is 0 bytes at address 0."""

    shape: Shape
    op: str
    size: int  # in bytes, as nccl-tests defines it; the same on every rank
    input: int
    input_bytes: int
    output: int
    output_bytes: int
    stream: int
    busy_on: tuple[int, ...]  # other streams that still work on the arrays
    own: tuple[int, int] = 0, 0  # the bytes of the output that the rank gives itself
    arguments: Arguments | None = None

    @property
    def work(self) -> str:
        """The operator and any epilogue, in words that the ranks compare."""
        if not self.arguments:
            return self.op
        line = self.shape.compute.line_bytes
        return f"{self.op} and an epilogue" + f" on rows of {line} bytes" * bool(line)

    @property
    def addresses(self) -> int:
        """The bits that are set in any array's address."""
        more = (array.address for array in (self.arguments.arrays if self.arguments else ()))
        return reduce(or_, more, self.input | self.output)


Prepared: TypeAlias = Callable[[], None]
"""Makes a call, as often as it is asked to."""


class Backend(ABC):
    """Executes plans. All ranks make their backend together, and then make the same calls in order."""

    on_gpu: ClassVar[bool]

    device: int
    """The GPU whose arrays it takes, or `buffers.HOST`."""

    name: str | None = None
    """What it is called on these ranks, if that depends on them."""

    transports: str = ""
    """Which transport each kind of pair has got, and why, if there is a choice."""

    over_nccl: bool = False
    """Whether its schedules send through NCCL."""

    native: ClassVar[str | None] = None
    """The library whose own collectives `run_native` calls."""

    @abstractmethod
    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        """Connect to `peers`. No wait, here or later, lasts over `timeout` seconds without progress.

        `max_blocks` caps the thread blocks of a backend that chooses them itself.
        """

    @abstractmethod
    def run(self, call: Call) -> None: ...

    def expect(self, schedule: Schedule) -> None:  # noqa: B027
        """Settle now what the ranks would else have to at its first call. All ranks call it together."""

    def prepare(self, call: Call) -> Prepared:
        """For a backend that can do part of `run` once for all calls on the same arrays."""
        return partial(self.run, call)

    def run_native(self, call: Call) -> None:
        raise InputError("this backend has no collectives of its own; leave native=True out")

    def run_guarded(self, call: Call) -> None:
        """`run_native` in place of a schedule, so that a failure must leave what ours would."""
        self.run_native(call)

    def emulate(self, topology: Topology, stretch: float) -> None:
        """From now on, hold the sends to the topology's links, with all times `stretch` times as long.

        All ranks call it together. A stretch of 0 ends it.
        """
        raise InputError("emulated links need a GPU backend; use fused or nccl")

    def check(self) -> None:  # noqa: B027
        """Raise if a call that was only enqueued has failed since."""

    def halt_on_failure(self, end: Callable[[str], None]) -> None:  # noqa: B027
        """From now on such a failure holds its stream, while another thread calls `end` with the reason."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the calls made so far."""

    @abstractmethod
    def close(self, *, abort: bool) -> None:
        """Free everything; with `abort`, without waiting for the calls or the other ranks."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """The kind of array that this backend moves fastest. All ranks ask together."""
        return self.upload(np.empty(shape, dtype))

    def share(self, address: int, size: int) -> Callable[[], None]:
        """Treat this memory like that of `empty`, where possible, until the result is called."""
        return lambda: None

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """A copy of a NumPy array that this backend can work on."""

    def table(self, array: NDArray[Any]) -> Any:
        """The same, for calls on any stream to read."""
        return self.upload(array)

    @abstractmethod
    def download(self, array: Any) -> NDArray[Any]: ...

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The libraries underneath, for the record of a measurement."""

    def traced(self, run: Prepared, name: str) -> Prepared:
        """`run`, marked with `name` for a profiler."""
        return run

    def hardware(self) -> tuple[str, str]:
        """The kind of processor that this rank runs on, and its place in the machine."""
        if not self.on_gpu:
            return platform.machine(), ""
        from cupy.cuda import Device, runtime

        return runtime.getDeviceProperties(self.device)["name"].decode(), Device(self.device).pci_bus_id


def title(collective: Collective) -> str:
    return collective.name if collective.root is None else f"{collective.name} with root {collective.root}"
