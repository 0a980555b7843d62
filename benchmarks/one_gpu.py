"""What the benchmarks on a GPU share: solving, starting the ranks, timing a graph, and printing the table.

A benchmark starts its own script again as each rank. NCCL is compared at its best, over the peers' memory,
for which a release that takes several ranks on one GPU must be in LD_PRELOAD; 2.32 does.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import synth
from synth.runtime import claim_gpu
from synth.runtime.bootstrap.gpus import sharing
from synth.runtime.bootstrap.launchers import detect, join, run_processes

REPLAYS = 5
_MULTIPROCESSORS = 128  # the kernels of all ranks must fit on the card together


def cell(text, missed):
    return f"{text} MISSED" if missed else text


def options(description, **more):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--schedules", type=Path, help="a folder that keeps the schedules between runs")
    parser.add_argument("--solve-only", action="store_true", help="fill that folder; it needs no GPU")
    for name, default in more.items():
        parser.add_argument(f"--{name}", nargs="+", type=type(default[0]), default=default)
    return parser.parse_args()


def solved(folder, name, topology, collective, *size, backend="fused", **options):
    """The file of the schedules that `synth solve` gives."""
    path = folder / f"{name}-{collective}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        synth.save_schedule(synth.solve(topology, collective, *size, backend=backend, **options), path)
    return path


def on_one_switch(folder, ranks, collectives):
    topology = synth.load_topology("dgx-h100", gpus=range(ranks))
    return [solved(folder, f"switch{ranks}", topology, each) for each in collectives]


def peer_rig(ranks):
    return {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_MAX_CTAS": str(min(32, _MULTIPROCESSORS // ranks)),
    }


def run(asked, solve, rows, columns, unit, rig=peer_rig):
    """The exit code: 1 if a cell has missed its target.

    `solve(folder, ranks)` gives the schedules' files, and `rows` gets them on every rank. `rig` gives the
    ranks' variables.
    """
    if launch := detect():
        return _as_rank(solve, rows, launch)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (asked.schedules or Path(scratch)).resolve()
        counts = [ranks for ranks in asked.ranks if solve(folder, ranks)]
        if asked.solve_only:
            return 0
        print(f"| Ranks | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|", flush=True)
        places = {"BENCHMARK_SCHEDULES": str(folder), "BENCHMARK_NOTES": scratch}
        with sharing(max(asked.ranks), gpus=1) as environment:
            for ranks in counts:
                run_processes(ranks, [sys.executable, *sys.argv], environment | places | rig(ranks))
        print(f"\n{unit}, measured {Path(scratch, 'where').read_text()}.")
        return int(Path(scratch, "missed").exists())


def _as_rank(solve, rows, launch):
    from cupy.cuda import nccl

    placement, notes = claim_gpu(), Path(os.environ["BENCHMARK_NOTES"])
    for row in rows(solve(Path(os.environ["BENCHMARK_SCHEDULES"]), launch.size)):
        if launch.rank == 0:
            print(f"| {launch.size} |", " | ".join(row), "|", flush=True)
            if any(text.endswith("MISSED") for text in row):
                (notes / "missed").touch()
    if launch.rank == 0:
        (notes / "where").write_text(f"with ranks sharing one {placement.card}, NCCL {nccl.get_version()}")
    return 0


def slowest(value):
    return max(join().exchange(value, "report its time", 60))


def in_a_graph(call, calls):
    """Microseconds per `call` on the current stream: the median replay on the slowest rank."""
    import cupy

    stream, samples = cupy.cuda.get_current_stream(), []
    call()
    stream.begin_capture()
    for _ in range(calls):
        call()
    graph = stream.end_capture()
    for _ in range(REPLAYS):
        join().exchange(None, "start timing", 60)
        # The first replay lines the ranks up, and keeps the GPU busy while the second is enqueued.
        graph.launch()
        start = stream.record()
        graph.launch()
        end = stream.record()
        end.synchronize()
        samples.append(slowest(cupy.cuda.get_elapsed_time(start, end) * 1000 / calls))
    return statistics.median(samples)
