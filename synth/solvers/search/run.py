"""One run of the search: size by size, the workers improve on the incumbents, and then the other methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product
from pkgutil import resolve_name
from typing import NamedTuple, cast

import numpy as np

from synth.methods import METHODS, methods_for
from synth.schedule.cost import Timing
from synth.schedule.table import Op, Schedule
from synth.solvers.bounds import Bound
from synth.solvers.common.effort import Effort
from synth.solvers.function import FunctionMethod, SolverFunction
from synth.solvers.method import Goal, Method, Task
from synth.solvers.worker import Worker, WorkerProcess
from synth.topology.graph import Topology
from synth.topology.kinds import LL_SECONDS, STEP_OVERHEADS
from synth.topology.routes import peer_linked, unrestricted

_AS_GOOD = 1.001  # within this factor the simpler schedule wins
_WORTH_A_RANGE = 1.003
_LEAST_SHARE = 0.8  # of an even one, for a size, however much those before it overran
_WORK_OF_COSTING = 0.025  # the incumbents and the bound at one size
_WORK_OF_STARTING = 0.45  # a process


class Progress(NamedTuple):
    """The search is at `size`, number `done` of `sizes`, where the best schedule so far takes `seconds`."""

    done: int
    sizes: int
    size: int
    seconds: float
    bound: float


def stretches(sizes: list[int], jobs: int) -> list[list[int]]:
    """Each pair of workers goes through one stretch of the sizes, since neighbours start from each other."""
    return [part.tolist() for part in np.array_split(sizes, min(len(sizes), max(1, jobs // 2)))]


class Search:
    """With all methods, or with the one that is forced. A forced baseline leaves nothing to run.

    Worker 0 runs in this process, and each other in one of the `processes`. Without any, worker 1 runs here
    too. Even and odd workers have different methods, and beyond that workers differ in their random choices.
    """

    def __init__(
        self,
        task: Task,
        method: str | SolverFunction | None,
        bound: Bound,
        incumbents: Incumbents,
        processes: list[WorkerProcess],
    ) -> None:
        self.task, self.bound, self.incumbents, self.processes = task, bound, incumbents, processes
        names = sorted(
            (name for name in METHODS if method in (None, name)), key=lambda name: METHODS[name].turn
        )

        def made(name: str, worker: int = 0) -> Method:
            return cast(Method, resolve_name(METHODS[name].home)(name, task, worker))

        shared = [name for name in names if METHODS[name].workers]
        knowing = methods_for(task.collective.custom)
        # A forced method gets all workers.
        self.workers = [
            Worker(
                [made(name, worker) for name in shared if method or worker % 2 in METHODS[name].workers],
                knowing,
            )
            for worker in range(max(2, 1 + len(processes)))
        ]
        self.last = [made(name) for name in names if name not in shared and name in knowing]
        if callable(method):
            self.last.append(FunctionMethod(method, task))

    def run(self, sizes: list[int], effort: Effort, progress: Callable[[Progress], None]) -> dict[str, float]:
        """Add to the incumbents, and return the methods' notes."""

        def report(done: int, goal: Goal, seconds: float) -> None:
            progress(Progress(done, len(sizes), goal.size, seconds, goal.bound))

        parts, done = stretches(sizes, len(self.workers)), 0
        for turn in range(len(parts[0])):
            # Most sizes leave some of their share, so each may ask for a little more.
            stage = effort.part(min(1, 1.3 / (len(parts[0]) - turn)))
            stage.budget = max(stage.budget, _LEAST_SHARE * effort.budget / len(parts[0]))
            goals = [self._goal(part[turn]) for part in parts if turn < len(part)]
            report(done, goals[0], goals[0].to_beat)
            if effort.seconds_left:
                started = turn + 1 == len(parts[0]) or effort.spent + stage.budget >= _WORK_OF_STARTING
                self._run_workers(goals, stage, partial(report, done, goals[0]), started)
            for method, (size, *_) in product(self.last, goals):
                start = (self.incumbents.baseline if self.task.forced else self.incumbents.best)(size)
                for candidate in method.candidates(self._goal(size)._replace(start=start.schedule), stage):
                    self.incumbents.add(candidate.make())
            done += len(goals)
            effort.spend(_WORK_OF_COSTING)
        return {key: value for method in self.last for key, value in method.notes.items()}

    def _goal(self, size: int) -> Goal:
        to_beat = self.incumbents.best(size).seconds if self.incumbents.competing else math.inf
        return Goal(size, to_beat, self.bound.at_once(size))

    def _run_workers(
        self, goals: list[Goal], effort: Effort, report: Callable[[float], None], started: bool
    ) -> None:
        """The effort is charged for the worker that took longest.

        Until the processes have `started`, this one does not wait for help with its own size.
        """
        running = []
        for number, (worker, process) in enumerate(zip(self.workers[1:], self.processes, strict=False), 1):
            if worker.suits(goal := goals[number // 2 % len(goals)]) and (started or goal is not goals[0]):
                process.start(worker, goal, effort)
                running.append((worker, process, goal.size))
        here = [worker for worker in self.workers[: 1 if self.processes else 2] if worker.suits(goals[0])]
        for left, worker in zip(range(len(here), 0, -1), here, strict=True):
            if worker.suits(goal := self._goal(goals[0].size)):
                self._keep(worker.run(goal, effort.part(1 / left), report))
        for worker, process, size in running:
            if worker.suits(self._goal(size)):
                schedules, work = process.result(effort)
                self._keep(schedules)
                effort.spend(max(0, work - effort.spent))
            else:
                process.abandon()

    def _keep(self, schedules: list[Schedule]) -> None:
        for schedule in schedules:
            self.incumbents.add(replace(schedule, topology=self.task.quotient.topology))


class Incumbent(NamedTuple):
    """A schedule with a slice count, and its seconds at one size."""

    timing: Timing
    slices: int
    seconds: float

    @property
    def schedule(self) -> Schedule:
        return self.timing.schedule.sliced(self.slices)

    def at(self, size: float) -> Incumbent:
        return self._replace(seconds=self.timing.seconds(size, self.slices))

    def intricacy(self) -> tuple[int, float]:
        return self.timing.schedule.chunks * self.slices, self.timing.messages * self.slices


class Incumbents:
    """The schedules found so far, and which of them is best at each size.

    Only schedules that `accept` passes can win. It may be slow, so it sees only contending baselines.
    """

    def __init__(
        self, baselines: Iterable[Schedule], accept: Callable[[Schedule], bool] | None = None
    ) -> None:
        self.accepts = cache(lambda timing: accept is None or accept(timing.schedule))
        self.baselines = [Timing(schedule) for schedule in baselines]
        self.competing = list(self.baselines)
        self._at_size = cache(lambda timing, size: Incumbent(timing, *timing.best_slices(size)))

    def add(self, schedule: Schedule) -> None:
        if self.accepts(timing := Timing(schedule)):
            self.competing.append(timing)

    def baseline(self, size: int) -> Incumbent:
        return min(self._contenders(self.baselines, size), key=lambda incumbent: incumbent.seconds)

    def best(self, size: int) -> Incumbent:
        """The simplest of the nearly fastest."""
        contenders = self._contenders(self.competing, size)
        fastest = min(incumbent.seconds for incumbent in contenders)
        enough = self._enough(fastest, _AS_GOOD, size)
        return min(
            (incumbent for incumbent in contenders if incumbent.seconds <= enough), key=Incumbent.intricacy
        )

    def ranges(self, sizes: list[int]) -> tuple[list[int], list[Schedule]]:
        """The first size of each range and its schedule, which is nearly the best at each of these sizes."""
        winners = [self.best(sizes[0])]
        for size in sizes[1:]:
            best, held = self.best(size), winners[-1].at(size)
            winners.append(held if held.seconds <= self._enough(best.seconds, _WORTH_A_RANGE, size) else best)
        starts, schedules = [0], [winners[0].schedule]
        for (low, below), (high, above) in pairwise(zip(sizes, winners, strict=True)):
            if below[:2] != above[:2]:
                starts.append(_crossing(low, below, high, above))
                schedules.append(above.schedule)
        return starts, schedules

    def _enough(self, fastest: float, factor: float, size: int) -> float:
        """A little slower than the fastest is acceptable, but never slower than a baseline."""
        return max(fastest, min(fastest * factor, self.baseline(size).seconds))

    def _contenders(self, timings: list[Timing], size: int) -> list[Incumbent]:
        """The model leaves out what flags cost: twice the bytes in the LL protocol, or else their fences."""
        contenders = self._nearly_fastest(timings, size)
        best = min(contenders, key=lambda each: each.seconds)
        if not (_needs_flags(best.schedule) and _has_direct_access(best.schedule.topology)):
            return contenders
        with_flags = min(best.at(2 * size).seconds, best.seconds + LL_SECONDS * best.schedule.depth)
        direct = self._nearly_fastest([each for each in timings if not _needs_flags(each.schedule)], size)
        return [each for each in direct if each.seconds <= with_flags] or contenders

    def _nearly_fastest(self, timings: list[Timing], size: int) -> list[Incumbent]:
        contenders: list[Incumbent] = []
        fastest = np.inf
        for timing in sorted(timings, key=lambda timing: timing.floor(size)):
            if timing.floor(size) > fastest * _AS_GOOD:
                break
            incumbent = self._at_size(timing, size)
            if incumbent.seconds <= fastest * _AS_GOOD and self.accepts(timing):
                contenders.append(incumbent)
                fastest = min(fastest, incumbent.seconds)
        return contenders


def _needs_flags(schedule: Schedule) -> bool:
    """All schedules do, but those of one step and those whose sums are then only copied."""
    sends = schedule.sends
    return schedule.depth > 1 and not (
        schedule.depth == 2 and ((sends.op == Op.REDUCE) == (sends.step == 0)).all()
    )


def _has_direct_access(view: Topology) -> bool:
    """Whether a kernel runs the calls, in which all GPUs can read each other."""
    topology = unrestricted(view)
    in_a_kernel = topology.traits.launch and topology.step_overhead <= STEP_OVERHEADS["fused"][0]
    if not in_a_kernel or topology.routing or topology.machine_of_rank.any():
        return False
    return bool(peer_linked(topology).sum() == topology.ranks * (topology.ranks - 1))


def _crossing(low: int, below: Incumbent, high: int, above: Incumbent) -> int:
    """A size in (low, high] from which on `above` is the faster one."""
    while high - low > max(1, low // 64):
        middle = (low + high) // 2
        low, high = (low, middle) if above.at(middle).seconds < below.at(middle).seconds else (middle, high)
    return high
