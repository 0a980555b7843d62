"""Slurm's topology.yaml: several named topologies, of which trees and blocks describe a network."""

from __future__ import annotations

import re
from collections.abc import Iterator
from textwrap import dedent
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from synth.documents import Document, Form, KeyPath, as_list
from synth.files import COLOUR
from synth.topology.importers.fabric.network import Fabric, is_around_a_paste
from synth.topology.importers.fabric.slurm import fabric_from
from synth.words import listed

FORMAT, DESCRIBES = "Slurm's topology.yaml", "fabric"

_SIGNATURE = re.compile(r"""^[^\S\n]*-\s{1,40}\{? ?["']?(?:topology|cluster_default)["']? *:""", re.MULTILINE)
_Hostlist = Annotated[list[str], BeforeValidator(lambda value: [] if value is None else as_list(value))]


class _Switch(Form):
    switch: str
    children: _Hostlist = Field(default_factory=list)
    nodes: _Hostlist = Field(default_factory=list)


class _Tree(Form):
    switches: list[_Switch]


class _Block(Form):
    block: str
    nodes: _Hostlist


class _Blocks(Form):
    blocks: list[_Block]
    block_sizes: Any = None


class _NamedTopology(Form):
    """Slurm keeps adding plugins and settings for its scheduler, which say nothing of the cables."""

    model_config = ConfigDict(extra="allow")
    topology: str
    cluster_default: bool = False
    tree: _Tree | None = None
    block: _Blocks | None = None


def recognises(text: str) -> bool:
    return bool(_SIGNATURE.search(text))


def read(source: str, text: str) -> Fabric:
    """The cluster's default topology or, if that shows no network, the first that does."""
    kept = ("" if is_around_a_paste(line) else line for line in COLOUR.sub("", text).split("\n"))
    document = Document.parse(source, dedent("\n".join(kept)))
    if not isinstance(document.data, list):
        raise document.error(
            (), "expected a list that starts with `- topology: NAME`; remove what is around it"
        )
    entries = [document.validated(_NamedTopology, (index,)) for index in range(len(document.data))]
    for index, entry in enumerate(entries):
        if not (entry.tree or entry.block or entry.model_extra):
            raise document.error(
                (index,), "it has no tree or block, so the file is truncated; copy all of it"
            )
    usable = [entry for entry in entries if entry.tree or entry.block]
    if not usable:
        raise document.error(
            (),
            "it has no tree or block, and other kinds of topology show no switches; give the output of "
            "ibnetdiscover, or use --nodes with one machine",
        )
    chosen = max(usable, key=lambda entry: entry.cluster_default)
    settings = dict(_settings(chosen, entries.index(chosen)))
    lines = document.lines(settings)
    fabric = fabric_from(source, ((lines[place], one) for place, one in settings.items()))
    if others := [entry.topology for entry in entries if entry is not chosen]:
        problem = f"took the topology {chosen.topology!r} and not {listed(others, 3)}"
        fabric.tell(f"{problem}; for another tree or block, give it alone")
    return fabric


def _settings(entry: _NamedTopology, index: int) -> Iterator[tuple[KeyPath, dict[str, str]]]:
    """Each switch or block as topology.conf would have it."""
    if entry.tree:
        for at, one in enumerate(entry.tree.switches):
            below = {"Switches": ",".join(one.children), "Nodes": ",".join(one.nodes)}
            given = {key: value for key, value in below.items() if value}
            yield (index, "tree", "switches", at), {"SwitchName": one.switch, **given}
    elif entry.block:
        for at, block in enumerate(entry.block.blocks):
            yield (index, "block", "blocks", at), {"BlockName": block.block, "Nodes": ",".join(block.nodes)}
