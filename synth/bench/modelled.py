"""What the cost model says of a set of schedules, in the form of measured results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from synth.bench.results import Measurement, Row, Run
from synth.schedule.cost import Timing
from synth.schedule.sets import ScheduleSet
from synth.schedule.timeline import modelled_sizes
from synth.topology.transports import overheads_text

_WORK_FOR_A_BOUND = 10.0


def modelled_run(schedules: ScheduleSet) -> Run:
    return Run.on(
        schedules.topology,
        schedules.collective,
        kind="modelled",
        label=f"Modelled with {overheads_text(schedules.topology)}: nothing was run or measured.",
        notes=["A clock or an interrupt ended the search, so solving again may give other figures."]
        * ("cut_short" in schedules.settings)
        + [schedules.rounding] * bool(schedules.wire),
        results=modelled_rows(schedules, [Measurement(size=size) for size in modelled_sizes(schedules)]),
    )


def modelled_rows(
    schedules: ScheduleSet, measurements: Sequence[Measurement], env: Mapping[str, str] | None = None
) -> list[Row]:
    """Each beside the model's figures. The best baseline is known only at the sizes that were solved for."""
    from synth.nccl.prediction import stock_nccl

    nccl = stock_nccl(schedules.topology, schedules.collective, env)
    solved = {prediction.size: prediction for prediction in schedules.predictions}
    timing, bound = cache(Timing), cache(_bound)
    rows = []
    for measurement in measurements:
        size = measurement.size
        schedule, known = schedules.pick(size), solved.get(size)
        rows.append(
            Row(
                **dict(measurement),
                method=schedule.method,
                modelled_us=timing(schedule).seconds(size) * 1e6,
                bound_us=(known.bound if known else bound(schedules)(schedules.least_sent(size))) * 1e6,
                baseline=known.baseline if known else None,
                baseline_us=known.baseline_time * 1e6 if known else None,
                **(nccl.at(size).as_json() if nccl else {}),
            )
        )
    return rows


def _bound(schedules: ScheduleSet) -> Callable[[float], float]:
    from synth.solvers.bounds import Bound
    from synth.solvers.common.effort import Effort
    from synth.solvers.common.quotient import Quotient

    topology, collective = schedules.topology, schedules.collective
    if not collective.moves:
        return lambda size: 0.0
    return Bound(Quotient.serving(topology, collective), collective, Effort(_WORK_FOR_A_BOUND)).seconds
