"""Epilogues on the host. The emulator and the GPU tests run the same checks on the kernels."""

from dataclasses import replace

import numpy as np
import pytest

import synth
from synth.errors import InputError
from synth.runtime import Communicator, Epilogue, Shard, add_rms_norm, run_threads
from synth.runtime.bootstrap.group import CommunicationError
from synth.runtime.buffers import DTYPES
from synth.schedule.sets import ScheduleSet
from tests.runtime.computing import check_elementwise, check_rms_norm, mask_of, narrow
from tests.runtime.schedules import one_shot, random_schedule, two_shot

SCHEDULES = {
    "one rank": one_shot(1),
    "one shot": one_shot(3).sliced(2),
    "two shots": two_shot(4),
    "narrow wires, which an epilogue does without": narrow(two_shot(3), "float8"),
    **{f"random {seed}": random_schedule("allreduce", 5, seed, rotating=seed % 2) for seed in range(4)},
}


def on_all_ranks(schedules, work):
    return run_threads(schedules.collective.ranks, lambda group: work(Communicator(schedules, group)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_epilogue_gives_what_numpy_does_after_the_sum(name, dtype):
    def work(communicator):
        for shape in (1, 256), (37, 5), (2, 3, 40):
            check_rms_norm(communicator, shape, DTYPES[dtype], in_place=communicator.rank % 2)
        for shape in (3,), (1001,), (19, 7):
            check_elementwise(communicator, shape, DTYPES[dtype])

    on_all_ranks(SCHEDULES[name], work)


def test_with_one_owner_the_ranks_share_the_state_out():
    topology = synth.load_topology("dgx-a100", nodes=2, gpus="0,1,8,9")

    def owners(**options):
        solved = synth.solve(topology, "allreduce", 4096, time_limit=0.2, jobs=1, **options)
        ranges = on_all_ranks(solved, lambda communicator: communicator.owned(np.zeros(1024, np.float32)))
        return sum(mask_of(each, 1024) for each in ranges)

    assert owners().min() > 1
    assert (owners(one_owner=True) == 1).all()


def test_few_rows_get_the_schedule_that_is_fastest_with_whole_rows():
    """One row leaves a single owner, whose link then carries three copies twice, and not once."""
    schedules = ScheduleSet((one_shot(4), replace(two_shot(4), topology=one_shot(4).topology)), (0, 1024))

    def owners(rows):
        data = np.zeros((rows, (1 << 20) // rows), np.float32)
        epilogue = add_rms_norm(data.copy(), data[0].copy())
        return sum(
            mask_of(each, data.size)
            for each in on_all_ranks(schedules, lambda one: one.owned(data, epilogue))
        )

    assert (owners(1) == 4).all()
    assert (owners(4) == 1).all()


DATA = np.zeros((2, 8), np.float32)


@pytest.mark.parametrize(
    ("epilogue", "complaint"),
    [
        (np.negative, "pass Epilogue"),
        (Epilogue(np.cumsum), "cumsum cannot run in a kernel"),
        (Epilogue(lambda total: total.sum()), "the epilogue fails"),
        (Epilogue(lambda total: total if total > 0 else 0), "np.where can"),
        (Epilogue(lambda total: total - np.mean(total)), "that mean cannot"),
        (Epilogue(lambda total: total + DATA), "ndarray is neither one of its arguments"),
        (Epilogue(lambda total: None), "returns the result"),
        (Epilogue(lambda total: total, rate=1), "unexpected keyword"),
        (add_rms_norm(np.zeros(8, np.float32), np.zeros(8, np.float32)), "give it the 16 of the sum$"),
        (add_rms_norm(DATA.copy(), np.zeros(7, np.float32)), "weight has 7 elements"),
        (add_rms_norm(DATA.copy(), np.zeros(8)), "weight has elements of float64"),
        (add_rms_norm(DATA, np.zeros(8, np.float32)), "residual overlaps"),
        (Epilogue(lambda total: (total > 0) + (total > 1)), "not comparisons alone"),
        (Epilogue(lambda total: -(total > 0)), "not comparisons alone"),
        (Epilogue(lambda total: np.multiply(mask := total > 0, 2.0, out=mask)), "cannot hold numbers"),
        (Epilogue(lambda total: np.where(total > 0)), "a condition and two values"),
        (Epilogue(lambda total: np.sqrt(m := total.mean(-1, keepdims=True), out=m)), "changed in place"),
        (add_rms_norm(SPARE := DATA.copy(), SPARE[0]), "changes residual, which overlaps weight"),
        (Epilogue(lambda total, scale: total * scale, scale=np.ones((8, 1), np.float32)), "is a column"),
        (add_rms_norm([1], 1), "residual: a list is not an array"),
        (Epilogue(lambda total, state: state, state=Shard(DATA[0].copy())), "but this rank owns 16"),
    ],
)
def test_a_wrong_epilogue_is_refused_before_anything_is_sent(epilogue, complaint):
    with pytest.raises(InputError, match=complaint):
        on_all_ranks(one_shot(1), lambda communicator: communicator.allreduce(DATA, epilogue=epilogue))


def test_comparisons_and_what_is_made_from_a_row_work_as_in_numpy():
    def function(total, bias, mask):
        shifted = 2 * bias
        shifted += total
        mask[...] = (total > 2) * (total < 9)
        return (total > 0) * 1.0 + (total > 4) + shifted

    data, bias = np.arange(16, dtype=np.float32).reshape(2, 8), np.arange(8, dtype=np.float32)
    found, mask = np.zeros((2, 2, 8), np.float32)
    epilogue = Epilogue(function, bias=bias, mask=mask)
    on_all_ranks(one_shot(1), lambda communicator: communicator.allreduce(data, found, epilogue=epilogue))
    assert (found == np.digitize(data, [1, 5]) + 2 * bias + data).all()
    assert np.flatnonzero(mask).tolist() == [3, 4, 5, 6, 7, 8]


def test_ranks_with_different_rows_are_told():
    def work(communicator):
        data = np.ones((2 << communicator.rank, 8 >> communicator.rank), np.float32)
        communicator.allreduce(data, epilogue=add_rms_norm(data.copy(), data[0].copy()))

    with pytest.raises(CommunicationError, match="rows of 16 bytes"):
        on_all_ranks(one_shot(2), work)
