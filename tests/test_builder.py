import re
from pathlib import Path

import pytest

import synth
from tests.runtime.reference import assert_executes
from tests.topologies import GB, US, ring, switch

PAGE = (Path(__file__).parents[1] / "docs/reference/solving.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.partition("## Algorithms by hand")[2], re.S)


def test_the_documented_ring_takes_the_textbook_time():
    exec(EXAMPLES[0], names := {})
    step = (1 + 0.7 + 0.27) * US + 2**27 / (0.75 * 300 * GB)
    assert synth.cost(names["ring"], 2**30) == pytest.approx(2.3 * US + 14 * step)
    assert_executes(names["ring"])


def test_the_documented_hierarchy_takes_three_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[1], names := {})
    assert names["hierarchical"].depth == 3
    assert_executes(synth.load_schedule("hierarchical.json"))


def test_an_alltoall_names_its_blocks():
    program = synth.Program(ring(4), "alltoall")
    for source in range(4):
        for distance in range(1, 4):
            chunk = program.chunk(source, block=4 * source + (source + distance) % 4)
            for hop in range(1, distance + 1):
                chunk = chunk.copy((source + hop) % 4)
    assert program.schedule().depth == 3
    assert_executes(program.schedule())


def test_a_slot_is_not_overwritten_before_its_last_reader():
    program = synth.Program(switch(4), "allreduce")
    first, second, third, fourth = (program.chunk(rank) for rank in range(4))
    total = first.reduce(second).reduce(third).reduce(fourth)
    for rank in range(1, 4):
        total.copy(rank)
    assert program.schedule().sends.step.tolist() == [0, 1, 2, 3, 3, 3]


def test_an_incomplete_or_doubled_algorithm_is_refused():
    program = synth.Program(switch(3), "reduce")
    total = program.chunk(0).reduce(program.chunk(1))
    with pytest.raises(synth.InvalidScheduleError, match="rank 2"):
        program.schedule()
    total.reduce(program.chunk(1), program.chunk(2))
    with pytest.raises(synth.InvalidScheduleError, match="step 1"):
        program.schedule()


def test_misuse_is_named():
    program = synth.Program(switch(3), "allreduce", chunks=2)
    first, second, third = (program.chunk(rank) for rank in range(3))
    both = first.reduce(second)
    for mistake, message in [
        (lambda: first.reduce(third), "written since"),
        (lambda: both.reduce(program.chunk(2, 1)), "same chunk"),
        (lambda: both.copy(0), "to itself"),
        (lambda: both.copy(3), "no rank 3"),
        (lambda: third.reduce(second).reduce(first), "overwritten in step 0"),
        (lambda: synth.Program(switch(3), "allgather").chunk(0, block=1), "does not hold"),
        (lambda: synth.Program(switch(3), "alltoall").chunk(0), "say which"),
    ]:
        with pytest.raises(synth.InputError, match=message):
            mistake()
