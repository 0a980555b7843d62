"""Solving in a fresh interpreter.

The job's own process may hold CUDA, MPI and libraries that clash with the solvers', and must stay free to
tell the waiting ranks that it is alive.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synth.collective import Collective
from synth.errors import InputError, SynthError
from synth.runtime.backend import GPU_BACKENDS
from synth.schedule.file import load_schedule, save_schedule
from synth.schedule.sets import ScheduleSet
from synth.topology.graph import Topology
from synth.topology.groups import physical
from synth.version import __version__

POLL_SECONDS = 0.02
_START = "import sys; sys.path[:] = sys.argv[2:]; from synth.runtime.startup.solving import serve; serve()"
_LONGEST_DEFAULT_LIMIT = 600.0
_BAD_INPUT = 2


class Request(NamedTuple):
    topology: Topology
    collective: Collective
    backend: str
    time_limit: float | None

    @property
    def patience(self) -> float:
        """The seconds after which a solver must be stuck, even on a busy machine."""
        return 120 + 2 * (self.time_limit or _LONGEST_DEFAULT_LIMIT)

    def fingerprint(self) -> str:
        overhead = None if self.backend in GPU_BACKENDS else self.topology.step_overhead
        effort = float(self.time_limit or 0)
        facts = __version__, wiring(self.topology), overhead, self.collective, self.backend, effort
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def wiring(topology: Topology) -> str:
    """A digest of the devices, links, machines and groups, whatever their names."""
    counts = [topology.ranks, physical(topology).ranks, len(topology.devices)]
    links = topology.tail, topology.head, topology.bandwidth, topology.latency, topology.overhead
    figures = np.concatenate([counts, topology.machine_of, *links], dtype="<f8")
    return hashlib.sha256(figures.tobytes()).hexdigest()


def solved(request: Request, meanwhile: Callable[[], None]) -> ScheduleSet:
    """`meanwhile` is called many times a second."""
    deadline, what = time.monotonic() + request.patience, f"solving {request.collective.name}"
    with (
        tempfile.TemporaryDirectory(prefix="synth-") as folder,
        tempfile.TemporaryFile() as order,
        tempfile.TemporaryFile() as log,
    ):
        pickle.dump((request, os.getpid()), order)
        order.seek(0)
        path = Path(folder) / "schedule.json"
        command = [sys.executable, "-c", _START, str(path), *map(str, sys.path)]
        process = subprocess.Popen(command, stdin=order, stdout=subprocess.DEVNULL, stderr=log)
        try:
            while (status := process.poll()) is None:
                if time.monotonic() > deadline:
                    raise SynthError(f"{what} took over {request.patience:g} s; solve it with `synth solve`")
                meanwhile()
                time.sleep(POLL_SECONDS)
        finally:
            process.kill()
            process.wait()
        if status:
            log.seek(0)
            said = log.read().decode(errors="replace").strip() or f"the solver ended with status {status}"
            raise (InputError if status == _BAD_INPUT else SynthError)(f"{what} failed: {said}")
        return load_schedule(path)


def serve() -> None:
    (topology, collective, backend, time_limit), parent = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    from synth.solvers.search import solve

    try:
        modelled = backend if backend in GPU_BACKENDS else None  # the others keep the topology's overhead
        save_schedule(solve(topology, collective, backend=modelled, time_limit=time_limit), sys.argv[1])
    except SynthError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_INPUT if isinstance(error, InputError) else 1)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(10 * POLL_SECONDS)
    os._exit(1)
