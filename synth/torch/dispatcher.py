"""Running a process group's collectives on schedules where that is possible and pays, and counting them."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from synth.errors import InputError, SynthError
from synth.runtime.buffers import DTYPES
from synth.runtime.communicator import Communicator
from synth.runtime.epilogues import Epilogue
from synth.torch.order import HostOrder, StreamOrder, Tensors
from synth.torch.selection import Members, Selection, current, select
from synth.torch.settings import REDUCING, TorchSettings, failures_end_the_process

Part: TypeAlias = tuple[Tensors, Tensors]
"""The input and the output of one collective: each a tensor, or one of equal size for every rank."""

_OPS: dict[Any, str] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.PRODUCT: "prod",
}
_TYPES = {getattr(torch, name) for name in DTYPES}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LEAVING_SECONDS = 2.0
_WORTH_A_SET_UP = 64 << 10


@dataclass
class Traffic:
    """The calls of one collective that schedules carried, and those left to NCCL or gloo.

    The bytes of a call are those of its input or its output, whichever is larger.
    """

    scheduled_calls: int = 0
    scheduled_bytes: int = 0
    stock_calls: int = 0
    stock_bytes: int = 0


_totals: dict[str, Traffic] = {}


def traffic(*, reset: bool = False) -> dict[str, Traffic]:
    """This rank's traffic by collective, since the start or the last `reset`."""
    totals = {collective: replace(total) for collective, total in _totals.items()}
    if reset:
        _totals.clear()
    return totals


def count(collective: str, size: int, *, scheduled: bool) -> None:
    total = _totals.get(collective) or _totals.setdefault(collective, Traffic())
    if scheduled:
        total.scheduled_calls += 1
        total.scheduled_bytes += size
    else:
        total.stock_calls += 1
        total.stock_bytes += size


class Dispatcher:
    """Each collective has a communicator of its own, set up by its first call.

    Without `one_order`, the caller orders its calls itself, so only those that go through NCCL take turns.
    """

    def __init__(self, members: Members, settings: TorchSettings, *, one_order: bool) -> None:
        self.members, self.settings, self._one_order = members, settings, one_order
        self._orders: dict[str, StreamOrder] = {}
        self._selections: dict[tuple[str, bool], Selection | None] = {}
        self.host_order = HostOrder()
        self.stream_order: StreamOrder | None = None  # NCCL's, once a schedule shares it
        _open.append(self)

    def selection(self, collective: str, like: torch.Tensor, *, sets_up: bool = True) -> Selection | None:
        if not ((on_gpu := like.is_cuda) or like.is_cpu):
            return None
        if (key := (collective, on_gpu)) not in self._selections:
            if self.members.size == 1 or not sets_up or (on_gpu and torch.cuda.is_current_stream_capturing()):
                return None
            self._selections[key] = found = select(collective, like.device, self.members, self.settings)
            if found and on_gpu:
                if self._one_order or found.uses_nccl:
                    self.stream_order = self.stream_order or StreamOrder(like.device, self._check)
                    self._orders[collective] = self.stream_order
                else:
                    self._orders[collective] = StreamOrder(like.device, self._check)
                if failures_end_the_process():
                    found.communicator.backend.halt_on_failure(_end_the_process)
        return self._selections[key]

    def offer(
        self, collective: str, parts: Sequence[Part], op: Any = dist.ReduceOp.SUM, *, asynchronous: bool
    ) -> dist.Work | None:
        """Start the call on a schedule, or return None to leave all of it to the caller.

        Only what is the same on all ranks decides. Unless `asynchronous`, there is no need to wait.
        """
        sends: list[torch.Tensor] = []
        recvs: list[torch.Tensor] = []
        sizes = []
        for send, recv in parts:
            sends += send
            recvs += recv
            sizes.append(size_of(recv) if send is recv else max(size_of(send), size_of(recv)))
        name, selection = _OPS.get(getattr(op, "op", op)), None
        if name and all(map(is_plain, sends + recvs)):
            # PyTorch itself gathers short lists, which should not cost a job a synthesis.
            sets_up = (
                self.settings.forces(collective) or len(sends) == len(recvs) or sum(sizes) >= _WORTH_A_SET_UP
            )
            selection = self.selection(collective, sends[0], sets_up=sets_up)
        if not (name and selection and all(map(selection.takes, sizes))):
            self.leave(collective, sends, sum(sizes))
            return None
        count(collective, sum(sizes), scheduled=True)
        order = self._orders[collective] if sends[0].is_cuda else self.host_order
        return order.ours(
            partial(_run, selection.communicator, collective, parts, name), sends, recvs, asynchronous
        )

    def allreduce(
        self, send: torch.Tensor, recv: torch.Tensor, op: str, epilogue: Epilogue | None = None
    ) -> None:
        """On the schedule, whatever the size."""
        selection = self.selection("allreduce", send)
        assert selection
        count("allreduce", size_of([send]), scheduled=True)
        call = partial(selection.communicator.allreduce, send, recv, op=op, epilogue=epilogue)
        (self._orders["allreduce"] if send.is_cuda else self.host_order).ours(call, [send], [recv], False)

    def leave(self, collective: str, tensors: Tensors, size: int) -> None:
        """Count a call that goes to NCCL or gloo, unless that would break the one order of summation."""
        is_sum = collective in REDUCING and any(tensor.is_floating_point() for tensor in tensors)
        if self.settings.invariant and is_sum and self.members.size > 1:
            raise InputError(
                f"no invariant schedule can carry this {collective}; use an allreduce or a reducescatter, "
                "with dense tensors of equal sizes and a "
                "built-in operator, and make the first call outside a CUDA graph"
            )
        count(collective, size, scheduled=False)

    def stock(self, call: Callable[[], Any], tensors: Tensors, *, asynchronous: bool) -> Any:
        """Make a call of NCCL or gloo in its turn."""
        order = self.stream_order if tensors and tensors[0].is_cuda else self.host_order
        return order.stock(call, tensors, asynchronous) if order else call()

    def catch_up(self) -> None:
        """Make the current stream wait for all earlier calls."""
        if self.stream_order:
            self.stream_order.stock(lambda: None, [], False)

    def _check(self) -> None:
        for selection in filter(None, self._selections.values()):
            selection.communicator.backend.check()

    def close(self, *, abort: bool = False) -> None:
        """It waits only briefly for the other ranks, which may be busy for long, or waiting for this one."""
        if self not in _open:
            return
        _open.remove(self)
        selections = [selection for selection in self._selections.values() if selection]
        self._selections.clear()
        abort = abort or sys.exception() is not None or hasattr(sys, "last_value")
        self.host_order.close(abort=abort)
        if selections and not abort:
            try:
                for selection in selections:
                    selection.communicator.synchronize()
                abort = not self.members.leave_together(_LEAVING_SECONDS)
            except SynthError as error:
                logging.getLogger("synth").error(error)
                abort = True
        for selection in selections:
            # All calls are over. At exit, Python may refuse the thread that closes NCCL.
            with suppress(SynthError, RuntimeError), current(selection.device):
                selection.communicator.backend.close(abort=abort)


DispatcherOf: TypeAlias = Callable[[dist.ProcessGroup], Dispatcher]
_open: list[Dispatcher] = []


@atexit.register
def _close_all() -> None:
    for dispatcher in list(_open):
        dispatcher.close()


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype in _TYPES and tensor.layout == torch.strided


def size_of(tensors: Tensors) -> int:
    return sum([tensor.numel() * tensor.element_size() for tensor in tensors])


def _run(communicator: Communicator, collective: str, parts: Sequence[Part], op: str) -> None:
    for send, recv in parts:
        if _is_dense(send) and (recv is send or _is_dense(recv)):
            communicator.run(collective, send[0], recv[0], op=op)
            continue
        # The layout may differ between ranks, so it must not decide who carries the call.
        with torch.inference_mode():
            result = recv[0].new_empty(len(recv), recv[0].numel())
            communicator.run(collective, torch.cat([each.reshape(-1) for each in send]), result, op=op)
            for tensor, values in zip(recv, result, strict=True):
                tensor.copy_(values.view_as(tensor))


def _is_dense(tensors: Tensors) -> bool:
    return len(tensors) == 1 and tensors[0].is_contiguous() and not tensors[0].is_neg()


def _end_the_process(reason: str) -> None:
    print(
        f"synth: {reason}. Ending the process, so that no later work uses the data of the failed call; "
        "TORCH_NCCL_ASYNC_ERROR_HANDLING decides this, as it does for NCCL",
        file=sys.stderr,
        flush=True,
    )
    os.abort()
