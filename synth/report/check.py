"""`check`: try every transport on these GPUs, and tell on one page what that has shown."""

from __future__ import annotations

import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from synth.bench.benchmark import steering_variables
from synth.bench.ranks import Ranks
from synth.bench.results import Row, Run
from synth.bench.transports import TRANSPORTS, TransportTrial, try_transport
from synth.errors import InputError
from synth.files import PathLike, check_output, write_text
from synth.report.summary import LINK_TITLES, link_cells, summarize
from synth.report.text import size_text, time_text
from synth.runtime.bootstrap.gpus import count_gpus, unavailable
from synth.runtime.startup.location import own_machine
from synth.topology.flat import FlatTopology, flat_form
from synth.topology.graph import Topology
from synth.version import __version__
from synth.words import counted

# The schedules are solved for powers of 4, so the bound is known there.
_FULL = ("allreduce", "allgather", "alltoall"), (4 << 10, 1 << 20, 64 << 20)
_QUICK = ("allreduce",), (4 << 10, 4 << 20)
_SHARING_RANKS = 4
_PACKAGES = re.compile(r"cupy|nvidia[-_](nccl|cuda[-_]nvrtc)")
_WIDTH, _MOST_LINES = 110, 40
_TITLES = "collective", "size", "ours", "modelled", "NCCL", "predicted", "ours/NCCL", "results"
_LEGEND = (
    "Ours and NCCL are measured, per call from Python, in float32 and out of place, "
    "for our schedule and for NCCL's own collective. Modelled is the schedule's time on the topology, and "
    "predicted is that of `synth predict`. Small calls mostly time the host, so only the largest size is "
    "judged: it is slow if nine in ten healthy machines come nearer to their prediction."
)


@dataclass(frozen=True)
class CheckReport:
    """What `synth.check` has found. `machine` is what rank 0's says of itself."""

    trials: list[TransportTrial]
    machine: dict[str, Any] = field(repr=False)
    facts: dict[str, str] = field(repr=False)

    @property
    def passed(self) -> bool:
        """False after a wrong result or a failure. A slow time only shows in the verdicts."""
        return not self._faults

    @property
    def verdict(self) -> str:
        if self._faults:
            return f"Failed: {'; '.join(self._faults)}."
        right = [trial.transport.name for trial in self.trials if trial.status == "right results"]
        slow = any("slow" in _verdicts(run) for run in self._runs)
        return f"Passed: right results over {', '.join(right)}." + " Some times are slow." * slow

    @property
    def page(self) -> str:
        """Plain text, for a terminal or a bug report."""
        sections = [
            ["collsynth check", _wrapped(self.verdict)],
            [_wrapped(f"{name}: {value}", "  ") for name, value in self.facts.items() if value],
            self._topology_lines(),
            *map(_trial_lines, self.trials),
            [_wrapped(_LEGEND)] * bool(self._runs),
        ]
        return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"

    def as_json(self) -> dict[str, Any]:
        def described(run: Run) -> dict[str, Any]:
            verdicts = dict(zip(("verdict", "nccl_verdict"), _verdicts(run), strict=True))
            return verdicts | run.model_dump(exclude={"schedule"})

        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "facts": self.facts,
            "topology": self._topology and flat_form(self._topology),
            "guesses": self._guesses,
            "transports": [
                {"name": trial.transport.name, "status": trial.status, "pairs": trial.pairs}
                | {"failure": trial.failure, "runs": list(map(described, trial.runs))}
                for trial in self.trials
            ],
        }

    @property
    def _faults(self) -> list[str]:
        words = {"wrong results": "wrong results", "failed": "a failure"}
        return [
            f"{words[one.status]} over {one.transport.name}" for one in self.trials if one.status in words
        ]

    @property
    def _runs(self) -> list[Run]:
        return [run for trial in self.trials for run in trial.runs]

    @property
    def _topology(self) -> Topology | None:
        """That of the job. Ranks that share a GPU, or that never connected, leave only the machine's."""
        for trial in self.trials:
            for found in trial.benchmarks.values():
                if found.environment.placement and not found.environment.placement.shared:
                    return found.schedules.topology
        return (
            FlatTopology.model_validate(self.machine["flat"]).topology() if "flat" in self.machine else None
        )

    @property
    def _guesses(self) -> list[str]:
        of_the_job = dict.fromkeys(guess for trial in self.trials for guess in trial.guesses)
        return list(of_the_job or self.machine.get("guesses", []))

    def _topology_lines(self) -> Iterator[str]:
        if topology := self._topology:
            model = topology.traits.gpu or "of an unknown model"
            access = "" if topology.traits.peer_access else ", without peer access over PCIe"
            yield f"Detected topology: {counted(topology.ranks, 'GPU')} ({model}){access}"
            if kinds := summarize(topology).links:
                yield from _aligned([LINK_TITLES, *map(link_cells, kinds[:_MOST_LINES])])
        else:
            yield _wrapped(f"The topology was not detected: {self.machine['problem']}.")
        yield from (_wrapped(f"Note: {guess}.", "  ") for guess in self._guesses)


def check(
    output: PathLike | None = None,
    *,
    quick: bool = False,
    timeout: float = 60.0,
    progress: Callable[[str], None] | None = None,
) -> CheckReport | None:
    """Test each transport for right results, and time it beside NCCL's own collective and the predictions.

    It starts one rank per GPU, or four that share the only one. Under torchrun, mpirun or srun it takes those
    ranks instead, and returns None on all but rank 0. `quick` runs one collective at two small sizes, and
    `output` is a file for the page. A rank waits `timeout` seconds for another. A wrong result or a failure
    does not raise: see `passed`.
    """
    count = _count_ranks()
    every = [Ranks.choose(transport.backend, timeout) for transport in TRANSPORTS]
    if leading := every[0].leading:
        check_output(output, [])
    collectives, sizes = _QUICK if quick else _FULL
    trials = [
        try_transport(transport, ranks, count, collectives, sizes, progress or (lambda _: None))
        for transport, ranks in zip(TRANSPORTS, every, strict=True)
    ]
    if not leading:
        return None
    report = CheckReport(trials, own_machine(), _facts([run for trial in trials for run in trial.runs]))
    if output:
        write_text(output, report.page)
    return report


def _count_ranks() -> int:
    if reason := unavailable():
        raise InputError(f"cannot check the GPUs: {reason}; `synth run` also tests schedules on CPUs")
    return count_gpus() if count_gpus() > 1 else _SHARING_RANKS


def _facts(runs: list[Run]) -> dict[str, str]:
    import pynvml

    versions = {"collsynth": __version__, "Python": platform.python_version()}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    versions |= runs[0].versions if runs else {}
    packages = {
        f"{one.name} {one.version}" for one in metadata.distributions() if _PACKAGES.match(one.name or "")
    }
    return {
        "Date": datetime.now(UTC).isoformat(timespec="seconds"),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Packages": ", ".join(sorted(packages)),
        "System": platform.platform(),
        "Ranks": f"{runs[0].ranks} on {runs[0].hardware}" if runs else "",
        "Variables": " ".join(f"{name}={value}" for name, value in steering_variables().items()),
    }


def _verdicts(run: Run) -> tuple[str | None, str | None]:
    """Of our schedule, and of NCCL's own collective, whose prediction takes the place of the model."""
    rows = [
        row.model_copy(update={"out_of_place": row.native, "in_place": None, "modelled_us": row.nccl_us})
        for row in run.results
    ]
    return run.verdict, run.model_copy(update={"correct": None, "results": rows}).verdict


def _trial_lines(trial: TransportTrial) -> Iterator[str]:
    name = trial.transport.name
    yield f"{name[0].upper()}{name[1:]}: {trial.status}"
    if trial.pairs:
        yield _wrapped(f"  It joins {trial.pairs}.", "  ")
    if trial.runs:
        yield _wrapped(f"  {trial.runs[0].label}", "  ")
        yield from _aligned([_TITLES, *(_cells(run, row) for run in trial.runs for row in run.rows)])
    for run in trial.runs:
        if any(verdicts := _verdicts(run)):
            ours, theirs = (verdict or "not judged" for verdict in verdicts)
            yield f"  Verdict on {run.collective}: ours {ours}, NCCL's own {theirs}."
    if lines := (trial.failure or "").splitlines():
        if len(lines) > _MOST_LINES:  # the cause comes first, or last
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
        yield from (f"  {line}" for line in lines)


def _cells(run: Run, row: Row) -> tuple[str, ...]:
    assert row.native
    faults = {
        f"{sum(way.nwrong or 0 for way in row.ours)} wrong": any(way.nwrong for way in row.ours),
        "ranks differ": not all(way.same_bits for way in row.ours),
        f"{row.native.nwrong} wrong in NCCL's": row.native.nwrong,
    }
    modelled = run.expected_us(row)
    times = map(time_text, (row.time, modelled, row.native.time, modelled and row.nccl_us))
    results = ", ".join(text for text, applies in faults.items() if applies) or "right"
    return run.collective, size_text(row.size), *times, f"{row.time / row.native.time:.2f}", results


def _aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """The first row has the titles. Columns with nothing under them are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return ["  " + "  ".join(row) for row in zip(*padded, strict=True)]


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
