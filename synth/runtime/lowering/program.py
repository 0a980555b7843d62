"""The fused kernel's program: the instructions of an island's ranks, whatever the size of the call.

An *instruction* reads its operands, combines them, and stores the result at its targets, so receiving,
reducing and forwarding are one pass. It runs in the step in which the schedule sends its result; a value that
leaves in several steps has an instruction for each. Operands and targets are its *ports*.

Where a send's data lies depends on the transport between its two ranks:

    peer memory    in the receiver's buffer or, where its arrays can be reached, in its output
    host memory    in the sender's host buffer, once for all who read it
    network        in a message, which NCCL moves between two launches of the kernel

With the first two, a *connection* joins the target to the operand. With the third each end is a *transfer*.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import InputError
from synth.runtime.lowering.compute import PLAIN, Compute
from synth.schedule.dataflow import INPUT, Dataflow, Slots, slots_of
from synth.schedule.table import Schedule
from synth.topology.groups import physical

MOST_PORTS = 32  # one for each lane of a warp
MOST_RANKS = MOST_OPERANDS = MOST_PORTS - 2  # a sum of all ranks leaves two targets
MOST_STEPS = 4000
UNCONNECTED = -1
NETWORK_BEATS = 2  # per step, so that the network has a beat of its own while the kernel goes on
_ELSEWHERE = -1


class Transport(IntEnum):
    PEER = 0
    HOST = 1
    NETWORK = 2


@dataclass(frozen=True, eq=False)
class Island:
    """The `ranks` of one machine, which a program numbers from 0, and the transport between each two.

    All other ranks are reached over the network. `has_network` is the same for all islands of a job.
    """

    ranks: tuple[int, ...]
    transport: Ints
    has_network: bool = False


class Storage(IntEnum):
    BUFFER = 0
    INPUT = 1
    OUTPUT = 2
    MESSAGE = 3
    HOST = 4


class Access(NamedTuple):
    """Whether ranks may read each other's input and write each other's output; and if any is in place."""

    reads: bool = False
    writes: bool = False
    in_place: bool = False


class Instructions(NamedTuple):
    """Those of one chunk on one rank are listed in the order in which they run."""

    chunk: Ints
    rank: Ints
    step: Ints
    divisor: Ints
    operands: Ints
    ports: Ints


class Ports(NamedTuple):
    """Instruction by instruction: its operands from left to right, and then its targets."""

    memory: Ints
    owner: Ints  # the rank whose memory it is
    offset: Ints  # of the block in an array, in units; in a message, the number of the transfer
    connection: Ints
    halvings: Ints  # of an operand, for an average
    is_narrow: Ints  # packed in a buffer or a message, and rounded in an array


class Connections(NamedTuple):
    """From instruction `source` to instruction `user`. Within one rank they need no flags."""

    source: Ints
    user: Ints
    buffered: Bools
    hosted: Bools
    holder: Ints  # the connection in whose cells the data lies: this one, or the first of a host buffer's


class Transfers(NamedTuple):
    """The ends of sends over the network. `peer` is the other end, by its rank in the job."""

    rank: Ints
    peer: Ints
    outgoing: Ints
    chunk: Ints
    step: Ints
    is_narrow: Ints
    used: Ints  # the step of the instruction that writes or reads it


@dataclass(frozen=True, eq=False)
class FusedProgram:
    slots: Slots
    ranks: int
    slices: int
    instructions: Instructions
    ports: Ports
    connections: Connections
    transfers: Transfers
    compute: Compute
    on_a_mesh: bool  # links join GPUs directly, so each has several to keep busy

    @cached_property
    def remote(self) -> Bools:
        """Per connection, whether it joins two ranks."""
        return np.asarray(
            self.instructions.rank[self.connections.source] != self.instructions.rank[self.connections.user]
        )

    @cached_property
    def works_on(self) -> Ints:
        """Shape (ranks, chunks): 1 where the rank has an instruction for the chunk."""
        found = np.zeros((self.ranks, len(self.slots.block)), np.int64)
        found[self.instructions.rank, self.instructions.chunk] = 1
        return found

    @cached_property
    def holding_memory(self) -> Ints:
        """Per connection, whose buffer holds its data: the receiver's number, or `ranks` + the sender's."""
        sender, receiver = (self.instructions.rank[end] for end in self.connections[:2])
        return np.where(self.connections.hosted, self.ranks + sender, receiver)

    def reached(self, *memory: Storage) -> Bools:
        """Shape (ranks, ranks): whether one rank accesses such memory of another."""
        found, kind = np.zeros((self.ranks, self.ranks), bool), np.isin(self.ports.memory, memory)
        found[self.instructions.rank.repeat(self.instructions.ports)[kind], self.ports.owner[kind]] = True
        return found & ~np.eye(self.ranks, dtype=bool)


def compile_program(
    schedule: Schedule, access: Access, island: Island, compute: Compute = PLAIN, *, at_once: bool = False
) -> FusedProgram:
    """It covers the whole island, since a sender must know where its receivers keep their buffers.

    With `at_once`, a value leaves for all its users in the island when the first is due.
    """
    if schedule.depth > MOST_STEPS:
        raise InputError(f"a table of {schedule.depth} steps is too deep for the fused kernel; use nccl")
    return _Compiler(Dataflow.of(schedule, island.ranks), access, island, compute, at_once).program()


class _Port(NamedTuple):
    memory: Storage
    owner: int
    offset: int = 0
    connection: int = UNCONNECTED
    halvings: int = 0
    is_narrow: bool = False


class _Instruction(NamedTuple):
    chunk: int
    rank: int
    step: int
    divisor: int
    operands: list[_Port]
    targets: list[_Port]


class _Compiler:
    def __init__(
        self, flow: Dataflow, access: Access, island: Island, compute: Compute, at_once: bool
    ) -> None:
        self.flow, self.access, chunks = flow, access, np.arange(flow.schedule.chunks)
        self.slots = [slots_of(flow.schedule, rank, chunks) for rank in island.ranks]
        self.chunk, self.job_rank, self.step, self.divisor, self.halvings, self.is_result = (
            each.tolist() for each in flow.values[:-1]
        )
        self.compute, self.is_narrow = compute, (flow.values.is_narrow & bool(compute.wire)).tolist()
        number = {rank: number for number, rank in enumerate(island.ranks)}
        self.rank = [number.get(rank, _ELSEWHERE) for rank in self.job_rank]
        self.transport = np.pad(island.transport, (0, 1), constant_values=Transport.NETWORK).tolist()
        self.at_once = {Transport.HOST, Transport.PEER} if at_once else {Transport.HOST}
        self.beats = NETWORK_BEATS if island.has_network else 1
        self.operands = flow.operands()
        self.users: list[list[int]] = [[] for _ in self.step]
        for operand, user in np.column_stack(flow.edges).tolist():
            self.users[operand].append(user)
        # In place, a result overwrites its rank's input. It contains that input, so it follows a lone reader.
        # It follows several only if they and it are the work of one warp, so those stay on their rank.
        self.private = {
            (self.chunk[value], self.rank[value])
            for value, step in enumerate(self.step)
            if access.in_place and step == INPUT and len(self.users[value]) > 1
        }
        self.instructions: list[_Instruction] = []
        self.connections = 0
        self.transfers: list[tuple[int, ...]] = []
        self.port_of: dict[tuple[int, int], _Port] = {}  # where a user finds an operand

    def program(self) -> FusedProgram:
        for value in np.argsort(self.flow.values.step, kind="stable").tolist():
            if self.rank[value] != _ELSEWHERE:
                self._compile(value)
        rows = [
            (*each[:4], len(each.operands), len(each.operands + each.targets)) for each in self.instructions
        ]
        instructions = Instructions(*np.array(rows, np.int64).reshape(-1, 6).T)
        instructions = instructions._replace(step=instructions.step * self.beats)
        listed = [port for each in self.instructions for port in each.operands + each.targets]
        ports = Ports(*np.array(listed, np.int64).reshape(-1, 6).T)

        of_port = np.arange(len(rows)).repeat(instructions.ports)

        # Each connection is named twice, by its source first.
        named = np.flatnonzero(ports.connection != UNCONNECTED)
        ends = named[np.argsort(ports.connection[named], kind="stable")].reshape(-1, 2).T
        (source, user), memory = of_port[ends], ports.memory[ends[0]]
        hosted, holder = memory == Storage.HOST, np.arange(len(source))
        _, first, whose = np.unique(source[hosted], return_index=True, return_inverse=True)
        holder[hosted] = holder[hosted][first][whose]
        connections = Connections(source, user, hosted | (memory == Storage.BUFFER), hosted, holder)

        used, in_message = np.zeros(len(self.transfers), np.int64), ports.memory == Storage.MESSAGE
        used[ports.offset[in_message]] = instructions.step[of_port[in_message]]
        transfers = Transfers._make([*np.array(self.transfers, np.int64).reshape(-1, 6).T, used])
        links = physical(self.flow.schedule.topology)
        on_a_mesh = bool((np.maximum(links.tail, links.head) < links.ranks).any())
        slots, slices = self.slots[0], self.flow.schedule.slices
        return FusedProgram(
            slots,
            len(self.slots),
            slices,
            instructions,
            ports,
            connections,
            transfers,
            self.compute,
            on_a_mesh,
        )

    def _compile(self, value: int) -> None:
        chunk, rank, is_input = self.chunk[value], self.rank[value], self.step[value] == INPUT
        sends: dict[int, list[int]] = defaultdict(list)
        targets = [self._output(value)] if self.is_result[value] and not self._lands(value) else []
        # What goes through host memory is written once, when its first reader is due.
        others = (user for user in self.users[value] if self.rank[user] != rank)
        together = {user for user in others if self._between(value, user) in self.at_once}
        first_due = min((self.step[user] for user in together), default=0)
        for user in self.users[value]:
            if is_input and (self.rank[user] == rank or self._is_fetched(value, user)):
                self.port_of[value, user] = self._input(value)
            elif self.rank[user] == rank:
                targets.append(self._connect(value, user))
            else:
                sends[first_due if user in together else self.step[user]].append(user)
        if not (sends or targets) and (is_input or self._lands(value)):
            return

        operands = [self._operand(operand, value) for operand in self.operands[value]] or [self._input(value)]
        divisor, due = self.divisor[value], sorted(sends.items()) or [(self.step[value] + 1, [])]
        while len(operands) > MOST_OPERANDS:  # a sum over many machines
            part = self._new_connection(_Port(Storage.BUFFER, rank))
            self.instructions.append(
                _Instruction(chunk, rank, due[0][0], 0, operands[:MOST_OPERANDS], [part])
            )
            operands = [part, *operands[MOST_OPERANDS:]]
        while due:
            step, users = due.pop(0)
            # Each rank starts at another peer. One port stays free, to pass the value on.
            users.sort(key=lambda user: (self.rank[user] - rank) % len(self.slots))
            room = MOST_PORTS - 1 - len(operands) - len(targets)
            due[:0] = [(step, users[room:])] * (len(users) > room)
            targets += [self._connect(value, user) for user in users[:room]]
            self.instructions.append(_Instruction(chunk, rank, step, divisor, operands, targets))
            if is_input or self.is_result[value]:
                operands = operands if is_input else [self._output(value)]
            elif due:
                operands = [self._new_connection(self._port(value, Storage.BUFFER))]
                targets += operands
            divisor, targets = 0, []

    def _operand(self, value: int, user: int) -> _Port:
        port = self.port_of.get((value, user)) or self._transfer(user, value, self.step[user], outgoing=False)
        return port._replace(halvings=self.halvings[user] - self.halvings[value])

    def _between(self, value: int, user: int) -> int:
        ends = self.rank[value], self.rank[user]
        return Transport.PEER if ends[0] == ends[1] else int(self.transport[ends[0]][ends[1]])

    def _is_fetched(self, value: int, user: int) -> bool:
        """Whether the user reads this input where it lies. A copy is better written by its owner."""
        reduces = len(self.operands[user]) > 1 and self._between(value, user) == Transport.PEER
        return self.access.reads and reduces and (self.chunk[value], self.rank[value]) not in self.private

    def _lands(self, value: int) -> bool:
        """Whether its sender writes it straight into the output."""
        operands = self.operands[value]
        copied = (
            len(operands) == 1
            and self.is_result[value]
            and self._between(operands[0], value) == Transport.PEER
        )
        return self.access.writes and copied and (self.chunk[value], self.rank[value]) not in self.private

    def _connect(self, value: int, user: int) -> _Port:
        if (transport := self._between(value, user)) == Transport.NETWORK:
            return self._transfer(value, user, self.step[user], outgoing=True)
        if transport == Transport.HOST:
            port = self._port(value, Storage.HOST)
        else:
            port = (
                self._output(user)
                if self._lands(user)
                else self._port(value, Storage.BUFFER)._replace(owner=self.rank[user])
            )
        if port.memory != Storage.OUTPUT or self.users[user]:
            port = self._new_connection(port)
        self.port_of[value, user] = port
        return port

    def _transfer(self, mine: int, theirs: int, step: int, *, outgoing: bool) -> _Port:
        rank, is_narrow = self.rank[mine], self.is_narrow[mine if outgoing else theirs]
        self.transfers.append(
            (rank, self.job_rank[theirs], outgoing, self.chunk[mine], step * self.beats, is_narrow)
        )
        return _Port(Storage.MESSAGE, rank, len(self.transfers) - 1, is_narrow=is_narrow)

    def _new_connection(self, port: _Port) -> _Port:
        self.connections += 1
        return port._replace(connection=self.connections - 1)

    def _port(self, value: int, memory: Storage, offset: int = 0) -> _Port:
        return _Port(memory, self.rank[value], int(offset), is_narrow=self.is_narrow[value])

    def _input(self, value: int) -> _Port:
        return self._port(value, Storage.INPUT, self.slots[self.rank[value]].input_block[self.chunk[value]])

    def _output(self, value: int) -> _Port:
        return self._port(value, Storage.OUTPUT, self.slots[self.rank[value]].output_block[self.chunk[value]])
