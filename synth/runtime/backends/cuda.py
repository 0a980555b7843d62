"""What the GPU backends share: CuPy arrays, and one order for calls on any streams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import driver, nccl, nvtx, runtime
from numpy.typing import NDArray

from synth.errors import InputError
from synth.runtime.backends.base import Backend, Call, Prepared
from synth.runtime.backends.driver import beside_a_capture
from synth.runtime.backends.emulation import EmulatedLinks
from synth.runtime.bootstrap.group import Group
from synth.runtime.buffers import DType
from synth.topology.graph import Topology

SPIN_SECONDS, NAP_SECONDS = 0.005, 1e-4


class Stream(NamedTuple):
    """All that CuPy's launches read of a stream."""

    ptr: int


class CallOrder:
    """Calls share their scratch memory, so each waits for the one before, whichever stream that was on."""

    def __init__(self) -> None:
        self.device = runtime.getDevice()
        self.own_stream = cupy.cuda.Stream(non_blocking=True)
        self._done, self._arrays_ready = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self._last_stream: int | None = None

    @property
    def idle(self) -> bool:
        return bool(self._done.done)

    def enter(self, call: Call) -> bool:
        """Make the call's stream wait for what must come first. Returns whether it is being captured."""
        if runtime.getDevice() != self.device:
            raise InputError(f"the communicator was made on GPU {self.device}; make that the current device")
        if not driver.ctxGetCurrent():
            runtime.free(0)  # gives a new thread the context that launches need
        stream = call.stream
        if stream and runtime.streamIsCapturing(stream):
            return True
        if stream != self._last_stream:
            runtime.streamWaitEvent(stream, self._done.ptr)
            self._last_stream = stream
        for other in call.busy_on:
            runtime.eventRecord(self._arrays_ready.ptr, other)
            runtime.streamWaitEvent(stream, self._arrays_ready.ptr)
        return False

    def leave(self, call: Call) -> None:
        runtime.eventRecord(self._done.ptr, call.stream)

    def table(self, array: NDArray[Any]) -> Any:
        """A copy on the GPU, made on a stream of our own so that the host never waits for the caller's."""
        with self.own_stream:
            table = cupy.array(array)
        self.own_stream.synchronize()
        return table


class Growing:
    """GPU memory for the largest call so far. Graphs may hold what it has outgrown, so that stays too."""

    def __init__(self) -> None:
        self._memories = [cupy.cuda.Memory(0)]

    def at_least(self, size: int) -> int:
        if size > self._memories[-1].size:
            self._memories.append(cupy.cuda.Memory(max(size, 2 * self._memories[-1].size)))
        return int(self._memories[-1].ptr)


class GpuBackend(Backend):
    on_gpu = True
    native = "NCCL"

    def __init__(self, group: Group, peers: set[int], timeout: float, order: CallOrder) -> None:
        self._group, self._peers, self._timeout, self._order = group, peers, timeout, order
        self.device = order.device
        self._links: EmulatedLinks | None = None
        self._routes: Any = None  # on the GPU, while the links are emulated

    def emulate(self, topology: Topology, stretch: float) -> None:
        self.synchronize()
        if self._links is None or self._links.topology is not topology:
            self._leave_links()
            self._links = EmulatedLinks(topology, self._group, self._timeout)
        self._routes = (
            self._order.table(self._links.routes(stretch, range(self._group.size))) if stretch else None
        )

    def pace(self, sends: Sequence[tuple[int, int, int]], stream: int) -> None:
        """On emulated links, hold the stream until NCCL's messages would have arrived."""
        if self._links and self._routes is not None:
            self._links.cross(
                self._routes, self._group.rank, [(peer, size) for peer, _, size in sends], Stream(stream)
            )

    def _leave_links(self) -> None:
        if self._links:
            self._links.clocks.leave()
            self._group.exchange(None, "let go of the links' clocks", self._timeout)
        self._links = self._routes = None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return cupy.empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Any:
        return cupy.array(array)

    def table(self, array: NDArray[Any]) -> Any:
        with beside_a_capture():
            return self._order.table(array)

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def traced(self, run: Prepared, name: str) -> Prepared:
        """`run` inside a range such as "synth allreduce (fused)", if CuPy was built with NVTX.

        The ranges mark the calls in Nsight Systems. Without a profiler they do next to nothing.
        """
        if not hasattr(nvtx, "RangePush"):
            return run
        push, pop = nvtx.RangePush, nvtx.RangePop

        def in_range() -> None:
            push(name)
            try:
                run()
            finally:
                pop()

        return in_range

    def versions(self) -> dict[str, str]:
        library, cuda = nccl.get_version(), runtime.runtimeGetVersion()
        return {
            "NCCL": f"{library // 10000}.{library // 100 % 100}.{library % 100}",
            "CUDA": f"{cuda // 1000}.{cuda % 1000 // 10}",
            "CuPy": cupy.__version__,
        }
