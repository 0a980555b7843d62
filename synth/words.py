"""Counts and lists as messages write them."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[object], most: int = 9) -> str:
    """Cut short if there are many.

    >>> listed(range(5), 3)
    '0, 1, 2 and 2 more'
    """
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
