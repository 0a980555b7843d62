"""Graph files for stock NCCL: the best weighted rings for a schedule's topology. It runs no other sends."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from synth.errors import InputError, SynthError
from synth.interop.output import Exported, Output, one_file
from synth.nccl.environment import Variables
from synth.nccl.graph_file import bypassing, graph_files, obstacle
from synth.nccl.hosts import Folder
from synth.nccl.packing import busiest, packed
from synth.nccl.prediction import groups_on
from synth.schedule.sets import ScheduleSet
from synth.topology.groups import physical
from synth.words import counted


def write(schedules: ScheduleSet, output: Output, size: int | None, *, by_rank: bool = False) -> Exported:
    """Machines of several kinds need a folder. `by_rank` names GPUs by their ranks too."""
    topology, collective = schedules.topology, schedules.collective
    if collective.on_paths or collective.custom or not collective.moves:
        raise InputError(
            f"NCCL runs no rings for this {collective.name}, so a graph file would not change it; "
            "export an allreduce or an allgather on two GPUs or more"
        )
    own = groups_on(topology, Variables())
    if reason := obstacle(physical(topology), own):
        raise SynthError(f"no graph file can serve {topology.name}: {reason}")
    groups, is_folder = packed(own), isinstance(output, Path) and (output.is_dir() or not output.suffix)
    folder = Folder(output if isinstance(output, Path) and is_folder else Path())
    texts, lines, notes = graph_files(
        physical(topology), groups, folder, bypassing(groups, Variables()), by_rank=by_rank
    )
    if is_folder:
        files = Folder.at(folder.path).write(texts)
    elif len(texts) == 1:
        files = one_file(output, lambda stream: stream.writelines([texts["graph.xml"].encode()])).files
        named = Folder(files[0].parent).word(files[0].name) if files else "FILE"
        lines = [line.replace(folder.word("graph.xml"), named) for line in lines]
    else:
        raise InputError(
            f"{topology.name} has machines of several kinds, each with its file; make `output` a folder"
        )
    figures = {
        "channels": groups[0].count,
        "ring_gb_per_s": 1e-9 / busiest(groups),
        "nccl_ring_gb_per_s": 1e-9 / busiest(own),
        "lines": lines,
        "files": list(map(str, files)),
    }
    return Exported(files, notes, figures)


def summary(title: str, figures: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    yield f"{title}: {counted(figures['channels'], 'ring')} for stock NCCL, which runs no other sends"
    yield (
        f"They are predicted to carry {figures['ring_gb_per_s']:.4g} GB/s, and those of NCCL's own search "
        f"{figures['nccl_ring_gb_per_s']:.4g} GB/s."
    )
    yield from (f"  {line}" for line in figures["lines"])
