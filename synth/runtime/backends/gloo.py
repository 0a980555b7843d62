"""The `torch` backend: host memory, moved by torch.distributed's point-to-point calls over gloo."""

from __future__ import annotations

import ctypes
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from synth.runtime.backends.base import Call, title
from synth.runtime.backends.host import Array, HostBackend, Parcels, halving
from synth.runtime.bootstrap.group import CommunicationError, Group
from synth.runtime.bootstrap.torch import duration
from synth.runtime.lowering.plan import Message

_OPS = {"prod": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}

_DATA, _LABEL, _NEVER_SENT = range(3)  # tags
_LABEL_BYTES = 256
_SEND, _RECEIVE = "send to", "receive from"


class _Posted(NamedTuple):
    duty: str
    peer: int
    memory: Array
    work: Any


class TorchBackend(HostBackend):
    """It has gloo connections of its own, so its messages and its failures stay apart from the job's."""

    native = "gloo"

    def __init__(self, group: Group, peers: set[int], timeout: float, max_blocks: int | None = None) -> None:
        super().__init__(group, peers, timeout)
        self._peers = sorted(peers)
        self._failure: str | None = None
        self._awaited: deque[list[Message]] = deque()  # what the call's later steps receive
        self._early: list[_Posted] = []  # the first of those, already asked for
        self._store = _Addresses(group, timeout)
        try:
            self._gloo: Any = dist.ProcessGroupGloo(self._store, self.rank, self.ranks, duration(timeout))
        except RuntimeError as error:
            raise CommunicationError(
                f"rank {self.rank} cannot connect to the others over gloo ({_gist(error)}); "
                "set GLOO_SOCKET_IFNAME to an interface that they reach"
            ) from None

    def run(self, call: Call) -> None:
        self._compare(call, self._peers, "")
        self._awaited = deque(step.receives for step in self._plan(call.shape).steps if step.receives)
        super().run(call)

    def run_native(self, call: Call) -> None:
        self._compare(call, [rank for rank in range(self.ranks) if rank != self.rank], " by gloo")
        with self._waiting(f"in gloo's own {call.shape.flow.collective.name} for the other ranks"):
            run_native(self._gloo, call)

    def transfer(self, sends: Parcels, receives: Parcels, call: Call, step: int) -> None:
        """gloo holds a message back until the peer has asked for it, so each is asked for a step early."""
        place = f"in step {step} of {call.shape.flow.collective.name}"
        arriving: list[_Posted] = []
        if receives:
            arriving, self._early = self._early or self._post(_RECEIVE, receives, _DATA, place), []
            self._awaited.popleft()
        if self._awaited and not self._early:
            # Their own memory may still be in use.
            spare = [(each.peer, np.empty(each.length, call.shape.dtype)) for each in self._awaited[0]]
            self._early = self._post(_RECEIVE, spare, _DATA, place)
        # The largest message ends the step, so it gets a head start.
        leaving = self._post(_SEND, sorted(sends, key=lambda parcel: -parcel[1].nbytes), _DATA, place)
        self._finish(arriving + leaving, place)
        for (_, memory), arrived in zip(receives, arriving, strict=True):
            if arrived.memory is not memory:
                memory[:] = arrived.memory

    def close(self, *, abort: bool) -> None:
        super().close(abort=abort)
        if self._gloo is not None and not abort and not self._failure:
            # Closing resets the connections, which would discard what a peer has yet to read.
            with suppress(CommunicationError):
                self._swap("close", self._peers, "at the close")
        self._gloo = None

    def versions(self) -> dict[str, str]:
        return super().versions() | {"PyTorch": str(torch.__version__)}

    def _compare(self, call: Call, peers: Sequence[int], how: str) -> None:
        """Once per call, before any data: gloo ends the process if a message is longer than expected."""
        if self._failure:
            raise CommunicationError(self._failure)
        collective = call.shape.flow.collective
        label = f"{title(collective)}{how} ({call.size} bytes of {call.shape.dtype}, {call.work})"
        mine, *others = self._swap(label, peers, f"before step 0 of {collective.name}")
        for peer, theirs in zip(peers, others, strict=True):
            if theirs != mine:
                self._fail(
                    f"rank {self.rank} calls {mine}, but rank {peer} calls {theirs}; "
                    "all must make the same calls"
                )

    def _swap(self, label: str, peers: Sequence[int], place: str) -> list[str]:
        """This rank's label, and then those of `peers`."""
        labels = np.full(1 + len(peers), label.encode()[-_LABEL_BYTES:], f"S{_LABEL_BYTES}")
        mine, *theirs = labels.view(np.uint8).reshape(-1, _LABEL_BYTES)
        posted = self._post(_RECEIVE, list(zip(peers, theirs, strict=True)), _LABEL, place)
        self._finish(posted + self._post(_SEND, [(peer, mine) for peer in peers], _LABEL, place), place)
        return [each.decode(errors="replace") for each in labels.tolist()]

    def _post(self, duty: str, parcels: Parcels, tag: int, place: str) -> list[_Posted]:
        post, posted = self._gloo.send if duty == _SEND else self._gloo.recv, []
        for peer, memory in parcels:
            with self._waiting(f"{place} to {duty} rank {peer}"):
                work = post([torch.from_numpy(memory.view(np.uint8))], peer, tag)
            posted.append(_Posted(duty, peer, memory, work))
        return posted

    def _finish(self, posted: list[_Posted], place: str) -> None:
        for duty, peer, _, work in posted:
            with self._waiting(f"{place} to {duty} rank {peer}"):
                work.wait(duration(self.timeout))

    @contextmanager
    def _waiting(self, where: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if time.monotonic() - start >= self.timeout * 0.99:
                self._fail(
                    f"rank {self.rank} waited {self.timeout:g} s {where}; "
                    "a peer is stuck, or has not made the same call"
                )
            self._fail(f"rank {self.rank} failed {where}; a peer has died or given up ({_gist(error)})")

    def _fail(self, reason: str) -> NoReturn:
        """Hang up, so that the peers fail at once and gloo writes to the caller's arrays no more."""
        self._failure = reason
        for peer in range(self.ranks):
            # gloo has no abort, but closes all its connections when a wait runs out.
            if peer != self.rank:
                with suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1)], peer, _NEVER_SENT).wait(duration(0))
        raise CommunicationError(reason) from None


class _Addresses(dist.Store):
    """Lets gloo meet through any group. Every rank sets its address before it reads those of the others."""

    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__()
        self._group, self._timeout = group, timeout
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._values.update(self._group.exchange([key, value.hex()], "connect over gloo", self._timeout))

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[key])

    def wait(self, keys: Iterable[str], timeout: timedelta | None = None) -> None:
        """All that will ever be set is here already."""


def _gist(error: Exception) -> str:
    """gloo's first sentence, without its place in gloo's source."""
    return re.sub(r"^\[.*?\] *", "", str(error)).split(". ")[0].strip()


def run_native(gloo: Any, call: Call) -> None:
    """gloo's own collective, with the buffers and results of ours. Each wait has the timeout of `gloo`."""
    flow, _, length, dtype, in_place, _ = call.shape
    name, root, kind = flow.collective.name, flow.collective.root, getattr(torch, dtype.name)
    send, recv = _tensor(call.input, call.input_bytes, kind), _tensor(call.output, call.output_bytes, kind)
    op, is_root = _OPS.get(call.op, dist.ReduceOp.SUM), gloo.rank() == root
    averages = call.op == "avg" and flow.collective.reduces
    if averages and kind.is_floating_point:
        send = send * halving(gloo.size())
    match name:
        case "allreduce":
            gloo.allreduce(recv.copy_(send), op).wait()
        case "reducescatter":
            # As gloo does it, but without its second copy.
            gloo.allreduce(total := send.clone(), op).wait()
            recv.copy_(total.split(length)[gloo.rank()])
        case "reduce":
            # gloo overwrites the array on every rank.
            gloo.reduce(recv.copy_(send) if is_root else send.clone(), root, op).wait()
        case "broadcast":
            gloo.broadcast(recv.copy_(send) if is_root else recv, root).wait()
        case "allgather":
            gloo.allgather(list(recv.split(length)), send).wait()
        case "alltoall":
            gloo.alltoall_base(recv, send.clone() if in_place else send, [], []).wait()
        case "gather":
            gloo.gather(list(recv.split(length)) if is_root else [], send, root).wait()
        case "scatter":
            gloo.scatter(recv, list(send.split(length)) if is_root else [], root).wait()
    if averages and kind.is_floating_point:
        recv.div_(gloo.size() * halving(gloo.size()))
    elif averages:
        recv.div_(gloo.size(), rounding_mode="trunc")


def _tensor(address: int, size: int, kind: torch.dtype) -> torch.Tensor:
    if not size:
        return torch.empty(0, dtype=kind, device="cpu")
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=kind)
