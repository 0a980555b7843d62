"""The rows of an nccl-tests log, in any layout, with a launcher's prefixes and NCCL's messages among them.

A row is recognised by its own shape, since people paste tables without their headers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from synth.errors import InputError
from synth.files import MANGLED_COLOUR

ITEM_SIZES = {"int8": 1, "uint8": 1, "char": 1, "f8e4m3": 1, "f8e5m2": 1, "half": 2, "bfloat16": 2, "int": 4}
ITEM_SIZES |= {"int32": 4, "uint32": 4, "float": 4, "int64": 8, "uint64": 8, "double": 8}
_TYPES = "|".join(sorted(ITEM_SIZES, key=len, reverse=True))
_OPERATORS = "sum|prod|max|min|avg|mulsum|none"
_LONGEST_LINE = 4000

_BLANKS = re.compile(r"[\t\u00a0\u200b]")
_MESSAGE = re.compile(r":\d+:\d+ \[-?\d+\] (?:\S+ )?[NR]CCL (?:INFO|WARN|TRACE|CALL)\b")
_BANNER = re.compile(r"[NR]CCL version ([\w.+-]+)")
_DATE = re.compile(r"\[?\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.\d]*\]?")
_LAST_FIELD = re.compile(rf"(?:{_TYPES}|{_OPERATORS}|N/A|-?\d+(?:\.\d+)?(?:e[+-]\d+)?)?")
_NUMBER = r"\d{1,15}(?:\.\d{1,15})?(?:[eE][+-]?0?\d{1,2})?"
_FIGURE = rf"(?:{_NUMBER}|N/A|-?nan|inf)"
_CALL = re.compile(rf"(?<![\w.-])(\d{{1,18}}) +(\d{{1,18}}) +({_TYPES})\b(?: +({_OPERATORS})\b)?(.*)")
_ROOT = re.compile(r"-1|\d{1,4}")  # a time below 10000 has decimals
_ONLY_FIGURES = re.compile(rf"(?:^|[:>\]|]) *((?:{_FIGURE} +){{3,}}{_FIGURE}) *$")
_DEVICE = re.compile(r"# +Rank +(\d+) +(?:Group +(\d+) +)?Pid +\d+ +on +(\S+) +device +\d+ +\[[^\]]*\] *(.*)")
_HEADER = re.compile(r"\bsize +count +type\b")
_OUR_OWN = re.compile(r"^# .*, \d+ ranks, \w+ backend \(", re.MULTILINE)
PROGRAM = re.compile(r"(?<![a-z_])([a-z_]{1,30})_perf(?:_mpi)?\b")


class Half(NamedTuple):
    """A row's figures out of place or in place. They keep their digits, which say how exact they are."""

    time: Decimal
    bus: Decimal
    wrong: int | None
    checked: bool


class Line(NamedTuple):
    place: str
    program: str | None
    ranks: int | None  # as the list of devices has it
    size: int
    elements: int
    type: str
    redop: str | None  # None in the old layouts that lack the column
    root: int | None
    out_of_place: Half | None
    in_place: Half | None


@dataclass
class Log:
    lines: list[Line] = field(default_factory=list)
    cards: set[str] = field(default_factory=set)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def cputime_error(source: str) -> InputError:
    return InputError(f"{source}: it holds the CPU's time (-C 1), not the collective's; run it without -C")


def read_log(source: str, text: str) -> Log:
    if _OUR_OWN.search(text):
        raise InputError(f"{source}: this is what `synth run` prints; save its results with -o FILE instead")
    log = Log(versions={"NCCL": banner[1]} if (banner := _BANNER.search(text)) else {})
    program, ranks, per_half = None, None, 4
    devices: dict[int, str | None] = {}  # by rank, its group
    rows: list[tuple[int, str | None, int | None, int, re.Match[str], list[str]]] = []
    for number, line in _without_messages(text):
        if call := _CALL.search(line):
            rows.append((number, program, ranks, per_half, call, call[5].split()))
        elif rows and len(rows[-1][-1]) < 2 * per_half and (rest := _ONLY_FIGURES.search(line)):
            rows[-1][-1].extend(rest[1].split())
        elif device := _DEVICE.search(line):
            devices = devices if int(device[1]) else {}
            devices[int(device[1])] = device[2]
            ranks = (max(devices) + 1) // len(set(devices.values()))
            log.cards.add(device[4].strip())
        elif _HEADER.search(line):
            if "cputime" in line:
                raise cputime_error(source)
            per_half = 8 if "i_min" in line else 4
        elif named := PROGRAM.search(line):
            program = None if "concluded" in line else named[1]

    unfinished = []
    for number, program, ranks, per_half, call, fields in rows:
        root = int(fields.pop(0)) if fields and _ROOT.fullmatch(fields[0]) else None
        second = 8 if len(fields) >= 16 else per_half
        first, last = _half(fields[:4]), _half(fields[second : second + 4])
        size, count = int(call[1]), int(call[2])
        if first:
            log.lines.append(
                Line(f"line {number}", program, ranks, size, count, call[3], call[4], root, first, last)
            )
        if size and not (first and (last or len(fields) <= second)):
            unfinished.append(number)
    if unfinished:
        more = f" and {len(unfinished) - 1} more" * (len(unfinished) > 1)
        log.notes.append(
            f"Cut off or garbled, so read only in part or not at all: line {unfinished[0]}{more}."
        )
    return log


def _half(fields: list[str]) -> Half | None:
    if len(fields) < 4 or not re.fullmatch(rf"(?:{_NUMBER} ){{3}}{_FIGURE}", " ".join(fields)):
        return None
    if not 1e-3 <= float(fields[0]) <= 1e15:
        return None
    # The old layout has the largest rounding error there, which is no count of wrong values.
    is_count = fields[3].isdigit() or ("." in fields[3] and "e+" in fields[3])
    wrong = int(min(float(fields[3]), 1e18)) if is_count else None
    return Half(Decimal(fields[0]), Decimal(fields[2]), wrong, fields[3] != "N/A")


def _without_messages(text: str) -> Iterator[tuple[int, str]]:
    """A row is printed in three parts, so a message can follow a figure directly: `-1node0:7:7 [0] ...`."""
    plain = _BLANKS.sub(" ", MANGLED_COLOUR.sub("", text))
    lines = [_DATE.sub("", line[:_LONGEST_LINE]) for line in plain.split("\n")]
    heads = {at: line[: found.start()] for at, line in enumerate(lines) if (found := _MESSAGE.search(line))}
    hosts = {re.split(r"[\s:>\]]", head)[-1] for head in heads.values() if "  " not in head.strip()}
    hosts |= {device[3] for line in lines if (device := _DEVICE.search(line))}
    for at, line in enumerate(lines):
        if at in heads:
            before, _, glued = heads[at].rpartition(" ")
            own = next((glued[:cut] for cut in range(len(glued)) if glued[cut:] in hosts), None)
            line = f"{before} {_LAST_FIELD.findall(glued)[0] if own is None else own}"
        yield at + 1, _BANNER.sub("", line)
