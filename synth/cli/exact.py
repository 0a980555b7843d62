"""`synth exact`: find a schedule of so many chunks, steps and rounds, or prove that there is none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import synth
from synth.cli import options
from synth.cli.output import counts, heading, interruptible, print_json, print_table, subject
from synth.errors import prefixed
from synth.units import check_time_limit, format_bandwidth, format_size, format_time, parse_size
from synth.words import counted

if TYPE_CHECKING:
    from synth.solvers.exact.decide import Answer, Front


def exact(
    topology: options.TopologyArgument,
    collective: options.CollectiveArgument,
    shaping: options.Shaping,
    chunks: Annotated[
        int | None,
        Option("--chunks", metavar="C", help="Chunks per block; with --pareto, the most. [default there: 8]"),
    ] = None,
    steps: Annotated[int | None, Option("--steps", metavar="S", help="The most steps.")] = None,
    rounds: Annotated[
        int | None, Option("--rounds", metavar="R", help="The most rounds of all steps together.")
    ] = None,
    pareto: Annotated[bool, Option("--pareto", help="Find the fewest rounds per chunk for each S.")] = False,
    unit: Annotated[
        str | None,
        Option("--unit", metavar="BANDWIDTH", help="What carries a chunk a round. [default: narrowest link]"),
    ] = None,
    size: Annotated[
        str, Option("--size", metavar="SIZE", help="The size at which times are modelled.")
    ] = "1MiB",
    time_limit: Annotated[
        float, Option("--time-limit", metavar="SECONDS", help="Answer `unknown` after this long.")
    ] = 60,
    root: options.Root = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Find a schedule of C chunks, S steps and R rounds, or prove that there is none."""
    check_time_limit("--time-limit", time_limit)
    with prefixed("--size: "):
        size_in_bytes = parse_size(size)
    options.check_output(output, [topology, shaping.machine])
    with interruptible() as interrupt:
        from synth.collective import Collective
        from synth.solvers.exact.decide import Front

        cluster, wanted = shaping.load(topology), options.collective_of(collective)
        with options.naming("chunks", "steps", "rounds", "pareto", "unit", "gpus"):
            found = synth.exact(
                cluster,
                wanted,
                chunks=chunks,
                steps=steps,
                rounds=rounds,
                pareto=pareto,
                root=root,
                unit=unit,
                time_limit=time_limit,
                interrupt=interrupt,
            )
    if isinstance(found, Front):
        report, schedule = _front_figures(found, size_in_bytes), found.fastest(size_in_bytes)
    else:
        report, schedule = _figures(found, size_in_bytes), found.schedule

    task, saved = Collective.named(wanted, cluster.ranks, root), str(output) if output and schedule else None
    if saved and schedule:
        synth.save_schedule(schedule, saved)
    if as_json:
        terms = {"unit_gb_per_s": found.unit / 1e9, "modelled": True, "size": size_in_bytes}
        print_json({**subject(cluster, task), **terms, **report, "file": saved})
    else:
        print(
            heading(cluster, task) + (f", in units of {format_bandwidth(found.unit)}" if found.unit else "")
        )
        (_print_front if pareto else _print_answer)(report, format_size(size_in_bytes))
        if saved:
            print(f"Saved {'the fastest point ' if pareto else ''}to {saved}.")
    if not schedule:
        raise Exit(1)


def _figures(answer: Answer, size: int) -> dict[str, Any]:
    return {
        "status": answer.status.value,
        "reason": answer.reason,
        **answer.instance._asdict(),
        "rounds_per_step": answer.schedule and answer.rounds,
        "time_us": answer.schedule and synth.cost(answer.schedule, size) * 1e6,
    }


def _front_figures(front: Front, size: int) -> dict[str, Any]:
    return {
        "status": front.status.value,
        "most_chunks": front.most_chunks,
        "complete": front.complete,
        "cut_short": front.cut_short,
        "front": [_figures(point, size) for point in front.points],
        "undecided": [instance._asdict() for instance in front.undecided],
    }


def _print_answer(report: dict[str, Any], size: str) -> None:
    shape = counts({key: report[key] for key in ("chunks", "steps", "rounds")})
    rows = [("instance", shape), ("answer", f"{report['status']}: {report['reason']}")]
    if report["time_us"] is not None:
        rows.append(("rounds per step", _added(report["rounds_per_step"])))
        rows.append(("modelled time", f"{format_time(report['time_us'] / 1e6)} at {size}"))
    print_table(rows)


def _print_front(report: dict[str, Any], size: str) -> None:
    rows = [
        [
            *(point[key] for key in ("chunks", "steps", "rounds")),
            f"{point['rounds'] / point['chunks']:.3f}",
            format_time(point["time_us"] / 1e6),
            _added(point["rounds_per_step"]),
        ]
        for point in report["front"]
    ]
    header = "chunks", "steps", "rounds", "rounds per chunk", f"modelled at {size}", "rounds per step"
    print_table(rows, header, range(5))
    if report["complete"]:
        print(f"The front is complete for up to {counted(report['most_chunks'], 'chunk')} per block.")
        return
    gaps = ["({chunks}, {steps}, {rounds}) is undecided".format(**one) for one in report["undecided"]]
    if report["cut_short"]:
        gaps.append("the search was cut short")
    print(f"The front may be incomplete: {'; '.join(gaps)}.")


def _added(rounds: list[int]) -> str:
    return " + ".join(map(str, rounds)) or "0"
