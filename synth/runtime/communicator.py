"""The object through which a rank calls collectives."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import TracebackType
from typing import Any, Self, TypeAlias

import numpy as np

from synth.arrays import Ints
from synth.collective import NAMES, Collective
from synth.collective.standard import plain_name
from synth.errors import InputError
from synth.files import PathLike
from synth.runtime.backends import backend_class, best_gpu_backend, check_backend
from synth.runtime.backends.base import CACHED_CALLS, Call, Prepared, Shape, title
from synth.runtime.bootstrap.group import AUTO, DEFAULT_TIMEOUT, Group, agree
from synth.runtime.bootstrap.launchers import join
from synth.runtime.bootstrap.schedules import check_schedules
from synth.runtime.buffers import HOST, Buffer, DType, describe, dtype_named, stream_handle
from synth.runtime.calls import TIMED_TYPE, Role, buffer_on, checked_call, stand_in, with_epilogue
from synth.runtime.epilogues import Described, Epilogue, owned_ranges
from synth.runtime.reference import ReferenceData
from synth.runtime.startup import placed
from synth.runtime.startup.tuning import (
    NATIVE,
    SIZES,
    Choice,
    Choices,
    Framework,
    Race,
    StaleTuningError,
    Times,
    TuningFile,
    conditions,
)
from synth.schedule.file import load_schedule
from synth.schedule.sets import ScheduleSet, as_set
from synth.schedule.table import Schedule
from synth.units import check_seconds

Source: TypeAlias = Schedule | ScheduleSet | str | os.PathLike[str]
_BARE = Choice("library", 0)  # with nothing of ours around it, as a benchmark must time it


class Communicator:
    """Runs schedules on one rank of a job. All ranks make it together, and make the same calls in order.

    `schedules` are schedules, sets of them or their files: one for each collective and root that is called.
    `group` defaults to the ranks of torchrun, mpirun or srun. `backend` is `numpy` for the threads of
    `run_threads`, and otherwise `auto`, on the current GPU: the fused kernel within each machine, and
    NCCL between them. A wait that makes no progress for `timeout` seconds raises `CommunicationError`.
    `max_blocks` caps the thread blocks of `fused`. `tuning` is a file that `tune` has written.

    Arrays are contiguous and of any shape. On a GPU a call only enqueues work on `stream`, by default the
    current one of PyTorch for its tensors and of CuPy for other arrays.

        with Communicator("allreduce.json") as communicator:
            communicator.allreduce(gradients, op="avg")
    """

    def __init__(
        self,
        schedules: Source | Iterable[Source],
        group: Group | None = None,
        *,
        backend: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_blocks: int | None = None,
        tuning: PathLike | None = None,
    ) -> None:
        check_seconds("the timeout", timeout)
        if max_blocks is not None and not (isinstance(max_blocks, int) and max_blocks > 0):
            raise InputError(f"max_blocks is {max_blocks!r}; give a whole number, 1 or more")
        sets = _loaded(schedules)
        if backend is None or backend == AUTO:
            backend = getattr(group, "backend", None) or AUTO
        check_backend(backend)
        self.group = group or join(timeout)
        self.rank, self.ranks, self.timeout = self.group.rank, self.group.size, timeout
        check_schedules(sets, backend, self.group, timeout)
        backend = best_gpu_backend(self.group, timeout) if backend == AUTO else backend
        transport = backend_class(backend)
        if transport.on_gpu:
            sets = placed(sets, self.group, backend=backend, timeout=timeout)
        self.schedules = {each.collective: each for each in sets}
        self._parts = roles = [Role(each, self.rank) for each in sets]
        self._roles = {
            (role.schedules.collective.name, role.schedules.collective.root): role for role in roles
        }
        for (name, _), role in list(self._roles.items()):
            if sum(each.collective.name == name for each in sets) == 1:
                self._roles[name, None] = role
        peers = {peer for role in roles for flow in role.flows for peer in flow.peers(self.rank)}
        self.backend = transport(self.group, peers, timeout, max_blocks)
        self.backend_name = self.backend.name or backend
        # The ranks may have been given their schedules in different orders.
        roles.sort(key=lambda role: role.name)
        for role in roles:
            for flow in role.flows:
                self.backend.expect(flow.schedule)
            role.choices = tuple(Choice(self.backend_name, number) for number in range(len(role.flows)))
        self._max_blocks, self._closed = max_blocks, False
        self._spare_array = self.backend.upload(
            np.zeros(2 * max(role.most_units for role in roles), np.int64)
        )
        self._spare = describe(self._spare_array, 0)
        self._prepared = lru_cache(CACHED_CALLS)(self._prepare)
        self._tables: dict[bytes, Any] = {}
        self._ways: dict[str, Callable[[Call], Prepared]] = {
            self.backend_name: self.backend.prepare,
            NATIVE.backend: lambda call: partial(self.backend.run_guarded, call),
        }
        if tuning is not None:
            try:
                self._adopt(self._tuning_file(tuning).load())
            except InputError as error:
                self.close()
                remedy = "; tune(path) writes a new one" if isinstance(error, StaleTuningError) else ""
                raise InputError(f"{error}{remedy}") from None

    def allreduce(
        self,
        send: Any,
        recv: Any = None,
        *,
        op: str = "sum",
        stream: Any = None,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Every rank gets the reduction of all ranks' `send`, or its `epilogue`; in place without `recv`."""
        self.run("allreduce", send, recv, op=op, stream=stream, epilogue=epilogue)

    def owned(self, send: Any, epilogue: Epilogue | None = None) -> list[tuple[int, int]]:
        """The ranges of elements that this rank finishes in an allreduce of `send` with an epilogue.

        Give the `epilogue` if it works on rows. Several ranks may own a range, unless the schedules were
        solved with `one_owner`.
        """
        role, on = self._role("allreduce", None), partial(buffer_on, self.backend.device, stream=0)
        source = on("send", send)
        code = Described.of(epilogue or Epilogue(np.positive), send, on).code(source)
        shape = Shape(role.flows[0], self.rank, source.length, source.dtype, False)
        return list(map(tuple, owned_ranges(with_epilogue(role, shape, code)).tolist()))

    def allgather(self, send: Any, recv: Any, *, stream: Any = None) -> None:
        """Block r of `recv` becomes rank r's `send`; in place if `send` is this rank's block of `recv`."""
        self.run("allgather", send, recv, stream=stream)

    def reducescatter(self, send: Any, recv: Any, *, op: str = "sum", stream: Any = None) -> None:
        """Rank r gets the reduction of block r of all `send`; in place if `recv` is that block."""
        self.run("reducescatter", send, recv, op=op, stream=stream)

    def alltoall(self, send: Any, recv: Any = None, *, stream: Any = None) -> None:
        """Block q of rank r's `recv` becomes block r of rank q's `send`; in place without `recv`."""
        self.run("alltoall", send, recv, stream=stream)

    def broadcast(self, send: Any, recv: Any = None, *, root: int | None = None, stream: Any = None) -> None:
        """Every rank gets the root's `send`; in place without `recv`."""
        self.run("broadcast", send, recv, root=root, stream=stream)

    def reduce(
        self, send: Any, recv: Any = None, *, op: str = "sum", root: int | None = None, stream: Any = None
    ) -> None:
        """The root gets the reduction of all ranks' `send`; in place without `recv`."""
        self.run("reduce", send, recv, op=op, root=root, stream=stream)

    def scatter(self, send: Any, recv: Any, *, root: int | None = None, stream: Any = None) -> None:
        """Rank r gets block r of the root's `send`, which the others may give as None."""
        self.run("scatter", send, recv, root=root, stream=stream)

    def gather(self, send: Any, recv: Any, *, root: int | None = None, stream: Any = None) -> None:
        """Block r of the root's `recv`, which the others may give as None, becomes rank r's `send`."""
        self.run("gather", send, recv, root=root, stream=stream)

    def run(
        self,
        collective: str,
        send: Any,
        recv: Any = None,
        *,
        op: str = "sum",
        root: int | None = None,
        stream: Any = None,
        native: bool = False,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Call a collective by name. With `native`, the backend's library runs its own algorithm instead.

        A rank that has no block of a custom collective passes one unit as `send`, for its length and type.
        """
        self._require_open()
        role = self._roles.get((collective, root)) or self._role(collective, root)
        if native and role.schedules.collective.custom:
            raise InputError(f"no library has a {role.name} of its own; leave native=True out")
        if epilogue is not None and (native or role.name != "allreduce"):
            raise InputError("only an allreduce on a schedule can have an epilogue; leave it out")
        recv = send if recv is None and role.one_array_serves else recv
        self._bind(role, send, recv, op, stream, _BARE if native else None, epilogue)()

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """An array that the peers of `fused` read and write directly; elsewhere an ordinary one.

        All ranks ask together for the same size, and in a call pass the same view of it. Use it only until
        `close`.
        """
        self._require_open()
        lengths = tuple(np.atleast_1d(shape).tolist())
        if not all(isinstance(length, int) and length >= 0 for length in lengths):
            raise InputError(f"the shape is {shape!r}; give whole numbers, 0 or more")
        return self.backend.empty(lengths, _element_type(dtype))

    @contextmanager
    def sharing(self, array: Any) -> Iterator[None]:
        """Within it, an array of the caller's counts as one from `empty`, if CUDA can share its memory.

        All ranks enter it together, with arrays of one size, and leave it between the same two calls.
        """
        self._require_open()
        buffer = buffer_on(self.backend.device, "the array", array, 0)
        end = self.backend.share(buffer.address, buffer.length * buffer.dtype.itemsize)
        try:
            yield
        finally:
            end()

    def tune(
        self,
        path: PathLike | None = None,
        *,
        sizes: Iterable[int] = SIZES,
        framework: Framework | None = None,
    ) -> dict[str, Times]:
        """Time the schedules and NCCL's own collectives at `sizes` bytes, and from now on use the fastest.

        All ranks call it together. A candidate that gives a wrong result is left out, with a warning.
        Rank 0 keeps the times at `path`, and loads them instead if they were
        taken under the same conditions. Returns the seconds per call, by collective, size and choice. The
        host's time counts, so a `framework` that would call NCCL itself is timed doing so.
        """
        self._require_open()
        sizes = list(sizes)
        if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise InputError(f"the sizes are {sizes}; give positive whole numbers of bytes")
        complaint = "the ranks want to tune for different sizes; give all the same"
        agree(sizes, self.group, "start tuning", self.timeout, complaint, InputError)
        wanted = {role.name: role.timed_sizes(sizes) for role in self._parts}
        file = None if path is None else self._tuning_file(path)
        if file:
            try:
                saved = file.load()
                if {name: sorted(times) for name, times in saved.items()} == wanted:
                    return self._adopt(saved)
                raise StaleTuningError(f"{path}: it was tuned for other sizes")
            except StaleTuningError as error:
                if self.rank == 0 and path and os.path.exists(path):
                    warnings.warn(f"{error}; tuning again", stacklevel=2)
            file.check_writable()
        self._add_nccl()
        times = self._adopt(
            {role.name: self._race(role, wanted[role.name], framework) for role in self._parts}
        )
        if file:
            file.save(times)
        return times

    def synchronize(self) -> None:
        """Wait for this rank's calls, with the deadline that a plain stream synchronisation lacks."""
        if not self._closed:
            self.backend.synchronize()

    def close(self) -> None:
        """Finish the calls and free everything. Delete CUDA graphs that hold calls first."""
        self._close(abort=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(abort=error is not None)

    def _close(self, *, abort: bool) -> None:
        if not self._closed:
            self._closed = True
            self.backend.close(abort=abort)

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("the communicator is closed; make a new one")

    def _add_nccl(self) -> None:
        """`fused` can start an `nccl` backend beside itself, which all ranks must do together."""
        if beside := getattr(self.backend, "nccl", None):
            self._ways["nccl"] = beside.prepare

    def _tuning_file(self, path: PathLike) -> TuningFile:
        sets, options = [role.schedules for role in self._parts], [self.backend_name, self._max_blocks]
        found = conditions(sets, self.backend, options, self.group, self.timeout)
        return TuningFile(path, found, self.group, self.timeout)

    def _adopt(self, times: dict[str, Times]) -> dict[str, Times]:
        for role in self._parts:
            role.starts, role.choices = Choices.of(times[role.name])
        self._prepared.cache_clear()
        if any(choice.backend != self.backend_name for role in self._parts for choice in role.choices):
            self._add_nccl()
        return times

    def _race(self, role: Role, sizes: list[int], framework: Framework | None) -> Times:
        per_element, keeper = role.blocks_in_size * TIMED_TYPE.itemsize, framework or self.backend
        data = ReferenceData(
            role.schedules.collective, self.rank, TIMED_TYPE, "sum", sizes[-1] // per_element, role.schedules
        )

        @lru_cache(1)
        def arrays(size: int) -> list[Any]:
            length = size // per_element
            given = data.input(length) if role.inputs else np.zeros(role.passed_inputs * length, TIMED_TYPE)
            return [keeper.upload(given), keeper.upload(data.poison(length))]

        def trial(choice: Choice, size: int, calls: int) -> None:
            send, recv = arrays(size)
            if framework and choice == NATIVE:
                return framework.run(send, recv, calls)
            for _ in range(calls):
                self._bind(role, send, recv, "sum", None, choice)()
            return self.synchronize()

        def is_right(choice: Choice, size: int) -> bool:
            if framework and choice == NATIVE:
                return True  # it is what the framework would do without us
            arrays(size)[1][:] = np.nan
            trial(choice, size, 1)
            return not data.wrong(keeper.download(arrays(size)[1]))

        has_native = self.backend.native and not role.schedules.collective.custom
        backends = [name for name in self._ways if has_native or name != NATIVE.backend]
        if role.schedules.invariant:  # any other would sum in another order
            backends = [self.backend_name]
        return Race(trial, is_right, self.group, self.timeout).run(role.schedules, backends, sizes)

    def _role(self, name: str, root: int | None) -> Role:
        loaded = [role.name for role in self._parts]
        if plain_name(name) not in NAMES and any(role.schedules.collective.custom for role in self._parts):
            if (name, None) in self._roles:
                raise InputError(f"{name} already says which ranks take part; leave the root out")
            raise InputError(f"this communicator has no collective {name!r}, only {', '.join(loaded)}")
        wanted = Collective.named(name, self.ranks, root)
        if role := self._roles.get((wanted.name, root)):
            return role
        if root is None and any(known == wanted.name for known, _ in self._roles):
            raise InputError(f"say which root: this communicator has {', '.join(loaded)}")
        raise InputError(
            f"this communicator has no schedule for {title(wanted)}, only for {', '.join(loaded)}; "
            "solve one and pass it with the others"
        )

    def _bind(
        self,
        role: Role,
        send: Any,
        recv: Any,
        op: str,
        stream: Any,
        choice: Choice | None,
        epilogue: Epilogue | None = None,
    ) -> Prepared:
        device = self.backend.device
        try:
            handle = 0 if device == HOST else stream_handle(stream, send if role.passed_inputs else recv)
            source = buffer_on(device, "send", send, handle) if role.passed_inputs else None
            target = None
            if role.outputs:
                target = source if recv is send and source else buffer_on(device, "recv", recv, handle)
            described = (
                None
                if epilogue is None
                else Described.of(epilogue, send, partial(buffer_on, device, stream=handle))
            )
            return self._prepared(role, source, target, op, handle, choice, described)
        except InputError as error:
            raise InputError(f"{role.schedules.collective.name} on rank {self.rank}: {error}") from None

    def _table(self, array: Ints) -> Buffer:
        """Graphs may hold any table, so none is freed."""
        if (key := array.tobytes()) not in self._tables:
            self._tables[key] = self.backend.table(array)
        return describe(self._tables[key], 0)

    def _prepare(
        self,
        role: Role,
        source: Buffer | None,
        target: Buffer | None,
        op: str,
        stream: int,
        choice: Choice | None,
        epilogue: Described | None,
    ) -> Prepared:
        way, call = checked_call(role, source, target, op, stream, choice)
        if not call.size:
            call = stand_in(role, call, self._spare.address)
        elif epilogue and source and target:
            way, shape = self.backend_name, with_epilogue(role, call.shape, epilogue.code(source))
            busy_on = tuple(array.busy_on for _, array, _ in epilogue.arrays if array.busy_on)
            call = call._replace(
                shape=shape,
                busy_on=call.busy_on + busy_on,
                arguments=epilogue.arguments(shape, source, target, self._table),
            )
        run = partial(self.backend.run_native, call) if choice is _BARE else self._ways[way](call)
        return self.backend.traced(run, f"synth {role.schedules.collective.name} ({way})")


def _element_type(dtype: Any) -> DType:
    """From a name, or a type of NumPy, CuPy or PyTorch."""
    return dtype_named(str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch."))


def as_sets(sources: Source | Iterable[Source]) -> Iterator[ScheduleSet]:
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        yield load_schedule(source) if isinstance(source, str | os.PathLike) else as_set(source)


def _loaded(sources: Source | Iterable[Source]) -> list[ScheduleSet]:
    sets: dict[Collective, ScheduleSet] = {}
    for schedules in as_sets(sources):
        if schedules.collective in sets:
            raise InputError(f"there are two schedules for {title(schedules.collective)}; pass only one")
        sets[schedules.collective] = schedules
    if not sets:
        raise InputError("a communicator needs at least one schedule")
    return list(sets.values())
