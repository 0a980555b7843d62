"""`synth export`: write a schedule in another format."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import heading, print_json, print_table
from synth.errors import InputError
from synth.interop.exporters import EXPORTERS, Flag

if TYPE_CHECKING:
    _Format = str
else:
    _Format = Literal[*EXPORTERS]


def export(
    file: options.ScheduleArgument,
    to: Annotated[_Format, Option("--to", help="The format.")],
    size: Annotated[
        str | None,
        Option("--size", metavar="SIZE", help="Take the schedule for this size; a trace is of this size."),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="PATH", help="The file, or a folder for several.")
    ] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Write a schedule in another format."""
    exporter, chosen = EXPORTERS[to], None if size is None else options.positive_size("--size", size)
    if output and not (exporter.takes_folder and output.is_dir()):
        options.check_output(output, [file])
    given = _options_of(to, flags)
    if as_json and not exporter.summary:
        having = " or ".join(name for name, one in EXPORTERS.items() if one.summary)
        raise InputError(f"--json belongs to --to {having}; leave it out")
    if as_json and not output:
        raise InputError("--json takes standard output, so name a place for the XML with -o")

    schedules = synth.load_schedule(file)
    spellings = {flag.keyword: flag.spelling for flag in exporter.flags}
    with options.naming("size", special=spellings | {"schedules": file, "output": "-o"}):
        exported = synth.export(schedules, to, output or sys.stdout.buffer, size=chosen, **given)
    sys.stdout.flush()
    for warning in exported.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print_json(exported.figures)
    elif exporter.summary:
        title = heading(schedules.topology, schedules.collective)
        with redirect_stdout(sys.stdout if output else sys.stderr):  # the summary makes way for the file
            for part in pkgutil.resolve_name(exporter.summary)(title, exported.figures, given):
                if isinstance(part, str):
                    print(part)
                else:
                    print_table(*part)


def _options_of(to: str, values: dict[str, Any]) -> dict[str, Any]:
    given = {}
    for name, exporter in EXPORTERS.items():
        for flag in exporter.flags:
            if (value := values[flag.keyword]) is not _parameter(flag).default:
                if name != to:
                    spelling = flag.spelling.split("/")[0 if value else -1]
                    raise InputError(f"{spelling} belongs to --to {name}; leave it out")
                given[flag.keyword] = flag.read(value)
    return given


def _parameter(flag: Flag) -> inspect.Parameter:
    is_switch = not flag.metavar and "/" not in flag.spelling
    kind = {None: bool, "N": int}.get(flag.metavar, str)
    option = Option(flag.spelling, metavar=flag.metavar, help=flag.help)
    return inspect.Parameter(
        flag.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_switch else None,
        annotation=Annotated[kind if is_switch else kind | None, option],
    )


options.extend(export, "flags", (_parameter(flag) for one in EXPORTERS.values() for flag in one.flags))
