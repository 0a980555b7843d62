"""The `fused` and `mixed` backends: prepare a call's launches once, and then only enqueue them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, ClassVar

import cupy
import numpy as np
from cupy.cuda import runtime

from synth.errors import InputError
from synth.runtime.backends.base import CACHED_CALLS, Call, Prepared
from synth.runtime.backends.cuda import NAP_SECONDS, SPIN_SECONDS, CallOrder, GpuBackend, Growing
from synth.runtime.backends.driver import beside_a_capture, can_overlap_launches, launcher
from synth.runtime.backends.fused import launch
from synth.runtime.backends.fused.choice import KernelChooser
from synth.runtime.backends.fused.launch import KernelLaunch, LaunchBuilder, PeerArrays
from synth.runtime.backends.fused.network import NetworkStages
from synth.runtime.backends.fused.registration import Registry
from synth.runtime.backends.fused.transports import find_transports, obstacle, say_once
from synth.runtime.backends.kernels import epilogue_arguments
from synth.runtime.backends.nccl.backend import NcclBackend
from synth.runtime.backends.nccl.watchdog import LOOK_SECONDS
from synth.runtime.backends.shared_memory import HostMemory, PeerMemory, SharedMemory
from synth.runtime.bootstrap.gpus import count_gpus, machine
from synth.runtime.bootstrap.group import CommunicationError, Group
from synth.runtime.bootstrap.schedules import fingerprint
from synth.runtime.buffers import DType
from synth.runtime.lowering.compute import PLAIN, Compute
from synth.runtime.lowering.program import Access, Transport
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Schedule
from synth.topology.graph import Topology

_DEFAULT_BLOCKS = 32  # on a GPU of its own; meant to leave most of it to the caller
_FAULTS = {
    1: "rank {finder} waited {timeout:g} s for rank {blamed}, which has died or is stuck",
    2: "rank {blamed} made another call than rank {finder}: its collective, size, type or buffer differs",
    3: "rank {finder} waited {timeout:g} s, but rank {blamed} never began the call; it is dead or late",
    4: "rank {finder} has lost its peers on the network, or has given up waiting for them",
}


class MixedBackend(GpuBackend):
    """Reaches each peer through peer memory, or else through host memory, or else through NCCL."""

    only_peer_memory: ClassVar[bool] = False

    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        count_gpus()
        if reason := obstacle(group, timeout):
            raise InputError(f"the fused kernel cannot run here: {reason}; use the nccl backend")
        super().__init__(group, peers, timeout, CallOrder())
        self._transports = found = find_transports(group, peers, timeout)
        self.transports, self._island = str(found), found.island
        self.over_nccl = self._island.has_network
        self.name = "mixed" if found.uses(Transport.HOST) or found.uses(Transport.NETWORK) else "fused"
        if self.only_peer_memory and self.name != "fused":
            raise InputError(
                f"the fused backend needs peer memory, but here are {found}; use the auto backend"
            )
        if group.rank == 0:
            say_once(self.transports, logging.INFO if self.name == "fused" else logging.WARNING)
        self.blocks, self._closed = (
            _agreed_blocks(group, timeout, max_blocks, self._island.has_network),
            False,
        )
        self._room, mapped = launch.room_of(self.blocks, self._island), found.peers[Transport.PEER]
        self._memories: list[SharedMemory] = [
            PeerMemory(launch.shared_bytes(self._room), group, mapped, timeout).whole()
        ]
        shared, host = self._memories[0].addresses, 0
        if found.uses(Transport.HOST):
            memory = HostMemory(launch.shared_bytes(self._room), group, found.peers[Transport.HOST], timeout)
            self._memories.append(memory.whole())
            shared, host = memory.addresses | shared, memory.own
        self._registry = Registry(group, mapped, timeout)
        self._report_memory = cupy.cuda.alloc_pinned_memory(8 * launch.REPORT_WORDS)
        report = np.frombuffer(self._report_memory, np.uint64, launch.REPORT_WORDS)
        report[:], self._report = 0, report.data
        self._builder = LaunchBuilder(self._island, group.rank, self.blocks, shared, host, self._order.table)
        self._builder.fields |= {"report": self._report_memory.ptr, "timeout_ns": min(timeout * 1e9, 2**62)}
        self._builder.constants["OVERLAPS"] = self._overlaps = int(can_overlap_launches())
        self._chooser, self._input_copy = cache(self._new_chooser), Growing()
        self._launches: dict[Hashable, KernelLaunch] = {}
        self._edition = 0  # what was prepared in an earlier one no longer holds
        self._nccl: NcclBackend | None = None
        if self._island.has_network:
            self._nccl = NcclBackend(group, set(found.peers[Transport.NETWORK]), timeout, order=self._order)
            self._network = NetworkStages(self._nccl, self._report, self._fault, self.pace)

    @property
    def nccl(self) -> NcclBackend:
        """The `nccl` backend beside this one. All ranks first ask for it together."""
        self._nccl = self._nccl or NcclBackend(self._group, self._peers, self._timeout, order=self._order)
        self._nccl.connect(self._peers)
        return self._nccl

    def expect(self, schedule: Schedule) -> None:
        if self._island.has_network:
            self._chooser(schedule, PLAIN)

    def run(self, call: Call) -> None:
        self.prepare(call)()

    def prepare(self, call: Call) -> Prepared:
        order, report, edition = self._order, self._report, -1
        enqueue: Prepared

        def run() -> None:
            nonlocal edition, enqueue
            if report[0] or self._closed:
                self.check()
            if order.enter(call):
                with beside_a_capture():
                    captured = self._bound(call, capturing=True)
                return captured()
            if edition != self._edition:
                enqueue, edition = self._bound(call, capturing=False), self._edition
            enqueue()
            return order.leave(call)

        return run

    def run_native(self, call: Call) -> None:
        self.check()
        self.nccl.run_native(call)

    def run_guarded(self, call: Call) -> None:
        self.check()
        self.nccl.run_guarded(call)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        memory = self._registry.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self._edition += 1  # a freed array may have had this address
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def share(self, address: int, size: int) -> Callable[[], None]:
        registry = self._registry
        number = registry.share(address, size)
        self._edition += 1

        def end() -> None:
            registry.forget(number)
            self._edition += 1

        return end

    def emulate(self, topology: Topology, stretch: float) -> None:
        super().emulate(topology, stretch)
        if self._links and stretch:  # the kernels number only their island's ranks
            self._island_routes = self._order.table(self._links.routes(stretch, self._island.ranks))
            self._builder.fields["routes"] = self._island_routes.data.ptr
        self._launches.clear()
        self._edition += 1

    def halt_on_failure(self, end: Callable[[str], None]) -> None:
        def watch() -> None:
            while not (self._report[0] or self._closed):
                time.sleep(LOOK_SECONDS)
            if self._report[launch.HALTS] and (fault := self._fault()):
                end(fault)

        self._report[launch.HALTS] = 1
        threading.Thread(target=watch, name="synth-halt", daemon=True).start()
        if self._nccl:
            self._nccl.halt_on_failure(end)

    def synchronize(self) -> None:
        """The kernels keep the deadline themselves."""
        if self._nccl:
            self._nccl.synchronize()
        start = time.monotonic()
        while not self._order.idle and not self._report[0]:
            if time.monotonic() - start > SPIN_SECONDS:
                time.sleep(NAP_SECONDS)
        self.check()

    def close(self, *, abort: bool) -> None:
        if self._closed:
            return
        orderly = not abort and not self._report[0]
        try:
            if orderly:
                self.synchronize()
                runtime.deviceSynchronize()  # replays of the caller's graphs too
                self._group.exchange(None, "close its communicator", self._timeout)
                self._leave_links()
                for memory in self._memories:
                    memory.leave()
                self._registry.leave()
                self._group.exchange(None, "let go of its peers' memory", self._timeout)
                del self._memories[:], self._registry
        finally:
            if not self._report[0]:
                self._report[launch.HALTS] = 0  # being cut short on purpose is no failure
            self._closed = True
            if self._memories:
                # Peers may still write here, so the memory stays. This rank's own kernels stop waiting.
                runtime.memsetAsync(
                    self._memories[0].own + launch.FAULT_AT, 0xFF, 8, self._order.own_stream.ptr
                )
                _ABANDONED.append(self)
            if self._nccl:
                self._nccl.close(abort=bool(self._memories))

    def check(self) -> None:
        if self._closed:
            raise CommunicationError("the communicator is closed")
        if self._nccl:
            self._nccl.watchdog.check()
        if fault := self._fault():
            raise CommunicationError(fault)

    def _fault(self) -> str | None:
        kind, blamed, finder = self._report[0].to_bytes(8, "little")[:3]
        if kind not in _FAULTS:
            return "a peer has closed its communicator after an error" if kind else None
        ranks = self._island.ranks
        return _FAULTS[kind].format(finder=ranks[finder], blamed=ranks[blamed], timeout=self._timeout)

    def _bound(self, call: Call, *, capturing: bool) -> Prepared:
        """What enqueues the call on its arrays."""
        flow, _, length, dtype, in_place, compute = call.shape
        # What a peer reads or writes in an array would cross the link unpacked.
        arrays = PeerArrays() if compute.wire else self._registry.shared(call)
        if (
            capturing
            and not compute.wire
            and not self._chooser(flow.schedule, compute)[0].is_tiny(length * dtype.itemsize)
        ):
            arrays = self._registry.register(call)
        key = call.shape, call.size, call.op, arrays.name, not call.addresses % 16
        if capturing or (found := self._launches.get(key)) is None:
            found = self._launch(call, arrays)
        if not capturing:
            if len(self._launches) >= CACHED_CALLS:
                self._launches.clear()
            self._launches[key] = found
        # In an alltoall in place, one block would arrive before the one in its place has left.
        copy = (
            self._input_copy.at_least(call.input_bytes)
            if in_place and flow.collective.name == "alltoall"
            else 0
        )
        arguments = found.arguments.copy()
        arguments["input"], arguments["output"] = copy or call.input, call.output
        arguments["given"] = epilogue_arguments(call)
        arguments["spoiling"] = call.output_bytes, *(call.own if in_place else (0, 0))

        def kernel(arguments: Any) -> Prepared:
            return launcher(
                found.kernel, found.blocks, found.threads, arguments, call.stream, bool(self._overlaps)
            )

        start = self._network.staged(call, found, arguments, kernel) if found.messages else kernel(arguments)

        def copy_first() -> None:
            runtime.memcpyAsync(copy, call.input, call.input_bytes, runtime.memcpyDeviceToDevice, call.stream)
            start()

        return copy_first if copy else start

    def _launch(self, call: Call, arrays: PeerArrays) -> KernelLaunch:
        chooser, digest = self._chooser(call.shape.flow.schedule, call.shape.compute)
        reads, writes = self._transports.may_read and arrays.inputs is not None, arrays.outputs is not None
        access = Access(reads, writes, (reads or writes) and arrays.in_place)
        way = chooser.choose(call.shape.block_length * call.shape.dtype.itemsize, access)
        paced = self._links.constants if self._links and self._routes is not None else {}
        return self._builder.build(call, way, arrays, digest, paced)

    def _new_chooser(self, schedule: Schedule, compute: Compute) -> tuple[KernelChooser, str]:
        def least_of_all(mine: int) -> int:
            return int(min(self._group.exchange(mine, "size its messages", self._timeout)))

        return KernelChooser(schedule, compute, self._island, self._room, least_of_all), fingerprint(
            [ScheduleSet((schedule,))]
        )


class FusedBackend(MixedBackend):
    only_peer_memory = True


_ABANDONED: list[MixedBackend] = []


def _agreed_blocks(group: Group, timeout: float, most: int | None, beside_nccl: bool) -> int:
    """Kernels that wait for each other must all be on the GPU at once, also when ranks share one."""
    if most is not None and most < 1:
        raise InputError(f"max_blocks is {most}; give 1 or more")
    device = cupy.cuda.Device()
    gpu = f"{machine(pretended=False)} {device.pci_bus_id}"
    sharing = group.exchange(gpu, "name its GPU", timeout).count(gpu)
    room = min(
        max(1, device.attributes["MultiProcessorCount"] // sharing // (1 + beside_nccl)), launch.MOST_BLOCKS
    )
    wanted = most or (_DEFAULT_BLOCKS if sharing == 1 else room)
    return int(min(group.exchange(min(wanted, room), "count its blocks", timeout)))
