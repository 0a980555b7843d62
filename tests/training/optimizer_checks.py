"""Checks of the sharded AdamW and of Adasum, which `checks` lists for four ranks."""

import copy
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

from synth.errors import InputError
from synth.torch import ShardedAdamW, attach, traffic
from tests.runtime.schedules import two_shot
from tests.training.rank import transformer
from tests.training.runs import (
    PARAMETERS,
    STEPS,
    assert_same_training,
)


def sharded_adamw(rank):
    """Beside DDP with PyTorch's AdamW, through a checkpoint that each loads from the other."""

    def made(kind, **options):
        model = transformer.build(rank.device)
        vectors, matrices = (
            [each for each in model.parameters() if (each.dim() > 1) == side] for side in (0, 1)
        )
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        optimizer = kind(groups, lr=0.01, betas=(0.8, 0.95), eps=1e-5, weight_decay=0.1, **options)
        return DistributedDataParallel(model) if kind is torch.optim.AdamW else model, optimizer

    def trained(model, optimizer):
        return list(transformer.train(model, rank.device, STEPS, optimizer))

    schedule, rest = two_shot(rank.ranks), []
    with rank.world(rank.stock):
        stock, ours = made(torch.optim.AdamW), made(ShardedAdamW, schedules=schedule)
        expected, found = trained(*stock), trained(*ours)
        states = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in (stock, ours)]
        for (model, optimizer), state in zip((ours, stock), states, strict=True):
            optimizer.load_state_dict(copy.deepcopy(state))
            optimizer.param_groups[0]["lr"] = 0.002
            model.zero_grad()  # which takes the gradients out of their buffer
            rest.append(trained(model, optimizer))
        with mock.patch.dict(os.environ, SYNTH_DISABLE="1"):
            disabled = trained(*made(ShardedAdamW))
    for each in found, disabled:
        assert_same_training(each, expected)
    assert rest[0] == pytest.approx(rest[1], rel=2e-3)
    torch.testing.assert_close(
        states[1]["state"], states[0]["state"], rtol=0.02, atol=1e-5, check_device=False
    )
    kept = sum(len(moment) for bucket in ours[1]._buckets for moment in bucket.moments.values())
    assert kept <= 1.1 * 2 * PARAMETERS / rank.ranks


def sharded_adamw_with_care(rank):
    """Ranks that start apart, a frozen layer, a scheduler, accumulation and PyTorch's checkpoints."""

    def trained(kind, **options):
        torch.manual_seed(rank.number)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2)).to(rank.device)
        model[0].requires_grad_(False)
        optimizer = kind(model.parameters(), **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        wrapped = model if options else DistributedDataParallel(model)
        for step in range(3):
            for part in range(2):
                wrapped(rank.tensor([step, part, rank.number])).square().sum().backward()
            optimizer.step()
            scheduler.step()
            model.zero_grad()
            get_optimizer_state_dict(model, optimizer)
        return model, optimizer

    with rank.forced_world():
        stock, _ = trained(torch.optim.AdamW)
        model, optimizer = trained(ShardedAdamW, schedules=two_shot(rank.ranks))
        found, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    torch.testing.assert_close(found, stock.state_dict())
    state["state"][2]["step"] += 1
    with pytest.warns(UserWarning, match="3 to 4 steps"):
        optimizer.load_state_dict(state)
    with pytest.raises(InputError, match="state_dict"):
        copy.deepcopy(optimizer)
    model.bfloat16()
    with pytest.raises(InputError, match="after moving or converting"):
        optimizer.step()
    model.requires_grad_(True)
    with pytest.raises(InputError, match="requires_grad has changed"):
        optimizer.step()


def by_the_paper(gradients):
    if len(gradients) == 1:
        return gradients[0]
    half = 1 << (len(gradients) - 1).bit_length() - 1
    a, b = by_the_paper(gradients[:half]), by_the_paper(gradients[half:])
    return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b


def adasum(rank, groups=((0, 1, 2, 3), (0, 1, 3), (1, 2))):
    def gradient(number):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).to(
            rank.device
        )
        return (
            model,
            lambda model: model(rank.tensor(range(number, number + 5)).sin()).square().sum().backward(),
        )

    alone, found = [gradient(number) for number in range(rank.ranks)], []
    for model, backward in alone:
        backward(model)
    with rank.world(rank.stock):
        for members in groups:
            group = dist.new_group(list(members))
            if rank.number in members:
                model, backward = gradient(rank.number)
                model = DistributedDataParallel(model, process_group=group)
                with warnings.catch_warnings(action="ignore"):  # of the schedules that smaller groups lack
                    attach(model, schedules=rank.files, force=True, adasum=True)
                    backward(model)
                found.append((members, model))
    for members, model in found:
        for ours, *given in zip(
            model.parameters(), *(alone[each][0].parameters() for each in members), strict=True
        ):
            expected = by_the_paper([each.grad.double().flatten().cpu().numpy() for each in given])
            assert ours.grad.flatten().tolist() == pytest.approx(expected.tolist(), rel=1e-4, abs=1e-6)
    assert traffic()["alltoall"].scheduled_calls == 1
