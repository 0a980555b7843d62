"""Checks of `attach`, and the lists of all that four ranks check together, on the host or on GPUs.

They compare only after their last collective, so that a rank with a wrong result leaves none waiting.
"""

import os
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import synth.torch
from synth.errors import InputError
from synth.runtime import Communicator
from synth.runtime.startup.tuning import NATIVE, Choice
from synth.topology.graph import Link, Topology
from synth.torch import attach, private, selection, traffic
from synth.torch.settings import TorchSettings
from tests.training.group_checks import (
    bound_device,
    covered_calls,
    group,
    invariant,
    nearly_even,
    negated,
    one_order,
    other_calls,
    other_spellings,
    overlap,
    split_group,
    subgroups,
    tuned,
)
from tests.training.optimizer_checks import adasum, sharded_adamw, sharded_adamw_with_care
from tests.training.rank import transformer
from tests.training.runs import (
    PARAMETERS,
    STEPS,
    STOCK_LOSSES,
    UNITS,
    assert_same_training,
    losses,
    scheduled,
    stock_losses,
    wrapped,
)


def attached(way, dtype, rank):
    with rank.world(rank.stock):
        STOCK_LOSSES[way, dtype] = expected = losses(rank, wrapped(rank, way, dtype))
        model = wrapped(rank, way, dtype)
        attach(model, schedules=rank.files, force=True)
        with mock.patch.object(Communicator, "run", autospec=True, side_effect=Communicator.run) as run:
            found = losses(rank, model)
    assert_same_training(found, expected, dtype)
    carried, whole = scheduled(), STEPS * PARAMETERS * dtype.itemsize
    assert run.call_count == sum(calls for calls, _ in carried.values())
    if way == "ddp":
        assert carried == {"allreduce": (mock.ANY, whole)}
        assert run.call_count > 2 * STEPS, "there should be several buckets"
    else:
        # Shards are padded, and the root stays whole for the backward pass.
        assert carried == {
            "reducescatter": (STEPS * UNITS, pytest.approx(whole, rel=0.01)),
            "allgather": (STEPS * (2 * UNITS - 1), mock.ANY),
        }


def hybrid(rank):
    expected, steps = stock_losses(rank, "ddp", torch.float32), 3
    with rank.world(rank.stock):
        attach(model := wrapped(rank, "hybrid"), schedules=rank.files, force=True)
        found = losses(rank, model, steps)
    assert_same_training(found, expected)
    assert scheduled()["allreduce"][0] == steps * UNITS


def other_release(rank):
    """Without a private part, everything runs on stock PyTorch."""
    expected = stock_losses(rank, "ddp", torch.float32)
    with mock.patch.dict(private.PARTS, dict.fromkeys(private.PARTS, ("torch.distributed:_gone",))):
        for way in "ddp", "fsdp":
            with rank.world(rank.stock), pytest.warns(match=r"stays with stock.* no torch.distributed._gone"):  # noqa: PT031
                attach(model := wrapped(rank, way), schedules=rank.files, force=True)
                assert_same_training(losses(rank, model, 2), expected)
        with pytest.warns(match="the process group stays with stock"), rank.forced_world():
            dist.all_reduce(total := rank.tensor([rank.number]))
    assert (total.item(), traffic()) == (6, {})


def rigged(seconds):
    """Times in which the library takes 1 at every size, and the schedule as given."""
    times = {size: {NATIVE: 1.0, Choice("any", 0): each} for size, each in seconds.items()}
    return mock.patch.object(Communicator, "tune", side_effect=lambda *_, **__: {"allreduce": times})


def divided(rank):
    """The first step's one bucket goes to the schedule, and the later, smaller ones to the library."""
    expected = stock_losses(rank, "ddp", torch.float32)
    with rank.world(rank.stock), rigged({1 << 10: 2.0, 1 << 15: 0.95, 1 << 16: 0.5}):
        model = DistributedDataParallel(transformer.build(rank.device), bucket_cap_mb=0.02)
        attach(model, schedules=rank.files)
        found = losses(rank, model, 3)
    assert_same_training(found, expected)
    carried = traffic()["allreduce"]
    assert (carried.scheduled_bytes, carried.stock_bytes) == (4 * PARAMETERS, 2 * 4 * PARAMETERS)


def left_alone(rank):
    """DDP takes only one hook, so it shows here that it has none."""
    cases = [
        (rigged({1 << 10: 2.0, 1 << 20: 0.95}), {"schedules": rank.files}),
        (mock.patch.dict(os.environ, SYNTH_DISABLE="1"), {"schedules": "missing.json", "force": True}),
        (mock.patch.object(selection.startup, "synthesize", side_effect=AssertionError), {}),
    ]
    with rank.world(rank.stock):
        for context, options in cases:
            with context:
                attach(model := wrapped(rank, "ddp"), **options)
            model.register_comm_hook(None, lambda state, bucket: None)
    with rank.forced_world(SYNTH_DISABLE="1"):
        dist.all_reduce(total := rank.tensor([rank.number]))
    assert (total.item(), traffic()) == (6, {})


def fsdp_left_to_the_library(rank):
    expected = stock_losses(rank, "fsdp", torch.float32)
    with rank.world(rank.stock):
        attach(model := wrapped(rank, "fsdp"))
        found = losses(rank, model, 2)
    assert_same_training(found, expected)
    assert [(each.scheduled_calls, each.stock_calls) for each in traffic().values()] == [(0, 10), (0, 6)]


def topology_of_a_subgroup(rank):
    """On a ring of four, opposite ranks have no link."""
    gpus = list("abcd")
    ring = Topology.from_links("ring", gpus, [], [Link(a, b, 1e9, 1e-6) for a, b in ("ab", "bc", "cd", "da")])
    with rank.world(rank.stock), warnings.catch_warnings(record=True, action="always") as said:
        opposite, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        model = DistributedDataParallel(transformer.build(rank.device), process_group=opposite)
        attach(model, ring)
        with pytest.raises(InputError, match="among the GPUs of these ranks"):
            attach(model, ring, force=True)
    assert any("allreduce of 2 ranks stays with PyTorch" in str(each.message) for each in said) == (
        rank.number < 2
    )


def refusals(rank):
    with rank.world(rank.stock):
        model = wrapped(rank, "ddp")
        with pytest.raises(InputError, match="this Bert is neither in DistributedDataParallel nor under"):
            attach(model.module)
        with pytest.raises(InputError, match=r"nowhere\.json"):
            attach(model, schedules="nowhere.json")
        with pytest.raises(InputError, match=r"nowhere\.yaml"):
            attach(model, "nowhere.yaml")
        for name in "SYNTH_FORCE", "SYNTH_DISABLE", "SYNTH_MAX_BLOCKS", "SYNTH_BACKEND":
            with (
                mock.patch.dict(os.environ, {name: "lots"}),
                pytest.raises(InputError, match=f"{name} is 'lots'"),
            ):
                attach(model)
    with rank.world("synth"), pytest.raises(InputError, match="serves this model already"):
        attach(wrapped(rank, "ddp"))
    with pytest.raises(InputError, match="no process group yet"):
        synth.torch.TorchGroup()


def direct(way, rank):
    """After the first steps, the peers reach every bucket and every unsharded tensor where it lies."""
    from synth.runtime.backends.fused.registration import Registry

    expected, seen, shared = stock_losses(rank, way, torch.float32), {}, Registry.shared

    def watched(registry, call):
        found = seen[call.shape.flow.collective.name] = shared(registry, call)
        return found

    with rank.world(rank.stock), mock.patch.object(Registry, "shared", watched):
        attach(model := wrapped(rank, way), schedules=rank.files, force=True)
        found = losses(rank, model, 5)
    assert_same_training(found, expected)
    assert {name: (bool(each.inputs), bool(each.outputs)) for name, each in seen.items()} == (
        {"allreduce": (True, True)}
        if way == "ddp"
        else {"allgather": (False, True), "reducescatter": (True, False)}
    )


def ddp_options(rank):
    """Each gives the gradients of stock DDP. Under `join`, rank r has r + 1 batches."""

    def gradients(attached, divide=None, accumulate=False, sparse=False, **options):
        torch.manual_seed(0)
        inner = torch.nn.Sequential(torch.nn.Embedding(8, 3, sparse=sparse), torch.nn.Linear(3, 2))
        if options.get("find_unused_parameters"):
            inner.unused = torch.nn.Parameter(torch.ones(2))
        model, found = DistributedDataParallel(inner.to(rank.device), **options), []
        if attached:
            attach(model, schedules=rank.files, force=True)
        with nullcontext() if divide is None else model.join(divide_by_initial_world_size=divide):
            for step in range(3 if divide is None else rank.number + 1):
                with model.no_sync() if accumulate and step == 1 else nullcontext():
                    model(rank.tensor([rank.number, step], torch.int64)).square().sum().backward()
                found += [
                    each.grad.to_dense().flatten().clone()
                    for each in model.parameters()
                    if each.grad is not None
                ]
        return torch.cat(found)

    cases = [{"divide": False}, {"divide": True}, {"accumulate": True}, {"sparse": True}]
    cases += [{name: True} for name in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph")]
    with rank.world(rank.stock):
        pairs = [(gradients(True, **case), gradients(False, **case)) for case in cases]
        (hooked := wrapped(rank, "ddp")).register_comm_hook(None, lambda state, bucket: None)
        with pytest.raises(InputError, match="DDP takes one hook"):
            attach(hooked, schedules=rank.files, force=True)
    for case, (found, expected) in zip(cases, pairs, strict=True):
        torch.testing.assert_close(found, expected, msg=str(case))


def fsdp_options(rank):
    def gradients(attached, factor=None, accumulate=False, **options):
        torch.manual_seed(0)
        model, mesh = (
            torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)),
            init_device_mesh("cpu", (4,)),
        )
        for module in (*model, model):
            fully_shard(module, mesh=mesh, **options)
            if factor:
                module.set_gradient_divide_factor(factor)
                module.set_force_sum_reduction_for_comms(True)
        if attached:
            attach(model, schedules=rank.files, force=True)
        for step in range(3):
            model.set_requires_gradient_sync(not (accumulate and step == 1))
            model(torch.full((2, 5), rank.number + step / 2)).square().sum().backward()
        return torch.cat([each.grad.full_tensor().flatten() for each in model.parameters()])

    halves = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    cases = [
        {"factor": 3.0},
        {"accumulate": True},
        {"mp_policy": halves},
        {"reshard_after_forward": False},
        {"reshard_after_forward": 2},
    ]
    with rank.world(rank.stock):
        pairs = [(gradients(True, **case), gradients(False, **case)) for case in cases]
    for case, (found, expected) in zip(cases, pairs, strict=True):
        torch.testing.assert_close(found, expected, msg=str(case))


def backend_setting(rank):
    """It reaches the synthesis, and through the group the communicator."""
    with rank.world(rank.stock):
        members = selection.Members(dist.group.WORLD, dist.HashStore(), range(4), 5)
    for settings, expected in (TorchSettings.of(backend="fused"), "fused"), (TorchSettings.of(), "auto"):
        with (
            mock.patch.object(selection, "current"),
            mock.patch.object(selection, "agree"),
            mock.patch.object(selection.startup, "synthesize", return_value=[]) as synthesize,
            warnings.catch_warnings(action="ignore"),
        ):
            selection.select("allreduce", torch.device("cuda"), members, settings)
        assert (synthesize.call_args.kwargs["backend"], members.backend) == (expected, expected)
    with mock.patch.dict(os.environ, SYNTH_BACKEND="nccl"):
        assert TorchSettings.of().backend == "nccl"


def out_of_the_box(way, rank):
    """No files and no settings: synthesis and tuning at the first call, whichever side then wins."""
    expected, cache = stock_losses(rank, way, torch.float32), rank.folder / f"cache-{way}"
    with rank.world(rank.stock, SYNTH_CACHE=str(cache)), warnings.catch_warnings(record=True) as said:
        attach(model := wrapped(rank, way))
        found = losses(rank, model)
    assert_same_training(found, expected)
    assert not [each.message for each in said if "stays with PyTorch" in str(each.message)]
    tunings = set(cache.glob("tuning-*.json"))
    solved = sorted(synth.load_schedule(path).collective.name for path in set(cache.glob("*.json")) - tunings)
    assert solved == (["allreduce"] if way == "ddp" else ["allgather", "reducescatter"])
    assert len(tunings) == len(solved)


ANYWHERE = {
    **{
        f"{way}-{name}": partial(check, getattr(torch, name))
        for name in ("float32", "bfloat16")
        for way, check in [
            ("ddp", partial(attached, "ddp")),
            ("fsdp", partial(attached, "fsdp")),
            ("group", group),
        ]
    },
    **{
        check.__name__: check
        for check in (
            overlap,
            covered_calls,
            other_spellings,
            nearly_even,
            one_order,
            divided,
            subgroups,
            hybrid,
            split_group,
            other_calls,
            tuned,
            adasum,
            sharded_adamw,
            invariant,
        )
    },
}
ON_THE_HOST = {
    check.__name__: check
    for check in (
        sharded_adamw_with_care,
        left_alone,
        fsdp_left_to_the_library,
        topology_of_a_subgroup,
        refusals,
        backend_setting,
        ddp_options,
        fsdp_options,
        negated,
        bound_device,
        other_release,
    )
}
ON_GPUS = {
    f"{way}-{check.__name__}": partial(check, way)
    for check in (direct, out_of_the_box)
    for way in ("ddp", "fsdp")
}
