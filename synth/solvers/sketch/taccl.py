"""TACCL's form of a sketch. It numbers GPUs within their machine, and all machines are alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from synth.arrays import Bools, Ints, places
from synth.documents import Form, KeyPath, PlacedError, describe, placed, suggestion
from synth.errors import InputError
from synth.solvers.sketch.form import Count
from synth.solvers.sketch.rules import Sketch, rotation
from synth.topology.graph import Topology
from synth.topology.islands import islands
from synth.topology.symmetry import Symmetry

_WIRINGS = "direct-map", "fully-connected"
_REASONS = {
    "switches": "the topology says where the switches are",
    "switch_hyperedge_strategy": "connections are chosen by their cost (our own form has max_connections)",
    "gpus_to_sender_rev_map": "the search chooses which of the allowed senders relays a chunk",
    "enforce_ordering": "the search chooses the order of a relay's chunks",
}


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


class TacclForm(_Section):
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
        generators = []
        for index, (shift, within) in enumerate(self.symmetry_offsets):
            with placed(("symmetry_offsets", index)):
                generators.append(rotation(ranks, shift, within))
        symmetry = Symmetry.of(ranks, generators)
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
