"""`synth solve`: synthesize a schedule and say how good it is."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import (
    counts,
    interruptible,
    print_heading_with_overhead,
    print_json,
    print_switch_caveat,
    print_table,
    progress_line,
    ratio,
    shape,
    subject,
)
from synth.errors import InputError
from synth.methods import METHODS
from synth.units import check_time_limit, format_bandwidth, format_size, format_time

if TYPE_CHECKING:
    from synth.nccl.prediction import NcclPrediction
    from synth.schedule.sets import Prediction, ScheduleSet


def solve(
    topology: options.TopologyArgument,
    collective: options.CollectiveArgument,
    shaping: options.Shaping,
    size: Annotated[
        str, Option("--size", metavar="SIZE", help="The size as nccl-tests counts it, or a range LOW:HIGH.")
    ] = "1KiB:1GiB",
    root: options.Root = None,
    sketch: Annotated[
        Path | None,
        Option("--sketch", metavar="FILE", help="Obey these restrictions, in our form or TACCL's."),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            "--target",
            metavar="RUNTIME",
            help="Only schedules that export to MSCCL XML for executor or msccl.",
        ),
    ] = None,
    backend: Annotated[
        Literal["nccl", "fused", "mixed", "auto"] | None,
        Option(
            "--backend", help="Solve for this backend's step overheads; for mixed, also keep to the rails."
        ),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option("--time-limit", metavar="SECONDS", help="Return the best so far after this long."),
    ] = None,
    method: Annotated[
        str | None,
        Option("--method", metavar="NAME", help=f"Force {', '.join(METHODS)} or a baseline."),
    ] = None,
    solver: Annotated[
        Literal["highs", "cbc", "gurobi"], Option("--solver", help="The MILP solver.")
    ] = "highs",
    write_model: Annotated[
        Path | None, Option("--write-model", metavar="FILE", help="Save the MILP as .lp or .mps.")
    ] = None,
    seed: Annotated[int, Option("--seed", metavar="N", help="The seed of the search's random choices.")] = 0,
    invariant: Annotated[
        bool, Option("--invariant", help="Sum every element in the same order, at every size.")
    ] = False,
    one_owner: Annotated[
        bool,
        Option(
            "--one-owner",
            help="Let only one rank finish each piece of an allreduce, for an epilogue's state.",
        ),
    ] = False,
    wire: Annotated[
        str | None,
        Option(
            "--wire",
            metavar="FORMAT",
            help="On slow links, send float32 as bfloat16 or float8, or bfloat16 as bfloat16:float8.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        Option("--jobs", metavar="N", help="How many cores to use; by default all that are of use."),
    ] = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Synthesize a verified schedule and compare it with the bound."""
    sizes = _sizes(size)
    check_time_limit("--time-limit", time_limit)
    for path in output, write_model:
        options.check_output(path, [topology, collective, shaping.machine, sketch])
    with interruptible() as interrupt, progress_line() as progress:
        cluster, unchanged = shaping.load_before_and_after(topology)
        wanted, accept = (
            options.collective_of(collective),
            None if target is None else synth.exports_to(target),
        )
        solved = synth.solve(
            cluster,
            wanted,
            sizes,
            root=root,
            sketch=sketch,
            accept=accept,
            backend=backend,
            time_limit=time_limit,
            method=method,
            seed=seed,
            solver=solver,
            write_model=write_model,
            interrupt=interrupt,
            progress=progress,
            invariant=invariant,
            one_owner=one_owner,
            wire=wire,
            jobs=jobs,
        )
        if output:
            synth.save_schedule(solved, output)
        nccl, before = _beside_nccl(solved), None
        out_of_time = time_limit is not None and "cut_short" in solved.settings
        if unchanged and nccl and not (sketch or target or interrupt.is_set() or out_of_time):
            seconds = float(solved.settings["time_limit"]) / 2
            before = synth.solve(
                unchanged,
                wanted,
                sizes,
                root=root,
                backend=backend,
                time_limit=seconds,
                seed=seed,
                interrupt=interrupt,
                invariant=invariant,
                one_owner=one_owner,
                wire=wire,
                jobs=jobs,
            )
    if as_json:
        earlier = before and _summary(before, _beside_nccl(before))
        print_json(
            _summary(solved, nccl) | {"before": earlier, "target": target, "file": output and str(output)}
        )
        return
    print_heading_with_overhead(solved.topology, solved.collective)
    (_print_one if len(solved.predictions) == 1 else _print_range)(solved, nccl)
    if nccl:
        _print_choice(solved, nccl)
    if before and nccl:
        _print_change(before, solved, nccl)
    if sketch:
        _print_sketch(solved)
    if (slowdown := solved.settings.get("invariant_cost")) is not None:
        print(
            f"One order of summation serves all sizes; verified. It costs at most {slowdown:.1%} of the time."
        )
    if wire:
        print(_narrow_sizes(solved, wire))
    if target:
        print(f"Every schedule fits the target {target}; `synth export` says what its equal chunks cost.")
    print_switch_caveat(solved.topology, solved.collective)
    milp_won = any(schedule.method == "milp" for schedule in solved.schedules)
    if (gap := solved.settings.get("milp_gap")) is not None and (method or write_model or milp_won):
        print(f"The MILP ended within {gap:.1%} of the best schedule with its chunks and steps.")
    if reason := solved.settings.get("cut_short"):
        print(f"The {reason} ended the search early; another run may give another schedule.")
    if output:
        print(f"Saved to {output}.")


def _sizes(text: str) -> int | tuple[int, int]:
    sizes = [options.positive_size("--size", part) for part in text.split(":", 1)]
    if sizes[0] > sizes[-1]:
        raise InputError(f"--size: the range {text!r} descends; write LOW:HIGH, as in 1KiB:1GiB")
    return sizes[0] if sizes[0] == sizes[-1] else (sizes[0], sizes[1])


def _beside_nccl(solved: ScheduleSet) -> NcclPrediction | None:
    from synth.nccl.prediction import stock_nccl

    return stock_nccl(solved.topology, solved.collective)


def _summary(solved: ScheduleSet, nccl: NcclPrediction | None) -> dict[str, Any]:
    sizes = [_figures(solved, prediction, nccl) for prediction in solved.predictions]
    return {
        **subject(solved.topology, solved.collective),
        "modelled": True,
        "step_overhead_us": solved.topology.step_overhead * 1e6,
        **(sizes[0] if len(sizes) == 1 else {}),
        "sizes": sizes,
        "sketch": _sketch_figures(solved) if "sketch" in solved.settings else None,
        "invariant": solved.invariant,
        "invariant_cost": solved.settings.get("invariant_cost"),
        "wire": solved.settings.get("wire"),
        "milp_gap": solved.settings.get("milp_gap"),
        "cut_short": solved.settings.get("cut_short"),
    }


def _narrow_sizes(solved: ScheduleSet, wire: str) -> str:
    if not solved.wire:
        return f"Wires of {wire} would gain nothing at these sizes, so nothing is rounded."
    return f"{solved.rounding} The baselines and NCCL do not round."


def _sketch_figures(solved: ScheduleSet) -> dict[str, Any]:
    """The cost is at the size where it is highest. One GPU has neither a cost nor a limit."""
    limit = solved.settings.get("sketch_limit")
    return {
        "name": solved.settings["sketch"],
        "over_bound": max((one.time / one.bound for one in solved.predictions if one.bound), default=None),
        "limit_gb_per_s": limit and float(limit) / 1e9,
    }


def _print_sketch(solved: ScheduleSet) -> None:
    figures = _sketch_figures(solved)
    if figures["over_bound"]:
        print(
            f"The sketch {figures['name']} is obeyed, and costs at most {_gap(figures)} against the bound of "
            f"the unrestricted topology.\nThe pairs that it leaves have a limit of "
            f"{format_bandwidth(figures['limit_gb_per_s'] * 1e9)}."
        )


def _figures(solved: ScheduleSet, prediction: Prediction, nccl: NcclPrediction | None) -> dict[str, Any]:
    schedule, stock = solved.pick(prediction.size), nccl.at(prediction.size) if nccl else None
    return {
        "size": prediction.size,
        "time_us": prediction.time * 1e6,
        "bound_us": prediction.bound * 1e6,
        "algbw_gb_per_s": ratio(prediction.size / 1e9, prediction.time),
        "busbw_gb_per_s": ratio(prediction.size / 1e9 * solved.collective.bus_factor, prediction.time),
        "baseline": prediction.baseline,
        "baseline_us": prediction.baseline_time * 1e6,
        "over_bound": ratio(prediction.time, prediction.bound),
        "speedup": ratio(prediction.baseline_time, prediction.time),
        **(stock.as_json() if stock else {"nccl_us": None}),
        "speedup_over_nccl": stock and ratio(stock.seconds, prediction.time),
        "method": schedule.method,
        "narrow": bool(schedule.wire),
        **shape(schedule),
    }


def _print_one(solved: ScheduleSet, nccl: NcclPrediction | None) -> None:
    (prediction,) = solved.predictions
    schedule, figures = solved.pick(prediction.size), _figures(solved, prediction, nccl)
    rows = [("size", format_size(prediction.size)), ("time", format_time(prediction.time))]
    if prediction.time > 0:
        algorithm = prediction.size / prediction.time
        bus = algorithm * solved.collective.bus_factor
        baseline = f"{format_time(prediction.baseline_time)} ({prediction.baseline})"
        rows += [
            ("bandwidth", f"{format_bandwidth(algorithm)} algorithm, {format_bandwidth(bus)} bus"),
            ("bound", f"{format_time(prediction.bound)}; the schedule is {_gap(figures)} above it"),
            ("best baseline", f"{baseline}; the schedule is {figures['speedup']:.2f}x as fast"),
        ]
    if nccl:
        stock = nccl.at(prediction.size)
        predicted = f"{format_time(stock.seconds)} predicted ({stock.algorithm}, {stock.protocol})"
        rows.append(
            ("stock NCCL", f"{predicted}; the schedule is {figures['speedup_over_nccl']:.2f}x as fast")
        )
    print_table([*rows, ("schedule", f"{schedule.method}: {counts(shape(schedule))}; verified")])


def _print_range(solved: ScheduleSet, nccl: NcclPrediction | None) -> None:
    rows = []
    for prediction in solved.predictions:
        figures = _figures(solved, prediction, nccl)
        stock = [format_time(figures["nccl_us"] / 1e6), _number(figures["speedup_over_nccl"])] if nccl else []
        rows.append(
            [
                format_size(prediction.size),
                format_time(prediction.time),
                _number(figures["algbw_gb_per_s"]),
                _number(figures["busbw_gb_per_s"]),
                _gap(figures),
                _number(figures["speedup"]),
                *stock,
                *(figures[key] for key in ("chunks", "steps", "slices", "method", "baseline")),
            ]
        )
    numbers = (
        "size",
        "time",
        "algbw",
        "busbw",
        "above bound",
        "speedup",
        *["NCCL, predicted", "over NCCL"] * bool(nccl),
        "chunks",
        "steps",
        "slices",
    )
    print_table(rows, (*numbers, "method", "baseline"), range(len(numbers)))
    print("Bandwidths are in GB/s, and the speedup is over the best baseline. Every schedule is verified.")


def _print_choice(solved: ScheduleSet, nccl: NcclPrediction) -> None:
    from synth.report.text import choice

    pairs = ((one, nccl.at(one.size)) for one in solved.predictions)
    print(
        *choice([(one.size, one.time, stock.seconds, stock.error.median) for one, stock in pairs]), sep="\n"
    )


def _print_change(before: ScheduleSet, after: ScheduleSet, nccl: NcclPrediction) -> None:
    def change(old: float | None, new: float) -> list[str]:
        return (
            [format_time(old), format_time(new), f"{new / old - 1:+.1%}"]
            if old
            else ["-", format_time(new), "-"]
        )

    earlier, rows = _beside_nccl(before), []
    for old, new in zip(before.predictions, after.predictions, strict=True):
        stock = change(earlier.at(old.size).seconds if earlier else None, nccl.at(new.size).seconds)
        rows.append([format_size(new.size), *change(old.time, new.time), *stock])
    print("Before and after the changes, modelled for our schedules and predicted for stock NCCL:")
    print_table(rows, ("size", "ours before", "after", "change", "NCCL before", "after", "change"), range(7))


def _gap(figures: dict[str, Any]) -> str:
    return "-" if figures["over_bound"] is None else f"{max(0, figures['over_bound'] - 1):.1%}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
