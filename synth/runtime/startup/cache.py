"""Where a job's schedules come from: the ready-made ones, an earlier job's files, or a solver."""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import platformdirs

from synth.collective import Collective
from synth.errors import InputError, SynthError
from synth.runtime.backends import GPU_BACKENDS
from synth.schedule.file import load_schedule, save_schedule
from synth.schedule.sets import ScheduleSet
from synth.shipped import shipped
from synth.topology.graph import Topology
from synth.topology.groups import physical
from synth.version import __version__

POLL_SECONDS = 0.02
_START = "import sys; sys.path[:] = sys.argv[2:]; from synth.runtime.startup.cache import serve; serve()"
_LONGEST_DEFAULT_LIMIT = 600.0
_BAD_INPUT = 2


class Request(NamedTuple):
    topology: Topology
    collective: Collective
    backend: str
    time_limit: float | None
    invariant: bool = False
    one_owner: bool = False
    wire: str | None = None

    @property
    def patience(self) -> float:
        """The seconds after which a solver must be stuck, even on a busy machine."""
        return 120 + 2 * (self.time_limit or _LONGEST_DEFAULT_LIMIT)

    def fingerprint(self) -> str:
        overhead = None if self.backend in GPU_BACKENDS else self.topology.step_overhead
        effort = float(self.time_limit or 0)
        facts = (
            __version__,
            wiring(self.topology),
            overhead,
            self.collective,
            self.backend,
            effort,
            self.invariant,
            self.one_owner,
            self.wire,
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def wiring(topology: Topology) -> str:
    """A digest of the devices, links, machines and groups, whatever their names."""
    counts = [topology.ranks, physical(topology).ranks, len(topology.devices)]
    links = topology.tail, topology.head, topology.delivered, topology.latency, topology.overhead
    figures = np.concatenate(
        [counts, [topology.traits.peer_access], topology.machine_of, *links], dtype="<f8"
    )
    return hashlib.sha256(figures.tobytes()).hexdigest()


def cache_folder() -> Path:
    """Where synthesized schedules are kept: `SYNTH_CACHE`, or `collsynth` in the user's cache folder."""
    if chosen := os.environ.get("SYNTH_CACHE"):
        return Path(os.path.expanduser(chosen))
    return platformdirs.user_cache_path("collsynth")


def obtained(request: Request, meanwhile: Callable[[], None]) -> ScheduleSet:
    """Of several jobs that want the same schedules at once, one solves and the others read its file."""
    path = cache_folder() / f"{request.collective.name}-{request.fingerprint()}.json"
    if found := _stored(path, request) or _ready_made(request):
        return found
    with _locked(path.with_suffix(".lock"), request.patience, meanwhile):
        if found := _stored(path, request):
            return found
        schedules = solved(request, meanwhile)
        try:
            save_schedule(schedules, path)
        except InputError as error:
            remedy = "so the next job will solve again; set SYNTH_CACHE to a folder that you can write"
            warnings.warn(f"{error}, {remedy}", stacklevel=1)
        return schedules


def _stored(path: Path, request: Request) -> ScheduleSet | None:
    """The file's schedules under the request's names; None if it is missing, damaged or for anything else."""
    try:
        found = load_schedule(path)
    except SynthError:
        return None
    if (found.collective, found.invariant) != (request.collective, request.invariant):
        return None
    if (bool(found.settings.get("one_owner")), found.settings.get("wire")) != (
        request.one_owner,
        request.wire,
    ):
        return None
    if wiring(found.topology) != wiring(request.topology):
        return None
    topology = request.topology.with_overheads_of(found.topology)
    return replace(found, schedules=tuple(replace(each, topology=topology) for each in found.schedules))


def _ready_made(request: Request) -> ScheduleSet | None:
    """They are solved with the step overhead of `fused`, and serve unless a longer search is asked for."""
    for name, path in shipped("schedules", ".json").items() if request.backend != "nccl" else ():
        if name.endswith(f"-{request.collective.name}") and (found := _stored(path, request)):
            alike = (
                request.backend == "fused" or found.topology.step_overhead == request.topology.step_overhead
            )
            if alike and (request.time_limit or 0) <= float(found.settings["time_limit"]):
                return found
    return None


@contextmanager
def _locked(path: Path, seconds: float, meanwhile: Callable[[], None]) -> Iterator[None]:
    """The lock only saves work, so it is done without when it cannot be had. It ends with its process."""
    deadline, lock = time.monotonic() + seconds, filelock.FileLock(path)
    # Raised where the folder cannot be written, and where its file system has no locks.
    with suppress(OSError, NotImplementedError):
        while not lock.is_locked and time.monotonic() < deadline:
            try:
                lock.acquire(POLL_SECONDS, POLL_SECONDS)
            except filelock.Timeout:
                meanwhile()
    try:
        yield
    finally:
        lock.release()


def solved(request: Request, meanwhile: Callable[[], None]) -> ScheduleSet:
    """Solve in a fresh interpreter, and call `meanwhile` many times a second.

    The job's own process may hold CUDA, MPI and libraries that clash with the solvers', and must stay free to
    tell the waiting ranks that it is alive.
    """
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
    (topology, collective, backend, time_limit, invariant, one_owner, wire), parent = pickle.load(
        sys.stdin.buffer
    )
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    from synth.solvers.search import solve

    try:
        modelled = backend if backend in GPU_BACKENDS else None  # the others keep the topology's overhead
        found = solve(
            topology,
            collective,
            backend=modelled,
            time_limit=time_limit,
            invariant=invariant,
            one_owner=one_owner,
            wire=wire,
        )
        save_schedule(found, sys.argv[1])
    except SynthError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_INPUT if isinstance(error, InputError) else 1)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(10 * POLL_SECONDS)
    os._exit(1)
