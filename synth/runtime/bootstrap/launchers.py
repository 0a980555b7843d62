"""The ranks of a job as processes: joining those of torchrun, mpirun or srun, splitting them into groups,
and starting our own.
"""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from synth.errors import InputError
from synth.runtime.bootstrap.group import AUTO, DEFAULT_TIMEOUT, CommunicationError, Group, agree
from synth.runtime.bootstrap.sockets import Meeting, SocketGroup
from synth.schedule.sets import ScheduleSet
from synth.topology.groups import GroupLayout, groups_of, members_of

_LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # below PyTorch's default and the ephemeral ports

# Per launcher, the variables for the rank, the number of ranks, those on this machine, and the job's name.
# One launcher often runs inside another, so the innermost come first.
_VARIABLES = {
    "synth": ("SYNTH_RANK", "SYNTH_RANKS", "SYNTH_RANKS", ()),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("TORCHELASTIC_RUN_ID",)),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
}

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
_BAD_INPUT = 2


class Launch(NamedTuple):
    """This process's place in a job."""

    launcher: str
    rank: int
    size: int
    meeting: Meeting


def detect(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """What a launcher has told this process, if one has started it."""
    if (found := _innermost(environment)) is None:
        return None
    launcher, rank, size = found
    _, _, local_name, job_names = _VARIABLES[launcher]
    # Another launcher's ranks inherit the step that started its daemon, which may cover only their own node.
    step = "STEP" if environment.get("SLURM_STEP_NUM_TASKS") == str(size) else "JOB"
    local = environment.get(local_name) == str(size) or environment.get(f"SLURM_{step}_NUM_NODES") == "1"
    hosts = environment.get(f"SLURM_{step}_NODELIST", "")
    job = ":".join(environment.get(name, "") for name in job_names)
    return Launch(launcher, rank, size, _meeting(environment, local or size == 1, hosts, job))


_joined: list[Group] = []


def join(timeout: float = DEFAULT_TIMEOUT) -> Group:
    """The group of all ranks of this job. The first call waits for them."""
    if not _joined:
        _joined.append(_through_mpi() or _through_sockets(timeout))
    return _joined[0]


def _through_mpi() -> Group | None:
    """A program that has started MPI needs no address to meet at, if MPI's ranks are the job's."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not mpi.Is_initialized() or mpi.Is_finalized() or os.environ.get("SYNTH_RENDEZVOUS"):
        return None
    found = _innermost(os.environ)
    if found and found[1:] != (mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()):
        return None
    from synth.runtime.bootstrap.mpi import MpiGroup

    return MpiGroup(backend=AUTO)  # how the ranks meet says nothing about where their arrays are


def _through_sockets(timeout: float) -> Group:
    if (launch := detect()) is None:
        raise InputError(
            "no launcher has started this process; run it under torchrun, mpirun or srun, or pass a group"
        )
    return SocketGroup(launch.rank, launch.size, launch.meeting, timeout)


def _innermost(environment: Mapping[str, str]) -> tuple[str, int, int] | None:
    """The launcher, this process's rank, and the number of ranks."""
    for launcher, (rank_name, size_name, _, _) in _VARIABLES.items():
        if launcher == "srun" and _typed_in_a_shell(environment):
            continue
        if rank_name in environment and size_name in environment:
            rank, size = _number(environment, rank_name), _number(environment, size_name)
            if rank >= size:
                raise InputError(f"{rank_name} is {rank}, but must be less than {size_name}, which is {size}")
            return launcher, rank, size
    return None


def _typed_in_a_shell(environment: Mapping[str, str]) -> bool:
    """In `srun --pty bash` no other task runs the command. An srun from there passes on no terminal."""
    is_the_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in environment and os.isatty(0) and not is_the_task


def _meeting(environment: Mapping[str, str], local: bool, hosts: str, job: str) -> Meeting:
    chosen = environment.get("SYNTH_RENDEZVOUS", "")
    if chosen.startswith("/"):
        return Meeting(chosen, chosen, job)
    host = environment.get("MASTER_ADDR") or _first_host(hosts)
    port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    if chosen:
        match = re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", chosen)
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise InputError(f"SYNTH_RENDEZVOUS is {chosen!r}; write it as HOST:PORT, with rank 0's host")
        host, port = match[1], int(match[2])
    elif "MASTER_PORT" in environment:
        port = _number(environment, "MASTER_PORT") % 65535 + 1  # PyTorch's own store has the port itself
    if local or host in ("localhost", _LOOPBACK):
        return Meeting((_LOOPBACK, port), (_LOOPBACK, port), job)
    if not host:
        raise InputError(
            "the launcher does not say where rank 0 runs; give every rank SYNTH_RENDEZVOUS=HOST:PORT, "
            "with rank 0's host and a free port"
        )
    # A machine's own name often resolves to loopback there, so rank 0 cannot listen on just that.
    return Meeting((host, port), ("::" if ":" in host else "0.0.0.0", port), job)


def _first_host(hosts: str) -> str:
    from synth.topology.importers.fabric.hostlist import expand

    return next(iter(expand(hosts)), "")


def _number(environment: Mapping[str, str], name: str) -> int:
    if not environment[name].isdecimal():
        raise InputError(f"{name} is {environment[name]!r}, but must be a whole number")
    return int(environment[name])


@runtime_checkable
class _Divisible(Group, Protocol):
    def split(self, members: list[int], timeout: float) -> Group | None: ...


def subgroup(
    groups: GroupLayout | ScheduleSet, job: Group | None = None, timeout: float = DEFAULT_TIMEOUT
) -> Group | None:
    """The group that this rank is in, for a `Communicator`; None if it is in none. All ranks call it.

    `groups` is written as for `load_topology`, or is a set of schedules that was solved for groups. `job`
    defaults to the ranks of torchrun, mpirun or srun. From here on, no group waits for another.

    >>> from synth.runtime import run_threads
    >>> run_threads(4, lambda job: subgroup("every:2", job).rank)
    [0, 0, 1, 1]
    """
    job = job or join(timeout)
    if not isinstance(job, _Divisible):
        raise InputError(
            "only the groups of run_threads, launchers and MPI can be split; split yours, and wrap the part"
        )
    members = _members(groups, job.size)
    complaint = "rank {rank} has other groups than {others}; give every rank the same"
    agree(hash(tuple(map(tuple, members))), job, "compare its groups", timeout, complaint)
    return job.split(next((group for group in members if job.rank in group), []), timeout)


def _members(groups: GroupLayout | ScheduleSet, ranks: int) -> list[list[int]]:
    if not isinstance(groups, ScheduleSet):
        return [group.tolist() for group in members_of(groups, [str(rank) for rank in range(ranks)])]
    if (solved := groups_of(groups.topology)) is None:
        raise InputError(
            "these schedules were solved without groups; solve with --groups, or name the groups"
        )
    if solved.job.ranks != ranks:
        raise InputError(
            f"the groups are those of a job of {solved.job.ranks} ranks, but this one has {ranks}; "
            "start that many, or solve for the GPUs that the job has"
        )
    return [group.tolist() for group in solved.members]


def run_processes(ranks: int, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Run `command` once per rank, with `environment` added, so that `join` finds the others.

    The ranks meet at a Unix socket in a private folder. If one fails, the others are ended, and the error
    holds what it wrote to standard error. Their standard input ends when this process does, however it ends.
    """
    with tempfile.TemporaryDirectory(prefix="synth-") as folder:
        shared = {
            "NCCL_SOCKET_IFNAME": "lo",
            **os.environ,
            **(environment or {}),
            "SYNTH_RANKS": str(ranks),
            "SYNTH_RENDEZVOUS": str(Path(folder, "rendezvous")),
        }
        _run(command, {rank: shared | {"SYNTH_RANK": str(rank)} for rank in range(ranks)})


def run_in_stead(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """The same for a launcher's ranks, which have joined. Each runs `command`, which takes its rank.

    The new ranks meet where these did, since nobody listens there any more.
    """
    launch = detect()
    assert launch
    if launch.rank == 0 and isinstance(launch.meeting.listen_on, str):
        Path(launch.meeting.listen_on).unlink(missing_ok=True)
    _run(command, {launch.rank: {**os.environ, **environment}})


def _run(command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> None:
    with _exit_on_sigterm(), ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in environments]
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for own, log in zip(environments.values(), logs, strict=True):
            processes.append(subprocess.Popen(command, env=own, stdin=subprocess.PIPE, stderr=log))
        failed = _first_to_fail(processes)
        logs[failed or 0].seek(0)
        said = logs[failed or 0].read()
        if failed is None:
            sys.stderr.write(said)
            return
        status = processes[failed].returncode
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        how = "hung" if status == -signal.SIGALRM else how
        kind = InputError if status == _BAD_INPUT else CommunicationError
        raise kind(
            f"rank {list(environments)[failed]} {how}" + (f":\n{said.strip()}" if said.strip() else "")
        )


def end_with_the_parent() -> None:
    """For a rank of `run_processes`, which would else go on after its parent has been killed."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, name="synth-parent", daemon=True).start()


def _first_to_fail(processes: list[subprocess.Popen[bytes]]) -> int | None:
    """The ranks keep their own deadlines, so this wait needs none."""
    while True:
        statuses = [process.poll() for process in processes]
        # A signal is a cause, and the errors of the other ranks its effect.
        if failed := [(status > 0, rank) for rank, status in enumerate(statuses) if status]:
            return min(failed)[1]
        if None not in statuses:
            return None
        time.sleep(_POLL_SECONDS)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()
        process.communicate()


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """By default the signal ends Python on the spot, which would leave the ranks running."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
