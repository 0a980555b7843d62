"""`synth check`, with gloo in place of the GPUs' transports, and its page for times that are given."""

import json
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import synth
from synth.bench import transports
from synth.bench.benchmark import Benchmark, BenchmarkJob, Environment
from synth.bench.ranks import Ranks
from synth.bench.results import Figures, Measurement
from synth.bench.transports import TRANSPORTS, TransportSetting, TransportTrial
from synth.cli import main
from synth.report import check
from synth.runtime import CommunicationError
from synth.runtime.bootstrap.gpus import Placement, unavailable
from synth.runtime.bootstrap.launchers import run_processes

ROOT, SIZE = Path(__file__).parents[2], 64 << 20
TRY_ON = transports._try_on


def try_with_a_fault(group, tell, **rest):
    """Rank 1 spoils what it receives at the first size, and crashes at the second."""
    from synth.runtime.backends.gloo import TorchBackend

    transfer = TorchBackend.transfer

    def faulty(self, sends, receives, call, step):
        transfer(self, sends, receives, call, step)
        if call.size > 4096:
            os.kill(os.getpid(), signal.SIGKILL)
        receives[0][1][0] += 1

    if group.rank == 1 and "FAULTY" in os.environ:
        TorchBackend.transfer = faulty
    TRY_ON(group, tell, **rest)


def check_on_gloo(*arguments):
    from tests.bench.test_check import try_with_a_fault  # not that of __main__

    both = TransportSetting("bad wire", "torch", {"FAULTY": "1"}), TransportSetting("good wire", "torch", {})
    with (
        mock.patch.multiple(check, TRANSPORTS=both, _count_ranks=lambda: 2),
        mock.patch.object(transports, "_try_on", try_with_a_fault),
    ):
        main(["check", "--quick", *arguments])


@pytest.fixture
def importable(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("SYNTH_CACHE", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_under_a_launcher_a_faulty_transport_spares_the_next(importable, tmp_path, capfd):
    pytest.importorskip("torch")
    with pytest.raises(
        CommunicationError, match=r"(?s)rank 0 exited with status 1.*wrong results over bad wire"
    ):
        run_processes(2, [sys.executable, __file__, "--json", "-o", str(tmp_path / "page")])
    found, page = json.loads(capfd.readouterr().out), (tmp_path / "page").read_text()
    bad, good = found["transports"]
    assert (found["passed"], bad["status"], good["status"]) == (False, "wrong results", "right results")
    assert [[row["size"] for row in each["runs"][0]["results"]] for each in (bad, good)] == [
        [4096],
        [4096, 4 << 20],
    ]
    assert bad["failure"].startswith("While running allreduce at 4 MiB, ")
    for words in (
        "rank 1 was killed by signal 9",
        "Good wire: right results",
        " wrong",
        "Measured on CPUs",
    ):
        assert words in page


def hang(group, tell):
    tell("alive")
    threading.Event().wait()


def test_a_rank_that_hangs_is_ended_and_shows_where(importable):
    heard = []
    with pytest.raises(CommunicationError, match=r"(?s)rank 0 hung.*test_check.py.* in hang"):
        Ranks("numpy", joining=False, timeout=60).run_apart(1, hang, heard.append, {}, patience=1)
    assert heard == ["alive"]


@pytest.mark.skipif(unavailable() is None, reason="there is a GPU")
def test_without_a_gpu_it_says_what_is_missing(command):
    assert unavailable() in command("check", 2)


@pytest.fixture(scope="module")
def schedules():
    return synth.load_schedule("dgx-a100-allreduce")


def report(schedules, ours, theirs, *, shared=False, native_wrong=0, **variables):
    """For one call of so many seconds."""
    mine, native = (
        Figures.of([seconds * 1e6], SIZE, 1.75, wrong, True)
        for seconds, wrong in ((ours, 0), (theirs, native_wrong))
    )
    placement = Placement("A100", 1 if shared else 8, 1, shared, shared)
    backend = "mixed" if variables else "fused"
    environment = Environment(backend, "NCCL", {}, placement, transports="28 pairs", variables=variables)
    rows = [Measurement(size=SIZE, out_of_place=mine, in_place=mine, native=native)]
    found = Benchmark(schedules, BenchmarkJob((SIZE,)), environment, rows)
    return check.CheckReport(
        [TransportTrial(TRANSPORTS[0], {"allreduce": found})], {"problem": "no driver"}, {}
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"),
    [(1.1, 1.1, "normal normal"), (3, 1, "slow normal"), (1, 3, "normal slow")],
)
def test_each_time_is_judged_against_its_own_prediction(schedules, ours, theirs, verdicts):
    (predicted,) = synth.predict("dgx-a100", "allreduce", SIZE).rows
    found = report(schedules, ours * synth.cost(schedules, SIZE), theirs * predicted.seconds)
    assert "Verdict on allreduce: ours {}, NCCL's own {}.".format(*verdicts.split()) in found.page
    assert (found.passed, "slow" in found.verdict) == (True, "slow" in verdicts)
    assert "Detected topology: 8 GPUs (A100)" in found.page


def test_without_peer_access_nothing_is_expected_of_nvlink(schedules):
    (run,) = report(schedules, 1, 1, NCCL_P2P_DISABLE="1").trials[0].runs
    over_pcie = 1.75 * SIZE / 32e3  # microseconds at the line rate of a slot
    assert min(run.rows[0].modelled_us, run.rows[0].nccl_us) > over_pcie


def test_ranks_that_share_a_gpu_are_not_judged(schedules):
    found = report(schedules, 1, 1, shared=True)
    assert "ranks sharing one GPU" in found.page
    assert not {"slow", "modelled", "Verdict"} & set(found.page.partition("Ours and NCCL")[0].split())
    assert "The topology was not detected: no driver." in found.page


def test_a_wrong_result_of_nccl_fails_the_check(schedules):
    found = report(schedules, 1, 1, native_wrong=5)
    assert (found.passed, "5 wrong in NCCL's" in found.page) == (False, True)


def test_a_transport_that_cannot_be_had_is_no_failure(schedules):
    (trial,) = report(schedules, 1, 1).trials
    unmeasured = replace(trial.benchmarks["allreduce"], measurements=[])
    found = check.CheckReport([TransportTrial(TRANSPORTS[1], {"allreduce": unmeasured}), trial], {}, {})
    assert found.passed
    assert "Host memory: not available\n  It joins 28 pairs." in found.page


if __name__ == "__main__":
    check_on_gloo(*sys.argv[1:])
