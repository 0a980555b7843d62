"""A benchmark on emulated links: what it needs, the ring to compare with, and how far to stretch time.

The backends hold their sends to a topology's links. All link times are multiplied by a stretch, so that the
one GPU's own speed hardly counts, and the measured seconds are divided by it again.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from synth.errors import InputError
from synth.runtime.backends import GPU_BACKENDS
from synth.runtime.bootstrap.gpus import Placement, unavailable
from synth.runtime.bootstrap.group import AUTO
from synth.runtime.lowering.program import MOST_RANKS
from synth.schedule.cost import Timing
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Schedule

_SLOWER = 20  # times the unpaced call, which so adds at most 5% to a modelled time
_LEAST_STRETCH = 4
_SAMPLE_SECONDS = 0.04  # long beside the skew with which the ranks leave a barrier
_FEWEST_CALLS, _MOST_CALLS = 3, 200
_MOST_MPS_CLIENTS = 48
_MPS_CONTROL = "nvidia-cuda-mps-control"
_WITHOUT_MPS = "`emulate` needs MPS, without which the ranks take turns on the GPU"


class Expected(NamedTuple):
    """At one size, under the keys of the results file."""

    modelled_us: float
    ring_modelled_us: float
    ring_method: str
    limit_us: float


class Emulation(NamedTuple):
    """What is worked out before the ranks start. `rings` has the best ring at each size.

    Where the collective or the topology has no ring, the best baseline stands in for it.
    """

    rings: ScheduleSet
    expected: Mapping[int, Expected]

    @classmethod
    def of(cls, schedules: ScheduleSet, sizes: Iterable[int]) -> Emulation:
        from synth.solvers.baselines import baselines, ring
        from synth.solvers.bounds import bound

        topology, collective = schedules.topology, schedules.collective
        if not collective.moves:
            raise InputError(f"`emulate`: {collective.name} on {topology.name} uses no link; leave it out")
        known = list(baselines(topology, collective))
        candidates = [each for each in known if each.method == ring.METHOD] or known
        throughput = bound(topology, collective).throughput
        timing, sliced = cache(Timing), cache(Schedule.sliced)
        starts: list[int] = []
        chosen: list[Schedule] = []
        expected = {}
        for size in sorted(set(sizes)):
            times = {each: timing(each).best_slices(size) for each in candidates}
            fastest, (slices, seconds) = min(times.items(), key=lambda entry: entry[1][1])
            if [best := sliced(fastest, slices)] != chosen[-1:]:
                starts.append(size if chosen else 0)
                chosen.append(best)
            modelled = timing(schedules.pick(size)).seconds(size)
            expected[size] = Expected(
                modelled * 1e6, seconds * 1e6, best.method, schedules.least_sent(size) / throughput * 1e6
            )
        return cls(ScheduleSet(tuple(chosen), tuple(starts)), expected)

    def pace(self, size: int, unpaced: Sequence[float]) -> tuple[int, int]:
        """The stretch and the calls per sample, from the `unpaced` seconds of the schedule and the ring."""
        modelled = self.expected[size].modelled_us / 1e6, self.expected[size].ring_modelled_us / 1e6
        needed = [_SLOWER * real / model for real, model in zip(unpaced, modelled, strict=True) if model]
        stretch = math.ceil(max([_LEAST_STRETCH, *needed]))
        calls = round(_SAMPLE_SECONDS / max(stretch * max(modelled), _SAMPLE_SECONDS / _MOST_CALLS))
        return stretch, max(_FEWEST_CALLS, calls)


def pacing_backend(backend: str | None) -> str:
    """The backend that is to emulate, unless this machine cannot."""
    if backend not in (None, *GPU_BACKENDS):
        raise InputError(
            f"`emulate` holds a GPU's sends to the links, which `backend` {backend} cannot; "
            "choose fused, mixed or nccl, or leave it out"
        )
    if reason := unavailable():
        raise InputError(f"`emulate` needs one GPU: {reason}; `synth report` shows modelled times without")
    if "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and not shutil.which(_MPS_CONTROL):
        raise InputError(f"{_WITHOUT_MPS}; put {_MPS_CONTROL}, which comes with the driver, on the PATH")
    return "fused" if backend is None or backend == AUTO else backend


def check_ranks(count: int, backend: str) -> None:
    most = min(MOST_RANKS, _MOST_MPS_CLIENTS) if backend == "fused" else _MOST_MPS_CLIENTS
    if count > most:
        raise InputError(
            f"`emulate` runs at most {most} ranks on the {backend} backend, and the topology has {count:,} "
            "GPUs; choose a part of it with `gpus` or `nodes`"
        )


def check_placement(placement: Placement) -> None:
    """What shows only once the ranks run: a launcher has spread them, or MPS has failed to start."""
    if placement.gpus > 1:
        raise InputError(
            f"`emulate` needs all ranks on one GPU, and they are on {placement.gpus}; "
            "run it without a launcher"
        )
    if not placement.mps:
        raise InputError(
            f"{_WITHOUT_MPS}, and they run without it; start `{_MPS_CONTROL} -d` with "
            "CUDA_MPS_PIPE_DIRECTORY set, and set that here too"
        )
