"""Where an exporter writes, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from synth.files import replacing

Output: TypeAlias = Path | BinaryIO


@dataclass(frozen=True)
class Exported:
    """The `files` written (none for a stream), `warnings` for the user, and the format's own `figures`."""

    files: list[Path]
    warnings: list[str]
    figures: dict[str, Any] = field(default_factory=dict)


class SummaryTable(NamedTuple):
    """Part of a format's summary. The columns in `numbers` hold figures."""

    rows: list[list[object]]
    header: tuple[str, ...]
    numbers: range


def one_file(output: Output, fill: Callable[[BinaryIO], str | None]) -> Exported:
    """For a format of one file, which `fill` writes. It may return a warning."""
    with replacing(output) if isinstance(output, Path) else nullcontext(output) as stream:
        warning = fill(stream)
    return Exported([output] if isinstance(output, Path) else [], [warning] if warning else [])
