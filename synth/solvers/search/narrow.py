"""Deciding which sends of the solved schedules are narrow, for `solve(wire=...)`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from synth.schedule.cost import Timing
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Schedule
from synth.schedule.wire import WIRES, Wire
from synth.topology.routes import NEARLY_WIDEST, routes

_WORTH_ROUNDING = 1.05


def narrowed(solved: ScheduleSet, name: str, sizes: Sequence[int]) -> ScheduleSet:
    """`solved` is for the bytes that are left if all sends are narrow.

    Each of the `sizes` gets its schedule with the fewest narrow sends that is about as fast as that.
    """
    options = cache(lambda schedule: [Timing(each) for each in _ever_narrower(schedule, name)])
    starts: list[int] = []
    chosen: list[Schedule] = []
    for size in sizes:
        timings = options(solved.pick(np.ceil(size * WIRES[name].ratio)))
        enough = _WORTH_ROUNDING * timings[-1].seconds(size)
        if [best := next(each.schedule for each in timings if each.seconds(size) <= enough)] != chosen[-1:]:
            starts.append(size if chosen else 0)
            chosen.append(best)
    return replace(solved, schedules=tuple(chosen), starts=tuple(starts))


def _ever_narrower(schedule: Schedule, name: str) -> Iterator[Schedule]:
    """A chunk is narrow from its first send over a slow route, since rounding it again costs little."""
    yield schedule
    sends, ranks = schedule.sends, schedule.topology.ranks
    pairs, pair = np.unique(sends.src.astype(np.int64) * ranks + sends.dst, return_inverse=True)
    width, slow = routes(schedule.topology, *np.divmod(pairs, ranks)).width[pair], 0.0
    while (width > slow).any():
        slow, since = width[width > slow].min() / NEARLY_WIDEST, np.full(len(schedule.block), schedule.depth)
        np.minimum.at(since, sends.chunk[width <= slow], sends.step[width <= slow])
        yield replace(schedule, wire=Wire(name, since))
