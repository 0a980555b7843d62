"""What-if: a topology with a link or a device slowed or removed."""

from __future__ import annotations

import re
from dataclasses import replace
from fnmatch import translate
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from synth.arrays import Bools, frozen
from synth.documents import describe, suggestion
from synth.errors import InputError
from synth.topology.flat import Name, TopologyForm
from synth.topology.graph import Topology, keeping
from synth.topology.ranges import OneOrMore, expand_names
from synth.units import BANDWIDTH_RANGE, parse_bandwidth, parse_percentage

_ACTIONS = "slow", "slow_link", "remove", "remove_link"

_LIKE_A_NIC = re.compile(r"(^|/)(nic|mlx|hca)", re.IGNORECASE)


class Speed(NamedTuple):
    """Bytes per second or, if `relative`, a factor on the present bandwidth."""

    value: float
    relative: bool


def _speed(value: object) -> Speed:
    if not isinstance(value, str) or not value.strip(" 0123456789."):
        raise InputError(f"expected a speed such as 50% or 100 Gb/s, but found {describe(value)}")
    return Speed(parse_percentage(value), True) if "%" in value else Speed(parse_bandwidth(value), False)


_Ends = Annotated[list[Name], Field(min_length=2, max_length=2)]


class Change(TopologyForm):
    """One of slow, slow_link, remove and remove_link. A name may hold ranges and `*`."""

    slow: OneOrMore | None = None
    slow_link: _Ends | None = None
    to: Annotated[Speed, PlainValidator(_speed), WithJsonSchema({"type": "string"})] | None = None
    remove: OneOrMore | None = None
    remove_link: _Ends | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, action) is not None for action in _ACTIONS) != 1:
            raise InputError(f"a change takes exactly one of {', '.join(_ACTIONS)}")
        if (self.slow or self.slow_link) and self.to is None:
            raise InputError("say how slow, as in `to: 50%` or `to: 100 Gb/s`")
        if (self.remove or self.remove_link) and self.to is not None:
            raise InputError("`to` goes with slow and slow_link; leave it out here")
        return self

    def applied_to(self, topology: Topology) -> Topology:
        if self.remove:
            gone = _devices(topology, self.remove)
            if gone[: topology.ranks].all():
                raise InputError(f"removing {', '.join(self.remove)} leaves no GPU; keep at least one")
            return keeping(topology, [topology.devices[device] for device in np.flatnonzero(~gone)])
        chosen = self._links(topology)
        if self.to is None:
            return topology.with_links(~chosen)
        before, (value, relative) = topology.bandwidth, self.to
        # A device's links differ, and slowing it must not speed up the slower ones.
        after = before * value if relative else np.minimum(before, value) if self.slow else value
        bandwidth = np.where(chosen, np.clip(after, *BANDWIDTH_RANGE), before)
        return replace(topology, bandwidth=frozen(bandwidth, float))

    def _links(self, topology: Topology) -> Bools:
        tail, head = topology.tail, topology.head
        if self.slow:
            slowed = _devices(topology, self.slow)
            return slowed[tail] | slowed[head]
        first, second = self.slow_link or self.remove_link or []
        one, other = _devices(topology, [first]), _devices(topology, [second])
        chosen: Bools = one[tail] & other[head] | other[tail] & one[head]
        if not chosen.any():
            near = [topology.devices[device] for device in np.union1d(head[one[tail]], tail[one[head]])]
            shown = ", ".join(near[:8] + ["..."] * (len(near) > 8)) or "nothing"
            raise InputError(f"no link joins {first!r} and {second!r}; {first!r} is linked to {shown}")
        return chosen


def _devices(topology: Topology, patterns: list[str]) -> Bools:
    """Per device, whether a pattern names it. Every name must match, so that no typo passes unnoticed."""
    number = {device: index for index, device in enumerate(topology.devices)}
    chosen = np.zeros(len(number), bool)
    for name in (name for pattern in patterns for name in expand_names(pattern)):
        if name in number:
            found = [number[name]]
        elif name in topology.machines:
            found = [number[device] for device in topology.machines[name]]
        else:
            matches = re.compile(translate(name.replace("[", "[[]"))).match
            found = [index for device, index in number.items() if matches(device)]
        if not found:
            inside = [device for device in number if device.endswith(f"/{name}")]
            hint = f": did you mean {inside[0]!r}, or '*/{name}'?" if inside else suggestion(name, number)
            if not inside and _LIKE_A_NIC.search(name) and not any(map(_LIKE_A_NIC.search, number)):
                hint = ". A NIC here is the link from its GPU to the fabric, as in node0/gpu3,fabric."
            raise InputError(f"there is no device {name!r}{hint} `synth topology --flat` lists the names")
        chosen[found] = True
    return chosen
