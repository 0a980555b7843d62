"""What a user must know of the files that an export has written."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from synth.interop.msccl.export.rounding import ExportSettings
from synth.interop.msccl.targets import TARGETS
from synth.interop.output import SummaryTable
from synth.units import format_size
from synth.words import counted

_FEWEST_MULTIPROCESSORS = 80  # of a V100


def summary(title: str, figures: dict[str, Any], options: dict[str, Any]) -> Iterator[str | SummaryTable]:
    files, target = figures["files"], TARGETS[figures["target"]]
    mode = "in place" if files[0]["in_place"] else "out of place"
    yield f"{title} for {target.name}: {options.get('protocol', ExportSettings.protocol)}, {mode}"
    numbers = "from", "chunks", "channels", "thread blocks", "scratch", "rounding costs"
    yield SummaryTable(list(map(_row, files)), (*numbers, "file"), range(len(numbers)))
    yield "Costs are modelled. Every file is checked against the runtime's documented rules, not run on it."
    yield f"A call runs ordinary NCCL unless it is {mode} and its element count divides by the chunks."
    if last := files[-1]["last_size"]:
        yield f"So does a call above {format_size(last)}."
    if figures["merged_ranges"]:
        ranges, cost = counted(figures["merged_ranges"], "range"), figures["merging_cost"]
        yield (
            f"{target.name} loads {target.max_files} files, so neighbours take over {ranges}, "
            f"which makes some calls up to {cost:.1%} slower."
        )
    if not target.max_bytes_inclusive and any(one["scratch"] for one in files):
        mebibytes = math.ceil(max(one["scratch"] * one["last_size"] for one in files) / 2**20)
        yield f"{target.name} allocates {mebibytes} MiB of scratch at start-up; --max-size lowers that."
    if (blocks := max(one["thread_blocks"] for one in files)) > _FEWEST_MULTIPROCESSORS:
        yield f"All {blocks} thread blocks must run at once; a GPU with fewer multiprocessors may hang."


def _row(file: dict[str, Any]) -> list[object]:
    cost = round(file["rounding_cost"], 3) + 0.0  # never -0.0
    return [
        format_size(file["first_size"]),
        *(file[key] for key in ("chunks", "channels", "thread_blocks")),
        f"{file['scratch']:.2f}x",
        f"{cost:.1%}" + (f" at {format_size(file['rounding_cost_at'])}" if cost else ""),
        file["file"],
    ]
