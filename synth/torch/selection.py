"""Setting up one collective of one group: its schedules, and the sizes at which they are used."""

from __future__ import annotations

import hashlib
import json
import time
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from synth.errors import InputError
from synth.runtime import startup
from synth.runtime.bootstrap.group import DEFAULT_TIMEOUT, agree
from synth.runtime.bootstrap.torch import TorchGroup, duration
from synth.runtime.communicator import Communicator
from synth.runtime.startup.tuning import NATIVE, SIZES, Choices, Framework, Times, conditions
from synth.schedule.sets import ScheduleSet
from synth.torch.direct import Pool
from synth.torch.settings import TorchSettings

_POLL_SECONDS = 0.01

TUNED_SIZES = {"cuda": SIZES, "cpu": (1 << 12, 1 << 16, 1 << 20, 1 << 24)}

_MUST_BEAT = 0.9  # of the library's time, since a close win may be noise
# A communicator takes one multiprocessor in so many. FSDP2 runs two collectives at once beside the model.
_SHARE_OF_GPU, _SHARE_FOR_ALLREDUCE = 8, 4


class Members(TorchGroup):
    """The ranks of a `stock` group, with their `job_ranks` in the job and its `timeout` in seconds."""

    def __init__(
        self, stock: dist.ProcessGroup, store: dist.Store, job_ranks: Sequence[int], timeout: float
    ) -> None:
        super().__init__(store, stock.rank(), len(job_ranks))
        self.stock, self.job_ranks, self.timeout = stock, job_ranks, timeout

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Members:
        stock, store = getattr(group, "stock", group), dist.distributed_c10d._get_process_group_store(group)
        timeout = DEFAULT_TIMEOUT
        for device in map(torch.device, ("cpu", "cuda")):
            with suppress(AttributeError, RuntimeError):  # only NCCL and gloo are known to tell
                timeout = stock._get_backend(device).options._timeout.total_seconds()
        return cls(stock, store, dist.get_process_group_ranks(group), timeout)

    def leave_together(self, seconds: float) -> bool:
        """Whether all call this within `seconds` of each other. All get the same answer, however late."""
        deadline, usual = time.monotonic() + seconds, self._store.timeout  # type: ignore[attr-defined]
        self._store.set_timeout(duration(seconds))  # a store in a deleted folder waits for it to come back
        try:
            last = self._store.add("leaving", 1) == self.size
            while not last and not self._store.check(["together"]) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return self._store.compare_set("together", "", "yes" if last else "no") == b"yes"
        except RuntimeError:  # the store has left with its rank
            return False
        finally:
            self._store.set_timeout(usual)


class Selection(NamedTuple):
    """`choices` is None if the schedules are forced, and `pool` if the peers cannot reach any tensor."""

    communicator: Communicator
    device: torch.device
    choices: Choices | None
    pool: Pool | None

    @property
    def uses_nccl(self) -> bool:
        chosen = self.choices.choices if self.choices else ()
        return self.communicator.backend.over_nccl or any(choice.backend == "nccl" for choice in chosen)

    def takes(self, size: int) -> bool:
        if self.choices is None:
            return True
        return self.choices.choices[bisect_right(self.choices.starts, size) - 1] != NATIVE


def select(
    collective: str, device: torch.device, members: Members, settings: TorchSettings
) -> Selection | None:
    """None if all calls stay with NCCL or gloo. All members ask together, and get the same answer."""
    forced = settings.forces(collective)
    if device.type == "cpu" and not (forced or settings.describe_the_links):
        return None  # with nothing known of the network, tuning would only cost time
    members.backend = "torch" if device.type == "cpu" else settings.backend
    with current(device):
        try:
            sets = _schedules(collective, members, settings)
        except InputError as error:
            whole_job = members.size == torch.distributed.get_world_size()
            if forced or (whole_job and settings.describe_the_links):
                raise
            _warn(members, f"{collective} of {members.size} ranks stays with PyTorch: {error}")
            return None
        if not sets and settings.invariant and forced:
            raise InputError(
                f"no invariant {collective} for {members.size} ranks is given; add one, or a topology"
            )
        if not sets:
            _warn(
                members, f"no {collective} schedule for {members.size} ranks is given; it stays with PyTorch"
            )
            return None
        max_blocks = settings.max_blocks
        if device.type == "cuda":
            torch.cuda.synchronize()  # what follows calls NCCL outside the group's order
            torch.cuda.empty_cache()  # the communicator's memory does not come from PyTorch's cache
            blocks = _default_blocks(collective, device, members)
            max_blocks = blocks if max_blocks is None else max_blocks
        communicator = Communicator(sets, members, timeout=members.timeout, max_blocks=max_blocks)
        pool = Pool(communicator, device) if communicator.backend_name in ("fused", "mixed") else None
        if forced or sets[0].invariant:
            return Selection(communicator, device, None, pool)
        choices = clear_wins(_times(communicator, sets, members, device, max_blocks)[collective])
        if set(choices.choices) == {NATIVE}:
            communicator.close()
            return None
        return Selection(communicator, device, choices, pool)


def clear_wins(times: Times) -> Choices:
    """The library keeps every size at which no schedule is clearly faster."""
    return Choices.of(
        {size: {**seconds, NATIVE: seconds[NATIVE] * _MUST_BEAT} for size, seconds in times.items()}
    )


def current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _default_blocks(collective: str, device: torch.device, members: Members) -> int:
    """Ranks that share a GPU take half of it at most.

    Their kernels wait for a late rank, whose matrix products may need many free multiprocessors side by side.
    """
    card = torch.cuda.get_device_properties(device)
    sharing = members.exchange(str(card.uuid), "name its GPU", members.timeout).count(str(card.uuid))
    share = _SHARE_FOR_ALLREDUCE if collective == "allreduce" else _SHARE_OF_GPU
    return max(int(card.multi_processor_count) // max(share, 2 * sharing), 1)


def _schedules(collective: str, members: Members, settings: TorchSettings) -> list[ScheduleSet]:
    given = [
        schedules
        for schedules in settings.schedules
        if (schedules.collective.name, schedules.collective.ranks) == (collective, members.size)
    ]
    source = "files" if given else "none" if settings.schedules and settings.topology is None else "synthesis"
    mine = f"{collective} ({'forced' if settings.forces(collective) else 'tuned'}, schedules: {source})"
    complaint = (
        "rank {rank} sets up {mine}, but rank {other} {theirs}; "
        "give all the same settings, and make the same calls"
    )
    agree(mine, members, f"set up {collective}", members.timeout, complaint)
    if source != "synthesis":
        return given
    return startup.synthesize(
        collective,
        settings.topology,
        members,
        backend=members.backend,
        job_ranks=members.job_ranks,
        timeout=members.timeout,
        invariant=settings.invariant,
        one_owner=settings.one_owner,
    )


def _times(
    communicator: Communicator,
    sets: list[ScheduleSet],
    members: Members,
    device: torch.device,
    max_blocks: int | None,
) -> dict[str, Times]:
    """The file is named after its conditions, so that different jobs do not replace each other's."""
    options, sizes = [communicator.backend_name, max_blocks], TUNED_SIZES[device.type]
    found = conditions(sets, communicator.backend, options, members, members.timeout)
    name = hashlib.sha256(json.dumps([found, sizes, torch.__version__]).encode()).hexdigest()[:24]
    if members.rank == 0:
        with suppress(OSError):  # `tune` will say that it cannot write there
            startup.cache_folder().mkdir(parents=True, exist_ok=True)
    stock = partial(_call_stock, members.stock, sets[0].collective.name)
    framework = Framework(partial(torch.tensor, device=device), lambda tensor: tensor.cpu().numpy(), stock)
    tune = partial(communicator.tune, sizes=sizes, framework=framework)
    try:
        times = tune(startup.cache_folder() / f"tuning-{name}.json")
    except InputError as error:
        _warn(members, f"tuning without the cache: {error}")
        times = tune()
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the arrays that were timed
    return times


def _call_stock(group: Any, collective: str, send: torch.Tensor, recv: torch.Tensor, calls: int) -> None:
    """As `torch.distributed` calls its group; what it does before that, it does for ours too."""
    c10d = dist.distributed_c10d
    forms: dict[str, Any] = {
        "allreduce": (group.allreduce, [[recv]], c10d.AllreduceOptions()),
        "allgather": (group._allgather_base, [recv, send], c10d.AllgatherOptions()),
        "reducescatter": (group._reduce_scatter_base, [recv, send], c10d.ReduceScatterOptions()),
        "alltoall": (group.alltoall_base, [recv, send, [], []], c10d.AllToAllOptions()),
    }
    method, arguments, options = forms[collective]
    options.asyncOp = False
    for _ in range(calls):
        if work := method(*arguments, options):
            work.wait()
    if recv.is_cuda:
        torch.cuda.current_stream().synchronize()


def _warn(members: Members, text: str) -> None:
    if members.rank == 0:
        warnings.warn(f"synth: {text}", stacklevel=2)
