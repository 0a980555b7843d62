"""Which GPU of a topology each rank is on, and fitting schedules to that order.

A rank's host says which machine it is on, and PCI order which GPU there, unless the NVLinks say otherwise.
"""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from synth.arrays import Floats, bucketed
from synth.collective import Collective
from synth.errors import GuessWarning, SynthError
from synth.runtime.bootstrap.group import DEFAULT_TIMEOUT, Group
from synth.runtime.startup.location import Location, by_host, locations_of, nvlink_widths
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Schedule
from synth.topology.automorphisms import on_all_devices
from synth.topology.graph import Topology, subset
from synth.topology.groups import grouped, groups_of
from synth.topology.symmetry import Symmetry

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")
SOLVE_HERE = "solve for the GPUs that the job has (synth.runtime.synthesize does)"
_MARK = "placed_on"
_MOST_GPUS_OF_A_HOST = 16
_LIKE_WIDTH, _MOST_TRIES = 0.15, 20_000


class MatchError(SynthError):
    """The ranks do not sit on the topology's GPUs, or nobody can tell. The message has the remedy."""


def locate(topology: Topology, locations: Sequence[Location], expected: Sequence[int]) -> list[int]:
    """Per rank, its GPU's number in the topology. The `expected` ones settle what is left open."""
    locations = as_machines(locations, int(np.bincount(topology.machine_of[: topology.ranks] + 1).max()))
    hosts, found = by_host(locations), dict[int, int]()
    # A file that does not say which of its links are NVLinks cannot be compared.
    comparable = topology.kind.any() or topology.is_peer_link.any()
    widths = cache(partial(nvlink_widths, topology))
    names = [locations[ranks[0]].host for ranks in hosts]
    for ranks, gpus in zip(hosts, _machines(topology, names, expected), strict=True):
        here = {rank: locations[rank] for rank in ranks}
        if comparable and all(location.nvlinks for location in here.values()):
            found |= zip(ranks, _by_wiring(topology, widths(), gpus, here), strict=True)
        else:
            found |= zip(ranks, _by_slot(topology, gpus, here), strict=True)
    return [found[rank] for rank in range(len(locations))]


def as_machines(locations: Sequence[Location], gpus: int) -> list[Location]:
    """For machines of so many `gpus`. Where one is a rack, its hosts become one, with their GPUs in turn.

    Hosts that name no NVLink domain are taken to fill the racks in order.
    """
    hosts = by_host(locations)
    shown = max(max(len(locations[ranks[0]].visible), len(ranks)) for ranks in hosts)
    if gpus < 2 * shown:
        return list(locations)

    def rack_of(number: int) -> object:
        in_order = number // (gpus // shown) if gpus > _MOST_GPUS_OF_A_HOST else number
        return locations[hosts[number][0]].domain or in_order

    joined = list(locations)
    for numbers in bucketed(range(len(hosts)), rack_of).values():
        named = {
            rank: [f"{number:04}/{gpu}" for gpu in (locations[rank].gpu, *locations[rank].visible)]
            for number in numbers
            for rank in hosts[number]
        }
        visible = sorted({gpu for own in named.values() for gpu in own})
        for rank, own in named.items() if len(numbers) > 1 else ():
            joined[rank] = Location(*locations[hosts[numbers[0]][0]][:2], own[0], visible)
    return joined


def are_symmetries(topology: Topology, *permutations: Sequence[int]) -> bool:
    """Whether all routes stay as they are when the GPUs change places like this."""
    return on_all_devices(topology, np.array(permutations)) is not None


def _machines(topology: Topology, hosts: list[str], expected: Sequence[int]) -> list[list[int]]:
    """Per host, its machine's GPUs with the expected ones first. Unless names match, order decides."""
    machine_of, names = topology.machine_of.tolist(), [*topology.machines, ""]
    machines: dict[str, list[int]] = {}
    for gpu in dict.fromkeys([*expected, *range(topology.ranks)]):
        machines.setdefault(names[machine_of[gpu]], []).append(gpu)
    for spelt in (str.lower, lambda name: name.lower().partition(".")[0]):
        named, wanted = {spelt(name): gpus for name, gpus in machines.items()}, list(map(spelt, hosts))
        if len(named) == len(machines) and len(named.keys() & wanted) == len(hosts):
            return [named[name] for name in wanted]
    if len(hosts) > len(machines):
        has = f"has {len(machines)}" if topology.machines else "does not list any under `machines`"
        raise MatchError(
            f"the ranks are on {len(hosts)} machines, and {topology.name} {has}; list them, or {SOLVE_HERE}"
        )
    return list(machines.values())[: len(hosts)]


def _by_wiring(
    topology: Topology, widths: Floats, gpus: list[int], locations: dict[int, Location]
) -> list[int]:
    """The GPU of each of one host's ranks, out of its machine's `gpus`, such that the NVLinks are alike."""
    host, _, _, listed, *_ = next(iter(locations.values()))
    columns = [list(listed).index(location.gpu) for location in locations.values()]
    real = np.array([location.nvlinks for location in locations.values()])[:, columns]
    try:
        first = _by_slot(topology, gpus, locations)
    except MatchError:
        # Like NVLinks say nothing of the PCIe tree or the NICs.
        if not real.any() or len(topology.machines) > 1:
            raise
        first = gpus[: len(locations)]
    if len(first) == len(locations):
        # Another generation of the same wiring is as good.
        widest = sorted({*widths[np.ix_(gpus, gpus)].ravel().tolist()} - {0}, reverse=True)
        for scale in filter(None, [widths[np.ix_(first, first)].max(), *widest]) if real.any() else [0]:
            if found := _embedded(real * scale / (real.max() or 1), widths, first, gpus):
                return found
    raise MatchError(
        f"the NVLinks between the ranks' GPUs on {host} are not those of {topology.name}, however numbered; "
        f"compare with `synth topology --detect`, or {SOLVE_HERE}"
    )


def _embedded(real: Floats, widths: Floats, first: list[int], gpus: list[int]) -> list[int] | None:
    """GPUs among which the `widths` are the `real` ones. Each rank tries its `first` one first."""
    stack: list[list[int]] = [[]]
    tries = 0
    while stack and (tries := tries + 1) < _MOST_TRIES:
        if (rank := len(chosen := stack.pop())) == len(real):
            return chosen
        options = np.array([gpu for gpu in dict.fromkeys([first[rank], *gpus]) if gpu not in chosen])
        fits = np.isclose(widths[options][:, chosen], real[rank, :rank], _LIKE_WIDTH).all(axis=1)
        stack += [[*chosen, gpu] for gpu in options[fits][::-1].tolist()]
    return None


def _by_slot(topology: Topology, gpus: list[int], locations: dict[int, Location]) -> list[int]:
    """The same by PCI order alone."""
    host = next(iter(locations.values())).host
    seen = sorted({gpu for location in locations.values() for gpu in (location.gpu, *location.visible)})
    in_slot = _slots(topology, sorted(gpus), len(seen))
    if in_slot is None:
        if len(seen) <= len(gpus) and _interchangeable(topology, gpus):
            return gpus[: len(locations)]
        raise MatchError(
            f"{host} shows {len(seen)} GPU{'s' * (len(seen) > 1)}, and there is no telling which of "
            f"{topology.name}'s they are; let the job see all GPUs of the machine, or {SOLVE_HERE}"
        )
    for rank, location in locations.items():
        if (slot := seen.index(location.gpu)) not in in_slot:
            raise MatchError(
                f"rank {rank} sits on GPU {slot} of {host}, which {topology.name} does not have; "
                f"choose its GPUs with CUDA_VISIBLE_DEVICES, or {SOLVE_HERE}"
            )
    return [in_slot[seen.index(location.gpu)] for location in locations.values()]


def _slots(topology: Topology, gpus: list[int], seen: int) -> dict[int, int] | None:
    """A machine's GPUs by their place in PCI order, on a host that shows `seen`; None if that is unknown.

    Names such as gpu7 keep their number when `--gpus` drops or reorders GPUs, so they beat the list's order.
    """
    names = [match for gpu in gpus if (match := _NUMBERED.fullmatch(topology.gpus[gpu]))]
    numbered = {int(name[2]): gpu for name, gpu in zip(names, gpus, strict=False)}
    if len(numbered) < len(gpus) or len({name[1] for name in names}) > 1:
        return dict(enumerate(gpus)) if len(gpus) == seen else None
    low, high = min(numbered), max(numbered)
    if high < seen:
        return numbered
    # Numbers may also start at 1, or run on from one machine to the next.
    if len(gpus) == seen == high - low + 1 and (low == 1 or len(topology.machines) > 1):
        return {number - low: gpu for number, gpu in numbered.items()}
    return None


def _interchangeable(topology: Topology, gpus: list[int]) -> bool:
    """A swap and a rotation generate every order."""
    swap, rotation = list(range(topology.ranks)), list(range(topology.ranks))
    for move, moved in (swap, gpus[:2]), (rotation, gpus):
        for gpu, image in zip(moved, [*moved[1:], moved[0]], strict=True):
            move[gpu] = image
    return are_symmetries(topology, swap, rotation)


def placed(
    sets: Sequence[ScheduleSet], group: Group, *, backend: str, timeout: float = DEFAULT_TIMEOUT
) -> list[ScheduleSet]:
    """The schedules, renumbered if the ranks sit on their GPUs in another order. All ranks call it together.

    Where they cannot be fitted, rank 0 gives a `GuessWarning`, and they stay as they are: right, but maybe
    slow.
    """
    if group.size == 1 or (locations := locations_of(group, backend, timeout)) is None:
        return list(sets)
    fitted, problems, mark = [], [], _digest(locations)
    for schedules in sets:
        try:
            # A wrong number of ranks is for the communicator to refuse.
            settled = schedules.settings.get(_MARK) == mark or schedules.topology.ranks != group.size
            fitted.append(schedules if settled else _fitted(schedules, locations))
        except MatchError as error:
            fitted.append(schedules)
            problems.append(str(error))
    for problem in dict.fromkeys(problems) if group.rank == 0 else ():
        warnings.warn(unmatched(problem), GuessWarning, stacklevel=3)
    return fitted


def unmatched(problem: object) -> str:
    return f"the schedules may be on the wrong links, which is slow but gives the right results: {problem}"


def marked(schedules: ScheduleSet, locations: Sequence[Location]) -> ScheduleSet:
    """Made for these very locations, so that `placed` has nothing to add."""
    return replace(schedules, settings={**schedules.settings, _MARK: _digest(locations)})


def positions(topology: Topology, locations: Sequence[Location]) -> list[int]:
    """Per rank, the rank of the topology whose GPU it sits on, in whichever of its groups that is."""
    groups = groups_of(topology)
    job, rows = (groups.job, groups.members.tolist()) if groups else (topology, [list(range(len(locations)))])
    for members in rows:
        if sorted(found := locate(job, locations, members)) == sorted(members):
            position = {gpu: index for index, gpu in enumerate(members)}
            return [position[gpu] for gpu in found]
    raise MatchError(
        f"the ranks sit on GPUs that form none of the groups of {topology.name}; "
        f"form the groups with synth.runtime.subgroup, or {SOLVE_HERE}"
    )


def is_portable(collective: Collective, position: Sequence[int]) -> bool:
    """Whether it is still the same collective when rank r takes the part of `position[r]`."""
    return not collective.custom and (collective.root is None or position[collective.root] == collective.root)


def reordered(topology: Topology, position: Sequence[int]) -> Topology:
    if groups := groups_of(topology):
        job = groups.job.with_overheads_of(topology)
        return grouped(job, groups.members[:, list(position)].tolist())
    return subset(topology, position)


def renumbered(schedules: ScheduleSet, position: Sequence[int]) -> ScheduleSet:
    """Rank r takes the part of `position[r]`, and the blocks follow the ranks that they belong to."""
    if list(position) == sorted(position):
        return schedules
    topology, rank_of = reordered(schedules.topology, position), np.argsort(position)

    def moved(old: Schedule) -> Schedule:
        return Schedule.build(
            topology,
            old.collective,
            old.collective.renumbered(old.block, rank_of[None])[0],
            old.share,
            old.sends._replace(src=rank_of[old.sends.src], dst=rank_of[old.sends.dst]),
            method=old.method,
            slices=old.slices,
            symmetry=Symmetry.of(topology.ranks, rank_of[old.symmetry.generators[:, list(position)]]),
            wire=old.wire,
        )

    return replace(schedules, schedules=tuple(map(moved, schedules.schedules)))


def _fitted(schedules: ScheduleSet, locations: Sequence[Location]) -> ScheduleSet:
    topology, collective = schedules.topology, schedules.collective
    position = positions(topology, locations)
    if position == sorted(position) or are_symmetries(topology, position):
        return schedules
    if is_portable(collective, position):
        return renumbered(schedules, position)
    strays = [rank for rank, own in enumerate(position) if own != rank]
    rank = strays[0] if collective.root is None else collective.root
    raise MatchError(
        f"rank {rank} sits on {topology.gpus[position[rank]]} of {topology.name}, but its part in "
        f"{collective.name} was solved for {topology.gpus[rank]}; give the ranks their GPUs in the "
        f"topology's order, or {SOLVE_HERE}"
    )


def _digest(locations: Sequence[Location]) -> str:
    return hashlib.sha256(json.dumps(list(locations)).encode()).hexdigest()[:16]
