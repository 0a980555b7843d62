"""One order of summation: judged by the bits that the numpy backend gives, and by NumPy's own sums."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import synth
from synth.collective import Collective
from synth.errors import InputError, InvalidScheduleError
from synth.runtime import Communicator, run_threads
from synth.runtime.buffers import DTYPES
from synth.schedule.sets import ScheduleSet
from synth.schedule.table import Op
from synth.schedule.verify import summation_tree
from synth.solvers.baselines import baselines
from synth.solvers.invariant import likely_trees, placed
from tests.runtime.schedules import from_rows, one_shot, two_shot
from tests.topologies import switch

MACHINES = {
    "one switch": ("dgx-h100", {}),
    "five": ("dgx1", {"gpus": "0,1,3,4,5"}),
    "two machines": ("dgx-a100", {"nodes": 2, "gpus": "0-2,8-11"}),
}


@cache
def solved(machine):
    topology = synth.load_topology(MACHINES[machine][0], **MACHINES[machine][1])
    return synth.solve(topology, "allreduce", ("1KiB", "64MiB"), invariant=True, time_limit=1.5)


def by_tree(tree, inputs):
    if isinstance(tree, int):
        return inputs[tree]
    return sum(by_tree(part, inputs).astype(np.float32) for part in tree).astype(inputs.dtype)


def results(schedule, inputs):
    """On the ranks that get the whole sum, or else joined."""
    name = schedule.collective.name

    def work(group):
        recv = np.zeros(inputs.shape[1] // schedule.collective.blocks, inputs.dtype)
        Communicator(schedule, group).run(name, inputs[group.rank], recv)
        return recv

    found = run_threads(len(inputs), work)
    return {"allreduce": found, "reduce": found[:1], "reducescatter": [np.concatenate(found)]}[name]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_has_the_same_bits_alone_and_anywhere_in_a_batch(machine, dtype):
    schedules = solved(machine)
    row = np.random.default_rng(0).standard_normal((schedules.topology.ranks, 61)).astype(DTYPES[dtype])
    expected = by_tree(summation_tree(schedules.schedules[0]), row)
    for schedule in schedules.schedules:
        for rows in 1, 150:
            for found in results(schedule, np.tile(row, rows)):
                assert found.tobytes() == expected.tobytes() * rows


def test_on_one_switch_it_keeps_the_full_bandwidth():
    schedules = solved("one switch")
    assert summation_tree(schedules.pick(1)) == tuple(range(8))
    assert schedules.predictions[-1].time == pytest.approx(2 * 7 / 8 * 2**26 / (0.83 * 450e9), abs=10e-6)


@pytest.mark.parametrize("name", ["allreduce", "reducescatter", "reduce"])
@pytest.mark.parametrize("seed", range(3))
def test_placements_keep_their_tree(name, seed):
    topology = synth.load_topology("dgx1", gpus=np.random.default_rng(seed).permutation(8)[:6].tolist())
    inputs = np.random.default_rng(seed).standard_normal((6, 600)).astype(DTYPES["bfloat16"])
    tree = list(likely_trees(topology, seed))[-1 - seed]
    *_, last = schedules = tuple(placed(topology, Collective.named(name, 6), tree))
    synth.verify(ScheduleSet(schedules, tuple(range(len(schedules))), invariant=True))
    assert {found.tobytes() for found in results(last, inputs)} == {by_tree(tree, inputs).tobytes()}


def test_a_set_with_two_orders_is_refused():
    rows = [(0, 2, 1, 0, Op.REDUCE), (1, 1, 0, 0, Op.REDUCE), (2, 0, 1, 0, Op.COPY), (2, 0, 2, 0, Op.COPY)]
    nested = from_rows(Collective("allreduce", 3), [0], [1.0], rows)
    assert [summation_tree(each) for each in (nested, one_shot(3), two_shot(3))] == [
        (0, (1, 2)),
        *[(0, 1, 2)] * 2,
    ]
    synth.verify(ScheduleSet((one_shot(3), two_shot(3)), (0, 99), invariant=True))
    with pytest.raises(InvalidScheduleError, match=r"99 bytes and more: chunk 0 adds rank 1 in another way"):
        synth.verify(ScheduleSet((one_shot(3), nested), (0, 99), invariant=True))


def test_a_ring_has_no_one_order_whether_it_is_stored_once_or_written_out():
    ring = next(each for each in baselines(switch(4), Collective("allreduce", 4)) if each.method == "ring")
    assert ring.symmetry.order > 1
    for schedule in ring, ring.expanded():
        assert summation_tree(schedule) is None
        with pytest.raises(InvalidScheduleError, match="not invariant"):
            synth.verify(ScheduleSet((schedule,), invariant=True))


def test_the_mark_is_stored_and_a_delayed_send_breaks_it(tmp_path):
    schedules = solved("one switch")
    synth.save_schedule(schedules, tmp_path / "file")
    assert synth.load_schedule(tmp_path / "file").invariant
    last = schedules.schedules[-1].expanded()
    step = 2 * last.sends.step + (np.arange(len(last.sends.step)) == 0)
    mutated = replace(
        schedules, schedules=(*schedules.schedules[:-1], replace(last, sends=last.sends._replace(step=step)))
    )
    synth.verify(replace(mutated, invariant=False))
    with pytest.raises(InvalidScheduleError, match="not invariant"):
        synth.verify(mutated)


def test_the_command_says_what_it_costs(command):
    assert "It costs at most" in command(
        "solve dgx1 reducescatter --gpus 0-2 --size 1MiB --invariant --time-limit 1"
    )
    assert not synth.solve(switch(2), "allgather", 1024, invariant=True).invariant
    with pytest.raises(InputError, match="no sketch, method, target or `one_owner`"):
        synth.solve("dgx1", "allreduce", invariant=True, method="ring")
