"""`synth topology`: the catalog, or what a topology holds."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from synth.cli import options
from synth.cli.output import print_json, print_table
from synth.errors import InputError
from synth.units import format_time
from synth.words import counted

if TYPE_CHECKING:
    from synth.topology.graph import Link, Topology
    from synth.topology.source import Source

_NAMES_SHOWN = 8
_KINDS_SHOWN = 20


def topology(
    shaping: options.Shaping,
    name: Annotated[
        str | None, Argument(metavar="[TOPOLOGY]", help="A file or a name. Without one, list the catalog.")
    ] = None,
    flat: Annotated[bool, Option("--flat", help="Print the flat form, parallel links merged.")] = False,
    detect: Annotated[bool, Option("--detect", help="Read this machine instead of a file.")] = False,
    plot: Annotated[
        Path | None,
        Option("--plot", metavar="FILE", help="Draw it, with its bottleneck, as PNG, SVG or PDF."),
    ] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of topology files.")] = False,
    as_json: options.Json = False,
) -> None:
    """Describe a topology, or list the catalog."""
    from synth.topology.flat import flat_form, flat_text
    from synth.topology.template.cluster import json_schema

    if (name is not None) + detect + schema > 1:
        raise InputError("give only one of TOPOLOGY, --detect and --schema")
    if name is None and not detect:
        if flat or plot or shaping.given:
            raise InputError("these options need a topology, as in `synth topology dgx1 --flat`")
        if schema:
            print(json.dumps(json_schema(), indent=2))
        else:
            _print_catalog(as_json)
        return
    options.check_output(plot, [name])
    source = _detected(shaping) if name is None else shaping.read(name)
    cluster = shaping.applied_to(source)
    if plot:
        from synth.report.drawing.plot import plot_topology

        plot_topology(cluster, plot)
    uplinks = shaping.uplinks_of(source)
    form = flat_form(cluster, uplinks) if flat or as_json or uplinks else {}
    if flat or as_json:
        print(flat_text(form), end="")
        return
    _print_summary(cluster, form.get("uplinks", []))
    if plot:
        print(f"Saved the drawing to {plot}.")


def _detected(shaping: options.Shaping) -> Source:
    from synth.documents import Document
    from synth.topology.importers.detect import detect
    from synth.topology.source import Source

    if shaping.machine is not None or shaping.hosts is not None:
        raise InputError("--machine and --hosts need a fabric file; leave them out with --detect")
    return Source.of(Document("this machine", "", None), detect(shaping.assumptions()))


def _print_catalog(as_json: bool) -> None:
    from synth.report.summary import catalog_entries

    if as_json:
        print_json({"catalog": [entry._asdict() for entry in catalog_entries()]})
    else:
        print_table([entry[:3] for entry in catalog_entries()], ("name", "GPUs", "description"), range(1, 2))


def _print_summary(topology: Topology, uplinks: list[dict[str, Any]]) -> None:
    from synth.report.summary import summarize

    job, groups, links, pairs, relayed = summarize(topology)
    sizes = counted(job.ranks, "GPU"), counted(len(job.switches), "switch", "switches")
    print(f"{job.name}: {', '.join(sizes)}, {counted(sum(map(len, links)), 'link')}")
    names = {"GPUs": job.gpus, "switches": job.switches, "machines": tuple(job.machines)}
    speeds = Counter(uplink["bandwidth"] for uplink in uplinks)
    routes = "every GPU can send straight to every other" + " of its group" * bool(topology.routing)
    if relayed:
        routes = f"{relayed} of {pairs} ordered pairs must relay through other GPUs"
    rows = [
        *((kind, _abridged(listed)) for kind, listed in names.items()),
        ("model", job.traits.gpu),
        ("peer access", "" if job.traits.peer_access else "only over NVLink; other pairs use host memory"),
        ("uplinks", ", ".join(f"{count} x {speed}" for speed, count in speeds.items())),
        ("groups", _abridged(tuple(f"({_abridged(tuple(map(str, group)))})" for group in groups))),
        ("routes", "" if relayed is None else routes),
        ("step overhead", format_time(job.step_overhead)),
    ]
    print_table(row for row in rows if row[1])
    if links:
        print()
        _print_links(links)


def _print_links(kinds: list[list[Link]]) -> None:
    from synth.report.summary import LINK_TITLES, link_cells

    print_table(map(link_cells, kinds[:_KINDS_SHOWN]), LINK_TITLES, range(4))
    if len(kinds) > _KINDS_SHOWN:
        print(f"and {counted(len(kinds) - _KINDS_SHOWN, 'slower kind')}; --flat lists every link.")


def _abridged(names: tuple[str, ...]) -> str:
    return ", ".join(names if len(names) <= _NAMES_SHOWN else (*names[:3], "...", names[-1]))
