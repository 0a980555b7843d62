import json
import shlex

import pytest

from synth.cli import main
from synth.solvers.search import request as solving


@pytest.fixture(autouse=True)
def counted_work(request, monkeypatch):
    """A search does all the work that its time limit allots, however slow or busy this machine is."""
    if not request.node.get_closest_marker("clock"):
        monkeypatch.setattr(solving, "_searching_seconds", lambda *_: 300)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, checks its exit code, and returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0, errors=True):
        with pytest.raises(SystemExit) as caught:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        assert (caught.value.code or 0) == code, err
        return json.loads(out) if "--json" in line and out else out + err * errors

    return run
