"""The host's side of the fused kernels: their memory, their sources, and the arguments of a call."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from synth.runtime.backends.base import Call
from synth.runtime.backends.fused.choice import SUM_WORDS, Interpreting, Room, Unrolling
from synth.runtime.backends.kernels import ARGUMENTS, SPOILING, with_elements
from synth.runtime.buffers import DTYPES, DType
from synth.runtime.lowering.compute import PLAIN, Compute
from synth.runtime.lowering.network import MessageRing, Stage
from synth.runtime.lowering.program import Island, Storage, Transport
from synth.runtime.lowering.tasks import Tasks, Tiling
from synth.runtime.lowering.unrolled import count_cells, unroll

WARP = 32
WARPS_PER_BLOCK = 16
USHERED_WARPS = 4  # blocks of up to so many leave room for the next kernel's beside them
MOST_BLOCKS = 256
HEADER_BYTES, FAULT_AT = 4 << 10, 31 * 8
WORD_BYTES = 4 << 20  # its rows are wiped in turn, which must take under 2^16 calls
BUFFER_BYTES_PER_WARP, NETWORK_BUFFER_BYTES_PER_WARP = 64 << 10, 256 << 10
IS_RELEASED, HALTS, IS_CUT_OFF = 1, 2, 3  # words of the kernels' report
REPORT_WORDS = IS_CUT_OFF + 16 * MOST_BLOCKS
_HOST_FAULT = 30
_LEAST_BUFFER_BLOCKS = 8
_MESSAGE_SIZE_BITS = 6  # a message may be a 32nd too long, so that sizes share their tables


def _struct(**fields: str | np.dtype[Any] | tuple[np.dtype[Any], int]) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


def _each(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


CALL = _struct(
    **_each("u8", "input output tasks mine report routes unit_bytes timeout_ns buffer_bytes"),
    per_round="f8",
    **_each("u4", "rank signature warps width slices rounds peers hosted sends_to visits visitors"),
    stage=_struct(
        **_each("u8", "messages progress marker cell_bytes"),
        **_each("i4", "cells first_beat end_beat is_last"),
    ),
    spoiling=SPOILING,
    given=ARGUMENTS,
    peer=(_struct(**_each("u8", "shared input output")), WARP),
)


class PeerArrays(NamedTuple):
    """Where this rank sees its peers' inputs and outputs, if it can. `name` is the same on all ranks."""

    inputs: dict[int, int] | None = None
    outputs: dict[int, int] | None = None
    in_place: bool = False  # on any rank
    name: object = None


class KernelLaunch(NamedTuple):
    """All that a call's launches have in common. Without `messages` there is one."""

    kernel: int
    blocks: int
    threads: int
    arguments: NDArray[Any]
    messages: MessageRing | None
    stages: list[Stage]


def source(kernel: str, dtype: DType, op: str, constants: dict[str, int], compute: Compute = PLAIN) -> str:
    files = [*["links.cuh"] * ("HOPS" in constants), "flags.cuh", kernel]
    sizes = {"THREADS": WARPS_PER_BLOCK * WARP, "HEADER_BYTES": HEADER_BYTES, "WORD_BYTES": WORD_BYTES}
    return with_elements(files, dtype, op, compute, SUM_WORDS=SUM_WORDS, **sizes, **constants)


@cache
def compiled(source: str) -> Any:
    import cupy

    kernel = cupy.RawKernel(source, "fused", ("--std=c++17",))
    kernel.compile()
    return kernel


def room_of(blocks: int, island: Island) -> Room:
    """Every connection needs a few rows, however few the warps are."""
    per_warp = NETWORK_BUFFER_BYTES_PER_WARP if island.has_network else BUFFER_BYTES_PER_WARP
    return Room(
        blocks * WARPS_PER_BLOCK, max(blocks, _LEAST_BUFFER_BLOCKS) * WARPS_PER_BLOCK * per_warp, WORD_BYTES
    )


def shared_bytes(room: Room) -> int:
    return HEADER_BYTES + 4 * room.word_bytes + 2 * room.buffer_bytes


class LaunchBuilder:
    """Makes one rank's launches. `fields` and `constants` are those of all its calls.

    `shared` is where it sees its own and its peers' shared memory, and `host` its own host memory, or 0.
    """

    def __init__(
        self,
        island: Island,
        rank: int,
        blocks: int,
        shared: dict[int, int],
        host: int,
        upload: Callable[[NDArray[Any]], Any],
    ) -> None:
        self._island, self._rank, self._blocks, self._upload = (
            island,
            island.ranks.index(rank),
            blocks,
            upload,
        )
        self._shared, self._host = shared, host
        hosted = np.flatnonzero(island.transport[self._rank] == Transport.HOST).tolist()
        self._peers = [island.ranks.index(peer) for peer in shared if peer != rank]
        self.fields: dict[str, float] = {
            "mine": shared[rank],
            "buffer_bytes": room_of(blocks, island).buffer_bytes,
            "rank": self._rank,
            "peers": _mask(self._peers),
            "hosted": _mask([*hosted, _HOST_FAULT]) if hosted else 0,
        }
        self.constants = {
            "RANKS": len(island.ranks),
            "HOSTED": int(bool(hosted)),
            "NETWORK": int(island.has_network),
        }
        # Graphs may hold any table, so none is freed. They come in few sizes.
        self._dealt, self._unrolled = cache(self._deal), cache(unroll)

    def build(
        self,
        call: Call,
        way: Unrolling | Interpreting,
        arrays: PeerArrays,
        digest: str,
        paced: dict[str, int],
    ) -> KernelLaunch:
        """`digest` is the schedule's, and `paced` has the constants of emulated links, if any."""
        flow, _, length, dtype, _, compute = call.shape
        program, unit_bytes, reduces = way.program, length * dtype.itemsize, flow.collective.reduces
        visits, op = program.reached(Storage.INPUT, Storage.OUTPUT), call.op if reduces else "sum"
        described = digest, call.size, dtype, op, type(way), visits.any() and (arrays.name, arrays.in_place)
        work = compute.wire, compute.epilogue and compute.epilogue.functions, compute.grain
        constants = self.constants | paced | {"DIRECT": int(visits.any())}
        constants["WRITES"] = int(program.reached(Storage.OUTPUT)[self._rank].any())
        fields = self.fields | {
            "unit_bytes": unit_bytes,
            "signature": 1 + zlib.crc32(repr((described, work)).encode()) % 0xFFFF,
            "slices": program.slices,
            "sends_to": _mask(np.flatnonzero(program.reached(Storage.BUFFER)[self._rank])),
            "visits": _mask(np.flatnonzero(visits[self._rank])),
            "visitors": _mask(np.flatnonzero(visits[:, self._rank])),
        }
        messages, stages = None, []
        if isinstance(way, Interpreting):
            round_bytes = _rounded_up(math.ceil(unit_bytes / way.rounds)) if self._island.has_network else 0
            tasks, table, layout = self._dealt(way.tiling, way.warps, round_bytes)
            if self._island.has_network:
                messages, stages = layout, layout.stages(program.slices * way.rounds)
            fields |= {"tasks": table.data.ptr, "warps": tasks.warps, "width": tasks.width}
            fields |= {"rounds": way.rounds, "per_round": 1 / way.rounds}
            constants["OPERAND_COUNTS"] = _mask({1, *program.instructions.operands})
            kernel, code = "interpreter.cu", ""
        else:
            kernel, (code, chunks) = "unrolled.cu", self._unrolled(program, self._rank)
            fields["warps"] = way.warps // (chunks * program.slices * way.team) * way.team
            constants |= self._unrolled_constants(call, way, arrays) | {"CHUNKS": chunks}

        arguments = np.zeros(1, CALL)
        for name, value in fields.items():
            arguments[name] = value
        for name, addresses in {
            "shared": self._shared,
            "input": arrays.inputs,
            "output": arrays.outputs,
        }.items():
            arguments["peer"][name][0, : program.ranks] = [
                (addresses or {}).get(rank, 0) for rank in self._island.ranks
            ]
        arguments["peer"]["shared"][0, program.ranks] = self._host
        moved_as = dtype if reduces else DTYPES["int32" if dtype.itemsize >= 4 else "uint8"]
        function = compiled(source(kernel, moved_as, op, constants, compute) + code).kernel.ptr
        # All ranks of the island have the same grid. Few warps are spread over many multiprocessors, unless
        # every block must ask host memory whether it may begin.
        hosted = (self._island.transport == Transport.HOST).any()
        blocks = math.ceil(way.warps / WARPS_PER_BLOCK) if hosted else min(way.warps, self._blocks)
        threads = (math.ceil(way.warps / blocks) + constants.get("USHER", 0)) * WARP
        return KernelLaunch(function, blocks, threads, arguments, messages, stages)

    def _unrolled_constants(self, call: Call, way: Unrolling, arrays: PeerArrays) -> dict[str, int]:
        program = way.program
        theirs = (address for side in (arrays.inputs, arrays.outputs) for address in (side or {}).values())
        offsets = call.shape.block_length * call.shape.dtype.itemsize, call.addresses, *theirs
        sees_all = len(self._peers) == program.ranks - 1 and (self._island.transport == Transport.PEER).all()
        return {
            "SLICES": program.slices,
            "CELLS": count_cells(program),
            "ROWS": way.rows,
            "TEAM": way.team,
            "ALIGNED": int(not any(offset % 16 for offset in offsets)),
            "USHER": int(
                self.constants["OVERLAPS"] and sees_all and way.warps <= self._blocks * USHERED_WARPS
            ),
        }

    def _deal(self, tiling: Tiling, warps: int, round_bytes: int) -> tuple[Tasks, Any, MessageRing]:
        messages = MessageRing.of(tiling.program, self._rank, round_bytes)
        tasks = tiling.tasks(self._rank, warps, messages)
        return tasks, self._upload(tasks.table.view(np.uint8)), messages


def _rounded_up(size: int) -> int:
    step = 1 << max(0, size.bit_length() - _MESSAGE_SIZE_BITS)
    return -(-size // step) * step


def _mask(bits: Iterable[Any]) -> int:
    return sum(1 << int(bit) for bit in bits)
