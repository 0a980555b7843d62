"""PyTorch with four ranks on real GPUs, shared if there are too few. The checks are in checks.py.

The folder in SYNTH_TEST_SCHEDULES keeps schedules between runs.
"""

import os
import signal
import sys
from pathlib import Path

import pytest

from synth.errors import SynthError
from synth.runtime.bootstrap.gpus import sharing, unavailable
from synth.runtime.bootstrap.launchers import run_processes
from tests.training.schedules import solve_missing
from tests.verdicts import assert_passed

pytest.importorskip("torch")

from tests.training.checks import ANYWHERE, ON_GPUS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))]
RANKS = 4


def run(ranks, module, *arguments):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", f"tests.training.{module}", *map(str, arguments)]
    with sharing(ranks) as added:
        run_processes(ranks, command, added | {"PYTHONPATH": path})


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of the verdicts, and any error."""
    schedules = Path(os.environ.get("SYNTH_TEST_SCHEDULES") or tmp_path_factory.mktemp("schedules")).resolve()
    solve_missing(schedules)
    folder = tmp_path_factory.mktemp("ranks")
    try:
        run(RANKS, "gpu_rank", schedules, folder)
    except SynthError as error:
        return folder, str(error)[-1500:]
    return folder, None


@pytest.mark.parametrize("check", ANYWHERE | ON_GPUS)
def test_on_every_rank(launch, check):
    assert_passed(launch[0], check, RANKS)


def test_the_ranks_exit_cleanly(launch):
    if error := launch[1]:
        pytest.fail(error, pytrace=False)


def test_our_kernel_and_nccl_train_side_by_side(tmp_path):
    run(8, "gpu_jobs", "side_by_side", tmp_path)


def test_adasum_on_eight_ranks(tmp_path):
    run(8, "gpu_jobs", "adasum_of_eight", tmp_path)


def test_no_checkpoint_follows_the_death_of_a_rank(tmp_path):
    run(3, "gpu_jobs", "watched", tmp_path)
    statuses = [int((tmp_path / f"status.{rank}").read_text()) for rank in range(3)]
    assert statuses == [-signal.SIGABRT, -signal.SIGKILL, -signal.SIGABRT]
    assert [len(list(tmp_path.glob(f"checkpoint-{step}.*"))) for step in (2, 3)] == [3, 0]
