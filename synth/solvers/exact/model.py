"""What all encodings share: steps that last whole rounds, and links that carry so many chunks in each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from synth.collective import Collective
from synth.errors import SynthError
from synth.solvers.effort import Effort
from synth.solvers.exact.network import Network

Variable = Any  # of CP-SAT, or a sum of them
Row = tuple[int, int, int, int, int]  # step, src, dst, chunk, op
total = cp_model.LinearExpr.sum

_POLL_SECONDS = 0.05


class Instance(NamedTuple):
    """`chunks` equal chunks per block, in `steps` steps that last at most `rounds` rounds together."""

    chunks: int
    steps: int
    rounds: int

    def __str__(self) -> str:
        return f"({self.chunks}, {self.steps}, {self.rounds})"


class Model(ABC):
    """A CP-SAT model of the sends of the stored chunks. Stored chunk c is part of `block[c]`."""

    work_on_clauses = 1.0

    def __init__(
        self, network: Network, collective: Collective, block: list[int], instance: Instance
    ) -> None:
        self.network, self.collective, self.block = network, collective, block
        self.steps, self.ranks = range(instance.steps), range(network.ranks)
        self.sat, self.solver = cp_model.CpModel(), cp_model.CpSolver()
        self._traffic: defaultdict[tuple[int, int], list[Variable]] = defaultdict(list)
        self.encode()
        self._limit_links(instance)

    @staticmethod
    def size_per_step(pairs: int, collective: Collective, block: list[int]) -> int:
        """About how many terms each step adds to the model."""
        return pairs * len(block)

    @abstractmethod
    def encode(self) -> None:
        """Create the sends, and require that they implement the collective."""

    @abstractmethod
    def rows(self) -> list[Row]:
        """The sends of the solution."""

    def new_send(self, step: int, pair: int, most: int = 1) -> Variable:
        """The number of chunks in a send, which counts against the links of the pair's route."""
        send = self.sat.new_int_var(0, most, "")
        self._traffic[step, pair].append(send)
        return send

    def exclude_solution(self) -> None:
        """Rule out the last solution of a model whose sends are all Boolean."""
        sends = (send for sends in self._traffic.values() for send in sends)
        self.sat.add_bool_or([~send if self.solver.value(send) else send for send in sends])

    def solve(self, effort: Effort) -> bool | None:
        """Whether there is a solution, or None if the effort ran out first."""
        # Clause learning alone finds most schedules far sooner; proofs by counting need the relaxation.
        found = self._run(effort.part(1 / 2, self.work_on_clauses), relaxation=False)
        return self._run(effort, relaxation=True) if found is None else found

    def _run(self, effort: Effort, *, relaxation: bool) -> bool | None:
        if effort.exhausted:
            return None
        settings = self.solver.parameters
        settings.num_workers = 1  # several would race, and the answer would vary
        settings.linearization_level = int(relaxation)
        settings.catch_sigint_signal = False
        settings.max_time_in_seconds = effort.seconds_left
        settings.max_deterministic_time = effort.budget - effort.spent
        # Python only sees Ctrl-C while its main thread is outside the solver.
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self.solver.solve, self.sat)
            try:
                while not (wait([running], _POLL_SECONDS).done or effort.interrupt.is_set()):
                    pass
            finally:
                while not running.done():
                    self.solver.stop_search()
                    wait([running], _POLL_SECONDS)
        effort.spend(self.solver.response_proto.deterministic_time)
        status = running.result()
        if status == cp_model.MODEL_INVALID:
            raise SynthError(f"CP-SAT rejects the model: {self.sat.validate()}; ask for fewer rounds")
        return None if status == cp_model.UNKNOWN else bool(status != cp_model.INFEASIBLE)

    def _limit_links(self, instance: Instance) -> None:
        longest = instance.rounds - instance.steps + 1
        rounds = [self.sat.new_int_var(1, longest, "") for _ in self.steps]
        self.sat.add(total(rounds) == instance.rounds)
        for weight, capacity in zip(self.network.weight.T, self.network.capacity.tolist(), strict=True):
            users = [(pair, int(weight[pair])) for pair in np.flatnonzero(weight).tolist()]
            for step in self.steps:
                load = total([share * total(self._traffic[step, pair]) for pair, share in users])
                self.sat.add(load <= capacity * rounds[step])
