import numpy as np
import pytest

from synth.topology import routes as module
from synth.topology.graph import Link, Topology
from synth.topology.routes import all_routes, routable, routes
from tests.topologies import cluster, mesh, shuffled
from tests.topology.graphs import enumerated_routes, one_way_ring, random_topology


@pytest.mark.parametrize("machines", [False, True])
def test_routes_match_an_enumeration_of_all_paths(machines):
    for seed in range(150):
        topology = random_topology(seed, machines=machines)
        ranks, found = topology.ranks, all_routes(topology)
        share = np.zeros(found.share.shape)
        latency, width = np.full(ranks**2, np.inf), np.zeros(ranks**2)
        for (src, dst), (shares, *figures) in enumerated_routes(topology).items():
            share[src * ranks + dst, list(shares)] = list(shares.values())
            latency[src * ranks + dst], width[src * ranks + dst] = figures
        np.testing.assert_allclose(found.share.toarray(), share, err_msg=f"seed {seed}")
        np.testing.assert_allclose(found.latency, latency, err_msg=f"seed {seed}")
        np.testing.assert_array_equal(found.width, width, err_msg=f"seed {seed}")
        np.testing.assert_array_equal(routable(topology).ravel(), width > 0, err_msg=f"seed {seed}")


def test_chosen_pairs_in_small_batches_match_all_pairs(monkeypatch):
    for seed in range(20):
        whole, topology = all_routes(random_topology(seed)), random_topology(seed)
        src, dst = np.random.default_rng(seed).integers(0, topology.ranks, (2, 12))
        with monkeypatch.context() as patch:
            patch.setattr(module, "MOST_RANKS_ROUTED_WHOLE", 0)
            patch.setattr(module, "_CELLS_PER_BATCH", 1)
            found = routes(topology, src, dst)
        expected = whole[src * topology.ranks + dst]
        np.testing.assert_allclose(found.share.toarray(), expected.share.toarray())
        np.testing.assert_allclose(found.latency, expected.latency)


def test_no_route_crosses_a_third_machine():
    links = [Link("a", "middle", 1e9), Link("b", "middle", 1e9), Link("c", "middle", 1e9)]
    machines = {"A": ["a"], "B": ["b", "middle"], "C": ["c"]}
    topology = Topology.from_links("line", ["a", "b", "c"], ["middle"], links, machines=machines)
    assert routable(topology).astype(int).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


def test_routable_beyond_one_word_of_sources():
    np.testing.assert_array_equal(routable(one_way_ring(130)), np.roll(np.eye(130, dtype=bool), 1, axis=1))


def test_parallel_links_merge_and_fold_back():
    links = [Link("a", "b", 1.0, 5.0, 1.0), Link("b", "a", 2.0, 3.0, 4.0), Link("a", "b", 4.0, one_way=True)]
    topology = Topology.from_links("pair", ["a", "b"], [], links)
    assert topology.links() == [Link("a", "b", 7.0, 5.0, 4.0, True), Link("b", "a", 3.0, 5.0, 4.0, True)]


@pytest.mark.parametrize("topology", [mesh(3, 4, wrap=True), cluster([3, 3, 3, 2], nics=2, declared=True)])
def test_routes_carried_by_automorphisms_equal_the_searched_ones(topology, monkeypatch):
    searched = module.all_routes(shuffled(topology, 0))
    monkeypatch.setattr(module, "MOST_RANKS_ROUTED_WHOLE", 0)
    carried = module.all_routes(shuffled(topology, 0))
    assert (carried.share != searched.share).nnz == 0
    assert carried.latency.tolist() == searched.latency.tolist()
