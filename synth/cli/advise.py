"""`synth advise`: what holds stock NCCL back, and what to set."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import synth
from synth.cli import options
from synth.cli.output import print_json, print_table
from synth.units import format_bandwidth, format_size, format_time
from synth.words import counted

if TYPE_CHECKING:
    from synth.nccl.advice.findings import Advice, DimensionTime

_MOST_ROWS_OF_LINKS = 12
_WIDTH = 110


def advise(
    topology: options.TopologyArgument,
    shaping: options.Shaping,
    logs: Annotated[
        list[str] | None, Argument(metavar="[LOG]...", help="Of one run: nccl-tests or NCCL_DEBUG=INFO.")
    ] = None,
    collective: Annotated[
        str | None, Option("--collective", metavar="NAME", help="[default: the log's, or allreduce]")
    ] = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="[default: the log's largest, or 1GiB]")
    ] = None,
    layout: Annotated[
        str | None,
        Option("--layout", metavar="LAYOUT", help="As in tp=8,pp=2,dp=16, innermost first; or a file."),
    ] = None,
    env: options.Env = None,
    silent: Annotated[
        bool, Option("--silent", help="The slow links report their full speed, so NCCL does not avoid them.")
    ] = False,
    time_limit: Annotated[
        float | None,
        Option("--time-limit", metavar="SECONDS", help="For a schedule of ours; 0 tries none. [default: 4]"),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="Write the remedies' files to this folder.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say what holds stock NCCL back, and what to set: host order, graph files, variables, layout."""
    flags = "collective", "size", "layout", "time_limit", "nodes", "hosts", "gpus", "groups"
    with options.naming(*flags, special={"output": "-o"}):
        found = synth.advise(
            topology,
            logs or (),
            collective=collective,
            size=size,
            layout=layout,
            env=options.variables(env),
            output=output,
            silent=silent,
            time_limit=time_limit,
            **shaping.keywords(),
        )
    if as_json:
        print_json(found.as_json())
        return
    _print_job(found, layout is not None)
    _print_logs(found)
    _print_remedies(found)
    for note in found.notes:
        print(note.replace("`silent`", "--silent"))
    if output is None and any(remedy.texts for remedy in found.remedies):
        print("Add `-o advice` to write the files.")
    elif any(remedy.files for remedy in found.remedies):
        print(f"Saved to {output}.")


def _print_job(found: Advice, has_layout: bool) -> None:
    from synth.nccl.prediction import VERSION

    where = f"on {found.topology.name} ({counted(found.ranks, 'GPU')}), predicted for stock NCCL {VERSION}"
    if not has_layout:
        (only,) = found.dimensions
        print(f"{only.collective} of {format_size(only.each.size)} {where}")
        print(f"It takes {format_time(found.seconds)}, by {only.each.algorithm} and {only.each.protocol}.")
        print(f"What holds it back is {found.bottleneck}.")
        return
    print(f"One step {where}")
    _print_dimensions(found.dimensions)
    print(f"Its calls take {format_time(found.seconds)}. Those in the background run beside the others.")
    print(f"What holds back {max(found.dimensions, key=lambda one: one.alone).name} is {found.bottleneck}.")
    if format_time(found.advised_seconds) != format_time(found.seconds):
        print(f"In the best order of dimensions and hosts they take {format_time(found.advised_seconds)}:")
        _print_dimensions(found.advised)


def _print_dimensions(dimensions: list[DimensionTime]) -> None:
    rows = (
        [
            one.name,
            one.ranks,
            one.hosts,
            one.calls,
            format_size(one.each.size),
            *map(format_time, (one.each.seconds, one.alone, one.overlapped)),
            one.collective + ", in the background" * one.background,
        ]
        for one in dimensions
    )
    print_table(rows, ("", "ranks", "hosts", "calls", "size", "each", "alone", "overlapped", ""), range(1, 8))


def _print_logs(found: Advice) -> None:
    for one in found.measurements:
        call, ratio = f"{one.collective} of {format_size(one.size)}", one.seconds / one.predicted.seconds
        print(f"{one.source} measured {format_time(one.seconds)} for {call}, {ratio:.2f}x the prediction.")
    if any(one.is_unexplained for one in found.measurements):
        print("Something that the topology does not show slows it; `synth calibrate` finds slow links.")
    if found.transports:
        each = (f"{count} via {way}" for way, count in found.transports.items())
        print(f"The log's connections are {', '.join(each)}.")
    if found.on_logged_rings:
        print(f"\nThe log's {counted(len(found.rings), 'ring')} load the links so:")
        alike = found.like_links()
        rows = (
            [
                len(links),
                format_bandwidth(link.bandwidth),
                f"{link.share:.1%}",
                f"{link.busy:.0%}",
                f"{link.tail} to {link.head}",
            ]
            for links in alike[:_MOST_ROWS_OF_LINKS]
            for link in links[:1]
        )
        print_table(rows, ("links", "speed", "of the traffic", "busy", "such as"), range(4))
        if len(alike) > _MOST_ROWS_OF_LINKS:
            print("The others are less busy; --json lists all.")
    if found.causes:
        print("\nThe log shows:", *(f"  {cause.text}" for cause in found.causes), sep="\n")


def _print_remedies(found: Advice) -> None:
    if all(remedy.kind == "schedule" for remedy in found.remedies):
        print("\nNothing that can be set for stock NCCL would gain 5%.")
    for number, remedy in enumerate(found.remedies, 1):
        gain = f"{remedy.speedup:.2f}x, {format_time(remedy.seconds)}"
        print(f"\n{number}. {remedy.title}: {gain} ({remedy.kind})")
        listed = {one.title: at for at, one in enumerate(found.remedies, 1) if one.title in remedy.needs}
        elsewhere = {
            text for one in found.remedies if one.title in listed for text in (*one.notes, *one.lines)
        }
        for title in remedy.needs:
            print(f"   Together with {f'remedy {listed[title]}' if title in listed else f'this: {title}'}.")
        for note in (note for note in remedy.notes if note not in elsewhere):
            print(
                textwrap.fill(
                    note,
                    _WIDTH,
                    initial_indent="   ",
                    subsequent_indent="   ",
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            )
        for line in (line for line in remedy.lines if line not in elsewhere):
            print(f"     {line}")
    if found.remedies:
        print()
