"""Split XML into tags, noting each form that the runtimes' hand-written parser does not take.

Entities are never expanded and nothing outside the text is ever read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from synth.errors import InputError
from synth.files import COLOUR
from synth.interop.msccl.findings import Finding, Severity, quoted
from synth.interop.msccl.targets import DEFAULT_TARGET
from synth.topology.importers.xml_tree import ATTRIBUTE, tag_fault

MOST_TAGS = 2_000_000
_TAG = re.compile(rf"<(/?)([\w:.-]++)((?:\s*+{ATTRIBUTE.pattern})*+)\s*+(?P<empty>/?)>")
_PLAIN_TAG = re.compile(r'<(/?)([\w:.-]++)((?: [\w:.-]++="[^"<\n]*+")*+) ?(?P<empty>/?)>')
_PLAIN_ATTRIBUTE = re.compile(r' ([^=]++)="([^"]*+)"')
_INTEGER = re.compile(r"([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([1-9][0-9]*))")
_MOST_DIGITS = 20


@dataclass(slots=True)
class Tag:
    name: str
    attributes: dict[str, str]
    line: int
    opens: bool
    closes: bool


class Scanner:
    """The tags of one text. `findings` grows as they are read."""

    def __init__(self, source: str, text: str) -> None:
        self.source, self.text = source, COLOUR.sub("", text)
        self.findings: list[Finding] = []
        self.place: tuple[int, ...] = ()  # the GPU, thread block and step being read, as far as known
        self._noted: set[str] = set()
        self._plain_numbers: dict[str, int] = {}
        if colour := COLOUR.search(text):
            line = 1 + text.count("\n", 0, colour.start())
            self.note(line, "the runtimes take no terminal colour codes; use the file itself")

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.source}, line {line}: {message}")

    def note(self, line: int, message: str, severity: Severity = "error") -> None:
        """Only the first line with each fault is noted."""
        if message not in self._noted:
            self._noted.add(message)
            self.findings.append(Finding(severity, "syntax", f"line {line}: {message}", *self.place))

    def tags(self) -> Iterator[Tag]:
        text, position, counted, line = self.text, 0, 0, 1
        for _ in range(MOST_TAGS):
            start = text.find("<", position)
            gap = text[position : len(text) if start < 0 else start]
            if stray := gap.lstrip(" \r\n"):
                self._note_stray(line + text.count("\n", counted, position + len(gap) - len(stray)), stray)
            if start < 0:
                return
            line, counted = line + text.count("\n", counted, start), start
            if text.startswith(("<!--", "<?"), start):
                position = self._skip(start, line)
                continue
            if match := _PLAIN_TAG.match(text, start):
                pairs = _PLAIN_ATTRIBUTE.findall(match[3])
            elif match := _TAG.match(text, start):
                pairs = [(name, value[1:-1]) for name, value in ATTRIBUTE.findall(match[3])]
                self.note(
                    line, "the runtimes need each tag on one line, with single spaces and double quotes"
                )
            else:
                raise self.error(line, tag_fault(text, start))
            position = match.end()
            if (
                len(pairs) > DEFAULT_TARGET.max_attributes
                or position - start > DEFAULT_TARGET.max_value_length
            ):
                self._note_sizes(line, pairs)
            # Of an attribute given twice, the first counts.
            yield Tag(match[2], dict(reversed(pairs)), line, not match[1], bool(match[1] or match["empty"]))
        raise self.error(line, f"more than {MOST_TAGS} tags, the limit; use fewer chunks or instances")

    def word(self, tag: Tag, name: str) -> str:
        if name not in tag.attributes:
            raise self.error(tag.line, f"<{tag.name}> lacks the attribute {name}; add it")
        return tag.attributes[name]

    def number(self, tag: Tag, name: str) -> int:
        """As C's `strtol` reads it, except that text which it would cut short is refused."""
        text = self.word(tag, name)
        if (known := self._plain_numbers.get(text)) is not None:
            return known
        match = _INTEGER.fullmatch(text.strip()) if len(text.strip()) <= _MOST_DIGITS else None
        if not match:
            raise self.error(
                tag.line, f"the runtimes misread {name}={quoted(text)}; write a whole number in plain digits"
            )
        sign, hexadecimal, octal, decimal = match.groups()
        value = int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)
        if octal and value != int(text):
            self.note(
                tag.line, f"{name}={quoted(text)} is octal for {value}; drop the leading zero", "warning"
            )
        else:
            self._plain_numbers[text] = value
        return value

    def flag(self, tag: Tag, name: str) -> bool:
        if (value := self.number(tag, name)) not in (0, 1):
            raise self.error(tag.line, f'{name}="{value}" must be 0 or 1')
        return bool(value)

    def _skip(self, start: int, line: int) -> int:
        closer = "?>" if self.text.startswith("<?", start) else "-->"
        if closer == "?>":
            self.note(line, "the runtimes take no <?xml ...?> declaration; remove it")
        if (end := self.text.find(closer, start + 2)) < 0:
            raise self.error(line, f"this is never closed by {closer}; the file may be truncated")
        return end + len(closer)

    def _note_stray(self, line: int, stray: str) -> None:
        if stray[0] == "\ufeff":
            self.note(line, "the runtimes take no byte-order mark or UTF-16; save the file as plain UTF-8")
        elif stray[0] == "\t":
            self.note(line, "the runtimes take no tabs between elements; use spaces")
        else:
            self.note(line, "the runtimes take only spaces and line ends between elements; remove the rest")

    def _note_sizes(self, line: int, pairs: list[tuple[str, str]]) -> None:
        most, longest = DEFAULT_TARGET.max_attributes, DEFAULT_TARGET.max_value_length
        if len(pairs) > most:
            self.note(line, f"the runtimes keep only {most} attributes of an element; remove the unused ones")
        if any(len(value) > longest for _, value in pairs):
            self.note(line, f"a value of more than {longest} characters overruns the runtimes' parser")
