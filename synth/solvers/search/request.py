"""`solve`: check the request, run the search, and hand out only what the verifier has passed."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from synth.collective import Collective
from synth.documents import suggestion
from synth.errors import InputError, SynthError
from synth.files import PathLike
from synth.methods import METHODS, methods_for
from synth.schedule.cost import cost
from synth.schedule.dataflow import Dataflow
from synth.schedule.sets import Prediction, ScheduleSet
from synth.schedule.table import Schedule
from synth.schedule.verify import verify
from synth.schedule.wire import WIRES
from synth.solvers.baselines import FAMILIES, baselines
from synth.solvers.bounds import Bound
from synth.solvers.bounds.parts import part_limit
from synth.solvers.common.effort import Effort
from synth.solvers.common.quotient import Quotient
from synth.solvers.common.tables import MOST_SENDS
from synth.solvers.function import SolverFunction, name_of
from synth.solvers.method import Task
from synth.solvers.milp.optimise import check_solver
from synth.solvers.search.narrow import narrowed
from synth.solvers.search.run import Incumbents, Progress, Search, stretches
from synth.solvers.sketch.file import SketchSource, read_sketch
from synth.solvers.sketch.fitting import fitted
from synth.solvers.sketch.restrict import on_rails, restricted
from synth.solvers.sketch.rules import Sketch, check_obeys
from synth.solvers.worker import WorkerProcess
from synth.topology.automorphisms import symmetry_of
from synth.topology.graph import Topology
from synth.topology.kinds import STEP_OVERHEADS
from synth.topology.load import as_topology
from synth.topology.symmetry import Symmetry
from synth.units import check_seconds, is_whole, size_in_bytes

_MOST_RANKS = 4096
_MOST_UNLIKE_PAIRS = 1536**2
ALL_SIZES = (1 << 10, 1 << 30)
_WORK_PER_SECOND = 0.4  # so that the work runs out before the time does, and results repeat
_SEARCHING = 0.92  # of the time limit at most; the rest is for finishing and verifying
_FINISHING_PER_SEND = 2e-6  # seconds to cost, verify and save one
_SENDS_PER_SECOND, _FEW_SENDS = 120_000, 100_000  # that a schedule may store, by the time limit
_MOST_RANKS_BOUND_FIRST = 128  # beyond, the cuts are rarely beaten, and the schedules need the effort
_MOST_JOBS = 1024
_USEFUL_JOBS = 8  # at one size, or on a cluster whose tables take much memory

Size: TypeAlias = float | str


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
    method: str | SolverFunction | None = None,
    seed: int = 0,
    solver: str = "highs",
    write_model: PathLike | None = None,
    interrupt: threading.Event | None = None,
    progress: Callable[[Progress], None] | None = None,
    invariant: bool = False,
    jobs: int | None = None,
    one_owner: bool = False,
    wire: str | None = None,
) -> ScheduleSet:
    """The best verified schedule for `size` bytes, or for each part of a range `(low, high)`.

    `collective` is a name or a custom collective, whose size is that of the largest input or output.
    `backend` replaces the topology's step overheads by that backend's. Schedules for `mixed`, or `auto`, keep
    their sends between machines on their rail; it is the default where links have kinds.
    `time_limit` is in seconds; when it ends, or `interrupt` is set, the best schedules so far are returned.
    `method` forces one synthesizer or baseline, and `solver` and `write_model` belong to the MILP. `jobs` is
    the number of cores to use, by default all that are of use. Unless it is cut short, the same call with the
    same `jobs` gives the same result. `sketch` is a file of restrictions, or its data; the schedules obey it,
    and the bound stays that of the whole topology. With `accept`, only schedules that it passes are returned
    or count as baselines; its answer must not depend on their slices. With `invariant`, one tree sums every
    element at every size, and `settings["invariant_cost"]` is the highest slowdown that this causes.
    With `one_owner`, only one rank finishes each piece of an allreduce, so an epilogue's state is not held
    twice. With `wire`, a sum crosses the slow links in fewer bits wherever that gains time: float32 as
    "bfloat16" or "float8", or "bfloat16:float8" for data of bfloat16.

    `method` may also be a solver of your own. It is called as `method(topology, collective, size)` for each
    size, and returns or yields a `synth.Program`, a schedule, or several. Each is verified, and a wrong one
    raises `InvalidScheduleError`. The fastest are returned, in their best slices and beside the bound.

    >>> import synth
    >>> solved = synth.solve("dgx1", "allgather", "32MiB")
    >>> solved.predictions[0].time < 1.01 * solved.predictions[0].bound
    True
    """
    started = time.monotonic()
    topology, span = as_topology(topology), _span_of(size)
    wanted, asked = Collective.named(collective, topology.ranks, root), _ladder(*span, 4)
    ratio = _wire_ratio(wire, wanted, is_restricted=bool(invariant or accept))
    sizes = sorted({math.ceil(one * ratio) for one in asked})
    jobs = _checked_jobs(jobs, topology.ranks, len(sizes))
    turns = len(stretches(sizes, jobs)[0])
    seconds = _default_seconds(topology.ranks, turns) if time_limit is None else time_limit
    built_in, name = (None, name_of(method)) if callable(method) else (method, method)
    _check_options(seconds, backend, built_in, seed, solver)
    if write_model and (len(sizes) > 1 or method not in (None, "milp")):
        raise InputError(
            "a model is written for one size and by the method milp; give one size, and no other method"
        )
    if wanted.custom:
        _check_custom(wanted, "milp" if write_model else built_in, sketch)
    if invariant and (sketch or accept or method or one_owner or wanted.custom):
        raise InputError(
            "`invariant` takes a standard collective, and no sketch, method, target or `one_owner`; "
            "leave it out"
        )
    invariant = invariant and wanted.reduces
    _check_ranks(topology)
    if backend:
        topology = topology.on_backend(backend)
    most_sends = min(MOST_SENDS, max(_FEW_SENDS, _SENDS_PER_SECOND * seconds))
    deadline = started + _searching_seconds(seconds, most_sends, topology.ranks)
    effort = Effort(seconds * _WORK_PER_SECOND, deadline, interrupt or threading.Event())
    settings: dict[str, str | int | float] = {
        "method": name or "search",
        "seed": seed,
        "time_limit": seconds,
        "jobs": jobs,
    }
    settings |= {name: value for name, value in {"one_owner": int(one_owner), "wire": wire}.items() if value}
    rules = None if sketch is None else read_sketch(sketch, topology, wanted)
    settings |= {"sketch": rules.name} if rules else {}

    with ExitStack() as stack:
        processes = [stack.enter_context(closing(WorkerProcess())) for _ in range(jobs - 1)]
        view = topology
        if rules:
            view = restricted(topology, wanted, rules, sizes, effort.part(0.3))
        elif (
            backend not in ("fused", "nccl")
            and topology.traits.network_step_overhead
            and not (accept or callable(method))
        ):
            view = on_rails(topology, wanted.root)
        # A baseline that is asked for, or that must pass a test, is worth waiting for.
        patient = bool(rules or accept or invariant or one_owner) or method in ("baseline", *FAMILIES)
        found = baselines(view, wanted) if patient else _in_time(baselines(view, wanted, most_sends), effort)
        if one_owner and wanted.name == "allreduce":
            accept = partial(_has_one_owner, accept)
        incumbents, bound = _starting_incumbents(found, view, wanted, rules, accept), None
        if method not in (None, "baseline") and wanted.moves:
            forced = (timing for timing in incumbents.baselines if timing.schedule.method == method)
            incumbents.competing = list(filter(incumbents.accepts, forced))
        small = topology.ranks**2 <= _FEW_SENDS
        if wanted.moves and (effort.seconds_left or small or rules or method or write_model or invariant):
            quotient = Quotient.serving(view, wanted)
            bound = Bound(
                quotient, wanted, effort.part(0.75 if topology.ranks <= _MOST_RANKS_BOUND_FIRST else 0.2)
            )
            model, forcing = Path(write_model) if write_model else None, method is not None
            shares = most_sends, effort.budget / turns
            task = Task(quotient, wanted, bound.limit, seed, rules, forcing, solver, model, *shares)
            search = Search(task, method, bound, incumbents, processes)
            settings |= search.run(
                sizes, effort.part(0.5) if invariant else effort, progress or (lambda _: None)
            )
            if invariant:
                from synth.solvers.search.one_tree import keep_one_tree  # SciPy's optimisers load slowly

                settings["invariant_cost"] = keep_one_tree(incumbents, view, wanted, sizes, seed, effort) - 1
            if rules:
                settings["sketch_limit"] = 1 / bound.limit.per_byte
            if view is not topology:
                bound = None
                if effort.seconds_left or small:
                    bound = Bound(Quotient.serving(topology, wanted), wanted, Effort(0.75 * effort.budget))
    if not effort.seconds_left:
        settings["cut_short"] = "interrupt" if effort.interrupt.is_set() else "time limit"
    elif any(process.lost for process in processes):
        settings["cut_short"] = "loss of a solver process"
    if not incumbents.competing:
        raise SynthError(
            f"the method {name} found no {wanted.name} on {topology.name}"
            + (" within the limits asked for; " if accept else "; ")
            + ("allow it more time" if "cut_short" in settings else "leave the method out to try them all")
        )

    between = _ladder(*span, 2) if small or effort.seconds_left else []
    starts, schedules = incumbents.ranges(sorted({*sizes, *(math.ceil(one * ratio) for one in between)}))
    schedules = [replace(schedule, topology=topology) for schedule in schedules]
    if rules:
        for schedule in schedules:
            check_obeys(schedule, rules)
    solved = ScheduleSet(tuple(schedules), tuple(starts), settings=settings, invariant=invariant)
    solved = narrowed(solved, wire, sorted({*asked, *between})) if wire else solved
    verify(solved)
    # Without time for the routes of all pairs, the cuts give the bound.
    predictions, cuts = [], part_limit(topology, wanted).per_byte if wanted.moves and not bound else 0.0
    for one in asked:
        sent = solved.least_sent(one)
        baseline, least = incumbents.baseline(one), bound.seconds(sent) if bound else cuts * sent
        predictions.append(
            Prediction(one, cost(solved, one), least, baseline.schedule.method, baseline.seconds)
        )
    return replace(solved, predictions=tuple(predictions))


def _wire_ratio(wire: str | None, collective: Collective, *, is_restricted: bool) -> float:
    if wire is None:
        return 1
    if not isinstance(wire, str) or wire not in WIRES:
        raise InputError(
            f"unknown wire {wire!r}{suggestion(str(wire), WIRES)} Choose from {', '.join(WIRES)}"
        )
    if collective.custom or not collective.reduces:
        raise InputError(
            f"`wire` is for sums, and {collective.name} has none; convert its data before the call"
        )
    if is_restricted:
        raise InputError("`wire` goes with neither `invariant` nor a target; leave one out")
    return WIRES[wire].ratio


def _has_one_owner(accept: Callable[[Schedule], bool] | None, schedule: Schedule) -> bool:
    """The images of the stored chunks are as they are."""
    stored = replace(schedule, symmetry=Symmetry.of(schedule.topology.ranks))
    owners = np.count_nonzero(Dataflow.of(stored).values.divisor)
    return bool(owners == len(schedule.block)) and (accept is None or accept(schedule))


def _in_time(schedules: Iterator[Schedule], effort: Effort) -> Iterator[Schedule]:
    """On a large cluster, none after the time is up. But the first two families may be hopeless alone."""
    for schedule in schedules:
        yield schedule
        is_large, is_fair = schedule.topology.ranks**2 > _FEW_SENDS, schedule.method not in list(FAMILIES)[:2]
        if is_large and is_fair and not effort.seconds_left:
            return


def _starting_incumbents(
    schedules: Iterator[Schedule],
    view: Topology,
    collective: Collective,
    sketch: Sketch | None,
    accept: Callable[[Schedule], bool] | None,
) -> Incumbents:
    incumbents = Incumbents(filter(None, (fitted(schedule, sketch) for schedule in schedules)), accept)
    if sketch and not incumbents.baselines:
        raise SynthError(
            f"the symmetry of the sketch {sketch.name} repeats chunks more often than its cap on chunks "
            "allows; raise the cap, or state less symmetry"
        )
    if accept and not any(
        map(incumbents.accepts, sorted(incumbents.baselines, key=lambda timing: timing.messages))
    ):
        raise SynthError(
            f"no baseline {collective.name} on {view.name} is within the limits asked for, so the search has "
            "nothing to start from; use fewer GPUs, or other limits"
        )
    return incumbents


def _span_of(size: Size | Sequence[Size]) -> tuple[int, int]:
    given = size if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    ends = [size_in_bytes(end) for end in given]
    if len(ends) not in (1, 2) or not 1 <= ends[0] <= ends[-1]:
        raise InputError(f"size {size!r}: give a number of bytes of at least 1, or a range (low, high)")
    return ends[0], ends[-1]


def _ladder(low: int, high: int, factor: int) -> list[int]:
    rungs = math.ceil(math.log(high / low, factor) - 0.25)
    return sorted({low, *(low * factor**rung for rung in range(rungs)), high})


def _default_seconds(ranks: int, turns: int) -> float:
    """For so many sizes in a row. The flow starts each from the last, but large clusters start anew."""
    one_size = min(max(2.4, 0.45 * ranks - 1.2), 14 + ranks / 128)
    per_further_size = min(max(0.025, (ranks - 128) / 512), 0.275)
    return round(one_size * (1 + per_further_size * (turns - 1)), 1)


def _searching_seconds(limit: float, most_sends: float, ranks: int) -> float:
    """What is left of the time limit when the largest schedule must still be made and checked."""
    return _SEARCHING * limit - min(_FINISHING_PER_SEND * min(1.5 * most_sends, 2 * ranks**2), limit / 3)


def _checked_jobs(jobs: int | None, ranks: int, sizes: int) -> int:
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, max(_USEFUL_JOBS, 2 * sizes * (ranks <= 512)))
    if not is_whole(jobs) or not 1 <= jobs <= _MOST_JOBS:
        raise InputError(f"{jobs!r} is not a number of jobs; choose a whole number from 1 to {_MOST_JOBS}")
    return int(jobs)


def _check_options(seconds: float, backend: str | None, method: str | None, seed: int, solver: str) -> None:
    check_seconds("the time limit", seconds)
    if not is_whole(seed) or not 0 <= seed < 2**31:
        raise InputError(f"the seed {seed!r} is out of range; choose a whole number from 0 to {2**31 - 1}")
    if not isinstance(method, str | None):
        raise InputError(f"`method`: {method!r} is neither the name of a method nor a function")
    methods = *METHODS, "baseline", *FAMILIES
    for what, name, known in ("backend", backend, STEP_OVERHEADS), ("method", method, methods):
        if name is not None and name not in known:
            raise InputError(
                f"unknown {what} {name!r}{suggestion(name, known)} Choose from {', '.join(known)}"
            )
    check_solver(solver)


def _check_custom(collective: Collective, method: str | None, sketch: SketchSource | None) -> None:
    known = [*methods_for(custom=True), "baseline", "direct"]
    if method not in (None, *known):
        raise InputError(
            f"the method {method} knows only the standard collectives; for {collective.name} leave it out, "
            f"or choose from {', '.join(known)}"
        )
    if sketch is not None:
        raise InputError(
            f"a sketch restricts only the standard collectives; for {collective.name} leave it out"
        )


def _check_ranks(topology: Topology) -> None:
    """The tables grow with the square of the ranks."""
    ranks, remedy = topology.ranks, "Solve for a part of it; `synth bound` takes larger clusters"
    if ranks > _MOST_RANKS:
        raise InputError(
            f"{topology.name} has {ranks:,} GPUs, and schedules are made for at most {_MOST_RANKS:,}, "
            f"since the tables of pairs would not fit in memory. {remedy}"
        )
    if ranks**2 > _MOST_UNLIKE_PAIRS:
        kinds = len(symmetry_of(topology).leaders)
        if kinds * ranks > _MOST_UNLIKE_PAIRS:
            raise InputError(
                f"{topology.name} has too little symmetry for its {ranks:,} GPUs: {kinds * ranks:,} pairs "
                f"would each need a route and sends of their own, and the limit is {_MOST_UNLIKE_PAIRS:,}. "
                + remedy
            )
