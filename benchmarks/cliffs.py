"""Large irregular clusters, for docs/results.md. It exits 1 on a missed target.

    python benchmarks/cliffs.py [WORD]

Each row is one `synth solve` and one `synth bound` process at 1 GiB, with shuffled ranks and meaningless
names. With a WORD, only the rows that contain it run.
"""

import argparse
import json
import random
import sys
import tempfile
from itertools import combinations, product
from pathlib import Path

from scale import measured

SIZE = 2**30
MOST_SECONDS, MOST_BOUND_SECONDS = 30, 4
MOST_OVER_LIMIT = {"broadcast": 1.3, "reduce": 1.3, "alltoall": 1.3}  # and 1.2 for the others


# A link is (one end, the other, GB/s, latency in us, overhead in us). The name of a GPU is a tuple.
def machine(name, gpus, speed):
    return [((name, gpu), f"switch of {name}", speed, 0.35, 0) for gpu in range(gpus)]


def nic(name, gpu, to, speed):
    return (name, gpu), to, speed, 1.3, 0.2


def torus_of_machines(rows, columns):
    links = []
    for x, y in product(range(rows), range(columns)):
        neighbours = [((x + 1) % rows, y), (x, (y + 1) % columns)] * 2
        links += machine((x, y), 8, 300)
        links += [nic((x, y), gpu, (other, gpu + 4), 25) for gpu, other in enumerate(neighbours)]
    return links


def torus(*shape, slow=0):
    links = []
    for cell, axis in product(product(*map(range, shape)), range(len(shape))):
        other = tuple((at + (index == axis)) % shape[index] for index, at in enumerate(cell))
        links.append((cell, other, 50, 0.5, 0))
    for index in random.Random(0).sample(range(len(links)), slow):
        links[index] = *links[index][:2], 5, 0.5, 0
    return links


def dragonfly(groups, routers, machines):
    links = []
    for group, router, seat in product(range(groups), range(routers), range(machines)):
        links += machine(name := (group, router, seat), 4, 300)
        links += [nic(name, gpu, f"router {group} {router}", 25) for gpu in range(4)]
    for group, (a, b) in product(range(groups), combinations(range(routers), 2)):
        links.append((f"router {group} {a}", f"router {group} {b}", 50, 0.3, 0))
    for a, b in combinations(range(groups), 2):
        links.append((f"router {a} {(b - 1) % routers}", f"router {b} {a % routers}", 50, 1, 0))
    return links


def three_tiers(pods, leaves, machines, drained=0):
    links = []
    for pod, leaf in product(range(pods), range(leaves)):
        links.append((f"leaf {pod} {leaf}", f"pod {pod}", 400, 0.3, 0))
        for seat in range(machines):
            links += machine(name := (pod, leaf, seat), 8, 450)
            links += [nic(name, gpu, f"leaf {pod} {leaf}", 50) for gpu in range(8)]
    links += [(f"pod {pod}", "core", 400, 0.3, 0) for pod in range(pods)]
    gone = random.Random(0).sample(sorted({link[0] for link in links if isinstance(link[0], tuple)}), drained)
    return [link for link in links if link[0] not in gone]


def two_generations(old, new):
    links = []
    for name in range(old + new):
        speed, nics, nic_speed = (150, 4, 12.5) if name < old else (450, 8, 50)
        links += machine(name, 8, speed) + [nic(name, gpu, "fabric", nic_speed) for gpu in range(nics)]
    return links


def random_graph(gpus, rings):
    orders = (random.Random(ring).sample(range(gpus), gpus) for ring in range(rings))
    return [((order[at - 1],), (order[at],), 50, 0.5, 0) for order in orders for at in range(gpus)]


CASES = [
    ("5 x 7 torus of machines", torus_of_machines(5, 7), "allgather allreduce alltoall"),
    ("6 x 6 x 8 torus, 3 slow links", torus(6, 6, 8, slow=3), "allreduce alltoall reduce"),
    ("dragonfly of 7 groups", dragonfly(7, 3, 3), "reducescatter allreduce"),
    ("three tiers, 3 GPUs drained", three_tiers(3, 5, 2, drained=3), "allreduce broadcast"),
    ("20 old and 8 new machines", two_generations(20, 8), "allgather allreduce"),
    ("random graph of degree 6", random_graph(300, 3), "allgather broadcast"),
]


def flat_form(links):
    devices = list(dict.fromkeys(end for link in links for end in link[:2]))
    random.Random(1).shuffle(devices)
    name = {device: f"d{number}" for number, device in enumerate(devices)}
    keys = "from", "to", "bandwidth", "latency", "overhead"
    rows = (
        (name[a], name[b], f"{speed} GB/s", f"{wait} us", f"{busy} us") for a, b, speed, wait, busy in links
    )
    return {
        "gpus": [name[device] for device in devices if isinstance(device, tuple)],
        "switches": [name[device] for device in devices if not isinstance(device, tuple)],
        "step_overhead": "1 us",
        "links": [dict(zip(keys, row, strict=True)) for row in rows],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("word", nargs="?", default="")
    word, missed = parser.parse_args().word, False
    print(
        "| Topology | GPUs | Collective | Over the limit | Over the baseline | Method | `solve` | `bound` |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "topology.json")
        for label, links, collectives in CASES:
            file.write_text(json.dumps(flat_form(links)))
            for collective in (one for one in collectives.split() if word in f"{label} {one}"):
                said, seconds, _ = measured(
                    "-m", "synth", "solve", file, collective, "--size", SIZE, "--json"
                )
                limit, bound_seconds, _ = measured("-m", "synth", "bound", file, collective, "--json")
                solved = json.loads(said)
                over = solved["time_us"] * 1e3 * json.loads(limit)["limit_gb_per_s"] / SIZE
                miss = over > MOST_OVER_LIMIT.get(collective, 1.2)
                miss |= seconds > MOST_SECONDS or bound_seconds > MOST_BOUND_SECONDS
                figures = f"{over:.3f} | {1 / solved['speedup']:.2f} | {solved['method']}"
                times = f"{seconds:.1f} s | {bound_seconds:.1f} s"
                row = f"| {label} | {solved['ranks']} | {collective} | {figures} | {times} |"
                print(row + " MISSED" * miss, flush=True)
                missed |= miss
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
