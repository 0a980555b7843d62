import subprocess
import sys
import threading
from itertools import combinations

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import synth
from synth.collective import NAMES, Collective
from synth.schedule.cost import Timing, cost
from synth.solvers.baselines import baselines
from synth.solvers.common.effort import Effort
from synth.solvers.common.quotient import Quotient
from synth.solvers.flow.expansion import rails
from synth.solvers.flow.pricing import pricer
from synth.solvers.worker import WorkerProcess
from synth.topology.graph import Link, Topology
from tests.runtime.reference import assert_executes
from tests.topologies import (
    GB,
    US,
    cluster,
    connected_topologies,
    dgx1,
    direct_links,
    mesh,
    ring,
    shuffled,
    switch,
)


@pytest.mark.parametrize("name", NAMES)
@settings(derandomize=True, deadline=None, max_examples=6, database=None, phases=[Phase.generate])
@given(topology=connected_topologies(2, 7), size=st.sampled_from([2**10, 2**20, 2**28]), data=st.data())
def test_random_topologies_are_solved_and_executed(name, topology, size, data):
    rooted = name in ("broadcast", "reduce", "scatter", "gather")
    root = data.draw(st.integers(0, topology.ranks - 1)) if rooted else None
    solved = synth.solve(topology, name, size, root=root, time_limit=1)
    assert_executes(solved)
    (prediction,) = solved.predictions
    fastest = min(Timing(one).best_slices(size)[1] for one in baselines(topology, solved.collective))
    assert prediction.bound * (1 - 1e-6) <= prediction.time <= fastest * (1 + 1e-9)
    assert prediction.baseline_time == pytest.approx(fastest)
    assert prediction.time == pytest.approx(cost(solved.pick(size), size))


def test_free_roots_beat_reducescatter_plus_allgather():
    five = synth.load_topology("dgx1", gpus="0,1,3,4,5")
    allreduce, allgather = (
        synth.solve(five, name, 2**30).predictions[0] for name in ("allreduce", "allgather")
    )
    # A spanning tree and its mirror use 8 of the directed links, which have 450 GB/s between them.
    # A V100's NVLink delivers nine tenths of that.
    assert allreduce.time == pytest.approx(2**30 * 8 / (0.9 * 450 * GB), rel=0.01)
    assert allreduce.time < 0.9 * 2 * allgather.bound


def test_a_slow_nic_is_routed_around():
    links = [
        link._replace(bandwidth=link.bandwidth / 4) if (link.tail, link.head) == ("m0g0", "leaf0") else link
        for link in cluster([4, 4, 4]).links()
    ]
    healthy = cluster([4, 4, 4])
    topology = shuffled(healthy.from_links("slow", healthy.gpus, healthy.switches, links), 3)
    (prediction,) = synth.solve(topology, "allgather", 2**30).predictions
    assert prediction.time == pytest.approx(2**30 * 8 / 12 / (3.25 * 25 * GB), rel=0.02)


def test_one_gpu_takes_no_time():
    solved = synth.solve(switch(1), "allreduce", 2**20)
    assert solved.predictions[0].time == 0
    assert_executes(solved)


def test_bandwidths_a_million_apart():
    fast, slow = direct_links(4, [(0, 1), (2, 3)], 1000 * GB), direct_links(4, [(1, 2), (3, 0)], GB / 1000)
    topology = fast.from_links("uneven", fast.gpus, [], fast.links() + slow.links())
    (prediction,) = synth.solve(topology, "allreduce", 2**24).predictions
    assert prediction.time == pytest.approx(2**24 / (2 * GB / 1000), rel=0.01)
    assert prediction.bound == pytest.approx(2**24 / (2 * GB / 1000), rel=0.01)


def test_the_backend_supplies_its_step_overhead():
    (prediction,) = synth.solve(switch(4), "allgather", 4, backend="nccl").predictions
    assert prediction.time == pytest.approx(11 * US, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "at least 1"),
        ({"size": (8, 4)}, "range"),
        ({"backend": "pigeon"}, "unknown backend"),
        ({"method": "timd"}, "timed"),
        ({"time_limit": float("nan")}, "time limit"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(synth.InputError, match=message):
        synth.solve(dgx1(), "allreduce", **arguments)


def test_a_set_serves_each_size_with_its_best_schedule():
    solved = synth.solve(dgx1().with_step_overhead(US), "allgather", (2**10, 2**26))
    assert [one.size for one in solved.predictions] == [2**power for power in range(10, 27, 2)]
    assert (solved.pick(1).steps, solved.pick(2**30).steps) == (2, 3)  # the two ends of SCCL's front
    for size in (3000, 70_000, 10**6, 5 * 10**7):
        assert cost(solved.pick(size), size) <= 1.01 * min(cost(one, size) for one in solved.schedules)


@pytest.mark.clock
def test_the_same_seed_gives_the_same_file(tmp_path):
    for name in "ab":
        solved = synth.solve(cluster([2, 3], overhead=0.2 * US), "allgather", 2**21, seed=7, time_limit=20)
        assert "cut_short" not in solved.settings
        synth.save_schedule(solved, tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_an_interrupt_returns_the_best_so_far():
    interrupt, heard = threading.Event(), []

    def progress(update):
        heard.append(update.seconds)
        if update.seconds < heard[0]:
            interrupt.set()

    solved = synth.solve(
        mesh(4, 4), "allreduce", 2**24, interrupt=interrupt, progress=progress, time_limit=60
    )
    assert solved.settings["cut_short"] == "interrupt"
    assert solved.predictions[0].time <= min(heard) * 1.002 < heard[0]
    assert_executes(solved)


@pytest.mark.parametrize("name", ["broadcast", "reduce"])
def test_the_long_way_round_links_a_million_times_slower(name):
    """Three legs of five GPUs, with a slow link between every other pair."""
    gpus = [f"g{rank}" for rank in range(16)]
    legs = {(max(0, rank - 3), rank) for rank in range(1, 16)}
    links = [
        Link(gpus[a], gpus[b], 50 * GB, US, 0.2 * US) if (a, b) in legs else Link(gpus[a], gpus[b], 50e3, US)
        for a, b in combinations(range(16), 2)
    ]
    size, spider = 2**32, Topology.from_links("spider", gpus, [], links, US)
    (found,) = synth.solve(spider, name, size, root=15, method="steady", time_limit=10).predictions
    assert found.time == pytest.approx(size / (50 * GB), rel=0.1)


@pytest.mark.parametrize("method", ["timed", "steady"])
def test_no_depth_is_tried_after_the_time_is_up(method, monkeypatch):
    """On a long ring, finding the fewest steps takes many trials."""
    interrupt, trials = threading.Event(), []

    def interrupted(*arguments):
        trials.append(interrupt.set())
        return pricer(*arguments)

    monkeypatch.setattr(f"synth.solvers.flow.{method}.pricer", interrupted)
    with pytest.raises(synth.SynthError, match="allow it more time"):
        synth.solve(ring(16, one_way=True), "allreduce", 2**20, method=method, interrupt=interrupt)
    assert len(trials) == 1


def test_choosing_rails_stops_when_the_time_is_up():
    quotient = Quotient.of(cluster([2] * 3, overhead=0.2 * US), symmetric=False)
    inside, to_each_other_machine = 6, 6 * 2
    assert rails(quotient, Effort()).sum() == inside + to_each_other_machine
    assert rails(quotient, Effort(deadline=0)).all()


@pytest.mark.clock
def test_a_time_limit_too_short_to_search_still_gives_a_schedule():
    solved = synth.solve(mesh(3, 4), "allreduce", 2**20, time_limit=1e-4)
    assert solved.settings["cut_short"] == "time limit"
    assert solved.predictions[0].time == pytest.approx(solved.predictions[0].baseline_time)


@pytest.mark.parametrize("method", ["timed", "steady", "exchange", "milp", "ring", "direct"])
def test_a_method_can_be_forced(method):
    solved = synth.solve(switch(4), "allreduce", 2**22, method=method, time_limit=10)
    assert solved.pick(2**22).method == method
    assert_executes(solved)


def test_a_method_that_does_not_apply_says_so():
    with pytest.raises(synth.SynthError, match="exchange found no allgather"):
        synth.solve(switch(4), "allgather", 2**10, method="exchange")


def test_a_tiny_allreduce_takes_as_many_steps_as_the_diameter():
    solved = synth.solve(shuffled(dgx1(), 5), "allreduce", 8)
    assert solved.predictions[0].time == pytest.approx(2 * 0.7 * US, rel=1e-3)
    assert_executes(solved)


def test_an_alltoall_relays_around_a_slow_pair():
    fast, slow = direct_links(3, [(0, 1), (1, 2)], 100 * GB), direct_links(3, [(0, 2)], GB)
    solved = synth.solve(
        fast.from_links("triangle", fast.gpus, [], fast.links() + slow.links()), "alltoall", 2**30
    )
    assert solved.predictions[0].time == pytest.approx(2**30 * 2 / 3 / (101 * GB), rel=0.01)


@pytest.mark.parametrize("jobs", [1, 4])
@pytest.mark.clock
def test_the_same_jobs_give_the_same_file(jobs, tmp_path):
    for name in "ab":
        solved = synth.solve(mesh(2, 3), "broadcast", (2**28, 2**30), jobs=jobs, time_limit=15)
        assert "cut_short" not in solved.settings
        synth.save_schedule(solved, tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert solved.predictions[-1].time < 1.1 * solved.predictions[-1].bound


@pytest.mark.parametrize("jobs", [0, 1.5, 10**6])
def test_a_wrong_number_of_jobs_is_refused(jobs):
    with pytest.raises(synth.InputError, match="number of jobs"):
        synth.solve(switch(2), "allgather", 8, jobs=jobs)


def test_a_killed_worker_leaves_the_best_so_far(monkeypatch):
    start = WorkerProcess.start

    def killed(process, *arguments):
        start(process, *arguments)
        process.process.kill()

    monkeypatch.setattr(WorkerProcess, "start", killed)
    solved = synth.solve(mesh(2, 3), "allreduce", (2**24, 2**26), jobs=2, time_limit=5)
    assert solved.settings["cut_short"] == "loss of a solver process"
    assert all(one.time < one.baseline_time for one in solved.predictions)


@pytest.mark.parametrize("module", ["typer", "numpy", "highspy"])
def test_ctrl_c_during_start_up_gives_no_traceback(module):
    script = f"""
import runpy, signal, sys
signal.signal(2, signal.default_int_handler)  # a job in the background inherits it as ignored
sys.addaudithook(lambda event, what: event == "import" and what[0] == {module!r} and signal.raise_signal(2))
sys.argv = "synth solve dgx1 allreduce".split()
runpy.run_module("synth", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == ""
    assert done.returncode == 130 if module == "typer" else "The interrupt ended the search" in done.stdout


def test_a_short_time_limit_leaves_out_baselines_that_are_too_large_to_verify():
    allreduce, topology = Collective("allreduce", 23), cluster([8, 8, 7])
    sizes = [[len(one.sends.step) for one in baselines(topology, allreduce, most)] for most in (10**6, 700)]
    assert max(sizes[0]) > 700 >= max(sizes[1])
    assert [one.method for one in baselines(topology, Collective("alltoall", 23), 1)] == ["direct"]


def test_a_small_allreduce_on_a_torus_exchanges_between_nested_halves():
    """A ring of 8 takes 5 steps: two to sum each half, one to its ends, the exchange, and one back."""
    solved = synth.solve(shuffled(mesh(8, 8, wrap=True), 2), "allreduce", 2**10, method="exchange", jobs=1)
    assert solved.pick(2**10).steps == 10
    assert_executes(solved)


def test_a_schedule_that_needs_flags_must_gain_more_than_they_cost():
    """Exchanges among four and then two model 10% faster than two shots, but not with their bytes doubled."""
    size, topology = 256 << 10, synth.load_topology("dgx-h100")
    exchanges = synth.solve(topology, "allreduce", size, method="exchange", time_limit=0.3, jobs=1)
    solved = synth.solve(topology, "allreduce", size, time_limit=0.3, jobs=1)
    assert cost(exchanges, size) < cost(solved, size) < cost(exchanges.pick(size), 2 * size)
    assert (solved.pick(size).depth, solved.pick(size).chunks) == (2, 8)
