"""The GPU backends on real GPUs, shared if there are too few. The checks are in gpu_rank.py.

`-k fused`, `mixed` or `nccl` picks one backend. The folder in SYNTH_TEST_SCHEDULES keeps schedules between
runs.
"""

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from synth.collective import NAMES
from synth.errors import SynthError
from synth.runtime.bootstrap.gpus import sharing, unavailable
from synth.runtime.bootstrap.launchers import run_processes
from tests.runtime.gpu_schedules import path_of, solve_missing
from tests.verdicts import assert_passed

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))]

# Eight ranks come first, and `types` first of all, since it compiles the kernels for the rest in parallel.
ON_BOTH = {
    8: ("types", *NAMES, "bits", "capture"),
    5: (*NAMES, "bits", "awkward", "empty", "custom", "epilogues", "wires"),
    3: (*NAMES, "streams", "capture", "protocols", "native", "tune"),
    2: (*NAMES, "many_arrays", "torch"),
}
ON_ONE = {
    "fused": {
        8: ("empty", "back_to_back"),
        5: ("side_by_side", "wrap"),
        3: ("auto", "vanishing", "registered", "private_memory", "missing", "other_size"),
    },
    "nccl": {3: ("relay",), 2: ("deadline",)},
}
CHECKS = {
    (backend, ranks): (*ON_BOTH[ranks], *ON_ONE[backend].get(ranks, ()))
    for backend in ON_ONE
    for ranks in ON_BOTH
}
CHECKS["mixed", 5] = (
    "transports",
    *NAMES,
    "types",
    "bits",
    "awkward",
    "empty",
    "custom",
    "epilogues",
    "wires",
    "capture",
    "beside_pytorch",
    "lost",
)
HAS_TORCH = importlib.util.find_spec("torch") is not None


@pytest.fixture(scope="module")
def schedules(tmp_path_factory):
    folder = Path(os.environ.get("SYNTH_TEST_SCHEDULES") or tmp_path_factory.mktemp("schedules")).resolve()
    solve_missing(folder, ON_BOTH)
    return folder


@pytest.fixture(scope="module")
def environment():
    """One MPS daemon, if the ranks need one, serves all launches."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    with sharing(max(ON_BOTH)) as added:
        yield added | {"PYTHONPATH": path}


@pytest.fixture(scope="module")
def launch(tmp_path_factory, schedules, environment):
    """Runs the checks of a backend and a number of ranks, once; gives their folder and any error."""

    @cache
    def launched(backend, ranks):
        folder = tmp_path_factory.mktemp("ranks")
        checks = [check for check in CHECKS[backend, ranks] if "torch" not in check or HAS_TORCH]
        arguments = backend, str(schedules), str(folder), *checks
        # With one queue for all streams, nothing may count on two of them running at once.
        queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if backend == "mixed" else {}
        try:
            run_processes(
                ranks, [sys.executable, "-m", "tests.runtime.gpu_rank", *arguments], environment | queues
            )
        except SynthError as error:
            return folder, str(error)[-1500:]
        return folder, None

    return launched


@pytest.mark.parametrize(
    ("backend", "ranks", "check"), [(*key, check) for key, checks in CHECKS.items() for check in checks]
)
def test_on_every_rank(launch, backend, ranks, check):
    if "torch" in check and not HAS_TORCH:
        pytest.skip("PyTorch is not installed")
    folder, _ = launch(backend, ranks)
    assert_passed(folder, check, ranks)


@pytest.mark.parametrize(("backend", "ranks"), CHECKS)
def test_ranks_close_cleanly(launch, backend, ranks):
    if error := launch(backend, ranks)[1]:
        pytest.fail(error, pytrace=False)


@pytest.mark.parametrize(("backend", "choice"), [("fused", "--max-blocks=8"), ("nccl", "--backend=nccl")])
def test_the_command_starts_its_ranks_and_times_the_library_beside_them(
    schedules, environment, backend, choice
):
    flags = f"{choice} -b 1K -e 4M -f 64 -n 2 -d bfloat16 -T 40 --json"
    command = [sys.executable, "-m", "synth", "run", str(path_of(schedules, 3, "alltoall")), *flags.split()]
    results = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert (results["backend"], results["correct"]) == (backend, True)
    shared = results["placement"]["gpus"] < 3
    assert ("sharing" in results["label"]) == shared
    assert ("GPU memory" in results["label"]) == (shared and backend == "fused")
    assert [row["native"]["nwrong"] for row in results["results"]] == [0, 0, 0]


@pytest.mark.parametrize("backend", ON_ONE)
def test_emulated_links_hold_the_ranks_to_the_limit(schedules, environment, backend):
    flags = f"--emulate --backend {backend} -b 4M -e 4M -n 3 -T 40 --json"
    command = [sys.executable, "-m", "synth", "run", str(path_of(schedules, 3, "allgather")), *flags.split()]
    results = json.loads(subprocess.check_output(command, env=os.environ | environment))
    (row,) = results["results"]
    assert "measured on emulated links" in results["label"]
    assert results["correct"]
    assert min(row["out_of_place"]["time"], row["ring"]["time"]) > 0.995 * row["limit_us"]


@pytest.mark.parametrize("backend", ON_ONE)
def test_calibration_measures_every_link(environment, backend):
    flags = f"dgx-h100 --gpus 0-2 --backend {backend} --size 8M --samples 3 -T 40 --json"
    command = [sys.executable, "-m", "synth", "calibrate", *flags.split()]
    found = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert found["backend"] == backend
    assert all(link["carried_gb_per_s"] > 0.01 for link in found["links"])
    assert 0 < found["step_overhead_us"] < 10_000
