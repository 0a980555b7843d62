"""`solve`: check the request, run the search, and hand out only what the verifier has passed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from synth.collective import Collective
from synth.errors import InputError, SynthError
from synth.files import PathLike
from synth.schedule.cost import cost
from synth.schedule.sets import Prediction, ScheduleSet
from synth.schedule.table import Schedule
from synth.schedule.verify import verify
from synth.solvers.baselines import baselines
from synth.solvers.bounds import Bound
from synth.solvers.effort import Effort
from synth.solvers.quotient import Quotient
from synth.solvers.search.board import Board
from synth.solvers.search.methods import Task
from synth.solvers.search.request import (
    STEP_OVERHEADS,
    Size,
    check_custom,
    check_options,
    check_ranks,
    default_seconds,
    ladder,
    span_of,
)
from synth.solvers.search.run import Progress, Run
from synth.solvers.search.worker import Worker
from synth.solvers.sketch.check import check_obeys
from synth.solvers.sketch.fit import fitted
from synth.solvers.sketch.read import SketchSource, read_sketch
from synth.solvers.sketch.restrict import restricted
from synth.solvers.sketch.rules import Sketch
from synth.topology.graph import Topology
from synth.topology.load import as_topology

ALL_SIZES = (1 << 10, 1 << 30)
_WORK_PER_SECOND = 0.4  # so that the work runs out before the time does, and results repeat
_SEARCHING = 0.92  # of the time limit; the rest is for finishing and verifying


def solve(
    topology: Topology | PathLike,
    collective: str | Collective,
    size: Size | Sequence[Size] = ALL_SIZES,
    *,
    root: int | None = None,
    sketch: SketchSource | None = None,
    accept: Callable[[Schedule], bool] | None = None,
    backend: str | None = None,
    time_limit: float | None = None,
    method: str | None = None,
    seed: int = 0,
    solver: str = "highs",
    write_model: PathLike | None = None,
    interrupt: threading.Event | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> ScheduleSet:
    """The best verified schedule for `size` bytes, or for each part of a range `(low, high)`.

    `collective` is a name or a custom collective, whose size is that of the largest input or output.
    `backend` replaces the topology's step overhead by that backend's. `time_limit` is in seconds; when it
    ends, or `interrupt` is set, the best schedules so far are returned. `method` forces one synthesizer or
    baseline, and `solver` and `write_model` belong to the MILP. Unless it is cut short, the same call
    gives the same result. `sketch` is a file of restrictions, or its data; the schedules obey it, and the
    bound stays that of the whole topology. With `accept`, only schedules that it passes are returned or
    count as baselines; its answer must not depend on their slices.

    >>> import synth
    >>> solved = synth.solve("dgx1", "allgather", "32MiB")
    >>> solved.predictions[0].time < 1.01 * solved.predictions[0].bound
    True
    """
    started = time.monotonic()
    topology, span = as_topology(topology), span_of(size)
    wanted, sizes = Collective.named(collective, topology.ranks, root), ladder(*span, 4)
    seconds = default_seconds(topology.ranks, len(sizes)) if time_limit is None else time_limit
    check_options(seconds, backend, method, seed, solver)
    if write_model and (len(sizes) > 1 or method not in (None, "milp")):
        raise InputError(
            "a model is written for one size and by the method milp; give one size, and no other method"
        )
    if wanted.custom:
        check_custom(wanted, "milp" if write_model else method, sketch)
    check_ranks(topology)
    if backend:
        topology = topology.with_step_overhead(STEP_OVERHEADS[backend])
    effort = Effort(
        seconds * _WORK_PER_SECOND, started + _SEARCHING * seconds, interrupt or threading.Event()
    )
    settings: dict[str, str | int | float] = {
        "method": method or "search",
        "seed": seed,
        "time_limit": seconds,
    }
    rules = None if sketch is None else read_sketch(sketch, topology, wanted)
    settings |= {"sketch": rules.name} if rules else {}

    with closing(Worker()) as worker:
        view = restricted(topology, wanted, rules, sizes, effort.part(0.3)) if rules else topology
        board, bound = _starting_board(view, wanted, rules, accept), None
        if method not in (None, "baseline") and wanted.moves:
            forced = (timing for timing in board.baselines if timing.schedule.method == method)
            board.competing = list(filter(board.accepts, forced))
        if wanted.moves:
            quotient = Quotient.serving(view, wanted)
            bound = Bound(quotient, wanted, effort.part(0.75))
            task = Task(quotient, wanted, bound.limit, seed, rules)
            model = Path(write_model) if write_model else None
            run = Run(task, bound, board, worker, method, solver, model, progress or (lambda _: None))
            run.search(sizes, effort)
            settings |= {"milp_gap": max(run.milp_gaps)} if run.milp_gaps else {}
            if rules:
                settings["sketch_limit"] = 1 / bound.limit.per_byte
                bound = Bound(Quotient.of(topology, wanted.root), wanted, Effort(0.75 * effort.budget))
    if not effort.seconds_left:
        settings["cut_short"] = "interrupt" if effort.interrupt.is_set() else "time limit"
    if not board.competing:
        raise SynthError(
            f"the method {method} found no {wanted.name} on {topology.name}"
            + (" within the limits asked for; " if accept else "; ")
            + ("allow it more time" if "cut_short" in settings else "leave the method out to try them all")
        )

    starts, schedules = board.ranges(sorted({*sizes, *ladder(*span, 2)}))
    if rules:
        schedules = [replace(schedule, topology=topology) for schedule in schedules]
        for schedule in schedules:
            check_obeys(schedule, rules)
    solved = ScheduleSet(tuple(schedules), tuple(starts), settings=settings)
    verify(solved)
    return replace(solved, predictions=tuple(_prediction(solved, one, bound, board) for one in sizes))


def _starting_board(
    view: Topology, collective: Collective, sketch: Sketch | None, accept: Callable[[Schedule], bool] | None
) -> Board:
    board = Board(
        filter(None, (fitted(schedule, sketch) for schedule in baselines(view, collective))), accept
    )
    if sketch and not board.baselines:
        raise SynthError(
            f"the symmetry of the sketch {sketch.name} repeats chunks more often than its cap on chunks "
            "allows; raise the cap, or state less symmetry"
        )
    if accept and not any(map(board.accepts, sorted(board.baselines, key=lambda timing: timing.messages))):
        raise SynthError(
            f"no baseline {collective.name} on {view.name} is within the limits asked for, so the search has "
            "nothing to start from; use fewer GPUs, or other limits"
        )
    return board


def _prediction(solved: ScheduleSet, size: int, bound: Bound | None, board: Board) -> Prediction:
    baseline, least = board.baseline(size), bound.seconds(size) if bound else 0.0
    return Prediction(size, cost(solved, size), least, baseline.schedule.method, baseline.seconds)
