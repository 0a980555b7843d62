"""AdamW as the epilogue of the gradients' allreduce, with each rank keeping the state of what it finishes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from synth.errors import InputError
from synth.files import PathLike
from synth.runtime.bootstrap.group import agree
from synth.runtime.bootstrap.torch import process_group
from synth.runtime.communicator import Source
from synth.runtime.epilogues import Epilogue, Shard
from synth.topology.graph import Topology
from synth.torch.dispatcher import Dispatcher, is_plain
from synth.torch.selection import Members, current
from synth.torch.settings import TorchSettings, disabled

_MOMENTS = "exp_avg", "exp_avg_sq"
_TYPES = torch.float32, torch.bfloat16, torch.float16
_ALIGNMENT = 128  # elements, as matrix products like it


class ShardedAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` for data parallelism, in place of both DDP and the optimiser.

    `step` averages the ranks' gradients, and the rank that finishes a piece of the average updates that piece
    of the parameters before it spreads. All ranks of `group` make it, step and call `state_dict` together.
    They start from the parameters of its first rank. A parameter without a gradient counts as having zeros.
    `topology`, `schedules`, `max_blocks` and `backend` are as for `attach`.
    """

    _step_supports_amp_scaling = True  # so that a GradScaler shows itself

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        group: dist.ProcessGroup | None = None,
        topology: Topology | PathLike | None = None,
        schedules: Source | Iterable[Source] | None = None,
        max_blocks: int | None = None,
        backend: str | None = None,
    ) -> None:
        self._group, self._buckets = process_group(group), list[_Bucket]()
        self._dispatcher, self._is_trained = None, dict[torch.Tensor, bool]()
        if self._group.size() > 1 and not disabled():
            settings = TorchSettings.of(topology, schedules, True, max_blocks, backend, False)
            self._dispatcher = Dispatcher(
                Members.of(self._group), settings._replace(one_owner=True), one_order=False
            )
        super().__init__(params, lr, betas, eps, weight_decay)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        given = {each: each.requires_grad for each in param_group["params"]}
        self._is_trained |= given
        trained = [each for each in given if each.requires_grad]
        for kind in dict.fromkeys((each.device, each.dtype) for each in trained):
            alike = [each for each in trained if (each.device, each.dtype) == kind]
            self._buckets.append(_Bucket(len(self.param_groups) - 1, alike, self._group, self._dispatcher))
        with torch.no_grad():
            for frozen in (each for each in given if not each.requires_grad):
                dist.broadcast(first := frozen.detach().contiguous(), group=self._group, group_src=0)
                frozen.copy_(first)
        if self._dispatcher:
            self._empty_state()

    def _empty_state(self) -> None:
        """It keeps its keys, or torch.distributed.checkpoint would take a step of its own to fill it."""
        self.state.update({each: {} for each, is_trained in self._is_trained.items() if is_trained})

    def __getstate__(self) -> NoReturn:
        raise InputError("a ShardedAdamW holds only a share of its state; save or copy its state_dict()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The gradients stay where the allreduce reads them, which saves a copy."""
        for bucket in self._buckets:
            bucket.zero_gradients()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if hasattr(self, "found_inf"):
            raise InputError(
                "a GradScaler would see only this rank's gradients; train in bfloat16, or use DDP"
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        if any(each.requires_grad != is_trained for each, is_trained in self._is_trained.items()):
            raise InputError(
                "a parameter's requires_grad has changed since ShardedAdamW got it; make a new optimiser, "
                "or leave frozen parameters out and give them to add_param_group when they start to train"
            )
        for bucket in self._buckets:
            bucket.step(self.param_groups[bucket.group])
        if not self._dispatcher:
            super().step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on the host, as `torch.optim.AdamW` has it. It loads on any number of ranks."""
        if not self._dispatcher:
            return super().state_dict()
        members = self._dispatcher.members
        members.exchange(None, "call the optimiser's state_dict, as all ranks must", members.timeout)
        for bucket in self._buckets:
            self.state.update(bucket.gathered_state())
        try:
            return super().state_dict()
        finally:
            self._empty_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._dispatcher:
            return super().load_state_dict(state_dict)
        # PyTorch would put all of it on the GPU, and in the parameters' type.
        super().load_state_dict({**state_dict, "state": {}})
        self._empty_state()
        numbers, parameters = (
            [each for group in groups for each in group["params"]]
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        state = {
            each: state_dict["state"].get(number) for each, number in zip(parameters, numbers, strict=True)
        }
        for bucket in self._buckets:
            bucket.load(state)
        return None


class _Bucket:
    """A group's parameters of one type and their gradients, each end to end, and this rank's moments."""

    def __init__(
        self,
        group: int,
        parameters: list[torch.Tensor],
        ranks: dist.ProcessGroup,
        dispatcher: Dispatcher | None,
    ) -> None:
        self.group, self._parameters, self._ranks, self._dispatcher = group, parameters, ranks, dispatcher
        if not all(is_plain(each) and each.dtype in _TYPES for each in parameters):
            raise InputError(
                "ShardedAdamW takes dense parameters of float32, bfloat16 or float16, and no FSDP2 model"
            )
        if dispatcher:
            members, mine = (
                dispatcher.members,
                f"{sum(each.numel() for each in parameters):,} of {parameters[0].dtype}",
            )
            complaint = (
                "rank {rank} has parameters {mine}, but rank {other} {theirs}; give all the same model"
            )
            agree(mine, members, "make the optimiser", members.timeout, complaint, InputError)
        self._starts = list(
            accumulate((each.numel() + -each.numel() % _ALIGNMENT for each in parameters), initial=0)
        )
        self._values, self._gradients = (parameters[0].new_zeros(self._starts[-1]) for _ in range(2))
        self._views = list(
            zip(parameters, self._split(self._values), self._split(self._gradients), strict=True)
        )
        self._steps, self._sharing = 0, ExitStack()
        with torch.no_grad():
            self._gather_parameters()
            dist.broadcast(self._values, group=ranks, group_src=0)
        if dispatcher:
            if not (selection := dispatcher.selection("allreduce", self._values)):
                raise InputError(
                    f"ShardedAdamW needs an allreduce for {ranks.size()} ranks; give one, or a topology"
                )
            with current(self._values.device):
                for array in self._values, self._gradients:
                    self._sharing.enter_context(selection.communicator.sharing(array))
            self._owned = selection.communicator.owned(self._values)
            length = sum(end - start for start, end in self._owned)
            self.moments = {name: self._values.new_zeros(length, dtype=torch.float32) for name in _MOMENTS}

    def zero_gradients(self) -> None:
        self._gradients.zero_()
        for parameter, _, gradient in self._views:
            parameter.grad = gradient

    def step(self, options: dict[str, Any]) -> None:
        self._gather_parameters()
        for parameter, _, gradient in self._views:
            if parameter.grad is None:
                gradient.zero_()
            elif parameter.grad is not gradient:
                gradient.copy_(parameter.grad.to_dense())
            parameter.grad = gradient
        if not self._dispatcher:
            dist.all_reduce(self._gradients.div_(self._ranks.size()), group=self._ranks)
            return
        if options["amsgrad"] or options["maximize"]:
            raise InputError("ShardedAdamW has neither amsgrad nor maximize; use torch.optim.AdamW with DDP")
        self._steps += 1
        rate, (first, second) = float(options["lr"]), map(float, options["betas"])
        epilogue = Epilogue(
            _update,
            parameters=self._values,
            **{name: Shard(moment) for name, moment in self.moments.items()},
            decay=1 - rate * options["weight_decay"],
            first_rate=1 - first,
            second_rate=1 - second,
            step_size=rate / (1 - first**self._steps),
            correction=(1 - second**self._steps) ** -0.5,
            eps=options["eps"],
        )
        self._dispatcher.allreduce(self._gradients, self._values, "avg", epilogue)
        torch.autograd.graph.increment_version(self._parameters)

    def gathered_state(self) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
        assert self._dispatcher
        moments = []
        for moment in self.moments.values():
            # A piece may have several owners, who hold the same bits.
            whole = moment.new_full((self._starts[-1],), -torch.inf)
            for there, here in self._pieces():
                whole[there] = moment[here]
            self._dispatcher.allreduce(whole, whole, "max")
            moments.append([each.clone() for each in self._split(whole.cpu())])
        for parameter, *own in zip(self._parameters, *moments, strict=True):
            yield (
                parameter,
                {"step": torch.tensor(float(self._steps)), **dict(zip(_MOMENTS, own, strict=True))},
            )

    def load(self, state: dict[torch.Tensor, dict[str, Any] | None]) -> None:
        saved = [state[parameter] for parameter in self._parameters]
        for parameter, own in zip(self._parameters, saved, strict=True):
            if own and any(name not in own or own[name].shape != parameter.shape for name in _MOMENTS):
                raise InputError(
                    f"the state has no moments for a parameter of shape {list(parameter.shape)}; "
                    "load that of an AdamW for this model"
                )
        steps = {int(own["step"]) if own else 0 for own in saved}
        self._steps = max(steps)
        if len(steps) > 1:
            warnings.warn(
                f"synth: the parameters of a group have taken {min(steps)} to {max(steps)} steps, and all "
                "go on from the latter; to keep their counts apart, give them groups of their own",
                stacklevel=3,
            )
        for name, moment in self.moments.items():
            whole = torch.zeros(self._starts[-1], dtype=torch.float32, device="cpu")
            for view, own in zip(self._split(whole), saved, strict=True):
                if own:
                    view.copy_(own[name])
            for there, here in self._pieces():
                moment[here] = whole[there]

    def _gather_parameters(self) -> None:
        """Also after the caller has given a parameter other memory."""
        for parameter, view, _ in self._views:
            if parameter.data_ptr() != view.data_ptr():
                if (parameter.device, parameter.dtype) != (view.device, view.dtype):
                    raise InputError(
                        f"a parameter has become {parameter.dtype} on {parameter.device}; "
                        "make the optimiser after moving or converting the model"
                    )
                parameter.data = view.copy_(parameter)

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [
            flat[start:][: each.numel()].view(each.shape)
            for start, each in zip(self._starts, self._parameters, strict=False)
        ]

    def _pieces(self) -> Iterator[tuple[slice, slice]]:
        """Each owned range, and its place in a shard."""
        places = pairwise(accumulate((end - start for start, end in self._owned), initial=0))
        return ((slice(*there), slice(*here)) for there, here in zip(self._owned, places, strict=True))


def _update(
    gradient: Any,
    parameters: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    decay: float,
    first_rate: float,
    second_rate: float,
    step_size: float,
    correction: float,
    eps: float,
) -> Any:
    exp_avg += first_rate * (gradient - exp_avg)
    exp_avg_sq += second_rate * (gradient * gradient - exp_avg_sq)
    return decay * parameters - step_size * exp_avg / (np.sqrt(exp_avg_sq) * correction + eps)
