"""One rank of the GPU tests: `python -m tests.runtime.gpu_rank BACKEND SCHEDULES FOLDER CHECK...`.

Starting ranks is slow, so one launch runs many checks. Each leaves a file in the folder, empty if it passed.
"""

import itertools
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pytest

from synth import CustomCollective, Halo
from synth.bench.benchmark import BenchmarkJob
from synth.bench.measure import measure
from synth.collective import NAMES
from synth.errors import InputError
from synth.runtime import CommunicationError, Communicator, claim_gpu, run_threads
from synth.runtime.backends.fused import launch
from synth.runtime.backends.nccl.launch import LARGEST_REPLAYED, RING_CALLS
from synth.runtime.backends.shared_memory import PeerMemory
from synth.runtime.bootstrap.launchers import join
from synth.runtime.buffers import DTYPES, OPS
from synth.runtime.startup.tuning import NATIVE
from synth.schedule.file import load_schedule
from synth.schedule.wire import WIRES
from synth.solvers.baselines import baselines
from tests.custom.examples import check_custom_call, random_blocks
from tests.runtime import computing
from tests.runtime.gpu_schedules import path_of
from tests.runtime.gpu_traffic import Traffic, kernels
from tests.runtime.reference import check_call, check_largest_average
from tests.runtime.schedules import chain, one_shot, random_schedule, two_shot
from tests.topologies import switch

PATIENCE = 60
TIMEOUTS = {"fused": 15, "mixed": 40, "nccl": 40}
FLOAT32, BFLOAT16 = DTYPES["float32"], DTYPES["bfloat16"]
MIB = (1 << 20) // FLOAT32.itemsize
FAILURES = Exception, pytest.fail.Exception


class Checks:
    def __init__(self, backend, schedules, folder):
        self.backend, self.folder, self.group = backend, folder, join(PATIENCE)
        self.rank, self.ranks = self.group.rank, self.group.size
        self.total = self.ranks * (self.ranks + 1) // 2
        if backend == "mixed":  # machines of three ranks, the third of which has no peer access
            os.environ.update(
                NCCL_HOSTID=f"machine-{self.rank // 3}", NCCL_P2P_DISABLE=str(self.rank % 3 // 2)
            )
        claim_gpu()
        self.solved = {name: load_schedule(path_of(schedules, self.ranks, name)) for name in NAMES}
        self.collectives = {name: solved.collective for name, solved in self.solved.items()}
        self.communicator, self.failures = self.connect(), []

    def connect(self, schedules=None, **options):
        self.group.exchange(None, "reach the next communicator", PATIENCE)
        options = {"backend": self.backend, "timeout": TIMEOUTS[self.backend]} | options
        return Communicator(schedules or self.solved.values(), **options)

    def run(self, name):
        """After an exception the communicator may be broken, so all ranks go on with a new one."""
        self.failures, broken = [], False
        try:
            self.collective(name) if name in NAMES else getattr(self, name)()
        except FAILURES:
            self.failures.append(traceback.format_exc(limit=-4))
            broken = True
        (self.folder / f"{name}.{self.rank}").write_text("".join(self.failures[:3]))
        verdicts = self.group.exchange([name, broken], "finish the check", PATIENCE)
        assert all(verdict in ([name, False], [name, True]) for verdict in verdicts), (
            "the ranks are out of step"
        )
        if [name, True] in verdicts:
            with suppress(Exception):
                self.communicator.backend.close(abort=True)
            self.communicator = self.connect()

    @contextmanager
    def noting(self):
        """A wrong result is noted and the check goes on, or the other ranks would wait for this one."""
        try:
            yield
        except (AssertionError, pytest.fail.Exception):
            self.failures.append(traceback.format_exc(limit=-1))

    def expect(self, condition, what=""):
        if not condition:
            self.failures.append(f"{traceback.format_stack(limit=2)[0]}{what}\n")

    def call(self, name, count, dtype=FLOAT32, op="sum", *, on=None, **options):
        """`count` is that of the larger array, roughly."""
        collective = self.collectives[name]
        length = -(-count // min(collective.blocks, self.ranks))
        with self.noting():
            check_call(on or self.communicator, collective, length, dtype, op, **options)

    def collective(self, name):
        """On nccl, the later calls of a small size replay a graph, whichever ranks are in place."""
        for count in 0, 1, 5001, MIB + 3, 3 * MIB:
            for seed, in_place in enumerate([False, True, self.rank % 2 == 0]):
                self.call(name, count, in_place=in_place, seed=seed)

    def types(self):
        """With one block, fused tags the data of the small calls only."""
        with self.connect(max_blocks=1) as narrow:
            if self.backend == "fused":
                self.compile_together(narrow)
            for dtype in DTYPES.values():
                for op in OPS:
                    self.call("allreduce", 40_003, dtype, op, on=narrow)
                for count in 799, 39_991:
                    self.call("reducescatter", count, dtype, "avg", on=narrow)
                    self.call("allgather", count, dtype, on=narrow)

    def compile_together(self, communicator):
        """Each rank compiles a share of the kernels, and finds the others in CuPy's cache."""
        with mock.patch("synth.runtime.backends.fused.backend.launcher"):
            for dtype, op in list(itertools.product(DTYPES.values(), OPS))[self.rank :: self.ranks]:
                communicator.allreduce(cupy.empty(40_000, dtype), op=op)

    def bits(self):
        """The GPU rounds exactly as the numpy backend does, subnormal numbers included."""
        random, schedules = np.random.default_rng(0), self.solved["allreduce"]
        for name, scale, op in [("float32", 1e-38, "avg"), ("float16", 1, "sum"), ("bfloat16", 1, "prod")]:
            inputs = (random.standard_normal((self.ranks, 5000)) * scale).astype(DTYPES[name])

            def on_host(group, inputs=inputs, op=op):
                data = inputs[group.rank].copy()
                Communicator(schedules, group).allreduce(data, op=op)
                return data

            data = cupy.array(inputs[self.rank])
            self.communicator.allreduce(data, op=op)
            self.communicator.synchronize()
            self.expect(data.get().tobytes() == run_threads(self.ranks, on_host)[0].tobytes(), name)
        for name, count in itertools.product(["float16", "float32"], [100, 300_001]):
            with self.noting():
                check_largest_average(self.communicator, DTYPES[name], count)

    def epilogues(self):
        """On an irregular schedule, and on two shots, where `fused` has all three of its ways."""

        def into_shared_arrays(communicator):
            arrays = itertools.cycle([communicator.empty(3 * MIB, BFLOAT16) for _ in range(4)])

            def upload(values):
                view = next(arrays)[: values.size].reshape(values.shape)
                view.set(values)
                return view

            return upload

        with self.connect(two_shot(self.ranks)) as regular:
            shared = into_shared_arrays(regular)
            for communicator, shape, upload in [
                (self.communicator, (301, 1001), None),
                (regular, (3, 1024), None),
                (regular, (700, 1024), None),
                (regular, (700, 1024), shared),
            ]:
                with self.noting():
                    computing.check_rms_norm(communicator, shape, BFLOAT16, in_place=True, upload=upload)
            for communicator, upload in (self.communicator, None), (regular, shared):
                with self.noting():
                    computing.check_elementwise(communicator, (MIB + 5,), BFLOAT16, upload=upload)
        # In one shot a rank only reads its peers, and takes leave of them during its last row.
        with self.connect(one_shot(self.ranks)) as reading:
            shared = into_shared_arrays(reading)
            for shape in (12, 4096), (61, 4096):
                with self.noting():
                    computing.check_rms_norm(reading, shape, BFLOAT16, upload=shared)

    def wires(self):
        for seed, (wire, kind) in enumerate(WIRES.items()):
            name = "reducescatter" if seed == 1 else "allreduce"
            schedule = computing.narrow(self.solved[name].schedules[0], wire, seed % 2)
            with self.connect(schedule) as communicator:
                for count in 5, 5, 300_001:
                    with self.noting():
                        computing.check_against_the_host(
                            communicator, schedule, count, DTYPES[kind.data], in_place=self.rank % 2
                        )

    def awkward(self):
        """Sliced random trees with relays, and slots that are sent and written at once."""
        schedules = [
            random_schedule(name, self.ranks, 5, rotating=True) for name in NAMES if name != "allreduce"
        ]
        schedules.append(one_shot(self.ranks).sliced(3))
        with self.connect(schedules, max_blocks=3) as communicator:
            for schedule in schedules:
                for count, in_place in itertools.product([1001, 30_001], [False, True]):
                    with self.noting():
                        check_call(
                            communicator, schedule.collective, count, DTYPES["int32"], in_place=in_place
                        )

    def custom(self):
        """Blocks of all kinds, and a halo exchange between CuPy arrays."""
        blocks, halo = random_blocks(self.ranks, 1), Halo(self.ranks, (8 * self.ranks, 700), periodic=True)
        collectives = CustomCollective("random", self.ranks, blocks), halo
        schedules = [next(iter(baselines(switch(self.ranks), each))) for each in collectives]
        whole = np.arange(8.0 * self.ranks * 700).reshape(-1, 700)
        expected = whole.take(range(8 * self.rank - 1, 8 * self.rank + 9), axis=0, mode="wrap")
        with self.connect(schedules) as communicator:
            for length in 37, 300_001:
                with self.noting():
                    check_custom_call(communicator, "random", blocks, length)
            padded = cupy.array(expected)
            padded[0] = padded[-1] = -1
            halo.exchange(communicator, padded)
            self.expect((padded.get() == expected).all())

    def streams(self):
        """Calls queue behind a kernel that waits for the host, so they cannot have synchronised with it."""
        gate = cupy.cuda.alloc_pinned_memory(8)
        opened = np.frombuffer(gate, np.int64, 1)
        code = """extern "C" __global__ void hold(volatile long long* gate) {
            for (long long start = clock64(); !*gate && clock64() - start < 20000000000LL;) {} }"""
        hold = cupy.RawKernel(code, "hold")
        first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        for count in 100, LARGEST_REPLAYED:
            with first:
                data = cupy.zeros(count, FLOAT32)
                for held in False, True:
                    opened[0] = not held
                    hold((1,), (1,), (gate.ptr,))
                    data.fill(self.rank + 1)
                    self.communicator.allreduce(data)
                    self.communicator.allreduce(data, stream=second)
                    self.expect(not held or not first.done)
                    opened[0] = 1
                    self.communicator.synchronize()
                    self.expect((data.get() == self.total * self.ranks).all())

    def many_arrays(self):
        """More calls than the ring of `nccl` holds, each on its own odd address, and from a new thread."""
        rows = cupy.arange(RING_CALLS + 50, dtype=FLOAT32)[:, None] + cupy.zeros(7, FLOAT32)
        expected, views, device = rows.get() * self.ranks, list(rows), cupy.cuda.Device().id
        self.communicator.allreduce(views[0])
        with ThreadPoolExecutor(1, initializer=cupy.cuda.Device(device).use if device else None) as pool:
            list(pool.map(self.communicator.allreduce, views[1:]))
        self.communicator.synchronize()
        self.expect((rows.get() == expected).all())

    def capture(self):
        for count, make in itertools.product([1000, 2 * MIB + 8], [cupy.empty, self.communicator.empty]):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                send, recv = make((2, count), FLOAT32)
                stream.begin_capture()
                self.communicator.allreduce(send, recv)
                graph = stream.end_capture()
                for turn in range(1, 4):
                    send.fill(turn * (self.rank + 1))
                    graph.launch()
                    self.expect((recv.get() == turn * self.total).all(), count)
                    self.communicator.allreduce(send)
                    self.expect((send.get() == turn * self.total).all(), count)

    def registered(self):
        """Captured calls on ordinary arrays use no receive buffer, also where freed arrays lay."""
        with (
            self.connect(two_shot(self.ranks)) as communicator,
            cupy.cuda.Stream(non_blocking=True) as stream,
        ):
            for turn, (count, in_place) in enumerate(itertools.product([MIB, MIB + 3], [False, True]), 1):
                memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(16 * MIB), 256 * self.rank)
                send, recv = cupy.ndarray((2, count), FLOAT32, memory)
                stream.begin_capture()
                communicator.allreduce(send, recv := send if in_place else recv)
                graph = stream.end_capture()
                send.fill(turn * (self.rank + 1))
                graph.launch()
                self.expect((recv.get() == turn * self.total).all(), turn)
                del graph, memory, send, recv
            data = cupy.full(MIB, self.rank + 1, FLOAT32)
            with communicator.sharing(data):
                communicator.allreduce(data)
            self.expect(not buffers_of(communicator).any())
            communicator.allreduce(data)
            self.expect((data.get() == self.total * self.ranks).all())
            self.expect(buffers_of(communicator).any())

    def private_memory(self):
        """One rank's arrays are of a kind that CUDA IPC cannot share, so all go through the buffers."""
        with cupy.cuda.Stream(non_blocking=True) as stream:
            allocate = cupy.cuda.malloc_async if self.rank == 1 else cupy.cuda.alloc
            data = cupy.ndarray(MIB, FLOAT32, allocate(4 * MIB))
            stream.begin_capture()
            self.communicator.allreduce(data)
            graph = stream.end_capture()
            data.fill(self.rank + 1)
            graph.launch()
            self.expect((data.get() == self.total).all())
            del data

    def wrap(self):
        """Across the wrap of the 16-bit tags, and of the count of calls."""
        for calls in (1 << 16) - 100, (1 << 48) - 100:
            with self.connect() as communicator:
                header = memory_of(communicator).view(cupy.uint64)
                header[: self.ranks], header[32] = calls << 16, calls << 8
                traffic = Traffic(communicator, [self.collectives["allreduce"]], seed=0)
                for _ in range(200):
                    traffic.call()
                self.expect(not (faults := traffic.faults()), faults)

    def native(self):
        for schedules in self.solved.values():
            for found in measure(
                self.communicator, schedules.collective, BenchmarkJob((5000,), "float16", "avg", 1)
            ):
                self.expect(found.right and found.native.nwrong == 0, found)

    def protocols(self):
        def only_dlpack(array):
            return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)

        def only_interface(array):
            return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)

        for wrapped in only_dlpack, only_interface:
            data = cupy.full((5, 7), self.rank + 1, FLOAT32)
            self.communicator.allreduce(wrapped(data[1:]))
            self.expect(data.get().tolist() == [[self.rank + 1] * 7] + [[self.total] * 7] * 4)
        with pytest.raises(InputError, match="is on the host; move it to GPU"):
            self.communicator.allreduce(np.zeros(3))

    def torch(self):
        import torch

        with torch.cuda.device(self.communicator.backend.device), torch.cuda.stream(torch.cuda.Stream()):
            data = torch.full((3, 500), self.rank + 1, dtype=torch.bfloat16, device="cuda")
            self.communicator.allreduce(data)
            self.expect((data == self.total).all())
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.communicator.allreduce(data)
            graph.replay()
            self.expect((data == self.total * self.ranks).all())
            if self.backend == "fused":  # a new size, and an array that is registered during the capture
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    large = torch.full((MIB,), self.rank + 1.0, device="cuda")
                    self.communicator.allreduce(large)
                graph.replay()
                self.expect((large == self.total).all())

    def deadline(self):
        """Rank 0 never calls, so each of the others is stuck where it waits for the one before."""
        communicator = self.connect(chain("broadcast", self.ranks), timeout=8)
        if self.rank:
            communicator.broadcast(data := cupy.zeros(100))
            seen_later = data.copy()
            place = f"in step {self.rank - 1} of broadcast to receive from rank {self.rank - 1}"
            with pytest.raises(CommunicationError, match=f"rank {self.rank} .* {place}"):
                communicator.synchronize()
            cupy.cuda.Device().synchronize()
            self.expect(cupy.isnan(seen_later).all())
        self.group.exchange(None, "notice the stall", PATIENCE)
        communicator.backend.close(abort=True)

    def relay(self):
        """Rank 1 gives up on rank 0 long before rank 2 would on rank 1. It must not pass on old data."""
        communicator = self.connect(chain("broadcast", self.ranks), timeout=[6, 6, 12][self.rank])
        communicator.broadcast(data := cupy.ones(100))
        communicator.synchronize()
        if self.rank:
            communicator.broadcast(data := cupy.ones(101))
            with suppress(CommunicationError):
                communicator.synchronize()
            cupy.cuda.Device().synchronize()
            self.expect(cupy.isnan(data).all())
        self.group.exchange(None, "notice the stall", PATIENCE)
        communicator.backend.close(abort=True)

    def empty(self):
        """Views of `empty` arrays, with and without 16-byte alignment."""
        arrays = itertools.cycle([self.communicator.empty(3 * MIB, FLOAT32) for _ in range(2)])
        for name, (count, start), in_place in itertools.product(
            ["allreduce", "allgather", "reducescatter", "alltoall"],
            [(1001, 0), (2 * MIB, 64), (MIB + 77, 3)],
            [False, True],
        ):

            def upload(values, start=start):
                view = next(arrays)[start : start + len(values)]
                view.set(values)
                return view

            self.call(name, count, in_place=in_place, seed=start + in_place, upload=upload)

    def back_to_back(self):
        traffic = Traffic(self.communicator, self.collectives.values(), seed=0)
        for _ in range(10_000):
            traffic.call()
        faults = traffic.faults()
        self.expect(not faults, faults)

    def side_by_side(self):
        """Two communicators on two streams, while a third stream multiplies matrices."""
        streams, n = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], 512
        matrix, square = cupy.ones((n, n), FLOAT32), cupy.zeros((n, n), FLOAT32)
        with self.connect(max_blocks=4) as first, self.connect(max_blocks=2) as second:
            self.expect((first.backend.blocks, second.backend.blocks) == (4, 2))
            both = [
                Traffic(each, self.collectives.values(), seed) for seed, each in enumerate([first, second])
            ]
            for _ in range(200):
                kernels()["multiply"]((n,), (n,), (matrix, square, n), stream=streams[2])
                for traffic, stream in zip(both, streams, strict=False):
                    with stream:
                        traffic.call()
            faults = [traffic.faults() for traffic in both]
        self.expect(not any(faults), faults)
        self.expect((square.get() == n).all())

    def missing(self):
        with self.doomed() as communicator:
            if self.rank != 1:
                with self.noting(), pytest.raises(CommunicationError, match="rank 1 never began the call"):
                    finish_allreduce(communicator, 1000)

    def other_size(self):
        """Rank 1 may be the one that notices, and then names itself as the other party."""
        named = r"rank 1 made another call|made another call.*rank 1"
        for count in 1000, 3 * MIB:
            with self.doomed() as communicator, self.noting(), pytest.raises(CommunicationError, match=named):
                finish_allreduce(communicator, count + 512 * (self.rank == 1))

    @contextmanager
    def doomed(self, schedule=None, timeout=2):
        """A communicator with a short timeout. After its failure, no kernel may be left on the GPU."""
        communicator = self.connect(schedule or one_shot(self.ranks), timeout=timeout)
        yield communicator
        cupy.cuda.Device().synchronize()
        self.group.exchange(None, "notice the failure", PATIENCE)
        communicator.backend.close(abort=True)

    def auto(self):
        with self.connect(backend=None) as communicator:
            self.expect(communicator.backend_name == "fused")
            self.call("allreduce", 1001, on=communicator)
        with mock.patch("socket.gethostname", return_value=f"machine-{self.rank}"):
            with self.connect(backend=None) as communicator:
                self.expect(communicator.backend_name == "mixed")
                self.call("allreduce", 1001, on=communicator)
            with self.noting(), pytest.raises(InputError, match="several machines"):
                self.connect()

    def vanishing(self):
        """What rank 1 writes to its peers goes nowhere, as behind an IOMMU."""
        nowhere, opened = cupy.cuda.Memory(1 << 12), PeerMemory._open

        def open_elsewhere(memory, handle):
            return nowhere.ptr if self.rank == 1 else opened(memory, handle)

        closing = mock.patch.object(PeerMemory, "_close") if self.rank == 1 else nullcontext()
        with mock.patch.object(PeerMemory, "_open", open_elsewhere), closing:
            start, communicator = time.monotonic(), self.connect(two_shot(self.ranks), backend=None)
        with communicator:
            self.expect(time.monotonic() - start < TIMEOUTS["fused"])
            self.expect(
                "2 pairs of ranks through host memory (writes to a peer vanish)"
                in communicator.backend.transports
            )
            for count in 100, MIB:
                self.call("allreduce", count, on=communicator)

    def transports(self):
        """All three carry a call, and NCCL carries nothing within a machine."""
        module = sys.modules["synth.runtime.backends.nccl.backend"]
        with (
            mock.patch.object(module, "exchange", side_effect=module.exchange) as exchange,
            self.connect(two_shot(self.ranks)) as communicator,
        ):
            self.call("allreduce", 3 * MIB, on=communicator)
            said = communicator.backend.transports
        peers = {
            message[0] for call in exchange.call_args_list for side in call.args[1:3] for message in side
        }
        self.expect(peers == {rank for rank in range(self.ranks) if rank // 3 != self.rank // 3}, peers)
        self.expect(all(name in said for name in ("peer memory", "host memory", "NCCL (several")), said)

    def beside_pytorch(self):
        """Our calls and those of PyTorch's own NCCL are in flight together."""
        import torch
        import torch.distributed as dist

        dist.init_process_group("nccl", f"file://{self.folder}/store", world_size=self.ranks, rank=self.rank)
        with torch.cuda.device(self.communicator.backend.device):
            for turn in range(10):
                ours, theirs = torch.full((2, 3 * MIB), float(turn * (self.rank + 1)), device="cuda")
                work = dist.all_reduce(theirs, async_op=True)
                self.communicator.allreduce(ours)
                work.wait()
                self.expect(((ours == turn * self.total) & (theirs == ours)).all())
        dist.destroy_process_group()

    def lost(self):
        """Rank 1 never calls, or calls with another size. No rank of any machine may end with a sum."""
        for count in None, 1512:
            with self.doomed(two_shot(self.ranks), 3) as communicator:
                if self.rank != 1 or count:
                    named = "." if self.rank > 2 else "another call" if count else "rank 1 never began"
                    with self.noting(), pytest.raises(CommunicationError, match=named):
                        finish_allreduce(communicator, count if self.rank == 1 else 1000)

    def tune(self):
        """Whichever candidates win here, all of them must be right, and in any mixture."""
        path, sizes = self.folder / "tuning.json", [12 << 10, 384 << 10]
        times = self.communicator.tune(path, sizes=sizes)
        self.expect(self.communicator.tune(path, sizes=sizes) == times, "the file was not loaded")
        candidates = sorted(times["allreduce"][sizes[0]])
        self.expect({choice.backend for choice in candidates} == {self.backend, "nccl", NATIVE.backend})
        for name in NAMES:
            self.call(name, 20_000)
        rigged = {4096 << 2 * place: {choice: 1.0} for place, choice in enumerate(candidates)}
        self.communicator._adopt(dict.fromkeys(times, rigged))
        for name, size in itertools.product(NAMES, rigged):
            self.call(name, size // FLOAT32.itemsize, in_place=self.rank % 2 == 0)
        data = cupy.ones(max(rigged) // FLOAT32.itemsize, FLOAT32)
        for size in [*rigged] * 3:
            self.communicator.allreduce(data[: size // FLOAT32.itemsize])
        self.communicator.synchronize()
        self.expect(data.get()[0] == self.ranks ** (3 * len(rigged)))


def memory_of(communicator):
    memory = communicator.backend._memories[0].memory
    return cupy.ndarray(memory.size, cupy.uint8, cupy.cuda.MemoryPointer(memory, 0))


def buffers_of(communicator):
    return memory_of(communicator)[launch.HEADER_BYTES + 4 * launch.WORD_BYTES :]


def finish_allreduce(communicator, count):
    data = cupy.zeros(count, FLOAT32)
    communicator.allreduce(data)
    communicator.synchronize()


def main(backend, schedules, folder, *names):
    checks = Checks(backend, Path(schedules), Path(folder))
    for name in names:
        checks.run(name)
    checks.communicator.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
