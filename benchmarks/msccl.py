"""Export ready-made schedules for 1 GiB, import them again and run them. For docs/results.md.

    python benchmarks/msccl.py

It exits with 1 if a result is wrong, or if rounding the shares costs more than its target.
"""

import argparse
import sys
from itertools import product

import numpy as np

import synth
from synth.interop.msccl.export.files import export
from synth.interop.msccl.export.rounding import ExportSettings
from synth.interop.msccl.importer import to_schedule
from synth.interop.msccl.reader import parse
from synth.interop.msccl.targets import TARGETS
from synth.runtime import Communicator, run_threads
from synth.schedule.cost import Timing

SIZE = 2**30
MOST_ROUNDING_COST = 0.10
MACHINES = "dgx1", "dgx-a100", "a100-2x8"
COLLECTIVES = "allgather", "reducescatter", "allreduce", "alltoall"


def runs_right(schedule):
    name, ranks = schedule.collective.name, schedule.collective.ranks
    inputs = np.random.default_rng(0).integers(1 << 40, size=(ranks, ranks, 1000))

    def work(group):
        with Communicator(schedule, group, backend="numpy") as communicator:
            rank = communicator.rank
            expected = {
                "allgather": inputs,
                "reducescatter": inputs[:, rank].sum(axis=0),
                "allreduce": inputs.sum(axis=0),
                "alltoall": inputs[:, rank],
            }[name].ravel()
            output = np.zeros_like(expected)
            getattr(communicator, name)(inputs[rank].ravel(), output)
            communicator.synchronize()
            return np.array_equal(output, expected)

    return all(run_threads(ranks, work))


def main():
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    print("| Schedule | Target | Chunks | Thread blocks | Rounding costs | Imported again | Result |")
    print("|---" * 7 + "|")
    missed = False
    for machine, collective, target in product(MACHINES, COLLECTIVES, TARGETS.values()):
        solved = synth.load_schedule(name := f"{machine}-{collective}")
        (file,) = export(solved, ExportSettings(target), size=SIZE).files
        original = synth.cost(solved, SIZE)
        rounding = synth.cost(file.rounding.schedule, SIZE) / original - 1
        imported = to_schedule(parse(name, file.text), solved.topology)
        slices, seconds = Timing(imported).best_slices(SIZE)
        right = runs_right(imported.sliced(slices))
        blocks = max(len(gpu.blocks) for gpu in file.algorithm.gpus)
        print(
            f"| {name} | {target.name} | {file.algorithm.chunks} | {blocks} | {rounding:z.1%} "
            f"| {seconds / original - 1:z.1%} | {'right' if right else 'WRONG'} |",
            flush=True,
        )
        missed |= rounding > MOST_ROUNDING_COST or not right
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
