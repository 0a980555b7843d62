"""Turn an MSCCL program into a `Schedule` that moves the same data between the same GPUs."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from synth.collective import Collective
from synth.errors import InputError, InvalidScheduleError, SynthError
from synth.interop.msccl.buffers import COLLECTIVES, Memory, modes, sizes
from synth.interop.msccl.check import analyse
from synth.interop.msccl.events import Event
from synth.interop.msccl.findings import errors
from synth.interop.msccl.program import Program
from synth.interop.msccl.replay import replay
from synth.interop.msccl.slots import Grouping, NoTableError, Value, sends_of_chunk
from synth.schedule.table import Schedule, Sends
from synth.schedule.verify import verify
from synth.topology.graph import Topology
from synth.topology.routes import routable


def to_schedule(program: Program, topology: Topology, root: int | None = None) -> Schedule:
    """The verified schedule of a right program, which need not be within any runtime's limits.

    The XML has no steps, so each message takes the earliest that it can. A wrong program raises
    `InvalidScheduleError`, and one that no send table can express raises `SynthError`.
    """
    if program.ranks != topology.ranks:
        raise InputError(
            f"the program is for {program.ranks} GPUs, but {topology.name} has {topology.ranks}; "
            "choose another topology, or shape this one with --nodes or --gpus"
        )
    analysis = analyse(program, root)
    for fault in errors(analysis.findings):
        raise InvalidScheduleError(str(fault))
    if program.collective not in COLLECTIVES:
        raise InputError(
            f'coll="{program.collective}" defines no result; name the collective that it performs'
        )
    order = analysis.order
    _check_routes(order, topology)
    collective = Collective.named(COLLECTIVES[program.collective], program.ranks, analysis.root)

    chunks, refusals = _chunks(program, collective, order), []
    for grouping in Grouping if collective.name == "allreduce" else [Grouping.ON_ARRIVAL]:
        try:
            return _verified(topology, collective, chunks, grouping)
        except (NoTableError, InvalidScheduleError) as error:
            refusals.append(error)
    raise SynthError(f"the program is right, but has no equivalent send table: {refusals[0]}")


def _check_routes(order: list[Event], topology: Topology) -> None:
    has_route = routable(topology)
    for event in order:
        if event.sender and not has_route[event.sender.gpu, event.gpu]:
            raise SynthError(
                f"{event.sender}: it sends to GPU {event.gpu}, but {topology.name} has no route between the "
                "two; choose the topology that the program was made for"
            )


class _Provenance:
    """Symbols that remember how each value came about. Chunks that take the same steps share them."""

    def __init__(self, order: list[Event]) -> None:
        # An event's step is the most messages on any chain of waits that leads to it.
        self.steps: dict[Event | None, int] = {None: 0}
        for event in order:
            arrival = self.steps[event.sender] + 1 if event.sender else 0
            self.steps[event] = max(arrival, *(self.steps[other] for other in (event.previous, *event.waits)))
        self.known: dict[tuple[Event | Value, ...], Value] = {}

    def given(self, rank: int, chunks: int) -> list[Value]:
        return [Value(rank)] * chunks

    def unwritten(self, event: Event, chunk: str) -> Value:
        return Value(event.gpu)  # the check has shown that it reaches no output

    def received(self, event: Event, values: list[Value]) -> list[Value]:
        step = self.steps[event.sender]
        arrivals = {value: Value(event.gpu, event, step, source=value) for value in set(values)}
        return [arrivals[value] for value in values]

    def added(self, event: Event, a: Value, b: Value) -> Value:
        if (key := (event, a, b)) not in self.known:
            self.known[key] = Value(event.gpu, event, operands=(a, b))
        return self.known[key]


_Chunks = Counter[tuple[int, tuple[Value, ...]]]
"""A chunk of the schedule is a block and what the ranks end with. It stands for so many of the program's."""


def _chunks(program: Program, collective: Collective, order: list[Event]) -> _Chunks:
    memory = Memory.of(program, modes(program)[0])
    cells, _ = replay(program, order, memory, _Provenance(order))
    ranks, outputs = program.ranks, sizes(program, program.gpus[0])[1]
    per_block = round(program.chunks * collective.block_fraction)
    results: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
    for rank in range(ranks):
        needed = np.flatnonzero(collective.needs(np.arange(collective.blocks), rank)).tolist()
        start = memory.starts[rank]["o"]
        # An output is the blocks that its rank needs, in order.
        for offset, value in enumerate(cells[start : start + outputs] if needed else []):
            assert value
            results[needed[offset // per_block], offset % per_block].append(value)
    return Counter((block, tuple(values)) for (block, _), values in results.items())


def _verified(topology: Topology, collective: Collective, chunks: _Chunks, grouping: Grouping) -> Schedule:
    rows = [
        (step, src, dst, chunk, op)
        for chunk, (_, results) in enumerate(chunks)
        for step, src, dst, op in sends_of_chunk(results, grouping)
    ]
    sends = Sends.of(*np.array(rows, np.int64).reshape(-1, 5).T).without_idle_steps()
    block, count = np.array([block for block, _ in chunks]), np.array(list(chunks.values()))
    share = count / np.bincount(block, count)[block]
    schedule = Schedule.build(topology, collective, block, share, sends, method="msccl")
    verify(schedule)
    return schedule
