"""PyTorch in real processes over gloo. The checks are in checks.py and backend_checks.py."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.training.schedules import paths, solve_missing
from tests.verdicts import assert_passed

pytest.importorskip("torch")

import torch

from synth.torch.adasum import _weights
from synth.torch.selection import Members
from synth.torch.settings import failures_end_the_process
from tests.training.host_ranks import JOBS
from tests.training.optimizer_checks import by_the_paper
from tests.training.rank import EXAMPLE

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def schedules(tmp_path_factory):
    solve_missing(folder := tmp_path_factory.mktemp("schedules"))
    return folder


@pytest.fixture(scope="module")
def folder(schedules, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.training.host_ranks", schedules, folder]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return folder


@pytest.mark.parametrize(("ranks", "check"), [(ranks, check) for ranks in JOBS for check in JOBS[ranks]])
def test_on_every_rank(folder, ranks, check):
    assert_passed(folder, check, ranks - (check == "killed"))


def test_every_process_ends_by_itself_except_the_killed_one(folder):
    statuses = json.loads((folder / "statuses.json").read_text())
    assert statuses == {"4": [0, 0, 0, 0], "3": [0, -signal.SIGKILL, 0]}


def test_leaving_does_not_wait_for_a_store_whose_folder_is_gone():
    with tempfile.TemporaryDirectory() as folder:
        store = torch.distributed.FileStore(f"{folder}/store", 1)
        store.set_timeout(patience := timedelta(seconds=60))
        members = Members(SimpleNamespace(rank=int), store, [0], 60)
    start = time.monotonic()
    assert not members.leave_together(0.05)
    assert time.monotonic() - start < patience.total_seconds()
    assert store.timeout == patience


def test_the_example_under_torchrun(schedules):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        EXAMPLE,
        "ddp",
    ]
    files = os.pathsep.join(map(str, paths(schedules)))
    added = {"SYNTH_SCHEDULES": files, "SYNTH_FORCE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    said = subprocess.check_output(command, env=os.environ | added, text=True, timeout=200)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", said)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
    assert re.search(r"allreduce: .*scheduled_calls=20, .*stock_calls=0", said)


@pytest.mark.parametrize(
    ("variables", "ends"),
    [
        ({}, True),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, False),
        ({"NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, False),
    ],
)
def test_a_failure_ends_the_process_where_one_of_nccl_would(monkeypatch, variables, ends):
    monkeypatch.setattr(os, "environ", variables)
    assert failures_end_the_process() == ends


@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 8])
def test_the_weights_of_adasum_are_those_of_its_recursion(ranks):
    layers = np.random.default_rng(ranks).normal(0.3, 1, (3, ranks, 20))
    weights = _weights(torch.tensor(layers @ layers.transpose(0, 2, 1))).numpy()
    for gradients, own in zip(layers, weights, strict=True):
        np.testing.assert_allclose(own @ gradients, by_the_paper(gradients))
