"""One checked file for each range of sizes: which sizes each serves, its text, and where it goes."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from synth.collective import NAMES, Collective
from synth.errors import InputError, SynthError, prefixed
from synth.files import replacing
from synth.interop.msccl.algorithm import Algorithm, attributes, errors
from synth.interop.msccl.check import check
from synth.interop.msccl.export.rounding import LARGE_CALL, DoesNotFitError, ExportSettings, Rounding
from synth.interop.msccl.export.threadblocks import lowering
from synth.interop.msccl.targets import DEFAULT_TARGET, Target, find_target
from synth.interop.output import Exported, Output
from synth.schedule.cost import cost
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Schedule
from synth.units import format_size, positive_size

COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall")

_Result = TypeVar("_Result")
_LONGEST_TOPOLOGY_NAME = 30  # msccl keeps 63 characters of the whole name


class SizeRange(NamedTuple):
    """Calls from `first` to `last` bytes, or without end. The schedule is costed at `sizes`."""

    schedule: Schedule
    first: int
    last: int | None
    sizes: tuple[int, ...]


class XmlFile(NamedTuple):
    algorithm: Algorithm
    text: str
    serves: SizeRange
    rounding: Rounding


class XmlFiles(NamedTuple):
    """Where the target loads too few files, `merged_ranges` went to a neighbour, at `merging_slowdown`."""

    files: list[XmlFile]
    merged_ranges: int
    merging_slowdown: float


def write(
    schedules: ScheduleSet,
    output: Output,
    size: int | None,
    *,
    target: str = DEFAULT_TARGET.name,
    protocol: str = "Simple",
    instances: int = 1,
    in_place: bool | None = None,
    max_size: float | str | None = None,
    fuse: bool = True,
) -> Exported:
    """Several files go into the folder `output` or, if it ends in .xml, get their first size in that name."""
    settings = ExportSettings(find_target(target), protocol, instances, in_place, fuse)
    largest = None if max_size is None else positive_size("max_size", max_size)
    files, merged_ranges, slowdown = export(schedules, settings, size=size, largest=largest)
    paths: list[Path] = []
    warnings: list[str] = []
    if isinstance(output, Path):
        paths = _paths(files, output)
        with ExitStack() as written:  # no file takes its place before all are written
            for file, path in zip(files, paths, strict=True):
                written.enter_context(replacing(path)).write(file.text.encode())
        warnings = [] if paths == [output] else _leftovers(files, paths)
    elif len(files) > 1:
        raise InputError(
            f"the schedules make {len(files)} files, one per range of sizes; "
            "name a folder with `output`, or choose one with `size`"
        )
    else:
        output.write(files[0].text.encode())
    if schedules.invariant:
        warnings.append("MSCCL XML sums in its own order, so the export is not invariant")
    figures = {
        "target": target,
        "modelled": True,
        "files": list(map(_figures, files, paths or [Path("-")])),
        "merged_ranges": merged_ranges,
        "merging_cost": slowdown - 1,
    }
    return Exported(paths, warnings, figures)


def export(
    schedules: ScheduleSet, settings: ExportSettings, *, size: int | None = None, largest: int | None = None
) -> XmlFiles:
    """The files for all calls of up to `largest` bytes, or only the one for calls of `size` bytes."""
    _check_exportable(schedules.collective)
    wanted = _ranges(schedules, settings.target, size, largest)
    ranges, slowdown = _merged(wanted, settings.target.max_files)
    # Each stage is slower than the last, so a refusal comes as early as it can.
    pending = [_named(one, partial(lowering, one.schedule, one.sizes, settings)) for one in ranges]
    lowered = list(map(_named, ranges, pending))
    files = [_file(one, *result, settings.target) for one, result in zip(ranges, lowered, strict=True)]
    return XmlFiles(files, len(wanted) - len(ranges), slowdown)


def exports_to(target: str) -> Callable[[Schedule], bool]:
    """The `accept` for `solve` that passes what exports as MSCCL XML for `target`: "executor" or "msccl".

    >>> import synth
    >>> synth.exports_to("msccl")(synth.load_schedule("dgx1-allgather").pick("1KiB"))
    True
    """
    return partial(fits, settings=ExportSettings(find_target(target)))


def fits(schedule: Schedule, settings: ExportSettings) -> bool:
    """Whether the schedule exports, whichever sizes it comes to serve."""
    _check_exportable(schedule.collective)
    try:
        lowering(schedule.sliced(1), [LARGE_CALL], settings)()
    except DoesNotFitError:
        return False
    return True


def _check_exportable(collective: Collective) -> None:
    if collective.name not in NAMES:
        raise InputError(
            f"{collective.name} is a custom collective, and MSCCL XML cannot describe one; it takes only "
            f"{', '.join(COLLECTIVES)}, so run this schedule with `synth run` or a Communicator"
        )
    if collective.name not in COLLECTIVES:
        raise InputError(
            f"MSCCL XML has no root, so a {collective.name} would run for calls with any root; "
            f"it takes only {', '.join(COLLECTIVES)}, while the table export takes all"
        )
    if collective.ranks < 2:
        raise InputError("MSCCL XML is for two GPUs or more; on one, NCCL only copies")


def _ranges(schedules: ScheduleSet, target: Target, size: int | None, largest: int | None) -> list[SizeRange]:
    """All that begin by `largest` bytes, or only the one that holds `size`."""
    solved = [prediction.size for prediction in schedules.predictions] if size is None else [size]
    if largest is None and not target.max_bytes_inclusive:
        largest = max(LARGE_CALL, schedules.starts[-1], *solved)
    if largest is not None and size is not None and size > largest:
        raise InputError(
            f"the size {format_size(size)} is above the largest, {format_size(largest)}; raise that"
        )
    starts = [start for start in schedules.starts if largest is None or start <= largest]
    lasts = [*(start - 1 for start in starts[1:]), largest]
    ranges = []
    for schedule, first, last in zip(schedules.schedules, starts, lasts, strict=False):
        within = tuple(one for one in solved if first <= one and (last is None or one <= last))
        if within or size is None:
            ranges.append(SizeRange(schedule, first, last, within or (last or max(first, LARGE_CALL),)))
    return ranges


def _merged(ranges: list[SizeRange], most: int) -> tuple[list[SizeRange], float]:
    """At most `most` ranges, made by handing some to a neighbour; and the highest slowdown that results."""
    own = {size: cost(one.schedule, size) for one in ranges for size in one.sizes}

    def slowdown(one: SizeRange) -> float:
        return max(cost(one.schedule, size) / own[size] for size in one.sizes)

    ranges = list(ranges)
    while len(ranges) > most:
        choices = [
            (index, SizeRange(kept.schedule, low.first, high.last, low.sizes + high.sizes))
            for index, (low, high) in enumerate(pairwise(ranges))
            for kept in (low, high)
        ]
        index, joined = min(choices, key=lambda choice: slowdown(choice[1]))
        ranges[index : index + 2] = [joined]
    return ranges, max(map(slowdown, ranges))


def _named(serves: SizeRange, work: Callable[[], _Result]) -> _Result:
    sizes = f" for sizes from {format_size(serves.first)}" if serves.first or serves.last else ""
    with prefixed(f"the schedule{sizes} does not fit: "):
        return work()


def _file(serves: SizeRange, algorithm: Algorithm, rounding: Rounding, target: Target) -> XmlFile:
    schedule = serves.schedule
    topology, mode = _safe_name(schedule.topology.name), "in" if algorithm.in_place else "out"
    name = _safe_name(f"{topology[:_LONGEST_TOPOLOGY_NAME]} {schedule.collective.name} {mode} {serves.first}")
    end = 0 if serves.last is None else serves.last + (not target.max_bytes_inclusive)
    algorithm = replace(algorithm, name=name, min_bytes=serves.first, max_bytes=end)
    text = to_text(algorithm)
    if faults := errors(check(name, text, target).findings):
        raise SynthError(f"the export fails its own check, which is a bug in collsynth: {faults[0]}")
    return XmlFile(algorithm, text, serves, rounding)


def _paths(files: list[XmlFile], output: Path) -> list[Path]:
    if not output.is_dir():
        if len(files) == 1:
            return [output]
        if output.suffix.lower() == ".xml":
            return [output.with_stem(f"{output.stem}-{file.serves.first}") for file in files]
        try:
            output.mkdir()
        except OSError as error:
            raise InputError(
                f"{output}: cannot make a folder for {len(files)} files: {error.strerror}"
            ) from None
    return [output / f"{file.algorithm.name}.xml" for file in files]


def _leftovers(files: list[XmlFile], paths: list[Path]) -> list[str]:
    """A runtime takes the first file that matches a call, which may be one of an earlier export."""
    series = re.compile(re.escape(paths[0].stem.removesuffix(str(files[0].serves.first))) + r"\d+")
    return [
        f"{other} is from another export and may be chosen instead; remove it"
        for other in sorted(paths[0].parent.glob("*.xml"))
        if other not in paths and series.fullmatch(other.stem)
    ]


def _figures(file: XmlFile, path: Path) -> dict[str, Any]:
    algorithm = file.algorithm
    return {
        "file": str(path),
        "first_size": file.serves.first,
        "last_size": file.serves.last,
        "in_place": algorithm.in_place,
        "chunks": algorithm.chunks,
        "channels": algorithm.channels,
        "thread_blocks": max(len(gpu.blocks) for gpu in algorithm.gpus),
        "scratch": max(gpu.scratch_chunks for gpu in algorithm.gpus) / algorithm.chunks,
        "slices": int(file.serves.schedule.slices),
        "rounding_cost": file.rounding.slowdown - 1,
        "rounding_cost_at": file.rounding.size,
    }


def to_text(algorithm: Algorithm) -> str:
    """In the subset of XML that the runtimes' parsers take."""
    lines = [f"<algo {_attributes(algorithm)}>"]
    for gpu in algorithm.gpus:
        lines.append(f"  <gpu {_attributes(gpu)}>")
        for block in gpu.blocks:
            steps = (f"      <step {_attributes(step)}/>" for step in block.steps)
            lines += [f"    <tb {_attributes(block)}>", *steps, "    </tb>"]
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>\n"])


def _attributes(element: object) -> str:
    kind: type = type(element)
    return " ".join(
        f'{name}="{_safe_name(value) if name == "name" else value if isinstance(value, str) else int(value)}"'
        for name, (field, _) in attributes(kind).items()
        if (value := getattr(element, field)) is not None
    )


def _safe_name(name: str) -> str:
    """The parsers decode no entities, so a name keeps only what is safe in an attribute and a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")
