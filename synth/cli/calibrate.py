"""`synth calibrate`: measure a topology's links, and correct its figures."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import print_json, print_table
from synth.units import format_bandwidth, format_time
from synth.words import counted

if TYPE_CHECKING:
    from synth.bench.calibration.procedure import Calibration, MeasuredLink

_MOST_ROWS = 20


def calibrate(
    topology: options.TopologyArgument,
    shaping: options.Shaping,
    backend: options.Backend = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="What a pair sends. [default: 64M; CPUs 8M]")
    ] = None,
    samples: Annotated[int, Option("--samples", metavar="N", min=2, help="Samples per probe.")] = 5,
    timeout: options.Timeout = 300,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the corrected topology.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure the links, name those that fall short of their description, and correct the topology.

    It starts one rank per GPU of the topology, or joins the ranks of torchrun, mpirun or srun.
    """
    from synth.bench.ranks import Ranks

    source = shaping.read(topology)
    described, uplinks = shaping.applied_to(source), shaping.uplinks_of(source)
    with options.naming("backend", "timeout", "size", "gpus"):
        if output and Ranks.choose(backend, timeout).leading:
            options.check_output(output, [topology, shaping.machine])
        found = synth.calibrate(
            described, size, backend=backend, samples=samples, timeout=timeout, output=output, uplinks=uplinks
        )
    if found and as_json:
        print_json(found.as_json())
    elif found:
        _print(found)
        if output:
            print(f"Saved to {output}.")


def _print(found: Calibration) -> None:
    old, new = found.described, found.corrected
    print(f"{old.name} ({counted(old.ranks, 'GPU')}). {found.label}")
    _print_kinds(found.links)
    print(f"Step overhead: {format_time(new.step_overhead)}, described as {format_time(old.step_overhead)}.")
    for line in _remarks(found):
        print(line)


def _print_kinds(links: list[MeasuredLink]) -> None:
    from synth.bench.calibration.fit import Evidence

    kinds: dict[tuple[str, ...], list[MeasuredLink]] = defaultdict(list)
    for link in links:
        measured, share = format_bandwidth(link.bandwidth), f"{link.bandwidth / link.described:.0%}"
        if link.evidence < Evidence.JOINT:
            measured, share = "never full" if link.evidence == Evidence.HIDDEN else "on no route", ""
        kinds[format_bandwidth(link.described), measured, share, format_time(link.latency)].append(link)
    rows = [(len(alike), *figures, alike[0].name) for figures, alike in kinds.items()]
    print_table(
        rows[:_MOST_ROWS], ("links", "described", "measured", "share", "latency", "such as"), range(5)
    )
    if rows[_MOST_ROWS:]:
        print(f"and {counted(len(rows) - _MOST_ROWS, 'more kind')}; --json lists every link.")


def _remarks(found: Calibration) -> list[str]:
    short = [link for link in found.links if link.short]
    within = f"beyond the noise of {found.fit.tolerance:.0%}"
    lines = [f"Short of the description, {within}:" if short else f"No link falls short {within}."]
    for link in short[:_MOST_ROWS]:
        doubt = f", or else {', '.join(link.suspects[:3])}" if link.suspects else ""
        lines.append(f"  {link.name} at {link.bandwidth / link.described:.0%}{doubt}")
    if short[_MOST_ROWS:]:
        lines.append(f"  and {len(short) - _MOST_ROWS} more; --json lists every link.")
    if found.fit.unexplained:
        lines.append(
            f"{counted(found.fit.unexplained, 'probe')} ran slower than any link explains: "
            "other traffic, or a bottleneck that the topology lacks."
        )
    if found.rerouted:
        lines.append(
            f"The new figures change the route of {counted(found.rerouted, 'pair')}; calibrate again."
        )
    return lines
