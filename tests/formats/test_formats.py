"""A file of every kind and format version. They must load in every release: add files, never change one."""

from pathlib import Path

import pytest

import synth
from synth.collective import Collective
from synth.nccl.advice.layout import read_layout
from synth.report.inputs import read_subjects
from synth.solvers.sketch.file import read_sketch

HERE = Path(__file__).parent


def test_topology_1():
    topology = synth.load_topology(HERE / "topology-1.yaml")
    assert sorted(link.bandwidth / 1e9 for link in topology.links()) == [10, 10, 10, 25, 50]
    assert (topology.gpus, topology.step_overhead) == (("gpu0", "gpu1", "gpu2"), 1e-6)
    assert synth.load_topology(HERE / "topology-1.yaml", nodes=2).ranks == 6


def test_topology_2():
    topology = synth.load_topology(HERE / "topology-2.yaml", gpus=[0, 2])
    assert topology.traits == ("RTX3090", False, True, 5e-6, 20e-6, 3e-6)
    solved = synth.solve(topology, "allgather", 32e6, method="direct")
    assert synth.cost(solved, 32e6) == pytest.approx(3e-6 + 5e-6 + 2e-6 + 1e-3)


def test_template_1():
    topology = synth.load_topology(HERE / "template-1.yaml")
    speeds = {frozenset(link[:2]): link.bandwidth for link in topology.links()}
    assert (topology.ranks, speeds[frozenset(["a1/gpu2", "rail2-leaf0"])]) == (16, 12.5e9)


def test_template_2():
    topology = synth.load_topology(HERE / "template-2.yaml")
    assert (topology.ranks, topology.traits[:3]) == (4, ("A100", False, True))
    assert {(link.kind, link.bandwidth) for link in topology.links()} == {("nvlink", 100e9), ("roce", 25e9)}


def test_layout_1():
    tp, ep, pp = read_layout(HERE / "layout-1.yaml", 8, None, None).dimensions
    assert (tp.degree, tp.collective, tp.size, tp.calls, tp.background) == (2, "allgather", 8 << 20, 3, True)
    assert ep.sent[1, 0] / ep.sent[0, 1] == pytest.approx(3)
    assert (pp.sent * pp.size).tolist() == [[0, 4 << 20], [1 << 20, 0]]


def test_collective_1():
    blocks = [(3, 0, [2, 3]), (1, range(4), [0, 1])]
    assert synth.load_collective(HERE / "collective-1.yaml") == synth.CustomCollective("mine", 4, blocks)


def test_sketch_1():
    sketch = read_sketch(HERE / "sketch-1.yaml", synth.load_topology("a100-2x8"), Collective("allgather", 16))
    assert (sketch.name, sketch.symmetry.order) == ("every-key", 2)


def test_schedule_1_small():
    (schedule,) = synth.load_schedule(HERE / "schedule-1-small.json").schedules
    assert synth.cost(schedule, 3e9) == pytest.approx(4)


@pytest.mark.parametrize(
    "name",
    [
        "schedule-1",
        "schedule-1-custom",
        "schedule-1-groups",
        "schedule-2",
        "schedule-2-invariant",
        "schedule-2-wire",
    ],
)
def test_a_schedule_costs_what_it_did_when_it_was_saved(name):
    schedules = synth.load_schedule(HERE / f"{name}.json")
    saved = schedules.predictions
    assert saved
    assert [synth.cost(schedules.pick(one.size), one.size) for one in saved] == pytest.approx(
        [one.time for one in saved]
    )


def test_a_schedule_stays_invariant():
    assert synth.load_schedule(HERE / "schedule-2-invariant.json").invariant


def test_results_1():
    measured, modelled = read_subjects(str(HERE / "results-1.json"))
    assert (measured.run.kind, modelled.run.kind) == ("measured", "modelled")
    assert [len(row.in_place.samples) for row in measured.run.rows] == [3, 3]
    assert measured.schedules.collective == modelled.schedules.collective == Collective("allreduce", 3)


def test_results_2():
    (emulated,) = read_subjects(str(HERE / "results-2.json"))
    assert emulated.run.origin == "measured on emulated links"
    assert [(row.stretch, row.ring_method) for row in emulated.run.rows] == [(23, "ring"), (4, "ring")]
    assert emulated.schedules.collective == Collective("allgather", 3)


def test_results_3():
    (logged,) = read_subjects(str(HERE / "results-3.json"))
    assert (logged.run.verdict, [row.nccl_algorithm for row in logged.run.rows]) == ("slow", ["Ring", "Ring"])
