"""How good the schedules are and how long they take to find. Prints a table for docs/results.md.

    python benchmarks/quality.py

It exits with 1 if an allreduce is more than 1.5 times its bound.
"""

import argparse
import sys
import time
from itertools import product

import synth
from synth.topology.graph import Link, Topology
from synth.units import format_size

SIZES = 2**16, 2**20, 2**25, 2**30
MOST_ALLREDUCE_OVER_BOUND = 1.5


def grid(side, wrap):
    cells = list(product(range(side), repeat=2))
    links = [
        Link(str((x, y)), str(((x + dx) % side, (y + dy) % side)), 50e9, 0.5e-6)
        for (x, y), (dx, dy) in product(cells, [(0, 1), (1, 0)])
        if wrap or max(x + dx, y + dy) < side
    ]
    return Topology.from_links("grid", list(map(str, cells)), [], links, 1e-6)


def topologies():
    slow_nic = {"slow_link": ["node0/gpu0", "fabric"], "to": "50%"}
    return {
        "DGX-1": synth.load_topology("dgx1"),
        "5 GPUs of a DGX-1": synth.load_topology("dgx1", gpus="0,1,3,4,5"),
        "PCIe server": synth.load_topology("pcie-8"),
        "3 + 8 + 5 A100": synth.load_topology("dgx-a100", nodes=3, gpus="0-2,8-20"),
        "4 x DGX A100": synth.load_topology("dgx-a100", nodes=4),
        "the same, one slow NIC": synth.load_topology("dgx-a100", nodes=4, changes=[slow_nic]),
        "6 x 6 mesh": grid(6, wrap=False),
        "8 x 8 torus": grid(8, wrap=True),
    }


def timed_solve(*arguments):
    start = time.monotonic()
    return synth.solve(*arguments), time.monotonic() - start


def main():
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    cases, missed = topologies(), False
    print("| Topology | Collective |", " | ".join(map(format_size, SIZES)), "|")
    print("|---" * (2 + len(SIZES)) + "|")
    for (name, topology), collective in product(cases.items(), ("allgather", "allreduce", "alltoall")):
        cells = []
        for size in SIZES:
            solved, seconds = timed_solve(topology, collective, size)
            (one,) = solved.predictions
            cells.append(f"{one.time / one.bound:.2f}, {one.time / one.baseline_time:.2f}, {seconds:.1f} s")
            missed |= collective == "allreduce" and one.time > MOST_ALLREDUCE_OVER_BOUND * one.bound
        print(f"| {name} | {collective} |", " | ".join(cells), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
