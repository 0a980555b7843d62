"""Compute inside the collective beside the stock way, with ranks sharing one GPU. It exits 1 on a miss.

rmsnorm     at most 1.2 of our plain allreduce, and 0.6 of NCCL's faster way followed by PyTorch's kernels
adamw       PyTorch's losses for 20 steps, an eighth of the state, and 0.7 of NCCL and PyTorch's fused AdamW
invariant   a row's bits are the same in every batch, and on one switch that costs at most 10%
wires       on the emulated slow NIC, bfloat16 wires are at least 1.7 times as fast at 64 MiB
"""

import os
import statistics
import sys
import tempfile
from functools import partial

import emulated
import numpy as np
import one_gpu
from one_gpu import cell, in_a_graph

import synth
from synth.runtime import Communicator, add_rms_norm
from synth.runtime.bootstrap.launchers import join

WIDTHS, ROWS = (4096, 8192), (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
LAYERS, STEPS = 6, 20  # of 4,096 by 4,096: 100.7 million parameters
BATCHES = [1024 << shift for shift in (0, 2, 4, 6, 8, 10, 12, 14, 16)]
OF_PLAIN, OF_STOCK, OF_STOCK_ADAMW, INVARIANT_COST, WIRE_GAIN = 1.2, 0.6, 0.7, 1.1, 1.7


def rmsnorm(files, nccl):
    import torch

    window = torch.as_tensor(nccl.window(max(WIDTHS) * max(ROWS)), device="cuda").view(torch.bfloat16)
    with Communicator(files["switch"], backend="fused", timeout=30) as fused:
        for width in WIDTHS:
            plain, ours, stock = np.transpose(
                [rmsnorm_times(fused, nccl, window, rows, width) for rows in ROWS]
            )
            name = f"rows of {width:,}: {', '.join(map(str, ROWS))}"
            yield [name, "our plain allreduce", listed(plain)]
            yield [
                "",
                "with residual and RMSNorm",
                listed(ours, np.minimum(OF_PLAIN * plain, OF_STOCK * stock)),
            ]
            yield ["", "NCCL, then PyTorch's kernels", listed(stock)]


def rmsnorm_times(fused, nccl, window, rows, width):
    import torch

    torch.manual_seed(0)
    inputs = torch.randint(-8, 8, (1 + fused.ranks, rows, width), device="cuda").bfloat16()
    send, recv, residual, weight = (
        inputs[1 + fused.rank],
        torch.empty_like(inputs[0]),
        inputs[0],
        inputs[1, 0] / 8,
    )
    expected = torch.rms_norm(inputs.sum(0), [width], weight, 1e-6)
    epilogue = add_rms_norm(residual, weight)
    plain, ours = (partial(fused.allreduce, send, recv, epilogue=each) for each in (None, epilogue))

    def stock(send, recv):
        nccl.run("allreduce", send, recv, rows * width)
        torch.rms_norm(residual.add_(recv), [width], weight, 1e-6)

    ours()
    torch.testing.assert_close(recv, expected)
    windows = window[: 2 * rows * width].view(2, rows, width)
    theirs = min(in_a_graph(partial(stock, *arrays), 20) for arrays in ((send, recv), windows))
    return in_a_graph(plain, 20), in_a_graph(ours, 20), theirs


def adamw(files, nccl):
    import torch
    import torch.distributed as dist

    from synth.torch import ShardedAdamW

    def trained(make, before_step):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(LAYERS)]
        model = torch.nn.Sequential(
            *(
                each
                for layer in layers
                for each in (layer, torch.nn.LayerNorm(4096, elementwise_affine=False))
            )
        )
        optimizer, losses = make(list(model.parameters())), []
        torch.manual_seed(group.rank)
        given, wanted = torch.randn(2, 16, 4096, device="cuda")
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=False)
            (loss := (model(given) - wanted).square().mean()).backward()
            before_step()
            optimizer.step()
            losses.append(loss.item())
        return optimizer, np.array(losses)

    def stock_adamw(parameters):
        for parameter, gradient in zip(parameters, window.view(LAYERS, 4096, 4096), strict=True):
            parameter.grad = gradient
        return torch.optim.AdamW(parameters, 1e-5, fused=True)

    def milliseconds(*calls):
        samples = []
        for _ in range(one_gpu.REPLAYS):
            group.exchange(None, "start timing", 60)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for number, call in enumerate(calls * 6):
                if number == len(calls):  # the first step lines the ranks up
                    start.record()
                call()
            end.record()
            end.synchronize()
            samples.append(one_gpu.slowest(start.elapsed_time(end) / 5))
        return statistics.median(samples)

    group, window = join(), torch.as_tensor(nccl.window(LAYERS << 24), device="cuda")
    ordinary = torch.zeros_like(window)
    plain, windowed = (partial(nccl.run, "allreduce", each, each, len(each)) for each in (ordinary, window))
    with tempfile.TemporaryDirectory() as own:
        store = f"file://{group.exchange(own, 'name its folder', 60)[0]}/store"
        dist.init_process_group("nccl", store, world_size=group.size, rank=group.rank)
        stock, expected = trained(stock_adamw, lambda: (windowed(), window.div_(group.size)))
        ours, losses = trained(partial(ShardedAdamW, lr=1e-5, schedules=files["switch"]), lambda: None)
        window.zero_()
        theirs, taken = (
            min(milliseconds(each, stock.step) for each in (plain, windowed)),
            milliseconds(ours.step),
        )
        kept = one_gpu.slowest(len(ours._buckets[0].moments["exp_avg"]) / len(window))
        apart = one_gpu.slowest(float(np.abs(losses / expected - 1).max()))
        dist.destroy_process_group()
        group.exchange(None, "leave the store", 60)
    fell = f"the loss falls from {expected[0]:.2f} to {expected[-1]:.2f}"
    yield ["AdamW", fell, cell(f"ours differs by {apart:.0e}", not apart < 1e-4)]
    yield ["", "state on each rank", cell(f"{kept:.4f}", kept > 1.001 / group.size)]
    yield [
        "",
        "ms per step: ours, then NCCL and PyTorch",
        listed([taken, theirs], [OF_STOCK_ADAMW * theirs, np.inf]),
    ]


def invariant(files, nccl):
    import cupy

    group = join()
    cupy.random.seed(group.rank)
    send, recv = cupy.random.standard_normal((2, BATCHES[-1] // 4), cupy.float32)
    row = send[:256].copy()

    def differing(communicator):
        """The row lies at the start of each batch, a third in, and at its end."""
        results = set()
        for length in (size // 4 for size in BATCHES):
            places = {0, length // 768 * 256, length - 256}
            for at in places:
                send[at : at + 256] = row
            communicator.allreduce(send[:length], recv[:length])
            results |= {recv[at : at + 256].get().tobytes() for at in places}
        return len(results)

    def times(communicator):
        calls = (partial(communicator.allreduce, send[: size // 4], recv[: size // 4]) for size in BATCHES)
        return np.array([in_a_graph(call, 20) for call in calls])

    for name in [name for name in ("switch", "five", "two machines") if name in files]:
        if name == "two machines":
            os.environ["NCCL_HOSTID"] = f"machine-{group.rank // 4}"
        with (
            Communicator(files[name], timeout=30) as free,
            Communicator(files[name, "invariant"], timeout=30) as fixed,
        ):
            counts = differing(fixed), differing(free)
            yield [
                f"invariant, {name}",
                "different results of a row: with, without",
                listed(counts, [1, np.inf], 0),
            ]
            if name == "switch":
                usual = times(free)
                yield ["", "1 KiB to 64 MiB by fours, with", listed(times(fixed), INVARIANT_COST * usual)]
                yield ["", "without", listed(usual)]
        os.environ.pop("NCCL_HOSTID", None)


def wires(files, nccl):
    exact, half, quarter = (
        emulated.measured(files["slow-nic", wire], "fused") for wire in (None, "bfloat16", "float8")
    )
    for name, found in {"float32": exact, "bfloat16": half, "float8": quarter}.items():
        taken = found.measurements[0].out_of_place.time
        gain = exact.measurements[0].out_of_place.time / taken
        missed = not found.right or found.too_fast or (name == "bfloat16" and gain < WIRE_GAIN)
        yield [
            "64 MiB on the emulated slow NIC",
            f"wires of {name}",
            cell(f"{taken:,.0f}, or {gain:.2f} times as fast", missed),
        ]


def listed(figures, targets=np.inf, digits=1):
    misses = np.greater(figures, targets)
    texts = (f"{each:,.{digits}f}" + "!" * int(missed) for each, missed in zip(figures, misses, strict=True))
    return cell(", ".join(texts), misses.any())


def rows(files):
    import cupy
    import torch
    from stock_nccl import StockNccl

    nccl = StockNccl()
    with (
        cupy.cuda.Stream(non_blocking=True) as stream,
        torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)),
    ):
        for part in ASKED.parts:
            if "switch" in files or part == "invariant":
                yield from globals()[part](files, nccl)
    nccl.close()


def solve(folder, ranks):
    machines = synth.load_topology("dgx-a100", nodes=2, gpus="0-3,8-11")
    topologies = {
        "switch": synth.load_topology("dgx-h100"),
        "two machines": machines,
        "five": emulated.topology("five"),
    }
    files = {}
    for name, topology in topologies.items():
        if topology.ranks == ranks:
            stem, backend = name.replace(" ", "-"), "mixed" if topology is machines else "fused"
            solved = partial(
                one_gpu.solved, folder, topology=topology, collective="allreduce", backend=backend
            )
            files[name], files[name, "invariant"] = (
                solved(f"{stem}{ranks}"),
                solved(f"{stem}-invariant", invariant=True),
            )
    for wire in (None, "bfloat16", "float8") if ranks == 8 else ():
        name = f"slow-nic-{wire or 'fused'}-64M"
        files["slow-nic", wire] = one_gpu.solved(
            folder, name, emulated.topology("slow-nic"), "allreduce", 64 << 20, wire=wire
        )
    return files


if __name__ == "__main__":
    ASKED = one_gpu.options(__doc__, ranks=[8, 5], parts=["rmsnorm", "adamw", "invariant", "wires"])
    sys.exit(
        one_gpu.run(ASKED, solve, rows, ["Case", "What", "Figures"], "Microseconds unless it says otherwise")
    )
