"""One call that puts the collectives of a DDP or FSDP2 model on schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, get_type_hints

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from synth.errors import InputError
from synth.files import PathLike
from synth.runtime.communicator import Source
from synth.topology.graph import Topology
from synth.torch.adasum import adasum
from synth.torch.direct import SharedBuckets
from synth.torch.dispatcher import Dispatcher, DispatcherOf, is_plain
from synth.torch.private import can_serve
from synth.torch.process_group import NAME, SynthGroup
from synth.torch.selection import Members
from synth.torch.settings import TorchSettings, disabled


def attach(
    model: torch.nn.Module,
    topology: Topology | PathLike | None = None,
    *,
    schedules: Source | Iterable[Source] | None = None,
    force: bool | None = None,
    max_blocks: int | None = None,
    backend: str | None = None,
    invariant: bool | None = None,
    adasum: bool = False,
) -> None:
    """Carry the collectives of DDP or FSDP2 on schedules. All ranks call it.

    The schedules are the given ones, or are synthesized for `topology`, by default the detected one. They
    are timed once, and get only the sizes at which they beat NCCL or gloo; with `force` they get all.
    `max_blocks` caps the thread blocks of each collective, and `backend` is that for GPUs, by default `auto`.
    With `invariant`, every sum has one order at all sizes. With `adasum`, DDP combines each parameter's
    gradients by Adasum in place of their mean. `SYNTH_DISABLE=1` leaves all communication to PyTorch.

        model = DistributedDataParallel(model)
        synth.torch.attach(model)
    """
    replicated = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if adasum and not replicated:
        raise InputError(
            "adasum is for a model in DistributedDataParallel; wrap it in that, or leave adasum out"
        )
    if disabled():
        for module in replicated if adasum else ():
            _attach_adasum(module, module.process_group)
        return
    settings = TorchSettings.of(topology, schedules, force, max_blocks, backend, invariant)
    dispatcher_of = partial(_dispatcher, settings)
    if not (replicated or sharded):
        raise InputError(
            f"this {type(model).__name__} is neither in DistributedDataParallel nor under fully_shard; "
            "attach it after that"
        )
    if adasum:
        for module in replicated:
            group = module.process_group
            if dist.get_backend(group) != NAME and can_serve("DDP"):
                group = SynthGroup(dispatcher_of(group))
            _attach_adasum(module, group)
    elif replicated and can_serve("DDP"):
        for module in replicated:
            _attach_hook(module, dispatcher_of)
    elif not replicated and can_serve("FSDP2"):
        from synth.torch.fsdp import attach_shards

        attach_shards(sharded, cache(dispatcher_of))


def _attach_hook(model: DistributedDataParallel, dispatcher_of: DispatcherOf) -> None:
    group, parameter = model.process_group, next(model.parameters())
    dispatcher = dispatcher_of(group)
    # Without a hook, DDP saves a pass over the gradients.
    if not (selection := dispatcher.selection("allreduce", parameter)):
        return
    buckets, training = SharedBuckets(selection.communicator), group.size()

    def allreduce_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        nonlocal training
        joining = model._join_config.enable
        if bucket.index() == 0:
            training = (
                _still_training(group, parameter.device)
                if joining and not model._divide_by_initial_world_size
                else group.size()
            )
        # Dividing first, as DDP does, keeps half types from overflowing.
        gradients = bucket.buffer().div_(training)
        if joining:
            buckets.clear()  # a rank that has run out of data passes zeros in their place
        elif selection.pool and is_plain(gradients):
            buckets.share(bucket.index(), gradients)
        work = dispatcher.offer("allreduce", [(tensors := [gradients], tensors)], asynchronous=True)
        work = work or dispatcher.stock(partial(group.allreduce, tensors), tensors, asynchronous=True)
        return work.get_future().then(lambda done: done.value()[0])

    _register(model, allreduce_hook)


def _attach_adasum(model: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    device = next(model.parameters()).device
    side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def adasum_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if (gradients := bucket.buffer()).is_sparse:
            raise InputError("adasum needs dense gradients; make the embedding with sparse=False")
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[device] if side else None)
        if side:
            side.wait_stream(torch.cuda.current_stream(device))
            gradients.record_stream(side)
        with torch.cuda.stream(side) if side else nullcontext():
            adasum(gradients, [each.numel() for each in bucket.gradients()], group)
            future.set_result(gradients)
        return future

    _register(model, adasum_hook)


def _register(model: DistributedDataParallel, hook: Callable[..., Any]) -> None:
    hook.__annotations__ = get_type_hints(hook)  # DDP compares them with the types themselves
    try:
        model.register_comm_hook(None, hook)
    except RuntimeError as error:
        raise InputError(
            f'DDP takes one hook, and has one already ({error}); use the "{NAME}" process group instead'
        ) from None


def _still_training(group: dist.ProcessGroup, device: torch.device) -> Any:
    """How many ranks have data left. The others call the hook too, but outside a backward pass."""
    count = torch.tensor(float(torch._C._current_graph_task_id() >= 0), device=device)
    dist.all_reduce(count, group=group)
    return count


_dispatchers: list[tuple[dist.ProcessGroup, TorchSettings, Dispatcher]] = []


def _dispatcher(settings: TorchSettings, group: dist.ProcessGroup) -> Dispatcher:
    """Models of one group share their communicators, which last until the process ends."""
    if dist.get_backend(group) == NAME:
        raise InputError(f'the "{NAME}" process group serves this model already; leave attach out')
    for known, asked, dispatcher in _dispatchers:
        if known is group and asked == settings:
            return dispatcher
    _dispatchers.append((group, settings, Dispatcher(Members.of(group), settings, one_order=False)))
    return _dispatchers[-1][-1]
