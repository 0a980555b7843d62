"""`export`, and the registry of formats. `synth --help` imports this, so it imports nothing heavy.

An exporter is a module, listed in `EXPORTERS`, with a function `write(schedules, output, size)` that takes a
`ScheduleSet`, an `Output` and bytes or None, and returns `Exported`. Its keyword-only arguments, if it has
any, are the format's options. Its entry has all that the command line knows of it.
"""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from synth.errors import InputError
from synth.files import PathLike, is_same_file
from synth.interop.output import Exported
from synth.units import positive_size

if TYPE_CHECKING:
    from synth.schedule.sets import ScheduleSet
    from synth.schedule.table import Schedule


class Flag(NamedTuple):
    """A format's option on the command line. The `metavar` N is a whole number; None, no value."""

    keyword: str
    spelling: str
    metavar: str | None
    help: str
    read: Callable[[Any], Any] = lambda given: given


class Exporter(NamedTuple):
    """`summary` names a function of a title, the figures and the options. It yields lines and tables."""

    home: str
    flags: tuple[Flag, ...] = ()
    summary: str | None = None  # module:function
    takes_folder: bool = False
    has_wires: bool = False


_MSCCL_FLAGS = (
    Flag("target", "--target", "RUNTIME", "MSCCL: executor (the default) or msccl."),
    Flag(
        "protocol",
        "--protocol",
        "NAME",
        "MSCCL: Simple (the default), LL or LL128.",
        lambda name: name or "Simple",
    ),
    Flag("instances", "--instances", "N", "MSCCL: run N copies, each on 1/N of the data."),
    Flag(
        "in_place",
        "--in-place/--out-of-place",
        None,
        "MSCCL: the calls to serve; in place for allreduce only.",
    ),
    Flag(
        "max_size",
        "--max-size",
        "SIZE",
        "MSCCL: leave larger calls to NCCL.",
        partial(positive_size, "--max-size"),
    ),
    Flag("fuse", "--no-fuse", None, "MSCCL: never receive and send in one step; uses fewer channels.", not_),
)
_GRAPH_FLAGS = (
    Flag("by_rank", "--by-rank", None, "NCCL's graphs: name GPUs by rank, as for ranks that share one."),
)

EXPORTERS = {
    "table": Exporter("synth.interop.table"),
    "msccl": Exporter(
        "synth.interop.msccl.export.files", _MSCCL_FLAGS, "synth.interop.msccl.export.summary:summary", True
    ),
    "trace": Exporter("synth.interop.trace", has_wires=True),
    "nccl-graph": Exporter(
        "synth.interop.nccl_graph", _GRAPH_FLAGS, "synth.interop.nccl_graph:summary", True
    ),
}


def export(
    schedules: Schedule | ScheduleSet | PathLike,
    to: str,
    output: PathLike | BinaryIO,
    *,
    size: float | str | None = None,
    **options: Any,
) -> Exported:
    """Write schedules, or those of a file, in the format `to`: "table", "msccl", "trace" or "nccl-graph".

    `output` is a file, a stream of bytes, or a folder: MSCCL XML has a file per range of sizes, and NCCL's
    graphs one per kind of machine. `size`, in bytes or as in "32MiB", takes only the schedule for that size;
    a trace is of that size. The `options` of "msccl" are `target`, `protocol`, `instances`, `in_place`,
    `max_size` and `fuse`, and that of "nccl-graph" is `by_rank`. The result has the `files` written, any
    `warnings`, and the format's `figures`.

    >>> export("dgx1-allgather", "table", table := io.BytesIO(), size="1MiB").files
    []
    >>> table.getvalue()[:39]
    b'{"collective": "allgather", "ranks": 8,'
    """
    from synth.schedule.file import load_schedule
    from synth.schedule.sets import as_set

    if not isinstance(to, str) or to not in EXPORTERS:
        raise InputError(f"to: unknown format {to!r}; choose from {', '.join(EXPORTERS)}")
    write = import_module(EXPORTERS[to].home).write
    known = [one.name for one in inspect.signature(write).parameters.values() if one.kind is one.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{unknown[0]}: {to} has no such option; it has {', '.join(known) or 'none'}")
    if isinstance(output, str | os.PathLike):
        output = Path(output)
        if isinstance(schedules, str | os.PathLike) and is_same_file(output, schedules):
            raise InputError(f"output: {output} holds the schedules and would be overwritten; name another")
    elif isinstance(output, io.TextIOBase) or not hasattr(output, "write"):
        raise InputError(f"output: a {type(output).__name__} is neither a path nor a stream of bytes")
    chosen = None if size is None else positive_size("size", size)
    loaded = load_schedule(schedules) if isinstance(schedules, str | os.PathLike) else as_set(schedules)
    warnings = []
    if loaded.wire and not EXPORTERS[to].has_wires:
        if chosen is None or loaded.pick(chosen).wire:
            warnings.append(f"the {to} format has no narrow wires, so the export sends all bits")
        loaded = replace(loaded, schedules=tuple(replace(each, wire=None) for each in loaded.schedules))
    exported: Exported = write(loaded, output, chosen, **options)
    exported.warnings.extend(warnings)
    return exported
