"""Getting a piece of work onto ranks: choosing the backend, and joining or starting the ranks.

A rank that is started here is `python -m synth.bench.ranks FOLDER`: a fresh interpreter, since forking is
unsafe with CUDA, and multiprocessing's spawn would run the caller's script again. The folder is private. It
holds the pickled work, and a pipe through which rank 0 sends its progress, its warnings and its result.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from synth.errors import InputError, SynthError, diverting_guesses
from synth.runtime import run_threads
from synth.runtime.backends import GPU_BACKENDS, check_backend
from synth.runtime.bootstrap.gpus import count_gpus, sharing, unavailable
from synth.runtime.bootstrap.group import AUTO, CommunicationError, Group
from synth.runtime.bootstrap.launchers import detect, end_with_the_parent, join, run_in_stead, run_processes
from synth.units import check_seconds, format_size

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_COPIES_PER_RANK = 6  # of its largest array
_WORK, _PIPE = "work", "pipe"
_MOST_FAILURES = 3

_Result = TypeVar("_Result")
Listener: TypeAlias = Callable[[Any], None]


class Ranks(NamedTuple):
    """Where work will run. If `joining`, this process is one of a launcher's ranks; else it starts them.

    With `one_gpu`, the ranks that it starts all share the first GPU.
    """

    backend: str
    joining: bool
    timeout: float
    one_gpu: bool = False

    @classmethod
    def choose(cls, backend: str | None, timeout: float) -> Ranks:
        """Without a `backend`, GPUs if there are any."""
        check_seconds("`timeout`", timeout)
        joining = _launched(backend)
        if backend is None and joining and (reason := unavailable()):
            raise InputError(f"cannot run on GPUs: {reason}; for CPUs, give `backend` torch or `backend` mpi")
        backend = backend or ("numpy" if unavailable() else AUTO)
        check_backend(backend)
        if backend in GPU_BACKENDS:
            count_gpus()
        elif backend == "numpy" and joining:
            raise InputError("the numpy backend runs all ranks in one process; run it without a launcher")
        return cls(backend, joining, timeout)

    @property
    def on_gpus(self) -> bool:
        return self.backend in GPU_BACKENDS

    @property
    def leading(self) -> bool:
        """Whether this process gets the result."""
        return not self.joining or join(self.timeout).rank == 0

    def check_memory(self, argument: str, count: int, size: int) -> None:
        """Refuse to start what would end with the system killing the process."""
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if not (self.joining or self.on_gpus) and (needed := count * size * _COPIES_PER_RANK) > memory:
            raise InputError(
                f"{argument}: {count} ranks of {format_size(size)} need about {needed / 1e9:.0f} GB, and "
                f"this machine has {memory / 1e9:.0f} GB; choose a smaller size"
            )

    def run(
        self, count: int, work: Callable[[Group, Listener], _Result], progress: Listener | None = None
    ) -> _Result | None:
        """Call `work` on every rank, and return what rank 0 does; None on a launcher's other ranks.

        `work` and its result must pickle. What it tells its listener on rank 0 goes to `progress`.
        """
        listener = progress or _ignore

        def on_rank(group: Group) -> _Result | None:
            result = work(group, listener if group.rank == 0 else _ignore)
            return result if group.rank == 0 else None

        if self.joining:
            return on_rank(join(self.timeout))
        if self.backend == "numpy":
            return run_threads(count, on_rank)[0]
        result: _Result = self._in_processes(count, work, listener, {})
        return result

    def run_apart(
        self,
        count: int,
        work: Callable[[Group, Listener], object],
        progress: Listener,
        variables: Mapping[str, str],
        patience: float,
    ) -> None:
        """Like `run`, but always in new processes with these `variables`, so that they may crash or hang.

        A rank that tells its listener nothing for `patience` seconds is ended, and its error shows where it
        was. A launcher's ranks all raise, or none, and can then go on.
        """
        if not self.joining:
            self._in_processes(count, work, progress, variables, patience)
            return
        group, failure = join(self.timeout), None
        started = time.monotonic()
        try:
            self._in_processes(count, work, progress, variables, patience)
        except SynthError as error:
            failure = [time.monotonic() - started, str(error)]
        # The earliest failures are the likeliest causes.
        if failures := sorted(filter(None, group.exchange(failure, "end its work", patience + self.timeout))):
            raise CommunicationError("\n".join(message for _, message in failures[:_MOST_FAILURES]))

    def _in_processes(
        self,
        count: int,
        work: Callable[[Group, Listener], object],
        progress: Listener,
        variables: Mapping[str, str],
        patience: float = 0,
    ) -> Any:
        with tempfile.TemporaryDirectory(prefix="synth-") as folder, ThreadPoolExecutor(1) as pool:
            Path(folder, _WORK).write_bytes(pickle.dumps((self, work, patience), pickle.HIGHEST_PROTOCOL))
            os.mkfifo(pipe := Path(folder, _PIPE))
            heard = pool.submit(_listen, pipe, progress)
            # Held open, so that the pipe ends when the ranks have, whether or not rank 0 ever opened it.
            with pipe.open("wb"):
                try:
                    self._start(count, [sys.executable, "-m", __name__, folder], variables)
                except SynthError:
                    if heard.done():
                        heard.result()  # if `progress` has raised, that is what broke rank 0's pipe
                    raise
            return heard.result() if self.leading else None

    def _start(self, count: int, command: list[str], variables: Mapping[str, str]) -> None:
        if self.joining:
            return run_in_stead(command, variables)
        # The ranks are all here, so gloo need not listen on a network.
        on_cpus = nullcontext({"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", _LOOPBACK)})
        with sharing(count, 1 if self.one_gpu else None) if self.on_gpus else on_cpus as environment:
            return run_processes(count, command, {**environment, **variables})


def _launched(backend: str | None) -> bool:
    if backend != "mpi":
        launch = detect()
        return launch is not None and (launch.size > 1 or launch.launcher == "synth")
    check_backend(backend)  # this starts MPI, through which the ranks then meet
    if join().size == 1 and detect() is None:
        raise InputError("the mpi backend needs MPI to start its ranks: mpirun -np RANKS synth ...")
    return True


def _ignore(news: object) -> None:
    pass


def _listen(pipe: Path, progress: Listener) -> Any:
    with pipe.open("rb") as messages:
        while True:
            kind, content = pickle.load(messages)
            if kind == "result":
                return content
            (progress if kind == "progress" else warnings.warn)(content)


def _be_a_rank(folder: Path) -> None:
    end_with_the_parent()
    ranks, work, patience = pickle.loads((folder / _WORK).read_bytes())
    if patience:
        os.dup2(2, 1)  # NCCL explains its errors on standard output
        faulthandler.enable()
        # The signal's own action ends even a process that is stuck in a library, or in exiting.
        faulthandler.register(signal.SIGALRM, chain=True)

    def show_life(news: object = None) -> None:
        signal.setitimer(signal.ITIMER_REAL, patience)

    show_life()
    check_backend(ranks.backend)
    group = join(ranks.timeout)
    if group.rank:
        work(group, show_life)
        return
    with (folder / _PIPE).open("wb") as pipe:

        def send(kind: str, content: object) -> None:
            show_life()
            pipe.write(pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL))
            pipe.flush()

        with diverting_guesses(partial(send, "warning")):  # the caller's filters decide
            send("result", work(group, partial(send, "progress")))


if __name__ == "__main__":
    try:
        _be_a_rank(Path(sys.argv[1]))
    except SynthError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)  # `run_processes` tells the two apart by this
