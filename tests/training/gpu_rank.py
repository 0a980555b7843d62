"""One of four ranks on GPUs: `python -m tests.training.gpu_rank SCHEDULES FOLDER`."""

import sys
from pathlib import Path

import torch

from synth.runtime import claim_gpu
from tests.training.checks import ANYWHERE, ON_GPUS
from tests.training.rank import Rank

TIMEOUT = 40

if __name__ == "__main__":
    import cupy

    claim_gpu()
    torch.cuda.set_device(device := torch.device("cuda", cupy.cuda.Device().id))
    rank = Rank(device, *map(Path, sys.argv[1:]), TIMEOUT)
    for name, check in (ANYWHERE | ON_GPUS).items():
        rank.meet()
        rank.record(name, check)
