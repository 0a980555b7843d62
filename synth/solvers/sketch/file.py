"""Read a sketch, in our own form or TACCL's, and fit it to a topology and a collective."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, field_validator

from synth.arrays import Bools, Ints, places
from synth.collective import Collective
from synth.documents import Document, Form, KeyPath, PlacedError, describe, placed, suggestion
from synth.errors import GuessWarning, InputError
from synth.files import PathLike, read_text
from synth.solvers.sketch.rules import Sketch, rotation
from synth.topology.flat import Name
from synth.topology.graph import Topology
from synth.topology.islands import islands
from synth.topology.ranges import OneOrMore, expand_names
from synth.topology.symmetry import Symmetry

_WIRINGS = "direct-map", "fully-connected"
_REASONS = {
    "switches": "the topology says where the switches are",
    "switch_hyperedge_strategy": "connections are chosen by their cost (our own form has max_connections)",
    "gpus_to_sender_rev_map": "the search chooses which of the allowed senders relays a chunk",
    "enforce_ordering": "the search chooses the order of a relay's chunks",
}
_VERSION = 1
_MOST_BYTES = 4 << 20
_MOST_ELEMENTS_PER_RANK = 8

Count = Annotated[int, Field(ge=1, le=1 << 20)]
SketchSource: TypeAlias = PathLike | Mapping[str, Any]


def read_sketch(source: SketchSource, topology: Topology, collective: Collective) -> Sketch:
    """The sketch in a file, or in the data that a file would hold. What it cannot bind is a warning."""
    if isinstance(source, Mapping):
        document = Document("sketch", "", dict(source))
    else:
        document = Document.parse(str(source), read_text(source, _MOST_BYTES))
    document.check_version(_VERSION)
    is_taccl = isinstance(document.data, dict) and document.data.keys() & _TacclForm.model_fields.keys()
    form = document.validated(_TacclForm) if is_taccl else document.validated(_SketchForm)
    with document.placing_errors():
        sketch = form.on(topology, Path(document.source).stem)

    symmetry_key = ("symmetry_offsets" if is_taccl else "symmetry",)
    if not sketch.symmetry.has_order_at_most(most := _MOST_ELEMENTS_PER_RANK * topology.ranks):
        raise document.error(
            symmetry_key,
            f"these rotations combine into more than {most} permutations, and each needs chunks of its own; "
            "shift each larger group by whole smaller groups",
        )
    for path, reason in form.unused() if isinstance(form, _TacclForm) else ():
        _report(document, path, f"not applied, since {reason}")
    rooted = sketch.symmetry.fixing(collective.root)
    if rooted.order < sketch.symmetry.order:
        _report(document, symmetry_key, f"not applied where it moves the root of the {collective.name}")
    return replace(sketch, symmetry=rooted)


def _report(document: Document, path: KeyPath, message: str) -> None:
    warnings.warn(str(document.error(path, message)), GuessWarning, stacklevel=4)


class _Pairs(Form):
    """Every GPU of one list with every GPU of the other."""

    senders: OneOrMore = Field(alias="from")
    receivers: OneOrMore = Field(alias="to")
    one_way: bool = False


class _Rotation(Form):
    shift: int
    within: Count | None = None


class _SketchForm(Form):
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
        turns = [(turn.shift, turn.within or topology.ranks) for turn in self.symmetry]
        symmetry = _rotations(topology.ranks, turns, "symmetry", "within")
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
            may_cross = np.outer(relays, relays)
        if self.rails:
            rail = places(machine)
            may_cross &= rail[:, None] == rail
        return np.asarray(may_cross | (machine[:, None] == machine))


def _rotations(ranks: int, turns: Sequence[Sequence[int]], key: str, *inner: str) -> Symmetry:
    generators = []
    for index, (shift, within) in enumerate(turns):
        with placed((key, index, *inner)):
            generators.append(rotation(ranks, shift, within))
    return Symmetry.of(ranks, generators)


def _pairs(topology: Topology, key: str, entries: list[_Pairs]) -> Bools:
    named = np.zeros((topology.ranks,) * 2, bool)
    for index, entry in enumerate(entries):
        senders = _ranks(topology, (key, index, "from"), entry.senders)
        block = np.outer(senders, _ranks(topology, (key, index, "to"), entry.receivers))
        named |= block if entry.one_way else block | block.T
    return named


def _ranks(topology: Topology, path: KeyPath, patterns: list[str]) -> Bools:
    """GPUs go by name or by rank. A GPU whose name is a number goes by that name."""
    rank_of = {str(rank): rank for rank in range(topology.ranks)}
    rank_of |= {name: rank for rank, name in enumerate(topology.gpus)}
    ranks = np.zeros(topology.ranks, bool)
    with placed(path):
        for name in (name for pattern in patterns for name in expand_names(pattern)):
            if name not in rank_of:
                raise InputError(
                    f"{topology.name} has no GPU {name!r}{suggestion(name, topology.gpus)} Give a name such "
                    f"as {topology.gpus[0]}, a rank from 0 to {topology.ranks - 1}, or a range such as 0..3"
                )
            ranks[rank_of[name]] = True
    return ranks


def _wiring(value: Any) -> Any:
    if isinstance(value, dict):
        return TypeAdapter(dict[int, list[int]]).validate_python(value)
    if value not in _WIRINGS:
        raise InputError(
            f'expected {", ".join(_WIRINGS)} or a table such as {{"0": [1]}}, but found {describe(value)}'
        )
    return value


class _Section(Form):
    """The form is another program's, so a key that is unknown here is reported and not refused."""

    model_config = ConfigDict(extra="allow")

    def unused(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
        """The fields that do not bind the schedule, and why."""
        known = type(self).model_fields
        for key, value in self:
            if isinstance(value, _Section):
                yield from value.unused((*path, key))
            elif key not in known:
                yield (*path, key), f"the key is unknown{suggestion(key, known).rstrip('.')}"
            elif key in _REASONS and value:
                yield (*path, key), _REASONS[key]


class _Intranode(_Section):
    strategy: str = "none"
    switches: list[list[int]] = Field(default_factory=list)
    switch_hyperedge_strategy: Any = None

    def unused(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
        if self.strategy not in ("none", "switch"):
            yield (*path, "strategy"), "the search chooses the ways inside a machine"
        yield from super().unused(path)


class _Internode(_Section):
    strategy: str = "relay"
    internode_conn: Annotated[Any, BeforeValidator(_wiring)] = "fully-connected"
    gpus_to_sender_rev_map: Any = None
    enforce_ordering: bool = False

    def unused(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
        if self.strategy != "relay":
            yield (*path, "strategy"), "internode_conn alone says who sends between machines"
        yield from super().unused(path)

    def wiring(self, gpus: int) -> Bools:
        """Which GPU of one machine may send to which of another."""
        if isinstance(self.internode_conn, str):
            return np.eye(gpus, dtype=bool) | (self.internode_conn == "fully-connected")
        wired = np.zeros((gpus, gpus), bool)
        for sender, receivers in self.internode_conn.items():
            _check_local(("internode_sketch", "internode_conn", str(sender)), [sender, *receivers], gpus)
            wired[sender, receivers] = True
        return wired


class _Hyperparameters(_Section):
    input_chunkup: Count | None = None


class _TacclForm(_Section):
    """TACCL numbers GPUs within their machine, and all machines are alike."""

    nnodes: Count
    intranode_sketch: _Intranode = _Intranode()
    internode_sketch: _Internode | None = None
    symmetry_offsets: list[Annotated[list[Count], Field(min_length=2, max_length=2)]] = Field(
        default_factory=list
    )
    hyperparameters: _Hyperparameters = _Hyperparameters()

    def on(self, topology: Topology, name: str) -> Sketch:
        ranks, machine = topology.ranks, self._machines(topology)
        gpus, local = ranks // self.nnodes, places(machine)
        for index, group in enumerate(self.intranode_sketch.switches):
            _check_local(("intranode_sketch", "switches", index), group, gpus)
        wired = (self.internode_sketch or _Internode()).wiring(gpus)
        allowed = wired[np.ix_(local, local)] | (machine[:, None] == machine)
        symmetry = _rotations(ranks, self.symmetry_offsets, "symmetry_offsets")
        return Sketch(name, allowed, symmetry, max_chunks=self.hyperparameters.input_chunkup)

    def _machines(self, topology: Topology) -> Ints:
        # The islands of a lone machine are its sockets.
        alone = len(topology.machines) == 1 or (self.nnodes == 1 and not topology.machines)
        machine = np.zeros(topology.ranks, np.int64) if alone else islands(topology)
        sizes = np.bincount(machine)
        if len(sizes) != self.nnodes:
            raise PlacedError(
                ("nnodes",),
                f"it is {self.nnodes}, but the number of machines in {topology.name} is {len(sizes)}; "
                f"give a one-machine topology and --nodes {self.nnodes}",
            )
        if np.ptp(sizes):
            raise PlacedError(
                ("nnodes",),
                f"the machines must be alike, but those of {topology.name} have from {sizes.min()} to "
                f"{sizes.max()} GPUs; write the sketch in our own form",
            )
        return machine


def _check_local(path: KeyPath, named: list[int], gpus: int) -> None:
    for gpu in named:
        if not 0 <= gpu < gpus:
            raise PlacedError(
                path, f"a machine of this topology has GPUs 0 to {gpus - 1}, and no {gpu}; use one that fits"
            )
