"""The `mpi` backend: host memory, moved by MPI's point-to-point calls."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mpi4py
import numpy as np
from mpi4py import MPI

from synth.runtime.backends.base import Call, title
from synth.runtime.backends.host import HostBackend, Parcels, average, halving, view
from synth.runtime.bootstrap.group import Group
from synth.runtime.bootstrap.mpi import DATA_TAGS, LABEL_TAG, Channel, MpiGroup, Pending, in_world
from synth.runtime.buffers import DType

_OPS = {
    "sum": (MPI.SUM, np.add),
    "avg": (MPI.SUM, np.add),
    "prod": (MPI.PROD, np.multiply),
    "min": (MPI.MIN, np.minimum),
    "max": (MPI.MAX, np.maximum),
}
_HALF = 2  # bytes; MPI has no such floats, so they travel as integers

_LABEL_BYTES = 160


class MpiBackend(HostBackend):
    """Beside each message goes a label of its call and step, which the receiver compares with its own."""

    native = "MPI"

    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        super().__init__(group, peers, timeout)
        comm = group.comm if isinstance(group, MpiGroup) else in_world(group, timeout)
        self._channel = Channel(comm, "to connect", timeout, spins=True)
        if not isinstance(group, MpiGroup):
            comm.Free()

    def transfer(self, sends: Parcels, receives: Parcels, call: Call, step: int) -> None:
        if sends or receives:
            self._move(sends, receives, call, f"step {step} of")

    def run_native(self, call: Call) -> None:
        start, finish = _own_collective(self._channel.comm, call)
        # MPI's collectives trust their arguments. Whoever gets through these rounds agrees with all ranks.
        nothing, stage = np.empty(0, np.uint8), "MPI's own"
        for power in range((self.ranks - 1).bit_length()):
            ahead, behind = ((self.rank + (sign << power)) % self.ranks for sign in (1, -1))
            self._move([(ahead, nothing)], [(behind, nothing)], call, stage)
        with self._channel.posting(f"in {_described(call, stage)}", self.timeout) as pending:
            pending.append(Pending(start(), then=finish))

    def close(self, *, abort: bool) -> None:
        if abort and not MPI.Is_finalized():
            self._channel.leave(f"rank {self.rank} has closed its communicator after an error")
        self._channel.close()
        super().close(abort=abort)

    def versions(self) -> dict[str, str]:
        name, release = MPI.get_vendor()
        return super().versions() | {name: ".".join(map(str, release)), "mpi4py": mpi4py.__version__}

    def _move(self, sends: Parcels, receives: Parcels, call: Call, stage: str) -> None:
        channel, mine = self._channel, _described(call, stage)
        label = mine.encode()[-_LABEL_BYTES:].ljust(_LABEL_BYTES)
        # Under a tag that follows from the label, the data of another call does not land in these arrays.
        tag = DATA_TAGS[zlib.crc32(label) % len(DATA_TAGS)]

        def compare(peer: int, theirs: bytearray) -> None:
            if theirs != label:
                other = theirs.decode(errors="replace").rstrip()
                channel.fail(
                    f"rank {self.rank} is in {mine}, but rank {peer} in {other}; all must make the same calls"
                )

        with channel.posting(f"in {mine}", self.timeout) as pending:
            for peer, memory in receives:
                (arrival,) = channel.receive(theirs := bytearray(_LABEL_BYTES), peer, LABEL_TAG)
                pending.append(arrival._replace(then=partial(compare, peer, theirs)))
                pending += channel.receive(memory.view(np.uint8), peer, tag)
            for peer, memory in sends:
                pending += channel.send(label, peer, LABEL_TAG)
                pending += channel.send(memory.view(np.uint8), peer, tag)


def _described(call: Call, stage: str) -> str:
    name, dtype = title(call.shape.flow.collective), _type_name(call.shape.dtype)
    return f"{stage} {name} ({call.size} bytes of {dtype}, {call.work})"


_type_name = cache(str)  # NumPy takes microseconds to name a type


def _own_collective(comm: MPI.Intracomm, call: Call) -> tuple[Callable[[], MPI.Request], Callable[[], None]]:
    """What starts MPI's own collective, non-blocking for the deadline's sake, and what finishes it."""
    collective, dtype = call.shape.flow.collective, call.shape.dtype
    source, target = (
        view(address, size, dtype)
        for address, size in ((call.input, call.input_bytes), (call.output, call.output_bytes))
    )
    root, half = collective.root or 0, dtype.itemsize == _HALF
    wire, op = (np.dtype(np.uint16), _half_op(dtype, call.op)) if half else (dtype, _OPS[call.op][0])
    averages = call.op == "avg" and collective.reduces
    scales = averages and dtype.kind not in "iu"

    def start() -> MPI.Request:
        recv: Any = target.view(wire)
        if collective.name == "broadcast":
            if len(source) and not call.shape.in_place:
                target[:] = source
            return comm.Ibcast(recv, root)
        if collective.name == "allreduce" and call.shape.in_place and not scales:
            return comm.Iallreduce(MPI.IN_PLACE, recv, op)
        # A copy of the input spares the other ranks from having to be in place too.
        send = source.copy() if call.shape.in_place or scales else source
        if scales:
            send *= dtype.type(halving(collective.ranks))
        methods: dict[str, Callable[..., MPI.Request]] = {
            "allreduce": partial(comm.Iallreduce, op=op),
            "reducescatter": partial(comm.Ireduce_scatter_block, op=op),
            "reduce": partial(comm.Ireduce, op=op, root=root),
            "allgather": comm.Iallgather,
            "alltoall": comm.Ialltoall,
            "scatter": partial(comm.Iscatter, root=root),
            "gather": partial(comm.Igather, root=root),
        }
        return methods[collective.name](send.view(wire), recv)

    def finish() -> None:
        if averages:
            target[:] = average(target.astype(np.float32) if half else target, collective.ranks)

    return start, finish


@cache
def _half_op(dtype: DType, op: str) -> MPI.Op:
    def combine(operand: Any, result: Any, _: MPI.Datatype) -> None:
        into = np.frombuffer(result, dtype)
        with np.errstate(all="ignore"):
            _OPS[op][1](np.frombuffer(operand, dtype), into, out=into)

    return MPI.Op.Create(combine, commute=True)
