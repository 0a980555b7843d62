"""Whether the kernel delivers the modelled time, on emulated links, for docs/results.md.

Each cell has the measured time over the modelled one, and over that of the best ring run the same way. It
exits 1 if they are above 1.10 or 1.02, if a result is wrong, or if a run beats the limit.

With `--backend mixed` the machines are kept apart, and 64 MiB may take 1.15 of the modelled time.
"""

import sys

import one_gpu

import synth
from synth.bench.benchmark import BenchmarkJob
from synth.bench.emulation import Emulation
from synth.bench.measure import benchmark_on, rounded_sizes
from synth.runtime.bootstrap.launchers import join
from synth.topology.graph import Link, Topology
from synth.units import format_size

SLOW_NIC = {"slow_link": ["node1/gpu1", "fabric"], "to": "50%"}
TOPOLOGIES = {
    "five": ("dgx1", {"gpus": "0,1,3,4,5"}),
    "dgx1": ("dgx1", {}),
    "pcie": ("pcie-8", {}),
    "ragged": ("dgx-a100", {"nodes": 2, "gpus": "0-2,8-12"}),
    "slow-nic": ("dgx-a100", {"nodes": 2, "gpus": "0-3,8-11", "changes": [SLOW_NIC]}),
}
RING = Topology.from_links(
    "ring",
    list("abcd"),
    [],
    [Link(*ends, 25e9, 2e-6) for ends in ("ab", "bc", "cd", "da")],
    machines={name: [name] for name in "abcd"},
)
SIZES = 8 << 20, 64 << 20
OF_THE_MODEL, OF_THE_RING, KEPT_APART = 1.10, 1.02, 1.15


def topology(name):
    return RING if name == "ring" else synth.load_topology(TOPOLOGIES[name][0], **TOPOLOGIES[name][1])


def solve(folder, ranks):
    files, apart = {}, BACKEND == "mixed"
    for name in ASKED.topologies or (["ragged", "slow-nic", "ring"] if apart else TOPOLOGIES):
        cluster = topology(name)
        for collective in ASKED.collectives if cluster.ranks == ranks else ():
            files[name, collective] = [
                one_gpu.solved(
                    folder, f"{name}-{BACKEND}-{size >> 20}M", cluster, collective, size, backend=BACKEND
                )
                for size in SIZES[apart:]
            ]
    return files


def measured(path, backend):
    schedules = synth.load_schedule(path)
    size = schedules.predictions[0].size
    job = BenchmarkJob(
        (size,),
        iterations=None,
        warmup=0,
        samples=1 if backend == "mixed" else 3,
        backend=backend,
        timeout=30,
        emulate=True,
    )
    emulation = Emulation.of(schedules, rounded_sizes(schedules.collective, job))
    return benchmark_on(join(), lambda text: None, schedules, job, emulation)


def cell(path):
    found = measured(path, BACKEND)
    (row,) = found.measurements
    of_model = row.out_of_place.time / found.emulation.expected[row.size].modelled_us
    of_ring = row.out_of_place.time / row.ring.time
    slow = of_model > KEPT_APART if BACKEND == "mixed" else of_model > OF_THE_MODEL or of_ring > OF_THE_RING
    return one_gpu.cell(f"{of_model:.2f}, {of_ring:.2f}", slow or found.too_fast or not found.right)


def rows(files):
    for names, paths in files.items():
        yield [*names, *map(cell, paths)]


if __name__ == "__main__":
    collectives = ["allreduce", "allgather", "reducescatter", "alltoall"]
    ASKED = one_gpu.options(
        __doc__, ranks=[8, 5, 4], backend=["fused"], topologies=[""], collectives=collectives
    )
    (BACKEND,), ASKED.topologies = ASKED.backend, list(filter(None, ASKED.topologies))
    columns = ["Topology", "Collective", *map(format_size, SIZES[BACKEND == "mixed" :])]
    sys.exit(one_gpu.run(ASKED, solve, rows, columns, "On emulated links"))
