"""The mixed backend beside NCCL without peer access, with 8 ranks sharing one GPU, for docs/results.md.

    --rig host      all pairs go through host memory, over the card's real PCIe link
    --rig 2x4, 4x2  so many machines of so many ranks, with NCCL's loopback sockets between them

The method is that of fused.py, with schedules that are solved for the rig. On `host`, a training step of DDP
and of FSDP2 follows. It exits 1 if a time is above its share of NCCL's.
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import fused
import numpy as np
import one_gpu

import synth
from synth.runtime import Communicator
from synth.runtime.bootstrap.launchers import join
from synth.units import format_size

SIZES = fused.SIZES[:6]
COLLECTIVES = "allreduce", "allgather"
SHARE_OF_NCCL = {"host": (0.6, 0.6, 0.9, 0.9, 0.9, 0.9), "machines": (1.2, 1.2, np.inf, 1, 1, 1)}
BYTES_PER_GRAPH, WIDTH, LAYERS, STEPS = 16 << 20, 4096, 12, 3


def topology_of(rig):
    if rig == "host":
        form = {
            "peer_access": False,
            "switches": ["pcie0", "cpu0"],
            "links": [
                {"from": "gpu0..7", "to": "pcie0", "bandwidth": "300 GB/s"},
                {"from": "pcie0", "to": "cpu0", "bandwidth": "30 GB/s", "latency": "1 us"},
            ],
        }
        return _loaded(form | {"gpus": ["gpu0..7"]})
    machines, each = map(int, rig.split("x"))
    gpus = f"gpu0..{each - 1}"
    # Each rank has its own socket, but a machine's messages also wait for the same processors.
    links = [{"from": gpus, "to": "switch", "bandwidth": "300 GB/s"}]
    uplinks = [{"from": "switch", "bandwidth": "12 GB/s", "overhead": "5 us"}]
    return _loaded(
        {"gpus": [gpus], "switches": ["switch"], "links": links, "uplinks": uplinks}, nodes=machines
    )


def _loaded(form, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rig.json").write_text(json.dumps(form))
        return synth.load_topology(Path(folder, "rig.json"), **options)


def solve(folder, ranks):
    names = (*COLLECTIVES, "reducescatter") if RIG == "host" else COLLECTIVES
    return [one_gpu.solved(folder, RIG, topology_of(RIG), name, backend="mixed") for name in names]


def rows(files):
    import cupy
    from stock_nccl import StockNccl, deny_peer_access

    if RIG == "host":
        os.environ["NCCL_P2P_DISABLE"] = "1"
        deny_peer_access()
    else:
        os.environ["NCCL_HOSTID"] = f"machine-{join().rank // int(RIG.split('x')[1])}"
    sets, nccl = [synth.load_schedule(file) for file in files[: len(COLLECTIVES)]], StockNccl()
    arrays, shares = (
        cupy.empty((2, SIZES[-1] // 4), cupy.float32),
        SHARE_OF_NCCL.get(RIG, SHARE_OF_NCCL["machines"]),
    )
    with cupy.cuda.Stream(non_blocking=True), Communicator(sets, timeout=20) as communicator:
        for collective in (each.collective for each in sets):
            call, rank = partial(nccl.run, collective.name), communicator.rank
            theirs = [
                fused.microseconds(call, collective, rank, arrays, size, BYTES_PER_GRAPH) for size in SIZES
            ]
            ours = fused.ours(communicator, collective, arrays, SIZES, BYTES_PER_GRAPH)
            yield [collective.name, "ours", *fused.cells(ours, np.multiply(theirs, shares))]
            yield [collective.name, "NCCL", *fused.cells(theirs)]
    nccl.close()
    if RIG == "host" and ASKED.training != ["no"]:
        yield from training_rows(files)


def training_rows(files):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import synth.torch

    def milliseconds(way, attached):
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)))
        if way == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model, model):
                fully_shard(module)
        if attached:
            synth.torch.attach(model, schedules=files, force=True)
        optimizer, batch, times = (
            torch.optim.SGD(model.parameters()),
            torch.ones(32, WIDTH, device="cuda"),
            [],
        )
        for _ in range(2 + STEPS):
            start = time.perf_counter()
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            times.append(one_gpu.slowest(time.perf_counter() - start))
        return 1000 * np.median(times[-STEPS:])

    group, store = join(), f"file://{os.environ['BENCHMARK_NOTES']}/store"
    dist.init_process_group("nccl", store, world_size=group.size, rank=group.rank)
    for way in "DDP", "FSDP2":
        stock, ours = milliseconds(way, False), milliseconds(way, True)
        title = f"a {way} step, {LAYERS * WIDTH**2 / 1e6:.0f} million parameters"
        yield [title, one_gpu.cell(f"ours {ours:,.0f} ms, stock {stock:,.0f} ms", ours > stock)]
    dist.destroy_process_group()


if __name__ == "__main__":
    ASKED = one_gpu.options(__doc__, ranks=[8], rig=["host"], training=["yes"])
    (RIG,) = ASKED.rig
    columns = ["Collective", "Kernel", *map(format_size, SIZES)]
    sys.exit(one_gpu.run(ASKED, solve, rows, columns, f"Microseconds per call on the rig {RIG}"))
