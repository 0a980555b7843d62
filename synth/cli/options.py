"""The arguments and options that several commands take, spelt the same way in all."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import synth
from synth import files
from synth.errors import InputError, SynthError
from synth.units import positive_size as positive_size

if TYPE_CHECKING:
    from synth.collective import Collective
    from synth.topology.changes import Change
    from synth.topology.flat import Uplink
    from synth.topology.graph import Topology
    from synth.topology.importers.assumptions import Assumptions
    from synth.topology.source import Source

TopologyArgument = Annotated[
    str, Argument(metavar="TOPOLOGY", help="A file in any format, -, or a name that `synth topology` lists.")
]
CollectiveArgument = Annotated[
    str,
    Argument(
        metavar="COLLECTIVE",
        help="allreduce, allgather, reducescatter, alltoall, broadcast, reduce, scatter, gather, or a file.",
    ),
]
ScheduleArgument = Annotated[str, Argument(metavar="FILE", help="A schedule file from `synth solve -o`.")]
Root = Annotated[
    int | None, Option("--root", metavar="RANK", help="The root, where the collective has one. [default: 0]")
]
XmlRoot = Annotated[
    int | None,
    Option("--root", metavar="RANK", help="The root that an XML file must have. [default: inferred]"),
]
Output = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write to this file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Backend = Annotated[
    str | None,
    Option(
        "--backend",
        metavar="NAME",
        help="auto, fused or nccl on GPUs; numpy, torch or mpi on CPUs. "
        "[default: auto, or numpy without a GPU]",
    ),
]
Env = Annotated[
    list[str] | None,
    Option("--env", metavar="NAME=VALUE", help="One of NCCL's variables, as in NCCL_ALGO=Ring."),
]
Timeout = Annotated[
    float, Option("-T", "--timeout", metavar="SECONDS", help="How long a rank waits for another.")
]


@dataclass(frozen=True)
class Shaping:
    """The options of every command that takes a topology. A command asks for them with one parameter."""

    nodes: Annotated[
        int | None, Option("--nodes", metavar="N", help="Repeat a one-machine topology N times.")
    ] = None
    gpus: Annotated[
        str | None, Option("--gpus", metavar="LIST", help="Keep only these ranks, as in 0,1,2,7 or 0-3.")
    ] = None
    groups: Annotated[
        str | None,
        Option("--groups", metavar="GROUPS", help="Run in all at once: '0,2;1,3', every:K or runs:K."),
    ] = None
    slow: Annotated[
        list[str] | None,
        Option("--slow", metavar="DEVICE=SPEED", help="Slow all links of a device, as in gpu3=50%."),
    ] = None
    slow_link: Annotated[
        list[str] | None,
        Option("--slow-link", metavar="A,B=SPEED", help="Set a link's speed, as in gpu0,gpu1=25GB/s."),
    ] = None
    remove: Annotated[
        list[str] | None, Option("--remove", metavar="DEVICES", help="Remove GPUs, switches or machines.")
    ] = None
    remove_link: Annotated[
        list[str] | None, Option("--remove-link", metavar="A,B", help="Remove the link between two devices.")
    ] = None
    assume: Annotated[
        list[str] | None,
        Option(
            "--assume", metavar="KEY=VALUE", help="Replace a guess about an imported file, as in gpu=h100."
        ),
    ] = None
    machine: Annotated[
        str | None, Option("--machine", metavar="TOPOLOGY", help="With a fabric file: what each host is.")
    ] = None
    hosts: Annotated[
        str | None, Option("--hosts", metavar="LIST", help="With a fabric file: the job's, as in n[01-04].")
    ] = None

    @property
    def given(self) -> bool:
        return self != Shaping()

    def load(self, topology: str) -> Topology:
        return self.applied_to(self.read(topology))

    def load_before_and_after(self, topology: str) -> tuple[Topology, Topology | None]:
        """The topology and, if the options slow or remove something, the same without that."""
        source = self.read(topology)
        return self.applied_to(source), self.before_changes(source)

    def before_changes(self, source: Source) -> Topology | None:
        unchanged = replace(self, slow=None, slow_link=None, remove=None, remove_link=None)
        try:
            return None if unchanged == self else unchanged.applied_to(source)
        except InputError:  # groups that fit the remaining ranks need not fit them all
            return None

    def read(self, topology: str) -> Source:
        from synth.topology.source import read_source

        return read_source(topology, self.assumptions(), self.machine, self.hosts)

    def applied_to(self, source: Source) -> Topology:
        from synth.topology.load import shaped

        return shaped(source, self.nodes, self.gpus, list(self.changes()), self.groups)

    def keywords(self) -> dict[str, Any]:
        """Those of `load_topology` that were given."""
        plain = {key: getattr(self, key) for key in ("nodes", "gpus", "groups", "machine", "hosts")}
        checked = {
            "changes": list(self.changes()) or None,
            "assume": self.assumptions() if self.assume else None,
        }
        return {key: value for key, value in (plain | checked).items() if value is not None}

    def uplinks_of(self, source: Source) -> list[Uplink]:
        """A single machine keeps its NICs, so that what is written of it can still be repeated."""
        from synth.topology.flat import FlatTopology

        single = source.content if self.nodes in (None, 1) else None
        return single.uplinks if isinstance(single, FlatTopology) else []

    def assumptions(self) -> Assumptions:
        from synth.documents import Document
        from synth.topology.importers.assumptions import Assumptions

        pairs = [_assignment("--assume", text, "gpu=h100") for text in self.assume or []]
        return Document("--assume", "", each_once("--assume", pairs)).validated(Assumptions)

    def changes(self) -> Iterator[Change]:
        """Links come before devices, so that no option names a device that another has removed."""
        from synth.documents import Document
        from synth.topology.changes import Change

        for key in "slow_link", "slow", "remove_link", "remove":
            option, of_link = f"--{key.replace('_', '-')}", key.endswith("link")
            example = "gpu0,gpu1" if of_link else "gpu3"
            for text in getattr(self, key) or []:
                names, speed = _assignment(option, text, f"{example}=50%") if "slow" in key else (text, None)
                if of_link and names.count(",") != 1:
                    raise InputError(f"{option}: {names!r} is not a link; name its two ends, as in {example}")
                yield Document(option, "", {key: names.split(","), "to": speed}).validated(Change)


def each_once(option: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    values: dict[str, str] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise InputError(f"{option}: {key} is given twice, as {values[key]!r} and {value!r}; keep one")
    return values


def _assignment(option: str, text: str, example: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in text.rpartition("="))
    if not key or not value:
        raise InputError(f"{option}: cannot read {text!r}; write it as in {option} {example}")
    return key, value


def variables(assignments: list[str] | None) -> dict[str, str]:
    """A value may hold an equals sign itself, as in NCCL_IB_HCA==mlx5_0."""
    found = [text.partition("=") for text in assignments or []]
    for name, equals, _ in found:
        if not (name.strip() and equals):
            raise InputError(f"--env: cannot read {name!r}; write it as in --env NCCL_ALGO=Ring")
    return each_once("--env", ((name, value) for name, _, value in found))


def with_shaping(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer must see it: with the fields of `Shaping` in place of its parameter `shaping`."""
    if "shaping" not in inspect.signature(command).parameters:
        return command
    shared = inspect.signature(Shaping, eval_str=True).parameters

    @wraps(command)
    def gathering(**values: Any) -> None:
        shaping = Shaping(**{name: values.pop(name) for name in shared})
        command(shaping=shaping, **values)

    extend(gathering, "shaping", shared.values())
    return gathering


def extend(command: Callable[..., None], replaced: str, added: Iterable[inspect.Parameter]) -> None:
    """Typer then sees the `added` parameters, and not the `replaced` one."""
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [*(parameter for name, parameter in own.items() if name != replaced), *added]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


check_output = partial(files.check_output, option="-o")


def collective_of(text: str) -> str | Collective:
    """What `solve` takes for the argument COLLECTIVE: a name, or else the custom collective in that file."""
    from synth.collective.standard import NAMES, plain_name

    is_path = os.path.exists(text) or "." in text or os.sep in text
    return synth.load_collective(text) if is_path and plain_name(text) not in NAMES else text


@contextmanager
def naming(*arguments: str, special: Mapping[str, str] | None = None) -> Iterator[None]:
    """In an error, each of the `arguments` in backticks becomes its flag: `time_limit` is --time-limit."""
    flags = {name: f"--{name.replace('_', '-')}" for name in arguments} | dict(special or {})
    try:
        yield
    except SynthError as error:
        error.args = (re.sub(r"`([^`\s]+)`", lambda found: flags.get(found[1], found[0]), str(error)),)
        raise
