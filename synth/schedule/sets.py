"""What `solve` returns and a schedule file holds: the schedule for each range of sizes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from synth.collective import Collective
from synth.errors import InputError
from synth.schedule.table import Schedule
from synth.schedule.wire import WIRES, WireKind
from synth.topology.graph import Topology
from synth.units import format_size, size_in_bytes

Tree: TypeAlias = "int | tuple[Tree, ...]"
"""A rank's input, or the sum of several trees in one step, in the order of their lowest ranks."""


@dataclass(frozen=True)
class Prediction:
    """Modelled seconds at one size in bytes: the schedule's, the bound's, and the best baseline's."""

    size: int
    time: float
    bound: float
    baseline: str
    baseline_time: float


@dataclass(frozen=True, eq=False)
class ScheduleSet:
    """Schedules for one collective on one topology. Schedule i serves from `starts[i]` bytes to the next.

    `starts` ascends from 0, so every size has a schedule. `predictions` holds the sizes that were solved for,
    and `settings` how they were solved. In an `invariant` set, one tree sums every element at every size.
    """

    schedules: tuple[Schedule, ...]
    starts: tuple[int, ...] = (0,)
    predictions: tuple[Prediction, ...] = ()
    settings: Mapping[str, str | int | float] = field(default_factory=dict)
    invariant: bool = False

    @property
    def topology(self) -> Topology:
        return self.schedules[0].topology

    @property
    def collective(self) -> Collective:
        return self.schedules[0].collective

    @property
    def wire(self) -> WireKind | None:
        """The narrowest that any of the schedules uses."""
        kinds = [WIRES[schedule.wire.name] for schedule in self.schedules if schedule.wire]
        return min(kinds, key=lambda kind: kind.ratio, default=None)

    @property
    def rounding(self) -> str:
        """A sentence on what the narrow wires do to results, or nothing."""
        if not (wire := self.wire):
            return ""
        types = " and ".join(kind.data for kind in WIRES.values() if kind.format == wire.format)
        start = next(start for start, each in zip(self.starts, self.schedules, strict=True) if each.wire)
        return (
            f"Sums of {types} are rounded to {wire.format}{f' from {format_size(start)} on' * bool(start)}."
        )

    def least_sent(self, size: float) -> float:
        """The size for which limits and bounds hold: what is left if all sends are narrow."""
        return size * self.wire.ratio if self.wire else size

    def pick(self, size: float | str) -> Schedule:
        """The schedule for a call of `size` bytes."""
        return self.schedules[bisect_right(self.starts, size_in_bytes(size)) - 1]


def as_set(schedules: Schedule | ScheduleSet) -> ScheduleSet:
    """A lone schedule serves every size."""
    if not isinstance(schedules, Schedule | ScheduleSet):
        kind = type(schedules).__name__
        raise InputError(f"a {kind} is not a schedule; give what synth.solve or synth.load_schedule returns")
    return ScheduleSet((schedules,)) if isinstance(schedules, Schedule) else schedules
