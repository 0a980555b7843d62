"""A layout: weighted trees in a frame, with their true cost, and the schedule that they make."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Floats, places
from synth.schedule.limits import most_chunks, most_chunks_per_block
from synth.schedule.table import Op, Schedule, Sends
from synth.solvers.effort import Effort
from synth.solvers.flow.forest import Forest
from synth.solvers.flow.frame import Frame
from synth.solvers.flow.master import Master, Mix
from synth.solvers.flow.problem import Problem

TOLERANCE = 2e-3


@dataclass(frozen=True, eq=False)
class Layout:
    """Weighted trees in a frame, solved for one size."""

    problem: Problem
    frame: Frame
    size: float
    mix: Mix

    @cached_property
    def traffic(self) -> Floats:
        """Shape (steps, orbits): the fraction of the size that each pair sends."""
        per_tree = self.problem.traffic(self.mix.forest, self.frame.steps)
        return np.asarray(self.mix.weight @ per_tree).reshape(self.frame.allowed.shape)

    @cached_property
    def seconds(self) -> float:
        """The time by the cost model, which only charges for the messages that are sent."""
        used = replace(self.frame, allowed=self.traffic > 0, steady=False)
        tariff = used.tariff(self.size)
        busy = (self.traffic.ravel() @ tariff.busy).reshape(tariff.fixed.shape)
        self.problem.effort.spend(3e-3)
        return float((tariff.fixed + busy).max(axis=1) @ tariff.repeats)

    @cached_property
    def overhead(self) -> float:
        """The seconds that the busiest links spend on message overheads."""
        messages = (self.frame.per_window(self.traffic) > 0) @ self.problem.quotient.per_message
        return float(messages.max(axis=1) @ self.frame.repeats)

    def tight_frame(self) -> Frame:
        """The frame without the sends that cost something and are not used."""
        quotient = self.problem.quotient
        used = self.frame.alongside(self.traffic > 0)
        slowest = (used * quotient.latency).max(axis=1, keepdims=True)
        free = (quotient.overhead == 0) & (quotient.latency <= slowest) & used.any(axis=1, keepdims=True)
        return replace(self.frame, allowed=self.frame.allowed & (used | free))

    def compacted(self) -> Layout:
        """The same trees without the steps in which nothing is sent."""
        busy = self.traffic.any(axis=1)
        if busy.all():
            return self
        mix = self.mix._replace(forest=self.mix.forest.retimed(np.cumsum(busy) - 1))
        return replace(self, frame=replace(self.frame, allowed=self.frame.allowed[busy]), mix=mix)

    def there_and_back(self, allreduce: Problem) -> Layout:
        """The allreduce that reduces along this allgather's trees in reverse, and then runs it."""
        quotient, steps, sends = allreduce.quotient, self.frame.steps, self.mix.forest.sends
        inward = Sends.of(steps - 1 - sends.step, sends.dst, sends.src, sends.chunk, Op.REDUCE)
        both = Sends.joined(inward, sends._replace(step=sends.step + steps))
        weight = self.mix.weight * self.problem.copies[self.problem.owner(self.mix.forest)] / quotient.ranks
        mix = self.mix._replace(forest=Forest(np.zeros(len(weight), np.int64), both), weight=weight)
        allowed = np.vstack([self.frame.allowed[::-1, quotient.opposite], self.frame.allowed])
        return Layout(allreduce, replace(self.frame, allowed=allowed), self.size, mix)

    def schedule(self, method: str) -> Schedule:
        """The schedule, with no more chunks than a runtime takes and none that hardly matter."""
        # This must finish even when the search has run out of time.
        problem, mix = replace(self.problem, effort=Effort()), self.mix
        most = most_chunks(problem.collective) // problem.quotient.symmetry.order
        master = Master(problem, self.tight_frame().tariff(self.size), mix.forest)
        mix = master.solve() or mix
        while problem.max_chunks and not (kept := _towards_cap(problem, mix)).all():
            fewer = Master(problem, master.tariff, mix.forest.where(kept)).solve()
            mix = fewer or mix._replace(forest=mix.forest.where(kept), weight=mix.weight[kept])
        enough, fraction = mix.seconds * (1 + TOLERANCE / 8), 0.25
        while (spare := len(mix.forest) - len(problem.blocks)) > 0:
            excess = len(mix.forest) - most
            if excess <= 0 and not self.problem.effort.seconds_left:
                break
            count = max(1, (excess + 1) // 2 if excess > 0 else round(fraction * spare))
            kept = _heaviest(problem, mix, len(mix.forest) - count)
            fewer = Master(problem, master.tariff, mix.forest.where(kept)).solve()
            if excess > 0 and fewer is None:
                fewer = mix._replace(forest=mix.forest.where(kept), weight=mix.weight[kept])
            if fewer is not None and (excess > 0 or fewer.seconds <= enough):
                mix = fewer
            elif count == 1 or (fraction := fraction / 3) < 0.05:
                break
        return problem.schedule(mix.forest, mix.weight, method, self.frame.slices)


def _towards_cap(problem: Problem, mix: Mix) -> Bools:
    """All trees but the lighter half of those that their blocks have too many."""
    owner, most = problem.owner(mix.forest), most_chunks_per_block(problem.collective, problem.max_chunks)
    quota = np.maximum(1, most * problem.copies // problem.quotient.symmetry.order)
    ranked = np.lexsort((-mix.weight, owner))
    surplus = ranked[places(owner[ranked]) >= quota[owner[ranked]]]
    lightest = surplus[np.argsort(mix.weight[surplus], kind="stable")[: (len(surplus) + 1) // 2]]
    return ~np.isin(np.arange(len(ranked)), lightest)


def _heaviest(problem: Problem, mix: Mix, count: int) -> Bools:
    """The heaviest trees, with at least one for each block."""
    order = np.argsort(-mix.weight, kind="stable")
    priority = mix.weight.copy()
    priority[order[np.unique(problem.owner(mix.forest)[order], return_index=True)[1]]] = np.inf
    return np.asarray(np.argsort(np.argsort(-priority, kind="stable")) < count)


def best(*layouts: Layout | None) -> Layout | None:
    return min((layout for layout in layouts if layout), key=lambda layout: layout.seconds, default=None)
