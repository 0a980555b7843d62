"""The fused backend on the emulated GPU: `python -m tests.runtime.emulator.checks CHECK`."""

import itertools
import os
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest

from synth.collective import NAMES, Collective
from synth.runtime import CommunicationError, Communicator, run_threads
from synth.runtime.backends.fused import choice, launch
from synth.runtime.backends.kernels import source
from synth.runtime.buffers import DTYPES
from synth.runtime.lowering import program
from synth.schedule.table import Op
from synth.schedule.wire import WIRES
from synth.topology.graph import Link, Topology
from tests.runtime import computing
from tests.runtime.emulator import device
from tests.runtime.reference import check_call, check_largest_average
from tests.runtime.schedules import chain, from_rows, one_shot, random_schedule, two_shot

RANKS, INT32, FLOAT32 = 3, DTYPES["int32"], DTYPES["float32"]
LL, SIMPLE, ROUNDS = 37, 1001, 9000  # elements per block that take each way with four warps


class Captured(Communicator):
    """Captures each call in a graph, and replays that."""

    def run(self, *arguments, **named):
        device.stream.graph = graph = []
        super().run(*arguments, **named)
        device.stream.graph = None
        for work in graph:
            work()


def connect(schedules, group, kind=Communicator, machines="aaaa", timeout=60):
    device.stream.rank, device.stream.machine = group.rank, machines[group.rank]
    return kind(schedules, group, backend="mixed", max_blocks=2, timeout=timeout)


def calls(schedules, counts, kinds=("ordinary", "empty", "captured"), machines="aaaa"):
    ranks = schedules[0].collective.ranks

    def work(group, kind):
        with connect(
            schedules, group, Captured if kind == "captured" else Communicator, machines
        ) as communicator:
            shared = itertools.cycle([communicator.empty(ranks * max(counts) + 4, INT32) for _ in range(2)])

            def in_shared_memory(values):
                view = next(shared)[len(values) % 4 :][: len(values)]
                view[:] = values
                return view

            # Only with ordinary arrays may the ranks differ in whether they are in place.
            places = False, kind == "empty" or group.rank != 1
            for seed, (schedule, count, in_place) in enumerate(itertools.product(schedules, counts, places)):
                upload = in_shared_memory if kind == "empty" else None
                check_call(
                    communicator,
                    schedule.collective,
                    count,
                    INT32,
                    in_place=in_place,
                    seed=seed,
                    upload=upload,
                )
            return communicator.backend.transports

    for kind in kinds:
        transports = run_threads(ranks, lambda group, kind=kind: work(group, kind))[0]
    return transports


@contextmanager
def mutated(old, new):
    """Kernels with this change, which may well go wrong."""
    compiled = launch.compiled
    with (
        mock.patch.object(launch, "compiled", lambda code: compiled(code.replace(old, new))),
        suppress(AssertionError, CommunicationError),
    ):
        yield


def results():
    calls([random_schedule(name, RANKS, 4, rotating=True) for name in NAMES], [LL, SIMPLE])
    calls([random_schedule("allreduce", RANKS, 11), chain("broadcast", RANKS, 2)], [ROUNDS])
    calls([one_shot(RANKS).sliced(3)], [LL, 3 * ROUNDS])
    calls([two_shot(RANKS)], [LL, SIMPLE, ROUNDS])
    assert device.races().value == 0


def averages():
    def work(group):
        with connect(random_schedule("allreduce", RANKS, 11), group) as communicator:
            for count in LL, ROUNDS, ROUNDS + 1:
                check_largest_average(communicator, DTYPES["float32"], count)

    run_threads(RANKS, work)


def epilogues():
    """Teams in the unrolled kernel and two passes in the interpreter, which add a row up alike."""

    def work(group, schedule, kind, shapes, dtype=FLOAT32, machines="aaaa"):
        with connect(schedule, group, kind, machines) as communicator:
            for shape in shapes:
                if len(shape) > 1:
                    found = computing.check_rms_norm(
                        communicator, shape, dtype, in_place=kind is Communicator
                    )
                if shape != (9, 384):
                    computing.check_elementwise(communicator, shape, dtype)
            return found.tobytes()

    def run(schedule, *more):
        return run_threads(schedule.collective.ranks, lambda group: work(group, schedule, *more))[0]

    with mock.patch.object(launch, "compiled", side_effect=launch.compiled) as compiled:
        by_teams = run(one_shot(2), Communicator, [(1, 256)]), run(one_shot(2), Captured, [(9, 384)])
    assert all(
        any(f"#define TEAM {team}" in call.args[0] for call in compiled.call_args_list) for team in (2, 3)
    )
    assert by_teams[1] == run(two_shot(2), Communicator, [(9, 384)], FLOAT32, "ab")
    run(random_schedule("allreduce", RANKS, 11), Communicator, [(ROUNDS,), (23, 602)], DTYPES["bfloat16"])
    assert device.races().value == 0

    # A warp that takes leave of its peers before its last line is found out.
    with mutated("left <= stride()", "!turn"):
        run(one_shot(2), Captured, [(9, 384)])
    assert device.races().value > 0


def wires():
    def work(group, schedule, wire, machines):
        with connect(schedule, group, Captured, machines) as communicator:
            for count in 5, ROUNDS + 1:
                dtype, in_place = DTYPES[WIRES[wire].data], group.rank % 2
                computing.check_against_the_host(
                    communicator, schedule, count + count % 2, dtype, "avg", in_place=in_place
                )

    for (seed, wire), machines in zip(enumerate(WIRES), ["aaa", "aab", "abb"], strict=True):
        schedule = computing.narrow(random_schedule("allreduce", RANKS, seed), wire, seed)
        run_threads(RANKS, partial(work, schedule=schedule, wire=wire, machines=machines))
    assert device.races().value == 0


def fences():
    """Without any one release or acquire, or the flags that end a direct call, there is a race."""
    weaker = {"load_acquire(": "load_relaxed(", "store_release(": "store_relaxed(", "warp.end(": "(void)("}
    weaker |= {"store_after_loads(": "store_relaxed(", "if (WRITES)": "if (false)"}
    kernels = source(["flags.cuh", "interpreter.cu", "unrolled.cu"]).splitlines()
    lines = [(line, line.replace(old, new)) for line in kernels for old, new in weaker.items() if old in line]
    assert len(lines) == 7
    for line, weakened in [("", ""), *lines]:
        device.races().value = 0
        with mutated(line, weakened):
            calls([chain("reduce", RANKS), two_shot(RANKS)], [ROUNDS], ["captured"])
            calls([one_shot(RANKS)], [SIMPLE], ["captured"])
        assert (device.races().value > 0) == bool(line), line


def wrap():
    """Across the wrap of the tags and of the counters. And no word outlives the period of its tag."""

    def work(group, first):
        with connect(one_shot(RANKS), group) as communicator:
            words = communicator.backend._memories[0].memory.bytes.view(np.uint64)
            words[32], words[:RANKS] = first << 8, first << 16
            group.exchange(None, "set its counters", 60)
            for seed in range(6):
                check_call(communicator, one_shot(RANKS).collective, [LL, SIMPLE][seed % 2], INT32, seed=seed)

    for first in (1 << 16) - 3, (1 << 48) - 3:
        run_threads(RANKS, lambda group, first=first: work(group, first))

    def alone(group):
        with connect(one_shot(1), group) as communicator:
            tagged = communicator.backend._memories[0].memory.bytes[launch.HEADER_BYTES :][
                : 4 * launch.WORD_BYTES
            ]
            tagged[:], data = 1, device.array(np.zeros(1, INT32))
            for _ in range(len(tagged) // 512):
                communicator.allreduce(data)
            assert not tagged.any()

    run_threads(1, alone)


def faults():
    def work(group, count, complaint):
        communicator = connect(one_shot(RANKS), group, timeout=2 if "never" in complaint else 60)
        if count[group.rank]:
            communicator.allreduce(data := device.array(np.zeros(count[group.rank], INT32)))
            assert (data == -1).all(), "what follows on the stream must not take it for a sum"
            with pytest.raises(CommunicationError, match=complaint):
                communicator.synchronize()
        group.exchange(None, "keep its memory until all are done", 60)

    calls([one_shot(RANKS)], [LL, ROUNDS], ["ordinary"])  # compiles the kernels, or a rank would be late
    for count in LL, ROUNDS:
        run_threads(RANKS, lambda group, n=count: work(group, [n, 0, n], "rank 1 never began the call"))
        run_threads(RANKS, lambda group, n=count: work(group, [n, n + 8, n], "made another call"))

    def gathering(group):
        """In place, the rank's own block is its input, and stays. Nothing beside the array is touched."""
        communicator = connect(gather, group, timeout=1)
        whole = device.array(np.full(RANKS * LL + 2, 5, INT32))
        if group.rank == 1:
            communicator.allgather(whole[1 + LL :][:LL], whole[1:-1])
            assert whole.tolist() == [5, *[-1] * LL, *[5] * LL, *[-1] * LL, 5]
        group.exchange(None, "keep its memory until all are done", 60)

    gather = random_schedule("allgather", RANKS, 4)
    run_threads(RANKS, gathering)

    def without_elements(group):
        communicator = connect(one_shot(RANKS), group)
        with pytest.raises(CommunicationError, match="made another call"):  # noqa: PT012
            communicator.allreduce(device.array(np.zeros(min(group.rank, 1), INT32)))
            communicator.synchronize()
        group.exchange(None, "keep its memory until all are done", 60)

    run_threads(RANKS, without_elements)


def halting():
    """Work after a failed call does not begin until the process has been ended, here only in pretence."""

    def work(group):
        communicator, events = connect(one_shot(RANKS), group, timeout=2), []

        def end(reason):
            time.sleep(0.3)
            events.append(reason)
            communicator.backend._report[1] = 1  # releases the kernel

        communicator.backend.halt_on_failure(end)
        if group.rank != 1:
            communicator.allreduce(device.array(np.zeros(LL, INT32)))  # the emulator runs it to its end
            assert len(events) == 1
            assert "rank 1 never began the call" in events[0]
        group.exchange(None, "keep its memory until all are done", 60)

    calls([one_shot(RANKS)], [LL], ["ordinary"])
    run_threads(RANKS, work)


def pacing():
    """Emulated links deliver what the model counts on, which is less than their line rate."""
    from synth.runtime.backends.emulation import HOP, EmulatedLinks

    pair = Topology.from_links("pair", "ab", [], [Link("a", "b", 4e9, efficiency=0.5)])

    def work(group):
        device.stream.rank, device.stream.machine = group.rank, "a"
        return EmulatedLinks(pair, group, 60).routes(10, [0, 1]).view(HOP)["per_byte"].ravel().tolist()

    assert run_threads(2, work)[0] == [0, 20, 20, 0]  # quarters of a nanosecond, stretched ten times


def host_memory():
    with mock.patch.dict(os.environ, NCCL_P2P_DISABLE="1"):
        said = calls(
            [random_schedule(name, RANKS, 4, rotating=True) for name in NAMES], [LL, SIMPLE], ["ordinary"]
        )
        calls([two_shot(RANKS)], [LL, ROUNDS], ["ordinary"])
    assert said == "3 pairs of ranks through host memory (NCCL_P2P_DISABLE=1)"
    assert device.races().value == 0
    assert not device.through_nccl


def all_transports():
    """Rank 2 seems to have peer access, and rank 3 is on another machine."""
    device.dropped.add(2)
    said = calls([two_shot(4)], [LL, ROUNDS], machines="aaab")
    assert said.split("; ") == [
        "1 pair of ranks through peer memory",
        "2 pairs of ranks through host memory (writes to a peer vanish)",
        "3 pairs of ranks through NCCL (several machines)",
    ]
    calls([random_schedule(name, 4, 4, rotating=True) for name in NAMES], [SIMPLE], ["captured"], "aaab")
    assert all(3 in pair for pair in device.through_nccl)
    with mock.patch.object(choice, "_NETWORK_TURN_BYTES", 8 << 10):
        for seed, machines in enumerate(["aabb", "abab", "abcd"]):
            calls([random_schedule("allreduce", 4, seed)], [ROUNDS], ["ordinary"], machines)
        with mock.patch.object(program, "MOST_OPERANDS", 2):
            calls([two_shot(4)], [ROUNDS], ["ordinary"], "aabc")
    assert device.races().value == 0


def lost_machine():
    """Rank 1 never calls. Rank 0 must not send on what it has not summed, nor rank 2 what it has not got."""

    def work(group):
        rows = [(0, 1, 0, 0, Op.REDUCE), (1, 0, 2, 0, Op.REDUCE), (2, 2, 3, 0, Op.REDUCE)]
        schedule = from_rows(Collective("reduce", 4, 3), [0], [1.0], rows)
        with connect(schedule, group, machines="aabb") as warm:  # compiles the kernels
            warm.reduce(data := device.array(np.ones(SIMPLE, INT32)))
        communicator = connect(schedule, group, machines="aabb", timeout=2)

        def call():
            communicator.reduce(data)
            communicator.synchronize()

        if group.rank != 1:
            with pytest.raises(
                CommunicationError, match=["rank 1 never", "", "from rank 0", "rank 2|rank 3"][group.rank]
            ):
                call()
        group.exchange(None, "keep its memory until all are done", 60)

    run_threads(4, work)


if __name__ == "__main__":
    device.install()
    globals()[sys.argv[1]]()
