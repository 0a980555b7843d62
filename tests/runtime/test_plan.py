"""The promises of a plan that results alone do not show."""

import numpy as np
import pytest

from synth.collective import NAMES, Collective
from synth.runtime.lowering.plan import OFFSET_MASK, Area, make_plan, place
from synth.schedule.dataflow import Dataflow
from synth.schedule.table import Op, Schedule
from synth.topology.symmetry import Symmetry
from tests.runtime.schedules import chain, from_rows, random_schedule


def plans(schedule, count, in_place=False):
    ranks = range(schedule.collective.ranks)
    return [make_plan(Dataflow.of(schedule, rank), rank, count, 4, in_place) for rank in ranks]


def elements(addresses, length):
    return [address + offset for address in addresses for offset in range(length)]


@pytest.mark.parametrize("name", NAMES)
def test_one_aligned_message_per_peer_and_step_that_both_ends_agree_on(name):
    sent, received = [], []
    for plan in plans(random_schedule(name, 5, 3), 400):
        for step in plan.steps:
            sent += [(step.number, plan.rank, message.peer, message.length) for message in step.sends]
            received += [(step.number, message.peer, plan.rank, message.length) for message in step.receives]
            assert all(message.length and message.offset % 4 == 0 for message in step.sends + step.receives)
        assert not ((np.append(plan.combines.operands, plan.combines.targets) & OFFSET_MASK) % 4).any()
    assert sorted(sent) == sorted(received)
    assert len({message[:3] for message in sent}) == len(sent) > 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_what_runs_at_once_on_a_gpu_touches_separate_memory(name, seed):
    for plan in plans(random_schedule(name, 5, seed), 61):
        length, _, _, first_operand, operands, _, first_target, targets = (
            part.tolist() for part in plan.combines
        )
        for step in plan.steps:
            reads, writes = (
                [
                    at
                    for _, area, offset, size in messages
                    for at in elements([Area(area).start + offset], size)
                ]
                for messages in (step.sends, step.receives)
            )
            assert len({*writes}) == len(writes)
            assert not {*reads} & {*writes}
            writer = {}
            for row in step.combines:
                for at in elements(targets[first_target[row] : first_target[row + 1]], length[row]):
                    assert writer.setdefault(at, row) == row
                    assert Area.OUTPUT.start <= at < Area.SCRATCH.start + plan.scratch
            for row in step.combines:
                for at in elements(operands[first_operand[row] : first_operand[row + 1]], length[row]):
                    assert writer.get(at, row) == row


def test_messages_that_lie_side_by_side_are_not_packed():
    for plan in plans(chain("broadcast", 4, chunks=3, slices=8), 9600, in_place=True):
        assert plan.scratch == 0
        assert len(plan.combines.length) == 0


def test_scratch_holds_only_the_slices_in_flight():
    slice_length = 1200
    middle = plans(chain("reduce", 3, chunks=3, slices=64), 64 * slice_length)[1]
    assert middle.scratch == 2 * slice_length


def test_chunks_that_pass_through_in_turn_share_their_scratch():
    chunks = 20
    rows = [(0, 0, 1, chunks, Op.COPY)]
    for chunk in range(chunks):
        rows += [(2 * chunk + 1, 0, 1, chunk, Op.COPY), (2 * chunk + 2, 1, 2, chunk, Op.COPY)]
    blocks, shares = [2] * chunks + [1, 0], [1 / chunks] * chunks + [1, 1]
    relay = plans(from_rows(Collective("scatter", 3, 0), blocks, shares, rows), chunks * 100)[1]
    assert relay.scratch == 100


def test_placed_items_overlap_only_if_their_lives_do_not():
    first, life, size = np.random.default_rng(0).integers(0, [[200], [10], [50]], (3, 300))
    last = first + life
    offset, room = place(first, last, size)
    together = (first[:, None] <= last) & (first <= last[:, None]) & ~np.eye(300, dtype=bool)
    shared = np.minimum.outer(offset + size, offset + size) > np.maximum.outer(offset, offset)
    assert not (together & shared).any()
    assert room <= 1.5 * max(size[(first <= step) & (step <= last)].sum() for step in range(210))


def test_a_rank_of_a_thousand_is_planned_from_the_compact_form(monkeypatch):
    ranks = 1024
    rows = [(0, rank, 0, 0, Op.REDUCE) for rank in range(1, ranks)]
    rotation = Symmetry.of(ranks, [np.roll(np.arange(ranks), 1)])
    schedule = from_rows(Collective("reducescatter", ranks), [0], [1.0], rows, symmetry=rotation)
    monkeypatch.delattr(Schedule, "expanded")
    plan = make_plan(Dataflow.of(schedule, 700), 700, 4, 4, in_place=False)
    (step,) = plan.steps
    arrivals = {Area(area).start + offset: peer for peer, area, offset, _ in step.receives}
    assert [arrivals.get(address, 700) for address in plan.combines.operands] == list(range(ranks))
