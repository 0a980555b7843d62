"""The ranks of a job, the little that they tell each other outside the collectives, and how they agree."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Protocol

from synth.errors import SynthError
from synth.words import listed

AUTO = "auto"
"""In place of a backend's name: the group's own, or else the best that the GPUs allow."""

DEFAULT_TIMEOUT = 300.0
_MOST_SECONDS_BETWEEN_BEATS = 1.0
_MOST_RANKS_NAMED = 16


class CommunicationError(SynthError):
    """A peer is missing, has failed, or disagrees. The communicator cannot be used any more."""


class Group(Protocol):
    """Any object like this can set up a `Communicator`: a few lines wrap mpi4py or torch.distributed.

    One that has an attribute `backend` thereby says what `auto` stands for.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def exchange(self, value: Any, purpose: str, timeout: float) -> list[Any]:
        """Every rank gives a JSON value and gets all of them, in rank order, within `timeout` seconds.

        `purpose` completes an error such as "rank 0 waited 5 s for rank 3 to ...".
        """
        ...


def agree(
    mine: Any,
    group: Group,
    purpose: str,
    timeout: float,
    complaint: str,
    error: type[SynthError] = CommunicationError,
) -> None:
    """Raise on every rank unless all have the same JSON value.

    `complaint` may name `{rank}` and what it has, `{mine}`; the `{others}` that differ; and the first of
    those, `{other}`, with `{theirs}`.
    """
    held = group.exchange(mine, purpose, timeout)
    if others := [rank for rank, theirs in enumerate(held) if theirs != held[group.rank]]:
        ranks = {"rank": group.rank, "other": others[0], "others": name_ranks(others)}
        raise error(complaint.format(mine=mine, theirs=held[others[0]], **ranks))


def from_rank_zero(
    work: Callable[[Callable[[], None]], Any], group: Group, purpose: str, timeout: float, prefix: str = ""
) -> Any:
    """Only rank 0 calls `work`. All ranks get its JSON result, or raise its error, the others with `prefix`.

    Long work calls its argument often, which renews the other ranks' deadline.
    """
    if group.rank:
        while (news := group.exchange(None, purpose, timeout)[0]) is None:
            pass
        if "error" in news:
            raise _kinds(SynthError).get(news["kind"], SynthError)(prefix + news["error"])
        return news["result"]
    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > min(timeout / 10, _MOST_SECONDS_BETWEEN_BEATS):
            group.exchange(None, purpose, timeout)
            last_beat = time.monotonic()

    try:
        result = work(beat)
    except CommunicationError:
        raise
    except Exception as error:
        group.exchange({"error": str(error) or repr(error), "kind": type(error).__name__}, purpose, timeout)
        raise
    group.exchange({"result": result}, purpose, timeout)
    return result


def _kinds(error: type[SynthError]) -> dict[str, type[SynthError]]:
    below = {name: kind for each in error.__subclasses__() for name, kind in _kinds(each).items()}
    return below | {error.__name__: error}


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks, _MOST_RANKS_NAMED)}"
