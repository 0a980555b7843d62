"""The program for one grid: every chunk's journey, and what the steps cost.

A message is done after its latency plus the busy time of its busiest link. Equivalently, a link is done after
its busy time plus the latency of its slowest user, and a step ends with its last link, which needs no big M.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from synth.schedule.table import Schedule, Sends
from synth.solvers.flow.forest import Forest
from synth.solvers.milp.grid import Grid
from synth.solvers.milp.journey import Journey
from synth.solvers.milp.program import Program, Sum, Variable, total

MICROSECOND = 1e-6  # the unit of the objective


class Model:
    def __init__(self, grid: Grid, size: float) -> None:
        self.grid, self.quotient = grid, grid.problem.quotient
        self.program = Program(grid.problem.collective.name)
        self.journeys = [Journey(self.program, grid, chunk) for chunk in range(len(grid.guess))]
        self.orbit = self.quotient.orbit.tolist()
        self.latency = (self.quotient.latency + self.quotient.topology.step_overhead) / MICROSECOND

        problem = grid.problem
        carried = size * problem.collective.block_fraction * problem.copies[problem.owner(grid.guess)]
        traffic: list[dict[int, dict[Variable, float]]] = [defaultdict(dict) for _ in range(grid.steps)]
        for journey, chunk_bytes in zip(self.journeys, (carried * grid.weight).tolist(), strict=True):
            for (step, src, dst), _, variable in journey.sends:
                traffic[step][self.orbit[src][dst]][variable] = chunk_bytes
        lengths = [self._length(step, sends) for step, sends in enumerate(traffic)]
        self.program.lp.setObjective(total(lengths))

    @property
    def seconds(self) -> float:
        """The objective at the variables' present values."""
        return float(self.program.lp.objective.value()) * MICROSECOND

    def cut_off(self, seconds: float) -> None:
        self.program.at_most(self.program.lp.objective.copy(), seconds / MICROSECOND)

    def schedule(self) -> Schedule:
        """The schedule at the variables' present values."""
        rows = [
            (*hop, journey.chunk, op)
            for journey in self.journeys
            for hop, op, variable in journey.sends
            if variable.varValue > 0.5
        ]
        forest = Forest(self.grid.guess.block, Sends.of(*np.reshape(rows, (-1, 5)).T))
        return self.grid.problem.schedule(forest, self.grid.weight, "milp")

    def _length(self, step: int, traffic: dict[int, dict[Variable, float]]) -> Variable:
        """`traffic` has, per orbit of pairs, the bytes of each send that the step may make."""
        program, quotient = self.program, self.quotient
        message = {
            orbit: program.ceiling(f"message_{step}_{orbit}", [total([send]) for send in sends], binary=True)
            for orbit, sends in traffic.items()
        }
        # What each pair of an orbit sends, in its busiest link's microseconds, which keeps the rows scaled.
        slowest = quotient.slowness
        volume = {}
        for orbit, sends in traffic.items():
            scale = float(slowest[orbit] / quotient.pairs[orbit] / MICROSECOND)
            load = Sum({send: sent * scale for send, sent in sends.items()})
            volume[orbit] = program.ceiling(f"volume_{step}_{orbit}", [load])

        floor, least = self._latencies(step, message)
        finishes = [floor]
        per_byte, per_message = quotient.per_byte.tocsc(), quotient.per_message.toarray() / MICROSECOND
        for row in range(quotient.rows):
            entries = slice(*per_byte.indptr[row : row + 2])
            users = zip(per_byte.indices[entries].tolist(), per_byte.data[entries].tolist(), strict=True)
            busy, waits = Sum(), []
            for orbit, seconds in users:
                if orbit in traffic:
                    busy[volume[orbit]] = seconds / float(slowest[orbit])
                    if per_message[orbit, row]:
                        busy[message[orbit]] = float(per_message[orbit, row])
                    if extra := float(self.latency[orbit] - self.latency.min()):
                        waits.append(Sum({message[orbit]: extra}))
            if waits:
                busy[program.ceiling(f"wait_{step}_{row}", waits)] = 1
            if busy:
                finishes.append(busy + least)
        return program.ceiling(f"length_{step}", finishes)

    def _latencies(self, step: int, message: dict[int, Variable]) -> tuple[Sum, Sum]:
        """The latency of the step's slowest route, and the part that any step pays unless it is empty."""
        levels, level_of = np.unique(self.latency, return_inverse=True)
        level = level_of.tolist()
        floor, least = Sum(), Sum()
        slower: list[Sum] = []
        for index, rise in reversed(list(enumerate(np.diff(levels, prepend=0).tolist()))):
            reasons = slower + [total([sent]) for orbit, sent in message.items() if level[orbit] == index]
            # Sends that exclude each other add up, which lifts the relaxation's bound.
            for sends in (sends for journey in self.journeys for sends in journey.exclusive):
                if sends[0][0][0] == step:
                    slow = [x for (_, src, dst), x in sends if level[self.orbit[src][dst]] >= index]
                    reasons += [total(slow)] if len(slow) > 1 else []
            reached = self.program.ceiling(f"latency_{step}_{index}", reasons, binary=True)
            floor[reached] = rise
            least, slower = Sum({reached: rise}), [total([reached])]
        return floor, least
