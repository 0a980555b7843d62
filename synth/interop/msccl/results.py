"""Follow every contribution through an algorithm, and compare the outputs with the collective's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Protocol, TypeAlias, TypeVar

from synth.interop.msccl.algorithm import READING, SENDING, WRITING, Algorithm, Finding, Memory, sizes
from synth.interop.msccl.ordering import Event
from synth.interop.msccl.targets import COLLECTIVES
from synth.words import listed

Symbol = TypeVar("Symbol")

_RANKS_SHOWN = 8

_Content: TypeAlias = tuple[int, int] | Finding
"""An offset in the input and the tree that sums it over some ranks, or the fault that spoilt the chunk.

A fault counts only if it reaches an output.
"""


class Symbols(Protocol[Symbol]):
    """What stands for a chunk's content."""

    def given(self, rank: int, chunks: int) -> list[Symbol]:
        """The input of a rank."""

    def unwritten(self, event: Event, chunk: str) -> Symbol:
        """What a step finds in a chunk that nothing has written."""

    def received(self, event: Event, values: list[Symbol]) -> list[Symbol]: ...

    def added(self, event: Event, a: Symbol, b: Symbol) -> Symbol: ...


def replay(
    algorithm: Algorithm, order: list[Event], memory: Memory, symbols: Symbols[Symbol]
) -> tuple[list[Symbol | None], list[Event | None]]:
    """Execute on symbols instead of numbers: what each cell ends with, and the step that put it there."""
    cells: list[Symbol | None] = [None] * memory.cells
    writers: list[Event | None] = [None] * memory.cells
    for gpu in algorithm.gpus:
        start, inputs = memory.starts[gpu.id]["i"], sizes(algorithm, gpu)[0]
        cells[start : start + inputs] = symbols.given(gpu.id, inputs)

    def read(event: Event, buffer: str, offset: int) -> list[Symbol]:
        start = memory.starts[event.gpu][buffer] + offset
        return [
            symbols.unwritten(event, f"{buffer}[{chunk}]") if value is None else value
            for chunk, value in enumerate(cells[start : start + event.step.count], offset)
        ]

    in_flight: dict[Event, list[Symbol]] = {}
    for event in order:
        step, operands = event.step, []
        if step.operation == "re":
            operands.append(read(event, step.dst_buffer, step.dst_offset))
        if step.operation in READING:
            operands.append(read(event, step.src_buffer, step.src_offset))
        if event.sender:
            operands.append(symbols.received(event, in_flight.pop(event.sender)))
        values = operands[0]
        if len(operands) == 2:
            values = [symbols.added(event, a, b) for a, b in zip(*operands, strict=True)]
        if step.operation in SENDING:
            in_flight[event] = values
        if step.operation in WRITING:
            start = memory.starts[event.gpu][step.dst_buffer] + step.dst_offset
            cells[start : start + step.count] = values
            writers[start : start + step.count] = [event] * step.count
    return cells, writers


class Outputs:
    """What a race-free algorithm leaves in its buffers. Its root is inferred unless given."""

    def __init__(self, algorithm: Algorithm, order: list[Event], memory: Memory, root: int | None) -> None:
        self.algorithm, self.memory, self.name = algorithm, memory, COLLECTIVES[algorithm.collective]
        self.inputs, self.outputs = sizes(algorithm, algorithm.gpus[0])
        self.sums = _SumTrees(algorithm.ranks)
        self.cells, self.writers = replay(algorithm, order, memory, self.sums)
        self.root = self._likeliest_root() if root is None else root

    def findings(self, in_place: bool) -> Iterator[Finding]:
        ranks = range(self.algorithm.ranks)
        for rank in [self.root] if self.name in ("reduce", "gather") and self.root is not None else ranks:
            yield from self._wrong_outputs(rank, self.root)
        if self.name == "allreduce":
            yield from self._unequal_sums()
        if not in_place:
            for rank in ranks:
                yield from self._changed_input(rank)

    def _likeliest_root(self) -> int | None:
        ranks = range(self.algorithm.ranks)
        if self.name in ("reduce", "gather"):
            return min(ranks, key=lambda rank: sum(1 for _ in self._wrong_offsets(rank, rank)))
        if self.name in ("broadcast", "scatter"):
            trees = Counter(
                held[1] for rank in ranks for held in self._output(rank) if isinstance(held, tuple)
            )
            return max(ranks, key=lambda rank: trees[rank])
        return None

    def _output(self, rank: int) -> list[_Content | None]:
        start = self.memory.starts[rank]["o"]
        return self.cells[start : start + self.outputs]

    def _expected(self, rank: int, offset: int, root: int | None) -> tuple[int, int]:
        """The input offset and the contributors of one chunk of an output."""
        share = self.algorithm.chunks // self.algorithm.ranks
        if self.name in ("allgather", "gather", "alltoall"):
            owner, part = divmod(offset, share)
            return part + rank * share * (self.name == "alltoall"), 1 << owner
        if self.name in ("reducescatter", "scatter"):
            offset += rank * share
        everyone = (1 << self.algorithm.ranks) - 1
        return offset, 1 << (root or 0) if self.name in ("broadcast", "scatter") else everyone

    def _wrong_offsets(self, rank: int, root: int | None) -> Iterator[int]:
        for offset, held in enumerate(self._output(rank)):
            found = (held[0], self.sums.contributors[held[1]]) if isinstance(held, tuple) else None
            if found != self._expected(rank, offset, root):
                yield offset

    def _wrong_outputs(self, rank: int, root: int | None) -> Iterator[Finding]:
        """One finding for each step at fault, and one for all that no step writes."""
        blamed: set[Event | None] = set()
        for offset in self._wrong_offsets(rank, root):
            cell = self.memory.starts[rank]["o"] + offset
            held, writer = self.cells[cell], self.writers[cell]
            if isinstance(held, Finding):
                yield held
            elif writer not in blamed:
                blamed.add(writer)
                wanted = _describe(*self._expected(rank, offset, root))
                if writer is None or held is None:
                    yield Finding(
                        "error", "result", f"no step writes o[{offset}], which must hold {wanted}", rank
                    )
                else:
                    message = (
                        f"it leaves {self.sums.describe(*held)} in o[{offset}], which must hold {wanted}"
                    )
                    yield writer.finding("result", message + _pairing(writer))

    def _unequal_sums(self) -> Iterator[Finding]:
        first, contributors = self._output(0), self.sums.contributors
        for rank in range(1, self.algorithm.ranks):
            for offset, (a, b) in enumerate(zip(first, self._output(rank), strict=True)):
                if not (isinstance(a, tuple) and isinstance(b, tuple)) or a[1] == b[1]:
                    continue
                writer = self.writers[self.memory.starts[rank]["o"] + offset]
                if writer and contributors[a[1]] == contributors[b[1]]:
                    message = f"GPU 0 groups the sum in o[{offset}] differently, so floats can differ"
                    yield writer.finding("grouping", message, "warning")
                    return

    def _changed_input(self, rank: int) -> Iterator[Finding]:
        start = self.memory.starts[rank]["i"]
        for offset in range(self.inputs):
            if (writer := self.writers[start + offset]) and self.cells[start + offset] != (offset, rank):
                yield writer.finding(
                    "input", f"it overwrites i[{offset}], which the caller may need", "warning"
                )
                return


class _SumTrees:
    """Trees 0 to N - 1 are the ranks' own inputs. Equal trees have equal numbers."""

    def __init__(self, ranks: int) -> None:
        self.contributors = [1 << rank for rank in range(ranks)]  # per tree, one bit for each rank
        self.trees: dict[tuple[int, int], int] = {}

    def given(self, rank: int, chunks: int) -> list[_Content]:
        return [(offset, rank) for offset in range(chunks)]

    def unwritten(self, event: Event, chunk: str) -> _Content:
        return event.finding("result", f"it reads {chunk}, which nothing has written yet")

    def received(self, event: Event, values: list[_Content]) -> list[_Content]:
        return values

    def added(self, event: Event, a: _Content, b: _Content) -> _Content:
        if isinstance(a, Finding) or isinstance(b, Finding):
            return a if isinstance(a, Finding) else b
        if a[0] != b[0]:
            message = f"it adds different chunks, {self.describe(*a)} and {self.describe(*b)}"
            return event.finding("result", message + _pairing(event))
        pair = (a[1], b[1]) if a[1] < b[1] else (b[1], a[1])
        if (tree := self.trees.get(pair)) is None:
            left, right = self.contributors[a[1]], self.contributors[b[1]]
            if left & right:
                message = f"it counts {_describe(a[0], left & right)} twice: both operands already hold it"
                return event.finding("result", message + _pairing(event))
            tree = self.trees[pair] = len(self.contributors)
            self.contributors.append(left | right)
        return a[0], tree

    def describe(self, offset: int, tree: int) -> str:
        return _describe(offset, self.contributors[tree])


def _describe(offset: int, contributors: int) -> str:
    ranks = [str(rank) for rank in range(contributors.bit_length()) if contributors >> rank & 1]
    if len(ranks) == 1:
        return f"i[{offset}] of GPU {ranks[0]}"
    return f"the sum of i[{offset}] over GPUs {listed(ranks, _RANKS_SHOWN)}"


def _pairing(event: Event) -> str:
    return f" (messages pair up in order, and this one is from {event.sender})" if event.sender else ""
