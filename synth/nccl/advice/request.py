"""`advise`: read the topology, the layout and the logs, and put together what follows from them."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from synth.arrays import Ints, bucketed
from synth.collective import Collective
from synth.documents import STARTS_AS_JSON, Document
from synth.errors import GuessWarning, InputError, diverting_guesses, prefixed
from synth.files import PathLike, check_output, read_text
from synth.nccl.advice.causes import Cause, in_rings, in_transports
from synth.nccl.advice.faults import faults_of
from synth.nccl.advice.findings import Advice, MeasuredCall, bottleneck_of, links_of, times_of
from synth.nccl.advice.layout import Dimension, Layout, LayoutSource, read_layout
from synth.nccl.advice.observed import Observed, renamed
from synth.nccl.advice.remedies import WORTH_IT, Adviser, Remedy
from synth.nccl.advice.setup import FixedRings, Handicap, Setup
from synth.nccl.environment import Variables
from synth.nccl.hosts import Folder, with_speeds
from synth.nccl.identify import identify, is_divided
from synth.nccl.info import InfoLog, Member, is_info, read_info
from synth.nccl.logs import Line, Log, is_saved, read_log, read_saved
from synth.topology.flat import FlatTopology
from synth.topology.graph import Topology, keeping
from synth.topology.groups import groups_of
from synth.topology.load import shaped, source_and_changes
from synth.topology.template.cluster import CabledCluster
from synth.units import check_seconds, format_time, positive_size
from synth.words import listed

COLLECTIVE, SIZE = "allreduce", 1 << 30
_MOST_LOG_BYTES = 256 << 20
_FOLDER = "advice"  # for the lines, when nothing is written
# A log shows what these did, and that counts in their place.
_SEEN_IN_CONNECTIONS = "NCCL_IB_HCA", "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"


@dataclass
class _Logs:
    source: str = ""
    info: InfoLog = field(default_factory=InfoLog)
    tests: dict[str, Log] = field(default_factory=dict)


class _Timed(NamedTuple):
    """The largest row of a test."""

    source: str
    collective: str
    line: Line


def advise(
    topology: Topology | PathLike,
    logs: PathLike | Iterable[PathLike] = (),
    *,
    collective: str | None = None,
    size: float | str | None = None,
    layout: LayoutSource | None = None,
    env: Mapping[str, object] | None = None,
    output: PathLike | None = None,
    silent: bool = False,
    time_limit: float | None = None,
    **shaping: Any,
) -> Advice:
    """What stock NCCL gets, what holds it back, and the remedies that would gain at least 5%, best first.

    `logs` are of one run, from nccl-tests or NCCL_DEBUG=INFO. The call is by default the largest that they
    time, or else an allreduce of 1 GiB. `layout` is text such as "tp=8,dp=16", a file, or its data. `env` has
    NCCL's variables. The remedies' files go into the folder `output`. With `silent`, slow links report their
    full speed to NCCL. `time_limit` is the seconds for a schedule of ours; at 0 none is tried. `shaping` has
    the keywords of `load_topology`.

    >>> slow = [{"slow_link": ["node1/gpu2", "fabric"], "to": "50%"}]
    >>> found = advise("dgx-h100", collective="allgather", time_limit=0, nodes=4, changes=slow)
    >>> [(remedy.kind, round(remedy.speedup, 1)) for remedy in found.remedies[:3]]
    [('repair', 1.9), ('graph-file', 1.8), ('environment', 1.7)]
    """
    if time_limit not in (None, 0):
        check_seconds("`time_limit`", time_limit)
    if layout is not None and shaping.get("groups") is not None:
        raise InputError("`layout` and `groups` both divide the ranks; keep one")
    folder = Folder(Path(_FOLDER)) if output is None else Folder.at(output)
    chosen = None if size is None else positive_size("`size`", size)
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    read = _read_logs(paths, topology)
    job, before = _load(topology, read.info, shaping)
    groups, run, causes = groups_of(job), None, list[Cause]()
    job = groups.job if groups else job
    order: Ints = np.arange(job.ranks)
    given = {str(name).strip(): str(value) for name, value in (env or {}).items()}
    if read.source:
        run = Observed.on(read.source, read.info, job, bool(groups) or layout is not None)
        causes, order = in_transports(run), order if run.order is None else run.order
        before = [run.topology, *(renamed(earlier, run.renaming) for earlier in before)]
        job = with_speeds(
            run.topology, {cable: rate for cause in causes for cable, rate in cause.broken.items()}
        )
        given = _logged_variables(read) | given
    if (groups.size if groups else len(order)) < 2:
        raise InputError(
            f"{'each group of ' * bool(groups)}{job.name} has one GPU, so nothing is sent; give more"
        )

    timed = list(_timed(read, job, order[groups.members[0]] if groups else order, collective))
    if layout is None:
        dimensions = _one_call(timed, collective, chosen, groups.members if groups else None, len(order))
    else:
        dimensions = read_layout(layout, len(order), collective, chosen)
    faults, handicaps = faults_of(job, before), tuple(cause.handicap for cause in causes if cause.handicap)
    unseen = Handicap(reported={one.healthy[:2]: one.healthy.bandwidth for one in faults if one.bandwidth})
    # The log has the speeds that NCCL was told.
    silent |= any(said.speeds for said in read.info.hosts.values()) and not any(one.broken for one in causes)
    setup = Setup(job, dimensions, order, given, (*handicaps, unseen) if silent else handicaps)
    times_of(setup)  # raises if NCCL cannot run at all
    notes = [note for log in read.tests.values() for note in log.notes]
    if run and run.renaming and (faults or not all(re.fullmatch(r"node\d+", name) for name in run.renaming)):
        pairs = listed((f"{name} as {host}" for name, host in run.renaming.items()), 3)
        notes.append(
            f"The topology's hosts have other names than the log's; took them in rank order: {pairs}."
        )
    if run:
        setup, causes = _with_logged_rings(setup, run, causes, notes), causes + in_rings(run, setup)
    is_open = unseen.reported and not (silent or setup.rings or any(cause.broken for cause in causes))
    if (
        is_open
        and (blind := replace(setup, handicaps=(*handicaps, unseen)).seconds) > WORTH_IT * setup.seconds
    ):
        notes.append(
            "NCCL is taken to see the slow links. If they report their full speed, it takes "
            f"{format_time(blind)}; add `silent` for that case."
        )

    adviser = Adviser(setup, causes, run, folder)
    remedies = adviser.remedies(faults, before, time_limit)
    if output is not None:
        remedies = _written(remedies, folder, [topology, layout, *paths])
    if ignored := [name for name in setup.variables("").ignored if name in (env or {})]:
        notes.append(f"These had no part in the prediction: {', '.join(map(ascii, ignored))}.")
    longest = max(setup.calls, key=lambda calls: calls.seconds)
    links = links_of(longest)
    return Advice(
        topology=job,
        ranks=len(order),
        seconds=setup.seconds,
        dimensions=times_of(setup),
        bottleneck=bottleneck_of(longest, links),
        links=links,
        causes=causes,
        measurements=[_measurement(setup, bool(groups), *one) for one in timed],
        transports=dict(Counter(one.way for one in read.info.connections)),
        rings=read.info.rings,
        on_logged_rings=setup.rings is not None,
        remedies=remedies,
        advised=times_of(adviser.placed),
        advised_seconds=adviser.placed.seconds,
        notes=notes + adviser.notes,
    )


def _one_call(
    timed: list[_Timed], collective: str | None, size: int | None, groups: Ints | None, ranks: int
) -> Layout:
    degree = ranks if groups is None else groups.shape[1]
    largest = max(timed, key=lambda one: one.line.size, default=None)
    name = Collective.named(collective or (largest.collective if largest else COLLECTIVE), degree).name
    return Layout(
        (Dimension(name, degree, name, size or (largest.line.size if largest else SIZE)),), listed=groups
    )


def _written(remedies: list[Remedy], folder: Folder, inputs: list[object]) -> list[Remedy]:
    texts = {name: text for remedy in remedies for name, text in remedy.texts.items()}
    for name in texts if folder.path.is_dir() else ():
        check_output(folder.path / name, inputs)
    folder.write(texts)
    return [replace(one, files=tuple(folder.path / name for name in one.texts)) for one in remedies]


def _read_logs(paths: list[PathLike], topology: Topology | PathLike) -> _Logs:
    """A log that serves as the topology is read as a log too."""
    read, texts = _Logs(), {}
    is_file = isinstance(topology, str | os.PathLike) and os.path.isfile(topology)
    if is_file and is_info(text := read_text(str(topology), _MOST_LOG_BYTES)):
        texts[str(topology)] = text
    texts |= {os.fspath(path): read_text(path, _MOST_LOG_BYTES) for path in paths}
    for source, text in texts.items():
        document = Document.parse(source, text) if STARTS_AS_JSON.match(text) else None
        log = read_saved(document) if document and is_saved(document) else read_log(source, text)
        if log.lines or log.hosts:
            read.tests[source] = log
        elif not is_info(text):
            raise InputError(
                f"{source}: it has no line of NCCL_DEBUG=INFO and no row of nccl-tests; give such a log"
            )
    if texts:
        read.source = ", ".join(list(texts)[:3] + ["..."] * (len(texts) > 3))
        info = read.info = read_info(read.source, "\n".join(filter(is_info, texts.values())))
        hosts = max((log.hosts for log in read.tests.values()), key=len, default={})
        if hosts and max(hosts) + 1 == len(hosts) >= info.ranks:
            known = info.members if info.ranks == len(hosts) else {}
            info.members = {rank: Member(host, None) for rank, host in hosts.items()} | {
                rank: member for rank, member in known.items() if member.host
            }
            info.ranks, info.nodes = len(hosts), len(set(hosts.values()))
    return read


def _load(
    topology: Topology | PathLike, log: InfoLog, shaping: dict[str, Any]
) -> tuple[Topology, list[Topology]]:
    """With the same ahead of any changes. Of one machine or a whole fabric, it takes the log's hosts."""
    if unknown := shaping.keys() - {"nodes", "gpus", "groups", "changes", "assume", "machine", "hosts"}:
        raise InputError(
            f"{min(unknown)}: there is no such argument; see `synth.advise` and `synth.load_topology`"
        )
    if isinstance(topology, Topology):
        if shaping:
            raise InputError(
                f"{min(shaping)} shapes a file or a catalog name; give it to `synth.load_topology`"
            )
        return topology, []
    nodes, gpus = shaping.get("nodes"), shaping.get("gpus")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*repeat it with --nodes", GuessWarning)
        source, changes = source_and_changes(
            topology, shaping.get("changes") or (), *map(shaping.get, ("assume", "machine", "hosts"))
        )
    content, hosts = source.content, dict.fromkeys(one.host for _, one in sorted(log.members.items()))
    if isinstance(content, FlatTopology) and content.uplinks and len(content.machines) < 2 and log.nodes > 1:
        nodes = log.nodes if nodes is None else nodes
    has_all = 0 < len(hosts) == log.nodes
    if (
        isinstance(content, CabledCluster)
        and has_all
        and content.hosts is None
        and hosts.keys() <= content.fabric.hosts.keys()
    ):
        source = replace(source, content=(content := replace(content, hosts=",".join(hosts))))
    job, before = shaped(source, nodes, gpus, changes, shaping.get("groups")), []
    if not isinstance(content, FlatTopology) and content.changes:
        source = replace(source, content=replace(content, changes=()))
    if changes or source.content is not content:
        with suppress(InputError), diverting_guesses(lambda _: None):
            before = [shaped(source, nodes)]
    return job, before


def _logged_variables(read: _Logs) -> dict[str, str]:
    logged = {name: value for name, value in read.info.variables.items() if name not in _SEEN_IN_CONNECTIONS}
    with prefixed(f"{read.source}: "):
        ignored = Variables.of(logged, "").ignored
    return {name: value for name, value in logged.items() if name not in ignored}


def _timed(read: _Logs, job: Topology, gpus: Iterable[int], asked: str | None) -> Iterator[_Timed]:
    group = keeping(job, [job.gpus[gpu] for gpu in gpus]) if read.tests else job
    for source, log in read.tests.items():
        rows = (line for line in log.lines if line.size)
        tests = bucketed(
            rows, lambda line: (line.program, line.ranks, line.type, line.redop, line.root, is_divided(line))
        )
        for lines in tests.values():
            try:
                found = identify(source, lines, group, None)
            except InputError:
                if not asked:
                    raise
                found = identify(source, lines, group, Collective.named(asked, group.ranks).name)
            yield _Timed(source, found.name, max(lines, key=lambda line: line.size))


def _with_logged_rings(setup: Setup, run: Observed, causes: list[Cause], notes: list[str]) -> Setup:
    is_whole = any(dimension.degree == len(setup.order) for dimension in setup.layout.dimensions)
    if not is_whole or any(cause.name == "sockets" for cause in causes):
        return setup
    if channels := run.channels(setup.channels(setup.order)):
        logged = replace(setup, rings=FixedRings.of([channels], False))
        if np.isfinite(logged.seconds):
            return logged
    if run.log.rings:
        notes.append("The logged rings do not fit the topology, so those of NCCL's search are predicted.")
    elif run.log.hosts or run.log.connections:
        notes.append("The log does not show all rings; NCCL_DEBUG_SUBSYS=INIT,GRAPH,ENV on every rank does.")
    return setup


def _measurement(setup: Setup, in_groups: bool, source: str, name: str, line: Line) -> MeasuredCall:
    degree = setup.layout.dimensions[0].degree if in_groups else len(setup.order)
    layout = Layout((Dimension(name, degree, name, line.size),), listed=setup.layout.listed)
    seconds = min(float(half.time) for half in (line.out_of_place, line.in_place) if half) / 1e6
    return MeasuredCall(source, name, line.size, seconds, replace(setup, layout=layout).calls[0].each)
