"""Jobs that need processes of their own: `python -m tests.training.gpu_jobs JOB FOLDER`."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from synth.runtime import claim_gpu
from synth.torch import attach, traffic
from tests.runtime.schedules import two_shot
from tests.training.optimizer_checks import adasum
from tests.training.rank import Rank, transformer


def side_by_side(rank):
    """FSDP2 keeps an allgather on the fused kernel and a reducescatter on NCCL in flight together."""
    with rank.world("nccl"), warnings.catch_warnings(action="ignore"):
        model = transformer.shard(transformer.build(rank.device), init_device_mesh("cuda", (8,)))
        attach(model, schedules="dgx-h100-allgather", force=True)
        losses = list(transformer.train(model, rank.device, 200))
    assert losses[-1] < losses[0] / 2
    assert (traffic()["allgather"].stock_calls, traffic()["reducescatter"].scheduled_calls) == (0, 0)


def adasum_of_eight(rank):
    rank.files = [f"dgx-h100-{name}" for name in ("alltoall", "allreduce", "allgather")]
    adasum(rank, [range(8)])


def killed(rank):
    """Rank 1 dies between its forward and its backward pass. The others must not get to read a new weight."""
    with rank.world("nccl", timeout=8):
        model = DistributedDataParallel(torch.nn.Linear(64, 64).to(rank.device))
        attach(model, schedules=two_shot(rank.ranks), force=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            loss = model(torch.ones(64, device=rank.device)).sum()
            torch.cuda.synchronize()
            if (step, rank.number) == (3, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            torch.save(model.module.weight.cpu(), rank.folder / f"checkpoint-{step}.{rank.number}")


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "watched":  # the launcher would end the other ranks as soon as one dies
        status = subprocess.call([sys.executable, "-m", __spec__.name, "killed", folder])
        (folder / f"status.{os.environ['SYNTH_RANK']}").write_text(str(status))
    else:
        import cupy

        claim_gpu()
        torch.cuda.set_device(device := torch.device("cuda", cupy.cuda.Device().id))
        globals()[job](Rank(device, folder, folder, 60))
