"""The fused backend beside NCCL, with ranks sharing one GPU, for docs/results.md.

Ordinary arrays, out of place, in a CUDA graph, with the schedules for GPUs on one switch. It exits 1 if a
collective is slower than NCCL, plain or on registered windows; if an allreduce is slower than vLLM's on an
H100; or if the schedule for a DGX-1 takes over 1.25 times as long as that for a switch at 32 MiB.
"""

import sys
from functools import partial

import numpy as np
import one_gpu

import synth
from synth.collective import NAMES
from synth.runtime import Communicator
from synth.runtime.buffers import DTYPES
from synth.schedule.dataflow import buffer_blocks
from synth.units import format_size

SIZES = 1 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20, 32 << 20, 256 << 20
# vLLM's kernel as FlashInfer fb28d724 has it, on registered inputs: microseconds on an H100, by this method.
VLLM = {
    8: (5.0, 5.9, 10.6, 12.4, 66, 253, 2466),
    4: (3.6, 4.3, 5.4, 9.0, 41, 136, np.inf),
    2: (2.8, 3.2, 3.9, 4.7, 22, 84, np.inf),
}
IRREGULAR_SIZE, IRREGULAR_TARGET = 32 << 20, 1.25


def microseconds(call, collective, rank, arrays, size, bytes_per_graph=640 << 20):
    """`call(send, recv, length)` is checked, and then timed. Blocks hold small whole numbers."""
    import cupy

    inputs, outputs = buffer_blocks(collective, rank)
    length = size // collective.size_in_units // arrays[0].itemsize
    pattern = (cupy.arange(length, dtype=cupy.int32) % 3).astype(cupy.float32)
    send, recv = arrays[0][: len(inputs) * length], arrays[1][: len(outputs) * length]
    for place, block in enumerate(inputs.tolist()):
        send[place * length :][:length] = pattern + (rank + block) % 5
    recv.fill(-1)
    taken = one_gpu.in_a_graph(partial(call, send, recv, length), min(20, max(2, bytes_per_graph // size)))
    for place, block in enumerate(outputs.tolist()):
        givers = range(collective.ranks) if collective.reduces else [int(collective.source(block))]
        expected = pattern * len(givers) + sum((giver + block) % 5 for giver in givers)
        if not (recv[place * length :][:length].astype(cupy.float32) == expected).all():
            sys.exit(f"wrong result of {collective.name} at {size} bytes")
    return taken


def ours(communicator, collective, arrays, sizes, *more):
    def call(send, recv, length):
        communicator.run(collective.name, send, recv)

    return np.array(
        [microseconds(call, collective, communicator.rank, arrays, size, *more) for size in sizes]
    )


def cells(times, targets=np.inf):
    return [one_gpu.cell(f"{time:,.1f}", time > most) for time, most in np.broadcast(times, targets)]


def rows(files):
    import cupy
    from stock_nccl import StockNccl

    sets, nccl = [synth.load_schedule(file) for file in files], StockNccl()
    switch, length = sets[: len(ASKED.collectives)], SIZES[-1] // 4
    plain, windows = cupy.empty((2, length), cupy.float32), [nccl.window(length) for _ in range(2)]
    with cupy.cuda.Stream(non_blocking=True), Communicator(switch, backend="fused", timeout=30) as fused:
        for collective in (each.collective for each in switch):
            name, theirs = collective.name, {}
            for kind, arrays in {"NCCL": plain, "NCCL on registered windows": windows}.items():
                call = partial(nccl.run, name)
                theirs[kind] = [microseconds(call, collective, fused.rank, arrays, size) for size in SIZES]
            rivals = [
                *theirs.values(),
                *[VLLM.get(fused.ranks, [np.inf] * len(SIZES))] * (name == "allreduce"),
            ]
            times, targets = ours(fused, collective, plain, SIZES), np.min(rivals, axis=0)
            yield [name, "ours", *cells(times, targets)]
            if name == "allreduce":
                halves = plain.view(DTYPES["bfloat16"])
                yield [name, "ours, bfloat16", *cells(ours(fused, collective, halves, SIZES), targets)]
                for irregular in sets[len(switch) :]:
                    most = np.where(np.equal(SIZES, IRREGULAR_SIZE), IRREGULAR_TARGET * times, np.inf)
                    with Communicator(irregular, backend="fused", timeout=30) as other:
                        found = ours(other, collective, plain, SIZES)
                    yield [name, "ours, the schedule for `dgx1`", *cells(found, most)]
            yield from ([name, kind, *cells(times)] for kind, times in theirs.items())
    nccl.close()


def solve(folder, ranks):
    files = one_gpu.on_one_switch(folder, ranks, ASKED.collectives)
    return [*files, one_gpu.solved(folder, "dgx1", "dgx1", "allreduce")] if ranks == 8 else files


if __name__ == "__main__":
    ASKED = one_gpu.options(__doc__, ranks=[8, 4, 2], collectives=list(NAMES))
    columns = ["Collective", "Kernel", *map(format_size, SIZES)]
    sys.exit(one_gpu.run(ASKED, solve, rows, columns, "Microseconds per call"))
