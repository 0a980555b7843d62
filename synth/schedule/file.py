"""The schedule file: versioned JSON with a set of schedules, their topology, and how they were made.

Sends are stored as columns. Neighbouring sends that differ only in their chunk form a run, which takes one
entry in the columns `step`, `src`, `dst`, `op` and `count`, and `count` entries in `chunk`.
"""

from __future__ import annotations

import hashlib
import os
from dataclasses import asdict
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from synth.collective import Collective, CustomCollective
from synth.collective.file import BlockForm, block_entries, from_forms
from synth.documents import STARTS_AS_JSON, Document, Form, PlacedError, compact_json, describe, placed
from synth.errors import InputError, InvalidScheduleError
from synth.files import PathLike, read_text, write_text
from synth.schedule.sets import Prediction, ScheduleSet, as_set
from synth.schedule.table import Op, Schedule, Sends
from synth.schedule.verify import verify
from synth.schedule.wire import Wire
from synth.shipped import file_or_shipped, shipped
from synth.topology.flat import FlatTopology, Name, flat_form
from synth.topology.graph import Topology
from synth.topology.groups import grouped, groups_of
from synth.topology.symmetry import Symmetry
from synth.version import __version__

FORMAT = "collsynth-schedule"
VERSION = 2  # whose topology has kinds
FEATURES = ("copy", "reduce", "symmetry", "groups", "custom", "invariant", "wire")
MOST_FILE_BYTES = 1 << 30

_Int32 = Annotated[int, Field(strict=True, ge=-(1 << 31), lt=1 << 31)]
_Column = Annotated[list[_Int32], Field(fail_fast=True)]
_Size = Annotated[int, Field(strict=True, ge=0, lt=1 << 63)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Runs(Form):
    step: _Column
    src: _Column
    dst: _Column
    op: _Column
    count: _Column
    chunk: _Column

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(column) != len(self.count) for column in (self.step, self.src, self.dst, self.op)):
            raise InputError("the columns step, src, dst, op and count differ in length")
        if min(self.count, default=1) < 1 or sum(self.count) != len(self.chunk):
            raise InputError("the counts must be positive and add up to the length of the column chunk")
        return self

    def sends(self) -> Sends:
        run = np.repeat(np.arange(len(self.count)), np.array(self.count, np.int64))
        step, src, dst, op = np.array([self.step, self.src, self.dst, self.op], np.int32)[:, run]
        return Sends.of(step, src, dst, self.chunk, op)


class _WireForm(Form):
    name: str
    since: _Column


class _ScheduleForm(Form):
    start: _Size
    method: Name
    slices: _Int32
    symmetry: list[_Column]
    block: _Column
    share: Annotated[list[float], Field(fail_fast=True)]
    sends: _Runs
    wire: _WireForm | None = None

    def schedule(self, topology: Topology, collective: Collective) -> Schedule:
        return Schedule.build(
            topology,
            collective,
            self.block,
            self.share,
            self.sends.sends(),
            method=self.method,
            slices=self.slices,
            symmetry=Symmetry.of(topology.ranks, self.symmetry),
            wire=Wire(self.wire.name, np.array(self.wire.since)) if self.wire else None,
        )


class _PredictionForm(Form):
    size: _Size
    time: _Seconds
    bound: _Seconds
    baseline: str
    baseline_time: _Seconds


class _ScheduleFile(Form):
    format: str
    version: int
    features: list[str]
    written_by: str
    collective: str
    root: _Int32 | None
    blocks: Annotated[list[BlockForm], Field(fail_fast=True)] | None = None
    settings: dict[str, str | int | float]
    predictions: list[_PredictionForm]
    topology: FlatTopology
    schedules: list[_ScheduleForm]
    sha256: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        custom = "custom" in self.features
        if (self.blocks is not None) != custom or (self.blocks and self.root is not None):
            raise PlacedError(("features",), "the feature custom goes with the key blocks, and with no root")
        ranks = len(self.topology.groups[0] if self.topology.groups else self.topology.gpus)
        for index, schedule in enumerate(self.schedules):
            if any(len(generator) != ranks for generator in schedule.symmetry):
                raise PlacedError(("schedules", index, "symmetry"), f"a generator must list {ranks} ranks")
        return self

    def schedule_set(self) -> ScheduleSet:
        topology = self.topology.topology()
        if self.topology.groups:
            with placed(("topology",)):
                topology = grouped(topology, self.topology.groups)
        collective = Collective(self.collective, topology.ranks, self.root)
        if self.blocks is not None:
            collective = from_forms(self.collective, topology.ranks, self.blocks, name_key="collective")
        return ScheduleSet(
            schedules=tuple(entry.schedule(topology, collective) for entry in self.schedules),
            starts=tuple(entry.start for entry in self.schedules),
            predictions=tuple(Prediction(**vars(entry)) for entry in self.predictions),
            settings=self.settings,
            invariant="invariant" in self.features,
        )


def save_schedule(schedules: ScheduleSet | Schedule, path: PathLike) -> None:
    """Write a schedule file, atomically. Equal input gives equal bytes."""
    write_text(path, schedule_text(schedules))


def schedule_text(schedules: ScheduleSet | Schedule) -> str:
    schedules = as_set(schedules)
    topology = flat_form(schedules.topology)
    content: dict[str, Any] = {
        "format": FORMAT,
        "version": topology.get("version", 1),
        "features": sorted(
            set(["invariant"] * schedules.invariant).union(*map(_features, schedules.schedules))
        ),
        "written_by": f"collsynth {__version__}",
        **naming(schedules.collective),
        "settings": dict(sorted(schedules.settings.items())),
        "predictions": [asdict(prediction) for prediction in schedules.predictions],
        "topology": topology,
        "schedules": [_entry(*pair) for pair in zip(schedules.schedules, schedules.starts, strict=True)],
    }
    content["sha256"] = _digest(content)
    lines = (f'"{key}":{compact_json(value)}' for key, value in content.items())
    return "{" + ",\n".join(lines) + "}\n"


def naming(collective: Collective) -> dict[str, Any]:
    """The keys that say which collective a file is for."""
    blocks = {"blocks": block_entries(collective)} if isinstance(collective, CustomCollective) else {}
    return {"collective": collective.name, "root": collective.root, **blocks}


def load_schedule(path: PathLike) -> ScheduleSet:
    """Read and verify a schedule file, or the ready-made set of that name, such as "dgx1-allreduce".

    A file that cannot be understood raises `InputError`; one that is wrong or was altered raises
    `InvalidScheduleError`.
    """
    text = read_text(file_or_shipped(path, shipped("schedules", ".json")), MOST_FILE_BYTES)
    return schedules_in(Document.parse(os.fspath(path), text))


def schedules_in(document: Document) -> ScheduleSet:
    _check_header(document)
    file = document.validated(_ScheduleFile)
    altered = _digest(document.data) != file.sha256
    problems = ["it was altered after it was saved (its sha256 does not match)"] if altered else []
    with document.placing_errors():
        schedules = file.schedule_set()
    try:
        verify(schedules)
    except (InvalidScheduleError, InputError) as error:
        problems.append(str(error))
    if problems:
        raise InvalidScheduleError(f"{document.source}: {', and '.join(problems)}; solve it again")
    return schedules


def _check_header(document: Document) -> None:
    data = document.data
    if not isinstance(data, dict) or data.get("format") != FORMAT or not STARTS_AS_JSON.match(document.text):
        raise document.error((), "this is not a schedule file; `synth solve ... -o FILE` writes one")
    document.check_version(VERSION)
    features = data.get("features")
    for feature in features if isinstance(features, list) else []:
        if feature not in FEATURES:
            problem = f"it needs the feature {describe(feature)}, which collsynth {__version__} lacks"
            raise document.error(("features",), f"{problem}; upgrade collsynth")


def _features(schedule: Schedule) -> set[str]:
    used = {op.name.lower() for op in Op if (schedule.sends.op == op).any()}
    optional = {"symmetry": len(schedule.symmetry.generators), "groups": groups_of(schedule.topology)}
    optional |= {"custom": schedule.collective.custom, "wire": bool(schedule.wire)}
    return used | {feature for feature, present in optional.items() if present}


def _entry(schedule: Schedule, start: int) -> dict[str, Any]:
    sends = schedule.sends
    shared = np.stack([sends.step, sends.src, sends.dst, sends.op])
    firsts = np.flatnonzero(np.diff(shared, prepend=-1).any(axis=0))
    return {
        "start": start,
        "method": schedule.method,
        "slices": schedule.slices,
        "symmetry": schedule.symmetry.generators,
        "block": schedule.block,
        "share": schedule.share,
        "sends": {
            **dict(zip(("step", "src", "dst", "op"), shared[:, firsts], strict=True)),
            "count": np.diff(firsts, append=len(sends.step)),
            "chunk": sends.chunk,
        },
        **({"wire": schedule.wire._asdict()} if schedule.wire else {}),
    }


def _digest(content: dict[str, Any]) -> str:
    """Of the content, not the bytes, so that indenting the file or changing its line ends is harmless."""
    covered = {key: value for key, value in content.items() if key != "sha256"}
    return hashlib.sha256(compact_json(covered, sort_keys=True).encode()).hexdigest()
