"""`synth predict`: what stock NCCL will take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

import synth
from synth.cli import options
from synth.cli.output import heading, print_json, print_table, subject
from synth.units import format_bandwidth, format_size, format_time
from synth.words import counted

if TYPE_CHECKING:
    from synth.nccl.prediction import NcclPrediction


def predict(
    topology: options.TopologyArgument,
    collective: options.CollectiveArgument,
    shaping: options.Shaping,
    size: Annotated[
        str | None, Option("--size", metavar="SIZES", help="As in 64KiB,1GiB. [default: 1KiB to 1GiB]")
    ] = None,
    root: options.Root = None,
    env: options.Env = None,
    as_json: options.Json = False,
) -> None:
    """Predict stock NCCL's time, algorithm and protocol, without solving."""
    from synth.nccl.prediction import SIZES, VERSION

    sizes = SIZES if size is None else [options.positive_size("--size", part) for part in size.split(",")]
    cluster, unchanged = shaping.load_before_and_after(topology)
    wanted, variables = options.collective_of(collective), options.variables(env)
    found = synth.predict(cluster, wanted, sizes, root=root, env=variables)
    before = synth.predict(unchanged, wanted, sizes, root=root, env=variables) if unchanged else None
    if as_json:
        earlier = {"before": before and before.as_json()}
        print_json(subject(cluster, found.collective) | {"predicted": True} | found.as_json() | earlier)
        return
    print(f"{heading(cluster, found.collective)}, predicted for stock NCCL {VERSION}")
    if found.channels is None:
        print("Nothing needs to be sent.")
        return
    _print_rows(found, before)
    if not found.collective.on_paths:
        earlier_channels = f", and before the changes {_channels(before)}" if before else ""
        print(f"Its search finds {_channels(found)}{earlier_channels}.")
    print("Bandwidths are in GB/s. Half of all measurements lie within the first error, 9 in 10 the second.")
    if not cluster.kind.any():
        print("The links have no kind, so they deliver all that the file says. Real ones deliver less.")
    if found.ignored:
        print(f"These had no part in the prediction: {', '.join(map(ascii, found.ignored))}.")


def _channels(found: NcclPrediction) -> str:
    channels = found.channels
    return (
        f"{counted(channels.count, 'channel')} of {format_bandwidth(channels.speed)}" if channels else "none"
    )


def _print_rows(found: NcclPrediction, before: NcclPrediction | None) -> None:
    factor, rows = found.collective.bus_factor / 1e9, []
    for row in found.rows:
        earlier = before.at(row.size).seconds if before else 0
        rows.append(
            [
                format_size(row.size),
                format_time(row.seconds),
                f"{row.size / row.seconds * factor:.2f}",
                f"{found.limit * factor:.2f}",
                *([format_time(earlier), f"{row.seconds / earlier - 1:+.0%}"] if earlier else []),
                f"{row.error.median:.0%}, {row.error.nine_in_ten:.0%}",
                f"{row.algorithm}, {row.protocol}",
            ]
        )
    numbers = "size", "time", "busbw", "limit", *["before the changes", "change"] * bool(before), "error"
    print_table(rows, (*numbers, "algorithm"), range(len(numbers)))
