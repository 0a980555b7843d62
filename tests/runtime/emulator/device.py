"""A stand-in for CuPy whose GPU is host memory, and whose kernels run on warps.cpp."""

import ctypes
import itertools
import mmap
import os
import queue
import re
import struct
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from synth.runtime.backends.fused import launch

HERE = Path(__file__).parent
_COMPILING = threading.Lock()
SIDE_STREAM = 9
_allocations = []  # none is freed, so that no address has two histories
stream = threading.local()
"""A thread's `rank` and `machine`. While its `graph` is a list, launches are captured into that."""
dropped = set()
"""The ranks whose GPU memory takes no writes from peers."""
through_nccl = set()
"""The pairs between which NCCL has moved anything."""


class Memory:
    def __init__(self, size):
        self.size, self.bytes = size, np.zeros(size + 16, np.uint8)
        self.bytes = self.bytes[-self.bytes.ctypes.data % 16 :][:size]
        self.ptr, self.rank = self.bytes.ctypes.data, getattr(stream, "rank", None)
        _allocations.append(self)


def allocation(address):
    return next((each for each in reversed(_allocations) if each.ptr <= address < each.ptr + each.size), None)


class Array(np.ndarray):
    """`describe` takes it for CuPy's."""

    __module__ = "cupy"
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data, device_id=0))
    ptr = property(lambda self: self.ctypes.data)
    get = np.ndarray.copy


def array(values):
    copy = Memory(values.nbytes).bytes.view(values.dtype).reshape(values.shape).view(Array)
    copy[...] = values
    return copy


def _library(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-fno-strict-aliasing", "-w", "-shared", "-fPIC", f"-I{HERE}", *flags
        subprocess.run(
            ["g++", *flags, "-o", f"{folder}/it.so", "-xc++", "-"], input=source, text=True, check=True
        )
        return ctypes.CDLL(f"{folder}/it.so", ctypes.RTLD_GLOBAL if "-O2" in flags else ctypes.RTLD_LOCAL)


@cache
def gpu():
    return _library((HERE / "warps.cpp").read_text(), "-O2")


def races():
    return ctypes.c_long.in_dll(gpu(), "races")


@cache
def _compiled(source):
    for name in "system.cuh", "clock.cuh":
        source = source.replace(
            resources.files("synth.runtime.backends.kernels").joinpath(name).read_text(), ""
        )
    for name, sign in {"add": "+", "mul": "*", "div": "/"}.items():
        source = re.sub(rf'asm\("{name}\.rn\.f32.*?\(b\)\);', f"a {sign}= b;", source)
    source = re.sub(r'asm\("set\.lt.*?\(b\)\);', "result = a < b;", source)
    gpu()
    return _library(
        f'#include "warps.h"\n{source}extern "C" void entry(Call* call) {{ fused(*call); }}'
    ).entry


class RawKernel:
    def __init__(self, source, name, options):
        self.source = source

    def compile(self):
        with _COMPILING:
            self.kernel = SimpleNamespace(ptr=ctypes.cast(_compiled(self.source), ctypes.c_void_p).value)


def launch_kernel(config, function, parameters, _extra):
    blocks, _, _, threads = struct.unpack_from("4I", config)
    entry = ctypes.CFUNCTYPE(None)(function.value)
    call = np.frombuffer(ctypes.string_at(parameters[0], launch.CALL.itemsize), launch.CALL)
    rank = stream.rank

    def use_arrays():
        """As the kernels before and after may."""
        for memory in filter(None, (allocation(call[side][0]) for side in ("input", "output"))):
            gpu().overwrite(rank, ctypes.c_uint64(memory.ptr), ctypes.c_uint64(memory.size))

    def run():
        stage = call["stage"][0]
        if not stage["first_beat"]:
            use_arrays()
        gpu().launch(entry, rank, blocks, threads, ctypes.c_void_p(call.ctypes.data))
        if stage["is_last"] or not stage["end_beat"]:
            use_arrays()

    _enqueue(run)


def _enqueue(work):
    if getattr(stream, "graph", None) is None:
        work()
    else:
        stream.graph.append(work)


def _attribute(value, which, address):
    """An allocation's start serves as its number too, and for "can be shared"."""
    value._obj.value = getattr(allocation(address.value), "ptr", 0)


class Nccl:
    """Sends and receives between threads.

    On a side stream, even ranks run a group at once, and odd ranks only when another stream waits for it: the
    two extremes that a GPU may choose.
    """

    _wires = defaultdict(queue.Queue)  # noqa: RUF012
    check_async_error = destroy = staticmethod(lambda: None)

    def __init__(self, size, token, rank):
        self.token, self.rank, self.aborted = token, rank, False

    def abort(self):
        self.aborted = True

    def send(self, address, size, _type, peer, on):
        def work():
            through_nccl.add((self.rank, peer))
            if not self.aborted:
                self._wires[self.token, self.rank, peer].put(ctypes.string_at(address, size))

        self._enqueue(work, on)

    def recv(self, address, size, _type, peer, on):
        def work():
            while not self.aborted:
                with suppress(queue.Empty):
                    data = self._wires[self.token, peer, self.rank].get(timeout=0.05)
                    assert len(data) == size
                    return ctypes.memmove(address, data, size)
            return None

        self._enqueue(work, on)

    def _enqueue(self, work, on):
        _enqueue(lambda: _later().append(work) if on == SIDE_STREAM and self.rank % 2 else work())


def _later():
    return vars(stream).setdefault("later", [])


def _record(event, on):
    _enqueue(lambda: _later().append(event) if on == SIDE_STREAM else None)


def _wait(_on, event):
    def catch_up():
        while event in _later():
            if callable(work := _later().pop(0)):
                work()

    _enqueue(catch_up)


def _store(address):
    if allocation(address) is None or allocation(address).rank not in dropped:
        ctypes.c_uint64.from_address(address).value = 1


def _map_once(file, size, mapped={}, real=mmap.mmap):  # noqa: B006
    """Races are found by address, so all threads must see host memory at the same one."""
    return mapped.setdefault(os.readlink(f"/proc/self/fd/{file}"), real(file, size))


def install():
    """For the rest of this process. A launch returns when it is done."""
    cupy, numbers = mock.MagicMock(array=array, RawKernel=RawKernel), itertools.count(100)
    cupy.ndarray = lambda shape, dtype, memory: memory.bytes.view(dtype).reshape(shape).view(Array)
    cuda = cupy.cuda
    cuda.Memory, cuda.MemoryPointer, cuda.nvtx = Memory, lambda memory, offset: memory, None
    cuda.alloc_pinned_memory = lambda size: array(np.zeros(size, np.uint8))
    cuda.get_current_stream = lambda: SimpleNamespace(ptr=7)
    cuda.Stream = lambda non_blocking, priority=0: mock.MagicMock(ptr=SIDE_STREAM if priority else 8)
    cuda.Event = lambda disable_timing: SimpleNamespace(ptr=next(numbers), done=True)
    cuda.nccl.configure_mock(
        NcclCommunicator=Nccl, NcclError=RuntimeError, get_unique_id=lambda: os.urandom(8)
    )
    attributes = {"MultiProcessorCount": 132}
    card = SimpleNamespace(compute_capability="90", pci_bus_id="0000:3b:00.0", attributes=attributes)
    cuda.Device = lambda *_: card
    cuda.runtime.configure_mock(
        CUDARuntimeError=RuntimeError,
        streamIsCapturing=lambda _: getattr(stream, "graph", None) is not None,
        eventRecord=_record,
        streamWaitEvent=_wait,
        getDevice=lambda: 0,
        driverGetVersion=lambda: 13000,
        getDeviceCount=lambda: 1,
        memsetAsync=lambda at, value, size, _: ctypes.memset(at, value, size),
        memcpyAsync=lambda to, source, size, kind, _: _enqueue(lambda: ctypes.memmove(to, source, size)),
        pointerGetAttributes=lambda address: SimpleNamespace(devicePointer=address),
        ipcGetMemHandle=lambda address: address.to_bytes(8),
        ipcOpenMemHandle=int.from_bytes,
    )
    sys.modules.update({"cupy": cupy, "cupy.cuda": cuda})
    # The ranks are threads, which the backend would refuse.
    stand_ins = {"_process": numbers.__next__, "_store": _store, "machine": lambda: stream.machine}
    mock.patch.multiple("synth.runtime.backends.fused.transports", **stand_ins).start()
    mock.patch("synth.runtime.backends.shared_memory.mmap", mmap=_map_once).start()
    library = mock.Mock(cuLaunchKernelEx=launch_kernel, cuPointerGetAttribute=_attribute)
    mock.patch("synth.runtime.backends.driver._library", return_value=library).start()
    launch.WARPS_PER_BLOCK, launch.WORD_BYTES, launch.USHERED_WARPS = 2, 128 << 10, 1
