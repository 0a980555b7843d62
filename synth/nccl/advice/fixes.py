"""Each change that may help: what it does to a `Setup`, and the lines and files that make it."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from synth.arrays import Ints, bucketed
from synth.nccl.advice.causes import Cause
from synth.nccl.advice.faults import SLOW, Fault, mended
from synth.nccl.advice.observed import Observed
from synth.nccl.advice.placement import Seating
from synth.nccl.advice.setup import FixedRings, Setup
from synth.nccl.channels import NoRingError
from synth.nccl.graph_file import bypassing, graph_files, obstacle
from synth.nccl.hosts import Ends, Folder, adapter_of, cables_of, exports, local_name, with_speeds
from synth.nccl.packing import at_least, busiest, packed, rail_seconds
from synth.nccl.prediction import widest
from synth.topology.graph import Topology
from synth.topology.routes import cut_off
from synth.words import counted, listed

NOTICEABLE = 1.02  # a smaller gain is no reason to change one more thing
_MOST_LEVELS = 3  # of slowness, up to which NICs or machines are left out
_MOST_REPAIRS = 4096  # ranks times places, up to which each is tried by itself
_MOST_NAMED = 8  # links to mend
_PLACE_IN_TORCHRUN = '--node-rank=$((${line%%:*} - 1)) --master-addr="$(head -n 1 "$hosts")"'
_OF_MEGATRON = {"tp", "cp", "ep", "dp", "pp"}
_FASTEST_SLOT = 64e9  # no way through the host helps where a faster link than this holds NCCL back
_PEER_SETTINGS = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_P2P_LEVEL": "NVL"}, {"NCCL_PXN_DISABLE": "1"}


@dataclass(frozen=True, eq=False)
class Fix:
    kind: str
    title: str
    apply: Callable[[Setup], Setup]
    lines: Sequence[str] = ()
    texts: Mapping[str, str] = field(default_factory=dict)  # by the name of the file
    notes: Sequence[str] = ()
    kept: float = 1.0  # the share of the GPUs that still work


def cure(cause: Cause) -> Fix:
    def apply(setup: Setup) -> Setup:
        others = tuple(one for one in setup.handicaps if one is not cause.handicap)
        return replace(setup, handicaps=others, rings=None)

    return Fix("environment", cause.cure, apply, cause.lines, notes=cause.notes)


def variables(setup: Setup) -> Fix | None:
    """NCCL is taken to choose the fastest algorithm that it may, so most gains come from allowing more."""
    setup, given = replace(setup, rings=None), dict(setup.env)
    env = {name: given[name] for name in setup.variables("").ignored if name in given}
    for name, value in given.items():
        if setup.with_env(env | {name: value}).seconds < setup.with_env(env).seconds * NOTICEABLE:
            env[name] = value
    cluster, tried = setup.site.cluster, [{"NCCL_COLLNET_ENABLE": "1"}] * setup.topology.traits.sharp
    by_host = (cluster.is_peer_link | cluster.is_kind("pcie", "socket")) & (cluster.delivered < _FASTEST_SLOT)
    if any(by_host[calls.busy.argmax()] for calls in setup.calls):
        tried += _PEER_SETTINGS
    for added in tried:
        if setup.with_env(env | added).seconds * NOTICEABLE < setup.with_env(env).seconds:
            env |= added
    lines = [f"unset {name}" for name in given if name not in env]
    lines += [f"export {name}={value}" for name, value in env.items() if given.get(name) != value]
    if not lines:
        return None
    title = listed(line.replace("export", "set") for line in lines)
    notes = ["SHARP needs NCCL's plugin for it, from HPC-X."] * ("export NCCL_COLLNET_ENABLE=1" in lines)
    return Fix("environment", title[0].upper() + title[1:], lambda one: one.with_env(env), lines, notes=notes)


def placing(seating: Seating, found: Setup, folder: Folder) -> Fix:
    before, layout = seating.setup, found.layout
    lines, texts, notes, parts = list[str](), dict[str, str](), list[str](), list[str]()
    if not np.array_equal(found.order, before.order):
        lines, texts = _launching(found.hosts, "-layout" * (layout.names != before.layout.names), folder)
        parts.append("reorder the hosts")
        now, then = seating.crossings(), Seating(found).crossings()
        notes += [f"A ring through all hosts then crosses the spine {then} times, not {now}."] * (then < now)
    if is_reordered := layout.names != before.layout.names:
        parts.append(f"order the dimensions {', '.join(layout.names)}, from the innermost")
        mesh = f"{tuple(layout.shape[::-1])}, mesh_dim_names={tuple(layout.names[::-1])}".replace("'", '"')
        lines.append(f'init_device_mesh("cuda", {mesh})  # PyTorch')
        if _OF_MEGATRON.issuperset(layout.names):
            lines.append(f'initialize_model_parallel(..., order="{"-".join(layout.names)}")  # Megatron')
        groups = {dimension.name: layout.members(dimension).tolist() for dimension in layout.dimensions}
        texts["layout.json"] = json.dumps({"order": layout.names, "groups": groups}) + "\n"
    return Fix(
        "layout" if is_reordered else "host-order",
        " and ".join(parts).capitalize(),
        lambda one: replace(one, layout=layout, order=found.order),
        lines,
        texts,
        notes,
    )


def _launching(hosts: Sequence[str], suffix: str, folder: Folder) -> tuple[list[str], dict[str, str]]:
    """`hosts` has one for each rank. Slurm and Open MPI take that list, and torchrun a host's place."""
    lists = {f"hosts{suffix}.txt": dict.fromkeys(hosts), f"ranks{suffix}.txt": hosts}
    each_once, per_rank = map(folder.word, lists)
    lines = [
        f"SLURM_HOSTFILE={per_rank} srun --distribution=arbitrary --ntasks={len(hosts)} COMMAND",
        f"mpirun --hostfile {per_rank} --map-by seq -np {len(hosts)} COMMAND",
        f'hosts={each_once}; line=$(grep -nxF -e "$(hostname)" -e "$(hostname -s)" "$hosts")',
        f"torchrun --nnodes={len(set(hosts))} {_PLACE_IN_TORCHRUN} SCRIPT",
    ]
    return lines, {name: "".join(f"{host}\n" for host in own) for name, own in lists.items()}


def why_no_graph_file(setup: Setup, run: Observed | None) -> str | None:
    if run and any(len(said.local_ranks) > 1 for said in run.log.hosts.values()):
        return (
            "it would apply to every communicator, and the log shows some that hold only a part of a machine"
        )
    return next(filter(None, (obstacle(setup.topology, calls.groups) for calls in setup.calls)), None)


def graph_file(setup: Setup, run: Observed | None, has_faults: bool, folder: Folder) -> Iterator[Fix]:
    on_rings = [calls for calls in setup.calls if calls.each.algorithm != "SendRecv"]
    if not on_rings or why_no_graph_file(setup, run):
        return
    calls = max(setup.calls, key=lambda one: (len(one.groups[0].nodes) > 1, one in on_rings, one.seconds))
    enough = busiest(calls.groups) / NOTICEABLE
    try:
        if at_least(calls.groups) >= enough or busiest(groups := packed(calls.groups)) >= enough:
            return
    except NoRingError:
        return
    env, rings, count = (
        bypassing(groups, setup.variables("allreduce")),
        FixedRings.of(groups, True),
        groups[0].count,
    )
    texts, lines, notes = graph_files(setup.topology, groups, folder, env, run.nic_numbers if run else {})
    if count > calls.groups[0].count:
        notes.append(f"Its kernels then take {2 * count} multiprocessors from computation.")
    if not (has_faults or setup.rings):
        notes.append("NCCL's own rings are only predicted here; a log of a run would confirm the gain.")

    def apply(one: Setup) -> Setup:
        return replace(one, env={**one.env, **env}, rings=rings)

    yield Fix(
        "graph-file",
        f"Give NCCL {count} rings that are weighted to suit the links",
        apply,
        lines,
        texts,
        notes,
    )


def without_nics(setup: Setup, run: Observed | None, folder: Folder) -> Iterator[Fix]:
    """A slow rail on every host, which keeps the hosts alike; or a slow NIC only where it is."""
    calls = max(setup.calls, key=lambda one: (len(widest(one.groups).nodes) > 1, one.seconds))
    site, topology = setup.site, setup.topology
    if topology.is_kind("efa", "slingshot", "tcp").any():
        return
    hosts, names = set(setup.hosts), site.cluster.devices
    cables = {host: own for host, own in cables_of(topology).items() if host in hosts and own}
    share = {cable: speed / max(own.values()) for own in cables.values() for cable, speed in own.items()}
    rail_of = {
        (names[near], names[far]): rail
        for group in calls.groups
        for node in group.nodes
        for (near, far), rail in zip(node.nics, site.rails_of(node), strict=True)
    }
    speed = {cable: rate for own in cables.values() for cable, rate in own.items() if cable in rail_of}
    seconds = rail_seconds(calls.groups)
    for cable, rate in speed.items():
        seconds[rail_of[cable]] = max(seconds.get(rail_of[cable], 0), 1 / rate)
    by_rail = {cable: min(seconds.values()) / seconds[rail_of[cable]] for cable in speed}
    adapters = {cable: nic for own in run.cables.values() for nic, cable in own.items()} if run else {}
    for shares in by_rail, share:
        for level in _levels(shares):
            out = {cable: 0.0 for cable, own in shares.items() if own <= level}
            if cut_off(with_speeds(topology, out)) is None:
                yield _leaving_out(topology, cables, out, adapters, folder)


def _levels(shares: Mapping[Ends, float] | Mapping[str, float]) -> list[float]:
    slow = sorted({share for share in shares.values() if share < SLOW})
    return slow if len(slow) <= _MOST_LEVELS else [slow[0], slow[len(slow) // 2], slow[-1]]


def _leaving_out(
    topology: Topology,
    cables: Mapping[str, Mapping[Ends, float]],
    out: Mapping[Ends, float],
    logged: Mapping[Ends, str],
    folder: Folder,
) -> Fix:
    """A list of the good NICs also keeps those for storage out. Without names, the shell asks for them."""
    known = {local_name(cable[0]): nic for cable, nic in logged.items()}
    env, unknown, shown = dict[str, dict[str, str]](), dict[str, None](), dict[str, None]()
    for host, own in cables.items():
        name = {
            cable: logged.get(cable) or adapter_of(topology, cable) or known.get(local_name(cable[0]))
            for cable in own
        }
        bad = [cable for cable in own if cable in out]
        env[host] = {}
        shown |= dict.fromkeys(name[cable] or f"the NIC of {local_name(cable[0])}" for cable in bad)
        if bad and all(name.values()):
            good = ",".join(dict.fromkeys(str(name[cable]) for cable in own if cable not in out))
            env[host]["NCCL_IB_HCA"] = shlex.quote(f"={good}")
        elif bad:
            asked = [f"NIC_OF_{re.sub('[^A-Z0-9]', '_', local_name(near).upper())}" for near, _ in bad]
            env[host]["NCCL_IB_HCA"] = '"^=' + ",".join(f"${{{one}:?}}" for one in asked) + '"'
            unknown |= dict.fromkeys(asked)
    lines, texts = exports(env, "without-nics.sh", folder)
    hosts = [host for host, own in env.items() if own]
    title = f"Leave out {listed(shown, 3)} on {'every host' if len(hosts) == len(env) else listed(hosts, 3)}"
    notes = [f"First export {listed(unknown)} as the name that `nvidia-smi topo -m` shows, such as mlx5_4."]
    without = with_speeds(topology, out)
    return Fix(
        "environment",
        title,
        lambda one: replace(one, topology=without, rings=None),
        lines,
        texts,
        notes * bool(unknown),
    )


def drain(setup: Setup, faults: Sequence[Fault], as_given: Ints, folder: Folder) -> Iterator[Fix]:
    """Of the hosts with a fault, or with less network than the others. `as_given` is the job's order."""
    hosts = setup.hosts
    totals = {host: sum(own.values()) for host, own in cables_of(setup.topology).items()}
    usual = float(np.median([totals.get(host, 0) for host in set(hosts)]))
    shares = {host: totals.get(host, 0) / usual if usual else 1.0 for host in hosts}
    for fault in faults:
        if fault.host in shares:
            shares[fault.host] = min(shares[fault.host], fault.share)
    for level in _levels(shares):
        left = setup.order[[shares[host] > level for host in hosts]]
        if (layout := setup.layout.within(len(left))) and 2 * layout.grid.size > len(hosts):
            orders = as_given[np.isin(as_given, left)], left
            kept, moved = (replace(setup, layout=layout, order=one[: layout.grid.size]) for one in orders)
            reorders = moved.seconds * NOTICEABLE < kept.seconds
            out = [host for host, share in shares.items() if share <= level]
            yield _running_without(out, moved if reorders else kept, len(hosts), reorders, folder)


def _running_without(
    hosts: Sequence[str], drained: Setup, gpus: int, is_reordered: bool, folder: Folder
) -> Fix:
    ranks, dimensions = len(drained.order), drained.layout.dimensions
    sizes = ",".join(f"{one.name}={one.degree}" for one in dimensions)
    shape = f", as {sizes} from the innermost" * (len(dimensions) > 1)
    lines, texts = _launching(drained.hosts, "-drained", folder) if is_reordered else ([], {})
    return Fix(
        "drain",
        f"Run without {listed(hosts, 3)}" + ", and reorder the others" * is_reordered,
        lambda one: replace(one, order=drained.order, layout=drained.layout, rings=None),
        lines or [f"sbatch --exclude={shlex.quote(','.join(hosts))} SCRIPT"],
        texts,
        [f"That leaves {ranks} of {gpus} GPUs{shape}. The speed-up counts that loss."],
        kept=ranks / gpus,
    )


def repair(setup: Setup, faults: Sequence[Fault], before: Sequence[Topology]) -> Iterator[Fix]:
    """Of those that matter, where they are few enough to try each."""

    def with_mended(places: Sequence[list[Fault]]) -> Setup:
        topology = mended(setup.topology, [fault for place in places for fault in place], before)
        return replace(setup, topology=topology, rings=None)

    places = list(bucketed(faults, lambda fault: fault.host or fault).values())
    if not places:
        return
    best = with_mended(places)
    if 1 < len(places) <= _MOST_REPAIRS // max(256, len(setup.order)):
        enough = best.seconds * NOTICEABLE
        for place in places[::-1]:
            fewer = [other for other in places if other is not place]
            if fewer and (tried := with_mended(fewer)).seconds < enough:
                places, best = fewer, tried
    needed = [str(fault) for place in places for fault in place]
    notes = [f"{text[0].upper()}{text[1:]}." for text in needed[:_MOST_NAMED]]
    notes += [f"There are {len(needed) - _MOST_NAMED} more."] * (len(needed) > _MOST_NAMED)
    title = f"Mend {counted(len(needed), 'link')}"
    yield Fix("repair", title, lambda one: replace(one, topology=best.topology, rings=None), notes=notes)
