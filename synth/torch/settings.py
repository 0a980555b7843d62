"""What the user has asked for, in arguments or in the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from synth.errors import InputError
from synth.files import PathLike
from synth.runtime.backends import GPU_BACKENDS
from synth.runtime.bootstrap.group import AUTO
from synth.runtime.communicator import Source, as_sets
from synth.schedule.sets import ScheduleSet
from synth.topology.graph import Topology

REDUCING = "allreduce", "reducescatter", "reduce"
_WORDS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class TorchSettings(NamedTuple):
    topology: Topology | PathLike | None
    schedules: tuple[ScheduleSet, ...]
    force: bool
    max_blocks: int | None
    backend: str  # for tensors on GPUs
    invariant: bool
    one_owner: bool = False

    @classmethod
    def of(
        cls,
        topology: Topology | PathLike | None = None,
        schedules: Source | Iterable[Source] | None = None,
        force: bool | None = None,
        max_blocks: int | None = None,
        backend: str | None = None,
        invariant: bool | None = None,
    ) -> TorchSettings:
        """The environment gives what the arguments leave open."""
        if topology is None and schedules is None:
            topology = _variable("SYNTH_TOPOLOGY") or None
            schedules = [path for path in _variable("SYNTH_SCHEDULES").split(os.pathsep) if path]
        if max_blocks is None and (text := _variable("SYNTH_MAX_BLOCKS")):
            if not text.isdecimal() or not int(text):
                raise InputError(f"SYNTH_MAX_BLOCKS is {text!r}; give a whole number, 1 or more")
            max_blocks = int(text)
        force = _switch("SYNTH_FORCE") if force is None else force
        name, backend = (
            "backend" if backend else "SYNTH_BACKEND",
            backend or _variable("SYNTH_BACKEND") or AUTO,
        )
        if backend not in GPU_BACKENDS:
            raise InputError(f"{name} is {backend!r}; use one of {', '.join(GPU_BACKENDS)}")
        sets = () if schedules is None else tuple(as_sets(schedules))
        invariant = _switch("SYNTH_INVARIANT") if invariant is None else invariant
        for each in sets:
            if invariant and each.collective.reduces and not each.invariant:
                raise InputError(
                    f"the {each.collective.name} schedule for {each.topology.name} is not invariant; "
                    "solve it with --invariant"
                )
        return cls(topology, sets, force, max_blocks, backend, invariant)

    def forces(self, collective: str) -> bool:
        """Whether schedules carry all its sizes, untimed."""
        return self.force or (self.invariant and collective in REDUCING)

    @property
    def describe_the_links(self) -> bool:
        return self.topology is not None or bool(self.schedules)


def disabled() -> bool:
    return _switch("SYNTH_DISABLE")


def waits_block() -> bool:
    """PyTorch's setting under which waiting for a call holds up the host, and raises its failure."""
    return _of_nccl("BLOCKING_WAIT", "0").lower() in ("1", "y", "yes", "t", "true")


def failures_end_the_process() -> bool:
    """By the rules of PyTorch's watchdog for NCCL."""
    return not waits_block() and _of_nccl("ASYNC_ERROR_HANDLING", "3") in ("1", "3")


def _of_nccl(name: str, default: str) -> str:
    return _variable(f"TORCH_NCCL_{name}") or _variable(f"NCCL_{name}") or default


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _switch(name: str) -> bool:
    if (word := _variable(name).lower() or "0") not in _WORDS:
        raise InputError(f"{name} is {os.environ[name]!r}; set it to 1 or 0")
    return _WORDS[word]
