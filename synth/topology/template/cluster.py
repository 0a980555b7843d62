"""A `Template` as it is written, and the `Cluster` that has its files read and expands into a topology."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from synth.documents import KeyPath, PlacedError, placed, variant
from synth.errors import InputError
from synth.topology.changes import Change
from synth.topology.flat import MOST_LINKS, MOST_RANKS, MOST_SWITCHES, FlatTopology, HardwareForm, Name, Time
from synth.topology.graph import Topology
from synth.topology.importers.assumptions import Assumptions
from synth.topology.importers.fabric.network import Fabric
from synth.topology.importers.fabric.placement import on_fabric
from synth.topology.machine import Machine, assemble
from synth.topology.ranges import OneOrMore, RangedTopology, count_names
from synth.topology.template.fabrics import (
    AnyFabric,
    BuiltFabric,
    Count,
    FabricFile,
    NvlinkDomains,
    OneSwitch,
    Rails,
    needs_nics,
)

MOST_GROUPS = 2048
MOST_CHANGES = 1024

_Machine = Annotated[
    Annotated[str, Tag(variant("name"))] | Annotated[RangedTopology, Tag(variant("inline"))],
    Discriminator(lambda value: variant("inline" if isinstance(value, dict) else "name")),
]


class GroupForm(HardwareForm):
    """Machines of one kind."""

    machine: _Machine | None = Field(None, description="A catalog name, a file, or the flat form.")
    nodes: Count | None = Field(None, description="How many. By default one for each name, or one.")
    names: OneOrMore | None = Field(None, description="By default node0, node1 and so on.")
    rails: list[Annotated[int, Field(ge=0, le=1023)]] | None = Field(None, description="One for each uplink.")
    assume: Assumptions = Field(default_factory=Assumptions, description="What an imported file leaves open.")

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        named = sum(map(count_names, self.names or []))
        if named > MOST_RANKS:
            raise PlacedError(("names",), f"{named} machines are more than the limit of {MOST_RANKS}")
        if named and self.nodes not in (None, named):
            raise PlacedError(("names",), f"these are {named} names for {self.nodes} nodes; make them agree")
        return self

    @property
    def assumed(self) -> Assumptions:
        """The keys gpu, peer_access and sharp are short for the same under `assume`."""
        own = {"gpu": self.gpu, "p2p": self.peer_access, "sharp": self.sharp}
        return self.assume.model_copy(update={key: value for key, value in own.items() if value is not None})


class Template(GroupForm):
    """A cluster: machines of one kind (machine, nodes) or of several (machines), on a fabric."""

    version: int = 1
    name: Name | None = None
    description: str = ""
    source: str = ""
    machines: list[GroupForm] = Field(default_factory=list, max_length=MOST_GROUPS)
    fabric: AnyFabric = Field(default_factory=OneSwitch)
    hosts: str | None = Field(
        None, description="With a fabric file: the job's machines, as Slurm lists them."
    )
    changes: list[Change] = Field(default_factory=list, max_length=MOST_CHANGES)
    step_overhead: Time | None = Field(None, description="By default the machines' own, or else 1 us.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.machines:
            self._refuse(
                ["machine", "nodes", "names", "rails"], "with `machines`, this goes into its entries"
            )
        if isinstance(self.fabric, FabricFile):
            return self
        self._refuse(["hosts"], "hosts chooses among the machines of a fabric file; use `nodes` or `names`")
        network = self.fabric.network if isinstance(self.fabric, NvlinkDomains) else self.fabric
        if not isinstance(network, Rails) and any(group.rails for group in self.groups.values()):
            raise InputError("the key rails needs a fabric of rails; add `fabric: rails`")
        for index, group in enumerate(self.machines):
            if group.machine is None:
                raise PlacedError(("machines", index), "the key 'machine' is missing; add it")
        if self.machine is None and not self.machines:
            raise InputError("a template needs a machine; add a line such as `machine: dgx-h100`")
        return self

    @property
    def groups(self) -> dict[KeyPath, GroupForm]:
        """Each kind of machine, by its place in the file."""
        return {("machines", index): group for index, group in enumerate(self.machines)} or {(): self}

    @property
    def is_one_machine(self) -> bool:
        """Such a template is a machine itself: it keeps its device names and uplinks, and can be repeated."""
        clustered = self.model_fields_set & {"machines", "names", "fabric", "rails"}
        return self.nodes in (None, 1) and not clustered

    def check_for_fabric_file(self) -> None:
        """Left until the file is found, since a misspelt kind of fabric also reads as the name of a file."""
        problem = "a fabric file takes one `machine`, and `hosts` chooses which of them; remove this key"
        self._refuse(["machines", "nodes", "names", "rails"], problem)

    def _refuse(self, keys: list[str], problem: str) -> None:
        for key in keys:
            if getattr(self, key):
                raise PlacedError((key,), problem)


def is_template(data: dict[str, Any]) -> bool:
    """Whether more keys speak for a template than for the flat form, so that one typo decides nothing."""
    own, flat = Template.model_fields.keys(), RangedTopology.model_fields.keys()
    listed = isinstance(data.get("machines"), list)
    return len(data.keys() & (own - flat)) + listed > len(data.keys() & (flat - own))


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a topology file: a template or the flat form."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "collsynth topology",
        **TypeAdapter(Template | RangedTopology).json_schema(),
    }


@dataclass(frozen=True)
class MachineGroup:
    """`count` machines of one kind. `place` is where the template describes them."""

    machine: Machine
    count: int
    names: Sequence[str] = ()
    place: KeyPath = ()


@dataclass(frozen=True)
class Cluster:
    """Its size is that of the template, however many machines it stands for."""

    name: str
    groups: tuple[MachineGroup, ...]
    step_overhead: float
    fabric: BuiltFabric = field(default_factory=OneSwitch)
    changes: Sequence[Change] = ()

    @classmethod
    def repeating(cls, flat: FlatTopology, nodes: int) -> Cluster:
        """Copies of a machine, with all their uplinks on one non-blocking switch."""
        machine = Machine.of(flat)
        return cls(f"{machine.name[:190]} x{nodes}", (MachineGroup(machine, nodes),), machine.step_overhead)

    @property
    def ranks(self) -> int:
        """Before the changes."""
        return sum(group.count * len(group.machine.gpus) for group in self.groups)

    def topology(self) -> Topology:
        self._check_size()
        if needs_nics(self.fabric):
            for group in self.groups:
                with placed(group.place):
                    group.machine.check_ports()
        instances = self._instances()
        with placed(("fabric",)):
            machines, switches, links = self.fabric.wire(instances)
        _check_limits(machines, len(switches), len(links))
        return changed(assemble(self.name, machines, switches, links, self.step_overhead), self.changes)

    def _check_size(self) -> None:
        used = 0.0
        for group in self.groups:
            most = group.machine.most_instances
            if group.count > most:
                problem = f"{group.count} nodes are more than the limit, which is {most} for this machine"
                raise PlacedError(group.place, problem)
            # Only a quick guard: the limits proper are checked once the fabric is known.
            if (used := used + group.count / most) > 3:
                raise PlacedError(group.place, "the machines up to here are more than a topology can hold")

    def _instances(self) -> list[Machine]:
        instances: list[Machine] = []
        for group in self.groups:
            names = group.names or [f"node{len(instances) + index}" for index in range(group.count)]
            instances += map(group.machine.instance, names)
        for name, count in Counter(instance.name for instance in instances).most_common(1):
            if count > 1:
                raise PlacedError((), f"{count} machines are called {name!r}; give each its own name")
        return instances


@dataclass(frozen=True)
class CabledCluster:
    """One kind of machine on a network that was read from a file, which also names the machines."""

    fabric: Fabric
    machine: FlatTopology
    hosts: str | None
    assume: Assumptions
    name: str | None = None
    step_overhead: float | None = None
    changes: Sequence[Change] = ()

    def topology(self) -> Topology:
        topology = on_fabric(self.fabric, self.machine, self.hosts, self.assume)
        if self.step_overhead is not None:
            topology = topology.with_step_overhead(self.step_overhead)
        return changed(replace(topology, name=self.name or topology.name), self.changes)


def changed(topology: Topology, changes: Sequence[Change]) -> Topology:
    for index, change in enumerate(changes):
        with placed(("changes", index)):
            topology = change.applied_to(topology)
    return topology


def _check_limits(machines: Sequence[Machine], switches: int, links: int) -> None:
    for kind, count, most in (
        ("GPUs", sum(len(machine.gpus) for machine in machines), MOST_RANKS),
        ("switches", sum(len(machine.switches) for machine in machines) + switches, MOST_SWITCHES),
        ("links", sum(len(machine.links) for machine in machines) + links, MOST_LINKS),
    ):
        if count > most:
            raise PlacedError((), f"{count} {kind} are more than the limit of {most}; use fewer machines")
