"""NCCL's own collectives, on ordinary arrays and on registered windows, which CuPy does not wrap."""

import ctypes
import subprocess
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import cupy

from synth.runtime.bootstrap.launchers import join
from synth.runtime.buffers import describe

_SUM, _ROOT, _SYMMETRIC = 0, 0, 1
_TYPES = {4: 7, 2: 9}  # by their size: float32 and bfloat16
_CALLS = {
    "allreduce": ("ncclAllReduce", _SUM),
    "allgather": ("ncclAllGather",),
    "reducescatter": ("ncclReduceScatter", _SUM),
    "alltoall": ("ncclAlltoAll",),
    "broadcast": ("ncclBroadcast", _ROOT),
    "reduce": ("ncclReduce", _SUM, _ROOT),
    "scatter": ("ncclScatter", _ROOT),
    "gather": ("ncclGather", _ROOT),
}


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def deny_peer_access():
    """Before NCCL's first use. NCCL_P2P_DISABLE spares ranks on one GPU, so this sets its variable inside."""
    path = next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnccl" in line
    )
    symbols = (line.split() for line in subprocess.check_output(["nm", path], text=True).splitlines())
    at = {symbol[2]: int(symbol[0], 16) for symbol in symbols if len(symbol) == 3}
    base = ctypes.cast(ctypes.CDLL(path).ncclGetVersion, c_void_p).value - at["ncclGetVersion"]
    ctypes.c_int.from_address(base + at["_ZL20ncclTopoUserP2pLevel"]).value = -3


class StockNccl:
    def __init__(self):
        group, token = join(), _UniqueId()
        self._library, self._comm = ctypes.CDLL("libnccl.so.2"), c_void_p()
        if group.rank == 0:
            self._checked("ncclGetUniqueId", byref(token))
        token.bytes[:] = group.exchange(list(token.bytes), "start NCCL", 60)[0]
        self._checked("ncclCommInitRank", byref(self._comm), group.size, token, group.rank)

    def window(self, length):
        """An array of float32 on which NCCL may use its symmetric kernels."""
        address, size = c_void_p(), c_size_t(4 * length)
        self._checked("ncclMemAlloc", byref(address), size)
        self._checked("ncclCommWindowRegister", self._comm, address, size, byref(c_void_p()), _SYMMETRIC)
        memory = cupy.cuda.UnownedMemory(address.value, size.value, self, cupy.cuda.Device().id)
        return cupy.ndarray(length, cupy.float32, cupy.cuda.MemoryPointer(memory, 0))

    def run(self, collective, send, recv, length):
        """`length` is that of a block."""
        name, *more = _CALLS[collective]
        arrays, stream = (
            (c_void_p(describe(each, 0).address) for each in (send, recv)),
            cupy.cuda.get_current_stream(),
        )
        self._checked(
            name, *arrays, c_size_t(length), _TYPES[send.itemsize], *more, self._comm, c_void_p(stream.ptr)
        )

    def close(self):
        cupy.cuda.Device().synchronize()
        join().exchange(None, "finish with NCCL", 60)
        self._checked("ncclCommDestroy", self._comm)

    def _checked(self, name, *arguments):
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with code {code}; NCCL_DEBUG=WARN says why")
