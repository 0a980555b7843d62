"""Eager calls, in which the host's time counts, with ranks sharing one GPU, for docs/results.md.

`dist.all_reduce` through the "synth" process group, tuned as by default, and through stock NCCL: the median
of 7 bursts of 200 calls, on the slowest rank. It exits 1 if ours is the slower, or if the first call of a
size, which lowers the schedule and loads or compiles a kernel, takes over a second.
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
import one_gpu

from synth.runtime import Communicator
from synth.runtime.bootstrap.launchers import join
from synth.units import format_size

SIZES = 1 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20
BURSTS, CALLS, FIRST_CALL_US = 7, 200, 1e6


def microseconds(call, calls):
    import torch

    join().exchange(None, "start timing", 60)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return one_gpu.slowest((time.perf_counter() - start) / calls * 1e6)


def rows(files):
    import torch
    import torch.distributed as dist

    import synth.torch  # noqa: F401

    group, tensors = join(), [torch.zeros(size // 4, device="cuda") for size in SIZES]
    with tempfile.TemporaryDirectory() as own:
        os.environ.update(SYNTH_CACHE=own, SYNTH_SCHEDULES=str(files[0]))
        with Communicator(files, timeout=30) as communicator:
            first = [microseconds(partial(communicator.allreduce, each), 1) for each in tensors]
            later = [microseconds(partial(communicator.allreduce, each), CALLS) for each in tensors]
        yield [
            "`Communicator`, first call",
            *(one_gpu.cell(f"{each:,.0f}", each > FIRST_CALL_US) for each in first),
        ]
        yield ["`Communicator`", *(f"{each:.1f}" for each in later)]

        store = f"file://{group.exchange(own, 'name its folder', 60)[0]}/store"
        dist.init_process_group("synth", store, world_size=group.size, rank=group.rank)
        groups = dist.group.WORLD, dist.new_group(backend="nccl")
        calls = [partial(dist.all_reduce, tensor, group=each) for tensor in tensors for each in groups]
        bursts = [[microseconds(call, CALLS) for call in calls] for _ in range(1 + BURSTS)][1:]
        ours, stock = np.median(bursts, axis=0).reshape(-1, 2).T
        yield [
            'the "synth" group',
            *(one_gpu.cell(f"{a:.1f}", a > b) for a, b in zip(ours, stock, strict=True)),
        ]
        yield ["stock NCCL", *(f"{each:.1f}" for each in stock)]
        dist.destroy_process_group()
        group.exchange(None, "leave the store", 60)


if __name__ == "__main__":
    solve = partial(one_gpu.on_one_switch, collectives=["allreduce"])
    columns = ["Through", *map(format_size, SIZES)]
    sys.exit(
        one_gpu.run(one_gpu.options(__doc__, ranks=[8, 4, 2]), solve, rows, columns, "Microseconds per call")
    )
