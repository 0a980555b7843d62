"""Every baseline is valid, and each family takes the time that theory gives it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synth.collective import NAMES, Collective
from synth.errors import InputError
from synth.schedule.cost import Timing, cost
from synth.schedule.table import Schedule
from synth.schedule.verify import verify
from synth.solvers.baselines import baselines
from synth.solvers.common.hierarchy import hierarchy_of
from synth.solvers.common.network import Network
from synth.topology.graph import Link, Topology
from synth.topology.load import load_topology
from synth.topology.routes import all_routes
from tests import topologies
from tests.topologies import GB, US, cluster, connected_topologies, dgx1, mesh, ring, shuffled, star, switch

SIZE = 2**30


def family(topology: Topology, name: str, method: str) -> list[Schedule]:
    schedules = baselines(topology, Collective.named(name, topology.ranks))
    return [schedule for schedule in schedules if schedule.method == method]


def fastest(schedules: Iterable[Schedule], sliced: bool = False) -> float:
    return min(Timing(one).best_slices(SIZE)[1] if sliced else cost(one, SIZE) for one in schedules)


def check_all(topology: Topology, name: str, root: int) -> None:
    collective = Collective.named(name, topology.ranks)
    if collective.root is not None:
        collective = replace(collective, root=root)
    schedules = list(baselines(topology, collective))
    assert schedules[0].method == "direct"
    for schedule in schedules:
        verify(schedule)
        assert schedule.slices == 1
        assert schedule.chunks <= (8 * collective.blocks if name == "alltoall" else 32 * topology.ranks)


def cluster_of_rings() -> Topology:
    """Two machines wired as rings, so that opposite GPUs have a route only over the NICs."""
    gpus = [f"g{rank}" for rank in range(8)]
    links = [Link(gpus[rank], gpus[rank // 4 * 4 + (rank + 1) % 4], 200 * GB, US) for rank in range(8)]
    links += [Link(gpu, "leaf", 10 * GB, US) for gpu in gpus]
    return Topology.from_links("rings", gpus, ["leaf"], links)


SHAPES = {
    "one": switch(1),
    "two": switch(2),
    "seven": switch(7),
    "one-way ring": ring(5, one_way=True),
    "star": star(5),
    "path": mesh(1, 6),
    "odd mesh": mesh(3, 3),
    "dgx1": dgx1(),
    "cluster": cluster([4, 4, 4]),
    "ragged": shuffled(cluster([3, 1, 4], declared=True), 0),
    "one NIC": cluster([3, 3, 3], nics=1),
    "rails": cluster([2, 2, 2], rail_only=True),
    "detours": cluster_of_rings(),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", SHAPES)
def test_valid_on_awkward_shapes(shape: str, name: str) -> None:
    check_all(SHAPES[shape], name, SHAPES[shape].ranks - 1)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(connected_topologies(max_ranks=9), st.integers(0, 8))
def test_valid_on_random_topologies(topology: Topology, root: int) -> None:
    for name in NAMES:
        check_all(topology, name, root % topology.ranks)


def test_unreachable_gpu_is_refused() -> None:
    with pytest.raises(InputError, match="cannot reach"):
        family(topologies.direct_links(3, [(0, 1), (1, 2)], one_way=True), "allgather", "direct")


@pytest.mark.parametrize(
    ("name", "method", "steps", "vectors"),
    [
        ("allgather", "ring", 7, 7 / 8),
        ("reducescatter", "ring", 7, 7 / 8),
        ("allreduce", "ring", 14, 14 / 8),
        ("allgather", "halving-doubling", 3, 7 / 8),
        ("allreduce", "halving-doubling", 6, 14 / 8),
        ("allreduce", "halving-doubling", 3, 3),
        ("alltoall", "halving-doubling", 3, 3 / 2),
        ("broadcast", "halving-doubling", 3, 3),
        ("scatter", "halving-doubling", 3, 7 / 8),
        ("allreduce", "direct", 2, 14 / 8),
        ("allreduce", "direct", 1, 7),
        ("alltoall", "direct", 1, 7 / 8),
        ("gather", "direct", 1, 7 / 8),
    ],
)
def test_closed_forms_on_a_switch(name: str, method: str, steps: int, vectors: float) -> None:
    schedules = [one for one in family(switch(8), name, method) if one.depth == steps]
    assert fastest(schedules) == pytest.approx(steps * US + vectors * SIZE / (100 * GB))


@pytest.mark.parametrize("ranks", [3, 5, 6, 11])
def test_doubling_wastes_nothing_on_any_number_of_ranks(ranks: int) -> None:
    expected = np.ceil(np.log2(ranks)) * US + (ranks - 1) / ranks * SIZE / (100 * GB)
    assert fastest(family(switch(ranks), "allgather", "halving-doubling")) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("topology", "bandwidth"),
    [
        (dgx1(), 150 * GB),
        (mesh(4, 4, wrap=True), 200 * GB),
        (ring(6, one_way=True), 50 * GB),
        (cluster([8] * 3), 200 * GB),
        (cluster([4] * 4, rail_only=True), 100 * GB),
        (cluster([4] * 5, rail_only=True), 100 * GB),
        (cluster([4] * 3, nics=2), 50 * GB),
        (cluster([3, 8, 5]), 75 * GB),
    ],
)
def test_rings_fill_the_links_in_any_rank_order(topology: Topology, bandwidth: float, seed: int) -> None:
    seconds = fastest(family(shuffled(topology, seed), "allgather", "ring"))
    latency_per_step = seconds / (topology.ranks - 1) - SIZE / topology.ranks / bandwidth
    assert 0 < latency_per_step < 3.1 * US


@pytest.mark.parametrize("method", ["hierarchical", "halving-doubling"])
@pytest.mark.parametrize("rail_only", [False, True])
def test_blocks_cross_once_per_machine_in_any_rank_order(method: str, rail_only: bool) -> None:
    across, inside = 3 / 16 * SIZE / (25 * GB), 3 / 4 * SIZE / (300 * GB)
    schedules = family(shuffled(cluster([4] * 4, rail_only=rail_only), 1), "allgather", method)
    assert across < fastest(schedules) < 1.001 * (across + inside)


def test_hierarchical_allreduce_in_two_three_and_four_steps() -> None:
    assert {2, 3, 4} <= {one.depth for one in family(cluster([3, 4, 2]), "allreduce", "hierarchical")}


@pytest.mark.parametrize(("method", "share"), [("hierarchical", 1 / 2), ("ring", 7 / 8)])
def test_a_slow_nic_is_spared(method: str, share: float) -> None:
    """`share` of the data crosses NICs of 87.5 GB/s together."""
    whole = cluster([4, 4])
    links = [
        link._replace(bandwidth=12.5 * GB) if link[:2] == ("m0g0", "leaf0") else link
        for link in whole.links()
    ]
    slow = Topology.from_links("slow", whole.gpus, whole.switches, links)
    assert fastest(family(slow, "allgather", method), sliced=True) < 1.05 * SIZE * share / (87.5 * GB)


@pytest.mark.parametrize("method", ["hierarchical", "tree", "ring"])
def test_broadcast_uses_every_nic(method: str) -> None:
    assert fastest(family(cluster([4] * 5), "broadcast", method), sliced=True) < 1.2 * SIZE / (100 * GB)


def test_alltoall_stays_on_its_rail_and_merges_messages() -> None:
    (schedule,) = family(cluster([4] * 3), "alltoall", "hierarchical")
    _, src, dst, _, _ = schedule.expanded().sends
    crossing = src // 4 != dst // 4
    assert schedule.depth == 2
    assert (src % 4 == dst % 4)[crossing].all()


def test_alltoall_avoids_detours_over_the_nics() -> None:
    seconds = fastest(family(cluster_of_rings(), "alltoall", "hierarchical"), sliced=True)
    assert seconds == pytest.approx(SIZE / 2 / (10 * GB), rel=0.03)


def test_double_binary_tree_is_shallow_and_keeps_the_nics_busy() -> None:
    schedules = family(cluster([4] * 16), "allreduce", "tree")
    assert max(one.depth for one in schedules) == 2 * (4 + 3)
    assert fastest(schedules, sliced=True) < 1.1 * 2 * SIZE / (100 * GB)


@pytest.mark.parametrize("name", ["allreduce", "alltoall"])
def test_large_tables_are_stored_once_per_machine(name: str) -> None:
    topology = shuffled(cluster([8] * 16), 0)
    schedules = list(baselines(topology, Collective.named(name, topology.ranks)))
    assert max(len(one.sends.step) for one in schedules) <= topology.ranks**2


@pytest.mark.parametrize("name", ["allgather", "alltoall"])
def test_relays_on_a_large_torus_are_stored_once(name: str) -> None:
    schedule = next(baselines(mesh(17, 16, wrap=True), Collective.named(name, 17 * 16)))
    verify(schedule)
    assert schedule.symmetry.order == 17 * 16


def test_routes_found_by_symmetry_are_the_true_ones() -> None:
    topology = shuffled(cluster([4] * 66, nics=3, rail_only=True), 0)
    network, found = Network.of(topology), all_routes(topology)
    assert np.array_equal(network.width.ravel(), found.width)
    assert np.allclose(network.latency.ravel(), found.latency)


def test_deterministic() -> None:
    first, second = (list(baselines(mesh(3, 4), Collective.named("allreduce", 12))) for _ in range(2))
    assert all(np.array_equal(a.sends, b.sends) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(("machine", "nvlinks"), [("dgx1", 6), ("dgx1-p100", 4)])
def test_rings_fill_links_that_deliver_less_than_their_line_rate(machine, nvlinks):
    assert len(hierarchy_of(load_topology(machine)).rings) == nvlinks
