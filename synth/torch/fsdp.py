"""FSDP2's collectives on schedules. It makes a side stream of its own current for each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from synth.torch.direct import Pool
from synth.torch.dispatcher import DispatcherOf
from synth.torch.process_group import SynthGroup


def attach_shards(modules: Sequence[FSDPModule], dispatcher_of: DispatcherOf) -> None:
    for module in modules:
        module.set_custom_all_gather(_AllGather(dispatcher_of))
        module.set_custom_reduce_scatter(_ReduceScatter(dispatcher_of))
        # The allreduce between a hybrid mesh's replicas has no such hook, so it gets another group.
        if parameters := module._get_fsdp_state()._fsdp_param_group:
            mesh: Any = parameters.mesh_info
            replicas = getattr(mesh, "replicate_process_group", None)
            if type(replicas) is dist.ProcessGroup:
                mesh.replicate_process_group = SynthGroup(dispatcher_of(replicas))


class _Carried:
    """One module's collective. From its second call on, the peers reach the unsharded tensor directly."""

    def __init__(self, dispatcher_of: DispatcherOf) -> None:
        self._dispatcher_of = dispatcher_of
        self._pool: Pool | None = None
        self._unsharded: tuple[int, torch.dtype] | None = None

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        # The shard that a reducescatter returns becomes the gradient, and lives too long for the pool.
        if self._pool and (*size, dtype) == self._unsharded and not torch.cuda.is_current_stream_capturing():
            return self._pool.take(size[0], dtype)
        return torch.empty(*size, dtype=dtype, device=device)

    def _call(
        self,
        collective: str,
        group: dist.ProcessGroup,
        send: torch.Tensor,
        recv: torch.Tensor,
        op: Any,
        asynchronous: bool,
        stock: Callable[[], Any],
    ) -> Any:
        unsharded = max(send, recv, key=torch.numel)
        dispatcher = self._dispatcher_of(group)
        work = dispatcher.offer(collective, [([send], [recv])], op, asynchronous=asynchronous)
        selection = work and dispatcher.selection(collective, unsharded)
        self._pool = selection.pool if selection else None
        self._unsharded = unsharded.numel(), unsharded.dtype
        if not work:
            return dispatcher.stock(stock, [send, recv], asynchronous=asynchronous)
        return work if asynchronous else None


class _AllGather(_Carried, DefaultAllGather):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        stock = partial(super().__call__, output_tensor, input_tensor, group, async_op)
        return self._call("allgather", group, input_tensor, output_tensor, dist.ReduceOp.SUM, async_op, stock)


class _ReduceScatter(_Carried, DefaultReduceScatter):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        stock = partial(super().__call__, output_tensor, input_tensor, group, op, async_op)
        return self._call("reducescatter", group, input_tensor, output_tensor, op, async_op, stock)
