"""Topologies made from others by leaving devices out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from synth.documents import suggestion
from synth.errors import InputError
from synth.topology.graph import Topology

_RANKS = re.compile(r"([0-9]{1,9})(?:(?:-|\.\.)([0-9]{1,9}))?")


def subset(topology: Topology, gpus: str | Sequence[int | str]) -> Topology:
    """Only these GPUs, ranked in the order given."""
    return keeping(topology, [*chosen(topology.gpus, gpus), *topology.switches])


def chosen(names: Sequence[str], gpus: str | Sequence[int | str]) -> list[str]:
    """Those of `names` that `gpus` lists: as ranks, ranges such as `4-7`, or names."""
    if not isinstance(gpus, Iterable):
        raise InputError(f"{gpus!r} is not a list of GPUs; list their ranks, as in [0, 1, 2, 7] or range(4)")
    items = gpus.split(",") if isinstance(gpus, str) else gpus
    kept: dict[str, None] = {}
    for gpu in (gpu for item in items for gpu in _named(names, str(item).strip())):
        if gpu in kept:
            raise InputError(f"GPU {gpu!r} is chosen twice; list it once")
        kept[gpu] = None
    if not kept:
        raise InputError("no GPUs are chosen; list their ranks, as in 0,1,2,7")
    return list(kept)


def keeping(topology: Topology, devices: Sequence[str]) -> Topology:
    """Only these devices, in this order, and the links among them."""
    present, gpus = set(devices), set(topology.gpus)
    machines = {
        machine: [device for device in own if device in present] for machine, own in topology.machines.items()
    }
    return Topology.from_links(
        topology.name,
        [device for device in devices if device in gpus],
        [device for device in devices if device not in gpus],
        [link for link in topology.links() if link.tail in present and link.head in present],
        topology.step_overhead,
        {machine: own for machine, own in machines.items() if own},
    )


def _named(names: Sequence[str], item: str) -> Iterator[str]:
    match = _RANKS.fullmatch(item)
    if match and (first := int(match[1])) <= (last := int(match[2] or first)) < len(names):
        yield from names[first : last + 1]
    elif not match and item in names:
        yield item
    elif item:
        hint = "." if match else suggestion(item, names)
        raise InputError(f"there is no GPU {item!r}{hint} Choose ranks from 0 to {len(names) - 1}")
