"""How long whole `synth solve` commands take, for docs/results.md. It exits 1 on a missed target.

    python benchmarks/speed.py

The targets are for two cores that nothing else uses. Each figure is the least of three runs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from cliffs import flat_form, machine, nic
from scale import measured

import synth
from synth.shipped import shipped

RUNS = 3


def slow_nic():
    """Four machines of eight A100 at line rate, with no overhead per step and one NIC at half speed."""
    links = []
    for name in range(4):
        links += machine(name, 8, 300)
        links += [nic(name, gpu, "fabric", 12.5 if (name, gpu) == (0, 0) else 25) for gpu in range(8)]
    return flat_form(links) | {"step_overhead": "0 us"}


def rows(folder):
    """A label, the arguments, the most seconds, and the most that a schedule may be over its bound."""
    yield "16 x DGX H100, allreduce, all sizes", ["dgx-h100", "allreduce", "--nodes", 16], 8, None
    for name in sorted(shipped("topologies", ".yaml")):
        if synth.load_topology(name).ranks == 8:
            yield f"`{name}`, allreduce, all sizes", [name, "allreduce"], 3, None
    (file := Path(folder, "slow.json")).write_text(json.dumps(slow_nic()))
    one_size = "--size", "1GiB", "--time-limit", 2
    yield (
        "4 x 8 with a slow NIC, allgather, 1 GiB, `--time-limit 2`",
        [file, "allgather", *one_size],
        2,
        1.024,
    )
    for collective in "allreduce", "allgather", "broadcast", "alltoall":
        drained = "dgx-a100", collective, "--nodes", 128, "--remove", "node7/gpu3", *one_size
        yield f"1,023 A100, {collective}, 1 GiB, `--time-limit 2`", drained, 3.5, None


def main():
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    print("| Command | Seconds | Target | Over the bound at 1 GiB |\n|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for label, arguments, most_seconds, most_over in rows(folder):
            runs = (measured("-m", "synth", "solve", *arguments, "--json") for _ in range(RUNS))
            said, seconds, _ = min(runs, key=lambda run: run[1])
            over = json.loads(said)["sizes"][-1]["over_bound"]
            miss = seconds > most_seconds or over > (most_over or over)
            print(f"| {label} | {seconds:.1f} | {most_seconds} | {over:.3f} |" + " MISSED" * miss, flush=True)
            missed |= miss
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
