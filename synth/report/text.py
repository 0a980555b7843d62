"""What a report says, as plain text. The terminal, Markdown and HTML only lay it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, get_args

from synth.arrays import bucketed
from synth.bench.results import NCCL_TESTS, Figures, Row, Run
from synth.report.gate import Comparison, Observation, TimeChange, Verdict
from synth.report.inputs import Subject
from synth.units import format_bandwidth, format_size, format_time

_MOST_SIZES_NAMED = 4


class Column(NamedTuple):
    """`kind` is "measured", "emulated", "modelled" or "predicted" over a column of figures, or empty."""

    kind: str
    title: str
    cells: list[str]

    @property
    def heading(self) -> str:
        return f"{self.kind} {self.title}".strip()


class Highlight(NamedTuple):
    figure: str
    meaning: str


def size_text(size: int) -> str:
    """Exact where that is short."""
    exact, power = format_size(size), min((size.bit_length() - 1) // 10, 4)
    return exact if exact.index(" ") <= 4 else f"{size / 1024**power:.4g} {' KMGT'[power]}iB"


def time_text(microseconds: float | None) -> str:
    return "" if microseconds is None else format_time(microseconds / 1e6)


def bus_text(bus: float) -> str:
    decimals = 1 if bus >= 100 else 2 if bus >= 1 else 3
    return f"{bus:.{decimals}f}" if bus >= 0.001 else "<0.001"


def share_text(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}" if share >= 0.001 else "<0.1%"


def ours(run: Run) -> str:
    return "NCCL" if run.backend == NCCL_TESTS else "schedule"


def ring_name(*rows: Row) -> str:
    """What an emulated run is compared with."""
    methods = ", ".join(sorted({row.ring_method or "" for row in rows}))
    return "best ring" if methods == "ring" else f"best baseline ({methods})"


def peak(run: Run) -> Row | None:
    return max((row for row in run.rows if row.time), key=lambda row: row.size / row.time, default=None)


def highlights(run: Run) -> list[Highlight]:
    if (best := peak(run)) is None:
        return []
    at, bus = f"at {size_text(best.size)}", format_bandwidth(run.bus(best.size, best.time) * 1e9)
    what = f"peak bus bandwidth, {run.origin}" if best.stretch else f"{run.kind} peak bus bandwidth"
    found = [Highlight(bus, f"{what}, {at}")]
    if best.share:
        ceiling = format_bandwidth(run.bus(best.size, best.ceiling_us) * 1e9)
        found.append(Highlight(share_text(best.share), f"of the modelled {run.ceiling} of {ceiling}, {at}"))
    if best.native:
        speedup = f"{best.native.time / best.time:.2f}x"
        found.append(Highlight(speedup, f"as fast as {run.native}'s own, both measured, {at}"))
    if best.ring:
        speedup = f"{best.ring.time / best.time:.2f}x"
        found.append(Highlight(speedup, f"as fast as the {ring_name(best)}, both {run.origin}, {at}"))
    gains = [(row.baseline_us / row.time, row) for row in run.rows if row.baseline_us and row.time]
    if gains and run.kind == "modelled":
        gain, row = max(gains, key=lambda pair: pair[0])
        meaning = (
            f"the largest modelled speed-up over the best baseline ({row.baseline}), at {size_text(row.size)}"
        )
        found.append(Highlight(f"{gain:.2f}x", meaning))
    return found


def alerts(run: Run) -> list[str]:
    found = []
    if wrong := [row.size for row in run.rows if not row.right]:
        found.append(f"The results were wrong at {_listed(wrong)}.")
    elif not run.right:
        found.append("The results were wrong, as the log says at its end.")
    if above := [row.size for row in run.rows if row.above_ceiling]:
        causes = "the topology is wrong, or does not say that its switches reduce (gpu for NVLS, sharp=on)"
        if run.kind == "emulated":
            causes = "the emulation is faulty"
        elif run.backend != NCCL_TESTS:
            on_gpus = run.placement and not run.placement.get("shared")
            causes += ", in bandwidth or latency" if on_gpus else ""
            causes = causes if on_gpus else "the ranks did not use the links that the topology describes"
        found.append(f"Measured above the {run.ceiling} at {_listed(above)}: {causes}.")
    return found


def choice(times: Sequence[tuple[int, float, float, float]]) -> list[str]:
    """Ours or stock NCCL? Each entry has a size, our time, NCCL's, and the usual error of that prediction."""
    behind = [size for size, ours, stock, _ in times if stock < ours]
    close = [size for size, ours, stock, error in times if ours <= stock < ours * (1 + error)]
    ahead = [size for size, *_ in times if size not in behind and size not in close]
    sentences = (
        (behind, "Stock NCCL is the better choice at {}: it is predicted to be faster."),
        (close, "At {}, the gain over stock NCCL is within the error of its prediction."),
        (ahead, "The schedule is predicted to beat stock NCCL at {}."),
    )
    return [sentence.format(_listed(sizes)) for sizes, sentence in sentences if sizes]


def findings(run: Run) -> list[str]:
    """The verdict on a measured run; for a modelled one, how it stands against stock NCCL."""
    if run.kind == "modelled":
        return choice(
            [
                (row.size, row.time, row.nccl_us, row.nccl_error.median)
                for row in run.rows
                if row.nccl_us and row.nccl_error
            ]
        )
    if run.verdict not in ("normal", "slow"):
        return [f"Verdict: {run.verdict}."] * bool(run.verdict)
    last, slow = run.rows[-1], [row.size for row in run.rows if run.is_slow(row)]
    ratio = last.time / (run.expected_us(last) or last.time)
    found = [
        f"Verdict: {run.verdict}. At {size_text(last.size)} it took {ratio:.2f} times the expected time."
    ]
    if slow:
        found.append(f"Slower than nine in ten healthy machines at {_listed(slow)}.")
    if run.verdict == "slow" and run.backend == NCCL_TESTS and "NVLS" in (last.nccl_algorithm or ""):
        found.append("That expects NVLS. If it is off on purpose, say so with --env NCCL_NVLS_ENABLE=0.")
    return found


def changes_of(run: Run, comparison: Comparison | None) -> dict[int, list[TimeChange]]:
    """By size, the way out of place first."""
    own = [change for change in comparison.changes if change.new.run is run] if comparison else []
    return bucketed(own, lambda change: change.new.row.size)


def size_table(run: Run, comparison: Comparison | None) -> list[Column]:
    rows, changes = run.rows, changes_of(run, comparison)

    def column(kind: str, title: str, cell: Callable[[Row], str | None]) -> Column:
        return Column(kind, title, [cell(row) or "" for row in rows])

    def bus(row: Row, time: float | None) -> str:
        return bus_text(run.bus(row.size, time)) if time else ""

    def beside(row: Row, figures: Figures | None) -> str:
        return bus(row, figures.time) if figures else ""

    def ratio(time: float, other: float | None) -> str:
        return f"{time / other:.2f}" if other else ""

    def interval(row: Row) -> str:
        if not row.measured or len(row.measured.samples) == 1:
            return ""
        low, high = (end / row.time - 1 for end in row.measured.interval)
        return f"{low:+.1%} to {high:+.1%}"

    def change(row: Row) -> str:
        worst = max(
            changes.get(row.size, []), key=lambda one: (one.verdict == "regression", one.slower), default=None
        )
        return "" if worst is None else f"{_percent(worst.slower)} {worst.verdict}".removesuffix(" unchanged")

    levels = [row.measured.confidence for row in rows if row.measured and row.measured.confidence]
    measured, ring = run.kind != "modelled", ring_name(*rows)
    columns = [
        column("", "size", lambda row: size_text(row.size)),
        column(run.kind, "time", lambda row: time_text(row.time)),
        column(run.kind, f"{int(100 * min(levels, default=0))}% interval", interval),
        column(run.kind, "bus GB/s", lambda row: bus(row, row.time)),
        column(run.kind, "in place GB/s", lambda row: beside(row, row.out_of_place and row.in_place)),
        column("measured", f"{run.native}'s own GB/s", lambda row: beside(row, row.native)),
        column("predicted", "NCCL time", lambda row: time_text(row.nccl_us)),
        column(
            "",
            "time over expected",
            lambda row: ratio(row.time, run.expected_us(row)) + " slow" * run.is_slow(row),
        ),
        column("modelled", "time", lambda row: time_text(row.modelled_us) * measured),
        column("", "time over modelled", lambda row: ratio(row.time, row.modelled_us) * bool(row.ring)),
        column("", "stretch", lambda row: str(row.stretch or "")),
        column(run.kind, ring, lambda row: time_text(row.ring.time) if row.ring else ""),
        column("modelled", ring, lambda row: time_text(row.ring_modelled_us)),
        column(run.kind, "speed-up", lambda row: f"{ratio(row.ring.time, row.time)}x" if row.ring else ""),
        column("modelled", "best baseline GB/s", lambda row: bus(row, row.baseline_us) * (not measured)),
        column("modelled", f"{run.ceiling} GB/s", lambda row: bus(row, row.ceiling_us)),
        column("", f"share of {run.ceiling}", lambda row: share_text(row.share) + " (!)" * row.above_ceiling),
        column("", "change in time", change),
    ]
    return [each for each in columns if any(each.cells)]


def overview(subjects: Sequence[Subject], comparison: Comparison | None) -> list[Column]:
    def row(subject: Subject) -> list[str]:
        run = subject.run
        best, above = peak(run), any(each.above_ceiling for each in run.rows)
        verdicts = {change.verdict for changes in changes_of(run, comparison).values() for change in changes}
        return [
            run.title,
            subject.source,
            run.origin + f" ({run.backend})" * bool(run.backend),
            bus_text(run.bus(best.size, best.time)) if best else "",
            share_text(best.share) + " (!)" * above if best else "",
            run.verdict or "",
            min(verdicts, key=get_args(Verdict).index, default="not compared") if comparison else "",
        ]

    titles = [
        "run",
        "file",
        "figures",
        "peak bus GB/s",
        "share of bound or limit",
        "verdict",
        "against the baseline",
    ]
    return _columns(titles, list(map(row, subjects)))


def verdict(comparison: Comparison) -> str:
    count, regressions = len(comparison.changes), len(comparison.judged("regression"))
    beyond = f"more than {comparison.threshold * 100:g}% slower than the baseline"
    beyond += ", beyond the noise" * any(
        change.new.samples and not change.noise_unknown for change in comparison.changes
    )
    if comparison.wrong:
        return f"Failed: the results of {comparison.wrong[0].title} are wrong."
    if not count:
        return "Nothing was compared: no time in these results has a counterpart in the baseline."
    if regressions:
        share = f"{regressions} of {count} times" if count > 1 else "the time"
        return f"Failed: {share} {'is' if regressions == 1 else 'are'} {beyond}."
    apart = f" Another {len(comparison.gaps)} could not be compared." * bool(comparison.gaps)
    none = f"none of {count} times is" if count > 1 else "the time is not"
    return f"Passed: {none} {beyond}.{apart}"


def cautions(comparison: Comparison) -> list[str]:
    """What the verdict does not cover."""
    alike = bucketed(comparison.gaps, lambda gap: (gap.kind, gap.observation.run.title, gap.reason))
    found = [
        f"{kind.capitalize()}: {title} at {_listed(gap.observation.row.size for gap in gaps)}: {reason}."
        for (kind, title, reason), gaps in alike.items()
    ]
    if noisy := len(comparison.judged("within noise")):
        found.append(
            f"{noisy} over the threshold, but within the noise; more --samples on both sides would tell."
        )
    if single := sum(change.noise_unknown for change in comparison.changes):
        found.append(f"{single} judged by the threshold alone, since one sample shows no noise.")
    return found


def change_table(comparison: Comparison) -> list[Column]:
    """The times that moved by more than the threshold: regressions first, and the worst of them first."""
    moved = [change for change in comparison.changes if change.verdict != "unchanged"]
    moved.sort(key=lambda change: (change.verdict != "regression", -change.slower))

    def how(observation: Observation) -> str:
        return f"{observation.run.origin} {observation.way}" if observation.samples else observation.way

    cells = [
        (
            change.new.run.title,
            size_text(change.new.row.size),
            how(change.new),
            time_text(change.old.time),
            time_text(change.new.time),
            f"{_percent(change.slower)} {change.verdict}",
        )
        for change in moved
    ]
    return _columns(["run", "size", "figures", "before", "now", "change in time"], cells)


def circumstances(run: Run, source: str) -> dict[str, str]:
    calls = sorted({f"{row.type}, {row.redop}".removesuffix(", none") for row in run.rows if row.type})
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    facts = {"file": source, "backend": run.backend, "data": "; ".join(calls), "hardware": run.hardware}
    return {
        name: value for name, value in (facts | {"versions": versions} | run.environment).items() if value
    }


def _columns(titles: list[str], rows: Sequence[Sequence[str]]) -> list[Column]:
    columns = (Column("", title, [row[at] for row in rows]) for at, title in enumerate(titles))
    return [column for column in columns if any(column.cells)]


def _listed(sizes: Iterable[int]) -> str:
    names = [size_text(size) for size in sorted(set(sizes))]
    many = len(names) > _MOST_SIZES_NAMED
    return f"{len(names)} sizes from {names[0]} to {names[-1]}" if many else ", ".join(names)


def _percent(change: float) -> str:
    return f"{round(change, 3) + 0.0:+.1%}"  # adding zero turns -0.0 into 0.0
