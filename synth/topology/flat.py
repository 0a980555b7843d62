"""The flat form: a topology file that lists every device and link. Other formats expand into it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from synth.documents import Form, KeyPath, PlacedError, as_list, describe, suggestion
from synth.errors import InputError
from synth.topology.graph import Link, Topology, Traits
from synth.topology.groups import groups_of
from synth.topology.kinds import (
    HOST_STEP_OVERHEAD,
    KINDS,
    LAUNCH,
    MODELS,
    NETWORK_STEP_OVERHEAD,
    STEP_OVERHEAD,
    known_kind,
    known_model,
)
from synth.units import exact_bandwidth, exact_time, parse_bandwidth, parse_time

VERSION = 2  # which adds kinds
MOST_RANKS = 16384
MOST_SWITCHES = 65536
MOST_LINKS = 262144
_LONGEST_NAME = 200


def checked_name(name: str) -> str:
    name = name.strip()
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"{describe(name)} is not a name; use 1 to {_LONGEST_NAME} printable characters")
    return name


def name_from(text: str) -> str:
    """A name for a topology that gives none, from that of its file."""
    return "".join(filter(str.isprintable, text))[:100].strip() or "topology"


def _figure(parse: Callable[[str], float]) -> BeforeValidator:
    def read(value: object) -> float:
        if not isinstance(value, str | int | float):
            raise InputError(f"expected a number and a unit, but found {describe(value)}")
        return parse(str(value))

    return BeforeValidator(read)


Name = Annotated[str, AfterValidator(checked_name)]
Bandwidth = Annotated[
    float, _figure(parse_bandwidth), WithJsonSchema({"type": "string", "examples": ["200 Gb/s"]})
]
Time = Annotated[
    float, _figure(parse_time), WithJsonSchema({"type": ["string", "number"], "examples": ["1 us"]})
]
ModelName = Annotated[str, AfterValidator(known_model)]
_KindName = Annotated[str, AfterValidator(known_kind), WithJsonSchema({"enum": list(KINDS)})]


class TopologyForm(Form):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, data: Any) -> Any:
        """An optional key with no value, such as a bare `switches:`, counts as left out."""
        if not isinstance(data, dict) or None not in data.values():
            return data
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        return {key: value for key, value in data.items() if value is not None or key not in optional}


class CableForm(TopologyForm):
    bandwidth: Bandwidth
    latency: Time | None = None
    overhead: Time | None = None
    kind: _KindName | None = Field(None, description="The bandwidth is then the line rate.")
    efficiency: Annotated[float, Field(ge=0.001, le=1)] | None = Field(
        None, description="The share of the bandwidth that is delivered. By default that of the kind."
    )

    def cable(self, tail: str, head: str, gpu: str | None, switched: bool = False) -> Link:
        """With the figures of its kind where it gives none."""
        usual = Link.of_kind(tail, head, self.bandwidth, self.kind or "", gpu or "", switched)
        given = {key: getattr(self, key) for key in ("latency", "overhead", "efficiency")}
        return usual._replace(**{key: value for key, value in given.items() if value is not None})


class FlatLink(CableForm):
    tail: Name = Field(alias="from")
    head: Name = Field(alias="to")
    one_way: bool = False


class Uplink(CableForm):
    """A machine's NIC, unused until the machine is repeated: the devices that share it, and its cable."""

    devices: Annotated[list[Name], BeforeValidator(as_list)] = Field(alias="from", min_length=1)


class HardwareForm(TopologyForm):
    """What a file may say of its hardware as a whole."""

    gpu: ModelName | None = Field(None, description="A model, such as H100 or RTX4090.")
    peer_access: bool | None = Field(None, description="Over PCIe. By default true, except on GeForce cards.")
    sharp: bool | None = Field(None, description="Whether the network's switches can reduce.")


class CommonForm(HardwareForm):
    version: int = 1
    name: Name | None = None
    description: str = ""
    source: str = ""
    step_overhead: Time | None = Field(None, description="By default 1 us with kinds, and else none.")
    host_step_overhead: Time | None = Field(None, description="Of a step that sends through host memory.")
    network_step_overhead: Time | None = Field(None, description="Of a step that sends between machines.")
    launch: Time | None = Field(None, description="What every call costs on top of its steps.")


class FlatTopology(CommonForm):
    gpus: list[Name]
    switches: list[Name] = Field(default_factory=list)
    machines: dict[Name, list[Name]] = Field(default_factory=dict)
    links: list[FlatLink] = Field(default_factory=list)
    uplinks: list[Uplink] = Field(default_factory=list)
    groups: list[list[int]] = Field(default_factory=list)

    @model_validator(mode="after")
    def check(self) -> Self:
        if not self.gpus:
            raise PlacedError(("gpus",), "there are no GPUs; list them in rank order, as in [gpu0, gpu1]")
        for key, most in ("gpus", MOST_RANKS), ("switches", MOST_SWITCHES), ("links", MOST_LINKS):
            if (count := len(getattr(self, key))) > most:
                raise PlacedError((key,), f"{count} {key} are more than the limit of {most}")
        self._check_names()
        for index, link in enumerate(self.links):
            if link.tail == link.head:
                raise PlacedError(("links", index), f"this joins {link.tail!r} to itself; change one end")
        self._check_machines()
        return self

    def _check_names(self) -> None:
        declared: dict[str, str] = {}
        for key, names in ("gpus", self.gpus), ("switches", self.switches):
            for index, name in enumerate(names):
                if name in declared:
                    problem = f"{name!r} is already the name of {declared[name]}; give each device its own"
                    raise PlacedError((key, index), problem)
                declared[name] = f"{key}[{index}]"
        for path, name in self._references():
            if name not in declared:
                remedy = f"{suggestion(name, declared)} Every device must be listed under gpus or switches"
                raise PlacedError(path, f"unknown device {name!r}{remedy}")

    def _references(self) -> Iterator[tuple[KeyPath, str]]:
        for index, link in enumerate(self.links):
            yield ("links", index, "from"), link.tail
            yield ("links", index, "to"), link.head
        for index, uplink in enumerate(self.uplinks):
            yield from ((("uplinks", index, "from"), name) for name in uplink.devices)
        for machine, names in self.machines.items():
            yield from ((("machines", machine, index), name) for index, name in enumerate(names))

    def _check_machines(self) -> None:
        home: dict[str, str] = {}
        for machine, names in self.machines.items():
            for index, name in enumerate(names):
                if name in home:
                    problem = f"{name!r} is already in machine {home[name]!r}; list it once"
                    raise PlacedError(("machines", machine, index), problem)
                home[name] = machine
        for index, uplink in enumerate(self.uplinks):
            if len(set(uplink.devices)) < len(uplink.devices):
                raise PlacedError(("uplinks", index, "from"), "a device is named twice; list it once")

    def topology(self, default_name: str = "") -> Topology:
        """The hardware. The `groups` are for the caller to apply, after any changes."""
        gpus = set(self.gpus)
        links = [
            link.cable(link.tail, link.head, self.gpu, not gpus >= {link.tail, link.head})._replace(
                one_way=link.one_way
            )
            for link in self.links
        ]
        step_overhead = STEP_OVERHEAD * self._has_kinds if self.step_overhead is None else self.step_overhead
        name = self.name or name_from(default_name)
        return Topology.from_links(
            name, self.gpus, self.switches, links, step_overhead, self.machines, self._traits()
        )

    @property
    def _has_kinds(self) -> bool:
        return any(cable.kind for cable in (*self.links, *self.uplinks))

    def _traits(self) -> Traits:
        peer_access = self.peer_access
        if peer_access is None:
            peer_access = not self.gpu or MODELS[self.gpu].peer_access
        usual = {
            "host_step_overhead": HOST_STEP_OVERHEAD * (not peer_access),
            "network_step_overhead": NETWORK_STEP_OVERHEAD * self._has_kinds,
            "launch": LAUNCH * self._has_kinds,
        }
        times = (usual[key] if getattr(self, key) is None else getattr(self, key) for key in usual)
        return Traits(self.gpu or "", peer_access, bool(self.sharp), *times)


def flat_form(topology: Topology, uplinks: Sequence[Uplink] = ()) -> dict[str, Any]:
    """The topology as JSON data in GB/s and us, which reads back to the very same figures.

    Of `uplinks`, it keeps those that still have a device.
    """
    if groups := groups_of(topology):
        job = groups.job.with_overheads_of(topology)
        return flat_form(job, uplinks) | {"groups": groups.members.tolist()}
    present = set(topology.devices)
    kept = (([device for device in one.devices if device in present], one) for one in uplinks)
    gpu = topology.traits.gpu
    nics = [
        {"from": own if own[1:] else own[0]} | _figures(one.cable("", "", gpu)) for own, one in kept if own
    ]
    links = [flat_link(link) for link in topology.links()]
    hardware = _hardware(
        topology.traits, any(cable.keys() & {"kind", "efficiency"} for cable in links + nics)
    )
    machines = {machine: list(devices) for machine, devices in topology.machines.items()}
    return {
        "name": topology.name,
        **hardware,
        "gpus": list(topology.gpus),
        "switches": list(topology.switches),
        **({"machines": machines} if machines else {}),
        "step_overhead": exact_time(topology.step_overhead),
        "links": links,
        **({"uplinks": nics} if nics else {}),
    }


def _hardware(traits: Traits, has_kinds: bool) -> dict[str, Any]:
    """Every figure is written out, so that a later table of kinds changes no stored file."""
    if traits == Traits() and not has_kinds:
        return {}
    written = {
        key: exact_time(value) if isinstance(value, float) else value
        for key, value in traits._asdict().items()
    }
    return {"version": VERSION} | {key: value for key, value in written.items() if value != ""}


def flat_text(form: dict[str, Any]) -> str:
    """JSON with one line per link, fit to edit."""

    def written(key: str, value: Any) -> str:
        if key not in ("links", "uplinks") or not value:
            return json.dumps(value)
        return "[" + ",".join(f"\n    {json.dumps(link)}" for link in value) + "\n  ]"

    return "{\n" + ",\n".join(f'  "{key}": {written(key, value)}' for key, value in form.items()) + "\n}\n"


def flat_link(link: Link) -> dict[str, Any]:
    return {"from": link.tail, "to": link.head} | _figures(link) | ({"one_way": True} if link.one_way else {})


def usual_uplink(devices: list[str], bandwidth: float) -> dict[str, Any]:
    """A NIC of which only the speed is known."""
    return {"from": devices, "kind": "infiniband", "bandwidth": exact_bandwidth(bandwidth)}


def _figures(cable: Link) -> dict[str, Any]:
    times = {"latency": cable.latency, "overhead": cable.overhead}
    given = {key: exact_time(seconds) for key, seconds in times.items() if seconds or cable.kind}
    share = {"efficiency": cable.efficiency} if cable.kind or cable.efficiency != 1 else {}
    return (
        ({"kind": cable.kind} if cable.kind else {})
        | {"bandwidth": exact_bandwidth(cable.bandwidth)}
        | share
        | given
    )
