"""What a benchmark is asked to do, and what it finds."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from synth.bench.emulation import Emulation
from synth.bench.modelled import modelled_rows
from synth.bench.results import EMULATED, Measurement, Run, header, results_text, with_schedules
from synth.files import PathLike, write_text
from synth.runtime.bootstrap.gpus import Placement
from synth.runtime.bootstrap.group import AUTO, DEFAULT_TIMEOUT
from synth.runtime.bootstrap.schedules import fingerprint
from synth.schedule.sets import ScheduleSet
from synth.version import __version__
from synth.words import counted

# A results file gets passed around, so it takes only the variables that steer the libraries.
_STEERING = re.compile(r"NCCL_|GLOO_|UCX_|FI_|OMP_NUM_THREADS|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_")
_LEFT_OUT = re.compile(r"NCCL_(HOSTID|DEBUG|COMM_ID)|.*(KEY|TOKEN|SECRET|PASSW)")


@dataclass(frozen=True)
class BenchmarkJob:
    """All the settings of a benchmark, as every rank gets them.

    Each of `samples` samples is the time of `iterations` calls back to back, over their number.
    Under emulation, None leaves that number to each size.
    """

    sizes: tuple[int, ...]
    dtype: str = "float32"
    op: str = "sum"
    iterations: int | None = 20
    warmup: int = 2
    samples: int = 3
    backend: str = AUTO
    timeout: float = DEFAULT_TIMEOUT
    max_blocks: int | None = None
    sweep: tuple[int, int, float] | None = None  # the first size, last size and factor that gave `sizes`
    emulate: bool = False

    @property
    def flags(self) -> str:
        """Those with which `synth run` does the same again, for the results file."""
        first, last, factor = self.sweep or (None, None, None)
        flags = {"--backend": self.backend, "-b": first, "-e": last, "-f": factor, "-d": self.dtype}
        flags |= {"--op": self.op, "-n": self.iterations, "-w": self.warmup, "--samples": self.samples}
        flags |= {"-T": self.timeout, "--max-blocks": self.max_blocks}
        given = [f"{flag} {value}" for flag, value in flags.items() if value is not None]
        return " ".join(given + ["--emulate"] * self.emulate)


def steering_variables() -> dict[str, str]:
    variables = sorted(os.environ.items())
    return {name: value for name, value in variables if _STEERING.match(name) and not _LEFT_OUT.match(name)}


@dataclass(frozen=True)
class Environment:
    """Where the measurements were taken. Without a `placement`, that was on the host."""

    backend: str
    native: str | None
    versions: Mapping[str, str]
    placement: Placement | None
    machines: int = 1
    emulated: bool = False
    transports: str = ""
    # Taken in the rank's process, whose variables the launcher and `claim_gpu` have set.
    variables: Mapping[str, str] = field(default_factory=steering_variables)
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def hardware(self) -> str:
        place = self.placement
        processors = f"{place.gpus} x {place.card}" + " under MPS" * place.mps if place else _processor()
        return f"{processors} in {counted(self.machines, 'machine')}"

    @property
    def label(self) -> str:
        """The sentence that must go wherever the figures go."""
        place = self.placement
        machines = "one machine" if self.machines == 1 else f"{self.machines} machines"
        if place is None:
            how = (
                f"one process per rank on {machines}, over {self.native}" if self.native else "in one process"
            )
            return f"Measured on CPUs, {how}: the results are checked, but the times say nothing about GPUs."
        if self.emulated:
            return (
                f"The times are {EMULATED}: the ranks share one GPU ({place.card}), "
                "and their sends are held to the topology's link rates and latencies."
            )
        if not place.shared:
            return f"Measured with one GPU per rank ({place.card}), on {machines}."
        gpus = "one GPU" if place.gpus == 1 else f"{place.gpus} GPUs"
        turns = "under MPS" if place.mps else "taking turns, without MPS"
        transport = "over sockets"
        if self.backend in ("fused", "mixed"):
            memory = "GPU memory" if self.backend == "fused" else "shared memory"
            transport = f"ours through {memory} and {self.native}'s own over sockets, an unequal comparison"
        return (
            f"Measured with ranks sharing {gpus} ({place.card}, {turns}), {transport}: "
            "the times say nothing about NVLink or InfiniBand."
        )


@dataclass(frozen=True, eq=False)
class Benchmark:
    """What `synth.benchmark` has found: one measurement per size."""

    schedules: ScheduleSet = field(repr=False)
    job: BenchmarkJob
    environment: Environment
    measurements: list[Measurement] = field(default_factory=list)
    emulation: Emulation | None = field(default=None, repr=False)

    @property
    def right(self) -> bool:
        """Whether every result passed the check, with the same bits wherever ranks must agree."""
        return all(measurement.right for measurement in self.measurements)

    @property
    def too_fast(self) -> list[int]:
        """The sizes at which a call on emulated links beat the topology's limit, which shows a faulty rig."""
        return [each.size for each in self.measurements if each.beats(each.limit_us or 0)]

    @cached_property
    def run(self) -> Run:
        """The measurements beside the model's figures, and with what it takes to repeat them."""
        schedules, environment = self.schedules, self.environment
        return Run.on(
            schedules.topology,
            schedules.collective,
            kind="emulated" if self.emulation else "measured",
            label=environment.label,
            notes=[schedules.rounding] * bool(schedules.wire),
            backend=environment.backend,
            native=environment.native,
            hardware=environment.hardware,
            placement=environment.placement and environment.placement._asdict(),
            versions={"collsynth": __version__, "Python": platform.python_version(), **environment.versions},
            environment={
                "date": environment.date,
                "flags": self.job.flags,
                "schedule": fingerprint([schedules]),
                "system": platform.platform(),
                "processor": f"{_processor()}, {os.cpu_count()} threads",
                **environment.variables,
            },
            iterations=self.job.iterations,
            correct=self.right,
            results=modelled_rows(schedules, self.measurements, environment.variables),
        )

    def save(self, path: PathLike) -> None:
        """Write a results file, which holds the schedules too."""
        write_text(path, results_text([with_schedules(self.run, self.schedules)]))

    def as_json(self) -> dict[str, Any]:
        return header([self.run]) | self.run.model_dump(exclude={"schedule"})


def _processor() -> str:
    with suppress(OSError):
        if model := re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8")):
            return model[1]
    return platform.machine()
