"""A user's own solver runs under the verifier, the cost model and the bound."""

import itertools
import threading
from dataclasses import replace

import pytest

import synth
from tests.runtime.reference import assert_executes
from tests.topologies import GB, US, switch


def chain(topology, collective, size, last=None):
    program = synth.Program(topology, collective)
    chunk = program.chunk(0)
    for rank in range(1, last or topology.ranks):
        chunk = chunk.copy(rank)
    return program


def fan(topology, collective, size):
    program = synth.Program(topology, collective)
    for rank in range(1, topology.ranks):
        program.chunk(0).copy(rank)
    return program.schedule()


def test_it_is_sliced_costed_bounded_and_saved(tmp_path):
    size = 1 << 26
    solved = synth.solve(switch(4), "broadcast", size, method=chain, time_limit=60)
    (found,), schedule = solved.predictions, solved.pick(size)
    pipelined = [(2 + slices) * (US + size / slices / (100 * GB)) for slices in range(1, 257)]
    assert found.time == pytest.approx(pipelined[schedule.slices - 1])
    assert size / (100 * GB) <= found.bound <= found.time <= 1.005 * min(pipelined)
    assert_executes(solved)
    synth.save_schedule(solved, tmp_path / "own.json")
    assert (
        synth.load_schedule(tmp_path / "own.json").pick(size).method == solved.settings["method"] == "chain"
    )


def test_a_closure_that_cannot_be_pickled_is_asked_for_each_size_and_the_fastest_serves():
    lock, asked = threading.Lock(), []

    def both(*arguments):
        with lock:
            asked.append(arguments[2])
        yield from (chain(*arguments), fan(*arguments))

    solved = synth.solve(switch(4), "broadcast", (4**5, 4**13), method=both, time_limit=60)
    assert asked == [4**power for power in range(5, 14)]
    assert (solved.pick(4**5).depth, solved.pick(4**13).depth) == (1, 3)


def test_a_lambda_loses_to_a_baseline_and_is_still_returned():
    solved = synth.solve(switch(4), "broadcast", 8, method=lambda *given: [chain(*given)])
    assert solved.pick(8).method == "function"
    assert solved.predictions[0].time == pytest.approx(3 * solved.predictions[0].baseline_time, rel=1e-3)


def test_it_is_costed_on_the_topology_that_was_asked_for():
    ready = fan(switch(4).with_step_overhead(0), "broadcast", 8)
    solved = synth.solve(switch(4), "broadcast", 8, method=lambda *_: ready, backend="nccl")
    assert solved.predictions[0].time == pytest.approx(11 * US, rel=1e-3)


@pytest.mark.clock
def test_an_endless_generator_ends_with_the_time():
    solved = synth.solve(
        switch(4), "broadcast", 8, method=lambda *given: itertools.repeat(fan(*given)), time_limit=0.3
    )
    assert solved.settings["cut_short"] == "time limit"


def too_early(*given):
    schedule = chain(*given).schedule()
    return replace(schedule, sends=schedule.sends._replace(step=0 * schedule.sends.step))


@pytest.mark.parametrize(
    ("method", "error", "words"),
    [
        (lambda *given: chain(*given, last=3), synth.InvalidScheduleError, "1 KiB: .*rank 3 lacks chunk 0"),
        (too_early, synth.InvalidScheduleError, "too_early gave a wrong broadcast .*it is too early"),
        (lambda *given: [fan(*given), too_early(*given)], synth.InvalidScheduleError, "it is too early"),
        (
            lambda *_: fan(switch(3), "broadcast", 1),
            synth.InvalidScheduleError,
            "on 3 ranks.*, not .* 4 ranks",
        ),
        (lambda *_: "ring", synth.InputError, "gave a str"),
        (lambda *_: None, synth.SynthError, "function found no broadcast"),
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
        (3, synth.InputError, "neither the name of a method nor a function"),
    ],
)
def test_what_is_wrong_is_refused(method, error, words):
    with pytest.raises(error, match=words):
        synth.solve(switch(4), "broadcast", 1024, method=method)
