"""How synthesis grows with the cluster, for docs/results.md. It exits 1 on a missed target.

    python benchmarks/scale.py [--growth]

Each row is one `synth` process, so start-up, verification and saving count. `--growth` adds the smaller
clusters.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MB, GB = 1e6, 1e9
PLAN = """
import sys, synth
from synth.schedule.dataflow import Dataflow
from synth.runtime.lowering.plan import make_plan
schedules = synth.load_schedule(sys.argv[1])
flow = Dataflow.of(schedules.pick(2**30), 517)
make_plan(flow, 517, 2**28, 4, False)
"""


def measured(*command):
    """Standard output, seconds, and the peak bytes of memory of the largest process."""
    start = time.monotonic()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return output, time.monotonic() - start, usage.ru_maxrss * 1024


def cluster(machines, faulty=0.0):
    nics = random.Random(0).sample(range(8 * machines), round(8 * machines * faulty))
    links = [[f"node{nic // 8}/gpu{nic % 8}", "fabric"] for nic in nics]
    changes = [{"slow_link": link, "to": "50%"} for link in links[::2]]
    return {
        "machine": "dgx-a100",
        "nodes": machines,
        "changes": changes + [{"remove_link": k} for k in links[1::2]],
    }


def torus(side):
    fabric = {"kind": "torus", "shape": [side, side], "bandwidth": "50 GB/s", "latency": "0.5 us"}
    return {"machine": {"gpus": ["chip"]}, "nodes": side**2, "fabric": fabric}


def rows(growth):
    """A label, the topology, the collective and size, and the targets."""
    for collective in "allgather", "allreduce":
        for machines in (8, 32, 64, 128, 256, 512) if growth else (128, 512):
            targets = {
                128: {"seconds": 10, "memory": GB, "file": 5 * MB},
                512: {"seconds": 60, "memory": 4 * GB},
            }
            yield f"{machines} x 8 A100", cluster(machines), collective, "1GiB", targets.get(machines, {})
    for collective in "allgather", "allreduce":
        yield "32 x 32 torus", torus(32), collective, "1GiB", {"seconds": 10}
    faulty = "128 x 8, 1% of NICs slow or dead", cluster(128, 0.01)
    yield *faulty, "allgather", "8GiB", {"seconds": 60, "over_bound": 1.15}
    if growth:
        yield from ((*faulty, collective, "8GiB", {}) for collective in ("allreduce", "alltoall"))
        yield *faulty, "allgather", "1MiB", {}
        yield "128 x 8 A100", cluster(128), "broadcast", "1GiB", {}
        yield "16 x 16 torus", torus(16), "broadcast", "1GiB", {}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--growth", action="store_true")
    growth = parser.parse_args().growth
    misses = []

    def check(what, figures, targets):
        misses.extend(
            f"{what}: {key} {figures[key]:.3g} > {most:g}"
            for key, most in targets.items()
            if figures[key] > most
        )

    with tempfile.TemporaryDirectory() as folder:
        topology, schedule = Path(folder, "topology.json"), Path(folder, "schedule.json")
        print(
            "| Topology | Collective | Over the bound | Seconds | Memory | File |\n|---|---|---|---|---|---|"
        )
        for label, template, collective, size, targets in rows(growth):
            topology.write_text(json.dumps(template))
            said, seconds, memory = measured(
                "-m", "synth", "solve", topology, collective, "--size", size, "-o", schedule, "--json"
            )
            figures = json.loads(said) | {
                "seconds": seconds,
                "memory": memory,
                "file": schedule.stat().st_size,
            }
            print(
                f"| {label} | {collective}, {size} | {figures['over_bound']:.3f} | {seconds:.1f} "
                f"| {memory / MB:,.0f} MB | {figures['file'] / MB:.2f} MB |",
                flush=True,
            )
            check(f"{label} {collective}", figures, targets)
            if (label, collective) == ("128 x 8 A100", "allreduce"):
                plan_seconds = measured("-c", PLAN, schedule)[1]

        topology.write_text(json.dumps(cluster(2048)))
        bound_seconds = measured("-m", "synth", "bound", topology, "allreduce", "--json")[1]
    for what, seconds, most in (
        ("One rank of 1,024 loads, verifies and plans its allreduce", plan_seconds, 1),
        ("`synth bound` for 16,384 GPUs", bound_seconds, 5),
    ):
        print(f"\n{what}: {seconds:.1f} s")
        check(what, {"seconds": seconds}, {"seconds": most})
    print(*(f"\nMISSED {miss}" for miss in misses))
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
