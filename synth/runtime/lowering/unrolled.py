"""A rank's part of a small program as straight-line CUDA, for unrolled.cu.

An interpreter spends over a microsecond on each instruction, in decoding it and in finding its addresses.
Here all of that is constants, so that a small call is as fast as a kernel written for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.runtime.lowering.program import UNCONNECTED, FusedProgram, Storage

_POLLED_AT_ONCE = 8


class Unrolled(NamedTuple):
    code: str
    chunks: int


def cells_of(program: FusedProgram) -> Ints:
    """Per connection between two ranks, the number of the receiver's cell that takes a row of it."""
    receiver = program.instructions.rank[program.connections.user]
    into = program.remote & (receiver == np.arange(program.ranks)[:, None])
    return np.asarray((into * (into.cumsum(axis=1) - 1)).sum(axis=0))


def count_cells(program: FusedProgram) -> int:
    return int(cells_of(program).max(initial=0)) + bool(program.remote.any())


def unroll(program: FusedProgram, rank: int) -> Unrolled:
    """Connections between ranks use the LL protocol in peer memory, so a direct program must have none."""
    writer, slots = _Writer(program, rank), program.slots
    for number in np.flatnonzero(program.instructions.rank == rank).tolist():
        writer.add(number)
    chunks = [
        f"{slots.start[chunk].hex()}, {slots.end[chunk].hex()}, {slots.units[chunk]}, {writer.inputs[chunk]}"
        for chunk in writer.bodies
    ]
    code = f"""
__device__ __forceinline__ Chunk chunk_of(int number) {{
{_switch([f"return {{{each}}};" for each in chunks or ["0, 0, 0, -1"]])}
}}
__device__ __forceinline__ bool run(int number, const Tile& tile, const Rows& given) {{
{_switch([" ".join([*lines, "return true;"]) for lines in writer.bodies.values() or [[]]])}
}}
"""
    return Unrolled(code, max(1, len(chunks)))


class _Writer:
    """Collects each chunk's statements. The result of instruction n is `value{n}`."""

    def __init__(self, program: FusedProgram, rank: int) -> None:
        self._program, self._rank, self._cell = program, rank, cells_of(program)
        self._ports = np.split(np.column_stack(program.ports), np.cumsum(program.instructions.ports))
        self._latest: dict[int, str] = {}
        self.bodies: dict[int, list[str]] = defaultdict(list)
        self.inputs: dict[int, int] = defaultdict(lambda: -1)

    def add(self, number: int) -> None:
        chunk, rank, _, divisor, count, _ = (int(column[number]) for column in self._program.instructions)
        ports, value, lines = self._ports[number].tolist(), f"value{number}", self.bodies[chunk]
        operands, targets = ports[:count], ports[count:]
        finishes = bool(divisor and self._program.compute.epilogue)
        lines += ["auto fetched = tile.fetch();"] * finishes
        received = self._receive(number, [port[3] for port in operands], lines)
        terms = ", ".join(received.get(port[3]) or self._operand(chunk, *port[:4]) for port in operands)
        read, written = (sum({1 << port[1] for port in part}) & ~(1 << rank) for part in (operands, targets))
        lines += [f"tile.pace({read}, true);"] * bool(read)
        combined = f"combine<{', '.join(str(port[4]) for port in operands)}>({divisor}, {terms})"
        lines.append(f"Rows {value} = {combined if count > 1 else terms};")
        lines += [f"if (!tile.finish(fetched, {value})) return false;"] * finishes
        lines += [f"tile.pace({written}, false);"] * bool(written)
        self._latest[chunk] = value
        # Sends come first, since a peer waits for them.
        sent = [port for port in targets if port[0] != Storage.OUTPUT and port[1] != rank]
        if sent:
            peers, cells = _listed(port[1] for port in sent), _listed(self._cell[port[3]] for port in sent)
            lines.append(f"tile.send({peers}, {cells}, {value});")
        for memory, owner, offset, *_ in sorted(targets, key=lambda port: port[1] == rank):
            if memory == Storage.OUTPUT:
                lines.append(f"tile.store({self._array(owner)}.output, {offset}, {value});")

    def _receive(self, number: int, connections: list[int], lines: list[str]) -> dict[int, str]:
        """Adds the wait for those that come from other ranks, and returns their names."""
        program, names = self._program, dict[int, str]()
        awaited = [each for each in connections if each != UNCONNECTED and program.remote[each]]
        for start in range(0, len(awaited), _POLLED_AT_ONCE):
            polled, got = awaited[start : start + _POLLED_AT_ONCE], f"got{number}_{start}"
            sender = program.instructions.rank[program.connections.source[polled[0]]]
            lines.append(f"Rows {got}[{len(polled)}];")
            lines.append(f"if (!tile.receive({sender}, {_listed(self._cell[polled])}, {got})) return false;")
            names |= {connection: f"{got}[{place}]" for place, connection in enumerate(polled)}
        return names

    def _operand(self, chunk: int, memory: int, owner: int, offset: int, connection: int) -> str:
        if connection != UNCONNECTED:
            return f"value{self._program.connections.source[connection]}"
        if owner != self._rank:
            return f"tile.load({self._array(owner)}.input, {offset})"
        if memory == Storage.INPUT:
            self.inputs[chunk] = offset
            return "given"
        return self._latest[chunk]  # a result that leaves again in a later step

    def _array(self, owner: int) -> str:
        return "tile.warp.call" if owner == self._rank else f"tile.warp.call.peer[{owner}]"


def _listed(numbers: Iterable[int]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def _switch(cases: list[str]) -> str:
    labels = ["default", *(f"case {number}" for number in range(1, len(cases)))]
    listed = "".join(f"    {label}: {{ {case} }}\n" for label, case in zip(labels, cases, strict=True))
    return f"  switch (number) {{\n{listed}  }}"
