"""Our own form of a sketch."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from synth.arrays import Bools, Ints, places
from synth.documents import Form, KeyPath, PlacedError, placed, suggestion
from synth.errors import InputError
from synth.solvers.sketch.rules import Sketch, rotation
from synth.topology.flat import Name
from synth.topology.graph import Topology
from synth.topology.islands import islands
from synth.topology.ranges import OneOrMore, expand_names
from synth.topology.symmetry import Symmetry

Count = Annotated[int, Field(ge=1, le=1 << 20)]


class _Pairs(Form):
    """Every GPU of one list with every GPU of the other."""

    senders: OneOrMore = Field(alias="from")
    receivers: OneOrMore = Field(alias="to")
    one_way: bool = False


class _Rotation(Form):
    shift: int
    within: Count | None = None


class SketchForm(Form):
    version: int = 1
    name: Name | None = None
    description: str | None = None
    allow: list[_Pairs] | None = None
    forbid: list[_Pairs] = Field(default_factory=list)
    relays: OneOrMore | None = None
    rails: bool = False
    max_connections: Count | None = None
    max_chunks: Count | None = None
    symmetry: list[_Rotation] = Field(default_factory=list)

    @field_validator("allow", "relays", "max_connections", "max_chunks", mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if value is None:
            raise InputError("the value is missing; give one, or remove the key to lift the restriction")
        return value

    def on(self, topology: Topology, default_name: str) -> Sketch:
        allowed = self._between_machines(topology) & ~_pairs(topology, "forbid", self.forbid)
        if self.allow is not None:
            allowed &= _pairs(topology, "allow", self.allow)
        ranks, generators = topology.ranks, []
        for index, turn in enumerate(self.symmetry):
            with placed(("symmetry", index, "within")):
                generators.append(rotation(ranks, turn.shift, turn.within or ranks))
        symmetry = Symmetry.of(ranks, generators)
        return Sketch(self.name or default_name, allowed, symmetry, self.max_connections, self.max_chunks)

    def _between_machines(self, topology: Topology) -> Bools:
        machine, may_cross = islands(topology), np.ones((topology.ranks,) * 2, bool)
        if (self.relays or self.rails) and not machine.any():
            raise PlacedError(
                ("relays" if self.relays else "rails",),
                f"this is about several machines, but {topology.name} is one; add --nodes, or remove it",
            )
        if self.relays:
            relays = _ranks(topology, ("relays",), self.relays)
            may_cross = _block(topology, relays, relays)
        if self.rails:
            rail = places(machine)
            may_cross &= rail[:, None] == rail
        return np.asarray(may_cross | (machine[:, None] == machine))


def _pairs(topology: Topology, key: str, entries: list[_Pairs]) -> Bools:
    named = np.zeros((topology.ranks,) * 2, bool)
    for index, entry in enumerate(entries):
        senders = _ranks(topology, (key, index, "from"), entry.senders)
        block = _block(topology, senders, _ranks(topology, (key, index, "to"), entry.receivers))
        named |= block if entry.one_way else block | block.T
    return named


def _block(topology: Topology, senders: Ints, receivers: Ints) -> Bools:
    block = np.zeros((topology.ranks,) * 2, bool)
    block[np.ix_(senders, receivers)] = True
    return block


def _ranks(topology: Topology, path: KeyPath, patterns: list[str]) -> Ints:
    """GPUs go by name or by rank. A GPU whose name is a number goes by that name."""
    rank_of = {str(rank): rank for rank in range(topology.ranks)}
    rank_of |= {name: rank for rank, name in enumerate(topology.gpus)}
    ranks = set()
    with placed(path):
        for name in (name for pattern in patterns for name in expand_names(pattern)):
            if name not in rank_of:
                raise InputError(
                    f"{topology.name} has no GPU {name!r}{suggestion(name, topology.gpus)} Give a name such "
                    f"as {topology.gpus[0]}, a rank from 0 to {topology.ranks - 1}, or a range such as 0..3"
                )
            ranks.add(rank_of[name])
    return np.array(sorted(ranks), np.int64)
