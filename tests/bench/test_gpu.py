"""`synth check` on real GPUs, or on the one that its ranks share."""

import json
import subprocess
import sys

import pytest

from synth.runtime.bootstrap.gpus import unavailable

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))]


def test_the_quick_check_passes(tmp_path):
    page = tmp_path / "check.txt"
    command = [sys.executable, "-m", "synth", "check", "--quick", "-T", "30", "--json", "-o", page]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    print(page.read_text())
    found = json.loads(done.stdout)
    assert (done.returncode, found["passed"]) == (0, True)
    peer, host, nccl = found["transports"]
    assert (host["status"], nccl["status"]) == ("right results", "right results")
    assert "through host memory" in host["pairs"]
    shared = nccl["runs"][0]["placement"]["shared"]
    assert peer["status"] == "right results" or not shared
    for run in peer["runs"] + host["runs"] + nccl["runs"]:
        assert [row["native"]["nwrong"] for row in run["results"]] == [0, 0]
        assert ("sharing" in run["label"]) == shared
        assert not (shared and (run["verdict"] or run["nccl_verdict"]))
