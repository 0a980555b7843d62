"""The fused backend without a GPU: its tables, and the kernels themselves on emulated warps."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from synth.collective import NAMES, Collective
from synth.runtime.backends.fused import launch
from synth.runtime.backends.fused.choice import KernelChooser
from synth.runtime.backends.kernels import with_elements
from synth.runtime.buffers import DTYPES
from synth.runtime.lowering.compute import PLAIN, Compute
from synth.runtime.lowering.epilogue import _OPERATIONS, EpilogueCode, Extent, trace
from synth.runtime.lowering.network import MessageRing
from synth.runtime.lowering.program import Access, Island, Storage, Transport, compile_program
from synth.runtime.lowering.tasks import PORT, ROW_BYTES, TASK, Tiling
from synth.runtime.lowering.unrolled import count_cells, unroll
from synth.runtime.lowering.wires import Narrowing
from synth.schedule.dataflow import Dataflow
from tests.runtime.schedules import chain, from_rows, random_schedule, two_shot

NCCL_SIZES = {"THREADS": 256, "WARP_BYTES": 1024, "OFFSET_BITS": 48}
BUFFERED, DIRECT = Access(), Access(reads=True, writes=True)


def compiled(schedule, access):
    ranks = schedule.collective.ranks
    return compile_program(
        schedule, access, Island(tuple(range(ranks)), np.full((ranks, ranks), Transport.PEER))
    )


def test_a_call_of_several_rounds_sends_a_value_to_all_its_users_at_once():
    rows = [(step, 0, 1 + step, 0, 0) for step in range(3)]
    schedule = from_rows(Collective("broadcast", 4, 0), [0], [1.0], rows)
    island = Island((0, 1, 2, 3), np.full((4, 4), Transport.PEER))
    chooser = KernelChooser(schedule, PLAIN, island, launch.room_of(16, island), min)
    for size, steps in (1 << 20, [0, 1, 2]), (64 << 20, [0]):
        instructions = chooser.choose(size, BUFFERED).program.instructions
        assert instructions.step[instructions.rank == 0].tolist() == steps


def test_host_memory_takes_a_value_once_for_all_its_readers():
    """Even for readers in different steps."""
    rows = [(reader - 1, 0, reader, 0, 0) for reader in range(1, 6)]
    schedule = from_rows(chain("broadcast", 6).collective, [0], [1.0], rows)
    program = compile_program(schedule, DIRECT, Island(tuple(range(6)), np.full((6, 6), Transport.HOST)))
    tasks = Tiling.of(program, 1 << 16, 1, 8).tasks(0, 1, MessageRing.of(program, 0, 0))
    (ports,) = tasks.table["ports"]
    owners = (ports["place"] >> np.uint64(54) & np.uint64(31)).tolist()
    assert owners.count(6) == 1, "one store to its own host memory, which is listed after the six ranks"
    assert np.count_nonzero(ports["signals"]) == 5
    assert not program.reached(Storage.INPUT, Storage.OUTPUT).any()


def test_a_program_covers_its_own_machine_of_a_large_job():
    schedule = two_shot(40)
    islands = [Island(tuple(range(first, first + 8)), np.zeros((8, 8), int), True) for first in (0, 32)]
    near, far = (compile_program(schedule, BUFFERED, island) for island in islands)
    assert near.ranks == 8
    assert near.instructions.ports.max() <= 32, "a warp has no more lanes, though 40 ranks contribute"
    sent, received = (
        [stage.exchange for stage in MessageRing.of(program, 0, 40 << 10).stages(3) if stage.exchange]
        for program in (near, far)
    )
    sizes = [[size for peer, _, size in each.sends if peer == 32] for each in sent]
    assert sizes == [[size for peer, _, size in each.receives if peer == 0] for each in received]
    assert 6 * 1024 <= sum(map(sum, sizes)) <= 6 * 1024 * 1.05  # two steps of three rounds


@pytest.mark.parametrize("name", NAMES)
def test_a_rank_touches_only_the_ranks_that_the_schedule_names(name):
    schedule = random_schedule(name, 6, 3)
    for access in BUFFERED, DIRECT:
        reached = compiled(schedule, access).reached(*Storage)
        for rank, row in enumerate(reached):
            assert set(np.flatnonzero(row)) <= Dataflow.of(schedule, rank).peers(rank)


def test_direct_access_leaves_a_two_shot_allreduce_one_pass_and_no_flags():
    program = compiled(two_shot(8), DIRECT)
    assert program.instructions.operands.tolist() == [8] * 8
    assert program.instructions.ports.tolist() == [16] * 8
    assert not len(program.connections.source)


def test_warps_get_equal_bytes_of_unequal_chunks():
    shares = np.array([0.7, 0.2, 0.06, 0.04])
    rows = [(0, 0, 1, chunk, 0) for chunk in range(4)]
    program = compiled(from_rows(chain("broadcast", 2).collective, [0] * 4, shares, rows), BUFFERED)
    tiling = Tiling.of(program, 1 << 20, warps=50, least_rows=8)
    assert tiling.tiles.tolist() == (50 * shares).round().tolist()


@pytest.mark.parametrize("unit_bytes", [1, 4004, 2**20 + 12])
def test_cells_and_flags_do_not_overlap(unit_bytes):
    program = compiled(random_schedule("allreduce", 5, 2), BUFFERED)
    tiling, (source, user, *_) = Tiling.of(program, unit_bytes, 64, 8), program.connections
    chunk, rank = program.instructions.chunk[source], program.instructions.rank
    tiles, room = tiling.tiles[chunk], tiling.cells * (tiling.tiles * tiling.cell_rows)[chunk] * ROW_BYTES
    pieces = np.diff(program.slots.borders(program.slices, unit_bytes, 16), axis=0)[0].max(axis=1)
    assert (tiling.tiles * tiling.cell_rows * ROW_BYTES >= pieces).all()

    def are_apart(start, length):
        order = np.argsort(start)
        return ((start + length)[order][:-1] <= start[order][1:]).all()

    for each in range(5):
        into, out_of = rank[user] == each, rank[source] == each
        assert are_apart(tiling.offset[into], room[into])
        into, out_of = into & program.remote, out_of & program.remote
        flags = np.append(tiling.data_flag[into], tiling.room_flag[out_of])
        assert are_apart(flags, np.append(tiles[into], tiles[out_of]))


@pytest.mark.skipif(not shutil.which("g++") or sys.platform != "linux", reason="it needs g++ on Linux")
@pytest.mark.parametrize(
    "check",
    [
        "results",
        "averages",
        "epilogues",
        "wires",
        "fences",
        "wrap",
        "faults",
        "halting",
        "pacing",
        "host_memory",
        "all_transports",
        "lost_machine",
    ],
)
def test_the_kernels_and_their_backend_on_an_emulated_gpu(check):
    command = [sys.executable, "-m", "tests.runtime.emulator.checks", check]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def every_operation(total, state):
    for name in _OPERATIONS:
        operation = getattr(np, name)
        state[...] = operation(*[total, state, 2][: getattr(operation, "nin", 3)])
    return np.mean(state, axis=-1, keepdims=True)


def ptx(folder, source):
    (folder / "kernel.cu").write_text(source)
    subprocess.run(["nvcc", "-arch=sm_90", "-std=c++17", "-ptx", "kernel.cu"], cwd=folder, check=True)
    return (folder / "kernel.ptx").read_text()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernels_compile_with_the_hosts_layout_and_hold_no_emulation(tmp_path):
    common, program = (
        {"RANKS": 31, "HOSTED": 1, "NETWORK": 1, "DIRECT": 1, "WRITES": 1, "OVERLAPS": 1, "USHER": 1},
        compiled(two_shot(3), BUFFERED),
    )
    sizes = {"Call": launch.CALL, "Task": TASK, "Port": PORT}
    layout = "".join(f"static_assert(sizeof({name}) == {kind.itemsize});" for name, kind in sizes.items())
    constants = common | {"OPERAND_COUNTS": 0b1010}
    interpreter = ptx(
        tmp_path, launch.source("interpreter.cu", DTYPES["bfloat16"], "avg", constants) + layout
    )
    assert "st.release.sys" in interpreter
    # No call has both, but so one run of the compiler reads all the code.
    traced = trace(every_operation, ("state",), ())
    both = Compute(Narrowing("float8", 260), EpilogueCode(traced, (("state", Extent.SHARD, True),), 512))
    beside_nccl = with_elements(["combine.cu", "guard.cu"], DTYPES["bfloat16"], "avg", both, **NCCL_SIZES)
    assert ptx(tmp_path, beside_nccl).count(".entry") == 2
    assert "ld.acquire.sys" in interpreter

    code, chunks = unroll(program, 0)
    constants = common | {
        "CHUNKS": chunks,
        "SLICES": 1,
        "CELLS": count_cells(program),
        "ROWS": 1,
        "TEAM": 1,
        "ALIGNED": 0,
    }
    plain, paced = (
        ptx(tmp_path, launch.source("unrolled.cu", DTYPES["int64"], "min", constants | links) + code)
        for links in ({}, {"HOPS": 2, "TICKS_PER_NANOSECOND": 4})
    )
    assert ["atom.sys.max" in each for each in (interpreter, plain, paced)] == [False, False, True]
