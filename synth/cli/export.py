"""`synth export`: write a schedule in another format."""

from __future__ import annotations

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import heading, print_json, print_table
from synth.errors import InputError
from synth.interop import exporters
from synth.units import format_size
from synth.words import counted

_FEWEST_MULTIPROCESSORS = 80  # of a V100
_SEVERAL_FILES = "msccl", "nccl-graph"

if TYPE_CHECKING:
    _Format = str
else:
    _Format = Literal[*exporters.EXPORTERS]


def export(
    file: options.ScheduleArgument,
    to: Annotated[_Format, Option("--to", help="The format.")],
    size: Annotated[
        str | None,
        Option("--size", metavar="SIZE", help="Take the schedule for this size; a trace is of this size."),
    ] = None,
    target: Annotated[
        str | None, Option("--target", metavar="RUNTIME", help="MSCCL: executor (the default) or msccl.")
    ] = None,
    protocol: Annotated[
        str | None, Option("--protocol", metavar="NAME", help="MSCCL: Simple (the default), LL or LL128.")
    ] = None,
    instances: Annotated[
        int | None, Option("--instances", metavar="N", help="MSCCL: run N copies, each on 1/N of the data.")
    ] = None,
    in_place: Annotated[
        bool | None,
        Option("--in-place/--out-of-place", help="MSCCL: the calls to serve; in place for allreduce only."),
    ] = None,
    max_size: Annotated[
        str | None, Option("--max-size", metavar="SIZE", help="MSCCL: leave larger calls to NCCL.")
    ] = None,
    no_fuse: Annotated[
        bool, Option("--no-fuse", help="MSCCL: never receive and send in one step; uses fewer channels.")
    ] = False,
    by_rank: Annotated[
        bool, Option("--by-rank", help="NCCL's graphs: name GPUs by rank, as for ranks that share one.")
    ] = False,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="PATH", help="The file, or a folder for several.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a schedule in another format."""
    chosen = None if size is None else options.positive_size("--size", size)
    if output and not (to in _SEVERAL_FILES and output.is_dir()):
        options.check_output(output, [file])
    for_msccl: dict[str, tuple[str, Any]] = {  # by the keyword of `export`: the flag, and its value
        "target": ("--target", target),
        "protocol": ("--protocol", "Simple" if protocol == "" else protocol),
        "instances": ("--instances", instances),
        "in_place": ("--in-place" if in_place else "--out-of-place", in_place),
        "max_size": ("--max-size", max_size),
        "fuse": ("--no-fuse", False if no_fuse else None),
    }
    given = {name: value for name, (_, value) in for_msccl.items() if value is not None}
    if to != "msccl" and (stray := [for_msccl[name][0] for name in given]):
        raise InputError(f"{stray[0]} belongs to --to msccl; leave it out")
    if as_json and to not in _SEVERAL_FILES:
        raise InputError("--json belongs to --to msccl or nccl-graph; leave it out")
    if by_rank and to != "nccl-graph":
        raise InputError("--by-rank belongs to --to nccl-graph; leave it out")
    given |= {"by_rank": True} if by_rank else {}
    if max_size is not None:
        given["max_size"] = options.positive_size("--max-size", max_size)
    if as_json and not output:
        raise InputError("--json takes standard output, so name a place for the XML with -o")

    schedules = synth.load_schedule(file)
    with options.naming("size", "instances", special={"schedules": file, "output": "-o"}):
        exported = synth.export(schedules, to, output or sys.stdout.buffer, size=chosen, **given)
    sys.stdout.flush()
    for warning in exported.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print_json(exported.figures)
    elif to in _SEVERAL_FILES:
        title = heading(schedules.topology, schedules.collective)
        with redirect_stdout(sys.stdout if output else sys.stderr):  # the report makes way for the XML
            if to == "msccl":
                _print_msccl(title, protocol or "Simple", exported.figures)
            else:
                _print_graphs(title, exported.figures)


def _print_graphs(title: str, figures: dict[str, Any]) -> None:
    print(f"{title}: {counted(figures['channels'], 'ring')} for stock NCCL, which runs no other sends")
    print(
        f"They are predicted to carry {figures['ring_gb_per_s']:.4g} GB/s, and those of NCCL's own search "
        f"{figures['nccl_ring_gb_per_s']:.4g} GB/s."
    )
    print(*(f"  {line}" for line in figures["lines"]), sep="\n")


def _print_msccl(title: str, protocol: str, figures: dict[str, Any]) -> None:
    from synth.interop.msccl.targets import TARGETS

    files, target = figures["files"], TARGETS[figures["target"]]
    mode = "in place" if files[0]["in_place"] else "out of place"
    print(f"{title} for {target.name}: {protocol}, {mode}")
    numbers = "from", "chunks", "channels", "thread blocks", "scratch", "rounding costs"
    print_table(map(_row, files), (*numbers, "file"), range(len(numbers)))
    print("Costs are modelled. Every file is checked against the runtime's documented rules, not run on it.")
    print(f"A call runs ordinary NCCL unless it is {mode} and its element count divides by the chunks.")
    if last := files[-1]["last_size"]:
        print(f"So does a call above {format_size(last)}.")
    if figures["merged_ranges"]:
        ranges, cost = counted(figures["merged_ranges"], "range"), figures["merging_cost"]
        print(
            f"{target.name} loads {target.max_files} files, so neighbours take over {ranges}, "
            f"which makes some calls up to {cost:.1%} slower."
        )
    if not target.max_bytes_inclusive and any(one["scratch"] for one in files):
        mebibytes = math.ceil(max(one["scratch"] * one["last_size"] for one in files) / 2**20)
        print(f"{target.name} allocates {mebibytes} MiB of scratch at start-up; --max-size lowers that.")
    if (blocks := max(one["thread_blocks"] for one in files)) > _FEWEST_MULTIPROCESSORS:
        print(f"All {blocks} thread blocks must run at once; a GPU with fewer multiprocessors may hang.")


def _row(file: dict[str, Any]) -> list[object]:
    cost = round(file["rounding_cost"], 3) + 0.0  # never -0.0
    return [
        format_size(file["first_size"]),
        *(file[key] for key in ("chunks", "channels", "thread_blocks")),
        f"{file['scratch']:.2f}x",
        f"{cost:.1%}" + (f" at {format_size(file['rounding_cost_at'])}" if cost else ""),
        file["file"],
    ]
