"""`synth verify`: check a schedule file or an MSCCL XML file."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import synth
from synth.cli import options
from synth.cli.output import heading, print_json
from synth.errors import SynthError
from synth.words import counted

if TYPE_CHECKING:
    from synth.interop.msccl.check import Checked


def verify(
    file: Annotated[str, Argument(metavar="FILE", help="A schedule file, or anybody's MSCCL XML.")],
    target: Annotated[
        str | None,
        Option("--target", metavar="RUNTIME", help="The runtime that must load the XML: executor or msccl."),
    ] = None,
    root: options.XmlRoot = None,
    as_json: options.Json = False,
) -> None:
    """Check exactly that a schedule file or MSCCL XML implements its collective."""
    from synth.interop.msccl.check import Checked, check_file
    from synth.interop.msccl.reader import is_xml

    as_xml = target is not None or root is not None or is_xml(file)
    try:
        found = check_file(file, target, root) if as_xml else synth.load_schedule(file)
    except SynthError as error:
        if as_json:
            print_json({"valid": False, "error": str(error)})
        raise
    if isinstance(found, Checked):
        _print_xml(file, found, target, as_json)
        return
    collective, count = found.collective, len(found.schedules)
    if as_json:
        verdict = {
            "valid": True,
            "collective": collective.name,
            "ranks": collective.ranks,
            "schedules": count,
        }
        print_json(verdict | ({"rounds_to": found.wire.format} if found.wire else {}))
    else:
        print(f"{file} is valid: {counted(count, 'schedule')} for {heading(found.topology, collective)}")
        if found.wire:
            print(found.rounding)


def _print_xml(file: str, checked: Checked, target: str | None, as_json: bool) -> None:
    from synth.interop.msccl.algorithm import errors, modes

    algorithm, findings, root = checked
    faults, collective = errors(findings), checked.collective
    if as_json:
        print_json(
            {
                "valid": not faults,
                "collective": collective,
                "ranks": algorithm.ranks,
                "root": root,
                "target": target,
                "findings": [asdict(finding) for finding in findings],
                **({"error": str(faults[0])} if faults else {}),
            }
        )
    else:
        for finding in findings:
            print(f"{finding.severity}: {finding}")
    verdict = f"valid for {target}" if target else "valid"
    if faults:
        raise SynthError(f"{file} is not {verdict}")
    if not as_json:
        calls = " and ".join("in place" if in_place else "out of place" for in_place in modes(algorithm))
        rooted = "" if root is None else f", for root {root} only"
        print(f"{file} is {verdict}: {collective} on {counted(algorithm.ranks, 'GPU')}, {calls}{rooted}")
