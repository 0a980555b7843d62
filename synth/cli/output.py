"""What the commands do with the terminal: printing, a line of progress, and Ctrl-C.

Names come from users' files, so nothing printed is ever read as Rich markup.
"""

from __future__ import annotations

import json
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from synth.units import format_size, format_time
from synth.words import counted

if TYPE_CHECKING:
    from synth.collective import Collective
    from synth.schedule.table import Schedule
    from synth.solvers.search.run import Progress
    from synth.topology.graph import Topology

_WIDTH_OF_A_PIPE = 10_000


def print_json(content: Mapping[str, object]) -> None:
    print(json.dumps(content, allow_nan=False))


def print_table(
    rows: Iterable[Sequence[object]], header: Sequence[str] = (), numbers: range = range(0)
) -> None:
    """Indented, aligned columns. Those in `numbers` align to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, show_header=bool(header), padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    for index, column in enumerate(table.columns):
        column.overflow = "fold"
        column.justify = "right" if index in numbers else "left"
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def heading(topology: Topology, collective: Collective) -> str:
    from synth.topology.groups import groups_of

    groups = groups_of(topology)
    several = f"{counted(groups.count, 'group')} of " if groups else ""
    root = "" if collective.root is None else f", root {collective.root}"
    return f"{collective.name} on {topology.name} ({several}{counted(topology.ranks, 'GPU')}{root})"


def print_heading_with_overhead(topology: Topology, collective: Collective) -> None:
    from synth.topology.transports import overheads_text

    print(f"{heading(topology, collective)}, modelled with {overheads_text(topology)}")


def subject(topology: Topology, collective: Collective) -> dict[str, object]:
    """The keys with which JSON says what its figures are about."""
    names = {"topology": topology.name, "collective": collective.name}
    return {**names, "ranks": collective.ranks, "root": collective.root}


def shape(schedule: Schedule) -> dict[str, int]:
    return {"chunks": schedule.chunks, "steps": schedule.steps, "slices": int(schedule.slices)}


def counts(by_plural: Mapping[str, int]) -> str:
    """As in "8 chunks, 1 step"."""
    return ", ".join(counted(count, plural[:-1]) for plural, count in by_plural.items())


def ratio(numerator: float, denominator: float) -> float | None:
    """None where there is nothing to compare, as on one GPU, where everything takes no time."""
    return numerator / denominator if denominator > 0 and math.isfinite(numerator) else None


def print_switch_caveat(topology: Topology, collective: Collective) -> None:
    from synth.topology.groups import physical

    literal = physical(topology).switches and not topology.kind.any()
    if literal and topology.ranks > 2 and not collective.on_paths:
        print("Switches only forward in this model; ones that reduce or multicast (NVLS, SHARP) can beat it.")


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, which asks for the best result so far. The second aborts."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt
        return

    def handle(*_: object) -> None:
        interrupt.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def progress_line() -> Iterator[Callable[[Progress], None] | None]:
    """A spinner on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console

    def show(progress: Progress) -> None:
        done, sizes, size, seconds, bound = progress
        place, found = f" ({done + 1} of {sizes})" if sizes > 1 else "", "searching"
        if math.isfinite(seconds):
            found = f"{format_time(seconds)}, {seconds / bound - 1:.1%} above the bound"
        status.update(f"{format_size(size)}{place}: {found}. Ctrl-C keeps the best so far.")

    with Console(stderr=True).status("Costing the baselines and the bound") as status:
        yield show
