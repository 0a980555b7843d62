"""From a name to what its file describes. The content, never the name, decides the format."""

from __future__ import annotations

import os
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from synth.documents import STARTS_AS_JSON, Document, KeyPath, PlacedError, placed, suggestion
from synth.errors import GuessWarning, InputError
from synth.files import PathLike, read_text
from synth.shipped import shipped
from synth.topology.flat import VERSION, FlatTopology, flat_form, name_from
from synth.topology.importers.assumptions import Assumptions
from synth.topology.importers.fabric.network import Fabric
from synth.topology.importers.foreign import foreign_format
from synth.topology.importers.formats import format_names, has_own_key, is_own_form, read_fabric, read_machine
from synth.topology.kinds import STEP_OVERHEAD
from synth.topology.machine import Machine
from synth.topology.ranges import RangedTopology, expand_names
from synth.topology.template.cluster import (
    CabledCluster,
    Cluster,
    GroupForm,
    MachineGroup,
    Template,
    changed,
    is_template,
)
from synth.topology.template.fabrics import BUILT_KINDS, FabricFile

MOST_FILE_BYTES = 32 << 20
MOST_INCLUDES = 8
_STANDARD_INPUT = "/dev/stdin"
_OWN_FORMS = "JSON or YAML with the keys gpus and links or with machine and nodes"


@dataclass(frozen=True)
class Source:
    """What a file describes, with nothing repeated yet, and its `document` to place errors in."""

    document: Document
    content: FlatTopology | Cluster | CabledCluster
    description: str = ""
    credit: str = ""

    @classmethod
    def of(cls, document: Document, flat: FlatTopology) -> Source:
        name = flat.name or name_from(Path(document.source).stem)
        return cls(document, flat.model_copy(update={"name": name}), flat.description, flat.source)


def read_source(
    name: PathLike,
    assume: Assumptions | None = None,
    machine: PathLike | None = None,
    hosts: str | None = None,
) -> Source:
    """Read a file, a catalog entry or, for `-`, standard input. `machine` and `hosts` go on a fabric file."""
    reader = _SourceReader(assume or Assumptions())
    source = reader.read(
        os.fspath(name), None if machine is None else reader.machine(os.fspath(machine)), hosts
    )
    if (machine is not None or hosts is not None) and not isinstance(source.content, CabledCluster):
        problem = f"--machine and --hosts need a fabric: {' or '.join(format_names('fabric'))}"
        raise source.document.error((), problem)
    if reader.assume.needs_import and not reader.imported:
        problem = (
            "it gives every figure, so --assume does not apply, except for gpu, fabric, p2p and sharp; "
            "edit the file, or use --slow"
        )
        raise source.document.error((), problem)
    return source


def can_be_read_again(name: PathLike) -> bool:
    """Unlike standard input or another pipe."""
    return name != "-" and (os.path.isfile(name) or not os.path.exists(name))


def catalog() -> dict[str, Path]:
    """The topologies that ship with the package, by name."""
    return shipped("topologies", ".yaml")


@dataclass(frozen=True)
class _SourceReader:
    """Reads files named from within `folder`, by the templates in `includers`."""

    assume: Assumptions
    folder: str = ""
    includers: tuple[str, ...] = ()
    imported: list[str] = field(default_factory=list)

    def read(self, name: str, machine: FlatTopology | None = None, hosts: str | None = None) -> Source:
        label, path = self._find(name)
        text = read_text(path, MOST_FILE_BYTES)
        if not is_own_form(text):
            if (flat := read_machine(label, text, self.assume)) is not None:
                self.imported.append(label)
                return Source.of(Document(label, "", None), self.assume.applied_to(flat))
            if (fabric := read_fabric(label, text)) is not None:
                return Source(Document(label, "", None), self._cabled(fabric, machine, hosts))
        document = _own_document(label, text)
        if "schedules" in document.data:
            raise document.error((), "this is a schedule file; give a topology file or a catalog name")
        if "format" in document.data:
            raise document.error(
                ("format",), "this is another kind of file; give a topology or a catalog name"
            )
        document.check_version(VERSION)
        if not is_template(document.data):
            flat = document.validated(RangedTopology).flat
            with document.placing_errors(), placed(()):
                return Source.of(document, self.assume.applied_to(flat))
        template = document.validated(Template)
        folder = "" if path == _STANDARD_INPUT else os.path.dirname(path)
        inner = replace(self, folder=folder, includers=(*self.includers, os.path.realpath(path)))
        with document.placing_errors():
            content = inner._template(template, template.name or name_from(Path(label).stem), machine, hosts)
        return Source(document, content, template.description, template.source)

    def machine(self, machine: str | RangedTopology) -> FlatTopology:
        if isinstance(machine, RangedTopology):
            return self.assume.applied_to(machine.flat)
        content = self.read(machine).content
        if not isinstance(content, FlatTopology):
            raise InputError(f"{machine} is a cluster already; name one machine")
        return content

    def _find(self, name: str) -> tuple[str, str]:
        """What messages call the file, and its path."""
        if name == "-" and not self.includers:
            return "standard input", _STANDARD_INPUT
        label = path = os.path.join(self.folder, os.path.expanduser(name))
        entries = catalog()
        if not os.path.isfile(path) and name.lower() in entries:
            label, path = name, str(entries[name.lower()])
        if not name or not os.path.lexists(path):
            hint = f"{suggestion(name, entries)} The catalog has {', '.join(entries)}"
            raise InputError(f"{label}: there is no such file or catalog entry{hint}")
        if self.includers and not os.path.isfile(path):
            raise InputError(f"{label} is not a regular file")
        if os.path.realpath(path) in self.includers:
            raise InputError(f"{label} includes itself; name a file that describes the machine")
        if len(self.includers) > MOST_INCLUDES:
            raise InputError(f"templates include one another more than {MOST_INCLUDES} deep")
        return label, path

    def _assuming(self, *defaults: Assumptions) -> _SourceReader:
        """What the caller assumes wins over what a template does, and a later default over an earlier one."""
        given = {key: value for one in (*defaults, self.assume) for key, value in one if value is not None}
        return replace(self, assume=self.assume.model_copy(update=given))

    def _template(
        self, template: Template, name: str, machine: FlatTopology | None, hosts: str | None
    ) -> FlatTopology | Cluster | CabledCluster:
        if isinstance(template.fabric, FabricFile):
            reader = self._assuming(template.assumed)
            with placed(("machine",)):
                machine = machine or (reader.machine(template.machine) if template.machine else None)
            with placed(("fabric",)):
                fabric = self._fabric(template.fabric.path)
            template.check_for_fabric_file()
            cabled = reader._cabled(fabric, machine, template.hosts if hosts is None else hosts)
            return replace(cabled, name=name, step_overhead=template.step_overhead, changes=template.changes)

        groups, imported_before = [], len(self.imported)
        for place, form in template.groups.items():
            assert form.machine is not None
            with placed((*place, "machine")):
                flat = self._assuming(template.assumed, form.assumed).machine(form.machine)
                model = Machine.of(flat)
            groups.append(_group(model, form, place))
        for place, form in {(): template, **template.groups}.items():
            if form.assume.needs_import and len(self.imported) == imported_before:
                raise PlacedError((*place, "assume"), "no machine here is imported; use changes instead")
        step_overhead = template.step_overhead
        if step_overhead is None:
            step_overhead = max(group.machine.step_overhead for group in groups) or STEP_OVERHEAD
        if not template.is_one_machine:
            return Cluster(name, tuple(groups), step_overhead, template.fabric, template.changes)
        topology = changed(replace(flat.topology(), name=name, step_overhead=step_overhead), template.changes)
        return FlatTopology.model_validate(flat_form(topology, flat.uplinks))

    def _fabric(self, name: str) -> Fabric:
        if not os.path.isfile(path := os.path.join(self.folder, os.path.expanduser(name))):
            hint = f"{suggestion(name, BUILT_KINDS)} The kinds are {', '.join(BUILT_KINDS)}"
            raise InputError(f"{name!r} is neither a file nor a kind of fabric{hint}")
        if (fabric := read_fabric(path, text := read_text(path, MOST_FILE_BYTES))) is None:
            foreign = foreign_format(text)
            neither = f"{path} is neither {' nor '.join(format_names('fabric'))}"
            raise InputError(f"{path}: {foreign}" if foreign else neither)
        return fabric

    def _cabled(self, fabric: Fabric, machine: FlatTopology | None, hosts: str | None) -> CabledCluster:
        self.imported.append(fabric.source)
        if machine is None:
            problem = f"it does not say what is inside a machine; took {fabric.default_machine}"
            warnings.warn(
                f"{fabric.source}: {problem}; override with --machine NAME", GuessWarning, stacklevel=1
            )
            machine = self.machine(str(catalog()[fabric.default_machine]))
        return CabledCluster(fabric, machine, hosts, self.assume)


def _own_document(label: str, text: str) -> Document:
    """Faults of syntax and unknown keys are told only of a text that is meant to be in a form of ours."""
    is_ours = is_own_form(text) and (has_own_key(text) or re.search('"(gpus|machines?|format)"', text))
    foreign = None if is_ours else foreign_format(text)
    if not foreign and (has_own_key(text) or not text.strip() or STARTS_AS_JSON.match(text)):
        if isinstance((document := Document.parse(label, text)).data, dict):
            return document
    elif not foreign:
        with suppress(InputError):
            document = Document.parse(label, text)
            if isinstance(document.data, dict) and any(map(_is_near_own_key, document.data)):
                return document
    *others, last = _OWN_FORMS, *format_names("machine", "fabric")
    problem = foreign or f"this is not a topology; expected {', '.join(others)}, or {last}"
    raise InputError(f"{label}: {problem}")


def _is_near_own_key(key: str) -> bool:
    return (
        suggestion(key, [*RangedTopology.model_fields, *Template.model_fields, "format", "schedules"]) != "."
    )


def _group(machine: Machine, form: GroupForm, place: KeyPath) -> MachineGroup:
    if form.rails is not None:
        if len(form.rails) != len(machine.ports):
            problem = f"the machine has {len(machine.ports)} uplinks; list a rail for each"
            raise PlacedError((*place, "rails"), problem)
        machine = replace(machine, rails=tuple(form.rails))
    names = [name for pattern in form.names or [] for name in expand_names(pattern)]
    if joined := next((name for name in names if re.search("[,;|]", name)), None):
        raise PlacedError(
            (*place, "names"), f"{joined!r} has a separator in it; list the hosts, as in [a, b]"
        )
    return MachineGroup(machine, form.nodes or len(names) or 1, names, place)
