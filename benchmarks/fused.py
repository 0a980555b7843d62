"""The fused backend with ranks sharing one GPU: the table of docs/fused.md. It exits 1 on a missed target.

    python benchmarks/fused.py [RANKS...]

Float32, out of place, 20 calls per CUDA graph, the median of 7 replays on rank 0. The schedules are those
that `synth solve` gives for that many GPUs on one switch. The targets are for an H200.
"""

import statistics
import sys

import one_gpu

from synth.runtime import Communicator
from synth.units import format_size

SIZES = 2**10, 2**15, 2**20, 2**25, 2**28
CALLS, REPLAYS = 20, 7
# NCCL 2.30.7 on an H200 by the same method, over its own peer-to-peer transport, in microseconds.
NCCL = {
    (2, "allreduce"): (5.5, 6.4, 9.6, 110, 642),
    (4, "allreduce"): (11.4, 12.4, 26.8, 281, 1605),
    (8, "allreduce"): (21.0, 22.8, 56.0, 718, 3274),
    (2, "allgather"): (5.1, 6.0, 9.0, 81, 413),
    (4, "allgather"): (9.2, 11.1, 19.6, 191, 943),
    (8, "allgather"): (17.2, 18.4, 33.7, 350, 1848),
}
SHARE_OF_NCCL = {8: (0.5, 0.5, 0.5, 0.7, 0.95), 4: (1,) * 5, 2: (1,) * 5}
MEMORY_FLOOR = {"allreduce": 1013, "allgather": 570}  # 8 ranks, 256 MiB


def microseconds(communicator, name, send, recv):
    import cupy

    ranks = communicator.ranks
    with cupy.cuda.Stream(non_blocking=True) as stream:
        pattern = cupy.random.RandomState(0).randint(1, 1000, send.size).astype(send.dtype)
        send[:], recv[:] = pattern * (communicator.rank + 1), -1
        communicator.run(name, send, recv)
        stream.begin_capture()
        for _ in range(CALLS):
            communicator.run(name, send, recv)
        graph, samples = stream.end_capture(), []
        for _ in range(REPLAYS):
            communicator.group.exchange(None, "start timing", communicator.timeout)
            # The first replay lines the ranks up, and keeps the GPU busy while the second is enqueued.
            graph.launch()
            start = stream.record()
            graph.launch()
            end = stream.record()
            end.synchronize()
            samples.append(cupy.cuda.get_elapsed_time(start, end) * 1000 / CALLS)
        communicator.synchronize()
        factors = [ranks * (ranks + 1) // 2] if name == "allreduce" else range(1, ranks + 1)
        if not (recv == cupy.concatenate([pattern * factor for factor in factors])).all():
            sys.exit(f"wrong result of {name} at {recv.nbytes} bytes")
    return statistics.median(samples)


def rows(schedules):
    import cupy

    with Communicator(schedules, backend="fused", timeout=30) as communicator:
        ranks, length = communicator.ranks, SIZES[-1] // 4
        kinds = {
            "ordinary": cupy.empty((2, length), cupy.float32),
            "empty()": [communicator.empty(length, cupy.float32) for _ in range(2)],
        }
        for name in MEMORY_FLOOR:
            for kind, (send, recv) in kinds.items():
                row, parts = [name, kind], ranks if name == "allgather" else 1
                for size, theirs, share in zip(SIZES, NCCL[ranks, name], SHARE_OF_NCCL[ranks], strict=True):
                    ours = microseconds(communicator, name, send[: size // 4 // parts], recv[: size // 4])
                    at_the_floor = (kind, ranks, size) == ("empty()", 8, SIZES[-1])
                    target = 1.5 * MEMORY_FLOOR[name] if at_the_floor else theirs * share
                    row.append(one_gpu.cell(f"{ours:,.1f} ({ours / theirs:.2f})", ours > target))
                yield row


if __name__ == "__main__":
    columns = ["Collective", "Arrays", *map(format_size, SIZES)]
    sys.exit(one_gpu.run(rows, MEMORY_FLOOR, columns, "Microseconds (and the ratio to NCCL's)", [8, 4, 2]))
