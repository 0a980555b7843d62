"""The host's time for an allreduce whose plan is cached. It exits 1 on a missed target.

    python benchmarks/host_time.py [RANKS...]

The median of 30 bursts of 10 calls on rank 0. The GPU is drained between bursts, so no queue fills up.
"""

import statistics
import sys
import time

import one_gpu

from synth.runtime import Communicator
from synth.units import format_size

SIZES = 2**10, 2**15, 2**20
BURSTS, CALLS, TARGET_US = 30, 10, 25


def microseconds(communicator, data, native):
    samples = []
    for _ in range(BURSTS):
        communicator.group.exchange(None, "start timing", communicator.timeout)
        start = time.perf_counter()
        for _ in range(CALLS):
            communicator.run("allreduce", data, native=native)
        samples.append((time.perf_counter() - start) / CALLS)
        communicator.synchronize()
    return statistics.median(samples) * 1e6


def rows(schedules):
    import cupy

    for backend, native in ("fused", False), ("nccl", False), ("nccl", True):
        row = ["NCCL's own" if native else f"`{backend}`"]
        with Communicator(schedules, backend=backend, timeout=30) as communicator:
            for size in SIZES:
                taken = microseconds(communicator, cupy.zeros(size // 4, cupy.float32), native)
                row.append(one_gpu.cell(f"{taken:.1f}", not native and taken > TARGET_US))
        yield row


if __name__ == "__main__":
    columns = ["Backend", *map(format_size, SIZES)]
    sys.exit(one_gpu.run(rows, ["allreduce"], columns, "Microseconds of host time per call", [8, 2]))
